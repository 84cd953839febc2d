//! The reply to `branch_diff`: a patch in pages, made one file at a time, and an account of all that it leaves out.

use std::path::Path;
use std::sync::Arc;

use execd_policy::PathRules;
use execd_proto::left_out::Reason;
use execd_proto::{
    BranchDiff, BranchDiffResult, LeftOut, MAX_PAYLOAD, Message, PathChange, RepoChange, RepoFileDiff, Result,
};
use execd_tree::data::hash64;
use execd_tree::path::encode;

use super::fold::{Tree, entry, fold};
use super::format::{self, Blob};
use super::listing::{parse_cursor, stale_cursor};
use super::{Files, Look, ignored};
use crate::committer::changes::Change;
use crate::committer::content::FileState;
use crate::committer::home::handed_on;
use crate::committer::selection::Selection;

/// A larger file is only said to differ.
pub const MAX_FILE: u64 = 32 << 20;

/// Its parts are one for each of `changes`, and then one for each of `left_out`.
pub(in crate::committer) struct Patch {
    /// Goes in cursors, and differs between patches of different changes.
    token: String,
    base: Arc<dyn Files>,
    branch: Arc<dyn Files>,
    stat_only: bool,
    /// Each with whether something beneath it has changed too.
    changes: Vec<(Change, bool)>,
    left_out: Vec<LeftOut>,
    /// The part in which the last page ended, with its index and its checksum.
    current: Option<([usize; 2], Part)>,
}

#[derive(Default)]
struct Part {
    text: Vec<u8>,
    /// Goes on the page where the text ends.
    notes: BranchDiffResult,
}

impl Patch {
    pub fn new(look: Look, diff: &BranchDiff, selection: &Selection, path_rules: &PathRules) -> Self {
        let (mut changes, mut folded, mut token) = (Vec::new(), Vec::new(), blake3::Hasher::new());
        for (index, (change, ignored)) in look.changes.iter().zip(ignored::tops(&look)).enumerate() {
            let path = &*change.path;
            if !selection.covers(path) {
                continue;
            }
            let hidden = || path.ancestors().filter(|it| path_rules.hides(it)).last().map(Tree::Hidden);
            let unless_named = || omitted(change, ignored, selection).filter(|_| !diff.all);
            let tree = if path_rules.hides(path) { hidden() } else { unless_named() };
            token.update(&index.to_le_bytes()).update(&[tree.is_some().into()]);
            let is_parent = look.changes.get(index + 1).is_some_and(|next| next.path.starts_with(path));
            match tree {
                Some(tree) => folded.push((tree, change)),
                None => changes.push((change.clone(), is_parent)),
            }
        }
        let reason = |tree| match tree {
            Tree::Ignored(_) => Reason::Ignored,
            Tree::Git(_) => Reason::Git,
            Tree::Hidden(_) => Reason::Hidden,
        };
        let folded = fold(&*look.base, folded).into_iter();
        let mut left_out: Vec<_> = folded.map(|(_, tree, it)| leave_out(reason(tree), it)).collect();
        // Counted for chosen paths, the hidden changes could be located.
        if selection.paths().next().is_none() {
            let hidden = PathChange { folded: look.hidden, ..PathChange::default() };
            left_out.extend((look.hidden > 0).then(|| leave_out(Reason::Hidden, hidden)));
            left_out.extend(handed_on(&look.home).into_iter().map(|it| leave_out(Reason::Home, it)));
        }
        let token = token.update(&[diff.stat_only.into()]).update(look.digest.as_bytes()).finalize();
        let (token, Look { base, branch, .. }) = (token.to_hex()[..32].into(), look);
        Self { token, base, branch, stat_only: diff.stat_only, changes, left_out, current: None }
    }

    /// Whether a cursor is one of its own.
    pub fn continues(&self, cursor: &str) -> bool {
        cursor.split_once(':').is_some_and(|(token, _)| token == self.token)
    }

    pub fn page_at(&mut self, cursor: &str) -> Result<BranchDiffResult> {
        match parse_cursor(cursor)? {
            Some((token, _)) if token != self.token => Err(stale_cursor()),
            cursor => self.page(cursor.map_or([0; 3], |(_, index)| index)),
        }
    }

    /// The page that starts `offset` bytes into the part at `index`.
    fn page(&mut self, [mut index, mut offset, sum]: [usize; 3]) -> Result<BranchDiffResult> {
        let (mut page, mut text, mut room) = (BranchDiffResult::default(), Vec::new(), MAX_PAYLOAD);
        loop {
            let (sum_now, part) = match self.current.take() {
                Some(([current, sum], part)) if current == index => (sum, part),
                _ => match self.part(index) {
                    Some(part) => (hash64(&[&part.text]) as usize, part),
                    None => break,
                },
            };
            // The file may have changed since the previous page, which the checksum detects.
            let rest =
                part.text.get(offset..).filter(|_| offset == 0 || sum_now == sum).ok_or_else(stale_cursor)?;
            let size = rest.len() + part.notes.encoded_len();
            if size > room {
                // A part that would fit a page of its own is not split.
                let taken = if size > MAX_PAYLOAD { room.min(rest.len()) } else { 0 };
                text.extend(&rest[..taken]);
                page.cursor = format!("{}:{index}:{}:{sum_now}", self.token, offset + taken);
                self.current = Some(([index, sum_now], part));
                break;
            }
            text.extend(rest);
            page.files.extend(part.notes.files);
            page.left_out.extend(part.notes.left_out);
            (index, offset, room) = (index + 1, 0, room - size);
        }
        Ok(BranchDiffResult { patch: text.into(), ..page })
    }

    fn part(&self, index: usize) -> Option<Part> {
        let mut part = Part::default();
        let Some((change, is_parent)) = self.changes.get(index) else {
            part.notes.left_out.push(self.left_out.get(index - self.changes.len())?.clone());
            return Some(part);
        };
        let path = &*change.path;
        let (old, new) = (blob(&*self.base, path, &change.old), blob(&*self.branch, path, &change.new));
        let stat = format::write(&mut part.text, path, old.as_ref(), new.as_ref());
        if self.stat_only {
            let kind = match (&old, &new) {
                (None, _) => RepoChange::Added,
                (_, None) => RepoChange::Deleted,
                _ => RepoChange::Modified,
            };
            let file = RepoFileDiff { path: encode(path), change: kind.into(), ..stat };
            part.notes.files.extend((!std::mem::take(&mut part.text).is_empty()).then_some(file));
        }
        let unread = [old, new].map(|it| it.is_some_and(|it| it.bytes.is_none()));
        let [old_mode, new_mode] = [&change.old, &change.new].map(|it| it.as_ref().map_or(0, |it| it.mode));
        let left_out = |reason| LeftOut { old_mode, new_mode, ..leave_out(reason, entry(change)) };
        part.notes.left_out.extend(inexpressible(change, *is_parent, unread).map(left_out));
        Some(part)
    }
}

/// The tree with which a change is left out, unless the request names a path in that tree. An ignored change is shown
/// if it is sensitive.
fn omitted<'a>(change: &'a Change, ignored: Option<&'a Path>, selection: &Selection) -> Option<Tree<'a>> {
    let path = &change.path;
    let is_named = |tree: &Tree| path.ancestors().any(|it| selection.names(it) && it.starts_with(tree.top()));
    Tree::of(path, ignored.filter(|_| change.sensitive.is_none())).filter(|tree| !is_named(tree))
}

fn leave_out(reason: Reason, change: PathChange) -> LeftOut {
    LeftOut { reason: reason.into(), change: Some(change), ..LeftOut::default() }
}

/// `None` for a directory or a FIFO, which git's patches cannot express.
fn blob(side: &dyn Files, path: &Path, state: &Option<FileState>) -> Option<Blob> {
    let state = state.as_ref().filter(|it| it.has_content())?;
    Some(match state.is_file() {
        true => Blob::file(state.mode, side.read(path, MAX_FILE)),
        false => Blob::symlink(state.content.clone()),
    })
}

/// What the patch of a change does not say. `unread` tells of each side whether it has content that could not be read.
fn inexpressible(
    change: &Change,
    is_parent: bool,
    unread: [bool; 2],
) -> impl Iterator<Item = Reason> + use<> {
    let sides = || change.old.iter().chain(&change.new);
    let is_shut = change.new.as_ref().is_some_and(|it| it.is_dir() && it.mode & 0o500 != 0o500);
    let content = match unread {
        _ if sides().any(|it| it.is_file() && it.size > MAX_FILE) => Some(Reason::TooLarge),
        [_, true] => Some(Reason::Unreadable),
        [true, _] => Some(Reason::BaseGone),
        _ if sides().any(|it| !it.has_content() && !it.is_dir()) => Some(Reason::Special),
        _ if is_parent => None,
        _ if is_shut => Some(Reason::Unreadable),
        _ => (change.was_dir() != change.will_be_dir()).then_some(Reason::EmptyDirectory),
    };
    let has_mode = change.new.as_ref().filter(|it| it.is_file() || it.is_dir());
    let mode = has_mode.is_some_and(|new| match change.old.as_ref().filter(|old| old.kind == new.kind) {
        // Git's executable bit stands for all three.
        Some(old) if new.is_file() && (old.mode ^ new.mode) & 0o100 != 0 => {
            (old.mode ^ new.mode) & !0o111 != 0
        }
        Some(old) => old.mode != new.mode,
        // What is new has the umask's mode, and only one that lets everyone write is worth a word.
        None => new.mode & 0o002 != 0,
    });
    content.into_iter().chain(mode.then_some(Reason::Mode))
}
