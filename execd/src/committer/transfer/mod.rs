//! The `export_branch` and `import_branch` actions, which carry a branch's work to another checkout.
//!
//! An `export` captures the branch, and writes the deltas that `scope` lets cross as a `stream`. An `import` reads them
//! back, merges them into a new branch, and applies that plan there. Git's state crosses by value, as a `Bundle`. Both
//! sides name what crossed in a `manifest`.

mod export;
mod import;
mod manifest;
mod scope;
mod stream;

use std::collections::VecDeque;
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use execd_proto::*;
use execd_tree::data::read_range;
use execd_tree::parallel::lock;

pub(super) use self::manifest::MAX_LIST_BYTES;
pub use self::stream::{MAX_STREAM, check_stream};
use super::apply::retry_races;
use super::base::cannot_use;
use super::service::Committer;
use crate::context::blocking;

/// Where the host puts the stream to import, in the committer's directory.
pub const STREAM_NAME: &str = "stream";
pub(super) const MAX_EXPORTS: usize = 4;
pub(super) const EXPORT_IDLE: Duration = Duration::from_secs(600);

/// The streams that have pages left to read, oldest first.
#[derive(Default)]
pub(super) struct Exports(Mutex<VecDeque<Export>>);

struct Export {
    token: String,
    file: Arc<File>,
    used: Instant,
}

pub(super) async fn export(committer: Arc<Committer>, request: ExportBranch) -> Result<ExportResult> {
    let (token, file, offset, manifest) = if request.cursor.is_empty() {
        let made = committer.with_state(move |state| retry_races(|| export::export(state, &request)));
        let (file, manifest) = made.await?;
        (fresh_id(), Arc::new(file), 0, Some(manifest))
    } else {
        let (token, offset) = request.cursor.split_once(':').ok_or_else(stale_cursor)?;
        let offset = offset.parse().ok().filter(|it| *it <= MAX_STREAM).ok_or_else(stale_cursor)?;
        (token.into(), committer.exports.find(token).ok_or_else(stale_cursor)?, offset, None)
    };
    let (room, read) = (MAX_PAYLOAD - manifest.as_ref().map_or(0, Message::encoded_len), file.clone());
    let data =
        blocking(move || read_range(&read, offset, room as u64).map_err(cannot_use("read the stream")));
    let data = data.await?;
    let mut cursor = format!("{token}:{}", offset + room as u64);
    if data.len() < room {
        lock(&committer.exports.0).retain(|it| it.token != token);
        cursor.clear();
    } else if manifest.is_some() {
        committer.exports.keep(Export { token: token.clone(), file, used: Instant::now() });
        tokio::spawn(async move { committer.exports.expire(&token).await });
    }
    Ok(ExportResult { data: data.into(), cursor, manifest })
}

/// The branch is not yet recorded, and the host throws it away unless this succeeds.
pub(super) async fn import(committer: Arc<Committer>, request: ImportBranch) -> Result<ImportResult> {
    committer.with_state(move |state| import::import(state, &request.checksum)).await
}

impl Exports {
    fn keep(&self, export: Export) {
        let mut all = lock(&self.0);
        if all.len() == MAX_EXPORTS {
            all.pop_front();
        }
        all.push_back(export);
    }

    fn find(&self, token: &str) -> Option<Arc<File>> {
        let mut all = lock(&self.0);
        let export = all.iter_mut().find(|it| it.token == token)?;
        export.used = Instant::now();
        Some(export.file.clone())
    }

    /// Frees the disk of a stream whose reader has gone.
    async fn expire(&self, token: &str) {
        let due = || lock(&self.0).iter().find(|it| it.token == token).map(|it| it.used + EXPORT_IDLE);
        while let Some(due) = due().filter(|it| *it > Instant::now()) {
            tokio::time::sleep_until(due.into()).await;
        }
        lock(&self.0).retain(|it| it.token != token);
    }
}

fn stale_cursor() -> Error {
    Error::new(
        Code::Conflict,
        "the stream that this cursor is in is no longer kept",
        "Export the branch again.",
    )
}
