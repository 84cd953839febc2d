//! A branch's supervisor: a cell on an overlay of its workspace, and the decisions about it.
//!
//! [`Branches`] finds the one [`BranchSupervisor`] of each, which takes a [`BranchMessage`] at a time. A branch is
//! mounted, given its base and only then recorded (`create`), and another's committer may make that base (`fork`).
//! Before each action it takes in the workspace's changes (`follow`). A commit, undo or update is recorded as under
//! way, sent to the committer, and recorded with its reply (`decide`). A decided branch keeps its work, so that an undo
//! can open it again (`reopen`), until newer ones push it out (`retention`).

mod create;
mod decide;
mod follow;
mod fork;
mod import;
mod registry;
mod reopen;
mod retention;

use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use execd_policy::{Granted, Restrictions};
use execd_proto::*;
use tokio::sync::oneshot;

use crate::cell::Regranted;
use crate::lock;
use crate::outbox::Outbox;
use crate::peer::Peer;
use crate::runner::{Answer, Handle, Runner, Supervisor, answer};
use crate::secrets::Values;
use crate::store::{BranchRecord, Frozen, Operation, Record, Store};

pub(crate) use fork::Origin;
pub(crate) use import::Import;
pub(crate) use registry::Branches;
pub(crate) use retention::{KEPT_BYTES, KEPT_DECISIONS};

const PROGRESS_EVERY: Duration = Duration::from_millis(100);

pub(crate) enum BranchMessage {
    Decide(Box<(Decision, Operation)>, Answer<Reply>),
    /// Starts a new cell for a branch that is being made, on this layer, and gives its committer.
    Mount(Frozen, Answer<Peer>),
    /// Gives a branch that is being made the stream to take in before it is recorded.
    Import(Import, Answer<()>),
    /// Records a branch that is being made, which opens it.
    Record(Box<Operation>, Answer<Reply>),
    /// Settles a commit, undo or update that was cut off, if there is one.
    Settle(Answer<()>),
    /// Gives an open branch's committer, which stays while this connection lasts. The workspace may be stopped.
    Committer {
        holder: Arc<Outbox>,
        /// The overlays must show the workspace as it is now.
        afresh: bool,
        to: Answer<Peer>,
    },
    /// Gives one page of an open branch's changes. The branch takes nothing else meanwhile.
    Changes(Changes, Answer<ChangesResult>),
    /// The same for its history.
    History(History, Answer<HistoryResult>),
    /// Gives the committer that is to make a fork's layers. It stays while this connection lasts.
    Fork {
        holder: Arc<Outbox>,
        /// The fork is of the present, so the branch follows first, as before any action.
        follows: bool,
        to: Answer<Peer>,
    },
    /// The workspace's grants have changed.
    Regrant {
        granted: Granted,
        values: Values,
        revision: u64,
        to: Answer<Regranted>,
    },
    /// Says whether the branch holds nothing. If so it takes no message until the sender is dropped, and then
    /// leaves if the store no longer has it.
    MakeWay(oneshot::Receiver<()>, Answer<bool>),
    /// Forgets the branch if this is still its last decision, and says whether it was.
    Forget(i64, Answer<bool>),
    /// Leaves nothing of a branch that the store no longer has.
    Discard(Answer<()>),
}

pub(crate) enum Decision {
    Commit(Commit),
    Update(UpdateBranch),
    Undo {
        request: Undo,
        /// The key of a newer branch of the same name that is making way.
        replaces: Option<i64>,
    },
    Abort {
        list_changes: bool,
        /// Keep the work, for an undo.
        keeps: bool,
    },
}

#[derive(Clone)]
pub(crate) struct BranchHandle {
    handle: Handle<BranchMessage>,
    /// Its workspace's key.
    base: i64,
    status: Arc<Mutex<Branch>>,
}

impl BranchHandle {
    pub fn describe_branch(&self) -> Branch {
        Branch { pid: self.describe().pid, ..lock(&self.status).clone() }
    }

    pub async fn decide(&self, decision: Decision, operation: Operation) -> Result<Reply> {
        self.ask(|to| BranchMessage::Decide((decision, operation).into(), to)).await
    }
}

impl Deref for BranchHandle {
    type Target = Handle<BranchMessage>;

    fn deref(&self) -> &Self::Target {
        &self.handle
    }
}

struct BranchSupervisor {
    runner: Runner,
    branch: BranchRecord,
    status: Arc<Mutex<Branch>>,
    branches: Arc<Branches>,
    import: Option<Import>,
}

impl BranchSupervisor {
    fn store(&self) -> &Store {
        &self.runner.host.store
    }

    fn set_branch(&mut self, branch: BranchRecord) {
        *lock(&self.status) = branch.describe();
        self.branch = branch;
    }

    /// Records what has been learnt of the branch. One that is being made is recorded whole, later.
    async fn save(&mut self, branch: BranchRecord) -> Result<()> {
        if branch.state != BranchState::Creating {
            self.store().write(|change| change.save_branch(&branch)).await?;
        }
        self.set_branch(branch);
        Ok(())
    }

    /// The committer of a cell that is up, or is started for this.
    async fn committer(&mut self) -> Result<Peer> {
        self.launch().await?;
        let committer = self.runner.cell().and_then(|cell| cell.committer.as_ref());
        Ok(committer.ok_or_else(|| Error::internal("the branch has no committer"))?.peer.clone())
    }

    async fn open_committer(&mut self, afresh: bool) -> Result<Peer> {
        self.settle_decision().await?;
        self.require(BranchState::Open)?;
        self.runner.follow_directory().await?;
        if self.runner.is_up() && self.committer().await?.is_closed() {
            self.runner.wind_down(Duration::ZERO).await;
        }
        if afresh {
            self.drop_caches().await?;
        }
        self.committer().await
    }

    async fn ask_committer<C: Call>(&mut self, question: C) -> Result<C::Result> {
        let page = self.open_committer(false).await?.call(question).await;
        self.runner.last_used = tokio::time::Instant::now();
        page
    }

    async fn discard(&mut self) {
        self.runner.wind_down(Duration::ZERO).await;
        self.runner.vanish(gone(&self.branch.name)).await;
        self.branches.remove(self.branch.key);
    }

    /// Adopts the workspace's present setup, for the next cell. The inner error says that it is stopped.
    async fn follow_base(&mut self) -> Result<Result<()>> {
        let (wanted, not_stopped) = self.wanted_record().await?;
        if !self.runner.is_up() {
            self.runner.record = wanted;
        }
        Ok(not_stopped)
    }

    /// What a new cell would be built from, and whether the workspace runs.
    async fn wanted_record(&self) -> Result<(Record, Result<()>)> {
        let mut base = self.store().record(self.branch.base).await?.ok_or_else(|| gone(&self.branch.name))?;
        if let Some(own) = self.runner.own_base() {
            (base.setup.backend, base.setup.policy) = (own.backend, own.policy.clone());
        }
        let not_stopped = base.check_not_stopped();
        Ok((base.for_branch(&self.branch), not_stopped))
    }

    async fn regrant(&mut self, granted: Granted, values: Values, revision: u64) -> Result<Regranted> {
        let setup = &mut self.runner.record.setup;
        (setup.granted, setup.values, setup.revision) = (granted, values, revision);
        // Its running commands can write there from now on.
        if self.runner.is_up() {
            self.before_command().await.inspect_err(|error| self.runner.give_up_cell(error))?;
        }
        self.runner.apply_grants().await
    }
}

impl Supervisor for BranchSupervisor {
    type Message = BranchMessage;

    fn runner(&mut self) -> &mut Runner {
        &mut self.runner
    }

    async fn resume(&mut self) -> bool {
        let _ = self.settle_decision().await;
        self.clean_up().await;
        !self.branch.is_decided()
    }

    async fn take(&mut self, message: BranchMessage) {
        match message {
            BranchMessage::Decide(it, to) => answer(self.carry_out(*it).await, self, to),
            BranchMessage::Mount(frozen, to) => answer(self.mount(frozen).await, self, to),
            BranchMessage::Import(import, to) => {
                self.import = Some(import);
                answer(Ok(()), self, to);
            }
            BranchMessage::Record(operation, to) => answer(self.record(*operation).await, self, to),
            BranchMessage::Settle(to) => answer(self.settle_decision().await, self, to),
            BranchMessage::Committer { holder, afresh, to } => {
                answer(self.open_committer(afresh).await.inspect(|_| self.runner.hold(holder)), self, to)
            }
            BranchMessage::Changes(question, to) => answer(self.ask_committer(question).await, self, to),
            BranchMessage::History(question, to) => answer(self.ask_committer(question).await, self, to),
            BranchMessage::Fork { holder, follows, to } => {
                answer(self.ready_to_fork(follows).await.inspect(|_| self.runner.hold(holder)), self, to)
            }
            BranchMessage::Regrant { granted, values, revision, to } => {
                answer(self.regrant(granted, values, revision).await, self, to)
            }
            BranchMessage::MakeWay(until, to) => self.make_way(until, to).await,
            BranchMessage::Forget(decision, to) => answer(self.forget(decision).await, self, to),
            BranchMessage::Discard(to) => {
                self.discard().await;
                answer(Ok(()), self, to);
            }
        }
    }

    async fn check_may_run(&mut self) -> Result<()> {
        self.settle_decision().await?;
        self.require(BranchState::Open)?;
        let not_stopped = self.follow_base().await?;
        // What the branch keeps hidden may not go with what the present policy makes writable.
        self.runner.record.setup.policy.check_masks().and(not_stopped)
    }

    async fn launch(&mut self) -> Result<()> {
        if self.runner.is_up() {
            return Ok(());
        }
        let review_only = self.follow_base().await?.is_err();
        self.runner.launch(review_only).await
    }

    async fn catch_up(&mut self) -> Result<String> {
        if !self.branch.is_pinned() && !self.runner.is_writing() {
            Box::pin(self.follow_workspace()).await?;
        }
        Ok(self.branch.behind.clone())
    }

    async fn take_base(&mut self) -> Result<()> {
        let Some(own) = self.runner.own_base() else { return Ok(()) };
        let restrictions = Restrictions::of(&own.policy).and(&self.branch.restrictions);
        if restrictions != self.branch.restrictions {
            self.save(BranchRecord { restrictions, ..self.branch.clone() }).await?;
        }
        if !self.runner.record.setup.policy.serves(&self.wanted_record().await?.0.setup.policy) {
            self.runner.end_idle_cell().await;
        }
        Ok(())
    }

    /// Records where the command could write past the overlay.
    async fn before_command(&mut self) -> Result<()> {
        let setup = &self.runner.record.setup;
        let writable = setup.writable(&self.runner.granted_with(setup).0);
        if let Some(wider) = self.branch.also_writing(&writable) {
            self.save(wider).await?;
        }
        Ok(())
    }
}

/// Waits for a committer's `work`, and copies its progress into the branch's status meanwhile.
async fn with_progress<T>(status: &Mutex<Branch>, committer: &Peer, work: impl Future<Output = T>) -> T {
    let showing = async {
        loop {
            tokio::time::sleep(PROGRESS_EVERY).await;
            let progress = committer.call(ShowBranch::default()).await.ok().and_then(|it| it.progress);
            lock(status).progress = progress;
        }
    };
    let done = tokio::select! {
        done = work => done,
        never = showing => never,
    };
    lock(status).progress = None;
    done
}

fn gone(name: &str) -> Error {
    Error::new(Code::NotFound, format_args!("the branch {name:?} is gone"), "Create a new branch.")
}
