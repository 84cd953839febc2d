//! The actions on single files, and the [`change::Change`] lock under which every action commits its transaction.

pub(crate) mod change;
mod copy;
mod listing;
pub(crate) mod near;
mod read;
mod tmp;
mod uploads;
mod write;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use execd_proto::content::Source;
use execd_proto::{Code, Content, Error, Result, Uploaded, more};
use execd_tree::data::Data;
use execd_tree::parallel::lock;
use execd_tree::{CopyUp, Journal, Meta, Receipt, Root};

pub(crate) use self::copy::copy;
pub(crate) use self::read::{read, realpath, stat};
pub use self::tmp::SAVED_TMP;
pub(crate) use self::tmp::{Tmp, save_tmp};
use self::uploads::Uploads;
pub(crate) use self::uploads::{read_upload, upload};
pub(crate) use self::write::{mkdir, remove, rename, write};
use crate::monitor::Monitor;

/// Work on more bytes than this leaves the event loop.
pub(crate) const INLINE_BYTES: u64 = 256 << 10;

pub(crate) const LIMITS: &[(&str, u64)] = &[
    ("open_uploads", uploads::MAX_UPLOADS as u64),
    ("open_upload_bytes", uploads::MAX_UPLOAD_BYTES),
    ("upload_idle_seconds", uploads::UPLOAD_IDLE.as_secs()),
    ("more_bytes", more::MAX_BYTES),
    ("more_items", more::MAX_ITEMS as u64),
    ("copy_entries", listing::MAX_ENTRIES as u64),
    ("saved_tmp_entries", tmp::MOST.0 as u64),
    ("saved_tmp_bytes", tmp::MOST.1),
    ("small_tmp_entries", tmp::SMALL.0 as u64),
    ("small_tmp_bytes", tmp::SMALL.1),
];

pub(crate) struct Files {
    pub root: Arc<Root>,
    pub monitor: Arc<Monitor>,
    uploads: Uploads,
    copy_up: Option<Arc<CopyUp>>,
    /// Its lock is the one that a [`change::Change`] holds.
    journal: Arc<tokio::sync::Mutex<Journal>>,
    /// Ids whose receipts are to be dropped as soon as the journal is free.
    forgotten: Mutex<Vec<String>>,
}

impl Files {
    /// Recovers from the journal, and returns the receipts of actions that are not yet forgotten. A change that
    /// was cut off may have been anywhere in `cell`.
    pub fn open(
        monitor: Arc<Monitor>,
        cell: &Root,
        journal: Option<OwnedFd>,
        copy_up: Option<Arc<CopyUp>>,
    ) -> io::Result<(Self, Vec<Receipt>)> {
        let root = monitor.root.clone();
        let spare = journal.as_ref().filter(|it| Meta::of(it).is_ok_and(|meta| meta.is_dir()));
        let uploads = Uploads::new(spare.map(OwnedFd::try_clone).transpose()?);
        let (journal, receipts) =
            journal.map(|dir| Journal::open(dir, cell)).transpose()?.unwrap_or_default();
        let (journal, forgotten) = (Arc::new(journal.into()), Mutex::default());
        Ok((Self { root, monitor, uploads, copy_up, journal, forgotten }, receipts))
    }

    /// Drops the receipts of these actions, if they have any.
    pub fn forget(&self, ids: &[String]) {
        lock(&self.forgotten).extend_from_slice(ids);
        if let Ok(mut journal) = self.journal.try_lock() {
            self.drop_forgotten(&mut journal);
        }
    }

    /// The bytes that a request carries or names. An upload is used up.
    pub fn content(&self, content: Option<Content>) -> Result<Data> {
        match content.and_then(|content| content.source) {
            None => Ok(Vec::new().into()),
            Some(Source::Data(bytes)) => Ok(Data::Bytes(bytes)),
            Some(Source::Upload(upload)) => self.uploaded(&upload),
        }
    }

    /// The bytes of an action's `more`, unless they are more than `limit`. The upload is used up.
    pub fn more(&self, upload: &Uploaded, limit: u64) -> Result<Bytes> {
        let bytes = self.uploaded(upload)?.into_bytes(limit);
        bytes.map_err(|error| if error.is(Code::TooLarge) { more::too_large() } else { error })
    }

    fn uploaded(&self, upload: &Uploaded) -> Result<Data> {
        let taken = self.uploads.take(upload);
        taken.map(Data::Upload).map_err(|error| error.with_detail(more::DETAIL, &upload.handle))
    }

    fn drop_forgotten(&self, journal: &mut Journal) {
        let ids = std::mem::take(&mut *lock(&self.forgotten));
        ids.iter().for_each(|id| journal.forget(id));
    }
}

/// Parses a hash from its wire form.
fn parse_hash(hex: &str) -> Result<blake3::Hash> {
    blake3::Hash::from_hex(hex).map_err(|_| {
        Error::invalid("the hash is not 64 hex digits", "Give a BLAKE3 hash, as `read` and `stat` report it.")
    })
}
