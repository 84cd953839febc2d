//! What only git can say of a branch: which paths it ignores, and which commits are new.
//!
//! The branch's commands control everything that this git reads. So its answers only affect what is displayed, and an
//! answer that fails, times out or is too large is treated as empty.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use execd_proto::{GainedCommit, RefChange};
use execd_tree::Root;
use execd_tree::path::as_path;

use super::scan::Change;
use super::view::MAX_PATH_BYTES;
use crate::git::{GIT, index, is_object_id};
use crate::process::{Commands, Helper, git_environment};

pub(super) const TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const MAX_COMMITS: usize = 50;
const SUBJECT_BYTES: usize = 200;

#[derive(Default)]
pub(super) struct Ignored {
    matched: HashSet<PathBuf>,
    /// Git tracks these although a rule matches them.
    tracked: HashSet<PathBuf>,
}

impl Ignored {
    pub async fn among(commands: &Commands, changes: &[Change], mut tracked: HashSet<PathBuf>) -> Self {
        let input = input(changes);
        if input.is_empty() {
            return Self::default();
        }
        // `--no-index`, because otherwise git searches the whole index for each path.
        let matched = paths(ask(commands, "check-ignore --no-index -z --stdin", vec![], input).await);
        if matched.is_empty() {
            return Self::default();
        }
        let listed = ask(commands, "ls-files -z --cached --ignored --exclude-standard", vec![], vec![]).await;
        if listed.is_none() {
            return Self::default();
        }
        tracked.extend(paths(listed));
        Self { matched, tracked }
    }

    /// The outermost of `path` and its parents that is ignored.
    pub fn top<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let top = path.ancestors().filter(|it| self.matched.contains(*it)).last();
        top.filter(|_| !self.tracked.contains(path))
    }
}

/// The changed paths that the base's index tracks, if the branch has changed that index. Otherwise a branch could hide
/// a change with `git rm --cached` and an ignore rule.
pub(super) fn tracked_in_base(base: &Root, changes: &[Change]) -> HashSet<PathBuf> {
    let mut tracked = HashSet::new();
    for change in changes.iter().filter(|it| it.path.starts_with(GIT) && index::is_index(&it.path)) {
        index::entries(&base.read(&change.path, index::MAX_INDEX).unwrap_or_default(), |entry| {
            let index = changes.binary_search_by(|it| it.path.as_path().cmp(as_path(entry.path)));
            tracked.extend(index.ok().map(|index| changes[index].path.clone()));
        });
    }
    tracked
}

/// The changed paths and their parents, as `check-ignore` takes them.
fn input(changes: &[Change]) -> Vec<u8> {
    let (mut asked, mut input, mut replaced) = (HashSet::new(), Vec::new(), None);
    for change in changes.iter().filter(|it| !it.path.starts_with(GIT)) {
        // `check-ignore` fails outright on a path beneath a symlink.
        if replaced.is_some_and(|top| change.path.starts_with(top)) {
            continue;
        }
        replaced = (change.new.is_some() && !change.is_dir()).then_some(&change.path);
        for path in change.path.ancestors().take_while(|it| !it.as_os_str().is_empty() && asked.insert(*it)) {
            // A deleted directory needs the slash to match a rule such as `target/`.
            let slash = if path == change.path && change.new.is_none() && change.is_dir() { "/" } else { "" };
            input.extend([b"./", path.as_os_str().as_encoded_bytes(), slash.as_bytes(), b"\0"].concat());
        }
    }
    input
}

fn paths(answer: Option<Vec<u8>>) -> HashSet<PathBuf> {
    let answer = answer.unwrap_or_default();
    let names = answer.split(|byte| *byte == 0).map(|it| it.strip_prefix(b"./").unwrap_or(it));
    names.filter(|it| !it.is_empty()).map(|it| as_path(it).into()).collect()
}

/// The commits that the moved refs reach, and that no ref of the base does.
pub(super) async fn gained_commits(commands: &Commands, refs: &[RefChange]) -> Vec<GainedCommit> {
    let is_id = |it: &&str| is_object_id(it.as_bytes());
    let new: BTreeSet<_> = refs.iter().map(|it| &*it.new).filter(is_id).map(String::from).collect();
    if new.is_empty() {
        return Vec::new();
    }
    let old = refs.iter().map(|it| &*it.old).filter(is_id).map(String::from);
    let moved = refs.iter().map(|it| format!("--exclude={}", it.name));
    let mut range = Vec::from_iter(new);
    range.extend(["--not".into()].into_iter().chain(old).chain(moved));
    range.extend(["--glob=refs/*", "--"].map(String::from));
    let log = format!(
        "log -z --format=%H%x20%s --encoding=UTF-8 --no-show-signature --ignore-missing --max-count={MAX_COMMITS}"
    );
    let answer = ask(commands, &log, range, Vec::new()).await.unwrap_or_default();
    let commit = |line: &str| {
        let (id, subject) = line.split_once(' ').filter(|(id, _)| is_id(id))?;
        let subject = &subject[..subject.floor_char_boundary(SUBJECT_BYTES)];
        Some(GainedCommit { id: id.into(), subject: subject.into() })
    };
    String::from_utf8_lossy(&answer).split('\0').filter_map(commit).take(MAX_COMMITS).collect()
}

async fn ask(commands: &Commands, words: &str, more: Vec<String>, stdin: Vec<u8>) -> Option<Vec<u8>> {
    let words = format!("git --no-replace-objects --work-tree=. -c core.fsmonitor=false {words}");
    let argv = words.split(' ').map(String::from).chain(more);
    let git = Helper::start(commands, argv, git_environment(commands).ok()?, stdin.into(), TIMEOUT).ok()?;
    tokio::time::timeout(TIMEOUT, git.output(MAX_PATH_BYTES)).await.ok()?
}
