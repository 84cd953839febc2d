//! Branches, through execctl.

mod changes;
mod commit;
mod crash;
mod git;
mod lifecycle;
mod races;
mod random;
mod review;
mod rig;
mod run;
mod terminal;

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::harness::{
    Person, Ran, Sandbox, Tree, assert_has, each_user, eventually, finish, first_line, signal, skip,
};

type Snapshot = BTreeMap<PathBuf, (u32, Vec<u8>)>;

/// The verbs as the tests use them. Most work on one branch, `b`.
trait Branching {
    /// Runs execctl with these words.
    fn ctl(&self, words: &str) -> Ran;

    /// Runs execctl with these words, and a shell line as its command.
    fn ctl_sh(&self, words: &str, line: &str) -> Ran;

    /// Makes the branch `b`, and runs a shell line in it.
    #[track_caller]
    fn stage(&self, line: &str) {
        self.ctl("branch create b").ok();
        self.ctl_sh("--branch b run", line).ok();
    }

    #[track_caller]
    fn changes(&self) -> String {
        self.ctl("branch changes b").ok()
    }

    /// The names of the undecided branches.
    #[track_caller]
    fn undecided(&self) -> Vec<String> {
        self.ctl("branch list").ok().lines().map(|line| line.split(' ').next().unwrap().into()).collect()
    }
}

impl Branching for Sandbox {
    fn ctl(&self, words: &str) -> Ran {
        self.execctl(&Vec::from_iter(words.split(' ')))
    }

    fn ctl_sh(&self, words: &str, line: &str) -> Ran {
        self.execctl(&Vec::from_iter(words.split(' ').chain(["--", "sh", "-c", line])))
    }
}

/// Writes files that hold their own names.
fn fill(tree: &Tree, paths: &[&str]) {
    paths.iter().for_each(|path| tree.write(path, format!("{path}\n")));
}

/// Runs a shell line as the owner, outside any cell.
#[track_caller]
fn outside(tree: &Tree, line: &str) -> String {
    Ran::from(tree.command("sh").args(["-c", line]).output().unwrap()).ok()
}

/// A directory outside the workspace, and the flag that lets commands write there.
fn granted(sandbox: &Sandbox) -> (Tree, String) {
    let dir = sandbox.outside.mkdir("granted");
    let flag = format!("--allow-write {}", dir.root.display());
    (dir, flag)
}
