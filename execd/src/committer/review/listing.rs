//! The reply to `changes`: a full list or a summary, in pages.

use std::collections::BTreeMap;
use std::path::Path;

use execd_proto::{ChangeList, ChangesResult, Code, Error, MAX_PAYLOAD, Message, PathChange, Result};
use execd_tree::path::is_in_image;

use super::fold::{Tree, entry, fold, tree_entry};
use super::{Look, ignored};
use crate::committer::changes::Change;
use crate::committer::home::{handed_on, is_home};
use crate::committer::ignore::Ignore;
use crate::paging::framed;

/// The result of one scan. Every page comes from it, even if the branch's commands change files meanwhile.
pub(super) struct Listing {
    /// Goes in cursors, and differs between listings with different contents.
    pub token: String,
    entries: Vec<PathChange>,
    /// The first page, without its entries.
    pub head: ChangesResult,
}

impl Listing {
    pub fn full(changes: &[Change], digest: String) -> Self {
        Self::new(changes, changes.iter().map(|it| (&*it.path, entry(it))).collect(), digest)
    }

    /// Folds git's state and each ignored tree.
    pub fn summary(look: &Look) -> Self {
        let (mut entries, mut folded) = (Vec::new(), Vec::new());
        for (change, ignored) in look.changes.iter().zip(ignored::tops(look)) {
            match Tree::of(&change.path, ignored) {
                Some(tree) => folded.push((tree, change)),
                None => entries.push((&*change.path, entry(change))),
            }
        }
        entries.extend(fold(&*look.base, folded).into_iter().map(|(path, _, entry)| (path, entry)));
        Self::new(&look.changes, entries, look.digest.clone())
    }

    fn new(changes: &[Change], mut entries: Vec<(&Path, PathChange)>, digest: String) -> Self {
        entries.sort_by_key(|(path, _)| path.as_os_str());
        let sensitive = changes.iter().filter(|it| it.sensitive.is_some()).count() as u64;
        let conflicts = changes.iter().filter(|it| it.conflict.is_some()).count() as u64;
        let total = changes.len() as u64;
        Self {
            token: format!("{digest}-{}", entries.len()),
            entries: entries.into_iter().map(|(_, entry)| entry).collect(),
            head: ChangesResult { digest, total, sensitive, conflicts, ..Default::default() },
        }
    }

    pub fn handing_on(mut self, home: &[Change]) -> Self {
        self.head.handed_on = handed_on(home);
        self.head.conflicts += home.iter().filter(|it| it.conflict.is_some()).count() as u64;
        self
    }

    pub fn page(&self, start: usize) -> ChangesResult {
        let mut page = self.head.clone();
        if start > 0 {
            (page.refs, page.commits, page.handed_on) = Default::default();
        }
        let mut size = page.encoded_len();
        for (index, entry) in self.entries.iter().enumerate().skip(start) {
            size += framed(entry);
            if size > MAX_PAYLOAD && index > start {
                page.cursor = format!("{}:{index}", self.token);
                break;
            }
            page.changes.push(entry.clone());
        }
        page
    }
}

/// The first entries of a summary that fit `room` bytes. A directory that comes or goes with what it holds has none.
pub(in crate::committer) fn brief(changes: &[Change], ignore: &Ignore, mut room: usize) -> ChangeList {
    let (mut entries, mut trees) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for (index, change @ Change { path, .. }) in changes.iter().enumerate() {
        let top = match is_home(path) {
            // An image's root is folded by its top directories.
            true => {
                path.ancestors().nth(path.iter().count().saturating_sub(1 + usize::from(is_in_image(path))))
            }
            false => ignore.top(path, change.is_dir()),
        };
        let is_parent = changes.get(index + 1).is_some_and(|next| next.path.starts_with(path));
        match Tree::of(path, top) {
            Some(tree) => trees.entry(tree).or_default().push(change),
            None if is_parent && (change.old.is_none() || change.new.is_none()) => {}
            None => entries.push((&**path, entry(change))),
        }
    }
    entries.extend(trees.into_iter().map(|(tree, changes)| match (tree, &changes[..]) {
        (Tree::Ignored(_), &[only]) => (&*only.path, entry(only)),
        _ => (tree.top(), tree_entry(tree.top(), &changes)),
    }));
    // What people edit comes first.
    entries.sort_by_key(|(path, it)| (is_home(path), it.folded > 0, *path));
    let fitting = entries
        .iter()
        .take_while(|(_, it)| room.checked_sub(framed(it)).map(|rest| room = rest).is_some())
        .count();
    let more = entries.drain(fitting..).count() as u64;
    entries.sort_by_key(|(path, _)| (is_home(path), *path));
    ChangeList { entries: entries.into_iter().map(|it| it.1).collect(), more, total: changes.len() as u64 }
}

/// The token and the numbers in a cursor, or `None` for the first page.
pub(super) fn parse_cursor<const N: usize>(cursor: &str) -> Result<Option<(&str, [usize; N])>> {
    let parsed = cursor.split_once(':').and_then(|(token, numbers)| {
        let numbers: Option<Vec<_>> = numbers.split(':').map(|it| it.parse().ok()).collect();
        Some((token, numbers?.try_into().ok()?))
    });
    if parsed.is_none() && !cursor.is_empty() {
        let next = "Start again without a cursor.";
        return Err(Error::invalid("the cursor is not one that a page gave", next));
    }
    Ok(parsed)
}

pub(super) fn stale_cursor() -> Error {
    Error::new(Code::Conflict, "the branch has changed since the first page", "Start again without a cursor.")
}
