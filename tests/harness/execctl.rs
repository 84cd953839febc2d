//! The ways to call execctl, for everything that knows how to start it.

use super::*;

/// What tests put in the files that no command may read.
pub const SECRET: &str = "the canary's song";

pub trait Execctl {
    /// execctl, ready to start, with what it needs to reach this host or backend.
    fn client(&self) -> Command;

    fn execctl(&self, args: &[&str]) -> Ran {
        self.client().args(args).run()
    }

    fn execctl_with(&self, stdin: impl AsRef<[u8]>, args: &[&str]) -> Ran {
        let mut child = self.client().args(args).converse();
        let (mut pipe, stdin) = (child.stdin.take().unwrap(), stdin.as_ref());
        std::thread::scope(|scope| {
            scope.spawn(move || pipe.write_all(stdin));
            finish(child)
        })
    }

    /// Runs it with arguments that spaces separate.
    fn ctl(&self, words: &str) -> Ran {
        self.client().words(words).run()
    }

    /// The same, with a shell line as the command.
    fn ctl_sh(&self, words: &str, line: &str) -> Ran {
        self.client().words(words).args(["--", "sh", "-c", line]).run()
    }

    /// Starts it in the background.
    fn spawn(&self, words: &str) -> Child {
        self.client().words(words).spawn().unwrap()
    }

    /// Runs a shell line in the cell.
    fn sh(&self, line: &str) -> Ran {
        self.sh_with(&[], line)
    }

    /// The same, with flags before the verb.
    fn sh_with(&self, flags: &[&str], line: &str) -> Ran {
        self.execctl(&[flags, &["run", "--", "sh", "-c", line]].concat())
    }

    /// Starts a shell line as its command, with stdin kept open, and waits for the first line that it prints.
    #[track_caller]
    fn begin(&self, words: &str, line: &str) -> Child {
        first_line(self.client().words(words).args(["sh", "-c", line]).stdin(Stdio::piped())).0
    }

    /// Keeps the cell in use, until the child is given to [`finish`].
    #[track_caller]
    fn hold(&self) -> Child {
        self.begin("run", "echo up; cat")
    }

    /// Requires that each line runs in the cell, and fails.
    #[track_caller]
    fn all_fail(&self, flags: &[&str], lines: &[impl AsRef<OsStr>]) {
        let script = r#"for line; do sh -nc "$line" || exit; sh -c "$line" >&2 && echo "$line"; done; true"#;
        let ran = self.client().args(flags).args(["run", "--", "sh", "-c", script, "sh"]).args(lines).run();
        assert_eq!(ran.ok(), "", "these succeeded");
        assert!(!ran.stderr.contains(SECRET) && !ran.stderr.contains(": not found"), "{}", ran.stderr);
    }

    fn hello(&self) -> Value {
        self.execctl_with(r#"{"hello": {}}"#, &["call"]).json()["hello"].take()
    }

    fn limit(&self, name: &str) -> usize {
        self.hello()["limits"][name].as_str().unwrap().parse().unwrap()
    }
}

impl Execctl for Sandbox {
    fn client(&self) -> Command {
        self.program("execctl")
    }
}
