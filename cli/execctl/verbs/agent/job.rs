//! Standing in for the shell of an agent that has a terminal.
//!
//! At Ctrl-Z an agent puts its screen away, stops itself, and waits for SIGCONT. With no shell above it the kernel would
//! drop the stop, and the agent would wait for ever. Here it is stopped, and continued at once.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, getpid, getsid, kill_process, kill_process_group, waitpid};
use rustix::stdio::stdin;
use rustix::termios::{isatty, tcsetpgrp};

use crate::verbs::process::stdio;

/// The first process on a terminal runs itself again as the foreground job, and gives the code that that exits with. The job
/// gets `None` once it has the terminal, and so does a process without one.
pub fn run_as_job() -> io::Result<Option<ExitCode>> {
    if !isatty(stdin()) || getsid(None)? != getpid() {
        while stdio::is_behind(stdin()) {
            std::thread::sleep(Duration::from_millis(1));
        }
        return Ok(None);
    }
    let mut again = Command::new(std::env::current_exe()?);
    let job = Pid::from_child(&again.args(std::env::args_os().skip(1)).process_group(0).spawn()?);
    tcsetpgrp(stdin(), job)?;
    while let Some((_, status)) = waitpid(Some(job), WaitOptions::UNTRACED)? {
        if let Some(code) = status.exit_status() {
            return Ok(Some((code as u8).into()));
        }
        if let Some(signal) = status.terminating_signal() {
            // The user's terminal is reset only after a command that was killed.
            Signal::from_named_raw(signal).into_iter().try_for_each(|it| kill_process(getpid(), it))?;
            return Ok(Some((128 | signal as u8).into()));
        }
        kill_process_group(job, Signal::CONT)?;
    }
    Err(io::ErrorKind::UnexpectedEof.into())
}
