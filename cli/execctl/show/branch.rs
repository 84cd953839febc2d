//! A branch's changes as text. All of it was chosen by commands, so none of it may drive a terminal.

use std::fmt::Write;

use execd_client::Client;
use execd_proto::path_change::Kind;
use execd_proto::text::{show_line, show_path};
use execd_proto::{Branch, BranchDiff, ChangesResult, Result, fresh_id};

use super::{count, entry};
use crate::report;

pub fn state(branch: &Branch) -> String {
    branch.state().as_str_name().trim_start_matches("BRANCH_STATE_").to_lowercase()
}

/// One line a path, and for a summary one for each ref and commit.
pub fn changes(changes: &ChangesResult) -> String {
    let mut text = String::new();
    for change in &changes.changes {
        let letter = match change.kind() {
            Kind::Added => 'A',
            Kind::Deleted => 'D',
            Kind::Modified | Kind::Unspecified => 'M',
        };
        let path = entry(&change.path, change.directory);
        let _ = match change.folded {
            0 => writeln!(text, "{letter} {path}"),
            folded => writeln!(text, "{letter} {path} ({})", count(folded, "path")),
        };
    }
    for moved in &changes.refs {
        let how = match (&*moved.old, &*moved.new) {
            ("", new) => format!("new at {}", short(new)),
            (old, "") => format!("deleted, was {}", short(old)),
            (old, new) => format!("{} -> {}", short(old), short(new)),
        };
        let _ = writeln!(text, "ref {}: {how}", show_line(&moved.name));
    }
    for commit in &changes.commits {
        let _ = writeln!(text, "commit {} {}", short(&commit.id), show_line(&commit.subject));
    }
    text
}

/// An object's id, abbreviated. A symbolic ref's target stays whole.
fn short(target: &str) -> String {
    let is_id = target.bytes().all(|byte| byte.is_ascii_hexdigit());
    show_line(target.get(..12).filter(|_| is_id).unwrap_or(target))
}

/// Says on stderr what a list of paths does not show.
pub fn warnings(changes: &ChangesResult) {
    warning_lines(changes).into_iter().for_each(report::note);
}

pub fn warning_lines(changes: &ChangesResult) -> Vec<String> {
    let sensitive = changes.changes.iter().filter(|change| !change.sensitive.is_empty());
    let sensitive = sensitive
        .map(|it| format!("sensitive: {}: {}", entry(&it.path, it.directory), show_line(&it.sensitive)));
    sensitive.chain(changes.not_held.iter().map(|path| not_held_line(path))).collect()
}

pub fn not_held(paths: &[String]) {
    paths.iter().for_each(|path| report::note(not_held_line(path)));
}

fn not_held_line(path: &str) -> String {
    format!("not held: writes to {} take effect at once", show_path(path))
}

/// Gives a branch's patch to `print`, for a person to read.
pub async fn patch(
    client: &Client,
    diff: BranchDiff,
    colour: bool,
    print: impl Fn(String) -> Result<()>,
) -> Result<()> {
    let mut painter = Painter { colour, ..Painter::default() };
    client.pages(&fresh_id(), diff, |page| print(painter.paint(&page.result.patch))).await?;
    if painter.line.is_empty() { Ok(()) } else { print(painter.paint(b"\n")) }
}

/// Escapes and colours a patch whose pages may end inside a line.
#[derive(Default)]
struct Painter {
    colour: bool,
    line: Vec<u8>,
    /// In a hunk, `--- x` is a removed line and not a header.
    in_hunk: bool,
}

impl Painter {
    fn paint(&mut self, page: &[u8]) -> String {
        let mut text = String::new();
        for part in page.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend_from_slice(part);
            if self.line.pop_if(|last| *last == b'\n').is_none() {
                break;
            }
            let line = show_line(&String::from_utf8_lossy(&std::mem::take(&mut self.line)));
            self.in_hunk = line.starts_with("@@") || (self.in_hunk && !line.starts_with("diff "));
            let style = match line.bytes().next() {
                _ if !self.in_hunk => Some("1"),
                Some(b'@') => Some("36"),
                Some(b'+') => Some("32"),
                Some(b'-') => Some("31"),
                _ => None,
            };
            let _ = match style.filter(|_| self.colour) {
                Some(style) => writeln!(text, "\x1b[{style}m{line}\x1b[m"),
                None => writeln!(text, "{line}"),
            };
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_is_painted_the_same_wherever_its_pages_end() {
        let patch = "--- a/x\n@@ -1 +1 @@\n--- é\n+\x1b[2J\n same\ndiff --git\n".as_bytes();
        let painted = "\x1b[1m--- a/x\x1b[m\n\x1b[36m@@ -1 +1 @@\x1b[m\n\x1b[31m--- é\x1b[m\n\
            \x1b[32m+\\u{1b}[2J\x1b[m\n same\n\x1b[1mdiff --git\x1b[m\n";
        for end in 0..patch.len() {
            let mut painter = Painter { colour: true, ..Painter::default() };
            assert_eq!(painter.paint(&patch[..end]) + &painter.paint(&patch[end..]), painted);
        }
    }
}
