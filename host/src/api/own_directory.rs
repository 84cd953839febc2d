//! The directory of a workspace that is made from an image alone: a copy of what the image has at its `workdir`.
//!
//! It is a real directory in the host's state, so history, branches and git treat it as any checkout.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, lchown};
use std::path::PathBuf;

use execd_policy::plan::cell_ids;
use execd_policy::{HostPath, Image, Pulled};
use execd_proto::{Code, Error, Result};
use execd_sandbox::user::{self, User};

use super::Api;
use crate::store;

/// A new one. Until its workspace is recorded, only its lock keeps it from being swept.
pub(super) struct OwnDirectory {
    /// Its workspace's.
    pub key: i64,
    pub tree: HostPath,
    _lock: File,
}

impl OwnDirectory {
    pub async fn new(host: &Api, owner: &User, pulled: &Pulled, image: &Image) -> Result<Self> {
        let key = store::fresh_key();
        let filled = async {
            let (own, top) = Self::empty(host, owner, key).map_err(|error| {
                let message = format_args!("cannot make the workspace's directory: {error}");
                Error::new(Code::Io, message, "Free some space on the host's disk.")
            })?;
            let tree = own.tree.clone();
            if !host.acting_as(owner, move || tree.is_dir()).await? {
                let message =
                    "you cannot reach this host's state directory, where the workspace's files would be";
                let next =
                    "Name a directory of your own, or have the host run with `--state-dir /var/lib/execd`.";
                return Err(Error::new(Code::Denied, message, next));
            }
            host.images.copy_out(owner, pulled, &image.workdir, top.into()).await.map(|()| own)
        };
        let filled = filled.await;
        if filled.is_err() {
            store::discard(host.state.own_directory(key)).await;
        }
        filled
    }

    /// Also gives its top, open.
    fn empty(host: &Api, owner: &User, key: i64) -> io::Result<(Self, File)> {
        let (all, dir) = (host.state.own_directories(), host.state.own_directory(key));
        DirBuilder::new().recursive(true).create(&all)?;
        DirBuilder::new().mode(0o700).create(&dir)?;
        let (lock, tree) = (File::open(&dir)?, dir.join("tree"));
        lock.try_lock()?;
        fs::create_dir(&tree)?;
        let top = File::open(&tree)?;
        if user::privileged() {
            let (uid, gid) = cell_ids((owner.uid, owner.gid));
            lchown(&tree, Some(uid), Some(gid))?;
            lchown(&dir, Some(owner.uid), Some(owner.gid))?;
            // A workspace is opened with its owner's rights. All else in the state has a mode of its own.
            [&all, &host.state.path]
                .into_iter()
                .try_for_each(|it| fs::set_permissions(it, Permissions::from_mode(0o711)))?;
        }
        Ok((Self { key, tree: tree.into(), _lock: lock }, top))
    }

    /// Deletes it, unless its workspace has been recorded.
    pub async fn settle(self, host: &Api) {
        if host.store.has_key(self.key).await == Ok(false) {
            store::discard(host.state.own_directory(self.key)).await;
        }
    }
}

/// Those that a crash has left without a workspace.
pub(super) async fn abandoned(host: &Api) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(host.state.own_directories()).into_iter().flatten().flatten() {
        let key = entry.file_name().to_str().and_then(|name| i64::from_str_radix(name, 16).ok());
        let is_free = File::open(entry.path()).is_ok_and(|dir| dir.try_lock().is_ok());
        if let Some(key) = key.filter(|_| is_free)
            && !host.store.has_key(key).await?
        {
            found.push(entry.path());
        }
    }
    Ok(found)
}
