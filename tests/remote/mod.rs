//! `execctl stdio`, `--via`, and clients that lose their connection.

mod client;
mod ssh;
mod stdio;

use crate::harness::*;

/// A command that notes its run, prints half of `all_output`, waits for a file `go`, and prints the rest.
const HALTING: &str =
    "echo run >> runs; seq 400000; touch halfway; until [ -e go ]; do sleep 0.01; done; seq 400001 800000";

fn all_output() -> String {
    (1..=800_000).map(|n| format!("{n}\n")).collect()
}

/// Stands in for a login on the sandbox's machine: it prints a banner, and runs its arguments in the home there,
/// with none of the caller's variables. While there is a file `closed` it waits.
struct Login {
    script: PathBuf,
    notes: Tree,
}

impl Login {
    fn new(far: &Sandbox) -> Self {
        let notes = far.outside.mkdir("login");
        let execctl = far.path_of("execctl");
        let programs = execctl.parent().unwrap().display();
        let (at, home) = (notes.root.display(), far.home.root.display());
        let user = far.home.owner.map(|uid| format!("setpriv --reuid {uid} --regid {uid} --clear-groups"));
        let script = format!(
            "echo $$ >> {at}/pids; while [ -e {at}/closed ]; do sleep 0.01; done\n\
             printf 'Welcome\\n\\0\\0\\0\\1 no newline'; echo 'a warning' >&2; cd {home}\n\
             exec env -i HOME={home} PATH={home}/.local/bin:{programs}:/usr/bin:/bin {} \"$@\"\n",
            user.unwrap_or_default()
        );
        notes.write("login", script);
        notes.write("pids", "");
        Self { script: notes.path("login"), notes }
    }

    fn command(&self) -> String {
        format!("sh {}", self.script.display())
    }

    fn count(&self) -> usize {
        self.notes.read("pids").lines().count()
    }

    /// Signals the latest login's `execctl stdio`.
    fn signal(&self, signal: Signal) {
        let pid = self.notes.read("pids").lines().last().unwrap().parse().unwrap();
        crate::harness::signal(pid, signal);
    }

    fn close(&self) {
        self.notes.write("closed", "");
    }

    fn open(&self) {
        fs::remove_file(self.notes.path("closed")).unwrap();
    }

    fn await_count(&self, count: usize) {
        eventually("the client comes back", || self.count() >= count);
    }
}
