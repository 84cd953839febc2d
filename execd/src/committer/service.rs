//! The committer's request handlers. Those that read the branch run one at a time, on a blocking thread.

use std::io;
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
use super::review::{self, Look, Pages};
use super::scan::Scan;
use super::view::View;
use super::{LIMITS, Layers, undo};
use crate::context::{Context, blocking};
use crate::serve::{Service, recall, run};
use crate::workspace::Workspace;

pub(super) type Shared = (Arc<Committer>, Context<Workspace>);

pub(super) struct Committer {
    state: Arc<Mutex<State>>,
    meter: Arc<Meter>,
    pub pages: Pages,
}

/// All that lasts from one action to the next.
pub(super) struct State {
    pub view: View,
    pub state_dir: Arc<Root>,
    pub baseline: Baseline,
    pub journal: Journal,
    pub meter: Arc<Meter>,
    reader: Reader,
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
        let state = State { view, state_dir, baseline, journal, meter, reader };
        Ok((
            Self { pages: Pages::default(), meter: state.meter.clone(), state: Arc::new(state.into()) },
            receipts,
        ))
    }

    pub async fn with_state<T: Send + 'static>(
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
            Action::Changes(it) => run(review::changes, (self, cx), it),
            Action::BranchDiff(it) => run(review::diff, (self, cx), it),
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

impl State {
    /// What the review shows.
    pub fn look(&mut self) -> Result<Look> {
        let mut scan = Scan::run(&self.view, &mut self.baseline, &self.reader)?;
        let digest = scan.read_all(&self.reader);
        for change in &mut scan.changes {
            if let Some(old) = change.old.as_mut().filter(|old| !old.is_file()) {
                self.reader.fill(&self.view.base, &change.path, old);
            }
        }
        let (base, branch) = (self.view.base.clone(), self.view.merged.clone());
        Ok(Look {
            changes: scan.changes,
            digest,
            hidden: scan.hidden.len() as u64,
            base,
            branch,
            home: Vec::new(),
        })
    }

    pub fn path_rules(&self) -> &PathRules {
        &self.view.path_rules
    }

    pub fn selection(&self, paths: &[String]) -> Result<Selection> {
        Selection::new(&self.view, paths)
    }
}
