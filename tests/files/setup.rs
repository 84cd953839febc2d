//! Workspaces as the tests of files, edits, searches and commands need them.

use std::process::{Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::harness::{Daemon, Ran, Sandbox, Tree};

/// An execd on a workspace that has these files.
pub fn serving(files: &[(&str, &str)]) -> Daemon {
    let daemon = Daemon::start();
    files.iter().for_each(|(path, content)| daemon.tree.write(path, content));
    daemon
}

/// Keeps exchanging the directory `dir` with a symlink to `../private`, until the function that it returns is called.
pub fn keep_swapping(tree: &Tree, pause_us: u64) -> impl FnOnce() {
    tree.symlink("link", "../private");
    let (dir, link, (running, stopped)) = (tree.mkdir("dir").root, tree.path("link"), channel::<()>());
    // It also stops when the test panics.
    let swapper = std::thread::spawn(move || {
        while stopped.recv_timeout(Duration::from_micros(pause_us)) == Err(RecvTimeoutError::Timeout) {
            renameat_with(CWD, &dir, CWD, &link, RenameFlags::EXCHANGE).unwrap();
        }
    });
    move || {
        drop(running);
        swapper.join().unwrap();
    }
}

/// Runs a shell with the sandbox's home. `shell` ends with the line to run, in which `$0` is execctl.
pub fn with_execctl(sandbox: &Sandbox, shell: &mut Command) -> Ran {
    shell.env("HOME", &sandbox.home.root).arg(sandbox.program("execctl").get_program());
    shell.stdin(Stdio::null()).output().unwrap().into()
}

/// Whether a shell line succeeds here, outside any cell.
pub fn succeeds(tree: &Tree, line: &str) -> bool {
    tree.command("sh").args(["-c", line]).output().unwrap().status.success()
}
