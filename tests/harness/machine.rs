//! What this machine lets a test do. A test that it cannot run says so.

use super::*;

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
    let found = PATH.split(':').any(|dir| Path::new(dir).join(program).exists());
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

/// The Python of `target/venv`, which `.ci/run` makes, or else the one on the PATH. If neither can find `modules`,
/// it says that the test is skipped.
pub fn python(modules: &[&str]) -> Option<PathBuf> {
    let script =
        "import importlib.util as u, sys; all(map(u.find_spec, sys.argv[1:])) and print(sys.executable)";
    let venv = source("target/venv/bin/python");
    let found = [venv, "python3".into()].into_iter().find_map(|python| {
        let said = Command::new(python).args(["-I", "-c", script]).args(modules).output().ok()?.stdout;
        Some(String::from_utf8(said).ok()?.strip_suffix('\n')?.into())
    });
    if found.is_none() {
        skip(&format!("no Python has {}; `.ci/run setup` installs them", modules.join(", ")));
    }
    found
}

/// Ends a test unless a condition holds. One that does not call [`skip`] itself is followed by the reason.
macro_rules! skip_unless {
    ($holds:expr $(, $why:expr)?) => {
        if !$holds {
            return $($crate::harness::skip($why))?;
        }
    };
}
pub(crate) use skip_unless;
