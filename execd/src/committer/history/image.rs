//! The root of a workspace that runs in place in an image.
//!
//! It is an overlay on files that never change. So a history need not read it first: where the log says nothing, the
//! image says what was there, and the upper directory says where to look.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_tree::snapshot::FileState;
use execd_tree::{Meta, Root};

use crate::committer::capture::touched::{names, open_dir};
use crate::committer::capture::watch::Watch;
use crate::committer::{Layer, home};

pub(in crate::committer) struct ImageLayers {
    pub top: PathBuf,
    pub pulled: Arc<Root>,
    upper: Root,
}

impl ImageLayers {
    /// Grafts the overlay on the workspace's `root`.
    pub fn graft(layer: Layer, root: &mut Root) -> io::Result<Self> {
        let top = home::name(&layer);
        let grafted = |dir: OwnedFd| {
            let mut root = Root::from(dir.try_clone()?);
            root.graft(&top, dir.into());
            io::Result::Ok(root)
        };
        let (pulled, upper) = (grafted(layer.base)?.into(), grafted(layer.upper)?);
        root.graft(&top, layer.merged.into());
        Ok(Self { top, pulled, upper })
    }

    /// What the image has at a path. A file's content is left for when it is needed.
    pub fn state(&self, path: &Path) -> Option<FileState> {
        self.pulled.stat(path).ok().map(|it| FileState { group: None, ..it.into() })
    }

    /// The names in a directory that differ from the image's. `merged` is the directory, unless it has gone.
    pub fn changed(
        &self,
        path: &Path,
        merged: Option<&OwnedFd>,
        watch: Option<&Watch>,
    ) -> rustix::io::Result<BTreeSet<OsString>> {
        let upper = open_dir(&self.upper, path)?;
        match (&upper, merged) {
            (None, Some(_)) => return Ok(BTreeSet::new()),
            // A copy-up shows only in the first, and on some kernels a write only in the second.
            (Some(upper), Some(merged)) => {
                watch.iter().for_each(|it| [upper, merged].into_iter().for_each(|dir| it.add(dir, path)))
            }
            _ => {}
        }
        let (mut changed, mut gone) = (names(&upper)?, names(&open_dir(&self.pulled, path)?)?);
        // An opaque directory has no whiteouts. One that shows any of the image's entries is not opaque.
        gone.retain(|name| !changed.contains(name));
        if merged.zip(gone.first()).is_none_or(|(dir, name)| Meta::at(dir, name).is_err()) {
            changed.append(&mut gone);
        }
        Ok(changed)
    }
}
