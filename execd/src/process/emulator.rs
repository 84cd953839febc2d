//! A model of an xterm's screen.
//!
//! vt100 draws it. The output is first parsed with vte and rewritten, for two reasons. vt100 ignores several sequences
//! that ncurses sends to an xterm, such as repeats and line drawing. And it takes seconds to insert 65535 blanks, and
//! keeps all of a title that never ends.

use std::panic::{AssertUnwindSafe, catch_unwind};

use execd_proto::TerminalSize;

/// The largest screen that is rendered. A terminal may be larger.
pub(super) const MAX_SCREEN: TerminalSize = TerminalSize { columns: 512, rows: 256 };

const SHIFT_OUT: u8 = 0x0e;
const SHIFT_IN: u8 = 0x0f;
const ESCAPE: u8 = 0x1b;

/// More than any screen's rows or columns.
const MAX_COUNT: u16 = 600;
/// About how much of an unfinished title the parser may hold.
const MAX_TITLE: usize = 64 << 10;
const TAB: u16 = 8;
/// What `_` to `~` show as in the line drawing set.
const DRAWING: &str = " ◆▒␉␌␍␊°±␤␋┘┐┌└┼⎺⎻─⎼⎽├┤┴┬│≤≥π≠£·";

/// Draws a terminal's output, in bounded time and memory.
#[derive(Default)]
pub struct Emulator {
    parser: vte::Parser,
    rewriter: Rewriter,
}

#[derive(Default)]
struct Rewriter {
    vt100: vt100::Parser,
    /// Rewritten, and not yet drawn.
    queued: Vec<u8>,
    modes: Modes,
    /// The last character printed, which `CSI b` repeats.
    last: Option<char>,
    /// The bytes fed since the parser last completed anything.
    unfinished: usize,
}

#[derive(Default)]
struct Modes {
    /// Which of the two character sets draw lines.
    drawing: [bool; 2],
    shifted: bool,
    inserting: bool,
    no_wrap: bool,
}

impl Emulator {
    /// What is shown now.
    pub fn screen(&self) -> &vt100::Screen {
        self.rewriter.vt100.screen()
    }

    /// Draws output, which may be split anywhere, on a screen of this size. Says whether what it had is still there.
    pub fn draw(&mut self, size: TerminalSize, data: &[u8]) -> bool {
        // vt100 needs room for a wide character, and a row to wrap to.
        let (rows, columns) =
            (size.rows.clamp(2, MAX_SCREEN.rows) as u16, size.columns.clamp(2, MAX_SCREEN.columns) as u16);
        let fed = catch_unwind(AssertUnwindSafe(|| {
            self.resize(rows, columns);
            self.feed(data);
        }));
        // It has been known to panic on a wide character that a resize cut in half.
        if fed.is_err() {
            *self = Self::default();
            self.resize(rows, columns);
        }
        fed.is_ok()
    }

    fn resize(&mut self, rows: u16, columns: u16) {
        if self.screen().size() != (rows, columns) {
            self.rewriter.vt100.screen_mut().set_size(rows, columns);
        }
    }

    fn feed(&mut self, data: &[u8]) {
        self.rewriter.unfinished += data.len();
        // vte can drop the bytes that follow a split character, unless that character's end is fed by itself.
        let (end, rest) = data.split_at(data.iter().take_while(|byte| *byte & 0xc0 == 0x80).count());
        [end, rest].into_iter().for_each(|part| self.parser.advance(&mut self.rewriter, part));
        // vte buffers a title without bound. Titles are not shown, so start again in an empty one.
        if self.rewriter.unfinished > MAX_TITLE {
            (self.parser, self.rewriter.unfinished) = Default::default();
            self.parser.advance(&mut self.rewriter, b"\x1b]");
        }
        self.rewriter.draw();
    }
}

impl vte::Perform for Rewriter {
    fn print(&mut self, printed: char) {
        self.unfinished = 0;
        if printed != '\x7f' {
            let drawing = self.modes.drawing[usize::from(self.modes.shifted)];
            let at = (printed as usize).checked_sub('_' as usize).filter(|_| drawing);
            self.last = at.and_then(|at| DRAWING.chars().nth(at)).or(Some(printed));
            self.print_last();
        }
    }

    fn execute(&mut self, byte: u8) {
        self.unfinished = 0;
        match byte {
            SHIFT_OUT | SHIFT_IN => self.modes.shifted = byte == SHIFT_OUT,
            _ => self.queued.extend(byte.is_ascii().then_some(byte)),
        }
    }

    fn osc_dispatch(&mut self, _: &[&[u8]], _: bool) {
        self.unfinished = 0;
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], _: bool, last: u8) {
        self.unfinished = 0;
        match (intermediates, last) {
            ([set @ (b'(' | b')'), ..], _) => self.modes.drawing[usize::from(*set == b')')] = last == b'0',
            ([], b'D') => self.queued.push(b'\n'),
            ([], b'E') => self.queued.extend(b"\r\n"),
            ([], _) => {
                if last == b'c' {
                    self.modes = Modes::default();
                }
                self.queued.extend([ESCAPE, last]);
            }
            _ => {}
        }
    }

    fn csi_dispatch(&mut self, parameters: &vte::Params, intermediates: &[u8], _: bool, last: char) {
        self.unfinished = 0;
        if (intermediates, last) == (&[], 'm') {
            let parameter = |it: &[u16]| Vec::from_iter(it.iter().map(u16::to_string)).join(":");
            let all = Vec::from_iter(parameters.iter().map(parameter)).join(";");
            return self.queued.extend(format!("\x1b[{all}m").as_bytes());
        }
        // vt100 knows no other sequence with subparameters.
        if parameters.iter().any(|it| it.len() != 1) {
            return;
        }
        let numbers = parameters.iter().map(|it| it[0]);
        let sets = |mode| matches!(last, 'h' | 'l') && parameters.iter().any(|it| it == [mode]);
        let capped = parameters.iter().map(|it| it[0].min(MAX_COUNT));
        let count = parameters.iter().next().map_or(1, |it| it[0].clamp(1, MAX_COUNT));
        match (intermediates, last) {
            (b"?", _) => {
                self.modes.no_wrap = if sets(7) { last == 'l' } else { self.modes.no_wrap };
                self.send("?", numbers, last);
            }
            ([_, ..], _) => {}
            _ if sets(4) => self.modes.inserting = last == 'h',
            (_, 'b') => (0..count).for_each(|_| self.print_last()),
            (_, 'I') => (0..count).for_each(|_| self.queued.push(b'\t')),
            (_, 'Z') => {
                let stop = self.column().div_ceil(TAB).saturating_sub(count);
                self.send("", [stop * TAB + 1], 'G');
            }
            (_, 's') => self.queued.extend([ESCAPE, b'7']),
            (_, 'u') => self.queued.extend([ESCAPE, b'8']),
            (_, '`') => self.send("", capped, 'G'),
            (_, 'a') => self.send("", capped, 'C'),
            (_, 'e') => self.send("", capped, 'B'),
            (_, 'f') => self.send("", capped, 'H'),
            _ => self.send("", capped, last),
        }
    }
}

impl Rewriter {
    fn print_last(&mut self) {
        let Some(last) = self.last else { return };
        if self.modes.no_wrap && self.column() >= self.vt100.screen().size().1 {
            self.send("", [MAX_COUNT], 'G');
        }
        if self.modes.inserting {
            self.send("", [], '@');
        }
        self.queued.extend(last.encode_utf8(&mut [0; 4]).as_bytes());
    }

    /// Queues a control sequence.
    fn send(&mut self, marker: &str, numbers: impl IntoIterator<Item = u16>, last: char) {
        let numbers: Vec<_> = numbers.into_iter().map(|it| it.to_string()).collect();
        self.queued.extend(format!("\x1b[{marker}{}{last}", numbers.join(";")).as_bytes());
    }

    /// The cursor's column, which is the screen's width once a row is full.
    fn column(&mut self) -> u16 {
        self.draw();
        self.vt100.screen().cursor_position().1
    }

    fn draw(&mut self) {
        self.vt100.process(&self.queued);
        self.queued.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_an_xterm_would_show_is_shown_however_the_output_is_split() {
        for (written, shown) in [
            ("-\x1b[4bé\x1b[2b", "-----ééé"),
            ("\x1b(0lq\x1b[2bk\x1b(Bq", "┌───┐q"),
            ("\x1b)0x\x0ex~\x0fx", "x│·x"),
            ("\x1b(0\x1bcq", "q"),
            ("\x1b[2;3fa\x1b[s\x1b[Hb\x1b[uc", "b\n  ac"),
            ("a\x1bDb\x1bEc", "a\n b\nc"),
            ("\x1b[3`a\x1b[2ab\x1b[ec", "  a  b\n      c"),
            ("\x1b[Iab\x1b[2Zc", "c       ab"),
            ("ad\x1b[D\x1b[4hbc\x1b[4lD", "abcD"),
            ("\x1b[?7l0123456789abcdef\x1b[?7hg", "0123456789af\ng"),
            ("\x1b]0;title\x07a\x1bP+q54\x1b\\b\x1b[38:5:255mc\x1b[>4;2md\x1b[2 qe", "abcde"),
            ("main\x1b[?1049hother\x1b[?1049l", "main"),
            ("\x1b[0002;99999999999Hx\x1b[3\x18y", "\n           x\ny"),
            ("aéaéaé", "aéaéaé"),
        ] {
            for size in 1..=written.len() {
                let mut emulator = Emulator::default();
                emulator.resize(4, 12);
                written.as_bytes().chunks(size).for_each(|part| emulator.feed(part));
                let rows: Vec<_> = emulator.screen().rows(0, 12).collect();
                assert_eq!(rows.join("\n").trim_end(), shown, "{written:?}");
            }
        }
    }

    #[test]
    fn no_sequence_is_kept_whole_or_passed_on_with_a_large_count() {
        let mut emulator = Emulator::default();
        emulator.feed(b"\x1b]0;");
        for _ in 0..3 * MAX_TITLE / 512 {
            emulator.feed(&[b'9'; 512]);
            assert!(emulator.rewriter.unfinished <= MAX_TITLE);
        }
        emulator.feed(b"9\x07shown");
        assert_eq!(emulator.screen().contents(), "shown");
        emulator.parser.advance(&mut emulator.rewriter, format!("\x1b[{}@", "9".repeat(10_000)).as_bytes());
        assert_eq!(emulator.rewriter.queued, b"\x1b[600@");
    }
}
