//! Requests for grants, and what became of each.

use execd_policy::Granted;
use execd_proto::{Code, Error, Grant, GrantState, GrantTerm, ListGrants, Policy, Result};
use rusqlite::{Connection, Params, Row, params};

use super::{Change, Entry, Role, Store, Who, from_json, now_ms, to_json};
use crate::secrets::placeholder;

/// Requests of one workspace that are neither pending nor in force.
pub(crate) const KEPT_CLOSED: usize = 256;
/// How many requests one query gives.
pub(crate) const GRANTS_PAGE: usize = 64;
const PENDING: i32 = GrantState::Pending as i32;
const ALLOWED: i32 = GrantState::Allowed as i32;
const DESTROYED: i32 = GrantState::Destroyed as i32;

#[derive(Clone, Debug)]
pub(crate) struct GrantRecord {
    /// Its workspace's key.
    pub workspace: i64,
    pub id: String,
    pub owner: u32,
    /// Its workspace's name.
    pub name: String,
    pub state: GrantState,
    pub expires_ms: i64,
    /// The audit entry of its last change.
    pub sequence: u64,
    pub terms: Terms,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Terms {
    pub asked: Policy,
    /// What the operator is shown.
    pub resolved: Granted,
    pub granted: Granted,
    pub why: String,
    pub note: String,
    pub command: String,
    pub created_ms: i64,
    /// The policy's revision once it was allowed or revoked.
    pub revision: u64,
    pub term: GrantTerm,
    /// The key of the workspace or branch that asked, if a command waits there or it is leased. A temporary grant reaches
    /// only that cell.
    pub cell: Option<i64>,
    /// The leased branch that asked.
    pub branch: String,
}

impl Terms {
    /// Whether less was granted than was asked for.
    fn is_part(&self) -> bool {
        let (granted, resolved) = (&self.granted, &self.resolved);
        (&granted.paths, &granted.settings) != (&resolved.paths, &resolved.settings)
            || !granted.net.covers(&resolved.net)
            || !resolved.unbound.iter().all(|name| self.binds(name))
    }

    fn binds(&self, secret: &str) -> bool {
        self.granted.net.secrets.iter().any(|rule| rule.name == secret)
    }
}

impl GrantRecord {
    fn read(row: &Row) -> rusqlite::Result<Self> {
        let state: i32 = row.get(4)?;
        Ok(Self {
            workspace: row.get(0)?,
            id: row.get(1)?,
            owner: row.get(2)?,
            name: row.get(3)?,
            state: state.try_into().map_err(|_| rusqlite::Error::IntegralValueOutOfRange(4, state.into()))?,
            expires_ms: row.get(5)?,
            sequence: row.get(6)?,
            terms: from_json(row, 7)?,
        })
    }

    pub fn describe(&self, who: Who) -> Grant {
        let terms = &self.terms;
        let is_part = terms.is_part();
        let next = match self.state {
            GrantState::Pending => "Wait for an operator's answer, or go on with other work meanwhile.",
            GrantState::Allowed if is_part => {
                "Run your command again with what was granted, and do without the rest."
            }
            GrantState::Allowed => "Run your command again.",
            GrantState::Covered if !terms.asked.secrets.is_empty() => {
                "Commands have this already; to send the secret to another host, ask for that host with it."
            }
            GrantState::Covered => "Commands have this already; if one failed, look for another cause.",
            GrantState::Expired => "Ask again under a new id when an operator is there to answer.",
            GrantState::Stopped => "Ask again under a new id once the workspace runs.",
            GrantState::Destroyed => "Nothing more can be done in this workspace.",
            _ => "Do without it, and tell the person who runs you if you cannot.",
        };
        let is_refused = |name: &String| terms.resolved.unbound.contains(name) && !terms.binds(name);
        let is_given = matches!(self.state, GrantState::Allowed | GrantState::Covered);
        let secrets = terms.asked.secrets.iter().filter(|name| is_given && !is_refused(name));
        Grant {
            placeholders: secrets.map(|name| (name.clone(), placeholder(self.workspace, name))).collect(),
            term: terms.term.into(),
            branch: terms.branch.clone(),
            request: self.id.clone(),
            workspace: self.name.clone(),
            owner: self.owner,
            state: self.state.into(),
            asked: Some(terms.asked.clone()),
            resolved: (who.role != Role::Agent).then(|| terms.resolved.to_proto()),
            granted: (!terms.granted.is_empty()).then(|| terms.granted.to_proto()),
            why: terms.why.clone(),
            note: terms.note.clone(),
            next: next.into(),
            command: terms.command.clone(),
            created_ms: terms.created_ms,
            expires_ms: self.expires_ms,
            policy_revision: terms.revision,
        }
    }

    /// The refusal of an answer that comes second.
    pub fn already_settled(&self) -> Error {
        let (what, next) = match self.state {
            GrantState::Allowed if !self.terms.is_part() => ("was allowed", "Leave it, or revoke it."),
            GrantState::Allowed => ("was allowed in part", "Revoke it, or have the rest asked for again."),
            GrantState::Covered => ("asked for nothing new", "Leave it; there is nothing to decide."),
            state => {
                let what = match state {
                    GrantState::Revoked => "was revoked",
                    GrantState::Expired => "has expired",
                    GrantState::Stopped => "closed when its workspace was stopped",
                    GrantState::Destroyed => "closed when its workspace was destroyed",
                    _ => "was denied",
                };
                (what, "Leave it, or have it asked for again under a new id.")
            }
        };
        Error::new(Code::AlreadySettled, format_args!("the request {:?} {what}", self.id), next)
            .with_detail("state", self.state.name())
    }
}

fn select(database: &Connection, condition: &str, params: impl Params) -> rusqlite::Result<Vec<GrantRecord>> {
    let sql = format!("SELECT * FROM grants WHERE {condition}");
    database.prepare_cached(&sql)?.query_map(params, GrantRecord::read)?.collect()
}

impl Store {
    pub async fn grant(&self, workspace: i64, id: &str) -> Result<Option<GrantRecord>> {
        Ok(self.read(|database| select(database, "workspace = ? AND id = ?", (workspace, id))).await?.pop())
    }

    /// Up to two requests of `uid`, or for root of anyone. Those of destroyed workspaces come last.
    pub async fn grants_with_id(&self, uid: u32, id: &str) -> Result<Vec<GrantRecord>> {
        let condition = "id = ?1 AND ?2 IN (0, owner) ORDER BY state = ?3 LIMIT 2";
        self.read(|database| select(database, condition, (id, uid, DESTROYED))).await
    }

    pub async fn grants_in(&self, workspace: i64, state: GrantState) -> Result<Vec<GrantRecord>> {
        self.read(|database| select(database, "workspace = ? AND state = ?", [workspace, state as i64])).await
    }

    /// Those that are pending or allowed.
    pub async fn open_grants(&self) -> Result<Vec<GrantRecord>> {
        self.read(|database| select(database, "state IN (?, ?)", [PENDING, ALLOWED])).await
    }

    /// The next few requests of `uid`, or for root of anyone, by their last change.
    pub async fn grants_after(
        &self,
        uid: u32,
        workspace: Option<i64>,
        list: &ListGrants,
    ) -> Result<Vec<GrantRecord>> {
        let condition = "sequence > ?1 AND ?2 IN (0, owner) AND workspace = coalesce(?3, workspace)
                         AND (?4 OR state IN (?5, ?6)) ORDER BY sequence LIMIT ?7";
        let after = list.after.min(i64::MAX as u64);
        let params = (after, uid, workspace, list.all, PENDING, ALLOWED, GRANTS_PAGE);
        self.read(|database| select(database, condition, params)).await
    }
}

impl Change<'_> {
    /// Records and audits a request's new state. Its workspace must have been saved already.
    pub fn save_grant(&self, grant: &GrantRecord, who: Who) -> rusqlite::Result<()> {
        let GrantRecord { workspace, id, owner, name, state, expires_ms, terms, .. } = grant;
        let sql = "SELECT setup ->> 'revision' FROM workspaces WHERE key = ?";
        let revision = self.0.prepare_cached(sql)?.query_row([workspace], |row| row.get(0))?;
        let what = if terms.granted.is_empty() { &terms.resolved } else { &terms.granted };
        let entry = Entry::new(who, id, "grant", &what.to_proto().grant_flags());
        let entry = Entry { owner: *owner, workspace: name.clone(), revision, ..entry };
        self.audit(&entry, &state.name())?;

        let sql =
            "INSERT OR REPLACE INTO grants VALUES (?, ?, ?, ?, ?, ?, (SELECT max(sequence) FROM audit), ?)";
        self.execute(sql, (workspace, id, owner, name, *state as i32, expires_ms, to_json(terms)?))?;
        let sql = "DELETE FROM grants WHERE sequence IN (SELECT sequence FROM grants
                   WHERE workspace = ? AND state NOT IN (?, ?) ORDER BY sequence DESC LIMIT -1 OFFSET ?)";
        self.execute(sql, (workspace, PENDING, ALLOWED, KEPT_CLOSED))?;
        // Those who wake cannot read before this transaction ends.
        self.1.grant_changed.notify_waiters();
        Ok(())
    }

    /// Closes a workspace's pending requests whose time is up.
    pub fn expire_grants(&self, workspace: i64) -> rusqlite::Result<()> {
        let condition = "workspace = ? AND state = ? AND expires_ms <= ?";
        self.close(select(self.0, condition, params![workspace, PENDING, now_ms()])?, GrantState::Expired)
    }

    /// Closes the pending requests of a workspace that stops.
    pub fn stop_grants(&self, workspace: i64) -> rusqlite::Result<()> {
        let pending = select(self.0, "workspace = ? AND state = ?", params![workspace, PENDING])?;
        self.close(pending, GrantState::Stopped)
    }

    /// Ends the grants of a workspace that is destroyed. The last few stay, for those who wait or follow.
    pub(super) fn destroy_grants(&self, workspace: i64, owner: u32) -> rusqlite::Result<()> {
        let open = select(self.0, "workspace = ? AND state IN (?, ?)", params![workspace, PENDING, ALLOWED])?;
        self.close(open, GrantState::Destroyed)?;
        self.execute("DELETE FROM grants WHERE workspace = ? AND state != ?", (workspace, DESTROYED))?;
        let sql = "DELETE FROM grants WHERE sequence IN (SELECT sequence FROM grants
                   WHERE owner = ? AND state = ? ORDER BY sequence DESC LIMIT -1 OFFSET ?)";
        self.execute(sql, (owner, DESTROYED, KEPT_CLOSED))
    }

    pub fn close(&self, grants: Vec<GrantRecord>, state: GrantState) -> rusqlite::Result<()> {
        grants.into_iter().try_for_each(|grant| self.save_grant(&GrantRecord { state, ..grant }, Who::host()))
    }
}
