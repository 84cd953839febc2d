//! The workspace's commands: starting them, finding them by handle, and letting old ones go.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use execd_proto::{Code, Error, Result};
use execd_tree::Root;
use execd_tree::parallel::lock;
use futures_util::future::join_all;
use rustix::process::Signal;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Confine;
use super::bounds::{self, Bounds};
use super::command::{Command, GRACE, Phase, State, cannot_scan};
use super::launch::{Ends, Env, LISTED_LINE_BYTES, Launch, cannot_start};
use super::log::Log;
use super::spawner::Spawner;
use super::stdin::Stdin;
use super::supervise::supervise;
use super::terminal::{Terminal, TerminalLoop};
use super::tree::{Member, TAG_LIMIT, Tags, Usage};
use crate::monitor::Monitor;
use crate::walls::{Started, Walls};

pub(super) const MAX_RUNNING: usize = 128;
/// The most commands of any kind: running, ended with processes or unread output left, or just remembered.
pub(super) const MAX_KEPT: usize = 384;
/// How many finished commands are remembered, and as many again of those that were detached.
pub(super) const KEPT_FINISHED: usize = 64;
/// The memory that the logs of each of those two kinds may take.
pub(super) const KEPT_LOG_BYTES: usize = 16 << 20;
/// How long a finished command's log waits for a silent caller that wants every byte.
pub(super) const READER_TIMEOUT: Duration = Duration::from_secs(600);
/// Letting a command go takes a scan for its processes, so it is done for this many at once.
const BATCH: usize = 32;

pub(crate) struct Commands {
    pub root: Arc<Root>,
    /// What every command's environment starts from.
    pub env: Env,
    /// The names in `env` that a caller's environment does not replace.
    fixed_env: Vec<String>,
    /// Held while a wait's pattern is compiled, so that one at a time takes that memory.
    pub(super) compiling: tokio::sync::Mutex<()>,
    pub monitor: Arc<Monitor>,
    walls: Arc<Walls>,
    spawner: Arc<Spawner>,
    tags: Tags,
    bounds: Option<Bounds>,
    /// Oldest first.
    listed: Mutex<Vec<Entry>>,
}

struct Entry {
    command: Arc<Command>,
    /// No reply has reported its ending, so it is counted separately and a stream of other commands cannot evict it.
    detached: bool,
}

impl Commands {
    pub fn new(
        env: Env,
        fixed_env: Vec<String>,
        confine: Option<Confine>,
        bounds: Option<Bounds>,
        monitor: Arc<Monitor>,
        hosted: bool,
    ) -> io::Result<Self> {
        Ok(Self {
            walls: Walls::new(monitor.root.clone(), monitor.path.clone(), &env, hosted).into(),
            root: monitor.root.clone(),
            env,
            fixed_env,
            monitor,
            bounds,
            compiling: Default::default(),
            tags: Tags::new()?,
            spawner: Spawner::new(confine)?.into(),
            listed: Mutex::default(),
        })
    }

    /// Those of a caller's variables that commands get.
    pub(super) fn inherited(&self, mut callers: Env) -> Env {
        callers.retain(|name, _| !self.fixed_env.contains(name));
        callers
    }

    /// Ends every command and all that they left running.
    pub async fn shutdown(&self) {
        let listed = self.list();
        listed
            .iter()
            .for_each(|it| it.update(|state| state.killed |= matches!(state.phase, Phase::Starting)));
        let _ = tokio::time::timeout(GRACE, join_all(listed.iter().map(|command| command.started()))).await;
        if let Err(error) = self.tags.all().end(&[Signal::TERM, Signal::HUP, Signal::CONT], GRACE).await {
            tracing::warn!("cannot find what commands left running: {error}");
        }
        listed.iter().for_each(|command| _ = command.signal_group(Signal::KILL));
        // So that they are reaped.
        let over = join_all(listed.iter().map(|command| command.until(State::is_over)));
        let _ = tokio::time::timeout(GRACE, over).await;
    }

    /// Starts a command that other actions can find by `handle` from now on.
    pub(super) fn start(&self, handle: &str, mut launch: Launch, detached: bool) -> Result<Arc<Command>> {
        let mut listed = lock(&self.listed);
        listed.retain(|entry| !entry.command.state.borrow().is_refused());
        let running = || listed.iter().filter(|entry| !entry.command.state.borrow().is_over());
        if running().any(|entry| entry.command.handle == handle) {
            return Err(Error::id_conflict());
        }
        if running().count() >= MAX_RUNNING {
            let next = "Wait for a command to end, or kill one that `ps` lists, then send this again.";
            return Err(Error::new(Code::Busy, format_args!("{MAX_RUNNING} commands are running"), next));
        }
        if listed.len() >= MAX_KEPT {
            let message = format_args!("{MAX_KEPT} commands are running, or left processes or unread output");
            return Err(Error::new(Code::Busy, message, "Kill some that `ps` lists, then send this again."));
        }
        let cwd = std::fs::read_link(format!("/proc/self/fd/{}", launch.cwd.as_raw_fd()));
        let cwd = cwd.unwrap_or_else(|_| self.monitor.path.clone());
        let started = self.walls.start(&launch.argv, &launch.env, cwd, std::mem::take(&mut launch.withheld));
        let command = self.spawn(handle, launch, Some((self.monitor.clone(), started)))?;
        listed.push(Entry { command: command.clone(), detached });
        Ok(command)
    }

    /// Starts a command without registering it.
    pub(super) fn spawn(
        &self,
        handle: &str,
        launch: Launch,
        observers: Option<(Arc<Monitor>, Started)>,
    ) -> Result<Arc<Command>> {
        let (line, size, limit, every_byte) =
            (launch.line(), launch.terminal, launch.timeout, launch.every_byte);
        let stdin = Stdin::new(launch.stdin.clone(), launch.keep_stdin, size.is_some());
        let own_loop =
            size.map(|_| TerminalLoop::start()).transpose().map_err(|error| cannot_start(&error))?;
        // Descriptors and tasks register with the runtime that is entered: the terminal's own, if it has one.
        let runtime = own_loop.as_ref().map_or_else(Handle::current, |own| own.handle.clone());
        let main_loop = Handle::current();
        let _entered = runtime.enter();
        let (mut image, ends) = launch.prepare()?;
        let mut program = image.argv[0].to_string_lossy().into_owned();
        program.truncate(program.floor_char_boundary(LISTED_LINE_BYTES));
        let (tree, tag) = self.tags.issue(handle);
        image.limits.push((*TAG_LIMIT, tag));
        let bound = self.bounds.as_ref().map(|bounds| bounds.impose(&mut image, tree.tag()));
        let bound = bound.transpose().map_err(|error| cannot_start(&error))?;
        let asked = Instant::now();
        let spawner = Arc::downgrade(&self.spawner);
        let spawning = async move {
            let spawning = spawner.upgrade().ok_or(io::ErrorKind::BrokenPipe)?.spawn(image);
            spawning.await
        };

        let terminal = match (&ends, size) {
            (Ends::Terminal(pty), Some(size)) => Some(Terminal::new(pty, size)),
            _ => None,
        };
        let state = watch::Sender::new(State {
            phase: Phase::Starting,
            pid: None,
            log: Log::new(every_byte),
            last_output: asked,
            stdin,
            terminal,
            killed: false,
            out_of_processes: false,
            used: Usage::default(),
            last_read: every_byte.then_some(asked),
        });
        let (handle, display) = (handle.into(), Mutex::default());
        let command = Arc::new(Command { handle, line, tree, bound, asked, display, state });
        if command.bound.is_some() {
            main_loop.spawn(bounds::watch(command.clone()));
        }
        let supervised = command.clone();
        tokio::spawn(async move {
            supervise(&supervised, &program, observers, spawning, ends, limit).await;
            drop(own_loop);
        });
        Ok(command)
    }

    pub(super) fn find(&self, handle: &str) -> Result<Arc<Command>> {
        // Once an id is forgotten it may be used again, and then means the newer command.
        let listed = lock(&self.listed);
        let found = listed.iter().map(|it| &it.command).rfind(|it| it.handle == handle);
        found.filter(|it| !it.state.borrow().is_refused()).cloned().ok_or_else(|| not_found(handle))
    }

    pub(super) fn list(&self) -> Vec<Arc<Command>> {
        lock(&self.listed).iter().map(|entry| entry.command.clone()).collect()
    }

    /// The live processes of all commands.
    pub(super) async fn members(&self) -> Result<Vec<Member>> {
        self.tags.all().members().await.map_err(cannot_scan)
    }

    /// Forgets the oldest finished commands, if there are enough to be worth a scan.
    pub(super) async fn prune(&self) {
        let (surplus, pressing) = self.surplus();
        if surplus.len() < BATCH && !pressing {
            return;
        }
        let Ok(members) = self.members().await else { return };
        let gone = |tag| surplus.contains(&tag) && !members.iter().any(|member| member.tag == tag);
        lock(&self.listed).retain(|entry| !gone(entry.command.tree.tag()));
    }

    /// The tags of finished commands beyond those that are kept, and whether they must be dropped now for lack of room.
    fn surplus(&self) -> (Vec<u64>, bool) {
        let listed = lock(&self.listed);
        let crowded = listed.len() + BATCH >= MAX_KEPT;
        let (mut surplus, mut surplus_bytes, mut kept) = (Vec::new(), 0, [(0, 0); 2]);
        for Entry { command, detached } in listed.iter().rev() {
            let state = command.state.borrow();
            if !state.is_over() || is_unread(&state) {
                continue;
            }
            let (count, bytes) = &mut kept[usize::from(*detached)];
            (*count, *bytes) = (*count + 1, *bytes + state.log.cost());
            if crowded || *count > KEPT_FINISHED || *bytes > KEPT_LOG_BYTES {
                surplus.push(command.tree.tag());
                surplus_bytes += state.log.cost();
            }
        }
        (surplus, surplus_bytes > KEPT_LOG_BYTES / 4 || crowded)
    }
}

impl Drop for Commands {
    /// If serving was cancelled, there was no shutdown.
    fn drop(&mut self) {
        self.tags.all().kill_now();
    }
}

/// Whether a command has ended, and the caller that wants every byte may yet come for the rest.
pub(super) fn is_unread(state: &State) -> bool {
    state.is_over() && state.last_read.is_some_and(|seen| seen.elapsed() < READER_TIMEOUT)
}

pub(super) fn not_found(handle: &str) -> Error {
    let message = format_args!("no command {handle:?} is running or still kept");
    Error::new(Code::NotFound, message, "List the commands with `ps`.")
}
