//! Grants for one command, or for as long as an agent runs.
//!
//! They are in force only while they are in this table, so none outlasts the host. A runner notes here when commands
//! begin and end. Whoever added a grant waits for its end, and then has it revoked like any other.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use execd_policy::{Granted, SecretValues};
use tokio_util::sync::DropGuard;

use crate::lock;
use crate::outbox::Outbox;

pub(crate) struct TemporaryGrant {
    pub id: String,
    pub granted: Granted,
    pub values: SecretValues,
    /// The key of the one workspace or branch whose cell has it. Otherwise all have it that are not leased.
    pub cell: Option<i64>,
    pub until: Until,
    /// Tells of its removal.
    pub _ended: DropGuard,
}

#[derive(PartialEq)]
pub(crate) enum Until {
    /// Whoever added it takes it away.
    Removed,
    /// The next command to begin has ended.
    Next,
    /// This command, or this step of an agent's, has ended.
    Ends(String),
    /// This command has ended, or the step of it in which a connection waits.
    Answered(String),
}

/// A workspace's or a branch's cell.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub workspace: i64,
    pub cell: i64,
    pub is_leased: bool,
}

#[derive(Default)]
pub(crate) struct TemporaryGrants {
    /// By workspace.
    grants: Mutex<HashMap<i64, Vec<TemporaryGrant>>>,
    /// The agent's connection that made each pending request, by workspace and id.
    askers: Mutex<HashMap<(i64, String), Weak<Outbox>>>,
}

impl TemporaryGrant {
    fn reaches(&self, place: Place) -> bool {
        self.cell.map_or(!place.is_leased, |cell| cell == place.cell)
    }
}

impl TemporaryGrants {
    pub fn add(&self, workspace: i64, grant: TemporaryGrant) {
        lock(&self.grants).entry(workspace).or_default().push(grant);
    }

    /// Takes away those of a workspace that `has_ended`.
    pub fn remove(&self, workspace: i64, has_ended: impl Fn(&TemporaryGrant) -> bool) {
        let mut all = lock(&self.grants);
        let Some(grants) = all.get_mut(&workspace) else { return };
        grants.retain(|it| !has_ended(it));
        if grants.is_empty() {
            all.remove(&workspace);
        }
    }

    /// Something of each that a cell has.
    pub fn in_force<T>(&self, place: Place, part: impl Fn(&TemporaryGrant) -> T) -> Vec<T> {
        let all = lock(&self.grants);
        all.get(&place.workspace).into_iter().flatten().filter(|it| it.reaches(place)).map(part).collect()
    }

    /// Gives a command those that wait for the next.
    pub fn begin(&self, place: Place, command: &str) {
        let mut all = lock(&self.grants);
        let grants = all.get_mut(&place.workspace).into_iter().flatten();
        for grant in grants.filter(|it| it.until == Until::Next && it.reaches(place)) {
            (grant.cell, grant.until) = (Some(place.cell), Until::Ends(command.into()));
        }
    }

    /// Takes away those of one cell that `has_ended`.
    pub fn end(&self, place: Place, has_ended: impl Fn(&Until) -> bool) {
        self.remove(place.workspace, |it| it.cell == Some(place.cell) && has_ended(&it.until));
    }

    pub fn note_asker(&self, workspace: i64, id: &str, connection: &Arc<Outbox>) {
        lock(&self.askers).insert((workspace, id.into()), Arc::downgrade(connection));
    }

    /// The connection, if it is still open.
    pub fn asker(&self, workspace: i64, id: &str) -> Option<Arc<Outbox>> {
        lock(&self.askers).get(&(workspace, id.into()))?.upgrade().filter(|it| it.closed().is_none())
    }

    pub fn forget_asker(&self, workspace: i64, id: &str) {
        lock(&self.askers).remove(&(workspace, id.into()));
    }
}
