//! The programs that a command did not find.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;

use execd_proto::ending::How;
use execd_proto::suspect::Cause;
use execd_proto::{Suspect, path};
use regex::bytes::Regex;
use rustix::fs::OFlags;

use super::paths::Place;
use super::{Evidence, MAX_SUBJECT, Started, suspect};
use crate::git::read_start;

const MAX_PROGRAMS: usize = 4;

/// As sh, bash, zsh, Node, Go, Java and env say it.
static NOT_FOUND: LazyLock<Regex> = LazyLock::new(|| {
    let forms = [
        r": \d+: (?:exec: )?(\S+): not found$",
        r"(\S+): (?:command not found|cannot execute: required file not found)$",
        r"command not found: (\S+)",
        r"spawn(?:Sync)? (\S+) ENOENT",
        r#"exec: "(\S+)": executable file not found"#,
        r#"Cannot run program "(\S+)""#,
        r"(?:env:|xargs:|run command) '?([^\s']+)'?: No such file",
    ];
    Regex::new(&format!("(?-u){}", forms.join("|"))).expect("the pattern is valid")
});

pub(super) fn suspects(evidence: &Evidence, how: &How) -> Vec<Suspect> {
    let Evidence { started, text, complaints, .. } = evidence;
    let mut names = Vec::new();
    if matches!(how, How::NotStarted(why) if why.not_found) {
        names.extend(started.arguments.first().map(String::as_str));
    }
    for line in complaints.iter().filter(|it| !it.is_refusal()).map(|it| it.line) {
        let said = NOT_FOUND.captures(line.as_bytes()).and_then(|it| it.iter().skip(1).flatten().next());
        // Make and Python say the same of a program as of a file, and tell them apart elsewhere.
        let by_make = line.strip_suffix(": No such file or directory").filter(|_| text.contains("Error 127"));
        let by_python = line.strip_suffix('\'').filter(|_| text.contains("in _execute_child"));
        let last = by_make.or(by_python).and_then(|it| it.rsplit([' ', '\'']).next());
        names.extend(said.and_then(|it| line.get(it.range())).or(last));
    }
    names.into_iter().take(MAX_PROGRAMS).flat_map(|name| missing(evidence, name)).collect()
}

fn missing(Evidence { started, arguments, .. }: &Evidence, name: &str) -> Vec<Suspect> {
    let walls = &started.walls;
    let all = || started.path.split(':').map(Path::new).filter(|dir| dir.is_absolute());
    let file = match name.contains('/') {
        true => Some(walls.place(&arguments.cwd, name)),
        false => {
            all().map(|dir| dir.join(name)).find(|it| it.symlink_metadata().is_ok()).map(|it| Place::of(&it))
        }
    };
    if let Some(file) = file {
        return Vec::from_iter(file.and_then(|it| unshown_part(started, it)));
    }
    // A directory that is there may be shown only in part, which makes for a guess.
    let in_directories = |guess: bool| {
        let files = all().filter(|dir| dir.exists() == guess).filter_map(|dir| Place::of(&dir.join(name)));
        let dirs =
            files.filter(|it| it.may_be_unshown(walls)).filter_map(|it| it.path.parent().map(path::to_wire));
        let (mut seen, mut bytes) = (BTreeSet::new(), 0);
        let fits = |dir: &String| {
            bytes += dir.len();
            bytes <= 2 * MAX_SUBJECT
        };
        let directories: Vec<_> = dirs.filter(|dir| seen.insert(dir.clone())).take_while(fits).collect();
        (!directories.is_empty()).then(|| Suspect { directories, ..suspect(Cause::Program, name, guess) })
    };
    [false, true].into_iter().filter_map(in_directories).collect()
}

/// A program's file if the cell lacks that, or else its interpreter.
fn unshown_part(started: &Started, mut program: Place) -> Option<Suspect> {
    if program.exists() {
        let start = read_start(&program.path, OFlags::NOFOLLOW, MAX_SUBJECT as u64)?;
        let line = start.strip_prefix(b"#!")?.split(|byte| *byte == b'\n').next()?;
        program = Place::of(&started.cwd.join(str::from_utf8(line).ok()?.split_whitespace().next()?))?;
    }
    program.may_be_unshown(&started.walls).then(|| suspect(Cause::Missing, program.path, false))
}
