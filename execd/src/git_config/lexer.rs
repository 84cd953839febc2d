//! The syntax of git-config(1), byte for byte as git reads it.

const BOM: &[u8] = "\u{feff}".as_bytes();

/// A whole key, and its value unless it stands alone.
pub type Entry = (Vec<u8>, Option<Vec<u8>>);

/// What `git config --list` gives for a file. `None` if git would refuse it, or its keys take more than `limit` bytes.
pub fn list(text: &[u8], mut limit: usize) -> Option<Vec<Entry>> {
    // Git passes keys and values on as C strings.
    let until_nul = |bytes: Vec<u8>| bytes.into_iter().take_while(|byte| *byte != 0).collect();
    let (mut input, mut section, mut entries) = (Lexer::new(text), Vec::new(), Vec::new());
    while !input.rest.is_empty() {
        match input.token()? {
            Token::Header(whole) => section = [&whole[..], b"."].concat(),
            Token::Setting(name, value) => {
                let key = [&section, name.as_bytes()].concat();
                limit = limit.checked_sub(key.len())?;
                entries.push((until_nul(key), value.map(until_nul)));
            }
            Token::Blank => {}
        }
    }
    Some(entries)
}

pub(super) enum Token {
    /// `section` or `section.subsection`.
    Header(Vec<u8>),
    /// A name in lower case, and its value.
    Setting(String, Option<Vec<u8>>),
    /// The rest of a line that is empty or a comment.
    Blank,
}

pub(super) struct Lexer<'a> {
    pub rest: &'a [u8],
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { rest: text.strip_prefix(BOM).unwrap_or(text) }
    }

    /// `None` at a syntax error.
    pub fn token(&mut self) -> Option<Token> {
        match self.after_blanks() {
            b'[' => self.header().map(Token::Header),
            b'\n' => Some(Token::Blank),
            b'#' | b';' => {
                while self.take() != b'\n' {}
                Some(Token::Blank)
            }
            first => self.setting(first),
        }
    }

    /// As for git, CRLF and the end of the file are newlines.
    fn take(&mut self) -> u8 {
        self.rest = self.rest.strip_prefix(b"\r").filter(|it| it.starts_with(b"\n")).unwrap_or(self.rest);
        self.rest.split_off_first().map_or(b'\n', |byte| *byte)
    }

    fn after_blanks(&mut self) -> u8 {
        loop {
            let byte = self.take();
            if !is_blank(byte) {
                return byte;
            }
        }
    }

    fn header(&mut self) -> Option<Vec<u8>> {
        let mut whole = Vec::new();
        loop {
            match self.take() {
                b']' => break,
                byte if is_in_name(byte) || byte == b'.' => whole.push(byte.to_ascii_lowercase()),
                byte if is_blank(byte) => {
                    whole.push(b'.');
                    self.subsection(&mut whole)?;
                    break;
                }
                _ => return None,
            }
        }
        (!whole.is_empty()).then_some(whole)
    }

    fn subsection(&mut self, into: &mut Vec<u8>) -> Option<()> {
        (self.after_blanks() == b'"').then_some(())?;
        loop {
            match self.take() {
                b'\n' => return None,
                b'"' => return (self.take() == b']').then_some(()),
                b'\\' => into.push(Some(self.take()).filter(|it| *it != b'\n')?),
                byte => into.push(byte),
            }
        }
    }

    fn setting(&mut self, first: u8) -> Option<Token> {
        let (mut name, mut byte) = (String::new(), Some(first).filter(u8::is_ascii_alphabetic)?);
        while is_in_name(byte) {
            name.push(byte.to_ascii_lowercase().into());
            byte = self.take();
        }
        while matches!(byte, b' ' | b'\t') {
            byte = self.take();
        }
        match byte {
            b'\n' => Some(Token::Setting(name, None)),
            b'=' => Some(Token::Setting(name, Some(self.value()?))),
            _ => None,
        }
    }

    fn value(&mut self) -> Option<Vec<u8>> {
        let (mut value, mut kept, mut is_quoted, mut is_comment) = (Vec::new(), 0, false, false);
        loop {
            match self.take() {
                b'\n' => return (!is_quoted).then(|| value[..kept].into()),
                _ if is_comment => continue,
                byte if is_blank(byte) && !is_quoted => {
                    value.extend((!value.is_empty()).then_some(byte));
                    continue;
                }
                b'#' | b';' if !is_quoted => {
                    is_comment = true;
                    continue;
                }
                b'"' => is_quoted = !is_quoted,
                b'\\' => match self.take() {
                    b'\n' => {}
                    b'n' => value.push(b'\n'),
                    b't' => value.push(b'\t'),
                    b'b' => value.push(8),
                    byte @ (b'\\' | b'"') => value.push(byte),
                    _ => return None,
                },
                byte => value.push(byte),
            }
            kept = value.len();
        }
    }
}

fn is_blank(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r')
}

fn is_in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'-'
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use rand::prelude::*;

    use super::*;

    fn by_git(text: &[u8]) -> Option<Vec<Entry>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let mut git = Command::new("git");
        git.args(["config", "--no-includes", "--list", "-z", "--file"]).arg(file.path());
        let output = git.current_dir("/").output().unwrap();
        let entry = |listed: &[u8]| {
            let mut halves = listed[..listed.len() - 1].splitn(2, |byte| *byte == b'\n').map(Vec::from);
            (halves.next().unwrap(), halves.next())
        };
        output.status.success().then(|| output.stdout.split_inclusive(|it| *it == 0).map(entry).collect())
    }

    #[test]
    fn a_file_is_listed_or_refused_as_git_does() {
        let lines: [&[u8]; _] = [
            b"[Core]\n",
            b"[a.B]",
            b"[a \"B \\\"c\"]\r\n",
            b"[ \"a\"]",
            b"[core \"hookspath\0\"]\n",
            b" Key\n",
            b"\tkey-2 = a \" b;\" c # d\n",
            b"key=\\\n\\n\xff\0x\r\n",
            b"; \0\n",
        ];
        // Before 2.45, git read a tab or a carriage return in a value as a space.
        let damage = b"[]\"\\=#;. \n\0\xffK1";
        let (mut random, mut accepted) = (StdRng::seed_from_u64(1), 0);
        for round in 0..300 {
            let mut text = if round % 10 == 0 { BOM.to_vec() } else { Vec::new() };
            (0..4).for_each(|_| text.extend(*lines.choose(&mut random).unwrap()));
            text.truncate(text.len() - round % 3 * 2);
            let at = random.random_range(0..2 * text.len());
            if at < text.len() && !b"\t\r\n".contains(&text[at]) && !text.contains(&b'\t') {
                text[at] = *damage.choose(&mut random).unwrap();
            }
            let listed = list(&text, usize::MAX);
            accepted += usize::from(listed.is_some());
            assert_eq!(listed, by_git(&text), "{}", text.escape_ascii());
        }
        assert!((100..290).contains(&accepted), "{accepted}");
        assert_eq!([5, 6].map(|limit| list(b"[a]b\nc", limit).is_some()), [false, true]);
    }
}
