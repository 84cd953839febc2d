//! Git's index in a cell of root's, where the files have a stand-in's ids and the index has those on disk.
//!
//! Git would take every file for changed: `status` would read them all, and `sparse-checkout` remove none. So the ids in
//! the index are translated. Git still sees each change by a file's times, size and inode.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use execd_policy::plan::STAND_IN;
use execd_tree::Root;
use execd_tree::data::read_whole;
use execd_tree::parallel::lock;
use execd_tree::path::as_path;
use rustix::fs::OFlags;

use super::index::{self, Ids, MAX_INDEX};
use crate::context::blocking;

/// The ids are learned from the entries in this much of the index.
const SAMPLE_BYTES: usize = 16 << 10;

pub(crate) fn is_in_use() -> bool {
    rustix::process::geteuid().as_raw() == STAND_IN
}

/// The ids that the index has for the stand-in's files, and those that the cell sees.
fn mapping(root: &Root, index: &[u8]) -> Option<[Ids; 2]> {
    let mut found = None;
    index::each_ids(&index[..index.len().min(SAMPLE_BYTES)], |path, recorded, _| {
        if found.is_none() && recorded[0] != STAND_IN {
            let seen = root.stat(as_path(path)).ok().filter(|it| it.uid == STAND_IN);
            found = seen.map(|it| [recorded, [it.uid, it.gid]]);
        }
    });
    found
}

/// A translated copy, for a query that must write nothing in the repository. It is removed when this is dropped.
pub(crate) struct IndexCopy(pub PathBuf);

impl IndexCopy {
    /// `None` if the index serves as it is, or there is no room for a copy.
    pub fn new(root: &Root, index: &Path) -> Option<Self> {
        let file = super::open(index, OFlags::empty())?;
        let mut text = read_whole(&file, MAX_INDEX)?;
        let ids = mapping(root, &text)?;
        // The checksum is left as it was, as only `git fsck` would read it.
        index::replace_ids(&mut text, ids)?;
        let own = Self(format!("/dev/shm/.execd-index-{}", execd_proto::fresh_id()).into());
        let mut copy = File::create_new(&own.0).ok()?;
        // By the index's time git tells which files may have changed since it looked at them.
        copy.write_all(&text).and_then(|()| copy.set_modified(file.metadata()?.modified()?)).ok()?;
        Some(own)
    }
}

impl Drop for IndexCopy {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Translates the index itself, for as long as any command that needs it is running. Each of those holds a clone.
#[derive(Clone, Default)]
pub(crate) struct Translation(Arc<Mutex<Option<[Ids; 2]>>>);

impl Translation {
    pub async fn begin(&self, root: Arc<Root>, index: PathBuf) -> Self {
        self.rewrite(index, move |known, text| mapping(&root, text).inspect(|ids| *known = Some(*ids))).await;
        self.clone()
    }

    /// The last to end gives the owner's git its ids back.
    pub async fn end(self, index: PathBuf) {
        if Arc::strong_count(&self.0) == 2 {
            self.rewrite(index, |known, _| known.map(|[on_disk, seen]| [seen, on_disk])).await;
        }
    }

    /// It writes in place and takes no lock, which could fail a commit. A git that reads the index meanwhile finds the
    /// same entries, and one that replaces it has the last word.
    async fn rewrite(
        &self,
        index: PathBuf,
        choose: impl FnOnce(&mut Option<[Ids; 2]>, &[u8]) -> Option<[Ids; 2]> + Send + 'static,
    ) {
        let known = self.0.clone();
        let rewrite = move || {
            let mut known = lock(&known);
            let file = super::open(&index, OFlags::NOFOLLOW)?;
            let (time, mut text) = (file.metadata().ok()?.modified().ok()?, read_whole(&file, MAX_INDEX)?);
            let ids = choose(&mut known, &text)?;
            let id_bytes = index::replace_ids(&mut text, ids)?;
            text.truncate(text.len() - id_bytes);
            let text = index::with_checksum(text, id_bytes);
            // By descriptor, since the path may lead to a newer index by now.
            let same = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file));
            let file = File::options().write(true).open(same).ok()?;
            // Only its owner can put its time back.
            file.set_modified(time).ok()?;
            let _ = file.write_all_at(&text, 0);
            file.set_modified(time).ok()
        };
        let _ = blocking(move || Ok(rewrite())).await;
    }
}
