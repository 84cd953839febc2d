//! Deleting the trees and layers that nothing needs, and what a crash has left.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use execd_policy::image_name::is_hash;
use execd_proto::{Error, Result};

use super::{SHORT_ID, UserImages, entries, failed, make_dir};
use crate::{lock, store};

/// How long an image that was given out for a workspace outlasts a pull that moves its name.
const GRACE: Duration = Duration::from_secs(600);

impl UserImages {
    /// For each id, the workspaces that run in it or keep changes to it.
    pub(super) async fn uses(&self) -> Result<BTreeMap<String, Vec<String>>> {
        let mut workspaces: Vec<(String, Option<String>, PathBuf)> = Vec::new();
        loop {
            let after = workspaces.last().map_or(String::new(), |it| it.0.clone());
            let mut page = self.host.store.records_after(self.uid, (self.uid, &after)).await?;
            page.retain(|it| it.owner.uid == self.uid);
            if page.is_empty() {
                break;
            }
            let folder = |key| self.host.state.folder(key);
            workspaces.extend(
                page.into_iter().map(|it| (it.name, it.setup.policy.image.map(|it| it.id), folder(it.key))),
            );
        }
        let look = move || {
            let mut uses = BTreeMap::<_, Vec<_>>::new();
            for (name, own, folder) in workspaces {
                let changed =
                    entries(&folder).into_iter().flat_map(|it| entries(&folder.join(it).join("roots")));
                for id in HashSet::<String>::from_iter(changed.chain(own)) {
                    uses.entry(id).or_default().push(name.clone());
                }
            }
            uses
        };
        tokio::task::spawn_blocking(look).await.map_err(Error::internal)
    }

    /// Deletes each tree that has no name and no workspace, and each layer of no named image, and says what that was.
    /// While an image process runs, that is left for its end.
    pub(super) async fn collect(&self, dry_run: bool) -> Result<Vec<String>> {
        let turn = self.collecting.lock().await;
        let Ok(alone) = self.in_use.try_write() else {
            self.collection_due.fetch_or(!dry_run, Relaxed);
            return Ok(Vec::new());
        };
        let (named, uses) = (self.all_named().await?, self.uses().await?);
        let mut needed = HashSet::<String>::from_iter(uses.into_keys());
        needed
            .extend(lock(&self.given_out).iter().filter(|it| it.1.elapsed() < GRACE).map(|it| it.0.clone()));
        needed.extend(named.iter().map(|it| it.image.id.clone()));
        let of_named = HashSet::<&String>::from_iter(named.iter().flat_map(|it| &it.image.layers));
        let (mut trees, mut layers) = (entries(&self.dir.join("trees")), entries(&self.dir.join("layers")));
        trees.retain(|it| !needed.contains(it));
        layers.retain(|it| !of_named.contains(it));
        let short = |hash: &String| is_hash(hash).then(|| hash[..SHORT_ID].to_owned());
        let said = (trees.iter().filter_map(short).map(|it| format!("the image {it}, which has no name")))
            .chain(layers.iter().filter_map(short).map(|it| format!("the layer {it}, which no image has")))
            .collect();
        if !dry_run {
            let layers = layers.iter().map(|it| self.dir.join("layers").join(it));
            let doomed = Vec::from_iter(trees.iter().map(|it| self.tree(it)).chain(layers));
            let scraps = Vec::from_iter(doomed.iter().filter_map(|it| self.withdraw(it)));
            drop((alone, turn));
            for scrap in scraps {
                store::discard(scrap).await;
            }
        }
        Ok(said)
    }

    /// Takes something out of the store at one stroke. If it is a directory, it is now the scrap that this gives.
    fn withdraw(&self, path: &Path) -> Option<PathBuf> {
        let scrap = fs::remove_file(path).err().map(|_| self.scrap())?;
        fs::rename(path, &scrap).ok().map(|()| scrap)
    }

    pub(super) fn collect_later(&self) {
        self.collection_due.store(true, Relaxed);
    }

    pub(super) async fn collect_if_due(&self) {
        if self.collection_due.swap(false, Relaxed)
            && let Err(error) = self.collect(false).await
        {
            tracing::warn!(owner = self.uid, why = ?error.message, "cannot delete images");
        }
    }

    fn is_boot_noted(&self) -> bool {
        fs::read_to_string(self.dir.join("boot"))
            .is_ok_and(|then| store::boot_id().is_ok_and(|now| then == now))
    }

    pub(super) fn note_boot(&self) -> io::Result<()> {
        if self.is_boot_noted() { Ok(()) } else { fs::write(self.dir.join("boot"), store::boot_id()?) }
    }

    /// A pull does not wait for the disk. So after a new boot, what the last boot pulled may have lost the ends of its
    /// files. Such an image is forgotten, and its next use pulls it again.
    pub(super) async fn recover(&self) -> Result<()> {
        let (boot, scraps) = (self.dir.join("boot"), self.dir.join("scraps"));
        if !self.dir.exists() {
            return Ok(());
        }
        make_dir(&scraps).map_err(failed)?;
        if !self.is_boot_noted() {
            let since_ms = boot.metadata().map_or(0, |it| (it.mtime() - 1) * 1000);
            for named in self.all_named().await?.into_iter().filter(|it| it.pulled_ms >= since_ms) {
                let tree = self.tree(&named.image.id);
                let measured = tokio::task::spawn_blocking(move || size_of_files(tree)).await;
                if measured.is_ok_and(|size| size.is_ok_and(|size| size != named.image.bytes)) {
                    let layers = named.image.layers.iter().map(|it| self.dir.join("layers").join(it));
                    layers.chain([self.tree(&named.image.id)]).for_each(|it| drop(self.withdraw(&it)));
                }
                if !self.tree(&named.image.id).exists() {
                    self.forget(&named.name)?;
                }
            }
            self.collect(false).await?;
            // On a full disk, the next host checks again.
            let _ = self.note_boot();
        }
        for scrap in entries(&scraps).into_iter().map(|it| scraps.join(it)) {
            if fs::remove_file(&scrap).is_err() {
                let deleting = self.host.deleting.enter();
                tokio::spawn(async move { (store::discard(scrap).await, deleting).0 });
            }
        }
        Ok(())
    }
}

/// As `Unpacked::bytes` counts it.
fn size_of_files(top: PathBuf) -> io::Result<u64> {
    let (mut dirs, mut seen, mut size) = (vec![top], HashSet::new(), 0u64);
    while let Some(dir) = dirs.pop() {
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            match entry.metadata()? {
                found if found.is_dir() => dirs.push(entry.path()),
                found if found.is_file() && seen.insert(found.ino()) => {
                    size = size.saturating_add(found.len())
                }
                _ => {}
            }
        }
    }
    Ok(size)
}
