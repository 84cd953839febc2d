//! The two places that have a history, for tests that hold in both.

use crate::harness::*;

/// Every path but git's, with its type and mode, every file's content, and git's state.
pub const LOOK: &str = "find . -name .git -prune -o -printf '%p %y %m %l\\n' | sort
    find . -name .git -prune -o -type f -print | sort | xargs -r cksum 2>&1
    test -e .git/HEAD || exit 0
    git for-each-ref; git rev-parse --symbolic-full-name HEAD; git ls-files -s; git status -s 2>&1; git stash list
    git fsck --no-dangling 2>&1";

pub struct Place<'a> {
    pub sandbox: &'a Sandbox,
    pub is_branch: bool,
}

/// Runs a test in place and on a branch, as each user, in a repository that `setup` adds to before its first commit.
pub fn each_place(setup: &str, test: impl Fn(&Place)) {
    for is_branch in [false, true] {
        println!("{}:", if is_branch { "on a branch" } else { "in place" });
        each_user(|sandbox| test(&Place::new(sandbox, setup, is_branch)));
    }
}

impl<'a> Place<'a> {
    pub fn new(sandbox: &'a Sandbox, setup: &str, is_branch: bool) -> Self {
        sandbox
            .tree
            .sh("mkdir src; seq 20 >a; echo b >src/b; echo c >src/c; printf 'out\\n*.log\\n' >.gitignore");
        sandbox.tree.sh(setup);
        sandbox.tree.commit_all();
        if is_branch {
            sandbox.ctl("branch create b").ok();
        }
        Self { sandbox, is_branch }
    }

    /// Runs a shell line that must succeed as the step `id`.
    #[track_caller]
    pub fn step(&self, id: &str, line: &str) -> String {
        self.ctl_sh(&format!("--id {id} run"), &format!("set -e; {line}")).ok()
    }

    /// Starts a command that runs `line`, and then goes on until it is waited for.
    pub fn start(&self, id: &str, line: &str) -> std::process::Child {
        let mut client = self.client();
        client.args(["--id", id, "run", "--", "sh", "-c", &format!("{line}; echo; cat")]);
        let mut child = client.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        std::io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
        child
    }

    #[track_caller]
    pub fn look(&self) -> String {
        self.sh(LOOK).ok()
    }

    /// Runs a shell line as the owner, and has a branch merge what that changed.
    #[track_caller]
    pub fn owner(&self, line: &str) {
        if !self.is_branch {
            // This waits until the last step is captured. A file that is saved before then is wholly the owner's.
            self.ctl("history").ok();
        }
        self.sandbox.as_owner(line);
        if self.is_branch {
            self.sandbox.ctl("branch update b").ok();
        }
    }

    /// The steps, newest first.
    #[track_caller]
    pub fn steps(&self) -> Vec<Value> {
        self.ctl("--json history").json()["history"]["steps"].as_array().cloned().unwrap_or_default()
    }
}

impl Execctl for Place<'_> {
    fn client(&self) -> Command {
        let mut execctl = self.sandbox.client();
        execctl.words(if self.is_branch { "--branch b" } else { "--history" });
        execctl
    }
}
