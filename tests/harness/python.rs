//! A Python that has the packages a test needs.

use std::path::PathBuf;
use std::process::Command;

use super::{skip, source};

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
