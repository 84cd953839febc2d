//! Keeps the edges tested: `census.txt` names a test for each limit that `hello` gives.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::hello;
use crate::harness::Sandbox;

/// The name of every test, in any crate.
fn tests() -> BTreeSet<String> {
    let test = regex::Regex::new(r"#\[(?:tokio::)?test\]\s*(?:async )?fn (\w+)").unwrap();
    let top = PathBuf::from(env!("CARGO_MANIFEST_DIR"));
    let (mut paths, mut found) =
        (["tests", "execd/src", "host/src"].map(|dir| top.join(dir)).to_vec(), BTreeSet::new());
    while let Some(path) = paths.pop() {
        paths.extend(path.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()));
        if path.extension().is_some_and(|it| it == "rs") {
            found.extend(
                test.captures_iter(&std::fs::read_to_string(path).unwrap()).map(|it| it[1].to_owned()),
            );
        }
    }
    found
}

#[test]
fn every_limit_that_hello_gives_has_a_test() {
    let sandbox = Sandbox::new(None);
    sandbox.execctl(&["workspace", "create", "w", ".", "--pids", "100"]).ok();
    sandbox.execctl(&["-w", "w", "branch", "create", "b"]).ok();
    let hellos = [hello(&sandbox, &["-w", "w"]), hello(&sandbox, &["-w", "w", "--branch", "b"])];
    let mut untested: BTreeSet<_> =
        hellos.iter().flat_map(|it| it["limits"].as_object().unwrap().keys()).cloned().collect();
    let (tests, mut faults) = (tests(), Vec::new());
    for line in include_str!("census.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (limit, test) = line.split_once(' ').unwrap();
        faults.extend((!untested.remove(limit)).then(|| format!("not in hello: {limit}")));
        faults.extend((!tests.contains(test.trim())).then(|| format!("no such test: {}", test.trim())));
    }
    faults.extend(untested.iter().map(|limit| format!("without a test: {limit}")));
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
