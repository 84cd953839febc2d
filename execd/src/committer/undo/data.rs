//! What each commit of a branch keeps so that it can be undone. docs/architecture.md has the format.

use std::fs::File;
use std::io::{self, Write as _};
use std::path::PathBuf;
use std::sync::Arc;

use execd_proto::{Code, Error, FileKind, Message, Reply, Result};
use execd_tree::path::{as_path, show, to_bytes};
use execd_tree::snapshot::{FileState, Origin, on_disk};
use execd_tree::{Root, clone_or_copy};
use rustix::fs::{self, AtFlags, Mode};

use crate::committer::apply::{Meter, Retime, Write};
use crate::committer::base::live::packed_refs;
use crate::committer::base::notes::Record;
use crate::committer::base::{Base, files};
use crate::committer::content::{self, Location, Reader};
use crate::committer::merge::Plan;
use crate::ledger::Ledger;

/// The most that one commit keeps of replaced and deleted files.
pub(in crate::committer) const MAX_BYTES: u64 = 1 << 30;
const LIST: &str = "list";
const MAGIC: &[u8] = b"execd undo 1\n";
const UNDONE_BY: &str = "undone-by";
const BY_HAND: &str = "Put the files back by hand, or from git.";

#[derive(Clone, PartialEq, prost::Message)]
pub(in crate::committer) struct List {
    /// The commit's id. The list is written before the commit lands, so it is valid only if the ledger has this id.
    #[prost(string, tag = "1")]
    id: String,
    /// A file's old content is saved under its index in this list.
    #[prost(message, repeated, tag = "2")]
    pub changes: Vec<Item>,
    #[prost(message, repeated, tag = "3")]
    pub retimes: Vec<Item>,
    /// How a partial commit moved the branch's base.
    #[prost(message, repeated, tag = "4")]
    pub moved: Vec<Item>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(in crate::committer) struct Item {
    #[prost(bytes, tag = "1")]
    pub path: Vec<u8>,
    #[prost(message, optional, tag = "2")]
    pub before: Option<FileState>,
    #[prost(message, optional, tag = "3")]
    pub after: Option<FileState>,
}

/// The directory of one commit's data.
pub(in crate::committer) struct UndoData {
    state_dir: Arc<Root>,
    /// How many commits of the branch lie before it.
    pub earlier: u32,
}

/// The error says why the commit cannot be undone.
type Kept<T> = std::result::Result<T, String>;

impl UndoData {
    fn all(state_dir: &Arc<Root>) -> impl Iterator<Item = Self> {
        let all = (0..).map(|earlier| Self { state_dir: state_dir.clone(), earlier });
        all.take_while(|it| it.state_dir.stat(&it.dir()).is_ok())
    }

    /// The place for a new commit's data.
    pub fn begin(state_dir: &Arc<Root>, ledger: &Ledger) -> Self {
        let earlier = Self::last(state_dir, ledger).map_or(0, |it| it.earlier + 1);
        Self { state_dir: state_dir.clone(), earlier }
    }

    /// That of the last commit that landed and was not undone. What a crash has left of others is deleted.
    pub fn last(state_dir: &Arc<Root>, ledger: &Ledger) -> Option<Self> {
        let has_landed = |id: &str| match ledger.recall(id) {
            Ok(reply) => reply.and_then(|it| Reply::decode(it).ok()).is_some_and(|it| it.error().is_none()),
            Err(error) => error.is(Code::IdExpired),
        };
        Self::all(state_dir).collect::<Vec<_>>().into_iter().rfind(|it| {
            let is_spent = match it.list() {
                Ok(list) => {
                    ledger.recall(&list.id) == Ok(None) || it.undone_by().is_some_and(|id| has_landed(&id))
                }
                Err(error) => error.is(Code::NotFound),
            };
            if is_spent {
                it.discard();
            }
            !is_spent
        })
    }

    /// The fingerprints of all contents that an undo may need from the store.
    pub fn contents(state_dir: &Arc<Root>) -> Vec<Vec<u8>> {
        let items =
            Self::all(state_dir).flat_map(|it| it.list()).flat_map(|it| [it.changes, it.moved].concat());
        items.flat_map(|it| [it.before, it.after]).flatten().map(|it| it.content).collect()
    }

    fn dir(&self) -> PathBuf {
        if self.earlier == 0 { "undo".into() } else { format!("undo.{}", self.earlier).into() }
    }

    /// Where the old content of the list's change at `index` is.
    pub fn old_file(&self, index: usize) -> Location {
        (self.state_dir.clone(), self.dir().join(index.to_string()))
    }

    /// Copies the files that a commit will replace or delete, and says what each path held.
    pub fn gather(&self, base: &Base, plan: &Plan, writes: &[Write], meter: &Meter) -> Kept<Vec<Item>> {
        let workspace = &*base.view.workspace;
        let mut found: Vec<_> = writes.iter().map(|it| (it.path.clone(), it.found)).collect();
        // A ref that has no file of its own yet has its old value there.
        if !plan.git.writes.is_empty() && found.iter().all(|it| it.0 != packed_refs()) {
            found.push((packed_refs(), workspace.stat(&packed_refs()).ok()));
        }
        let files = found.iter().filter_map(|it| it.1).filter(|old| old.kind == FileKind::File);
        let bytes = files.fold(0, |sum: u64, old| sum.saturating_add(on_disk(old.size)));
        if bytes > MAX_BYTES {
            return Err(format!("it replaces or deletes {bytes} bytes, and at most {MAX_BYTES} are kept"));
        }
        fs::mkdirat(&self.state_dir, self.dir(), Mode::RWXU).map_err(cannot_store)?;
        let keep = |(index, (path, old)): (usize, (PathBuf, Option<_>))| {
            let mut before = old.filter(crate::committer::capture::touched::is_kept).map(FileState::from);
            if let Some(old) = before.as_mut().filter(|it| it.is_file()) {
                let file = workspace
                    .open_to_read(&path)
                    .map_err(|_| format!("{} could not be read", show(&path)))?;
                let copy = self.create(&index.to_string()).map_err(cannot_store)?;
                let hash = clone_or_copy(&file, old.size, &copy).map_err(cannot_store)?;
                old.content = content::of_copy(&copy, &path, old.size, hash);
            }
            before.iter_mut().for_each(|old| Reader::default().fill(workspace, &path, old));
            let mut after = before.clone();
            match (writes.get(index), &mut after) {
                (Some(write), _) if write.new.is_none() => meter.count(),
                (None, Some(same)) => {
                    content::keep(&base.store, &path, &self.old_file(index), same).map_err(cannot_store)?
                }
                _ => {}
            }
            Ok(Item { path: to_bytes(&path), before, after })
        };
        found.into_iter().enumerate().map(keep).collect()
    }

    /// Writes the list. `writes` must already describe each copy that the commit will put in place.
    pub fn store(
        &self,
        base: &Base,
        id: &str,
        mut changes: Vec<Item>,
        writes: &[Write],
        retimes: &[Retime],
        moved: &[Record],
    ) -> Kept<()> {
        changes.iter_mut().zip(writes).for_each(|(item, write)| item.after.clone_from(&write.new));
        let retime = |it: &Retime| Item {
            path: to_bytes(&it.path),
            before: Some(it.found.into()),
            after: Some(FileState { modified_ns: it.modified_ns, ..it.found.into() }),
        };
        let moved = moved.iter().filter(|it| !it.complete).map(|Record { path, was, .. }| {
            // An entry of no type stands for an unknown base.
            let before = match base.get(as_path(path)) {
                Ok(Some(Origin::Absent)) => None,
                Ok(Some(Origin::Was(was))) => Some(was),
                _ => Some(FileState::default()),
            };
            Item { path: path.clone(), before, after: was.clone() }
        });
        let list = List {
            id: id.into(),
            changes,
            retimes: retimes.iter().map(retime).collect(),
            moved: moved.collect(),
        };
        let bytes = [MAGIC, &list.encode_to_vec()].concat();
        self.create(LIST).and_then(|mut file| file.write_all(&bytes)).map_err(cannot_store)
    }

    pub fn list(&self) -> Result<List> {
        let stored = self
            .state_dir
            .read(&self.dir().join(LIST), u64::MAX)
            .filter(|it| !it.is_empty())
            .ok_or_else(nothing_kept)?;
        stored.strip_prefix(MAGIC).and_then(|list| List::decode(list).ok()).ok_or_else(|| {
            Error::new(
                Code::Unsupported,
                "what was kept of this commit is damaged, or of another version",
                BY_HAND,
            )
        })
    }

    /// Says which undo is about to spend this, so that a crash right after it cannot leave it to be undone again.
    pub fn spend_by(&self, id: &str) -> io::Result<()> {
        let _ = fs::unlinkat(&self.state_dir, self.dir().join(UNDONE_BY), AtFlags::empty());
        Ok(fs::symlinkat(id, &self.state_dir, self.dir().join(UNDONE_BY))?)
    }

    fn undone_by(&self) -> Option<String> {
        String::from_utf8(self.state_dir.read_link(&self.dir().join(UNDONE_BY)).ok()?).ok()
    }

    pub fn discard(&self) {
        // The list goes first, so that it never names a file that is gone.
        let files = self.state_dir.children(&self.dir()).unwrap_or_default();
        for path in [self.dir().join(LIST)].into_iter().chain(files) {
            let _ = fs::unlinkat(&self.state_dir, &path, AtFlags::empty());
        }
        let _ = fs::unlinkat(&self.state_dir, self.dir(), AtFlags::REMOVEDIR);
    }

    /// For a commit that cannot be undone. An undo must not take an earlier one back in its place.
    pub fn discard_all(&self) {
        Self::all(&self.state_dir).collect::<Vec<_>>().iter().rev().for_each(Self::discard);
    }

    fn create(&self, name: &str) -> io::Result<File> {
        files::create(&self.state_dir, self.dir().join(name))
    }
}

pub(in crate::committer) fn nothing_kept() -> Error {
    Error::new(Code::NotFound, "nothing is kept with which to undo a commit of this branch", BY_HAND)
}

fn cannot_store(error: impl Into<io::Error>) -> String {
    format!("the old files could not be kept: {}", error.into())
}
