//! The host, through `execctl serve` and the real programs.

mod access;
mod bounded;
mod chaos;
mod disk;
mod embedded;
mod experimental;
mod faults;
mod ledger;
mod lifecycle;
mod limits;
mod model;
mod once;
mod rebuild;
mod record;
pub mod rig;
mod runsc;
mod soak;
mod store;
mod supervisor;

use execd_client::Answer;
use execd_client::process::text;
use execd_proto::content::Source;
use execd_proto::ending::How;
use execd_proto::*;
use rustix::process::Signal;

use self::rig::*;
use crate::harness::{
    Sandbox, Tree, eventually, family, freeze, has_root, installed, is_alive, is_root, refused, signal, skip,
};

fn sh(line: &str) -> Exec {
    Exec { shell: line.into(), ..Exec::default() }
}

/// A command that adds a line to `runs`, and then lasts until there is a file `go`.
fn counted() -> Exec {
    sh("echo run >> runs; until [ -e go ]; do sleep 0.01; done; echo done")
}

fn read(path: &str) -> Read {
    Read { path: path.into(), ..Read::default() }
}

fn write(path: &str, data: &str) -> Write {
    let content = Content { source: Some(Source::Data(data.to_owned().into())) };
    Write { path: path.into(), content: Some(content), ..Write::default() }
}

fn rename(from: &str, to: &str) -> Rename {
    Rename { from: from.into(), to: to.into(), ..Rename::default() }
}

fn kill(command: &str) -> Kill {
    Kill { command: command.into(), ..Kill::default() }
}

fn path_of(tree: &Tree) -> String {
    tree.root.to_str().unwrap().into()
}

fn create(name: &str, tree: &Tree) -> Create {
    Create { name: name.into(), directory: path_of(tree), ..Create::default() }
}

fn open(tree: &Tree) -> Open {
    Open { directory: path_of(tree), ..Open::default() }
}

fn start(name: &str) -> Start {
    Start { name: name.into(), ..Start::default() }
}

fn stop(name: &str) -> Stop {
    Stop { name: name.into(), ..Stop::default() }
}

fn destroy(name: &str) -> Destroy {
    Destroy { name: name.into(), ..Destroy::default() }
}

fn show(name: &str) -> Show {
    Show { name: name.into() }
}

fn rebuild(name: &str) -> Rebuild {
    Rebuild { name: name.into(), ..Rebuild::default() }
}

fn reading(tree: &Tree) -> Option<Policy> {
    Some(Policy { allow_read: vec![path_of(tree)], ..Policy::default() })
}

/// Requires an error that has this code and leaves open what the action did.
#[track_caller]
fn in_doubt<T: std::fmt::Debug>(result: Result<T>, code: Code) {
    let error = result.unwrap_err();
    assert!(error.is(code) && error.effect() == Effect::Unknown, "{error:?}");
}

fn how(result: &ExecResult) -> How {
    result.ending.clone().unwrap().how.unwrap()
}

#[track_caller]
fn await_run(tree: &Tree) {
    eventually("the command runs", || tree.has("runs") && !tree.read("runs").is_empty());
}
