//! The audit record: one sequence of who did what, and how it ended. It outlives the workspaces in it.

use std::borrow::Cow;
use std::time::{SystemTime, UNIX_EPOCH};

use execd_proto::{
    Action, Exec, ExecResult, LogEntry, LogResult, Outcome, Reply, Result, RunHeld, Workspace,
};
use rusqlite::Row;

use super::{Change, Record, Store};

pub(crate) const AUDIT_DAYS: i64 = 90;
/// Entries looked at for one page. Even the longest fit a frame.
const PAGE: u64 = 128;
const MAX_TEXT: usize = 256;
/// Expired entries are dropped once in this many new ones.
const PRUNE_EVERY: i64 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// May do all that its uid could do itself.
    Operator,
    /// May act in one workspace.
    Agent,
    /// The host, by itself.
    Host,
}

/// Who asked for an action, as the audit record has it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Who {
    pub uid: u32,
    pub role: Role,
}

impl Who {
    pub fn host() -> Self {
        Self { uid: rustix::process::geteuid().as_raw(), role: Role::Host }
    }

    /// Whether what belongs to `owner` is theirs to see and drive.
    pub fn reaches(&self, owner: u32) -> bool {
        self.uid == 0 || self.uid == owner
    }
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Operator => "operator",
            Self::Agent => "agent",
            Self::Host => "host",
        }
    }
}

/// What is known of an action before it ends.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub who: Who,
    pub owner: u32,
    pub workspace: String,
    pub revision: u64,
    pub id: String,
    pub action: String,
    pub subject: String,
}

impl Entry {
    /// The entry for an action that is not yet tied to a workspace.
    pub fn new(who: Who, id: &str, action: &str, subject: &str) -> Self {
        let (id, action, subject) = (id.into(), action.into(), clip(subject).into());
        Self { who, owner: who.uid, workspace: String::new(), revision: 0, id, action, subject }
    }

    pub fn within(self, Workspace { owner, name, policy_revision, .. }: &Workspace) -> Self {
        Self { owner: *owner, workspace: name.clone(), revision: *policy_revision, ..self }
    }

    pub fn on(self, record: &Record) -> Self {
        let branch = record.branch.as_ref().map_or(String::new(), |branch| format!("@{}", branch.name));
        let workspace = record.name.clone() + &branch;
        Self { owner: record.owner.uid, workspace, revision: record.setup.revision, ..self }
    }
}

fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT)]
}

/// What an action names. Arguments are left out, as they may hold contents or secrets.
pub(crate) fn subject(action: &Action) -> Cow<'_, str> {
    Cow::Borrowed(match action {
        Action::Exec(exec) | Action::RunHeld(RunHeld { exec: Some(exec), .. }) => return program(exec),
        Action::Write(it) => &it.path,
        Action::Edit(it) => it.edits.first().map_or("", |first| &first.path),
        Action::Mkdir(it) => &it.path,
        Action::Remove(it) => &it.path,
        Action::Rename(it) => &it.from,
        Action::Copy(it) => &it.to,
        Action::Git(it) => it.args.first().filter(|arg| !arg.starts_with('-')).map_or("", |verb| verb),
        Action::Input(it) => &it.command,
        Action::Signal(it) => &it.command,
        Action::Kill(it) => &it.command,
        Action::Checkpoint(it) => &it.name,
        Action::Rewind(it) => &it.point,
        Action::DropHistory(it) => &it.path,
        Action::SetHistory(it) if it.on => "on",
        Action::SetHistory(_) => "off",
        Action::Create(it) => &it.directory,
        Action::CreateBranch(it) => &it.name,
        Action::UpdateBranch(it) => &it.name,
        Action::ExportBranch(it) => &it.name,
        Action::ImportBranch(it) => &it.name,
        Action::RemoveImage(it) => &it.name,
        Action::AllowGrant(it) => &it.request,
        Action::DenyGrant(it) => &it.request,
        Action::RevokeGrant(it) => &it.request,
        _ => "",
    })
}

/// A command's program. Of a shell's line it has the first word too.
fn program(exec: &Exec) -> Cow<'_, str> {
    let is_shell = |program: &str| matches!(program.rsplit('/').next(), Some("sh" | "bash" | "dash" | "zsh"));
    match &exec.argv[..] {
        [] => format!("sh -c {}", first_word(&exec.shell)).into(),
        [shell, flag, line, ..] if is_shell(shell) && matches!(&**flag, "-c" | "-lc" | "-ec") => {
            format!("{} {flag} {}", clip(shell), first_word(line)).into()
        }
        [program, ..] => program.into(),
    }
}

/// What a shell's line begins with, after any assignments. If one is quoted its end is not known, and its name is given.
fn first_word(line: &str) -> &str {
    let is_plain = |it: char| it.is_alphanumeric() || "_-+./".contains(it);
    for word in line.split_whitespace().map(|it| it.trim_start_matches(['(', '{', '!', '"', '\''])) {
        let (start, rest) = word.split_at(word.find(|it| !is_plain(it)).unwrap_or(word.len()));
        match rest.strip_prefix('=') {
            Some(value) if value.contains(['"', '\'', '\\', '`', '(', '{']) => {
                return clip(&word[..=start.len()]);
            }
            None if !word.is_empty() => return clip(start),
            _ => {}
        }
    }
    ""
}

pub(super) fn ending(reply: &Reply) -> String {
    match &reply.result {
        Some(Outcome::Error(error)) => format!("error {}", error.code),
        Some(
            Outcome::Exec(ExecResult { ending, .. })
            | Outcome::Git(ExecResult { ending, .. })
            | Outcome::RunHeld(ExecResult { ending, .. }),
        ) => ending.as_ref().map_or("detached".into(), ToString::to_string),
        _ => "ok".into(),
    }
}

pub(crate) fn now_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

/// Matches expired entries. The newest always stays, so that no sequence number is used twice.
pub(super) const EXPIRED: &str = "time_ms < ?1 AND sequence < (SELECT max(sequence) FROM audit)";

pub(super) fn expiry() -> i64 {
    now_ms() - AUDIT_DAYS * 86_400_000
}

impl Change<'_> {
    pub fn audit(&self, entry: &Entry, ending: &str) -> rusqlite::Result<()> {
        let Entry { who, owner, workspace, revision, id, action, subject } = entry;
        let (role, workspace, ending) = (who.role.name(), clip(workspace), clip(ending));
        let row = (now_ms(), who.uid, role, owner, workspace, revision, id, action, subject, ending);
        let sql = "INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        let sequence = self.0.prepare_cached(sql)?.insert(row)?;
        if sequence % PRUNE_EVERY == 0 {
            let sql = format!(
                "DELETE FROM audit WHERE sequence < (SELECT min(sequence) FROM audit) + ?2 AND {EXPIRED}"
            );
            self.0.execute(&sql, [expiry(), 2 * PRUNE_EVERY])?;
        }
        Ok(())
    }
}

impl Store {
    /// The entries after `after` that `who` may see, of workspaces called `name` unless that is empty.
    pub async fn log(&self, who: Who, after: u64, name: &str) -> Result<LogResult> {
        let sql = "SELECT * FROM audit WHERE sequence > ? ORDER BY sequence LIMIT ?";
        let mut entries = self.rows(sql, [after.min(i64::MAX as u64), PAGE], read_entry).await?;
        let (cursor, more) =
            (entries.last().map_or(after, |last| last.sequence), entries.len() as u64 == PAGE);
        let (owner, name) = super::qualified(name).map_or((None, name), |(uid, name)| (Some(uid), name));
        entries.retain(|entry| who.reaches(entry.owner) && owner.is_none_or(|uid| uid == entry.owner));
        entries.retain(|entry| name.is_empty() || entry.workspace.split('@').next() == Some(name));
        Ok(LogResult { entries, cursor, more })
    }
}

fn read_entry(row: &Row) -> rusqlite::Result<LogEntry> {
    Ok(LogEntry {
        sequence: row.get("sequence")?,
        time_ms: row.get("time_ms")?,
        uid: row.get("uid")?,
        role: row.get("role")?,
        owner: row.get("owner")?,
        workspace: row.get("workspace")?,
        policy_revision: row.get("revision")?,
        id: row.get("id")?,
        action: row.get("action")?,
        subject: row.get("subject")?,
        ending: row.get("ending")?,
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_line_gives_its_first_word_and_no_value() {
        for (line, wanted) in [
            ("git push origin", "git"),
            ("  ./x.sh; ls", "./x.sh"),
            ("( cd a && make )", "cd"),
            ("TOKEN=hush B=1 curl -u hush", "curl"),
            ("TOKEN='hush hush' curl", "TOKEN="),
            ("TOKEN=$(echo hush) curl", "TOKEN="),
            ("TOKEN=a\\ hush curl", "TOKEN="),
            ("", ""),
        ] {
            assert_eq!(super::first_word(line), wanted, "{line}");
        }
    }
}
