//! The machine's processes, as a test sees them from outside any cell.

use std::fmt::Display;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};

use super::{Ran, eventually};

/// Runs a program to its end.
#[track_caller]
pub fn run(command: &mut Command) -> Ran {
    command.output().unwrap().into()
}

/// Starts a program, and waits for the first line that it prints.
#[track_caller]
pub fn first_line(command: &mut Command) -> (Child, String) {
    let (mut child, mut line) = (command.spawn().unwrap(), String::new());
    BufReader::with_capacity(1, child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert!(!line.is_empty(), "{:?}", finish(child));
    (child, line.trim_end().into())
}

/// Closes a program's stdin, and waits for it.
pub fn finish(child: Child) -> Ran {
    child.wait_with_output().unwrap().into()
}

#[track_caller]
pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// Stops a process until it is sent `CONT`.
#[track_caller]
pub fn freeze(pid: u32) {
    signal(pid, Signal::STOP);
    eventually("the process is stopped", || stat(pid, 0).as_deref() == Some("T"));
}

pub fn is_alive(pid: impl Display) -> bool {
    stat(pid, 0).is_some_and(|state| state != "Z")
}

pub fn parent_of(pid: u32) -> Option<u32> {
    stat(pid, 1)?.parse().ok()
}

/// A process and all beneath it.
pub fn family(pid: u32) -> Vec<u32> {
    let all =
        fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    all.filter(|&it| std::iter::successors(Some(it), |&it| parent_of(it)).any(|it| it == pid)).collect()
}

/// One of the fields that follow the process's name.
fn stat(pid: impl Display, field: usize) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.split(' ').nth(field).map(String::from)
}
