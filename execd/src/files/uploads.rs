//! Content that is larger than a frame, gathered chunk by chunk until an action names it.
//!
//! An upload is an `O_TMPFILE`, so it leaves nothing behind if the client or execd dies. It is on the workspace's file
//! system where possible, so that a write only has to link it.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use execd_proto::{Code, Error, MAX_ID, MAX_PAYLOAD, ReadUpload, ReadUploadResult, Result};
use execd_proto::{Upload, UploadResult, Uploaded};
use execd_tree::Root;
use execd_tree::data::{MAX_FILE, Spooled, read_range};
use execd_tree::parallel::lock;
use execd_tree::path::staged_name;
use rustix::fs::{self, AtFlags, Mode, OFlags};
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::{Files, parse_hash};

pub(super) const MAX_UPLOADS: usize = 64;
pub(super) const MAX_UPLOAD_BYTES: u64 = 4 << 30;
pub(super) const UPLOAD_IDLE: Duration = Duration::from_secs(120);

pub(crate) async fn upload(files: Arc<Files>, upload: Upload) -> Result<UploadResult> {
    if upload.discard {
        files.uploads.discard(&upload.handle);
        return Ok(UploadResult::default());
    }
    files.uploads.add(&files.root, &upload.handle, upload.offset, &upload.data)
}

pub(crate) async fn read_upload(files: Arc<Files>, read: ReadUpload) -> Result<ReadUploadResult> {
    let open = lock(&files.uploads.open);
    let upload = open.get(&read.handle).ok_or_else(no_such_upload)?;
    let data = read_range(&upload.file, read.offset.min(upload.size), MAX_PAYLOAD as u64);
    Ok(ReadUploadResult { data: data.map_err(Error::internal)?.into() })
}

pub(super) struct Uploads {
    open: Arc<Open>,
    /// A private directory, for a workspace whose file system lacks `O_TMPFILE`.
    spare: Option<OwnedFd>,
    idle: Duration,
    file_bytes: u64,
    total_bytes: u64,
}

type Open = Mutex<HashMap<String, Partial>>;

struct Partial {
    file: File,
    size: u64,
    hasher: blake3::Hasher,
    expires: Instant,
    timer: AbortHandle,
}

impl Uploads {
    pub fn new(spare: Option<OwnedFd>) -> Self {
        let (idle, file_bytes, total_bytes) = (UPLOAD_IDLE, MAX_FILE, MAX_UPLOAD_BYTES);
        Self { open: Arc::default(), spare, idle, file_bytes, total_bytes }
    }

    /// Adds a chunk, and describes the upload so far.
    pub fn add(&self, root: &Root, handle: &str, offset: u64, chunk: &[u8]) -> Result<UploadResult> {
        let mut open = lock(&self.open);
        if offset == 0 && !open.contains_key(handle) {
            let upload = self.start(root, handle, open.len())?;
            open.insert(handle.into(), upload);
        }
        let total: u64 = open.values().map(|upload| upload.size).sum();
        let upload = open.get_mut(handle).ok_or_else(no_such_upload)?;
        upload.expires = Instant::now() + self.idle;
        let Some(repeated) = upload.size.checked_sub(offset) else {
            let message =
                format_args!("the upload has {} bytes, so a chunk at {offset} leaves a gap", upload.size);
            return Err(Error::invalid(message, format_args!("Go on from offset {}.", upload.size)));
        };
        let new = chunk.get(repeated as usize..).unwrap_or_default();
        let added = if upload.size + new.len() as u64 > self.file_bytes {
            let message = format_args!("the content is larger than {} bytes", self.file_bytes);
            Err(Error::new(Code::TooLarge, message, "Split it into smaller files."))
        } else if total + new.len() as u64 > self.total_bytes {
            Err(too_many(format_args!("{} bytes are", self.total_bytes)))
        } else {
            upload.file.write_all_at(new, upload.size).map_err(cannot_store)
        };
        if let Err(error) = added {
            // It cannot be finished, so it should not keep its space.
            drop(open);
            self.discard(handle);
            return Err(error);
        }
        upload.hasher.update(new);
        upload.size += new.len() as u64;
        Ok(UploadResult { size: upload.size, hash: upload.hasher.finalize().to_string() })
    }

    /// Ends an upload, and gives its content if that has the hash named.
    pub fn take(&self, Uploaded { handle, hash }: &Uploaded) -> Result<Spooled> {
        let upload = lock(&self.open).remove(handle).ok_or_else(no_such_upload)?;
        upload.timer.abort();
        let spooled = Spooled { file: upload.file, size: upload.size, hash: upload.hasher.finalize() };
        if parse_hash(hash)? != spooled.hash {
            let message = format_args!("the {} bytes uploaded have the hash {}", spooled.size, spooled.hash);
            let next = "Upload all of the content again, and give its BLAKE3 hash.";
            return Err(Error::invalid(message, next));
        }
        Ok(spooled)
    }

    pub fn discard(&self, handle: &str) {
        if let Some(upload) = lock(&self.open).remove(handle) {
            upload.timer.abort();
            // Closing a large file that has no name frees it, which takes a while.
            tokio::task::spawn_blocking(|| drop(upload));
        }
    }

    fn start(&self, root: &Root, handle: &str, open: usize) -> Result<Partial> {
        if !(1..=MAX_ID).contains(&handle.len()) {
            let message = format_args!("the handle has {} bytes", handle.len());
            return Err(Error::invalid(message, format_args!("Use a handle of 1 to {MAX_ID} bytes.")));
        }
        if open >= MAX_UPLOADS {
            return Err(too_many(format_args!("{MAX_UPLOADS} files are")));
        }
        let file = self.unnamed_file(root).map_err(cannot_store)?;
        let timer = tokio::spawn(expire(Arc::downgrade(&self.open), handle.into())).abort_handle();
        let expires = Instant::now() + self.idle;
        Ok(Partial { file, size: 0, hasher: blake3::Hasher::new(), expires, timer })
    }

    fn unnamed_file(&self, root: &Root) -> io::Result<File> {
        let (flags, mode) = (OFlags::RDWR | OFlags::CLOEXEC, Mode::from_raw_mode(0o666));
        if let Ok(file) = fs::openat(root, ".", flags | OFlags::TMPFILE, mode) {
            return Ok(file.into());
        }
        let unlinked = |dir: BorrowedFd| -> io::Result<File> {
            let name = staged_name();
            let file =
                fs::openat(dir, &name, flags | OFlags::CREATE | OFlags::EXCL, Mode::RUSR | Mode::WUSR)?;
            fs::unlinkat(dir, &name, AtFlags::empty())?;
            Ok(file.into())
        };
        match &self.spare {
            Some(spare) => unlinked(spare.as_fd()),
            // Under Landlock, the machine's temporary directory may be closed to execd too.
            None => Root::open(&std::env::temp_dir())
                .and_then(|temp| unlinked(temp.as_fd()))
                .or_else(|_| unlinked(root.as_fd())),
        }
    }
}

async fn expire(uploads: Weak<Open>, handle: String) {
    while let Some(open) = uploads.upgrade() {
        let Some(expires) = lock(&open).get(&handle).map(|upload| upload.expires) else { return };
        if expires <= Instant::now() {
            let upload = lock(&open).remove(&handle);
            tokio::task::spawn_blocking(|| drop(upload));
            return;
        }
        drop(open);
        tokio::time::sleep_until(expires).await;
    }
}

fn no_such_upload() -> Error {
    let message = "no upload has this handle: it was never started, was used or dropped, or has expired";
    Error::new(Code::NotFound, message, "Upload the content again, from offset 0.")
}

fn too_many(what: std::fmt::Arguments) -> Error {
    let next = "Let an upload finish or discard one, then upload this again from offset 0.";
    Error::new(Code::Busy, format_args!("{what} being uploaded already"), next)
}

fn cannot_store(error: io::Error) -> Error {
    let full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
    let why = if full { "the disk is full".into() } else { error.to_string() };
    let next = "Free some space, then upload the content again.";
    Error::new(Code::Io, format_args!("cannot store the upload: {why}"), next)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn root() -> Root {
        Root::open(&std::env::temp_dir()).unwrap()
    }

    #[tokio::test]
    async fn an_idle_upload_expires() {
        let uploads = Uploads { idle: Duration::from_millis(5), ..Uploads::new(None) };
        uploads.add(&root(), "a", 0, b"x").unwrap();
        let emptied = async {
            while !lock(&uploads.open).is_empty() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), emptied).await.unwrap();
        assert!(uploads.add(&root(), "a", 1, b"y").unwrap_err().is(Code::NotFound));
    }

    #[tokio::test]
    async fn an_upload_that_passes_a_limit_gives_its_space_back() {
        let (uploads, root) = (Uploads { file_bytes: 4, total_bytes: 6, ..Uploads::new(None) }, root());
        assert_eq!(uploads.add(&root, "a", 0, b"1234").unwrap().size, 4);
        assert_eq!(uploads.add(&root, "b", 0, b"12").unwrap().size, 2);
        assert!(uploads.add(&root, "b", 2, b"3").unwrap_err().is(Code::Busy));
        assert!(uploads.add(&root, "a", 4, b"5").unwrap_err().is(Code::TooLarge));
        assert!(lock(&uploads.open).is_empty());
    }
}
