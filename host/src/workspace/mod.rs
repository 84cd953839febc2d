//! A workspace's supervisor: its record, its grants, its rebuilds, and which branches it admits.
//!
//! [`Workspaces`] finds the one [`WorkspaceSupervisor`] of each, which takes a [`WorkspaceMessage`] at a time. Most
//! carry a [`WorkspaceAction`] with its [`Operation`]. The supervisor does the work, and then records the new state
//! and the reply in one transaction. It may wait for a branch's supervisor, which never waits for it.

mod branches;
mod grants;
mod manage;
mod open;
mod rebuild;
mod recovery;
mod registry;
mod secrets;
mod temporary;

use std::collections::BTreeMap;
use std::sync::Arc;

use execd_policy::{Granted, SecretValues};
use execd_proto::{GrantTerm, Keep, Reply, Result, Workspace};
use execd_sandbox::user::User;

use crate::branch::BranchHandle;
use crate::outbox::Outbox;
use crate::runner::{Answer, Handle, Runner, Supervisor, answer};
use crate::store::{BranchRecord, GrantRecord, Operation, Record, Setup, Store, Who};

pub(crate) use branches::MAX_BRANCHES;
pub(crate) use grants::{MAX_GRANTED_BYTES, MAX_PENDING, expire_when_due};
pub(crate) use open::Opening;
pub(crate) use registry::{Claim, Workspaces};
pub(crate) use temporary::NEXT_COMMAND_TIME;

pub(crate) type WorkspaceHandle = Handle<WorkspaceMessage>;

pub(crate) enum WorkspaceMessage {
    Perform(Box<(WorkspaceAction, Operation)>, Answer<Reply>),
    /// Also says whether the opening was put off, as it `may_wait`.
    Open {
        opening: Box<Opening>,
        may_wait: bool,
        to: Answer<(Workspace, bool)>,
    },
    /// Destroys an on-demand workspace that nothing uses, and says whether it was one.
    Collect {
        dry_run: bool,
        to: Answer<bool>,
    },
    AdmitBranch(Box<BranchRecord>, Answer<BranchHandle>),
    /// `values` are by name.
    GiveSecrets {
        values: BTreeMap<String, String>,
        who: Who,
        to: Answer<Workspace>,
    },
}

/// What a workspace does once for each id.
pub(crate) enum WorkspaceAction {
    Create(Record),
    TakeName(Record),
    Start {
        caller: User,
    },
    Stop,
    Destroy {
        force: bool,
    },
    Rebuild {
        setup: Setup,
        fresh_home: bool,
    },
    Repair(Keep),
    SetHistory {
        on: bool,
    },
    /// With the connection that asks, if that is an agent's.
    RequestGrant(GrantRecord, Option<Arc<Outbox>>),
    AllowGrant {
        id: String,
        chosen: Result<(Granted, SecretValues)>,
        term: GrantTerm,
        note: String,
    },
    DenyGrant {
        id: String,
        note: String,
    },
    RevokeGrant {
        id: String,
    },
}

impl WorkspaceHandle {
    pub async fn perform(&self, action: WorkspaceAction, operation: Operation) -> Result<Reply> {
        self.ask(|to| WorkspaceMessage::Perform((action, operation).into(), to)).await
    }
}

struct WorkspaceSupervisor {
    runner: Runner,
    workspaces: Arc<Workspaces>,
}

impl WorkspaceSupervisor {
    fn store(&self) -> &Store {
        &self.runner.host.store
    }

    fn record(&self) -> &Record {
        &self.runner.record
    }

    fn key(&self) -> i64 {
        self.runner.record.key
    }

    async fn perform(&mut self, (action, it): (WorkspaceAction, Operation)) -> Result<Reply> {
        match action {
            WorkspaceAction::Create(wanted) => self.create(wanted, it).await,
            WorkspaceAction::TakeName(wanted) => self.take_name(wanted, it).await,
            WorkspaceAction::Start { caller } => self.start(caller, it).await,
            WorkspaceAction::Stop => self.stop(it).await,
            WorkspaceAction::Destroy { force } => self.destroy(force, it).await,
            WorkspaceAction::Rebuild { setup, fresh_home } => self.rebuild(setup, fresh_home, it).await,
            WorkspaceAction::Repair(keep) => self.repair(keep, it).await,
            WorkspaceAction::SetHistory { on } => self.set_history(on, it).await,
            WorkspaceAction::RequestGrant(grant, asker) => self.admit_grant(grant, asker, it).await,
            WorkspaceAction::AllowGrant { id, chosen, term, note } => {
                self.allow_grant(id, chosen, term, note, it).await
            }
            WorkspaceAction::DenyGrant { id, note } => self.deny_grant(id, note, it).await,
            WorkspaceAction::RevokeGrant { id } => self.revoke_grant(id, it).await,
        }
    }
}

impl Supervisor for WorkspaceSupervisor {
    type Message = WorkspaceMessage;

    fn runner(&mut self) -> &mut Runner {
        &mut self.runner
    }

    async fn resume(&mut self) -> bool {
        self.find_rebuild();
        self.recover_rebuild().await.is_ok()
    }

    async fn take(&mut self, message: WorkspaceMessage) {
        match message {
            WorkspaceMessage::Perform(it, to) => answer(self.perform(*it).await, self, to),
            WorkspaceMessage::Open { opening, may_wait, to } => {
                answer(self.open(*opening, may_wait).await, self, to)
            }
            WorkspaceMessage::Collect { dry_run, to } => answer(self.collect(dry_run).await, self, to),
            WorkspaceMessage::GiveSecrets { values, who, to } => {
                answer(self.give_secrets(values, who).await, self, to)
            }
            WorkspaceMessage::AdmitBranch(branch, to) => answer(self.admit_branch(*branch).await, self, to),
        }
    }

    async fn check_may_run(&mut self) -> Result<()> {
        self.recover_rebuild().await?;
        self.record().check_not_stopped()
    }

    async fn launch(&mut self) -> Result<()> {
        if self.runner.is_up() {
            return Ok(());
        }
        let key = self.key();
        // No command may see half a commit.
        self.workspaces.branches.settle(key).await?;
        let _ = self.store().write(|change| change.note_use(key)).await;
        self.runner.launch(false).await
    }
}
