//! A command's life: its start, its input and output, its timeout and its end. One task does all of it.

use std::future::pending;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use execd_proto::ending::How;
use execd_proto::{Ending, MAX_PAYLOAD, NotStarted};
use futures_util::future::{join_all, maybe_done};
use rustix::buffer::spare_capacity;
use rustix::process::{Pid, Signal};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, sleep, timeout};

use super::command::{Command, GRACE, Phase, State};
use super::launch::{Ends, cannot_start};
use super::log::CHUNK_COST;
use super::tree::Usage;
use super::{bounds, typing};
use crate::monitor::{BeforeCommand, Monitor};
use crate::sys::{self, Exit, Spawned};
use crate::walls::Started;

/// How long after a command's exit its output is still awaited, if something else holds it open.
pub(super) const DRAIN: Duration = Duration::from_millis(100);
/// One read fills at most one reply.
const READ_BYTES: usize = MAX_PAYLOAD - CHUNK_COST;
/// A pipe that fills is enlarged to this, so that its writer is woken less often.
const BUSY_PIPE_BYTES: usize = 256 << 10;
const USUAL_PIPE_BYTES: usize = 64 << 10;

/// Runs until the command has ended and nothing holds its output open.
pub(super) async fn supervise(
    command: &Command,
    program: &str,
    observers: Option<(Arc<Monitor>, Started)>,
    spawning: impl Future<Output = io::Result<Spawned>>,
    ends: Ends,
    limit: Option<Duration>,
) {
    let monitored = match observers {
        None => None,
        Some((monitor, started)) => tokio::select! {
            biased;
            ready = monitor.before(&command.line) => match ready {
                Ok(before) => Some((monitor.clone(), before, started)),
                Err(error) => return command.update(|state| state.phase = Phase::Refused(error)),
            },
            () = command.until(|state| state.killed) => {
                let how = Some(How::Signal(libc::SIGTERM.unsigned_abs()));
                return command.update(|state| end(state, Ending { how, ..Ending::default() }));
            }
        },
    };
    match spawning.await {
        Ok(Spawned::Running { pid, pidfd }) => {
            command.update(|state| (state.phase, state.pid) = (Phase::Running, Some(pid)));
            let life = live(command, pid, pidfd, limit);
            match ends {
                Ends::Pipes { stdin, stdout, stderr } => {
                    let mut sources = vec![Source { fd: &stdout, stderr: false }];
                    sources.extend(stderr.iter().map(|fd| Source { fd, stderr: true }));
                    let feeding = async move { feed(command, stdin.as_ref()).await };
                    collect(command, monitored, &sources, alongside(life, feeding)).await;
                }
                Ends::Terminal(pty) => {
                    // While we hold the slave, a program may close its terminal and open it again.
                    let life = async {
                        let slave = pty.slave;
                        alongside(life, typing::feed(command, &pty.master, &slave)).await
                    };
                    let sources = [Source { fd: &pty.master, stderr: false }];
                    tokio::select! {
                        biased;
                        () = collect(command, monitored, &sources, life) => {}
                        () = all_exited(command), if !pty.hangs_up => {}
                    }
                }
            }
        }
        Ok(Spawned::NoProgram(error)) => {
            let not_found = error.kind() == io::ErrorKind::NotFound;
            let why = match not_found {
                true if program.contains(' ') => {
                    "not found; to run a shell line, put `sh -c` before it".into()
                }
                true => "not found".into(),
                false => error.to_string(),
            };
            let errno = rustix::io::Errno::from_io_error(&error)
                .map(execd_tree::errors::errno_name)
                .unwrap_or_default();
            let how = How::NotStarted(NotStarted { message: format!("{program}: {why}"), not_found, errno });
            let mut ending = Ending { how: Some(how), ..Ending::default() };
            if let Some((_, _, started)) = monitored {
                started.explain(command.tree.tag(), Vec::new(), &mut ending).await;
            }
            command.update(|state| end(state, ending));
        }
        Err(error) => command.update(|state| state.phase = Phase::Refused(cannot_start(&error))),
    }
}

/// Waits until a command has ended and left no process.
async fn all_exited(command: &Command) {
    command.until(State::is_over).await;
    while command.tree.members().await.is_ok_and(|left| !left.is_empty()) {
        sleep(Duration::from_secs(1)).await;
    }
}

/// Runs `main` to its end, and `side` for at most as long.
async fn alongside<T>(main: impl Future<Output = T>, side: impl Future) -> T {
    let side = async {
        side.await;
        pending().await
    };
    tokio::select! {
        biased;
        result = main => result,
        never = side => never,
    }
}

/// Waits for the process to exit, and ends its tree if its time runs out first.
async fn live(command: &Command, pid: Pid, pidfd: OwnedFd, limit: Option<Duration>) -> Ending {
    let mut exit = pin!(reap(command, pid, pidfd));
    let expiry = async { if let Some(limit) = limit { sleep(limit).await } else { pending().await } };
    tokio::select! {
        biased;
        ending = &mut exit => ending,
        () = expiry => {
            let (ending, _) = tokio::join!(exit, command.end_processes(GRACE));
            Ending { how: Some(How::TimedOut(true)), ..ending }
        }
    }
}

async fn reap(command: &Command, pid: Pid, pidfd: OwnedFd) -> Ending {
    match sys::register(pidfd, Interest::READABLE) {
        Ok(pidfd) => drop(pidfd.readable().await),
        // It cannot be watched for its exit, so kill it.
        Err(_) => drop(command.signal_group(Signal::KILL)),
    }
    let exit = loop {
        // In one step, so that nothing signals a pid that has just been freed.
        let reaped = command.update(|state| {
            let reaped = sys::reap(pid).transpose();
            if reaped.is_some() {
                state.phase = Phase::Draining;
            }
            reaped
        });
        match reaped {
            Some(exit) => break exit,
            // The pidfd is readable, but a tracer has yet to release the process.
            None => sleep(Duration::from_millis(10)).await,
        }
    };
    let ending = Ending { wall_us: command.asked.elapsed().as_micros() as u64, ..Ending::default() };
    let Ok(Exit { status, cpu, peak_memory }) = exit else { return ending };
    let how = status.code().map(|code| How::ExitCode(code.unsigned_abs()));
    let how = how.or(status.signal().map(|signal| How::Signal(signal.unsigned_abs())));
    let Usage { cpu, peak_memory } = command.state.borrow().used.max(Usage { cpu, peak_memory });
    Ending { how, cpu_us: cpu.as_micros() as u64, peak_memory_bytes: peak_memory, ..ending }
}

/// Writes what is sent to the command's stdin, until that is closed at either end.
async fn feed(command: &Command, stdin: Option<&AsyncFd<OwnedFd>>) {
    let Some(stdin) = stdin else { return };
    loop {
        command.until(|state| state.stdin.is_finished() || !state.stdin.pending().is_empty()).await;
        if command.state.borrow().stdin.is_finished() {
            return;
        }
        let write = |fd: &OwnedFd| Ok(rustix::io::write(fd, command.state.borrow().stdin.pending())?);
        match stdin.async_io(Interest::WRITABLE, write).await {
            Ok(count) => command.update(|state| state.stdin.written(count)),
            Err(_) => return command.update(|state| state.stdin.abandon()),
        }
    }
}

/// Logs output while `life` lasts, ends the command, and goes on logging for what it left running.
async fn collect(
    command: &Command,
    monitored: Option<(Arc<Monitor>, BeforeCommand, Started)>,
    sources: &[Source<'_>],
    life: impl Future<Output = Ending>,
) {
    let mut pumps = pin!(maybe_done(join_all(sources.iter().map(|source| source.pump(command)))));
    let ending = alongside(life, &mut pumps).await;
    let drain = || sources.iter().filter(|source| source.drain(command)).count() > 0;
    let mut open = drain();
    if open {
        let _ = timeout(DRAIN, &mut pumps).await;
        open = drain();
    }
    let mut ending = bounds::explain(command, ending).await;
    if let Some((monitor, before, started)) = monitored {
        let (output, _) = command.state.borrow().log.summary();
        let output = execd_proto::command::join(&output);
        monitor.after(before, &output, &mut ending).await;
        ending.killed = command.state.borrow().killed;
        started.explain(command.tree.tag(), output, &mut ending).await;
    }
    command.update(|state| end(state, ending));
    if open {
        pumps.await;
    }
}

fn end(state: &mut State, ending: Ending) {
    let (killed, out_of_processes) = (state.killed, state.out_of_processes || ending.out_of_processes);
    state.phase = Phase::Ended(Ending { killed, out_of_processes, output_bytes: state.log.len(), ..ending });
    state.stdin.abandon();
    state.release(state.log.kept_from().unwrap_or(0));
}

/// Our end of a command's stdout, stderr or terminal.
struct Source<'a> {
    fd: &'a AsyncFd<OwnedFd>,
    stderr: bool,
}

impl Source<'_> {
    /// Logs output until its last writer closes it.
    async fn pump(&self, command: &Command) {
        let mut enlarged = false;
        while let Ok(mut ready) = self.fd.readable().await {
            if command.state.borrow().log.is_full() {
                command.until(|state| !state.log.is_full()).await;
            }
            match ready.try_io(|_| self.read(command)) {
                Ok(Ok(0) | Err(_)) => return,
                Ok(Ok(count)) => {
                    if count >= USUAL_PIPE_BYTES && !std::mem::replace(&mut enlarged, true) {
                        let _ = rustix::pipe::fcntl_setpipe_size(self.fd, BUSY_PIPE_BYTES);
                    }
                    // A flood is always ready, and must not keep requests waiting.
                    tokio::task::yield_now().await;
                }
                Err(_would_block) => {}
            }
        }
    }

    /// Logs all that has been written so far, even if the log is full. Says whether more may come.
    fn drain(&self, command: &Command) -> bool {
        // FIONREAD undercounts on a terminal, by less than one full read.
        let mut left = rustix::io::ioctl_fionread(self.fd).unwrap_or(0) as usize + READ_BYTES;
        while left > 0 {
            match self.read(command) {
                Ok(0) => return false,
                Ok(count) => left = left.saturating_sub(count),
                Err(error) => return error.kind() == io::ErrorKind::WouldBlock,
            }
        }
        true
    }

    fn read(&self, command: &Command) -> io::Result<usize> {
        let mut data = Vec::with_capacity(READ_BYTES);
        let count = rustix::io::read(self.fd, spare_capacity(&mut data))?;
        if count > 0 {
            command.update(|state| {
                state.log.push(self.stderr, data.into_boxed_slice().into());
                state.last_output = Instant::now();
            });
        }
        Ok(count)
    }
}
