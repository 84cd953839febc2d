//! The clients in other languages and the examples, each driven by a real program in its language.

mod native;
mod python;
mod scenario;
mod typescript;

use crate::harness::*;

/// Copies a file or a tree to where the sandbox's user can read it, as the checkout may be private.
fn bring(sandbox: &Sandbox, from: &Path, name: &str) -> PathBuf {
    let to = sandbox.outside.path(name);
    Command::new("cp").arg("-RL").args([from, &to]).run().ok();
    Command::new("chmod").words("-R a+rX").arg(&to).run().ok();
    to
}

/// A program of the sandbox's user, with `execctl` and `execd` on its PATH.
fn program(sandbox: &Sandbox, program: impl AsRef<OsStr>) -> Command {
    let execctl = sandbox.path_of("execctl");
    let mut command = sandbox.command(program);
    command.env("PATH", format!("{}:{PATH}", execctl.parent().unwrap().display()));
    command.env("TMPDIR", sandbox.outside.mkdir("tmp").root).stdin(Stdio::null());
    command
}
