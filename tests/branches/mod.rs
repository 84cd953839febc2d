//! Branches, through execctl.

mod account;
mod beside;
mod changes;
mod commit;
mod crash;
mod frozen;
mod git;
mod home;
mod lifecycle;
mod merge;
mod model;
mod races;
pub mod random;
mod rename;
mod reopen;
mod review;
pub mod rig;
mod run;
mod terminal;
mod transfer;

use crate::harness::*;

/// The verbs as the tests use them. Most work on one branch, `b`.
trait Branching: Execctl {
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

impl Branching for Sandbox {}

/// Writes files that hold their own names.
fn fill(tree: &Tree, paths: &[&str]) {
    paths.iter().for_each(|path| tree.write(path, format!("{path}\n")));
}

/// A directory outside the workspace, and the flag that lets commands write there.
fn granted(sandbox: &Sandbox) -> (Tree, String) {
    let dir = sandbox.outside.mkdir("granted");
    let flag = format!("--allow-write {}", dir.root.display());
    (dir, flag)
}
