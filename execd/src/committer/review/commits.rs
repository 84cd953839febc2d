//! The commits that a branch gains, as git lists them.
//!
//! The branch's commands control everything that this git reads. So its answer only affects what is displayed, and one
//! that fails, times out or is too large is treated as empty.

use std::collections::BTreeSet;
use std::time::Duration;

use execd_policy::PathRules;
use execd_proto::{GainedCommit, RefChange};

use crate::git::is_object_id;
use crate::process::{Commands, Helper, git_environment};

pub const TIMEOUT: Duration = Duration::from_secs(5);
pub const MAX_COMMITS: usize = 50;
const SUBJECT_BYTES: usize = 200;
const MAX_ANSWER: usize = 16 << 20;

/// The commits that the moved refs reach, and that no ref of the base does.
pub(super) async fn gained(
    commands: &Commands,
    refs: &[RefChange],
    path_rules: &PathRules,
) -> Vec<GainedCommit> {
    let is_id = |it: &&str| is_object_id(it.as_bytes());
    let new: BTreeSet<_> = refs.iter().map(|it| &*it.new).filter(is_id).map(String::from).collect();
    // A subject is read from the objects, and nobody knows from which.
    let objects = ".git/objects".as_ref();
    if new.is_empty() || path_rules.hides(objects) || path_rules.may_lie_beneath(objects) {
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
    let answer = ask(commands, &log, range).await.unwrap_or_default();
    let commit = |line: &str| {
        let (id, subject) = line.split_once(' ').filter(|(id, _)| is_id(id))?;
        let subject = &subject[..subject.floor_char_boundary(SUBJECT_BYTES)];
        Some(GainedCommit { id: id.into(), subject: subject.into() })
    };
    String::from_utf8_lossy(&answer).split('\0').filter_map(commit).take(MAX_COMMITS).collect()
}

async fn ask(commands: &Commands, words: &str, more: Vec<String>) -> Option<Vec<u8>> {
    let words = format!("git --no-replace-objects --work-tree=. -c core.fsmonitor=false {words}");
    let argv = words.split(' ').map(String::from).chain(more);
    let git =
        Helper::start(commands, argv, git_environment(commands).ok()?, Default::default(), TIMEOUT).ok()?;
    tokio::time::timeout(TIMEOUT, git.output(MAX_ANSWER)).await.ok()?
}
