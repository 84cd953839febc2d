//! Pins an image's root: copies what the workspace itself has changed there, which is an overlay's upper directory.
//!
//! On the image, that copy shows the root as it was, whatever is done in the workspace later.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use execd_proto::{Code, Error, FileKind, Result};
use execd_tree::parallel::in_batches;
use execd_tree::{Meta, Root};
use rustix::fs::{self, Mode, XattrFlags};

use super::files::{create, finish, make_dir, make_whiteout, open_dir, parent};
use super::fork::name_of;
use super::freeze::copy_entry;
use crate::committer::capture::workspace::{BUDGET, Size};
use crate::committer::view::{Budget, View, stable_ns};

/// Marks a directory that hides the image's.
const OPAQUE: &str = "user.overlay.opaque";

pub(super) struct Changes<'a> {
    upper: &'a Root,
    /// The name of their copy in a layer.
    name: String,
    /// A directory comes before what it holds.
    entries: Vec<(PathBuf, Meta)>,
    stamp: Option<Vec<u8>>,
}

/// Whether the pinned `layer` has the workspace's root as it is now, or there is no image.
pub(in crate::committer) fn is_current(view: &View, layers: &Root, layer: &str) -> bool {
    let is_kept = |it: Changes| {
        it.stamp.is_some() && layers.read(&it.stamp_in(layer.as_ref()), blake3::OUT_LEN as u64) == it.stamp
    };
    Changes::list(view).is_ok_and(|changes| changes.is_none_or(is_kept))
}

/// Whether a directory of a root's upper layer hides the image's.
pub(in crate::committer) fn is_opaque(dir: &OwnedFd) -> bool {
    let mut mark = [0];
    fs::fgetxattr(dir, OPAQUE, &mut mark).is_ok() && mark == *b"y"
}

impl<'a> Changes<'a> {
    /// `None` if there is no image.
    pub fn list(view: &'a View) -> Result<Option<Self>> {
        let Some((upper, top)) = view.root_changes.as_ref().zip(view.image_top()) else { return Ok(None) };
        let (mut entries, mut ahead, mut budget, mut bytes) =
            (Vec::new(), vec![PathBuf::new()], Budget::default(), 0u64);
        let settled_ns = stable_ns();
        while let Some(dir) = ahead.pop() {
            // No command can list it either.
            let children =
                upper.children(&dir).or_else(|it| if it.is(Code::Denied) { Ok(Vec::new()) } else { Err(it) });
            for path in children? {
                let Some(meta) = upper.stat(&path).ok().filter(|it| it.kind != FileKind::Socket) else {
                    continue;
                };
                budget.spend(&path).map_err(|_| too_large())?;
                bytes = bytes.saturating_add(meta.size);
                ahead.extend(meta.is_dir().then(|| path.clone()));
                entries.push((path, meta));
            }
        }
        if entries.len() as u64 > BUDGET.paths || bytes > BUDGET.bytes {
            return Err(too_large());
        }
        Ok(Some(Self { upper, name: name_of(top), stamp: stamp(&entries, settled_ns), entries }))
    }

    fn stamp_in(&self, layer: &Path) -> PathBuf {
        layer.join(&self.name).with_added_extension("stamp")
    }

    pub fn copy(mut self, layers: &Root, layer: &Path) -> io::Result<()> {
        let stamp = self.stamp.take();
        create(layers, self.stamp_in(layer))?.write_all(&stamp.unwrap_or_default())?;
        fs::mkdirat(layers, layer.join(&self.name), Mode::RWXU)?;
        let (upper, copy) = (self.upper, Root::from(open_dir(layers, layer.join(&self.name))?));
        let (dirs, mut others): (Vec<_>, Vec<_>) = self.entries.into_iter().partition(|(_, it)| it.is_dir());
        for (path, _) in &dirs {
            make_dir(&copy, path)?;
            if open_dir(upper, path).is_ok_and(|dir| is_opaque(&dir)) {
                fs::fsetxattr(open_dir(&copy, path)?, OPAQUE, b"y", XattrFlags::empty())?;
            }
        }
        in_batches(&mut others, |batch| {
            batch.iter().try_for_each(|(path, meta)| {
                let (from, to) = (parent(upper, path), parent(&copy, path)?);
                let copied = from
                    .ok()
                    .filter(|_| meta.kind != FileKind::Device)
                    .map(|it| copy_entry(path, *meta, &it, &to));
                // What cannot be read must still hide the image's file.
                match copied.transpose()? {
                    Some(true) => Ok(()),
                    _ => make_whiteout(&copy, path),
                }
            })
        })?;
        dirs.iter().rev().try_for_each(|(path, meta)| finish(open_dir(&copy, path)?, &(*meta).into()))
    }
}

/// Differs once anything has been written. `None` if a later write could leave it the same, as within a tick.
fn stamp(entries: &[(PathBuf, Meta)], settled_ns: i64) -> Option<Vec<u8>> {
    let mut hasher = blake3::Hasher::new();
    for (path, Meta { inode, changed_ns, .. }) in entries {
        hasher.update(path.as_os_str().as_encoded_bytes()).update(&[0]).update(&inode.to_le_bytes());
        hasher.update(&Some(changed_ns).filter(|it| **it < settled_ns)?.to_le_bytes());
    }
    Some(hasher.finalize().as_bytes().into())
}

fn too_large() -> Error {
    let Size { paths, bytes } = BUDGET;
    let message = format_args!(
        "the branch needs a copy of what the workspace has changed in its image, which passes {paths} paths or {bytes} bytes"
    );
    Error::new(
        Code::TooLarge,
        message,
        "Make a branch that is not pinned, or put more into the image itself.",
    )
}
