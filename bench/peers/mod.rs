//! What a user would pick instead. Each server is reached over its stdio or a Unix socket, by one blocking client.

mod codex;
mod json_rpc;
mod mcp;
mod swe_rex;
pub mod wrappers;

use std::process::{Child, Command};

use crate::harness::Tree;
pub use codex::Codex;

/// The small actions. `file` is in the server's directory, and holds 4 KiB.
pub trait Server {
    fn read(&mut self, file: &str);

    fn write(&mut self, file: &str);

    /// Says whether the server can run commands.
    fn run_true(&mut self) -> bool;
}

/// Those that are installed, each working in `tree`.
pub fn servers(tree: &Tree, home: &Tree) -> Vec<(&'static str, Box<dyn Server>)> {
    fn boxed(server: Option<impl Server + 'static>) -> Option<Box<dyn Server>> {
        Some(Box::new(server?))
    }
    let all = [
        ("Codex", boxed(Codex::start(tree, home, false))),
        ("Codex, sandboxed", boxed(Codex::start(tree, home, true))),
        ("MCP filesystem server", boxed(mcp::Filesystem::start(tree, home))),
        ("SWE-ReX", boxed(swe_rex::SweRex::start(tree, home))),
    ];
    all.into_iter().filter_map(|(name, server)| Some((name, server?))).collect()
}

/// A peer's program, with nothing of the caller's environment but PATH.
pub fn command(program: impl AsRef<std::ffi::OsStr>, tree: &Tree, home: &Tree) -> Command {
    let mut command = tree.command(program);
    command.env("HOME", &home.root).envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command
}

struct Killed(Child);

impl Drop for Killed {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
