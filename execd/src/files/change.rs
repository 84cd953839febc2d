//! The lock that an action holds while it changes files. It resolves paths, checks preconditions, and commits a
//! transaction with its reply as the receipt.
//!
//! There is one lock for the whole workspace, granted in order of arrival. A lock for each path would not do: a rename
//! of a directory or a new symlink changes which file another action's path names.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use execd_proto::precondition::Require;
use execd_proto::{Call, Code, FileKind, Precondition, Result};
use execd_tree::data::{MAX_FILE, hash_file, read_range};
use execd_tree::errors::{WithErrno, changed_meanwhile, not_a_file, os_error, path_error, too_large};
use execd_tree::path::show;
use execd_tree::{Entry, Follow, Journal, Report, Root, Transaction};
use rustix::io::Errno;
use tokio::sync::OwnedMutexGuard;

use super::{Files, INLINE_BYTES, parse_hash};
use crate::context::{Context, blocking};

/// Keeps every other change waiting until it is dropped. It can be moved into [`blocking`].
pub(crate) struct Change {
    cx: Context<Files>,
    journal: OwnedMutexGuard<Journal>,
}

impl Change {
    /// Waits for the lock. Take an action's content first, so that its upload cannot expire meanwhile.
    pub async fn begin(cx: &Context<Files>) -> Result<Self> {
        let mut journal = cx.shared.journal.clone().lock_owned().await;
        cx.shared.drop_forgotten(&mut journal);
        if journal.wants_compaction() {
            journal = blocking(move || {
                journal.compact();
                Ok(journal)
            })
            .await?;
        }
        Ok(Self { cx: cx.clone(), journal })
    }

    /// Runs `work` on the event loop if it handles few `bytes`, and otherwise on a blocking thread.
    pub async fn run<T: Send + 'static>(
        self,
        bytes: u64,
        work: impl FnOnce(Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if bytes <= INLINE_BYTES { work(self) } else { blocking(|| work(self)).await }
    }

    pub fn root(&self) -> &Arc<Root> {
        &self.cx.root
    }

    /// The root's real, absolute path.
    pub fn root_path(&self) -> &[u8] {
        self.cx.shared.monitor.path.as_os_str().as_encoded_bytes()
    }

    /// Resolves a path that is to be changed.
    pub fn resolve(&self, path: &Path, follow: Follow) -> Result<Entry> {
        let entry = self.root().resolve(path, follow)?;
        self.root().check_writable(&entry.path).map(|()| entry)
    }

    /// The cost in bytes of changing an entry, for [`Self::run`]. Hashing and freeing a file both take time by its
    /// size. A file with an open writer costs the most, since the commit may wait for it.
    pub fn weigh(&self, entry: &Entry) -> u64 {
        let is_written = || self.root().is_being_written(&entry.path);
        entry
            .found
            .map_or(0, |meta| if meta.kind == FileKind::File && is_written() { u64::MAX } else { meta.size })
    }

    /// The content of the regular file that an entry found, unless it has more than `limit` bytes.
    pub fn read(&self, entry: &Entry, limit: u64) -> Result<Bytes> {
        let (file, size) = self.open(entry, limit)?;
        read_range(&file, 0, size).map(Bytes::from).map_err(|error| os_error("read", &entry.path, error))
    }

    /// Refuses with `conflict` unless the precondition holds. This may read the whole file.
    pub fn require(&self, entry: &Entry, only_if: Option<&Precondition>) -> Result<()> {
        let stale = |what: &str, next: &str| {
            path_error(Code::Conflict, &entry.path, format_args!("{} {what}", show(&entry.path)), next)
        };
        match only_if.and_then(|it| it.require.as_ref()) {
            Some(Require::Absent(true)) if entry.found.is_some() => {
                Err(stale("already exists", "Look at what is there, or choose another path.")
                    .with_errno(Errno::EXIST))
            }
            Some(Require::Hash(wanted)) => {
                let wanted = parse_hash(wanted)?;
                if entry.found.is_none_or(|meta| meta.kind != FileKind::File) {
                    let next = "Use `stat` to see what is there.";
                    return Err(stale("is gone, or is not a regular file", next));
                }
                let (file, size) = self.open(entry, MAX_FILE)?;
                let hash = hash_file(&file, size).map_err(|error| os_error("read", &entry.path, error))?;
                let next = "Read it again, and base the change on what it holds now.";
                if hash == wanted {
                    Ok(())
                } else {
                    Err(stale("has changed", next).with_detail("hash", hash))
                }
            }
            _ => Ok(()),
        }
    }

    fn open(&self, entry: &Entry, limit: u64) -> Result<(std::fs::File, u64)> {
        let path = &entry.path;
        let found = entry.found.ok_or_else(|| os_error("read", path, Errno::NOENT))?;
        if found.kind != FileKind::File {
            return Err(not_a_file(path, found.kind));
        }
        if found.size > limit {
            return Err(too_large(path, found.size, limit));
        }
        let (file, meta) = self.root().open_file(path)?;
        if meta.version() == found.version() { Ok((file, meta.size)) } else { Err(changed_meanwhile(path)) }
    }

    /// Commits, and returns what `result` makes of the report. If the change lands, the journal keeps that result.
    pub fn commit<C: Call<Result: Clone>>(
        &mut self,
        transaction: Transaction,
        result: impl FnOnce(&Report) -> C::Result,
    ) -> Result<C::Result> {
        self.try_commit::<C>(transaction, |report| Ok(result(report)))
    }

    /// The same, but `result` may still refuse. By then all is staged, and nothing shows yet.
    pub fn try_commit<C: Call<Result: Clone>>(
        &mut self,
        mut transaction: Transaction,
        result: impl FnOnce(&Report) -> Result<C::Result>,
    ) -> Result<C::Result> {
        transaction.set_umask(self.cx.umask);
        transaction.commit(&self.cx.root, &mut self.journal, |report| {
            let result = result(report)?;
            self.cx.receipt::<C>(&result).map(|receipt| (result, receipt))
        })
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        self.cx.shared.drop_forgotten(&mut self.journal);
    }
}
