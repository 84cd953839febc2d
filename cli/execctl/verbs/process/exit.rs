//! The exit code of a verb that stands in for a command.

use std::process::ExitCode;

use execd_proto::ending::How;
use execd_proto::{Ending, Error, Result, text};
use rustix::process::Signal;

use super::console::Interruption;
use crate::{report, show};

pub fn exit_as(ending: Option<&Ending>) -> Result<ExitCode> {
    note_paths(ending);
    if ending.is_some_and(|ending| ending.out_of_memory) {
        report::note("execctl: the command was killed: out of memory (the workspace's limit is --memory)");
    }
    if ending.is_some_and(|ending| ending.out_of_processes) {
        report::note("execctl: the command ran out of processes (the workspace's limit is --pids)");
    }
    if let Some(why) = ending.and_then(Ending::why_stopped) {
        note!("execctl: the command was killed, since {why}");
    }
    let code = match ending.and_then(|ending| ending.how.as_ref()) {
        Some(How::ExitCode(code)) => Ok(u8::try_from(*code).unwrap_or(u8::MAX).into()),
        Some(How::Signal(signal)) => Ok((128 | *signal as u8).into()),
        Some(How::TimedOut(_)) => {
            report::note("execctl: the command timed out");
            Ok(124.into())
        }
        Some(How::NotStarted(why)) => {
            let (code, exit) = if why.not_found { ("not_found", 127) } else { ("io", 126) };
            note!("error[{code}]: {}", text::show_line(&why.message));
            Ok(exit.into())
        }
        None => Err(Error::outcome_unknown("its exit status was lost")),
    };
    note_walls(ending);
    code
}

/// Names the walls that a command seems to have run into.
pub fn note_walls(ending: Option<&Ending>) {
    for wall in ending.into_iter().flat_map(|ending| &ending.walls) {
        note!("execctl: {}", text::show_line(&wall.message));
    }
}

/// Names the paths that a command's caller must know about.
pub fn note_paths(ending: Option<&Ending>) {
    ending.into_iter().flat_map(show::noted_paths).for_each(|line| note!("execctl: {line}"));
}

pub fn exit_after(interruption: Interruption) -> Result<ExitCode> {
    match interruption {
        Interruption::Signalled(signal) => Ok(by_signal(signal)),
        Interruption::PipeClosed => Ok(by_signal(Signal::PIPE)),
        Interruption::Escaped => Ok(ExitCode::SUCCESS),
        Interruption::Failed(error) => Err(error),
    }
}

pub fn by_signal(signal: Signal) -> ExitCode {
    (128 | signal.as_raw() as u8).into()
}
