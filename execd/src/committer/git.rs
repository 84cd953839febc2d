//! What only git can say of a branch: which paths it ignores, and which commits are new.
//!
//! The branch's commands wrote what git reads. So its answers only shape what is shown, and one that fails, takes
//! long or is too large counts as empty.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use execd_proto::{GainedCommit, RefChange};

use super::survey::Change;
use super::view::{GIT, MAX_PATH_BYTES};
use super::{content, index};
use crate::files::path::as_path;
use crate::files::root::Root;
use crate::process::{Unlisted, git_environment};
use crate::workspace::Workspace;

pub(super) const PATIENCE: Duration = Duration::from_secs(5);
pub(super) const MAX_COMMITS: usize = 50;
const SUBJECT_BYTES: usize = 200;

#[derive(Default)]
pub(super) struct Ignored {
    matched: HashSet<PathBuf>,
    /// Git tracks these although a rule matches them.
    tracked: HashSet<PathBuf>,
}

impl Ignored {
    pub async fn among(workspace: &Workspace, changes: &[Change], mut tracked: HashSet<PathBuf>) -> Self {
        let question = question(changes);
        if question.is_empty() {
            return Self::default();
        }
        // With the index, each path would cost a pass over it.
        let matched = paths(ask(workspace, "check-ignore --no-index -z --stdin", [], question).await);
        if matched.is_empty() {
            return Self::default();
        }
        let listed =
            ask(workspace, "ls-files -z --cached --ignored --exclude-standard", [], Vec::new()).await;
        if listed.is_none() {
            return Self::default();
        }
        tracked.extend(paths(listed));
        Self { matched, tracked }
    }

    /// The outermost of `path` and its parents that is ignored.
    pub fn top<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        path.ancestors()
            .filter(|it| self.matched.contains(*it))
            .last()
            .filter(|_| !self.tracked.contains(path))
    }
}

/// The changed paths that the base tracks, by an index that the branch has changed. Taking a file out of the
/// index and ignoring it must not hide its change.
pub(super) fn tracked_in_base(base: &Root, changes: &[Change]) -> HashSet<PathBuf> {
    let mut tracked = HashSet::new();
    for change in changes.iter().filter(|it| it.path.starts_with(GIT) && index::is_index(&it.path)) {
        index::read(&content::read(base, &change.path, index::MAX_INDEX).unwrap_or_default(), |name| {
            let place = changes.binary_search_by(|it| it.path.as_path().cmp(as_path(name)));
            tracked.extend(place.ok().map(|place| changes[place].path.clone()));
        });
    }
    tracked
}

/// The changed paths and their parents, as `check-ignore` takes them.
fn question(changes: &[Change]) -> Vec<u8> {
    let (mut asked, mut question, mut replaced) = (HashSet::new(), Vec::new(), None);
    for change in changes.iter().filter(|it| !it.path.starts_with(GIT)) {
        // Git gives up at a path beneath a symlink.
        if replaced.is_some_and(|top| change.path.starts_with(top)) {
            continue;
        }
        replaced = (change.new.is_some() && !change.is_dir()).then_some(&change.path);
        for path in change.path.ancestors().take_while(|it| !it.as_os_str().is_empty() && asked.insert(*it)) {
            // Git cannot see that a deleted directory was one.
            let slash = if path == change.path && change.new.is_none() && change.is_dir() { "/" } else { "" };
            question.extend([b"./", path.as_os_str().as_encoded_bytes(), slash.as_bytes(), b"\0"].concat());
        }
    }
    question
}

fn paths(answer: Option<Vec<u8>>) -> HashSet<PathBuf> {
    let answer = answer.unwrap_or_default();
    let names = answer.split(|byte| *byte == 0).map(|it| it.strip_prefix(b"./").unwrap_or(it));
    names.filter(|it| !it.is_empty()).map(|it| as_path(it).into()).collect()
}

/// The commits that the moved refs reach, and that no ref of the base does.
pub(super) async fn gained_commits(workspace: &Workspace, refs: &[RefChange]) -> Vec<GainedCommit> {
    let is_id = |it: &&str| matches!(it.len(), 40 | 64) && it.bytes().all(|it| it.is_ascii_hexdigit());
    let new: BTreeSet<_> = refs.iter().map(|it| &*it.new).filter(is_id).map(String::from).collect();
    if new.is_empty() {
        return Vec::new();
    }
    let old = refs.iter().map(|it| &*it.old).filter(is_id).map(String::from);
    let moved = refs.iter().map(|it| format!("--exclude={}", it.name));
    let range = new
        .into_iter()
        .chain(["--not".into()])
        .chain(old)
        .chain(moved)
        .chain(["--glob=refs/*".into(), "--".into()]);
    let log = format!(
        "log -z --format=%H%x20%s --encoding=UTF-8 --no-show-signature --ignore-missing --max-count={MAX_COMMITS}"
    );
    let answer = ask(workspace, &log, range.collect::<Vec<_>>(), Vec::new()).await.unwrap_or_default();
    let commit = |line: &str| {
        let (id, subject) = line.split_once(' ').filter(|(id, _)| is_id(id))?;
        Some(GainedCommit {
            id: id.into(),
            subject: subject[..subject.floor_char_boundary(SUBJECT_BYTES)].into(),
        })
    };
    String::from_utf8_lossy(&answer).split('\0').filter_map(commit).take(MAX_COMMITS).collect()
}

async fn ask(
    workspace: &Workspace,
    words: &str,
    more: impl IntoIterator<Item = String>,
    stdin: Vec<u8>,
) -> Option<Vec<u8>> {
    let words = format!("git --no-replace-objects --work-tree=. -c core.fsmonitor=false {words}");
    let argv = words.split(' ').map(String::from).chain(more);
    let git =
        Unlisted::start(workspace, argv, git_environment(workspace).ok()?, stdin.into(), PATIENCE).ok()?;
    let (answer, finished) =
        tokio::time::timeout(PATIENCE, git.collect(MAX_PATH_BYTES)).await.ok()?.ok()??;
    (finished.how == Some(execd_proto::ending::How::ExitCode(0))).then_some(answer)
}
