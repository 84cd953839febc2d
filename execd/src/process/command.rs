//! One command, as the actions on it see it.

use std::sync::Mutex;
use std::time::Duration;

use execd_proto::{Code, CommandStatus, Effect, Ending, Error, Process, Result};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::bounds::Bound;
use super::log::Log;
use super::screen::Display;
use super::stdin::Stdin;
use super::terminal::Terminal;
use super::tree::{Member, Tree, Usage};

/// The time between asking processes to end and killing them.
pub(super) const GRACE: Duration = Duration::from_secs(2);
pub(super) const LISTED_PROCESSES: usize = 32;
/// How long a killed command is given to be reported as ended.
const KILL_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Command {
    pub handle: String,
    pub line: String,
    pub tree: Tree,
    pub bound: Option<Bound>,
    pub asked: Instant,
    /// Made by the first `screen`, and only used away from the event loop.
    pub display: Mutex<Option<Display>>,
    pub state: watch::Sender<State>,
}

pub(super) struct State {
    pub phase: Phase,
    /// It stays set after the process is reaped, when the pid may have been reused.
    pub pid: Option<Pid>,
    pub log: Log,
    /// When it last wrote, or else when it was asked for.
    pub last_output: Instant,
    pub stdin: Stdin,
    pub terminal: Option<Terminal>,
    pub killed: bool,
    /// Its processes were ended because they used up the workspace's.
    pub out_of_processes: bool,
    /// What its processes had used when they were told to end. wait4 would miss those that die together with their
    /// parent.
    pub used: Usage,
    /// When the caller that asked for `every_byte` last read, for as long as it may still need this log.
    pub last_read: Option<Instant>,
}

pub(super) enum Phase {
    Starting,
    /// No process could be made, and the command is forgotten.
    Refused(Error),
    /// Its process has not been reaped, so its pid and group are still its own.
    Running,
    /// Its process is reaped, and the last of its output is being collected.
    Draining,
    Ended(Ending),
}

impl State {
    pub fn ending(&self) -> Option<&Ending> {
        if let Phase::Ended(ending) = &self.phase { Some(ending) } else { None }
    }

    /// Whether there is nothing more to wait for.
    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Refused(_) | Phase::Ended(_))
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.phase, Phase::Refused(_))
    }

    pub fn pid_number(&self) -> u32 {
        self.pid.map_or(0, |pid| pid.as_raw_pid().unsigned_abs())
    }

    /// Lets the output before `offset` be dropped. Output after the command's end is never held for the reader.
    pub fn release(&mut self, offset: u64) {
        let all = self.ending().is_some_and(|ending| offset >= ending.output_bytes) || offset == u64::MAX;
        self.log.release(if all { u64::MAX } else { offset });
        if all {
            self.last_read = None;
        }
    }
}

impl Command {
    /// Waits until `holds`.
    pub async fn until(&self, holds: impl FnMut(&State) -> bool) {
        let _ = self.state.subscribe().wait_for(holds).await;
    }

    /// Changes the state, and wakes those who wait on it.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut result = None;
        self.state.send_modify(|state| result = Some(change(state)));
        result.expect("send_modify calls its argument")
    }

    /// Waits until the command has a process, or never will.
    pub async fn started(&self) -> Result<()> {
        self.until(|state| !matches!(state.phase, Phase::Starting)).await;
        if let Phase::Refused(error) = &self.state.borrow().phase { Err(error.clone()) } else { Ok(()) }
    }

    /// Signals the command's own process group, and says whether its process is still there.
    pub fn signal_group(&self, signal: Signal) -> bool {
        match *self.state.borrow() {
            State { phase: Phase::Running, pid: Some(pid), .. } => kill_process_group(pid, signal).is_ok(),
            _ => false,
        }
    }

    /// Ends every process of the command: SIGTERM first, and SIGKILL after `grace`.
    pub async fn end_processes(&self, grace: Duration) -> Result<()> {
        // A stopped process must run to act on a signal, and an interactive shell heeds only a hang-up.
        let graceful: &[Signal] = match self.state.borrow().terminal {
            Some(_) => &[Signal::TERM, Signal::HUP, Signal::CONT],
            None => &[Signal::TERM, Signal::CONT],
        };
        let used = self.tree.usage().await;
        self.update(|state| state.used = state.used.max(used));
        let ended = self.tree.end(graceful, grace).await;
        // This reaches the command's own process even if it has changed the limit that holds its tag.
        self.signal_group(Signal::KILL);
        ended.map_err(|error| cannot_scan(error).with_effect(Effect::Unknown))
    }

    /// Ends the command and all that it started.
    pub async fn kill(&self, grace: Duration) -> Result<()> {
        self.update(|state| state.killed = true);
        // Bounded, because a process that was stopped before its exec never starts. It has its tag, so it is still
        // killed.
        if let Ok(started) = timeout(KILL_TIMEOUT, self.started()).await {
            started?;
        }
        self.end_processes(grace).await?;
        let _ = timeout(KILL_TIMEOUT, self.until(State::is_over)).await;
        // The log stays readable, but may now be evicted by newer ones.
        self.update(|state| state.last_read = None);
        Ok(())
    }

    /// Describes the command, with those of `members` that are its own.
    pub fn status(&self, members: &[Member]) -> CommandStatus {
        let state = self.state.borrow();
        let own = || members.iter().filter(|member| member.tag == self.tree.tag());
        let process =
            |it: &Member| Process { pid: it.pid.as_raw_pid().unsigned_abs(), name: it.name.clone() };
        CommandStatus {
            command: self.handle.clone(),
            line: self.line.clone(),
            pid: state.pid_number(),
            age_ms: self.asked.elapsed().as_millis() as u64,
            size: state.terminal.as_ref().map(Terminal::size),
            output_bytes: state.log.len(),
            held: state.log.is_full(),
            ending: state.ending().cloned(),
            processes: own().take(LISTED_PROCESSES).map(process).collect(),
            process_count: own().count() as u32,
            preparing: String::new(),
        }
    }
}

pub(super) fn cannot_scan(error: std::io::Error) -> Error {
    let next = "Try again; if it lasts, ask the operator to make /proc readable.";
    Error::new(Code::Io, format_args!("cannot list processes: {error}"), next)
        .with_retry(execd_proto::Retry::Later)
}
