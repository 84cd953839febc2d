//! What this machine lets a test do. A test that it cannot run says so.

use std::path::{Path, PathBuf};

use super::{Ran, is_root};

/// A path in the checkout.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Says that a test could not run here, past the test runner's capture. CI fails unless `.ci/check-skips` allows it.
pub fn skip(why: &str) {
    let line = format!("SKIPPED {}: {why}\n", std::thread::current().name().unwrap_or_default());
    std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
}

/// Requires that a run of pytest (with `-rs`), unittest or Go's tests (with `-v`) passed, and repeats its skips.
#[track_caller]
pub fn passed(ran: Ran) -> String {
    let is_skip = |line: &&str| ["SKIPPED [", "(skipped=", "--- SKIP"].iter().any(|mark| line.contains(mark));
    (ran.ok() + &ran.stderr).lines().filter(is_skip).for_each(skip);
    ran.text()
}

/// Whether the tests run as root. If not, this one is reported as skipped.
pub fn has_root() -> bool {
    if !is_root() {
        skip("it needs root");
    }
    is_root()
}

/// Whether commands will find a program. If not, the test is reported as skipped.
pub fn installed(program: &str) -> bool {
    let found = super::tree::PATH.split(':').any(|dir| Path::new(dir).join(program).exists());
    if !found {
        skip(&format!("{program} is not installed"));
    }
    found
}

/// A number from the environment, by which a longer run is asked for.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

pub fn is_slow_run() -> bool {
    std::env::var_os("EXECD_SLOW_TESTS").is_some()
}
