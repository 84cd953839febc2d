//! The terminal, taken from a command for a question: its output cannot redraw that, and it does not get the answer.

use std::fs::File;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{
    self, InputModes, LocalModes, OptionalActions, OutputModes, QueueSelector, SpecialCodeIndex, Termios,
};
use tokio::time::{Instant, sleep};

use super::stdio;
use crate::terminal;

/// The keyboard is polled, since a blocking read could not be cancelled.
const POLL_EVERY: Duration = Duration::from_millis(20);
/// A person who is typing to the command is asked once they have paused this long, or after `MAX_TYPING`.
const TYPING_PAUSE: Duration = Duration::from_millis(700);
const MAX_TYPING: Duration = Duration::from_secs(5);
/// For this long after a command's screen is gone, keys were meant for the command, or are the terminal's replies to it.
const SETTLE_TIME: Duration = Duration::from_millis(250);

pub struct Question<'a> {
    keyboard: &'a File,
    before: Option<Termios>,
    has_screen: bool,
    _paused: stdio::Paused,
}

impl<'a> Question<'a> {
    /// Takes the terminal. If the command draws on it, the question gets a screen of its own.
    pub async fn begin(keyboard: &'a File) -> Self {
        let start = Instant::now();
        while stdio::has_screen() && stdio::had_input_within(TYPING_PAUSE) && start.elapsed() < MAX_TYPING {
            sleep(POLL_EVERY).await;
        }
        let (_paused, before) = (stdio::pause().await, termios::tcgetattr(keyboard).ok());
        let question = Self { keyboard, before, has_screen: stdio::borrow_screen(), _paused };
        if question.has_screen {
            sleep(SETTLE_TIME).await;
        } else {
            terminal::write("\x1b[m\n");
        }
        if let Some(mut cooked) = question.before.clone() {
            cooked.local_modes |= LocalModes::ICANON | LocalModes::ECHO;
            cooked.input_modes |= InputModes::ICRNL;
            cooked.output_modes |= OutputModes::OPOST;
            // Where Ctrl-C sends no signal, it ends the line, and so says no.
            cooked.special_codes[SpecialCodeIndex::VEOL] = cooked.special_codes[SpecialCodeIndex::VINTR];
            let _ = termios::tcsetattr(keyboard, OptionalActions::Now, &cooked);
        }
        question
    }

    /// Whether all of `text` can be read at once. A screen of its own cannot be scrolled back.
    pub fn has_room_for(&self, text: &str) -> bool {
        let Some(size) = stdio::terminal_size().filter(|_| self.has_screen) else { return true };
        let width = |it: char| if it == '\t' { 8 } else { it.len_utf8().min(2) };
        let rows = |line: &str| line.chars().map(width).sum::<usize>() / size.columns as usize + 1;
        text.lines().map(rows).sum::<usize>() <= size.rows as usize
    }

    /// Shows `text`, and gives the line that is typed after it.
    pub async fn ask(&self, text: &str) -> String {
        // Drop type-ahead: a command can make the terminal send input, which must not count as a yes.
        let _ = termios::tcflush(self.keyboard, QueueSelector::IFlush);
        terminal::write(text);
        while poll(&mut [PollFd::new(self.keyboard, PollFlags::IN)], Some(&Timespec::default())) != Ok(1) {
            sleep(POLL_EVERY).await;
        }
        let mut line = [0; 4096];
        let length = rustix::io::read(self.keyboard, &mut line).unwrap_or(0);
        let entered = line[..length].strip_suffix(b"\n").unwrap_or_default();
        String::from_utf8_lossy(entered).trim().into()
    }

    /// Says why the question is withdrawn, if it stays in sight.
    pub fn withdraw(self, why: &str) {
        if !self.has_screen {
            terminal::write(why);
        }
    }
}

impl Drop for Question<'_> {
    fn drop(&mut self) {
        // Half of an answer is not for the command.
        let _ = termios::tcflush(self.keyboard, QueueSelector::IFlush);
        if let Some(before) = &self.before {
            let _ = termios::tcsetattr(self.keyboard, OptionalActions::Now, before);
        }
        stdio::give_screen_back();
    }
}
