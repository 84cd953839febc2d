//! What a command has made of the person's terminal, so that a question can borrow the terminal and give it back.

use std::collections::BTreeMap;

use execd::Emulator;
use execd_proto::TerminalSize;

const ESCAPE: u8 = 0x1b;
const SHIFT_OUT: u8 = 0x0e;
const SHIFT_IN: u8 = 0x0f;
/// Ends an unfinished sequence, also a string that a terminal ends only at its terminator.
const CANCEL: &str = "\x18\x1b\\";
/// How much of one unfinished sequence is kept.
const MAX_UNFINISHED: usize = 64 << 10;

/// The private modes that would upset a question: the origin, the reports of the mouse, focus, pastes, colours and
/// size, and held-back drawing.
const OFF_FOR_A_QUESTION: [u16; 10] = [6, 9, 1000, 1002, 1003, 1004, 2004, 2026, 2031, 2048];
/// Wrapping, and a visible cursor.
const ON_FOR_A_QUESTION: [u16; 2] = [7, 25];

#[derive(Default)]
pub struct Screen {
    emulator: Emulator,
    parser: vte::Parser,
    state: State,
}

#[derive(Default)]
struct State {
    /// The start of the sequence or character that the output has stopped in.
    unfinished: Vec<u8>,
    /// For each setting that is not as a question needs it, the sequences that make it so and that put it back.
    changed: BTreeMap<Setting, (String, String)>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Setting {
    Margins,
    Private(u16),
    Inserting,
    CharacterSet,
    Shifted,
}

impl Screen {
    /// Takes note of output, which may be split anywhere.
    pub fn feed(&mut self, size: TerminalSize, data: &[u8]) {
        self.emulator.draw(size, data);
        for &byte in data {
            // vte keeps all of a title, so the rest of a long one is not given to it.
            if self.state.unfinished.len() < MAX_UNFINISHED {
                self.state.unfinished.push(byte);
            } else if !byte.is_ascii_control() {
                continue;
            }
            self.parser.advance(&mut self.state, &[byte]);
            match byte {
                ESCAPE => self.state.unfinished = vec![ESCAPE],
                0x18 | 0x1a => self.state.unfinished.clear(),
                _ => {}
            }
        }
    }

    /// What to write for an empty screen with plain text and plain keys.
    pub fn borrow(&self) -> String {
        let other = if self.emulator.screen().alternate_screen() { "" } else { "\x1b[?1049h" };
        let plain: String = self.state.changed.values().map(|(plain, _)| &**plain).collect();
        // kitty's keyboard protocol has a stack of settings, which gets one that asks for nothing.
        format!("{CANCEL}{other}{plain}\x1b[>0u\x1b[m\x1b[H\x1b[2J")
    }

    /// What to write afterwards. The terminal has kept the main screen, and the alternate one is painted again.
    pub fn give_back(&mut self, size: TerminalSize) -> Vec<u8> {
        self.emulator.draw(size, &[]);
        let screen = self.emulator.screen();
        let settings: String = self.state.changed.values().map(|(_, theirs)| &**theirs).collect();
        // Setting the margins moves the cursor.
        let (before, after) = match screen.alternate_screen() {
            true => (
                screen.contents_formatted(),
                [screen.cursor_state_formatted(), screen.attributes_formatted()].concat(),
            ),
            false => (Vec::new(), b"\x1b[?1049l".into()),
        };
        [b"\x1b[<u", &before[..], settings.as_bytes(), &after, &self.state.unfinished].concat()
    }
}

impl State {
    fn note(&mut self, setting: Setting, plain: impl Into<String>, theirs: impl Into<String>) {
        match (plain.into(), theirs.into()) {
            (plain, theirs) if plain == theirs => self.changed.remove(&setting),
            both => self.changed.insert(setting, both),
        };
    }
}

impl vte::Perform for State {
    fn print(&mut self, _: char) {
        self.unfinished.clear();
    }

    fn execute(&mut self, byte: u8) {
        // A control may stand inside a sequence, which then goes on.
        self.unfinished.pop();
        if self.unfinished.first() != Some(&ESCAPE) {
            self.unfinished.clear();
        }
        if matches!(byte, SHIFT_OUT | SHIFT_IN) {
            self.note(Setting::Shifted, char::from(SHIFT_IN), char::from(byte));
        }
    }

    fn osc_dispatch(&mut self, _: &[&[u8]], _: bool) {
        self.unfinished.clear();
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], _: bool, last: u8) {
        self.unfinished.clear();
        match (intermediates, last) {
            (b"(", _) => self.note(Setting::CharacterSet, "\x1b(B", format!("\x1b({}", char::from(last))),
            ([], b'c') => self.changed.clear(),
            _ => {}
        }
    }

    fn csi_dispatch(&mut self, parameters: &vte::Params, intermediates: &[u8], _: bool, last: char) {
        self.unfinished.clear();
        let mut numbers = parameters.iter().map(|it| it[0]);
        match (intermediates, last) {
            (b"?", 'h' | 'l') => {
                for mode in numbers {
                    let plain = match mode {
                        _ if OFF_FOR_A_QUESTION.contains(&mode) => 'l',
                        _ if ON_FOR_A_QUESTION.contains(&mode) => 'h',
                        _ => continue,
                    };
                    let [plain, theirs] = [plain, last].map(|it| format!("\x1b[?{mode}{it}"));
                    self.note(Setting::Private(mode), plain, theirs);
                }
            }
            ([], 'h' | 'l') if numbers.any(|mode| mode == 4) => {
                self.note(Setting::Inserting, "\x1b[4l", format!("\x1b[4{last}"));
            }
            ([], 'r') => {
                let rows =
                    parameters.iter().map(|it| if it[0] == 0 { String::new() } else { it[0].to_string() });
                self.note(Setting::Margins, "\x1b[r", format!("\x1b[{}r", Vec::from_iter(rows).join(";")));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_question_leaves_no_trace_wherever_it_cuts_the_output() {
        let size = TerminalSize { columns: 20, rows: 6 };
        let main = "one\r\n\x1b[1;31mé字\x1b]0;title\x1b\\\x1b[?2004;1000h\x1b[2;4r\x1b[4Ha\nb\x1b[?25l\x1b[38;2;1;2;3mc";
        for output in [main.to_owned(), format!("shell\x1b[?1049h{main}")] {
            let mut wanted = vt100::Parser::new(6, 20, 0);
            wanted.process(output.as_bytes());
            for cut in 0..output.len() {
                let (before, after) = output.as_bytes().split_at(cut);
                let (mut screen, mut terminal) = (Screen::default(), vt100::Parser::new(6, 20, 0));
                screen.feed(size, before);
                terminal.process(&[before, screen.borrow().as_bytes(), b"may I?"].concat());
                assert_eq!(terminal.screen().contents(), "may I?");
                assert!(!terminal.screen().bracketed_paste() && !terminal.screen().hide_cursor());
                terminal.process(&[&screen.give_back(size), after].concat());
                let whole =
                    |it: &vt100::Parser| (it.screen().state_formatted(), it.screen().alternate_screen());
                assert!(whole(&terminal) == whole(&wanted), "{cut}: {:?}", terminal.screen().contents());
            }
        }
    }
}
