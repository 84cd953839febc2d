//! Which branches exist, and what has been decided about each.

use std::path::Path;

use execd_policy::{HostPath, Restrictions};
use execd_proto::{Branch, BranchState, Limits, Result, fresh_id};
use rusqlite::{Params, Row, params};

use super::{Change, Frozen, Operation, Store, from_json, to_json};

/// The paths ride beside a full page of changes. Past this many bytes, a directory that holds them stands for all.
const MAX_NOT_HELD: usize = 4096;
/// How many branches one query for a list gives.
pub(crate) const BRANCHES_PAGE: usize = 256;
/// The opposite of [`BranchRecord::is_decided`], spelt as the index has it.
pub(super) const UNDECIDED: &str = "state NOT IN (3, 4, 6)";

#[derive(Clone, Debug, Default)]
pub(crate) struct BranchRecord {
    /// Names its folder and its ids, as a workspace's key does.
    pub key: i64,
    /// Its workspace's key.
    pub base: i64,
    pub name: String,
    pub incarnation: String,
    pub created_ms: i64,
    pub state: BranchState,
    /// Present while a commit, undo or update is under way.
    pub deciding: Option<Deciding>,
    /// Covers every path outside the workspace that its commands could ever write.
    pub not_held: Vec<HostPath>,
    /// Those of the policy that it was made with. They hold whatever policy follows.
    pub restrictions: Restrictions,
    /// Absent if it lies on the live directory alone, as that of a one-shot run does.
    pub frozen: Option<Frozen>,
    /// Why it lacked some of the workspace's changes at its last action.
    pub behind: String,
    /// Its layers are on disk, so an undo can open it again.
    pub has_work: bool,
    /// Its committer can take a commit back.
    pub has_commit: bool,
    /// Greater for a later commit or abort in its workspace.
    pub decision: i64,
    /// What it keeps on disk, once it is decided and measured.
    pub bytes: Option<u64>,
    /// If it is a fork: `BRANCH` or `BRANCH@POINT`.
    pub forked_from: String,
    /// These bound its commands alone, within what they share with the workspace's.
    pub own_limits: Limits,
}

/// A commit, undo or update that the committer may have begun.
#[derive(Clone, Debug)]
pub(crate) struct Deciding {
    /// The id under which the committer knows it.
    pub id: String,
    pub operation: Operation,
    /// The branch was open before. It is again if this fails.
    pub was_open: bool,
}

impl BranchRecord {
    pub fn new(base: i64, name: String, frozen: Option<Frozen>) -> Self {
        let (key, incarnation, created_ms) = (super::fresh_key(), fresh_id(), super::now_ms());
        let state = BranchState::Creating;
        Self { key, base, name, incarnation, created_ms, state, frozen, has_work: true, ..Self::default() }
    }

    /// The same, once its commands can also write these paths. `None` if that is nothing new.
    pub fn also_writing(&self, paths: &[HostPath]) -> Option<Self> {
        let is_new = |path: &&HostPath| !self.not_held.iter().any(|known| path.starts_with(known));
        paths.iter().find(is_new)?;
        let mut not_held: Vec<_> = self.not_held.iter().chain(paths.iter().filter(is_new)).cloned().collect();
        if not_held.iter().map(|path| path.to_string().len() + 4).sum::<usize>() > MAX_NOT_HELD {
            let holds_all =
                |dir: &&Path| dir.as_os_str().len() < 256 && not_held.iter().all(|it| it.starts_with(dir));
            not_held = Vec::from_iter(not_held[0].ancestors().find(holds_all).map(HostPath::from));
        }
        Some(Self { not_held, ..self.clone() })
    }

    /// The branch as its record alone tells it.
    pub fn describe(&self) -> Branch {
        Branch {
            image: self.restrictions.image.as_ref().map(|it| it.name.clone()).unwrap_or_default(),
            name: self.name.clone(),
            incarnation: self.incarnation.clone(),
            state: self.state.into(),
            created_ms: self.created_ms,
            not_held: self.not_held.iter().map(ToString::to_string).collect(),
            pinned: self.is_pinned(),
            behind: self.behind.clone(),
            forked_from: self.forked_from.clone(),
            ..Branch::default()
        }
    }

    /// Whether nothing would be lost with it but the chance to undo.
    pub fn is_decided(&self) -> bool {
        matches!(self.state, BranchState::Committed | BranchState::Aborted | BranchState::Undone)
    }

    /// Whether `undo` has a decision of it to take back.
    pub fn can_undo(&self) -> bool {
        if self.state == BranchState::Aborted { self.has_work } else { self.has_commit }
    }

    pub fn is_pinned(&self) -> bool {
        self.frozen.as_ref().is_some_and(|frozen| frozen.pinned)
    }

    pub fn is_fork(&self) -> bool {
        !self.forked_from.is_empty()
    }

    /// The frozen layers that it needs.
    pub fn layers(&self) -> impl Iterator<Item = &str> {
        self.frozen.iter().filter(|_| self.has_work).flat_map(Frozen::layers)
    }

    fn read(row: &Row) -> rusqlite::Result<Self> {
        let state: i32 = row.get(5)?;
        Ok(Self {
            key: row.get(0)?,
            base: row.get(1)?,
            name: row.get(2)?,
            incarnation: row.get(3)?,
            created_ms: row.get(4)?,
            state: state.try_into().map_err(|_| rusqlite::Error::IntegralValueOutOfRange(5, state.into()))?,
            deciding: from_json(row, 6)?,
            not_held: from_json(row, 7)?,
            restrictions: from_json(row, 8)?,
            frozen: from_json(row, 9)?,
            behind: row.get(10)?,
            has_work: row.get(11)?,
            has_commit: row.get(12)?,
            decision: row.get(13)?,
            bytes: row.get(14)?,
            forked_from: row.get(15)?,
            own_limits: from_json(row, 16)?,
        })
    }
}

impl Store {
    async fn branches_where(&self, condition: &str, params: impl Params) -> Result<Vec<BranchRecord>> {
        let sql = format!("SELECT * FROM branches WHERE {condition} ORDER BY created_ms, name");
        self.rows(&sql, params, BranchRecord::read).await
    }

    /// A workspace's branches, oldest first.
    pub async fn branches(&self, base: i64) -> Result<Vec<BranchRecord>> {
        self.branches_where("base = ?", [base]).await
    }

    pub async fn decided_branches(&self, base: i64) -> Result<Vec<BranchRecord>> {
        self.branches_where(&format!("base = ? AND NOT {UNDECIDED}"), [base]).await
    }

    /// Those with a commit, undo or update under way.
    pub async fn deciding_branches(&self, base: i64) -> Result<Vec<BranchRecord>> {
        self.branches_where("base = ? AND deciding != 'null'", [base]).await
    }

    /// The next few by age, name and key: the undecided ones, or `all`.
    pub async fn branches_after(
        &self,
        base: i64,
        all: bool,
        (created_ms, name, key): (i64, &str, i64),
    ) -> Result<Vec<BranchRecord>> {
        let sql = format!(
            "SELECT * FROM branches WHERE base = ? AND (? OR {UNDECIDED}) AND (created_ms, name, key) > (?, ?, ?)
             ORDER BY created_ms, name, key LIMIT {BRANCHES_PAGE}"
        );
        self.rows(&sql, (base, all, created_ms, name, key), BranchRecord::read).await
    }

    /// How many are undecided, and whether one of those has this name.
    pub async fn count_undecided(&self, base: i64, name: &str) -> Result<(usize, bool)> {
        let sql =
            format!("SELECT count(*), total(name = ?2) > 0 FROM branches WHERE base = ?1 AND {UNDECIDED}");
        self.read(|database| database.prepare_cached(&sql)?.query_row((base, name), |row| row.try_into()))
            .await
    }

    /// All that have had this name. The last is the one that it leads to: the undecided one, or the last decided.
    pub async fn namesakes(&self, base: i64, name: &str) -> Result<Vec<BranchRecord>> {
        let mut branches = self.branches_where("base = ? AND name = ?", (base, name)).await?;
        // One whose undo is under way may yet come back under another name.
        branches.sort_by_key(|it| (!it.is_decided(), it.state != BranchState::Undoing, it.decision));
        Ok(branches)
    }

    pub async fn branch(&self, base: i64, name: &str) -> Result<Option<BranchRecord>> {
        Ok(self.namesakes(base, name).await?.pop())
    }

    /// The number for a workspace's next decision.
    pub async fn next_decision(&self, base: i64) -> Result<i64> {
        let sql = "SELECT coalesce(max(decision), 0) + 1 FROM branches WHERE base = ?";
        self.read(|database| database.prepare_cached(sql)?.query_row([base], |row| row.get(0))).await
    }

    /// The branches that may have something to recover.
    pub async fn branches_to_resume(&self) -> Result<Vec<BranchRecord>> {
        self.branches_where("deciding != 'null' OR key IN (SELECT scope FROM intents)", []).await
    }

    /// Whether a workspace or a branch has this key.
    pub async fn has_key(&self, key: i64) -> Result<bool> {
        Ok(self.record(key).await?.is_some() || !self.branches_where("key = ?", [key]).await?.is_empty())
    }
}

impl Change<'_> {
    pub fn save_branch(&self, branch: &BranchRecord) -> rusqlite::Result<()> {
        let BranchRecord { key, base, name, incarnation, created_ms, behind, .. } = branch;
        let BranchRecord { has_work, has_commit, decision, forked_from, .. } = branch;
        let (state, deciding, frozen) =
            (branch.state as i32, to_json(&branch.deciding)?, to_json(&branch.frozen)?);
        let (not_held, restrictions) = (to_json(&branch.not_held)?, to_json(&branch.restrictions)?);
        let sql = "INSERT INTO branches VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, NULL,
                                                ?15, ?16)
                   ON CONFLICT (key) DO UPDATE SET name = ?3, state = ?6, deciding = ?7, not_held = ?8, behind = ?11,
                                                   has_work = ?12, has_commit = ?13, decision = ?14, bytes = NULL";
        self.execute(
            sql,
            params![
                key,
                base,
                name,
                incarnation,
                created_ms,
                state,
                deciding,
                not_held,
                restrictions,
                frozen,
                behind,
                has_work,
                has_commit,
                decision,
                forked_from,
                to_json(&branch.own_limits)?
            ],
        )
    }

    /// Does nothing if the branch has been decided again since it was read.
    pub fn note_branch_size(&self, branch: &BranchRecord, bytes: u64) -> rusqlite::Result<()> {
        let sql = "UPDATE branches SET bytes = ? WHERE key = ? AND decision = ?";
        self.execute(sql, (bytes, branch.key, branch.decision))
    }

    pub fn forget_branch(&self, key: i64) -> rusqlite::Result<()> {
        self.execute("DELETE FROM intents WHERE scope = ?", [key])?;
        self.execute("DELETE FROM branches WHERE key = ?", [key])
    }
}
