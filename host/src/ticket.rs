//! A lifecycle action's claim to run. Its change and its reply are recorded in one transaction, so a crash
//! leaves both or neither.

use execd_proto::{Action, Digest, Outcome, Reply, Result};
use serde::{Deserialize, Serialize};

use crate::access::Who;
use crate::store::{self, Change, Entry, Intent, Record, Scope, Store};
use crate::supervisor::Handle;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Ticket {
    scope: Scope,
    intent: Intent,
    /// Nothing is to be changed or recorded.
    pub dry_run: bool,
}

impl Ticket {
    pub fn new(who: Who, id: &str, action: &Action, workspace: &str, dry_run: bool) -> Self {
        let entry = Entry {
            workspace: workspace.into(),
            ..Entry::new(who, id, action.name(), store::subject(action))
        };
        Self {
            scope: Scope::user(who.uid),
            intent: Intent { digest: Digest::of(action).0, provable: true, entry },
            dry_run,
        }
    }

    /// The same, for an action whose id belongs to a workspace.
    pub fn within(mut self, workspace: &Handle) -> Self {
        self.intent.entry = self.intent.entry.within(&workspace.describe());
        Self { scope: Scope::workspace(workspace.key()), ..self }
    }

    pub fn id(&self) -> &str {
        &self.intent.entry.id
    }

    pub fn who(&self) -> Who {
        self.intent.entry.who
    }

    /// The answer that this id already has.
    pub fn replay(&self, store: &Store) -> Result<Option<Reply>> {
        store.replay(self.scope, &self.intent.entry.id, Digest(self.intent.digest))
    }

    pub fn reply(&self, outcome: Outcome) -> Reply {
        Reply::new(self.intent.entry.id.clone(), &self.intent.entry.action, outcome)
    }

    /// Records `reply` as the action's answer, and as something that happened to the workspace `on`.
    pub fn settle(&self, change: &Change, on: Option<&Record>, reply: &Reply) -> rusqlite::Result<()> {
        let mut intent = self.intent.clone();
        if let Some(record) = on {
            intent.entry = intent.entry.on(record);
        }
        change.settle(self.scope, &intent, reply)
    }

    /// Records `reply` in place of an answer that nobody has been given yet.
    pub fn amend(&self, change: &Change, on: &Record, reply: &Reply) -> rusqlite::Result<()> {
        change.retract(self.scope, self.id())?;
        self.settle(change, Some(on), reply)
    }
}
