//! The C library, and the Go package over it.

use super::scenario::{Scripted, play};
use super::*;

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
    cc.words("-Wall -Wextra -Werror -pthread").arg(source(file));
    cc.arg("-I").arg(source("clients/c/include")).arg("-L").arg(libraries());
    cc.words("-lexecd_c -o").arg(&built).run().ok();
    built
}

fn c_program(case: &str) {
    let scratch = tempfile::tempdir().unwrap();
    let built = compile("tests/clients/program.c", scratch.path());
    each_user(|sandbox| assert_eq!(linked(sandbox, &built).arg(case).run().ok(), "passed\n"));
}

/// Builds a program in the Go package's folder.
fn go(args: &[&str], scratch: &Path) -> PathBuf {
    let (built, mut go) = (scratch.join("program"), Command::new("go"));
    go.current_dir(source("clients/go")).env("LIBRARY_PATH", libraries());
    go.env("GOCACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/go"));
    go.arg(args[0]).arg("-o").arg(&built).args(&args[1..]).run().ok();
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
    skip_unless!(has("go"));
    let scratch = tempfile::tempdir().unwrap();
    let built = go(&["build", "../../tests/clients/driver.go"], scratch.path());
    each_user(|sandbox| play(sandbox, || Scripted::new(linked(sandbox, &built))));
}

test_table! {
    c_program;
    c_performs_actions_of_any_size: "actions",
    c_does_nothing_on_a_bad_pointer_or_request: "misuse",
    c_streams_and_cancels: "streaming",
    c_never_commits_by_freeing: "branches",
    c_manages_workspaces_and_opts_in_only_by_its_parameter: "lifecycle",
    c_survives_a_cut_connection: "via",
}

#[test]
fn the_header_is_current() {
    skip_unless!(has("cbindgen"));
    let mut cbindgen = Command::new("cbindgen");
    cbindgen.current_dir(source("clients/c")).words("--config cbindgen.toml src/sys.rs");
    // Versions of cbindgen lay out the same header differently.
    let words = |text: String| text.split_whitespace().collect::<String>();
    let header = fs::read_to_string(source("clients/c/include/execd.h")).unwrap();
    assert!(words(cbindgen.run().ok()) == words(header), "generate execd.h again, as it says at its top");
}

#[test]
fn the_go_package_passes_its_own_tests() {
    skip_unless!(has("go"));
    let scratch = tempfile::tempdir().unwrap();
    let built = go(&["test", "-c"], scratch.path());
    let flags = ["-test.v", "-test.timeout=5m"];
    each_user(|sandbox| assert!(passed(linked(sandbox, &built).args(flags).run()).contains("--- PASS")));
}
