//! The review: what a commit would land, as a list (`changes`) and as a patch (`branch_diff`).
//!
//! Both start from a [`Look`], which the rest of the committer makes. A `Listing` or a `Patch` is built from it once,
//! and kept in [`Pages`] until its last page is read. Each change is either shown, or counted in an entry that says why
//! it is not: `ignored` finds the ignored ones by the base's rules, and `fold` makes a tree of them one entry.

mod commits;
mod fold;
mod format;
mod ignored;
mod listing;
mod patch;
mod refs;

use std::path::Path;
use std::sync::{Arc, Mutex};

use execd_proto::{BranchDiff, BranchDiffResult, Changes, ChangesResult, Result};
use execd_tree::Root;
use execd_tree::parallel::lock;

pub(super) use self::commits::{MAX_COMMITS, TIMEOUT};
pub(super) use self::fold::{MAX_NAMED, fold_ignored};
pub(super) use self::ignored::tops as ignored_tops;
pub(super) use self::listing::brief;
use self::listing::{Listing, parse_cursor, stale_cursor};
pub(super) use self::patch::MAX_FILE;
pub(super) use self::patch::Patch;
pub(super) use self::refs::MAX_REFS;
use super::changes::Change;
use super::service::{Committer, Shared};

/// A branch at one moment.
pub(super) struct Look {
    /// Sorted by path.
    pub changes: Vec<Change>,
    pub digest: String,
    /// How many more changes there are, to paths that the policy hides.
    pub hidden: u64,
    /// The branch's base, which need not be the workspace as it is now.
    pub base: Arc<dyn Files>,
    pub branch: Arc<dyn Files>,
    /// What a commit hands on to the private home and toolchains.
    pub home: Vec<Change>,
}

/// One side's contents.
pub(super) trait Files: Send + Sync {
    /// A regular file, reached through no symlink. `None` if there is none, it has more than `limit` bytes, or its
    /// content is no longer known.
    fn read(&self, path: &Path, limit: u64) -> Option<Vec<u8>>;
}

impl Files for Root {
    fn read(&self, path: &Path, limit: u64) -> Option<Vec<u8>> {
        Root::read(self, path, limit)
    }
}

/// The most recent listing and patch, kept for their later pages.
#[derive(Default)]
pub(super) struct Pages {
    listing: Mutex<Option<Listing>>,
    patch: Mutex<Option<Patch>>,
}

/// The list in a commit's result.
pub(super) fn first_page(changes: &[Change], digest: String, home: &[Change]) -> ChangesResult {
    ChangesResult { cursor: String::new(), ..Listing::full(changes, digest).handing_on(home).page(0) }
}

pub(super) async fn changes((committer, cx): Shared, it: Changes) -> Result<ChangesResult> {
    let cursor = parse_cursor(&it.cursor)?;
    if let Some((token, [start])) = cursor
        && let Some(listing) = lock(&committer.pages.listing).as_ref().filter(|it| it.token == token)
    {
        return Ok(listing.page(start));
    }
    let listing = committer.with_state(move |state| {
        let (look, path_rules) = (state.look()?, state.path_rules().clone());
        let mut listing = match it.summary {
            true => Listing::summary(&look),
            false => Listing::full(&look.changes, look.digest.clone()),
        };
        if it.summary {
            listing.head.refs = refs::moved(&look, &path_rules);
        }
        listing.head.hidden = look.hidden;
        Ok((listing.handing_on(&look.home), path_rules))
    });
    let (mut listing, path_rules) = listing.await?;
    listing.head.commits = commits::gained(&cx.shared.commands, &listing.head.refs, &path_rules).await;
    let page = match cursor {
        Some((token, _)) if token != listing.token => return Err(stale_cursor()),
        _ => listing.page(cursor.map_or(0, |(_, [start])| start)),
    };
    if !page.cursor.is_empty() {
        *lock(&committer.pages.listing) = Some(listing);
    }
    Ok(page)
}

pub(super) async fn diff((committer, _): Shared, it: BranchDiff) -> Result<BranchDiffResult> {
    let cursor = it.cursor.clone();
    parse_cursor::<3>(&cursor)?;
    let kept = lock(&committer.pages.patch).take_if(|patch| patch.continues(&cursor));
    let mut patch = match kept {
        Some(patch) => patch,
        None => new_patch(&committer, it).await?,
    };
    // Under the state's lock, so that only one file's patch is in the making.
    let page = committer.with_state(move |_| Ok((patch.page_at(&cursor)?, patch)));
    let (page, patch) = page.await?;
    if !page.cursor.is_empty() {
        *lock(&committer.pages.patch) = Some(patch);
    }
    Ok(page)
}

async fn new_patch(committer: &Committer, diff: BranchDiff) -> Result<Patch> {
    let patch = committer.with_state(move |state| {
        let selection = state.selection(&diff.paths)?;
        selection.paths().try_for_each(|path| state.path_rules().check(path))?;
        Ok(Patch::new(state.look()?, &diff, &selection, state.path_rules()))
    });
    patch.await
}
