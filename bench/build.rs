//! A real `cargo build`, of a library that this project depends on: outside, in a cell and in a branch.

use crate::harness::Sandbox;
use crate::measure::{Race, Team};
use crate::setup::succeed;

const MANIFEST: &str =
    "[package]\nname = \"it\"\nedition = \"2024\"\n[dependencies]\nregex-syntax = \"0.8\"\n";

pub fn run() {
    race(&Sandbox::new(None), "cargo build");
}

pub fn race(sandbox: &Sandbox, what: &str) {
    sandbox.tree.write("Cargo.toml", MANIFEST);
    sandbox.tree.write("src/main.rs", "fn main() { regex_syntax::parse(\"a\").unwrap(); }\n");
    let run = |way: &str, line: &str| {
        let mut command =
            if way.is_empty() { sandbox.tree.command("env") } else { sandbox.program("execctl") };
        let toolchain =
            ["PATH", "CARGO_HOME", "RUSTUP_HOME"].map(|name| Some((name, std::env::var_os(name)?)));
        let words = way.split_whitespace().chain(line.split(' '));
        succeed(command.args(words).envs(toolchain.into_iter().flatten()))
    };
    // Cleaning first also leaves the cell live, as it is for an agent at work.
    let build = |way| {
        run(way, "rm -rf target");
        let took = run(way, "cargo build --offline");
        run(way, "rm -rf target");
        took
    };
    run("branch", "create b");
    Race::new(what, "native", || build(""))
        .with(Team::Ours, "in a cell", || build("run"))
        .with(Team::Ours, "in a branch", || build("--branch b run"))
        .run(if cfg!(debug_assertions) { 1 } else { 10 });
}
