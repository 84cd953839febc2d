//! A command's terminal and its size.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak, mpsc};

use execd_proto::{Code, Done, Error, Resize, Result, TerminalSize};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use super::Commands;
use super::launch::watched;

pub(super) const DEFAULT_SIZE: TerminalSize = TerminalSize { columns: 80, rows: 24 };
const KEPT_RESIZES: usize = 64;

/// A new pseudo-terminal.
pub(super) struct Pty {
    pub master: Arc<AsyncFd<OwnedFd>>,
    pub slave: OwnedFd,
    /// Reading the master tells when the last slave is closed.
    pub hangs_up: bool,
}

impl Pty {
    pub fn open(size: TerminalSize) -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags)?;
        pty::unlockpt(&master)?;
        let (slave, hangs_up) = match pty::ioctl_tiocgptpeer(&master, flags) {
            // Only gVisor lacks TIOCGPTPEER, and some of its versions never report a hang-up.
            Err(Errno::NOTTY) => {
                (rustix::fs::open(pty::ptsname(&master, Vec::new())?, flags.into(), Mode::empty())?, false)
            }
            opened => (opened?, true),
        };
        termios::tcsetwinsize(&master, winsize(size))?;
        let mut modes = termios::tcgetattr(&slave)?;
        modes.input_modes |= InputModes::IUTF8;
        termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
        Ok(Self { master: watched(master, Interest::READABLE | Interest::WRITABLE)?.into(), slave, hangs_up })
    }
}

/// An event loop on a thread of its own, which lasts until this is dropped.
///
/// Reading or polling a terminal waits for a kernel worker even when it is non-blocking, and under a flood that
/// takes tens of milliseconds. So each terminal is served by such a loop, and delays nothing else.
pub(super) struct TerminalLoop {
    pub handle: Handle,
    _alive: oneshot::Sender<()>,
}

impl TerminalLoop {
    pub fn start() -> io::Result<Self> {
        let ((report, started), (_alive, dropped)) = (mpsc::sync_channel(1), oneshot::channel());
        std::thread::Builder::new().name("terminal".into()).spawn(
            move || match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let _ = report.send(Ok(runtime.handle().clone()));
                    let _ = runtime.block_on(dropped);
                }
                Err(error) => drop(report.send(Err(error))),
            },
        )?;
        Ok(Self { handle: started.recv().map_err(io::Error::other)??, _alive })
    }
}

fn winsize(size: TerminalSize) -> Winsize {
    Winsize { ws_row: size.rows as u16, ws_col: size.columns as u16, ws_xpixel: 0, ws_ypixel: 0 }
}

pub(super) fn checked(size: TerminalSize) -> Result<TerminalSize> {
    if [size.columns, size.rows].iter().all(|it| (1..=u16::MAX.into()).contains(it)) {
        return Ok(size);
    }
    let message = format_args!("no terminal has {} columns and {} rows", size.columns, size.rows);
    Err(Error::invalid(message, "Give 1 to 65535 of each."))
}

/// What is known of a command's terminal.
pub(super) struct Terminal {
    /// Gone once nothing uses the terminal.
    master: Weak<AsyncFd<OwnedFd>>,
    /// Each size, with the offset in the output from which it held. Never empty.
    sizes: VecDeque<(u64, TerminalSize)>,
}

impl Terminal {
    pub fn new(pty: &Pty, size: TerminalSize) -> Self {
        Self { master: Arc::downgrade(&pty.master), sizes: [(0, size)].into() }
    }

    pub fn size(&self) -> TerminalSize {
        self.size_at(u64::MAX).0
    }

    /// The size that held at `offset`, and the offset of the next.
    pub fn size_at(&self, offset: u64) -> (TerminalSize, u64) {
        let next = self.sizes.partition_point(|(from, _)| *from <= offset).max(1);
        (self.sizes[next - 1].1, self.sizes.get(next).map_or(u64::MAX, |(from, _)| *from))
    }

    /// The process group that a key such as Ctrl-C would signal.
    pub fn foreground(&self) -> Option<Pid> {
        termios::tcgetpgrp(self.master.upgrade()?).ok()
    }
}

pub(crate) async fn resize(commands: Arc<Commands>, Resize { command, size }: Resize) -> Result<Done> {
    let size = checked(size.unwrap_or_default())?;
    commands.find(&command)?.update(|state| {
        let terminal = state.terminal.as_mut().ok_or_else(no_terminal)?;
        let ended = || Error::new(Code::WrongPhase, "the command has ended", "Start another.");
        let master = terminal.master.upgrade().ok_or_else(ended)?;
        termios::tcsetwinsize(master, winsize(size)).map_err(Error::internal)?;
        if terminal.sizes.len() == KEPT_RESIZES {
            terminal.sizes.pop_front();
        }
        terminal.sizes.push_back((state.log.len(), size));
        Ok(Done {})
    })
}

pub(super) fn no_terminal() -> Error {
    Error::new(Code::WrongType, "the command has no terminal", "Read its output, or run it again with `tty`.")
}
