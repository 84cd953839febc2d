//! The committer's request handlers. Those that read the branch run one at a time, on a blocking thread.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_policy::PathRules;
use execd_proto::*;
use execd_tree::{Journal, Receipt, Root};
use futures_util::future::BoxFuture;
use rustix::fs::OFlags;
use tokio::sync::Mutex;

use super::apply::{Meter, retry_races};
use super::baseline::Baseline;
use super::commit::{self, Selection};
use super::content::Reader;
use super::git::{Ignored, gained_commits, tracked_in_base};
use super::listing::{Listing, parse_cursor, stale_cursor};
use super::patch::Patch;
use super::scan::{Change, Scan};
use super::view::View;
use super::{LIMITS, Layers, refs, undo};
use crate::context::{Context, blocking};
use crate::git::{GIT, in_git_directory};
use crate::serve::{Service, recall, run};
use crate::workspace::Workspace;

type Shared = (Arc<Committer>, Context<Workspace>);

pub(super) struct Committer {
    state: Arc<Mutex<State>>,
    meter: Arc<Meter>,
}

/// All that lasts from one action to the next.
pub(super) struct State {
    pub view: View,
    pub state_dir: Arc<Root>,
    pub baseline: Baseline,
    pub journal: Journal,
    pub meter: Arc<Meter>,
    reader: Reader,
    /// The most recent listing and patch, kept for their later pages.
    listing: Option<Listing>,
    patch: Option<Patch>,
}

impl Committer {
    /// Finishes or rolls back a commit or undo that a crash interrupted, and returns the journal's receipts.
    pub fn open(layers: Layers, path_rules: PathRules) -> io::Result<(Self, Vec<Receipt>)> {
        let view = View::open(layers.tree, layers.git, layers.mounted, path_rules)?;
        let state_dir = Arc::new(Root::from(layers.state));
        // flock belongs to the open file description, which the host shares. Reopen it, so that the lock ends with this
        // process.
        let dir = state_dir.open_resolved("".as_ref(), OFlags::RDONLY | OFlags::DIRECTORY)?;
        let (journal, receipts) = Journal::open(dir, &view.base)?;
        let baseline = Baseline::open(&state_dir, &view)?;
        let (meter, reader) = (Arc::<Meter>::default(), Reader::default());
        let state = State { view, state_dir, baseline, journal, meter, reader, listing: None, patch: None };
        Ok((Self { meter: state.meter.clone(), state: Arc::new(state.into()) }, receipts))
    }

    async fn with_state<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut State) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut state = self.state.clone().lock_owned().await;
        blocking(move || work(&mut state)).await
    }
}

impl Service for Committer {
    fn kind(&self, action: &Action) -> Kind {
        if matches!(action, Action::Commit(_) | Action::Undo(_)) { Kind::Change } else { Kind::Repeatable }
    }

    fn dispatch(self: Arc<Self>, cx: &Context<Workspace>, action: Action) -> BoxFuture<'static, Outcome> {
        let cx = cx.clone();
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
    committer.with_state(|state| state.baseline.catch_up(&state.view, &state.reader).map(|()| Done {})).await
}

async fn commit((committer, cx): Shared, it: Commit) -> Result<CommitResult> {
    committer.with_state(move |state| retry_races(|| commit::commit(state, &cx, &it))).await
}

async fn undo((committer, cx): Shared, it: Undo) -> Result<UndoResult> {
    committer.with_state(move |state| retry_races(|| undo::undo(state, &cx, &it))).await
}

async fn changes((committer, cx): Shared, it: Changes) -> Result<ChangesResult> {
    let cursor = parse_cursor(&it.cursor)?;
    if let Some((token, [start])) = cursor
        && let Some(listing) = committer.state.lock().await.listing.as_ref().filter(|it| it.token == token)
    {
        return Ok(listing.page(start));
    }
    let look = committer.with_state(move |state| {
        let mut scan = Scan::run(&state.view, &mut state.baseline, &state.reader)?;
        let digest = scan.read_all(&state.reader);
        let refs = if it.summary { refs::moved(&state.view, &scan.changes) } else { Vec::new() };
        let tracked = it.summary.then(|| state.tracked(&scan.changes)).flatten();
        Ok((scan.changes, digest, refs, tracked))
    });
    let (changes, digest, refs, tracked) = look.await?;
    let listing = if let Some(tracked) = tracked {
        let commands = &cx.shared.commands;
        let (ignored, commits) =
            tokio::join!(Ignored::among(commands, &changes, tracked), gained_commits(commands, &refs));
        Listing::summary(&changes, digest, &ignored, refs, commits)
    } else if it.summary {
        Listing::summary(&changes, digest, &Ignored::default(), refs, Vec::new())
    } else {
        Listing::full(&changes, digest)
    };
    let page = match cursor {
        Some((token, _)) if token != listing.token => return Err(stale_cursor()),
        _ => listing.page(cursor.map_or(0, |(_, [start])| start)),
    };
    if !page.cursor.is_empty() {
        committer.state.lock().await.listing = Some(listing);
    }
    Ok(page)
}

async fn diff((committer, cx): Shared, it: BranchDiff) -> Result<BranchDiffResult> {
    let cursor = parse_cursor(&it.cursor)?.map(|(token, index)| (token.to_owned(), index));
    let is_wanted = |patch: &mut Patch| cursor.as_ref().is_some_and(|it| it.0 == patch.token);
    let kept = committer.state.lock().await.patch.take_if(is_wanted);
    let mut patch = match kept {
        Some(patch) => patch,
        None => new_patch(&committer, &cx, it).await?,
    };
    let page = committer.with_state(move |state| {
        let page = match cursor {
            Some((token, _)) if token != patch.token => return Err(stale_cursor()),
            _ => patch.page(cursor.map_or([0; 3], |(_, index)| index))?,
        };
        if !page.cursor.is_empty() {
            state.patch = Some(patch);
        }
        Ok(page)
    });
    page.await
}

async fn new_patch(committer: &Committer, cx: &Context<Workspace>, diff: BranchDiff) -> Result<Patch> {
    let look = committer.with_state(move |state| {
        let (selection, path_rules) = (Selection::new(&state.view, &diff.paths)?, &state.view.path_rules);
        selection.paths().try_for_each(|path| path_rules.check(path))?;
        let mut scan = Scan::run(&state.view, &mut state.baseline, &state.reader)?;
        let tracked = state.tracked(&scan.changes);
        scan.changes.retain(|it| selection.covers(&it.path) && !path_rules.hides(&it.path));
        Ok((scan.changes, selection, state.view.base.clone(), tracked))
    });
    let (mut changes, selection, base, tracked) = look.await?;
    if !diff.all {
        let ignored = match tracked {
            Some(tracked) => Ignored::among(&cx.shared.commands, &changes, tracked).await,
            None => Ignored::default(),
        };
        // An ignored path is shown if the request names it. A sensitive one is always shown, since the branch controls
        // the ignore rules.
        let is_left_out = |change: &Change, path: &Path| {
            path.ends_with(GIT)
                || in_git_directory(path)
                || (change.sensitive.is_none() && ignored.top(path).is_some())
        };
        changes.retain(|it| {
            !is_left_out(it, &it.path)
                || it.path.ancestors().any(|path| selection.names(path) && is_left_out(it, path))
        });
    }
    Ok(Patch::new(base, changes))
}

impl State {
    /// The changed paths that the base tracks, or `None` if the branch has no repository.
    fn tracked(&self, changes: &[Change]) -> Option<HashSet<PathBuf>> {
        self.view.merged.look(GIT.as_ref()).ok().flatten().map(|_| tracked_in_base(&self.view.base, changes))
    }
}
