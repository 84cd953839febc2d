//! The peers that wrap one command in a sandbox. Each gives the line that the command is added to.

use std::process::Command;

use super::{Codex, command};
use crate::harness::Sandbox;
use crate::measure::installed;

pub type Wrapper<'a> = Box<dyn Fn() -> Command + 'a>;

fn wrapper<'a>(sandbox: &'a Sandbox, program: std::path::PathBuf, args: &[&str]) -> Wrapper<'a> {
    let args: Vec<_> = args.iter().map(|arg| arg.to_string()).collect();
    Box::new(move || {
        let mut command = command(&program, &sandbox.tree, &sandbox.home);
        command.args(&args);
        command
    })
}

pub fn bubblewrap(sandbox: &Sandbox) -> Option<Wrapper<'_>> {
    let args = ["--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", "--unshare-all"];
    Some(wrapper(sandbox, installed("bwrap")?, &args))
}

/// Its own options may follow, then `--`.
pub fn sandlock(sandbox: &Sandbox) -> Option<Wrapper<'_>> {
    let root = sandbox.tree.root.to_str().unwrap();
    let system = ["/usr", "/lib", "/lib64", "/bin", "/etc"].into_iter().filter(|dir| sandbox.tree.has(dir));
    let args: Vec<_> = ["run", "-w", root, "--workdir", root]
        .into_iter()
        .chain(system.flat_map(|dir| ["-r", dir]))
        .collect();
    Some(wrapper(sandbox, installed("sandlock")?, &args))
}

/// All but bubblewrap, which stands for the floor.
pub fn others(sandbox: &Sandbox) -> Vec<(&'static str, Wrapper<'_>)> {
    let all = [
        ("sandlock", sandlock(sandbox)),
        ("codex sandbox", Codex::program().map(|codex| wrapper(sandbox, codex, &["sandbox"]))),
        ("sandbox-runtime", installed("srt").map(|srt| wrapper(sandbox, srt, &[]))),
    ];
    all.into_iter().filter_map(|(name, wrapper)| Some((name, wrapper?))).collect()
}
