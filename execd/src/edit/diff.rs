//! The unified diff in an edit's reply.

use std::time::{Duration, Instant};

use execd_proto::text::quote;

use crate::git::format::{NO_NEWLINE, hunks};

/// After this long the diff algorithm settles for a correct diff that may not be the shortest.
const TIMEOUT: Duration = Duration::from_millis(250);

pub struct Diff {
    pub text: String,
    /// The diff exceeded its size limit, and was cut at the end of a line.
    pub cut: bool,
    room: usize,
    deadline: Instant,
}

impl Diff {
    pub fn new(room: usize) -> Self {
        Self { text: String::new(), cut: false, room, deadline: Instant::now() + TIMEOUT }
    }

    /// Adds one file, which is new if it has no `old` text.
    pub fn add(&mut self, path: &[u8], old: Option<&[u8]>, new: &[u8]) {
        if self.cut || old == Some(new) {
            return;
        }
        let old_name = if old.is_some() { label("a/", path) } else { "/dev/null".into() };
        self.push("", format!("--- {old_name}\n+++ {}\n", label("b/", path)).as_bytes());
        hunks(old.unwrap_or_default(), new, self.deadline, false, |sign, line| self.push(sign, line));
    }

    fn push(&mut self, sign: &str, line: &[u8]) {
        self.cut |= line.len() > self.room;
        if !self.cut {
            let marker = if line.ends_with(b"\n") { "" } else { NO_NEWLINE };
            let line = format!("{sign}{}{marker}", String::from_utf8_lossy(line));
            self.cut = self.text.len() + line.len() > self.room;
            self.text += if self.cut { "" } else { &line };
        }
    }
}

fn label(prefix: &str, path: &[u8]) -> String {
    match str::from_utf8(path) {
        Ok(path) if !path.contains(|c: char| c.is_control() || "\"\\".contains(c)) => {
            format!("{prefix}{path}{}", if path.contains(' ') { "\t" } else { "" })
        }
        _ => quote(&[prefix.as_bytes(), path].concat()),
    }
}
