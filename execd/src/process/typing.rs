//! Typing into a terminal without losing the end of a long line.
//!
//! In canonical mode the kernel holds 4,095 bytes of an unfinished line, and drops the rest. The EOF character flushes
//! that buffer to the reader without ending the line, so one is typed whenever it is full.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{InputModes, LocalModes, SpecialCodeIndex as Key, Termios, tcgetattr};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, sleep};

use super::command::Command;

/// N_TTY_BUF_SIZE, less the place of the line's end.
const LINE_BYTES: usize = 4095;
/// How long a program has to leave canonical mode before the first long line is flushed. If it left later, it would
/// read the EOF character as a NUL.
const START_UP: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Types what is sent to the command, until the terminal fails.
pub(super) async fn feed(command: &Command, master: &AsyncFd<OwnedFd>, slave: &OwnedFd) {
    let mut typist = Typist { master, slave, line: 0, last: 0, reads_lines: false };
    while typist.type_some(command).await.is_ok() {}
    command.update(|state| state.stdin.abandon());
}

struct Typist<'a> {
    master: &'a AsyncFd<OwnedFd>,
    slave: &'a OwnedFd,
    /// No more bytes than this are in the unfinished line.
    line: usize,
    last: u8,
    /// The terminal was in line mode when a line was last too long.
    reads_lines: bool,
}

impl Typist<'_> {
    async fn type_some(&mut self, command: &Command) -> io::Result<()> {
        command.until(|state| !state.stdin.pending().is_empty()).await;
        let modes = tcgetattr(self.master)?;
        let mut keys =
            command.state.borrow().stdin.pending().iter().take(LINE_BYTES).copied().collect::<Vec<_>>();
        let mut line = self.line;
        let overflow = keys.iter().position(|key| {
            line = length_after(line, *key, &modes);
            line > LINE_BYTES
        });
        match overflow {
            // After an editing key the line may be empty, and flushing an empty line would signal end of file.
            Some(0) if edits_line(self.last, &modes) => keys.truncate(1),
            Some(0) => return self.make_room().await,
            Some(fitting) => keys.truncate(fitting),
            None => {}
        }
        let count = self.write(&keys).await?;
        for &key in &keys[..count] {
            (self.line, self.last) = (length_after(self.line, key, &modes), key);
        }
        command.update(|state| state.stdin.written(count));
        Ok(())
    }

    /// Waits until the program has read all that it can, since that may make it change the mode. Then flushes the
    /// unfinished line, if there is one.
    async fn make_room(&mut self) -> io::Result<()> {
        let (mut since, mut pause) = (Instant::now(), Duration::from_millis(1));
        loop {
            let (unread, modes) = (self.has_unread()?, tcgetattr(self.master)?);
            let by_lines = modes.local_modes.contains(LocalModes::ICANON);
            if unread {
                since = Instant::now();
            } else if !by_lines || self.reads_lines || since.elapsed() >= START_UP {
                let end_of_file = modes.special_codes[Key::VEOF];
                if by_lines && end_of_file != libc::_POSIX_VDISABLE {
                    self.write(&[end_of_file]).await?;
                }
                (self.line, self.reads_lines) = (0, by_lines);
                return Ok(());
            }
            sleep(pause).await;
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }

    /// Unlike FIONREAD, poll first waits for the kernel's worker to deliver what was typed.
    fn has_unread(&self) -> io::Result<bool> {
        let mut slave = [PollFd::new(self.slave, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut slave, Some(&Timespec::default())))?;
        Ok(slave[0].revents() == PollFlags::IN)
    }

    async fn write(&self, keys: &[u8]) -> io::Result<usize> {
        self.master.async_io(Interest::WRITABLE, |fd| Ok(rustix::io::write(fd, keys)?)).await
    }
}

fn length_after(line: usize, key: u8, modes: &Termios) -> usize {
    let enters =
        key == b'\r' && modes.input_modes & (InputModes::ICRNL | InputModes::IGNCR) == InputModes::ICRNL;
    if key == b'\n' || enters || is_any(key, [Key::VEOF], modes) { 0 } else { line + 1 }
}

fn edits_line(key: u8, modes: &Termios) -> bool {
    let editing = [Key::VERASE, Key::VWERASE, Key::VKILL, Key::VLNEXT, Key::VINTR, Key::VQUIT, Key::VSUSP];
    is_any(key, editing, modes)
}

fn is_any<const N: usize>(key: u8, special: [Key; N], modes: &Termios) -> bool {
    key != libc::_POSIX_VDISABLE && special.into_iter().any(|it| modes.special_codes[it] == key)
}
