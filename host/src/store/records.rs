//! The registry: which workspaces exist, and how each is to be built.

use std::collections::{BTreeMap, BTreeSet};

use execd::Bounds;
use execd_policy::{Ability, Backend, Granted, HostPath, ResolvedPolicy, limits};
use execd_proto::{Code, Error, Limits, Result, fresh_id};
use execd_sandbox::user::User;
use rusqlite::{OptionalExtension, Params, Row};

use super::{BranchRecord, Change, Frozen, Scope, Store, from_json, now_ms, to_json};
use crate::lock;
use crate::secrets::Values;

/// The longest name of a workspace or a branch.
pub(crate) use execd_proto::text::MAX_NAME;
/// How many records one query gives.
pub(crate) const RECORDS_PAGE: usize = 256;

#[derive(Clone, Debug)]
pub(crate) struct Record {
    /// Names its folder and its ids. Never negative, and never used again.
    pub key: i64,
    pub name: String,
    pub incarnation: String,
    pub owner: User,
    /// It was made by `create`, and runs whenever `running` says so. Others run while they are in use.
    pub named: bool,
    pub running: bool,
    pub setup: Setup,
    /// Present if this is how a branch runs. All but its key and incarnation are then its workspace's.
    pub branch: Option<BranchOf>,
}

#[derive(Clone, Debug)]
pub(crate) struct BranchOf {
    /// The workspace's key.
    pub base: i64,
    pub name: String,
    pub frozen: Option<Frozen>,
    /// The limits before the branch's own lowered them.
    pub shared_limits: Limits,
    /// Its workspace is named.
    pub of_named: bool,
}

/// How a workspace's cell is built.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Setup {
    pub backend: Backend,
    pub policy: ResolvedPolicy,
    /// What operators have allowed on top of the policy. It outlasts any change of that.
    pub granted: Granted,
    /// Counts changes of policy or backend.
    pub revision: u64,
    /// Counts rebuilds.
    pub build: u64,
    /// Which private home is in use. A fresh one has a new number, so that the old one stays whole meanwhile.
    pub home: u64,
    /// It keeps a history in place. No change of policy turns that off.
    pub history: bool,
    /// Its directory has had a `.git`, and so stays the top of a project.
    pub had_git: bool,
    pub values: Values,
}

/// The part of a setup that is kept only in memory.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Unstored {
    /// Those that an unnamed workspace's policy sets. Each caller brings its own, and they may be secrets.
    variables: BTreeMap<String, String>,
    values: Values,
}

/// What decides how long a workspace that `open` made is kept.
pub(crate) struct Unnamed {
    pub key: i64,
    pub owner: User,
    pub directory: HostPath,
    pub used_ms: i64,
    /// It holds ids that a caller chose.
    pub has_ids: bool,
}

pub(crate) fn fresh_key() -> i64 {
    rand::random_range(0..i64::MAX)
}

impl Record {
    pub fn new(name: String, owner: User, named: bool, setup: Setup) -> Self {
        let (key, incarnation) = (fresh_key(), fresh_id());
        Self { key, name, incarnation, owner, named, running: false, setup, branch: None }
    }

    pub fn for_branch(mut self, branch: &BranchRecord) -> Self {
        let (key, incarnation) = (branch.key, branch.incarnation.clone());
        branch.restrictions.impose_on(&mut self.setup.policy);
        let shared_limits = self.setup.policy.limits;
        self.setup.policy.limits = limits::within(&shared_limits, &branch.own_limits, Bounds::default_pids);
        let (name, frozen) = (branch.name.clone(), branch.frozen.clone());
        let branch = Some(BranchOf { base: branch.base, name, frozen, shared_limits, of_named: self.named });
        Self { key, incarnation, named: false, running: false, branch, ..self }
    }

    /// The key of the workspace, also in a branch's record.
    pub fn workspace_key(&self) -> i64 {
        self.branch.as_ref().map_or(self.key, |branch| branch.base)
    }

    /// Whether the workspace is named, also in a branch's record.
    pub fn workspace_is_named(&self) -> bool {
        self.branch.as_ref().map_or(self.named, |branch| branch.of_named)
    }

    pub fn check_not_stopped(&self) -> Result<()> {
        if self.running || !self.named {
            return Ok(());
        }
        let next = format_args!("Have its owner run `execctl workspace start {}`.", self.name);
        Err(Error::new(Code::WrongPhase, "the workspace is stopped", next))
    }

    pub fn scope(&self) -> Scope {
        Scope::workspace(self.key)
    }

    fn read(row: &Row) -> rusqlite::Result<Self> {
        Ok(Self {
            key: row.get(0)?,
            name: row.get(1)?,
            incarnation: row.get(2)?,
            named: row.get(3)?,
            running: row.get(4)?,
            owner: from_json(row, 5)?,
            setup: from_json(row, 6)?,
            branch: None,
        })
    }
}

impl Setup {
    pub fn new(backend: Backend, policy: ResolvedPolicy) -> Self {
        let (granted, values) = Default::default();
        Self {
            backend,
            policy,
            granted,
            values,
            revision: 1,
            build: 1,
            home: 1,
            history: false,
            had_git: false,
        }
    }

    /// The paths outside the workspace that commands can change, in a cell that has `granted` in all.
    pub fn writable(&self, granted: &Granted) -> Vec<HostPath> {
        self.policy.writable.iter().chain(granted.writable()).cloned().collect()
    }

    /// This setup, changed to build `other`. Its grants come along, so the backend must take them.
    pub fn changed_to(&self, other: Self) -> Result<Self> {
        if !self.granted.is_empty() {
            let next =
                "Keep the backend, or first revoke the workspace's grants, which `execctl grant list` shows.";
            let takes_grants = other.backend.require(Ability::LiveGrants);
            takes_grants.map_err(|error| Error { next: next.into(), ..error })?;
        }
        let differs = other.backend != self.backend || other.policy.to_proto() != self.policy.to_proto();
        let revision = self.revision + u64::from(differs);
        let (granted, history) = (self.granted.clone(), self.history || other.history);
        let had_git = self.had_git || other.had_git;
        let values = Values { of_grants: self.values.of_grants.clone(), ..other.values.clone() };
        Ok(Self { granted, revision, build: self.build, home: self.home, history, had_git, values, ..other })
    }

    /// The names of the secrets that have no value.
    pub fn missing_secrets(&self) -> BTreeSet<&str> {
        let of_policy = self.values.of_policy.missing(&self.policy.net.secrets);
        of_policy.chain(self.values.of_grants.missing(&self.granted.net.secrets)).collect()
    }
}

impl Store {
    async fn records(&self, condition: &str, params: impl Params) -> Result<Vec<Record>> {
        let select = "SELECT key, name, incarnation, named, running, owner, setup FROM workspaces";
        let mut records = self.rows(&format!("{select} WHERE {condition}"), params, Record::read).await?;
        for record in &mut records {
            if let Some(Unstored { variables, values }) = lock(&self.unstored).get(&record.key).cloned() {
                record.setup.policy.policy_env.extend(variables);
                record.setup.values = values;
            }
        }
        Ok(records)
    }

    /// The workspaces that may have something to start or to recover.
    pub async fn records_to_resume(&self) -> Result<Vec<Record>> {
        self.records("named OR key IN (SELECT scope FROM intents)", []).await
    }

    pub async fn record(&self, key: i64) -> Result<Option<Record>> {
        Ok(self.records("key = ?", [key]).await?.pop())
    }

    pub async fn record_named(&self, uid: u32, name: &str) -> Result<Option<Record>> {
        Ok(self.records("uid = ? AND name = ?", (uid, name)).await?.pop())
    }

    /// Up to two workspaces of this name, whoever owns them.
    pub async fn records_named(&self, name: &str) -> Result<Vec<Record>> {
        self.records("name = ? LIMIT 2", [name]).await
    }

    pub async fn record_on(&self, uid: u32, directory: &str) -> Result<Option<Record>> {
        Ok(self.records("uid = ? AND directory = ?", (uid, directory)).await?.pop())
    }

    /// The next few workspaces by owner and name: those of `uid`, or for root everyone's.
    pub async fn records_after(&self, uid: u32, (after_uid, after_name): (u32, &str)) -> Result<Vec<Record>> {
        let condition = "(uid, name) > (?, ?) AND (?3 = 0 OR uid = ?3) ORDER BY uid, name LIMIT ?4";
        self.records(condition, (after_uid, after_name, uid, RECORDS_PAGE)).await
    }

    /// The keys and names of the workspaces of `uid`, or for root of everyone.
    pub async fn workspace_names(&self, uid: u32) -> Result<Vec<(i64, String)>> {
        let sql = "SELECT key, name FROM workspaces WHERE ?1 IN (0, uid) ORDER BY uid, name";
        self.rows(sql, [uid], |row| row.try_into()).await
    }

    pub async fn owners(&self) -> Result<Vec<u32>> {
        self.rows("SELECT DISTINCT uid FROM workspaces", [], |row| row.get(0)).await
    }

    /// A user's unnamed workspaces, the last used first.
    pub async fn unnamed(&self, uid: u32) -> Result<Vec<Unnamed>> {
        let sql = "SELECT key, owner, setup -> '$.view.root', used_ms,
                          EXISTS (SELECT 1 FROM actions WHERE scope = key AND expires_ms IS NULL)
                   FROM workspaces WHERE uid = ? AND NOT named ORDER BY used_ms DESC";
        let read = |row: &Row| {
            let (owner, directory) = (from_json(row, 1)?, from_json(row, 2)?);
            Ok(Unnamed { key: row.get(0)?, owner, directory, used_ms: row.get(3)?, has_ids: row.get(4)? })
        };
        self.slowly(move |database| database.prepare(sql)?.query_map([uid], read)?.collect()).await
    }

    pub async fn count_records(&self, uid: u32) -> Result<usize> {
        let sql = "SELECT count(*) FROM workspaces WHERE uid = ?";
        self.read(|database| database.prepare_cached(sql)?.query_row([uid], |row| row.get(0))).await
    }

    /// Whether `uid`, or for root anyone, had a workspace of this name.
    pub async fn was_destroyed(&self, uid: u32, name: &str) -> Result<bool> {
        let sql = "SELECT 1 FROM destroyed WHERE (uid = ?1 OR ?1 = 0) AND name = ?2";
        let found = self.read(|database| database.query_row(sql, (uid, name), |_| Ok(())).optional()).await;
        Ok(found?.is_some())
    }
}

impl Change<'_> {
    pub fn save(&self, record: &Record) -> rusqlite::Result<()> {
        let Record { key, name, incarnation, owner, named, running, setup, .. } = record;
        let mut setup = setup.clone();
        let variables = if *named { BTreeMap::new() } else { std::mem::take(&mut setup.policy.policy_env) };
        match (Unstored { variables, values: setup.values.clone() }) {
            nothing if nothing == Unstored::default() => lock(&self.1.unstored).remove(key),
            unstored => lock(&self.1.unstored).insert(*key, unstored),
        };
        let sql = "INSERT INTO workspaces VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)
                   ON CONFLICT (key) DO UPDATE SET name = ?3, named = ?6, running = ?7, owner = ?8, setup = ?9";
        let (directory, owned_by, setup) = (setup.policy.root.to_string(), to_json(owner)?, to_json(&setup)?);
        let row = (key, owner.uid, name, incarnation, directory, named, running, owned_by, setup, now_ms());
        self.execute(sql, row)?;
        self.execute("UPDATE grants SET name = ?2 WHERE workspace = ?1 AND name != ?2", (key, name))
    }

    pub fn note_use(&self, key: i64) -> rusqlite::Result<()> {
        self.execute("UPDATE workspaces SET used_ms = ? WHERE key = ?", [now_ms(), key])
    }

    /// Forgets a workspace. Its ids go separately, as there may be many.
    pub fn destroy(&self, record: &Record) -> rusqlite::Result<()> {
        self.destroy_grants(record.key, record.owner.uid)?;
        lock(&self.1.unstored).remove(&record.key);
        self.execute("DELETE FROM frozen_layers WHERE base = ?", [record.key])?;
        self.execute("DELETE FROM workspaces WHERE key = ?", [record.key])?;
        self.execute("DELETE FROM intents WHERE scope = ?", [record.key])
    }

    /// Remembers that a name was destroyed, for whoever uses it next.
    pub fn mark_destroyed(&self, record: &Record) -> rusqlite::Result<()> {
        let row = (record.owner.uid, &record.name, now_ms());
        self.execute("INSERT OR REPLACE INTO destroyed VALUES (?, ?, ?)", row)
    }
}

/// Splits `UID/NAME`.
pub(crate) fn qualified(name: &str) -> Option<(u32, &str)> {
    name.split_once('/').and_then(|(uid, name)| Some((uid.parse().ok()?, name)))
}
