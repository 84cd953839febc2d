//! Fitting text into an answer.

use std::ops::Range;

/// The parts of `all` that fit `budget`: a third from its start and the rest from its end, where failures are
/// reported. The second is empty if everything fits.
pub fn ends(all: Range<u64>, budget: usize) -> (Range<u64>, Range<u64>) {
    let (budget, end) = (budget as u64, all.end);
    match end.saturating_sub(all.start) <= budget {
        true => (all, end..end),
        false => (all.start..all.start + budget / 3, end - (budget - budget / 3)..end),
    }
}

/// `head` without its last, unfinished line, or if that is most of it, without an unfinished character.
pub fn whole_head(head: &[u8]) -> &[u8] {
    match head.iter().rposition(|byte| *byte == b'\n').filter(|at| *at >= head.len() / 2) {
        Some(at) => &head[..=at],
        None => whole_characters(head),
    }
}

/// `head` without its unfinished line if that is being drawn again, since its last frame comes later.
pub fn without_early_frames(head: &[u8]) -> &[u8] {
    let line = head.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
    if head[line..].contains(&b'\r') { &head[..line] } else { head }
}

/// `bytes` without a character that has only begun.
pub fn whole_characters(bytes: &[u8]) -> &[u8] {
    let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let begun = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
    &bytes[..bytes.len() - if begun { last.len() } else { 0 }]
}

/// `tail` from its first whole line, or if that is far in, from its first whole character.
pub fn whole_tail(tail: &[u8]) -> &[u8] {
    match tail[..tail.len() / 2].iter().position(|byte| *byte == b'\n') {
        Some(at) => &tail[at + 1..],
        None => &tail[tail.iter().take(3).take_while(|byte| **byte & 0xc0 == 0x80).count()..],
    }
}

/// `text`, without its middle if it is longer than `budget`.
pub fn clamp(text: &str, budget: usize) -> String {
    if text.len() <= budget {
        return text.into();
    }
    let (head, tail) = ends(0..text.len() as u64, budget);
    let (head, tail) = (&text.as_bytes()[..head.end as usize], &text.as_bytes()[tail.start as usize..]);
    let (head, tail) = (String::from_utf8_lossy(whole_head(head)), String::from_utf8_lossy(whole_tail(tail)));
    format!("{}[{} bytes left out]\n{tail}", line(&head), text.len() - head.len() - tail.len())
}

/// `text`, ending in a newline unless it is empty.
pub fn line(text: &str) -> String {
    format!("{text}{}", if text.is_empty() || text.ends_with('\n') { "" } else { "\n" })
}

/// The lines of a long list that follow an offset and fit a budget.
pub struct Page {
    pub text: String,
    budget: usize,
    offset: u64,
    seen: u64,
    pub is_full: bool,
}

impl Page {
    pub fn new(offset: u64, budget: usize) -> Self {
        Self { text: String::new(), budget, offset, seen: 0, is_full: false }
    }

    pub fn add(&mut self, line: &str) {
        self.is_full |= !self.text.is_empty() && self.text.len() + line.len() >= self.budget;
        if !self.is_full {
            if self.seen >= self.offset {
                self.text.extend([line, "\n"]);
            }
            self.seen += 1;
        }
    }

    /// The lines and how to get more, or else what to say of `nothing`.
    pub fn finish(self, nothing: &str) -> String {
        match self {
            Self { is_full: true, text, seen, .. } => {
                format!("{text}[There is more. Narrow the call, or repeat it with offset {seen}.]\n")
            }
            Self { seen: 0, .. } => line(nothing),
            Self { text, seen, .. } if text.is_empty() => {
                format!("[The offset is past the end, which is at {seen}.]\n")
            }
            Self { text, .. } => text,
        }
    }
}

/// A command's output as a terminal would leave it readable: no colours, cursor moves or other controls, and only the
/// last frame of a line that is drawn again and again.
pub fn readable(output: &[u8]) -> String {
    let mut text = String::new();
    for line in String::from_utf8_lossy(output).split_inclusive('\n') {
        let (body, mut frame) = (line.strip_suffix('\n'), Frame::default());
        // A parser for each line, so that an escape sequence that never ends hides only the rest of its line.
        vte::Parser::new().advance(&mut frame, body.unwrap_or(line).as_bytes());
        text += &frame.text;
        text.extend(body.map(|_| '\n'));
    }
    text
}

/// The latest frame of one line.
#[derive(Default)]
struct Frame {
    text: String,
    /// How many characters the cursor has gone back over. They stay until something is written there.
    back: usize,
}

impl Frame {
    fn erase(&mut self) {
        let back = std::mem::take(&mut self.back);
        let start = self.text.char_indices().rev().take(back).last().map_or(self.text.len(), |(at, _)| at);
        self.text.truncate(start);
    }
}

impl vte::Perform for Frame {
    fn print(&mut self, c: char) {
        if !c.is_control() || c == '\t' {
            self.erase();
            self.text.push(c);
        }
    }

    fn execute(&mut self, control: u8) {
        match control {
            b'\t' => self.print('\t'),
            b'\r' => self.back = usize::MAX,
            b'\x08' => self.back = self.back.saturating_add(1),
            _ => {}
        }
    }

    fn csi_dispatch(&mut self, params: &vte::Params, _: &[u8], _: bool, action: char) {
        // Node's spinners go to the first column this way.
        if action == 'G' && params.iter().flatten().all(|column| *column <= 1) {
            self.back = usize::MAX;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cut_splits_a_character() {
        let text = "€".repeat(40);
        for budget in 10..text.len() {
            let cut = clamp(&text, budget);
            assert!(cut.starts_with('€') && cut.ends_with('€') && !cut.contains('\u{fffd}'), "{cut}");
        }
        assert_eq!(clamp(&text, text.len()), text);
    }

    #[test]
    fn output_loses_its_controls_and_its_earlier_frames() {
        for (output, text) in [
            ("\x1b[1;31merror\x1b(B\x1b[m: x\r\n", "error: x\n"),
            ("\x1b]0;title\x07a\x1b]8;;link\x1b\\b", "ab"),
            ("10%\r20%\r\n", "20%\n"),
            ("\x1b]never ended\nnext\x1b[\nlast\x1b", "\nnext\nlast"),
        ] {
            assert_eq!(readable(output.as_bytes()), text);
        }
    }
}
