//! Names and messages as text: git's quoted form for paths, and escaping for terminals.

use std::borrow::Cow;
use std::fmt::Write;

macro_rules! named {
    ($($name:ident $prefix:literal,)*) => {$(
        impl crate::$name {
            /// The value as a lower-case word, without the schema's prefix.
            pub fn name(self) -> String {
                self.as_str_name().trim_start_matches($prefix).to_lowercase()
            }
        }
    )*};
}

named! {
    BranchState "BRANCH_STATE_",
    FileKind "FILE_KIND_",
    GrantState "GRANT_STATE_",
    Phase "PHASE_",
}

const ESCAPES: [(u8, u8); 9] = [
    (0x07, b'a'),
    (0x08, b'b'),
    (b'\t', b't'),
    (b'\n', b'n'),
    (0x0b, b'v'),
    (0x0c, b'f'),
    (b'\r', b'r'),
    (b'"', b'"'),
    (b'\\', b'\\'),
];

/// A path as messages hold it: itself, unless it is not UTF-8 or starts with `"`.
pub fn encode_path(path: &[u8]) -> String {
    match str::from_utf8(path) {
        Ok(plain) if !plain.starts_with('"') => plain.into(),
        _ => quote(path),
    }
}

/// The bytes of a path from a message, or `None` if its quoting is broken.
pub fn decode_path(path: &str) -> Option<Cow<'_, [u8]>> {
    if !path.starts_with('"') {
        return Some(path.as_bytes().into());
    }
    unquote(path.as_bytes()).filter(|(_, rest)| rest.is_empty()).map(|(path, _)| path.into())
}

/// Git's quoted form of `name`, which is all printable ASCII.
pub fn quote(name: &[u8]) -> String {
    let mut quoted = String::from('"');
    for &byte in name {
        let _ = match ESCAPES.iter().find(|(raw, _)| *raw == byte) {
            Some(&(_, letter)) => write!(quoted, "\\{}", char::from(letter)),
            None if (b' '..=b'~').contains(&byte) => quoted.write_char(byte.into()),
            None => write!(quoted, "\\{byte:03o}"),
        };
    }
    quoted + "\""
}

/// Reads a name in git's quoted form from the start of `text`, and gives it with what follows.
pub fn unquote(text: &[u8]) -> Option<(Vec<u8>, &[u8])> {
    let mut rest = text.strip_prefix(b"\"")?;
    let mut name = Vec::new();
    loop {
        let (byte, width) = match *rest {
            [] => return None,
            [b'"', ..] => return Some((name, &rest[1..])),
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), 4)
            }
            [b'\\', letter, ..] => (ESCAPES.iter().find(|(_, known)| *known == letter)?.0, 2),
            [byte, ..] => (byte, 1),
        };
        name.push(byte);
        rest = &rest[width..];
    }
}

/// Whether a character could move a terminal's cursor or reorder what is shown.
fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A path from a message, made safe to show on one line. It can be given back as it is shown.
pub fn show_path(path: &str) -> Cow<'_, str> {
    if !path.contains(is_unsafe) {
        return path.into();
    }
    // It may be quoted already and still hold a raw control character, so decode it first.
    quote(&decode_path(path).unwrap_or(path.as_bytes().into())).into()
}

/// Text from a workspace, made safe to show on one line. Tabs are kept.
pub fn show_line(text: &str) -> String {
    escape(text, &['\t'])
}

/// Text from a workspace, made safe to show. Tabs and newlines are kept.
pub fn show_text(text: &str) -> String {
    escape(text, &['\t', '\n'])
}

fn escape(text: &str, kept: &[char]) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unsafe(c) && !kept.contains(&c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

/// Text as one word of a shell, with control characters escaped.
pub fn shell_word(word: &str) -> String {
    if !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+:@".contains(c)) {
        return word.into();
    }
    format!("'{}'", show_line(word).replace('\'', r"'\''"))
}

/// Cuts a text to `most` bytes, the last of which are then an ellipsis.
pub fn clip(mut text: String, most: usize) -> String {
    if text.len() > most {
        text.truncate(text.floor_char_boundary(most - '…'.len_utf8()));
        text.push('…');
    }
    text
}

/// The most bytes in a name.
pub const MAX_NAME: usize = 64;

/// Whether a name may have this character.
pub fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-".contains(c)
}

/// Refuses what cannot be the name `of` a workspace, a branch or a checkpoint.
pub fn check_name(name: &str, of: &str) -> crate::Result<()> {
    if name.len() <= MAX_NAME
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(is_name_char)
    {
        return Ok(());
    }
    let next = format_args!(
        "Use up to {MAX_NAME} letters, digits, `.`, `_` and `-`, starting with a letter or digit."
    );
    Err(crate::Error::invalid(format_args!("{name:?} cannot be a {of}'s name"), next))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_survives_the_wire_and_the_screen() {
        for byte in 0..=255 {
            for name in [vec![byte], vec![b'a', byte, b'7'], vec![b'"', byte]] {
                let sent = encode_path(&name);
                assert_eq!(decode_path(&sent).unwrap(), name);
                assert_eq!(decode_path(&show_path(&sent)).unwrap(), name);
                assert!(!show_path(&sent).contains(char::is_control));
            }
        }
    }

    #[test]
    fn a_quoted_path_is_not_quoted_again() {
        assert_eq!(show_path("\"a\tb\""), r#""a\tb""#);
        assert_eq!(show_path("\"a\tb"), r#""\"a\tb""#);
    }

    #[test]
    fn broken_quoting_is_no_path() {
        for broken in ["\"a", "\"a\"b", "\"\\q\"", "\"\\400\"", "\"\\"] {
            assert_eq!(decode_path(broken), None, "{broken}");
        }
    }

    #[test]
    fn shown_text_cannot_drive_a_terminal() {
        assert_eq!(show_text("a\x1b[2J\r\n\tb\u{202e}"), "a\\u{1b}[2J\\r\n\tb\\u{202e}");
        assert_eq!(show_line("a\nb"), "a\\nb");
    }
}
