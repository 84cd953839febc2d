//! What is done in place, with no branch to review, and could count outside the cell.

mod hard_links;
mod left_behind;
mod sensitive;
mod settings;

use crate::harness::*;

/// The paths in one list of a command's ending.
#[track_caller]
fn noted(sandbox: &Sandbox, flags: &[&str], list: &str, line: &str) -> String {
    let reply = sandbox.sh_with(&[flags, &["--json"]].concat(), line).json();
    assert!(reply["exec"]["ending"].is_object(), "{reply}");
    let paths = reply["exec"]["ending"][list].as_array().into_iter().flatten();
    paths.map(|it| it["path"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}
