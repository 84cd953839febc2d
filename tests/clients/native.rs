//! The C library, and the Go package over it.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::scenario::{Scripted, play};
use super::{bring, program};
use crate::harness::{Sandbox, each_user, passed, run, skip, source};

/// Where cargo puts this test's dependencies, the library among them.
fn libraries() -> PathBuf {
    std::env::current_exe().unwrap().parent().unwrap().into()
}

fn has(tool: &str) -> bool {
    let found = Command::new(tool).arg("--help").output().is_ok();
    if !found {
        skip(&format!("{tool} is not installed; `.ci/run setup` installs it"));
    }
    found
}

fn linked(sandbox: &Sandbox, built: &Path) -> Command {
    bring(sandbox, &libraries().join("libexecd_c.so"), "libexecd_c.so");
    let mut command = program(sandbox, bring(sandbox, built, "program"));
    command.env("LD_LIBRARY_PATH", &sandbox.outside.root);
    command
}

fn compile(file: &str, scratch: &Path) -> PathBuf {
    let (built, mut cc) = (scratch.join("program"), Command::new("cc"));
    cc.args(["-Wall", "-Wextra", "-Werror", "-pthread"]).arg(source(file));
    cc.arg("-I").arg(source("clients/c/include")).arg("-L").arg(libraries());
    run(cc.args(["-lexecd_c", "-o"]).arg(&built)).ok();
    built
}

fn c_program(case: &str) {
    let scratch = tempfile::tempdir().unwrap();
    let built = compile("tests/clients/program.c", scratch.path());
    each_user(|sandbox| assert_eq!(run(linked(sandbox, &built).arg(case)).ok(), "passed\n"));
}

/// Builds a program in the Go package's folder.
fn go(args: &[&str], scratch: &Path) -> PathBuf {
    let (built, mut go) = (scratch.join("program"), Command::new("go"));
    go.current_dir(source("clients/go")).env("LIBRARY_PATH", libraries());
    go.env("GOCACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/go"));
    run(go.arg(args[0]).arg("-o").arg(&built).args(&args[1..])).ok();
    built
}

#[test]
fn c_goes_through_the_scenario() {
    let scratch = tempfile::tempdir().unwrap();
    let built = compile("tests/clients/driver.c", scratch.path());
    each_user(|sandbox| play(sandbox, || Scripted::new(linked(sandbox, &built))));
}

#[test]
fn go_goes_through_the_scenario() {
    if has("go") {
        let scratch = tempfile::tempdir().unwrap();
        let built = go(&["build", "../../tests/clients/driver.go"], scratch.path());
        each_user(|sandbox| play(sandbox, || Scripted::new(linked(sandbox, &built))));
    }
}

#[test]
fn c_performs_actions_of_any_size() {
    c_program("actions");
}

#[test]
fn c_does_nothing_on_a_bad_pointer_or_request() {
    c_program("misuse");
}

#[test]
fn c_streams_and_cancels() {
    c_program("streaming");
}

#[test]
fn c_never_commits_by_freeing() {
    c_program("branches");
}

#[test]
fn c_manages_workspaces_and_opts_in_only_by_its_parameter() {
    c_program("lifecycle");
}

#[test]
fn c_survives_a_cut_connection() {
    c_program("via");
}

#[test]
fn the_header_is_current() {
    if has("cbindgen") {
        let mut cbindgen = Command::new("cbindgen");
        cbindgen.current_dir(source("clients/c")).args(["--config", "cbindgen.toml", "src/sys.rs"]);
        // Versions of cbindgen lay out the same header differently.
        let words = |text: String| text.split_whitespace().collect::<String>();
        let header = std::fs::read_to_string(source("clients/c/include/execd.h")).unwrap();
        assert!(
            words(run(&mut cbindgen).ok()) == words(header),
            "generate execd.h again, as it says at its top"
        );
    }
}

#[test]
fn the_go_package_passes_its_own_tests() {
    if has("go") {
        let scratch = tempfile::tempdir().unwrap();
        let built = go(&["test", "-c"], scratch.path());
        let flags = ["-test.v", "-test.timeout=5m"];
        each_user(|sandbox| assert!(passed(run(linked(sandbox, &built).args(flags))).contains("--- PASS")));
    }
}
