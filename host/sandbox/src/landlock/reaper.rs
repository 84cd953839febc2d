//! Leaving no process behind, without a pid namespace.
//!
//! The reaper is execd's parent. Both are subreapers and inherit every orphan, and whichever outlives the other kills
//! all that it has inherited.

use std::fs;
use std::io::{self, PipeReader, Read};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::io::{DupFlags, dup3};
use rustix::net::Shutdown;
use rustix::process::{DumpableBehavior, Pid, Signal, WaitOptions, WaitStatus, getpid, kill_process, wait};

use crate::order::SWEEP;
use crate::sys::{self, Alone, signals};

/// What the reaper passes on to execd, so that whoever started it can take it for execd.
const PASSED_ON: [Signal; 4] = [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT];
const ANY_KIND: WaitOptions = WaitOptions::from_bits_retain(libc::__WALL as u32);

/// A pipe that gives end of file when the reaper dies.
pub struct Lifeline(PipeReader);

/// Makes this process the reaper, and returns in its child, with every signal blocked. Neither can be traced.
/// The reaper deletes `scratch` and ends as execd did. If `tied`, it ends the cell when its parent dies.
pub fn split(alone: &Alone, channel: &mut OwnedFd, scratch: &Path, tied: bool) -> io::Result<Lifeline> {
    let fork = || {
        signals::block_all();
        sys::signals::keep_children();
        rustix::process::set_parent_process_death_signal(tied.then_some(SWEEP))?;
        rustix::process::set_child_subreaper(Some(getpid()))?;
        let (lifeline, held) = io::pipe()?;
        io::Result::Ok((lifeline, held, alone.fork(libc::SIGCHLD)?))
    };
    let (lifeline, held, execd) = fork().inspect_err(|_| _ = crate::remove::tree(scratch))?;
    if execd.is_none() {
        execd::program::offer_commands_to_oom_killer();
    }
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let Some(execd) = execd else {
        rustix::thread::set_name(c"execd")?;
        return Ok(Lifeline(lifeline));
    };
    let _ = rustix::thread::set_name(c"reaper");
    // The peer must see the channel end with execd.
    let _ = dup3(&held, channel, DupFlags::CLOEXEC);
    let status = wait_for(execd);
    sweep();
    let _ = crate::remove::tree(scratch);
    match status.terminating_signal() {
        Some(signal) => signals::die_by(signal),
        None => std::process::exit(status.exit_status().unwrap_or(1)),
    }
}

/// Waits for execd's end.
fn wait_for(execd: Pid) -> WaitStatus {
    loop {
        let taken = signals::next();
        if taken == SWEEP.as_raw() {
            let _ = kill_process(execd, Signal::KILL);
        } else if let Some(signal) = PASSED_ON.iter().find(|it| it.as_raw() == taken) {
            let _ = kill_process(execd, *signal);
        }
        while let Ok(Some((child, status))) = wait(WaitOptions::NOHANG | ANY_KIND) {
            if child == execd {
                return status;
            }
        }
    }
}

impl Lifeline {
    /// Ends execd and its commands at once if the reaper is killed.
    pub fn watch(mut self, channel: &OwnedFd) -> io::Result<()> {
        let channel = channel.try_clone()?;
        let watch = move || {
            let _ = self.0.read_exact(&mut [0]);
            let _ = rustix::net::shutdown(channel, Shutdown::Both);
            sweep();
        };
        std::thread::Builder::new().name("lifeline".into()).spawn(watch).map(drop)
    }
}

/// Kills every process beneath this one. Each that dies leaves its children to us, for the next round.
pub fn sweep() {
    loop {
        // It must not block: a child's death is kept from us while a process that is yet to be killed traces it.
        match wait(ANY_KIND | WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Err(_) => return,
            Ok(None) => {
                // A child's id cannot pass to a stranger before it is reaped.
                children().into_iter().for_each(|child| _ = kill_process(child, Signal::KILL));
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        }
    }
}

fn children() -> Vec<Pid> {
    let listed = || -> io::Result<String> {
        let lists =
            fs::read_dir("/proc/self/task")?.map(|task| fs::read_to_string(task?.path().join("children")));
        lists.collect()
    };
    let is_child = |pid: &Pid| ProcStat::of(*pid).is_some_and(|it| it.parent == Some(getpid()));
    match listed() {
        Ok(listed) => listed.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect(),
        // Not every kernel keeps those lists.
        Err(_) => all_pids().filter(is_child).collect(),
    }
}

/// Every process of the machine.
pub fn all_pids() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

/// The parent and process group in /proc/PID/stat.
pub struct ProcStat {
    pub parent: Option<Pid>,
    pub group: Option<Pid>,
}

impl ProcStat {
    pub fn of(pid: Pid) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let mut ids =
            stat.rsplit_once(") ")?.1.split(' ').skip(1).map(|id| id.parse().ok().filter(|id| *id > 0));
        Some(Self { parent: ids.next()?.and_then(Pid::from_raw), group: ids.next()?.and_then(Pid::from_raw) })
    }
}
