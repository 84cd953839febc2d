//! A branch's supervisor: a cell on an overlay of its workspace, and one decision to carry out.
//!
//! [`Branches`] finds the one [`BranchSupervisor`] of each, which takes a [`BranchMessage`] at a time. For a commit it
//! ends the commands, starts a new cell with its committer, records the branch as committing, asks the committer, and
//! records the outcome with the reply. An undo goes the same way. After a crash between the two records, the next
//! committer's journal tells whether the change was applied.

mod decide;
mod registry;

use std::ops::Deref;
use std::sync::{Arc, Mutex};

use execd_policy::Granted;
use execd_proto::{Branch, BranchState, Changes, ChangesResult, Code, Commit, Error, Reply, Result, Undo};

use crate::cell::Regranted;
use crate::lock;
use crate::outbox::Outbox;
use crate::peer::Peer;
use crate::runner::{Answer, Handle, Runner, Supervisor, answer};
use crate::store::{BranchRecord, Operation, Store};

pub(crate) use registry::Branches;

pub(crate) enum BranchMessage {
    Decide(Box<(Decision, Operation)>, Answer<Reply>),
    /// Starts the cell of a branch that is not yet recorded.
    Mount(Answer<()>),
    /// Settles a commit or undo that was cut off, if there is one.
    Settle(Answer<()>),
    /// Gives an open branch's committer, which stays while this connection lasts. The workspace may be stopped.
    Committer(Arc<Outbox>, Answer<Peer>),
    /// Gives one page of an open branch's changes. The branch takes nothing else meanwhile.
    Changes(Changes, Answer<ChangesResult>),
    /// The workspace's grants have changed.
    Regrant {
        granted: Granted,
        revision: u64,
        to: Answer<Regranted>,
    },
    ForgetIfDecided(Answer<bool>),
    /// Leaves nothing of a branch that the store no longer has.
    Discard(Answer<()>),
}

pub(crate) enum Decision {
    Commit(Commit),
    Undo(Undo),
    Abort { list_changes: bool },
}

#[derive(Clone)]
pub(crate) struct BranchHandle {
    handle: Handle<BranchMessage>,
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
}

impl BranchSupervisor {
    fn store(&self) -> &Store {
        &self.runner.host.store
    }

    fn set_branch(&mut self, branch: BranchRecord) {
        *lock(&self.status) = branch.describe();
        self.branch = branch;
    }

    /// Adopts the workspace's present setup, for the next cell. The inner error says that it is stopped.
    async fn follow_base(&mut self) -> Result<Result<()>> {
        let base = self.store().record(self.branch.base).await?.ok_or_else(|| gone(&self.branch.name))?;
        let not_stopped = base.check_not_stopped();
        if !self.runner.is_up() {
            self.runner.record = base.for_branch(&self.branch);
        }
        Ok(not_stopped)
    }

    async fn carry_out(&mut self, (decision, operation): (Decision, Operation)) -> Result<Reply> {
        use BranchState::{Committed, Committing, Open, Undoing};
        match decision {
            Decision::Commit(request) => self.decide(Open, Committing, request.into(), operation).await,
            Decision::Undo(request) => self.decide(Committed, Undoing, request.into(), operation).await,
            Decision::Abort { list_changes } => self.abort(list_changes, operation).await,
        }
    }

    async fn regrant(&mut self, granted: Granted, revision: u64) -> Result<Regranted> {
        (self.runner.record.setup.granted, self.runner.record.setup.revision) = (granted, revision);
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
            BranchMessage::Mount(to) => answer(self.launch().await, self, to),
            BranchMessage::Settle(to) => answer(self.settle_decision().await, self, to),
            BranchMessage::Committer(holder, to) => answer(self.committer_for(holder).await, self, to),
            BranchMessage::Changes(question, to) => answer(self.list_changes(question).await, self, to),
            BranchMessage::Regrant { granted, revision, to } => {
                answer(self.regrant(granted, revision).await, self, to)
            }
            BranchMessage::ForgetIfDecided(to) => answer(self.forget_if_decided().await, self, to),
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

    /// Records where the command could write past the overlay.
    async fn before_command(&mut self) -> Result<()> {
        if let Some(wider) = self.branch.also_writing(&self.runner.record.setup.writable()) {
            self.store().write(|change| change.save_branch(&wider)).await?;
            self.set_branch(wider);
        }
        Ok(())
    }
}

fn gone(name: &str) -> Error {
    Error::new(Code::NotFound, format_args!("the branch {name:?} is gone"), "Create a new branch.")
}
