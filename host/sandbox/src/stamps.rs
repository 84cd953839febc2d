//! What a cell was built from, so that the host can tell when the owner has changed it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::Path;

use execd_policy::HostPath;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags, openat2, statx};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::user::User;

/// The paths must fit the packet that carries them, three times over.
const MAX_BYTES: usize = 24 << 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stamps {
    stamps: Vec<(HostPath, Aspect, Option<u64>)>,
    bytes: usize,
    /// Something is not stamped, so a change could be missed.
    incomplete: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Aspect {
    /// Which file has the path.
    Identity,
    /// That, and what it holds.
    Content,
}

impl Stamps {
    /// Call this before reading `path`, which need not exist.
    pub fn add(&mut self, path: &Path, aspect: Aspect) {
        if self.stamps.iter().any(|(known, how, _)| **known == *path && *how == aspect) {
            return;
        }
        let Ok(place) = HostPath::parse(&HostPath::from(path.to_path_buf()).to_string()) else { return };
        self.bytes += packed_size(&place);
        match stamp(path, aspect, ResolveFlags::empty()) {
            Ok(stamp) if self.bytes <= MAX_BYTES => self.stamps.push((place, aspect, stamp)),
            _ => self.distrust(),
        }
    }

    /// Has every later check find a change.
    pub fn distrust(&mut self) {
        self.incomplete = true;
    }

    pub fn extend(&mut self, more: Self) {
        self.stamps.extend(more.stamps);
        self.incomplete |= more.incomplete;
    }

    /// Whether any path has changed. Only what the kernel has not cached takes a thread, since that can block.
    pub async fn changed(&self, owner: &User) -> io::Result<bool> {
        if let Ok(changed) = owner.acting(|| self.compare(ResolveFlags::CACHED))? {
            return Ok(changed);
        }
        let (stamps, owner) = (self.clone(), owner.clone());
        let compare = move || owner.acting(|| stamps.compare(ResolveFlags::empty()).unwrap_or(true));
        tokio::task::spawn_blocking(compare).await?
    }

    fn compare(&self, how: ResolveFlags) -> rustix::io::Result<bool> {
        for (path, aspect, was) in &self.stamps {
            if stamp(path, *aspect, how)? != *was {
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
fn stamp(path: &Path, aspect: Aspect, how: ResolveFlags) -> rustix::io::Result<Option<u64>> {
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
