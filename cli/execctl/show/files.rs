//! What is found in files, and done to them, as text.

use execd_proto::edited_file::Kind;
use execd_proto::text::{show_line, show_path};
use execd_proto::{EditedFile, SearchLine, SkipReason, Skipped};

use super::count;

/// A path, with a slash after a directory's. The slash goes inside any quotes, so the name can be given back.
pub fn entry(path: &str, directory: bool) -> String {
    let mut shown = show_path(path).into_owned();
    if directory {
        shown.insert(shown.len() - usize::from(shown.starts_with('"') && shown.ends_with('"')), '/');
    }
    shown
}

/// A line of a search's answer as ripgrep prints it, after a path that is ready to be shown.
pub fn found(path: &str, line: &SearchLine) -> String {
    let (mark, more) = (if line.context { '-' } else { ':' }, if line.cut { " [cut]" } else { "" });
    format!("{path}{mark}{}{mark}{}{more}", line.number, show_line(&line.text))
}

/// What was passed over. `for_ignored` says how this caller includes ignored paths.
pub fn skipped(skip: &Skipped, for_ignored: &str) -> String {
    let what = match skip.reason() {
        SkipReason::Ignored => "ignored path",
        SkipReason::Binary => "binary file",
        SkipReason::Symlink => "symlink",
        SkipReason::Special => "special file",
        SkipReason::Unreadable => "unreadable path",
        SkipReason::TooDeep => "overly deep path",
        SkipReason::LongLine => "long-lined file",
        SkipReason::IgnoreFile => "oversized ignore file",
        SkipReason::Unspecified => "path",
    };
    let example = match (skip.count, show_path(&skip.example)) {
        (_, path) if path.is_empty() => String::new(),
        (1, path) => format!(" ({path})"),
        (_, path) => format!(" ({path}, …)"),
    };
    let next = show_line(if skip.reason() == SkipReason::Ignored { for_ignored } else { &skip.next });
    format!("skipped {}{example}. {next}", count(skip.count, what))
}

pub fn edited(file: &EditedFile) -> String {
    let (path, from) = (show_path(&file.path), show_path(&file.from));
    match file.kind() {
        Kind::Created => format!("A {path}"),
        Kind::Deleted => format!("D {path}"),
        Kind::Renamed => format!("R {from} -> {path}"),
        Kind::Copied => format!("C {from} -> {path}"),
        Kind::Modified | Kind::Unspecified => format!("M {path}"),
    }
}
