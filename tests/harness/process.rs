//! The programs that a test starts, and the machine's processes as a test sees them from outside any cell.

use std::fmt::Display;

use rustix::process::{Pid, kill_process};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, SeccompRule};

use super::*;

/// Starts a program, and waits for the first line that it prints.
#[track_caller]
pub fn first_line(command: &mut Command) -> (Child, String) {
    let mut child = command.spawn().unwrap();
    let Some(line) = child.next_line() else { panic!("{:?}", finish(child)) };
    (child, line)
}

/// Closes a program's stdin, and waits for it.
pub fn finish(child: Child) -> Ran {
    child.wait_with_output().unwrap().into()
}

#[track_caller]
pub fn signal(pid: u32, signal: Signal) {
    try_signal(pid, signal).unwrap();
}

/// Sends a signal to a process that may have ended.
pub fn try_signal(pid: u32, signal: Signal) -> rustix::io::Result<()> {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal)
}

/// The children of all of a process's threads.
pub fn children(pid: u32) -> Vec<i32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let lists = threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok());
    lists.collect::<String>().split_whitespace().map(|pid| pid.parse().unwrap()).collect()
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

/// Shorthands for a `Command`.
pub trait Launch {
    /// Adds arguments that spaces separate.
    fn words(&mut self, words: &str) -> &mut Self;

    /// Runs the program to its end.
    fn run(&mut self) -> Ran;

    /// Whether the program is there, and succeeds.
    fn works(&mut self) -> bool;

    /// Starts the program with pipes for stdin and stdout.
    fn converse(&mut self) -> Child;
}

impl Launch for Command {
    fn words(&mut self, words: &str) -> &mut Self {
        self.args(words.split_whitespace())
    }

    #[track_caller]
    fn run(&mut self) -> Ran {
        self.output().unwrap().into()
    }

    fn works(&mut self) -> bool {
        self.output().is_ok_and(|output| output.status.success())
    }

    fn converse(&mut self) -> Child {
        self.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
    }
}

/// A dialogue in lines with a running program.
pub trait Dialogue {
    /// Reads no further than the line's end, so that [`finish`] gets the rest.
    fn next_line(&mut self) -> Option<String>;

    fn tell(&mut self, line: &str);

    #[track_caller]
    fn line(&mut self) -> String {
        self.next_line().expect("the program prints a line")
    }

    /// Kills the program, and waits for it.
    fn end(&mut self);
}

impl Dialogue for Child {
    fn next_line(&mut self) -> Option<String> {
        BufReader::with_capacity(1, self.stdout.as_mut().unwrap()).lines().next().map(|line| line.unwrap())
    }

    fn tell(&mut self, line: &str) {
        writeln!(self.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    fn end(&mut self) {
        let _ = self.kill().and_then(|()| self.wait());
    }
}

/// Has the programs that tests start take signals in the default way, although `nohup` or a shell's `&` made this
/// process ignore them. exec keeps a signal ignored, and resets one that has a handler, so each gets a handler.
pub fn stop_passing_on_ignored_signals() {
    use tokio::signal::unix::{SignalKind, signal};
    static ONCE: std::sync::Once = std::sync::Once::new();
    let catch_ignored = || {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:\t")).unwrap();
        let is_ignored = |number: &i32| u64::from_str_radix(mask, 16).unwrap() >> (number - 1) & 1 == 1;
        let ignored =
            [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM].into_iter().filter(is_ignored);
        // tokio's handlers outlast their runtime.
        runtime().block_on(async {
            ignored.for_each(|number| drop(signal(SignalKind::from_raw(number)).unwrap()))
        });
    };
    // The caller's thread may be inside a runtime already.
    ONCE.call_once(|| std::thread::spawn(catch_ignored).join().unwrap());
}

pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Makes a system call fail on this thread, and in all that it starts. With no `rules` it always fails.
pub fn fail_system_call(number: i64, rules: Vec<SeccompRule>, errno: i32) {
    let (failure, arch) = (SeccompAction::Errno(errno as u32), std::env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new([(number, rules)].into(), SeccompAction::Allow, failure, arch).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}
