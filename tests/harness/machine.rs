//! What this machine lets a test do. A test that it cannot run says so.

use std::path::Path;

use super::is_root;

/// Says that a test could not run here, past the test runner's capture.
pub fn skip(why: &str) {
    let line = format!("SKIPPED {}: {why}\n", std::thread::current().name().unwrap_or_default());
    std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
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
