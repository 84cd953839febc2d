//! The actions that a committer takes. Those that look at the branch take turns, on another thread.

use std::io;
use std::sync::Arc;

use execd_proto::*;
use futures_util::future::BoxFuture;
use rustix::fs::OFlags;
use tokio::sync::Mutex;

use super::commit::{self, Chosen};
use super::content::Reader;
use super::git::{Ignored, gained_commits, tracked_in_base};
use super::index::in_git_directory;
use super::land::{Meter, persevere};
use super::listing::{Listing, parse_cursor, stale_cursor};
use super::notes::Notes;
use super::patch::Patch;
use super::survey::{Change, Survey};
use super::view::{GIT, View, stat};
use super::{LIMITS, Layers, refs, undo};
use crate::PathRules;
use crate::dispatch::{recall, run};
use crate::files::root::Root;
use crate::files::transaction::Journal;
use crate::ledger::Receipt;
use crate::serve::Service;
use crate::workspace::{Context, blocking};

pub(super) struct Committer {
    desk: Arc<Mutex<Desk>>,
    meter: Meter,
}

/// All that lasts from one action to the next.
pub(super) struct Desk {
    pub view: View,
    pub state: Arc<Root>,
    pub notes: Notes,
    pub journal: Journal,
    reader: Reader,
    /// The last of each, for its further pages.
    listing: Option<Listing>,
    patch: Option<Patch>,
}

impl Committer {
    /// Ends a commit or undo that a crash cut off, and gives the receipts of those that landed.
    pub fn open(site: Layers, path_rules: PathRules) -> io::Result<(Self, Vec<Receipt>)> {
        let view = View::open(site.tree, site.git, site.mounted, path_rules)?;
        let state = Arc::new(Root::from(site.state));
        // The journal's lock must end with this process, so it is not taken on a descriptor that was handed in.
        let dir = state.open_resolved("".as_ref(), OFlags::RDONLY | OFlags::DIRECTORY)?;
        let (journal, receipts) = Journal::open(dir, &view.base)?;
        let notes = Notes::open(&state, &view)?;
        let desk =
            Desk { view, state, notes, journal, reader: Reader::default(), listing: None, patch: None };
        Ok((Self { desk: Arc::new(desk.into()), meter: Meter::default() }, receipts))
    }

    async fn at_desk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Desk) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut desk = self.desk.clone().lock_owned().await;
        blocking(move || work(&mut desk)).await
    }
}

impl Service for Committer {
    fn kind(&self, action: &Action) -> Kind {
        if matches!(action, Action::Commit(_) | Action::Undo(_)) { Kind::Change } else { Kind::Repeatable }
    }

    fn dispatch(self: Arc<Self>, cx: Context, action: Action) -> BoxFuture<'static, Outcome> {
        match action {
            Action::Hello(it) => run(hello, (), it),
            Action::Recall(it) => run(recall, cx, it),
            Action::ShowBranch(it) => run(show, self, it),
            Action::Sync(it) => run(sync, self, it),
            Action::Changes(it) => run(changes, (self, cx), it),
            Action::BranchDiff(it) => run(diff, (self, cx), it),
            Action::Commit(it) => run(commit, (self, cx), it),
            Action::Undo(it) => run(undo, (self, cx), it),
            _ => Box::pin(async { Outcome::Error(Error::internal("a committer does not take this action")) }),
        }
    }
}

async fn hello((): (), _: Hello) -> Result<HelloResult> {
    let limits = LIMITS.iter().map(|&(name, limit)| (name.into(), limit)).collect();
    Ok(HelloResult { version: env!("CARGO_PKG_VERSION").into(), limits, ..HelloResult::default() })
}

async fn show(committer: Arc<Committer>, _: ShowBranch) -> Result<Branch> {
    Ok(Branch { progress: Some(committer.meter.read()), ..Branch::default() })
}

async fn sync(committer: Arc<Committer>, _: execd_proto::Sync) -> Result<Done> {
    committer.at_desk(|desk| desk.notes.catch_up(&desk.view, &desk.reader).map(|()| Done {})).await
}

async fn commit((committer, cx): (Arc<Committer>, Context), it: Commit) -> Result<CommitResult> {
    committer
        .clone()
        .at_desk(move |desk| persevere(|| commit::commit(desk, &committer.meter, &cx, &it)))
        .await
}

async fn undo((committer, cx): (Arc<Committer>, Context), it: Undo) -> Result<UndoResult> {
    committer.clone().at_desk(move |desk| persevere(|| undo::undo(desk, &committer.meter, &cx, &it))).await
}

async fn changes((committer, cx): (Arc<Committer>, Context), it: Changes) -> Result<ChangesResult> {
    let cursor = parse_cursor(&it.cursor)?;
    if let Some((token, [start])) = cursor
        && let Some(listing) = committer.desk.lock().await.listing.as_ref().filter(|it| it.token == token)
    {
        return Ok(listing.page(start));
    }
    let look = committer.at_desk(move |desk| {
        let mut survey = Survey::take(&desk.view, &mut desk.notes, &desk.reader)?;
        let digest = survey.read_all(&desk.reader);
        let refs = if it.summary { refs::moved(&desk.view, &survey.changes) } else { Vec::new() };
        let tracked =
            (it.summary && desk.has_repository()).then(|| tracked_in_base(&desk.view.base, &survey.changes));
        Ok((survey.changes, digest, refs, tracked))
    });
    let (changes, digest, refs, tracked) = look.await?;
    let listing = if let Some(tracked) = tracked {
        let commits = gained_commits(&cx.workspace, &refs);
        let (ignored, commits) = tokio::join!(Ignored::among(&cx.workspace, &changes, tracked), commits);
        Listing::summary(&changes, digest, &ignored, refs, commits)
    } else if it.summary {
        Listing::summary(&changes, digest, &Ignored::default(), refs, Vec::new())
    } else {
        Listing::plain(&changes, digest)
    };
    let page = match cursor {
        Some((token, _)) if token != listing.token => return Err(stale_cursor()),
        _ => listing.page(cursor.map_or(0, |(_, [start])| start)),
    };
    if !page.cursor.is_empty() {
        committer.desk.lock().await.listing = Some(listing);
    }
    Ok(page)
}

async fn diff((committer, cx): (Arc<Committer>, Context), it: BranchDiff) -> Result<BranchDiffResult> {
    let cursor = parse_cursor(&it.cursor)?.map(|(token, place)| (token.to_owned(), place));
    let kept = committer
        .desk
        .lock()
        .await
        .patch
        .take_if(|patch| cursor.as_ref().is_some_and(|it| it.0 == patch.token));
    let mut patch = match kept {
        Some(patch) => patch,
        None => new_patch(&committer, &cx, it).await?,
    };
    committer
        .at_desk(move |desk| {
            let page = match cursor {
                Some((token, _)) if token != patch.token => return Err(stale_cursor()),
                _ => patch.page(cursor.map_or([0; 3], |(_, place)| place))?,
            };
            if !page.cursor.is_empty() {
                desk.patch = Some(patch);
            }
            Ok(page)
        })
        .await
}

async fn new_patch(
    committer: &Committer,
    cx: &Context,
    BranchDiff { paths, all, .. }: BranchDiff,
) -> Result<Patch> {
    let look = committer.at_desk(move |desk| {
        let (chosen, path_rules) = (Chosen::new(&desk.view, &paths)?, &desk.view.path_rules);
        chosen.paths().try_for_each(|path| path_rules.check(path))?;
        let mut survey = Survey::take(&desk.view, &mut desk.notes, &desk.reader)?;
        let tracked = desk.has_repository().then(|| tracked_in_base(&desk.view.base, &survey.changes));
        survey.changes.retain(|it| chosen.covers(&it.path) && !path_rules.hides(&it.path));
        Ok((survey.changes, chosen, desk.view.base.clone(), tracked))
    });
    let (mut changes, chosen, base, tracked) = look.await?;
    if !all {
        let ignored = match tracked {
            Some(tracked) => Ignored::among(&cx.workspace, &changes, tracked).await,
            None => Ignored::default(),
        };
        // Naming a path that would be left out is asking for it. The branch writes the ignore rules, so they hide
        // nothing that is sensitive.
        let is_left_out = |change: &Change, path: &std::path::Path| {
            path.ends_with(GIT)
                || in_git_directory(path)
                || (change.sensitive.is_none() && ignored.top(path).is_some())
        };
        changes.retain(|it| {
            !is_left_out(it, &it.path)
                || it.path.ancestors().any(|path| chosen.names(path) && is_left_out(it, path))
        });
    }
    Ok(Patch::new(base, changes))
}

impl Desk {
    fn has_repository(&self) -> bool {
        stat(&self.view.merged, GIT.as_ref()).is_ok_and(|found| found.is_some())
    }
}
