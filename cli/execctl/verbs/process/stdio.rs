//! This process's own standard descriptors. They may block for ever, so they are used from other threads,
//! and signals are still acted on meanwhile.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use execd_proto::ending::How;
use execd_proto::{Chunk, Code, Effect, Ending, Error, MAX_PAYLOAD, Result, TerminalSize};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, fstat, makedev};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::sync::{RwLock, RwLockWriteGuard, mpsc};

use super::screen::Screen;
use crate::report;

/// Read-locked to forward stdin or output, and write-locked by `pause` while the person is asked a question.
static FORWARDING: RwLock<()> = RwLock::const_new(());

/// What the command has drawn, if the person may be asked a question meanwhile.
static SCREEN: Mutex<Option<Screen>> = Mutex::new(None);
/// When stdin last gave something.
static LAST_INPUT: Mutex<Option<Instant>> = Mutex::new(None);

pub type Paused = RwLockWriteGuard<'static, ()>;

/// Stops reading stdin and writing output, until the value is dropped.
pub async fn pause() -> Paused {
    FORWARDING.write().await
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps track from now on of what the output draws, if it goes to the terminal.
pub fn model_screen() {
    *lock(&SCREEN) = outputs_are_one().then(Screen::default);
}

pub fn has_screen() -> bool {
    lock(&SCREEN).is_some()
}

/// Clears the screen for a question, if it can be put back.
pub fn borrow_screen() -> bool {
    lock(&SCREEN).as_ref().map(|screen| write_all(stdout(), screen.borrow().as_bytes())).is_some()
}

pub fn give_screen_back() {
    if let Some(screen) = &mut *lock(&SCREEN) {
        let _ = write_all(stdout(), &screen.give_back(screen_size()));
    }
}

fn screen_size() -> TerminalSize {
    terminal_size().unwrap_or(TerminalSize { columns: 80, rows: 24 })
}

pub fn had_input_within(time: Duration) -> bool {
    lock(&LAST_INPUT).is_some_and(|last| last.elapsed() < time)
}

/// Whether stdin is /dev/null, so that there is nothing to send.
pub fn stdin_is_null() -> bool {
    let is_device = |mode| FileType::from_raw_mode(mode) == FileType::CharacterDevice;
    fstat(stdin()).is_ok_and(|stat| is_device(stat.st_mode) && stat.st_rdev == makedev(1, 3))
}

/// Whether stdout and stderr are the same terminal, pipe or file.
pub fn outputs_are_one() -> bool {
    let [out, err] = [stdout(), stderr()].map(|fd| fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino)));
    out.is_some() && out == err
}

pub fn stdin_is_terminal() -> bool {
    termios::isatty(stdin())
}

/// Whether stdin, stdout and stderr are all terminals, and this is the foreground job.
pub fn is_interactive() -> bool {
    can_answer() && termios::isatty(stdout())
}

/// The same, wherever stdout goes.
pub fn can_answer() -> bool {
    termios::isatty(stdin()) && termios::isatty(stderr()) && !is_behind(stdin())
}

/// Whether this is a background job of `terminal`, which would be stopped if it touched that.
pub fn is_behind(terminal: impl AsFd) -> bool {
    termios::tcgetpgrp(terminal).is_ok_and(|foreground| foreground != rustix::process::getpgrp())
}

/// Stdin as it comes, read no faster than it is taken.
pub fn read_stdin() -> mpsc::Receiver<io::Result<Bytes>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut buffer = vec![0; MAX_PAYLOAD];
        loop {
            wait_for(stdin(), PollFlags::IN);
            let Some(forwarding) = FORWARDING.try_read().ok().filter(|_| !is_behind(stdin())) else {
                std::thread::sleep(Duration::from_millis(100));
                continue;
            };
            // A question may have taken the keys meanwhile, and the next one must not wait for this read.
            if poll(&mut [PollFd::new(&stdin(), PollFlags::IN)], Some(&Default::default())) == Ok(0) {
                continue;
            }
            let read = match rustix::io::read(stdin(), &mut buffer) {
                Ok(0) => return,
                Ok(count) => Ok(Bytes::copy_from_slice(&buffer[..count])),
                Err(Errno::AGAIN | Errno::INTR) => continue,
                Err(error) => Err(error.into()),
            };
            drop(forwarding);
            *lock(&LAST_INPUT) = Some(Instant::now());
            let failed = read.is_err();
            if sender.blocking_send(read).is_err() || failed {
                return;
            }
        }
    });
    receiver
}

pub fn unreadable_stdin(error: io::Error) -> Error {
    let next = "Give it a file or a pipe as stdin, or /dev/null.";
    Error::new(Code::Io, format_args!("cannot read stdin: {error}"), next).with_effect(Effect::Unknown)
}

/// Writes each chunk to its stream, and says whether there is still a reader.
pub async fn write_output(gap_bytes: u64, chunks: Vec<Chunk>) -> Result<bool> {
    if gap_bytes == 0 && chunks.is_empty() {
        return Ok(true);
    }
    let _forwarding = FORWARDING.read().await;
    let written = tokio::task::spawn_blocking(move || {
        if gap_bytes > 0 {
            note!("\n[execctl: {gap_bytes} bytes of output were not kept]");
        }
        if let Some(screen) = &mut *lock(&SCREEN) {
            chunks.iter().for_each(|it| screen.feed(screen_size(), &it.data));
        }
        chunks.iter().try_for_each(|it| write_all(if it.stderr { stderr() } else { stdout() }, &it.data))
    });
    match written.await.map_err(Error::internal)? {
        Ok(()) => Ok(true),
        Err(Errno::PIPE) => Ok(false),
        Err(error) => Err(report::unwritable(error)),
    }
}

fn write_all(fd: BorrowedFd, mut bytes: &[u8]) -> rustix::io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(count) => bytes = &bytes[count..],
            // Whoever shares the descriptor may have made it non-blocking.
            Err(Errno::AGAIN | Errno::INTR) => wait_for(fd, PollFlags::OUT),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn wait_for(fd: BorrowedFd, event: PollFlags) {
    let _ = poll(&mut [PollFd::new(&fd, event)], None);
}

/// The size of the caller's terminal, if there is one and it knows.
pub fn terminal_size() -> Option<TerminalSize> {
    let mut sizes = [stdin(), stdout(), stderr()].into_iter().filter_map(|fd| termios::tcgetwinsize(fd).ok());
    let size = sizes.find(|size| size.ws_col > 0 && size.ws_row > 0)?;
    Some(TerminalSize { columns: size.ws_col.into(), rows: size.ws_row.into() })
}

/// The caller's terminal, passing every key on. It is put back when this is dropped.
pub struct RawMode {
    before: Termios,
    /// The command exited by itself, and so had its chance to undo its own settings.
    pub exited_cleanly: bool,
}

impl RawMode {
    /// Does nothing unless stdin is a terminal that is ours to change.
    pub fn enter() -> Option<Self> {
        let before = termios::tcgetattr(stdin()).ok().filter(|_| !is_behind(stdin()))?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw).ok()?;
        Some(Self { before, exited_cleanly: false })
    }
}

/// Leaves raw mode. Unless the command exited by itself, the terminal's modes are reset too.
pub fn restore(raw: Option<RawMode>, ending: Option<&Ending>) {
    if let Some(mut raw) = raw {
        let how = ending.and_then(|ending| ending.how.as_ref());
        raw.exited_cleanly = matches!(how, Some(How::ExitCode(_) | How::NotStarted(_)));
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        /// The main screen, a visible cursor, plain text, ordinary keys, and no reports of mouse, focus or paste.
        const RESET: &[u8] =
            b"\x1b[?1047l\x1b[?25h\x1b[m\x1b[?1l\x1b>\x1b[?1000;1002;1003;1004;1006;2004l\r\n";
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.before);
        let out = stdout();
        let has_room = || poll(&mut [PollFd::new(&out, PollFlags::OUT)], Some(&Default::default())) == Ok(1);
        if !self.exited_cleanly && termios::isatty(out) && has_room() {
            let _ = rustix::io::write(out, RESET);
        }
    }
}
