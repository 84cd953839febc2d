//! One of the host's own actions, as the ledger knows it. Its change and its reply are recorded in one transaction,
//! so a crash leaves both or neither.

use execd_proto::{Action, Digest, Effect, Outcome, Reply, Request, Result, Retry};
use serde::{Deserialize, Serialize};

use crate::access::Who;
use crate::host::Shared;
use crate::ledger::Reservation;
use crate::store::{self, Change, Entry, Intent, Known, Record, RunPlan, Scope, Store};
use crate::supervisor::Handle;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Ticket {
    scope: Scope,
    intent: Intent,
    /// Nothing is to be changed or recorded.
    pub dry_run: bool,
}

impl Ticket {
    /// For an action whose id belongs to the caller's uid.
    pub fn new(who: Who, request: &Request, action: &Action, workspace: &str, dry_run: bool) -> Self {
        let entry = Entry::new(who, &request.id, action.name(), store::subject(action));
        let intent = Intent {
            digest: Digest::of(action).0,
            provable: true,
            entry: Entry { workspace: workspace.into(), ..entry },
            ephemeral: request.ephemeral,
            run: None,
        };
        Self { scope: Scope::user(who.uid), intent, dry_run }
    }

    /// For an action whose id belongs to a workspace or a branch.
    pub fn within(workspace: &Handle, who: Who, request: &Request, action: &Action) -> Self {
        let mut intent = Self::new(who, request, action, "", false).intent;
        intent.entry = intent.entry.within(&workspace.describe());
        Self::begun(Scope::workspace(workspace.key()), intent)
    }

    /// For an action that the store has an intent of.
    pub fn begun(scope: Scope, intent: Intent) -> Self {
        Self { scope, intent, dry_run: false }
    }

    pub fn with_plan(mut self, plan: RunPlan) -> Self {
        self.intent.run = Some(plan);
        self
    }

    pub fn plan(&self) -> Option<&RunPlan> {
        self.intent.run.as_ref()
    }

    pub fn id(&self) -> &str {
        &self.intent.entry.id
    }

    pub fn who(&self) -> Who {
        self.intent.entry.who
    }

    pub async fn reserve(&self, host: &Shared) -> Result<(Reservation, Known)> {
        host.ledger
            .reserve(&host.store, (self.scope, self.id()), self.who().uid, Digest(self.intent.digest))
            .await
    }

    /// Runs `handler` unless the id has an answer. The handler records success; failure is recorded here.
    pub async fn once<F>(self, host: &Shared, handler: impl FnOnce(Self) -> F) -> Result<Reply>
    where
        F: Future<Output = Result<Reply>>,
    {
        let (_reservation, known) = self.reserve(host).await?;
        if let Known::Answered(recorded) = known {
            return Ok(*recorded);
        }
        if !host.is_serving() {
            return Err(store::stopping());
        }
        let error = match handler(self.clone()).await {
            Ok(reply) => return Ok(reply),
            Err(error) => error,
        };
        // An answer that a later one may better is not recorded, nor the refusal of a retry that was not reached.
        let is_final = match error.effect() {
            Effect::None => matches!(known, Known::Nothing),
            _ => error.retry() != Retry::Later,
        };
        let reply = self.reply(Outcome::Error(error));
        if is_final && !self.dry_run {
            let _ = host.store.write(|change| self.settle(change, None, &reply)).await;
        }
        Ok(reply)
    }

    /// The answer that recovery has given this id since it was reserved.
    pub async fn replay(&self, store: &Store) -> Result<Option<Reply>> {
        match store.look_up(self.scope, self.who().uid, self.id(), Digest(self.intent.digest)).await? {
            Known::Answered(reply) => Ok(Some(*reply)),
            _ => Ok(None),
        }
    }

    pub fn reply(&self, outcome: Outcome) -> Reply {
        Reply::new(self.intent.entry.id.clone(), &self.intent.entry.action, outcome)
    }

    /// Holds the id for work that the next host would finish.
    pub fn intend(&self, change: &Change) -> rusqlite::Result<()> {
        change.intend(self.scope, &self.intent)
    }

    /// Frees the id after such work was taken back.
    pub fn release(&self, change: &Change) -> rusqlite::Result<()> {
        change.release(self.scope, self.id())
    }

    /// Records `reply` as the action's answer, and as something that happened to the workspace `on`.
    pub fn settle(&self, change: &Change, on: Option<&Record>, reply: &Reply) -> rusqlite::Result<()> {
        let mut intent = self.intent.clone();
        if let Some(record) = on {
            intent.entry = intent.entry.on(record);
        }
        change.settle(self.scope, &intent, reply)
    }

    /// Records `reply` in place of the answer so far.
    pub fn amend(&self, change: &Change, on: Option<&Record>, reply: &Reply) -> rusqlite::Result<()> {
        change.retract(self.scope, self.id())?;
        self.settle(change, on, reply)
    }
}
