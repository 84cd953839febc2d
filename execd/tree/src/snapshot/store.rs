//! Contents of files, each kept once under a key of the caller's.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::data::fingerprint;
use crate::path::staged_name;
use crate::{Root, clone_or_copy};

const DIR: &str = "contents";
const GARBAGE_BYTES: u64 = 32 << 20;

/// What a file of this size takes: whole blocks, however little it holds.
pub fn on_disk(size: u64) -> u64 {
    size.checked_next_multiple_of(4096).unwrap_or(u64::MAX)
}

/// The directory `contents` of a root. It is made when it is first needed.
pub struct Store {
    root: Arc<Root>,
    added: AtomicU64,
}

impl Store {
    /// The store in `root`.
    pub fn new(root: Arc<Root>) -> Self {
        // What earlier processes have added is not known.
        Self { root, added: AtomicU64::new(GARBAGE_BYTES) }
    }

    /// Where the content with this key is, if it is kept.
    pub fn locate(&self, key: &[u8]) -> (Arc<Root>, PathBuf) {
        (self.root.clone(), Path::new(DIR).join(key.iter().map(|it| format!("{it:02x}")).collect::<String>()))
    }

    /// Whether the content with this key is kept.
    pub fn has(&self, key: &[u8]) -> bool {
        !key.is_empty() && self.root.stat(&self.locate(key).1).is_ok()
    }

    /// Keeps the first `size` bytes of a file, and returns their key, which `key` makes of the copy and its fingerprint.
    pub fn keep(
        &self,
        file: &File,
        size: u64,
        key: impl FnOnce(&File, blake3::Hash) -> Vec<u8>,
    ) -> io::Result<Vec<u8>> {
        self.add(size, |copy| clone_or_copy(file, size, copy).map(|hash| key(copy, hash)))
    }

    /// Keeps bytes under their fingerprint, and returns that.
    pub fn keep_bytes(&self, bytes: &[u8]) -> io::Result<Vec<u8>> {
        self.add(bytes.len() as u64, |mut copy| {
            copy.write_all(bytes)?;
            Ok(fingerprint(copy, bytes.len() as u64, None)?.as_bytes().into())
        })
    }

    /// Keeps the `size` bytes that `fill` writes to an empty file, under the key that it returns.
    pub fn add(&self, size: u64, fill: impl FnOnce(&File) -> io::Result<Vec<u8>>) -> io::Result<Vec<u8>> {
        let name = Path::new(DIR).join(staged_name());
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let create = || fs::openat(&self.root, &name, flags, Mode::RUSR | Mode::WUSR);
        let copy = match create() {
            Err(Errno::NOENT) => {
                // Another thread may make it first.
                let _ = fs::mkdirat(&self.root, DIR, Mode::RWXU);
                create()
            }
            created => created,
        };
        let kept = fill(&copy?.into()).and_then(|key| {
            // What is kept never changes, since someone may have noted its size.
            match self.has(&key) {
                true => fs::unlinkat(&self.root, &name, AtFlags::empty())?,
                false => fs::renameat(&self.root, &name, &self.root, self.locate(&key).1)?,
            }
            Ok(key)
        });
        self.added.fetch_add(on_disk(size.max(1)), Ordering::Relaxed);
        kept.inspect_err(|_| _ = fs::unlinkat(&self.root, &name, AtFlags::empty()))
    }

    /// Whether enough was added since the last [`Self::retain`] to make another worth its time.
    pub fn may_hold_garbage(&self) -> bool {
        self.added.load(Ordering::Relaxed) > GARBAGE_BYTES
    }

    /// Deletes all but the contents with these keys.
    pub fn retain<'a>(&self, keys: impl IntoIterator<Item = &'a [u8]>) {
        let wanted: HashSet<_> = keys.into_iter().map(|key| self.locate(key).1).collect();
        for path in self.root.children(DIR.as_ref()).unwrap_or_default() {
            if !wanted.contains(&path) {
                let _ = fs::unlinkat(&self.root, &path, AtFlags::empty());
            }
        }
        self.added.store(0, Ordering::Relaxed);
    }
}
