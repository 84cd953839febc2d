//! The unified diff in an edit's reply.

use std::fmt::Display;
use std::time::{Duration, Instant};

use execd_proto::text::quote;

use crate::git_format::{NO_NEWLINE, Row, hunks};

/// After this long the diff is still right, but no longer the shortest.
const PATIENCE: Duration = Duration::from_millis(250);

pub struct Diff {
    pub text: String,
    /// It ran out of room, and stops at the end of a line.
    pub cut: bool,
    room: usize,
    deadline: Instant,
}

impl Diff {
    pub fn new(room: usize) -> Self {
        Self { text: String::new(), cut: false, room, deadline: Instant::now() + PATIENCE }
    }

    /// Adds one file, which is new if it has no `old` text.
    pub fn add(&mut self, path: &[u8], old: Option<&[u8]>, new: &[u8]) {
        if self.cut || old == Some(new) {
            return;
        }
        let old_name = if old.is_some() { label("a/", path) } else { "/dev/null".into() };
        self.push("", format!("--- {old_name}\n+++ {}\n", label("b/", path)).as_bytes());
        hunks(old.unwrap_or_default(), new, self.deadline, |row| match row {
            Row::Header([old, new]) => {
                self.push("", format!("@@ -{},{} +{},{} @@\n", old.0, old.1, new.0, new.1).as_bytes());
            }
            Row::Line(sign, line) => self.push(sign, line),
        });
    }

    fn push(&mut self, sign: impl Display, line: &[u8]) {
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
