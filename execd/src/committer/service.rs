//! The committer's request handlers. Those that read the branch run one at a time, on a blocking thread.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use execd_policy::PathRules;
use execd_proto::*;
use execd_tree::{Journal, Receipt, Root};
use futures_util::future::BoxFuture;
use rustix::fs::{self, Mode, OFlags};
use tokio::sync::Mutex;

use super::apply::{Meter, retry_races};
use super::base::fork::Inherited;
use super::base::live::LiveNotes;
use super::base::{Base, cannot_use};
use super::base::{freeze, image};
use super::capture::branch::Scan;
use super::capture::follower::Follower;
use super::content::Reader;
use super::follow::{self, Standing};
use super::history::service::Keeper;
use super::history::{self, History, Of};
use super::merge::Plan;
use super::repository::{self, Direction};
use super::review::{self, Look, Pages};
use super::selection::Selection;
use super::transfer::{self, Exports};
use super::view::View;
use super::{LIMITS, Layers, changes, commit, undo, update};
use crate::context::{Context, blocking};
use crate::git::GIT;
use crate::serve::{Service, recall, run};
use crate::workspace::Workspace;

/// In the state directory: the journal of changes to the branch itself.
const BRANCH_DIR: &str = "branch";

pub(super) type Shared = (Arc<Committer>, Context<Workspace>);

pub(super) struct Committer {
    state: Arc<Mutex<State>>,
    meter: Arc<Meter>,
    pub pages: Pages,
    pub exports: Exports,
}

/// All that lasts from one action to the next.
pub(super) struct State {
    pub base: Arc<Base>,
    pub live: LiveNotes,
    pub follower: Follower,
    pub standing: Standing,
    pub git: repository::Git,
    pub state_dir: Arc<Root>,
    /// Of changes to the workspace.
    pub journal: Journal,
    pub branch_dir: Root,
    pub branch_journal: Journal,
    pub meter: Arc<Meter>,
    pub reader: Reader,
    /// The workspace's frozen layers.
    layers: Option<Root>,
    /// The one that the branch stands on.
    layer: Option<String>,
    /// Opened by its first use, which a one-shot run never makes.
    pub history: Option<History>,
    pub protects_git: bool,
}

impl Committer {
    /// Finishes or rolls back a change that a crash interrupted, and returns the journals' receipts.
    pub fn open(
        layers: Layers,
        path_rules: PathRules,
        env: BTreeMap<String, String>,
    ) -> io::Result<(Self, Vec<Receipt>)> {
        let Layers { tree, git, home, image, frozen, own_git, state, mounted, protects_git } = layers;
        let [workspace_git, branch_git] = match &git {
            Some(git) => [git.real.clone(), git.path.clone()],
            None => [tree.real.join(GIT), tree.path.join(GIT)],
        };
        let (workspace, branch, own) = (tree.real.clone(), tree.path.clone(), own_git.clone());
        let paths = repository::Git { env, workspace, branch, workspace_git, branch_git, own };
        let (mut view, mut snapshot) =
            (View::new((tree, git, home), image, own_git, mounted, path_rules)?, None);
        let (mut layers, layer) = (None, frozen.as_ref().and_then(|it| it.name.clone()));
        if let Some(frozen) = frozen {
            view.only_own_ids = frozen.only_own_ids;
            let dir = layers.insert(Root::from(frozen.dir));
            view.inherited = frozen.fork.map(|name| Inherited::open(dir, &name, &view.tops)).transpose()?;
            if let Some((copies, of_originals)) =
                frozen.name.map(|name| freeze::open(dir, &name)).transpose()?
            {
                (view.frozen, view.is_pinned, snapshot) =
                    (Some(copies.into()), frozen.pinned, Some(of_originals));
            }
        }

        let state_dir = Arc::new(Root::from(state));
        let _ = fs::mkdirat(&state_dir, BRANCH_DIR, Mode::RWXU);
        // flock belongs to the open file description, which the host shares. Reopen it, so that the lock ends with this
        // process.
        let open = |name: &str| state_dir.open_resolved(name.as_ref(), OFlags::RDONLY | OFlags::DIRECTORY);
        let (journal, mut receipts) = Journal::open(open("")?, &view.workspace)?;
        let (branch_journal, more) = Journal::open(open(BRANCH_DIR)?, &view.merged)?;
        receipts.extend(more);
        let branch_dir = open(BRANCH_DIR)?.into();
        repository::release_stale_locks(&view.workspace, &state_dir);
        repository::release_stale_locks(&view.merged, &branch_dir);
        let has_landed = |id: &str| {
            receipts.iter().any(|it| it.id == id && it.reply.as_ref().is_none_or(|it| it.error().is_none()))
        };
        let base = Arc::new(Base::open(view, snapshot, state_dir.clone(), has_landed)?);

        let open_history = || History::open(Of::Branch(base.clone()), &state_dir, protects_git);
        let (history, more) = History::exists(&state_dir).then(open_history).transpose()?.unzip();
        receipts.extend(more.into_iter().flatten());

        let (mut live, standing, meter, reader): (LiveNotes, _, Arc<Meter>, _) = Default::default();
        live.hold_git_files(&base);
        let follower = Follower::new(base.view.upper.children("".as_ref()).is_ok_and(|it| it.is_empty()));
        let mut state = State {
            base,
            live,
            follower,
            standing,
            git: paths,
            state_dir,
            journal,
            branch_dir,
            branch_journal,
            meter: meter.clone(),
            reader,
            layers,
            layer,
            history,
            protects_git,
        };
        if state.history.as_ref().is_some_and(History::has_open_steps) {
            state.history().into_iter().for_each(History::recover);
        }
        let (pages, exports) = Default::default();
        Ok((Self { pages, exports, meter, state: Arc::new(state.into()) }, receipts))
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
        match action {
            Action::Commit(_) | Action::Undo(_) | Action::UpdateBranch(_) => Kind::Change,
            _ => history::service::kind(action),
        }
    }

    fn dispatch(self: Arc<Self>, cx: &Context<Workspace>, action: Action) -> BoxFuture<'static, Outcome> {
        let cx = cx.clone();
        match action {
            Action::Hello(it) => run(hello, (), it),
            Action::Recall(it) => run(recall, cx, it),
            Action::ShowBranch(it) => run(show, self, it),
            Action::Freeze(it) => run(freeze, self, it),
            Action::Follow(it) => run(follow, self, it),
            Action::Sync(it) => run(sync, self, it),
            Action::Changes(it) => run(review::changes, (self, cx), it),
            Action::BranchDiff(it) => run(review::diff, (self, cx), it),
            Action::UpdateBranch(it) => run(update, (self, cx), it),
            Action::ExportBranch(it) => run(transfer::export, self, it),
            Action::ImportBranch(it) => run(transfer::import, self, it),
            Action::CheckCommit(it) => run(check_commit, self, it),
            Action::Commit(it) => run(commit, (self, cx), it),
            Action::Undo(it) => run(undo, (self, cx), it),
            Action::Fork(it) => run(fork, self, it),
            action => history::service::dispatch(self.state.clone(), cx, action),
        }
    }
}

pub(super) async fn hello((): (), _: Hello) -> Result<HelloResult> {
    let limits = LIMITS.iter().map(|&(name, limit)| (name.into(), limit)).collect();
    Ok(HelloResult { version: env!("CARGO_PKG_VERSION").into(), limits, ..HelloResult::default() })
}

async fn show(committer: Arc<Committer>, _: ShowBranch) -> Result<Branch> {
    Ok(Branch { progress: Some(committer.meter.read()), ..Branch::default() })
}

async fn freeze(committer: Arc<Committer>, Freeze { layer, pinned }: Freeze) -> Result<FreezeResult> {
    let frozen = committer.with_state(move |State { base, follower, layers, layer: own, meter, .. }| {
        let layers =
            layers.as_ref().ok_or_else(|| Error::internal("the branch has no place for a frozen layer"))?;
        let view = &base.view;
        let fits = view.is_pinned == pinned
            && view.frozen.as_ref().is_some_and(|it| it.is_graft(GIT.as_ref()) == view.is_top(GIT.as_ref()))
            && own.as_ref().is_some_and(|own| !pinned || image::is_current(view, layers, own));
        if let Some(paths) = base.frozen_paths().filter(|_| fits)
            && follower.count_changes(base).is_ok_and(|changes| !freeze::is_outdated(paths, changes))
        {
            return Ok(FreezeResult { made: false });
        }
        freeze::make(view, layers, &layer, pinned, meter).map(|()| FreezeResult { made: true })
    });
    frozen.await
}

async fn fork(committer: Arc<Committer>, it: Fork) -> Result<ForkResult> {
    let forked = committer.with_state(move |state| {
        state.history()?;
        let State { history: Some(history), layers: Some(layers), layer, meter, .. } = state else {
            let next = "Commit it, and fork a new branch.";
            return Err(Error::new(Code::Unsupported, "a branch with nothing frozen cannot be forked", next));
        };
        history.fork(&it, layers, layer.as_deref(), meter)
    });
    forked.await
}

async fn follow(committer: Arc<Committer>, it: Follow) -> Result<FollowResult> {
    // This comes before every action, so it does without a thread when it can.
    let quick = committer.state.try_lock().ok().and_then(|state| follow::follow_quietly(&state));
    match quick {
        Some(result) => Ok(result),
        None => committer.with_state(move |state| follow::follow(state, it)).await,
    }
}

async fn sync(committer: Arc<Committer>, _: execd_proto::Sync) -> Result<Done> {
    let noted = committer.with_state(|state| {
        state.standing.may_retry = true;
        state.live.catch_up(&state.base, &state.reader)
    });
    noted.await.map(|()| Done {})
}

async fn update((committer, cx): Shared, it: UpdateBranch) -> Result<UpdateResult> {
    committer.with_state(move |state| retry_races(|| update::update(state, &cx, &it))).await
}

async fn check_commit(committer: Arc<Committer>, CheckCommit { commit }: CheckCommit) -> Result<Done> {
    committer
        .with_state(move |state| commit::prepare(state, &commit.unwrap_or_default()).map(|_| Done {}))
        .await
}

async fn commit((committer, cx): Shared, it: Commit) -> Result<CommitResult> {
    committer.with_state(move |state| state.moving_base(|state| commit::commit(state, &cx, &it))).await
}

async fn undo((committer, cx): Shared, it: Undo) -> Result<UndoResult> {
    committer.with_state(move |state| state.moving_base(|state| undo::undo(state, &cx, &it))).await
}

impl Keeper for State {
    fn opened(&mut self) -> Option<&mut History> {
        self.history.as_mut()
    }

    fn history(&mut self) -> Result<&mut History> {
        // A capture goes by the notes of live paths, and a rewind may clear the way for a follow.
        let _ = self.live.catch_up(&self.base, &self.reader);
        self.standing.may_retry = true;
        let history = match self.history.take() {
            Some(history) => history,
            None => {
                History::open(Of::Branch(self.base.clone()), &self.state_dir, self.protects_git)
                    .map_err(cannot_use("open the history"))?
                    .0
            }
        };
        Ok(self.history.insert(history))
    }

    fn base_moved(&mut self) {
        self.follower = Follower::new(false);
        self.live.look_again();
    }
}

impl State {
    /// Does work after which what the follower has found no longer fits the base.
    fn moving_base<T>(&mut self, mut work: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        let done = retry_races(|| work(self));
        self.base_moved();
        done
    }

    /// What the review shows.
    pub fn look(&mut self) -> Result<Look> {
        let Self { base, live, reader, git, .. } = self;
        let scan = Scan::run(base, live, reader, |_| true)?;
        let plan = Plan::new(base, reader, scan.deltas, Direction::Commit { force: false }, git)?;
        let mut all = changes::Changes::of(base, &plan);
        let (digest, hidden) = (all.digest(reader), all.hidden.len() as u64);
        all.shown.retain(|it| !it.is_the_owners);
        Ok(Look {
            changes: all.shown,
            digest,
            base: base.clone(),
            branch: base.view.merged.clone(),
            home: all.home,
            hidden,
        })
    }

    pub fn path_rules(&self) -> &PathRules {
        &self.base.view.path_rules
    }

    pub fn selection(&self, paths: &[String]) -> Result<Selection> {
        Selection::new(&self.base.view, paths)
    }
}
