//! The lines of a command's output that speak of trouble, and the words in them that may be paths.

use memchr::memmem;

/// A longer line is data, and no message.
const MAX_LINE: usize = 2048;
/// For each kind of trouble.
const MAX_COMPLAINTS: usize = 32;
const MAX_WORDS: usize = 64;

/// What a line says went wrong.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Trouble {
    /// EBUSY, as when a mount point is replaced.
    Busy,
    /// EROFS.
    ReadOnly,
    /// EACCES or EPERM.
    Denied,
    /// ENOENT.
    Missing,
    /// Something is absent, which may or may not be a file.
    Absent,
}

/// In lower case. The first that a line has decides.
const PHRASES: [(Trouble, &[&str]); 5] = [
    // `git rm` gives no reason.
    (Trouble::Busy, &["resource busy", "ebusy", "could not write config file", "fatal: could not remove"]),
    (Trouble::ReadOnly, &["read-only file system", "erofs"]),
    (Trouble::Denied, &["permission denied", "eacces", "accessdenied", "operation not permitted"]),
    (
        Trouble::Missing,
        &[
            "no such file",
            "enoent",
            "nosuchfile",
            "filenotfound",
            "directory nonexistent",
            "can't cd",
            "unable to access jarfile",
            "failed to read `",
            "unix://",
            "through socket",
        ],
    ),
    (
        Trouble::Absent,
        &[
            "not found",
            "not exist",
            "n't exist",
            "not an existing",
            "not a directory",
            "not a git repo",
            "not appear to",
            "no rule to make",
            "not accessible",
            "non-readable",
            "non-resolvable",
            "cannot ",
            "can't ",
            "could not ",
            "couldn't ",
            "unable to ",
            "failed to ",
        ],
    ),
];

/// Signs that a path was to be written.
const WRITING: [&str; 7] = ["creat", "write", "writing", "mkdir", "touch", "remove", "unlink"];

pub(super) struct Complaint<'a> {
    pub trouble: Trouble,
    pub line: &'a str,
    pub lower: String,
    /// The few lines above it, where a traceback quotes the source.
    pub above: &'a [&'a str],
    pub below: &'a [&'a str],
}

impl Complaint<'_> {
    /// Whether the kernel refused something that is there.
    pub fn is_refusal(&self) -> bool {
        matches!(self.trouble, Trouble::Busy | Trouble::ReadOnly | Trouble::Denied)
    }

    pub fn says(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.lower.contains(phrase))
    }

    pub fn is_of_writing(&self) -> bool {
        // Without the paths, whose names say nothing.
        let mut prose = self.lower.split(' ').filter(|word| !word.contains('/'));
        let opens_to_write =
            |line: &&str| [",'w", ",\"w"].iter().any(|it| line.replace(' ', "").contains(it));
        prose.any(|word| WRITING.iter().any(|it| word.contains(it))) || self.above.iter().any(opens_to_write)
    }
}

/// A quick test for the output of a command that succeeded.
pub(super) fn may_blame_git(output: &[u8]) -> bool {
    let signs = ["esource busy", "ead-only file system", "could not write config file"];
    signs.iter().any(|sign| memmem::find(output, sign.as_bytes()).is_some())
}

/// Output without its colours, and with plain quotes and line ends.
pub(super) fn plain(output: &[u8]) -> String {
    struct Text(String);
    impl vte::Perform for Text {
        fn print(&mut self, printed: char) {
            self.0.push(if matches!(printed, '‘' | '’') { '\'' } else { printed });
        }

        fn execute(&mut self, byte: u8) {
            match byte {
                b'\n' | b'\r' if !self.0.ends_with('\n') => self.0.push('\n'),
                b'\t' => self.0.push(' '),
                _ => {}
            }
        }
    }
    let mut text = Text(String::new());
    vte::Parser::new().advance(&mut text, output);
    text.0
}

/// The complaints among `lines`, last first.
pub(super) fn find<'a>(lines: &'a [&'a str]) -> Vec<Complaint<'a>> {
    let mut counts = [0; PHRASES.len()];
    let complaint = |(at, &line): (usize, &&'a str)| {
        let lower = (line.len() <= MAX_LINE).then(|| line.to_ascii_lowercase())?;
        let kind = PHRASES.iter().position(|(_, phrases)| phrases.iter().any(|it| lower.contains(it)))?;
        counts[kind] += 1;
        let (above, below) = (&lines[at.saturating_sub(3)..at], &lines[at + 1..]);
        (counts[kind] <= MAX_COMPLAINTS).then_some(Complaint {
            trouble: PHRASES[kind].0,
            line,
            lower,
            above,
            below,
        })
    };
    lines.iter().enumerate().rev().filter_map(complaint).collect()
}

/// A word of a message or of a shell line.
#[derive(Debug, PartialEq)]
pub(super) struct Word<'a> {
    pub text: &'a str,
    /// For a path without quotes: the same up to the next `: `, in case it has spaces.
    pub longer: Option<&'a str>,
    /// A line number follows, so it is where the message comes from.
    pub is_source: bool,
}

/// Whether a word leads out of the current directory, or may.
pub(super) fn is_path(word: &str) -> bool {
    ["/", "~/", "../", "./"].iter().any(|start| word.starts_with(start)) && !word.starts_with("//")
}

pub(super) fn words(line: &str) -> Vec<Word<'_>> {
    let separates = |c: char| c.is_whitespace() || ";|&<>()[]{},".contains(c);
    let (mut words, mut rest) = (Vec::new(), line);
    while let Some(start) = rest.find(|c| !separates(c) && c != '=').filter(|_| words.len() < MAX_WORDS) {
        rest = &rest[start..];
        if let Some((text, after)) = quoted(rest) {
            words.push(Word { text: without_scheme(text), longer: None, is_source: false });
            // A quoted sentence may have a path in it.
            rest = if is_path(text) || !text.contains(' ') { after } else { &rest[1..] };
            continue;
        }
        let from = without_scheme(rest);
        let end = from.find(|c| separates(c) || (c == '=' && !is_path(from))).unwrap_or(from.len());
        let (whole, after) = from.split_at(end);
        let mut text = whole.trim_matches(['\'', '"', '`', ':', '!', '?']);
        text = text.strip_suffix('.').filter(|it| !it.ends_with(['.', '/'])).unwrap_or(text);
        let source = text.split_once(':').filter(|(_, line)| line.starts_with(|c: char| c.is_ascii_digit()));
        let source = source
            .map(|(file, _)| file)
            .filter(|file| file.rsplit('/').next().is_some_and(|it| it.contains('.')));
        let clause = from[..from.find(": ").or(from.find(" (")).unwrap_or(from.len())].trim_end();
        let longer = (is_path(text) && after.starts_with(' ') && clause.len() > end).then_some(clause);
        words.push(Word { text: source.unwrap_or(text), longer, is_source: source.is_some() });
        rest = after;
    }
    words.retain(|word| !word.text.is_empty());
    words
}

fn without_scheme(text: &str) -> &str {
    ["unix://", "file://", "unix:"].iter().find_map(|scheme| text.strip_prefix(scheme)).unwrap_or(text)
}

/// What is in the quotes that `text` starts with, and what follows them.
fn quoted(text: &str) -> Option<(&str, &str)> {
    let closers: &[char] = match text.chars().next()? {
        '\'' => &['\''],
        '"' => &['"'],
        '`' => &['`', '\''],
        _ => return None,
    };
    // An apostrophe closes nothing.
    let mut ends = text.match_indices(closers).map(|(at, _)| at).filter(|at| *at > 0);
    let end = ends.find(|at| !text[at + 1..].starts_with(char::is_alphanumeric))?;
    Some((&text[1..end], &text[end + 1..]))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn paths_are_found_as_programs_print_them() {
        for (line, wanted) in [
            ("sh: 1: cd: can't cd to ../lib", "../lib"),
            ("python3: can't open file '/a/it's here.py': [Errno 2]", "/a/it's here.py"),
            ("Cannot connect to the Docker daemon at unix:///run/a.sock. Is it running?", "/run/a.sock"),
            ("open /data/year=2020/a: no such file or directory", "/data/year=2020/a"),
            ("Error: \"failed to load /etc/a\"", "/etc/a"),
            ("failed to read `/a/Cargo.toml`", "/a/Cargo.toml"),
            ("/src/a.c:1:10: fatal error: ../b.h: No such file", "../b.h"),
            ("cc --sysroot=../.. >~/log", "../.. ~/log"),
            ("GET https://a.test/b failed", ""),
        ] {
            let paths = words(line).into_iter().filter(|it| is_path(it.text) && !it.is_source);
            assert_eq!(paths.map(|it| it.text).collect::<Vec<_>>().join(" "), wanted, "{line}");
        }
        assert_eq!(words("cannot open /a/b c.txt: No such file")[2].longer, Some("/a/b c.txt"));
    }

    proptest! {
        #[test]
        fn no_line_causes_a_panic(line in "([ '\"`=:./é(a1]|unix:|file://){0,24}") {
            prop_assert!(words(&line).iter().all(|word| line.contains(word.text)));
        }
    }
}
