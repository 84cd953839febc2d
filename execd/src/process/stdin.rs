//! What has been sent to a command's stdin and is not yet written to it.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};
use execd_proto::{Code, Error, Input, MAX_ID, Result};

/// Once this much waits, no more is taken.
pub(super) const BUFFER_BYTES: usize = 256 << 10;
/// How many writers' offsets are remembered.
pub(super) const MAX_WRITERS: usize = 64;

#[derive(Default)]
pub(super) struct Stdin {
    pending: VecDeque<u8>,
    /// No more will be taken.
    closed: bool,
    /// Those who send with offsets, the most recent last.
    writers: VecDeque<Writer>,
    /// On a terminal: whether the last line is unfinished.
    mid_line: Option<bool>,
}

struct Writer {
    name: String,
    taken: u64,
    closed: bool,
}

/// The usual end-of-file character, Ctrl-D.
const EOF: u8 = 4;

impl Stdin {
    pub fn new(first: Bytes, stays_open: bool, terminal: bool) -> Self {
        let mut stdin = Self { mid_line: terminal.then_some(false), ..Self::default() };
        stdin.append(&first, !stays_open && !terminal);
        stdin
    }

    /// The next bytes to write.
    pub fn pending(&self) -> &[u8] {
        self.pending.chunk()
    }

    pub fn written(&mut self, count: usize) {
        self.pending.advance(count);
    }

    /// Whether stdin is closed and everything sent has been written.
    pub fn is_finished(&self) -> bool {
        self.closed && self.pending.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.pending.len() < BUFFER_BYTES
    }

    /// Discards pending input and closes stdin, once nothing reads it any more.
    pub fn abandon(&mut self) {
        (self.pending, self.closed) = (VecDeque::new(), true);
    }

    /// Buffers the new part of `input` if there is room, and returns how many of its writer's bytes have been accepted
    /// in all.
    pub fn take(&mut self, input: &Input) -> Result<u64> {
        if input.writer.len() > MAX_ID {
            return Err(Error::invalid("the writer's name is too long", "Use one of up to 128 bytes."));
        }
        let known = self.writers.iter().position(|writer| writer.name == input.writer);
        let taken = known.filter(|_| input.offset.is_some()).map_or(0, |at| self.writers[at].taken);
        let Some(repeated) = taken.checked_sub(input.offset.unwrap_or(0)) else {
            let message = format_args!("only {taken} bytes came before this input");
            return Err(Error::invalid(message, format_args!("Send from offset {taken}.")));
        };
        // A repeat of an older request must not close stdin, since more has been sent after it.
        let Some(new) = input.data.get(repeated as usize..) else { return Ok(taken) };
        if !new.is_empty() && self.closed {
            let next = "To type into a command, start it with its stdin kept open or on a terminal.";
            return Err(Error::new(Code::WrongPhase, "the command's stdin is closed", next));
        }
        // An end of file on a terminal takes room too.
        if !self.has_room() && (!new.is_empty() || input.close && self.mid_line.is_some()) {
            let next = "Wait until the command has read what it was sent, then send this again.";
            let full = Error::new(Code::Busy, "the command is not reading its stdin", next);
            return if input.offset.is_some() && !new.is_empty() { Ok(taken) } else { Err(full) };
        }
        if input.offset.is_none() {
            self.append(new, input.close);
            return Ok(0);
        }
        // On a terminal a close is a keystroke, which a repeated request must not type again.
        let was_closed = known.and_then(|at| self.writers.remove(at)).is_some_and(|writer| writer.closed);
        self.append(new, input.close && !was_closed);
        if self.writers.len() == MAX_WRITERS {
            self.writers.pop_front();
        }
        let (taken, closed) = (taken + new.len() as u64, was_closed || input.close);
        self.writers.push_back(Writer { name: input.writer.clone(), taken, closed });
        Ok(taken)
    }

    fn append(&mut self, data: &[u8], close: bool) {
        self.pending.extend(data);
        let Some(mid_line) = &mut self.mid_line else { return self.closed |= close };
        *mid_line = data.last().map_or(*mid_line, |last| !matches!(*last, b'\n' | b'\r' | EOF));
        if close && !self.closed {
            // In mid-line, the first Ctrl-D only flushes the line, so a second is needed.
            self.pending.extend(std::iter::repeat_n(EOF, 1 + usize::from(std::mem::take(mid_line))));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_is_taken_until_the_buffer_is_full() {
        let mut stdin = Stdin::new(vec![0; BUFFER_BYTES - 1].into(), true, false);
        let byte = Input { data: "x".into(), ..Input::default() };
        stdin.take(&byte).unwrap();
        assert!(stdin.take(&byte).unwrap_err().is(Code::Busy));
        stdin.written(1);
        stdin.take(&byte).unwrap();
    }
}
