//! The files that a cell was built from, each with a hash of its statx(2), so that the host can tell of a change.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::Path;

use execd_policy::HostPath;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags, openat2, statx};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::user::User;

/// A report carries up to three caches, and must fit a packet.
const MAX_BYTES: usize = 24 << 10;

/// Paths, and what each was when it was read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StatCache {
    stats: Vec<(HostPath, Aspect, Option<u64>)>,
    bytes: usize,
    /// Something is not recorded, so a change could be missed.
    incomplete: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Aspect {
    /// Which file has the path.
    Identity,
    /// That, and what it holds.
    Content,
}

impl StatCache {
    /// Call this before reading `path`, which need not exist.
    pub(crate) fn add(&mut self, path: &Path, aspect: Aspect) {
        if self.stats.iter().any(|(known, how, _)| **known == *path && *how == aspect) {
            return;
        }
        let Ok(name) = HostPath::parse(&HostPath::from(path).to_string()) else { return };
        self.bytes += packed_size(&name);
        match hash_of(path, aspect, ResolveFlags::empty()) {
            Ok(hash) if self.bytes <= MAX_BYTES => self.stats.push((name, aspect, hash)),
            _ => self.invalidate(),
        }
    }

    /// Has every later check find a change.
    pub fn invalidate(&mut self) {
        self.incomplete = true;
    }

    /// Forgets the paths for which `is_fixed` holds, as they are spelled or where they lead.
    pub(crate) fn forget(&mut self, is_fixed: impl Fn(&Path) -> bool) {
        self.stats.retain(|(path, ..)| !is_fixed(path) && !path.canonicalize().is_ok_and(|it| is_fixed(&it)));
    }

    pub(crate) fn extend(&mut self, more: Self) {
        self.stats.extend(more.stats);
        self.incomplete |= more.incomplete;
    }

    /// Whether any path has changed. Only what the kernel has not cached takes a thread, since that can block.
    pub async fn changed(&self, owner: &User) -> io::Result<bool> {
        if let Ok(changed) = owner.acting(|| self.compare(ResolveFlags::CACHED))? {
            return Ok(changed);
        }
        let stats = self.clone();
        owner.acting_async(move || stats.compare(ResolveFlags::empty()).unwrap_or(true)).await
    }

    /// The same, for a process that may block.
    pub(crate) fn is_current(&self, owner: &User) -> bool {
        matches!(owner.acting(|| self.compare(ResolveFlags::empty())), Ok(Ok(false)))
    }

    fn compare(&self, how: ResolveFlags) -> rustix::io::Result<bool> {
        for (path, aspect, was) in &self.stats {
            if hash_of(path, *aspect, how)? != *was {
                return Ok(true);
            }
        }
        Ok(self.incomplete)
    }
}

/// The most that a path and what goes with it take in a packet.
pub fn packed_size(path: &HostPath) -> usize {
    serde_json::to_string(path).map_or(0, |text| text.len()) + 36
}

/// With [`ResolveFlags::CACHED`] this cannot block. Without, it needs no descriptor.
fn hash_of(path: &Path, aspect: Aspect, how: ResolveFlags) -> rustix::io::Result<Option<u64>> {
    let (flags, wanted) =
        (AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::BASIC_STATS | StatxFlags::BTIME);
    let found = match how.is_empty() {
        true => statx(CWD, path, flags, wanted),
        false => openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), how)
            .and_then(|file| statx(file, "", flags, wanted)),
    };
    let found = match found {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS | Errno::LOOP | Errno::NAMETOOLONG) => {
            return Ok(None);
        }
        found => found?,
    };
    let time = if aspect == Aspect::Content { found.stx_ctime } else { found.stx_btime };
    let size = if aspect == Aspect::Content { found.stx_size } else { 0 };
    let mut hasher = DefaultHasher::new();
    (found.stx_ino, size, time.tv_sec, time.tv_nsec).hash(&mut hasher);
    Ok(Some(hasher.finish()))
}
