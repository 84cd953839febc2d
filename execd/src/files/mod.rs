//! Reading and changing files.
//!
//! [`root`] resolves paths, [`transaction`] changes what they name, and [`change`] ties a transaction to the
//! request that asked for it.

pub(crate) mod change;
pub(crate) mod data;
pub(crate) mod errors;
mod lease;
pub(crate) mod path;
mod read;
pub(crate) mod root;
mod stepwise;
pub(crate) mod transaction;
pub(crate) mod umask;
mod uploads;
mod write;

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Mutex};

use execd_proto::content::Source;
use execd_proto::{Content, Result};

use self::data::Data;
pub(crate) use self::read::{read, stat};
use self::root::{Meta, Root};
use self::transaction::Journal;
use self::uploads::Uploads;
pub(crate) use self::uploads::upload;
pub(crate) use self::write::{mkdir, remove, rename, write};
use crate::ledger::Receipt;

/// The largest file that is written, hashed or read by lines.
pub(crate) const MAX_FILE: u64 = 1 << 30;
/// Work on more bytes than this leaves the event loop.
pub(crate) const INLINE_BYTES: u64 = 256 << 10;

pub(crate) const LIMITS: &[(&str, u64)] = &[
    ("file_bytes", MAX_FILE),
    ("path_bytes", path::MAX_PATH as u64),
    ("open_uploads", uploads::MAX_UPLOADS as u64),
    ("open_upload_bytes", uploads::MAX_UPLOAD_BYTES),
    ("upload_idle_seconds", uploads::UPLOAD_IDLE.as_secs()),
    ("writer_wait_ms", lease::PATIENCE.as_millis() as u64),
    ("journal_replies", transaction::KEPT_REPLIES as u64),
    ("journal_reply_bytes", transaction::KEPT_REPLY_BYTES as u64),
];

pub(crate) struct Files {
    pub root: Root,
    uploads: Uploads,
    /// Holding it is the turn to change files.
    journal: Arc<tokio::sync::Mutex<Journal>>,
    /// Ids whose receipts are to be dropped as soon as the journal is free.
    forgotten: Mutex<Vec<String>>,
}

impl Files {
    /// Opens the root and recovers from the journal, giving what it says of actions not yet forgotten.
    pub fn open(root: &Path, journal: Option<OwnedFd>) -> io::Result<(Self, Vec<Receipt>)> {
        let root = Root::open(root)?;
        let spare = journal.as_ref().filter(|it| Meta::of(it).is_ok_and(|meta| meta.is_dir()));
        let uploads = Uploads::new(spare.map(OwnedFd::try_clone).transpose()?);
        let (journal, receipts) =
            journal.map(|dir| Journal::open(dir, &root)).transpose()?.unwrap_or_default();
        Ok((Self { root, uploads, journal: Arc::new(journal.into()), forgotten: Mutex::default() }, receipts))
    }

    /// Drops the receipts of these actions, if they have any.
    pub fn forget(&self, ids: &[String]) {
        crate::lock(&self.forgotten).extend_from_slice(ids);
        if let Ok(mut journal) = self.journal.try_lock() {
            self.drop_forgotten(&mut journal);
        }
    }

    /// The bytes that a request carries or names. An upload is used up.
    pub fn content(&self, content: Option<Content>) -> Result<Data> {
        match content.and_then(|content| content.source) {
            None => Ok(Vec::new().into()),
            Some(Source::Data(bytes)) => Ok(Data::Bytes(bytes)),
            Some(Source::Upload(upload)) => self.uploads.take(&upload).map(Data::Upload),
        }
    }

    fn drop_forgotten(&self, journal: &mut Journal) {
        let ids = std::mem::take(&mut *crate::lock(&self.forgotten));
        ids.iter().for_each(|id| journal.forget(id));
    }
}
