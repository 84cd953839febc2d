//! Builds a copy of an entry, or of a whole tree, under one temporary name.
//!
//! Each thread opens one source at a time, and a tree needs one step however much it holds.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use execd_proto::Result;
use rustix::fs::{self, FileType, Mode, OFlags};

use super::dirs::Dirs;
use super::inherit::{copy_xattrs, give_group, inherit, set_mode};
use super::plan::Plan;
use super::put::Put;
use super::step::{chmod, modified_at, touch};
use super::{MODE_BITS, Placed, Report};
use crate::data::{fingerprint, hash64};
use crate::errors::os_error;
use crate::parallel::in_batches;
use crate::path::to_bytes;
use crate::root::{Meta, Root};
use crate::umask;

/// A reflink first writes its source to disk, which for a small, new file takes longer than a copy.
const MIN_CLONED: u64 = 1 << 20;

/// One entry of a copy.
pub struct Piece {
    /// Its final path.
    pub path: PathBuf,
    /// Its type and content.
    pub shape: Shape,
    /// Its permission bits.
    pub mode: u32,
    /// Its mtime.
    pub modified_ns: i64,
    /// The group that it must have, unless it replaces a file.
    pub group: Option<u32>,
}

/// The type and content of a [`Piece`].
pub enum Shape {
    /// A regular file, copied with its xattrs. It keeps the owner, group, ACL and user xattrs of one that it replaces.
    File {
        /// Where the original is.
        root: Arc<Root>,
        /// The original's resolved path.
        path: PathBuf,
        /// How many bytes to copy.
        size: u64,
    },
    /// A directory.
    Directory,
    /// A symlink with this target.
    Symlink(Vec<u8>),
    /// A named pipe.
    Fifo,
}

/// Builds the copy that goes to `top`, and returns the step that moves it there.
pub(super) fn build(
    plan: &Plan,
    top: &Path,
    pieces: &[Piece],
    report: &mut Report,
    dirs: &mut Dirs,
) -> Result<Put> {
    let reuse = OnceLock::new();
    let make = |piece: &Piece, dirs: &mut Dirs| -> Result<Placed> {
        let mut staged = plan.staged[top].clone();
        staged.extend(piece.path.iter().skip(top.iter().count()));
        let failed = |error| os_error("write", &piece.path, error);
        let is_file = matches!(piece.shape, Shape::File { .. });
        let old = (is_file && piece.path == top).then(|| plan.predecessor(top, None)).flatten();
        let (meta, hash) = match &piece.shape {
            Shape::File { root, path, size } => {
                let source = root.open_to_read(path).map_err(|errno| os_error("read", &piece.path, errno))?;
                let mode = piece.mode & MODE_BITS;
                let (file, hash) = file(piece, &source, *size, &staged, dirs).map_err(failed)?;
                let meta = match &old {
                    Some(old) => inherit(&file, old, mode, dirs).map(|(meta, how)| {
                        reuse.get_or_init(|| how);
                        meta
                    })?,
                    None => with_mode(&file, mode).map_err(failed)?,
                };
                (meta, Some(hash))
            }
            _ => (other(piece, &staged, dirs).map_err(failed)?, None),
        };
        if let (Some(group), None) = (piece.group, &old) {
            give_group(&staged, &piece.path, group, dirs)?;
        }
        plan.copied.fetch_add(1, Ordering::Relaxed);
        Ok(Placed { mode: meta.mode, size: meta.size, hash, copy: Some(meta), ..Placed::default() })
    };
    // Once the top and every directory are there, the rest can be made in any order.
    let (mut first, mut rest): (Vec<_>, Vec<_>) = pieces
        .iter()
        .map(|piece| (piece, Placed::default()))
        .partition(|(piece, _)| piece.path == top || matches!(piece.shape, Shape::Directory));
    let make_all = |batch: &mut [(&Piece, Placed)], dirs: &mut Dirs| {
        batch.iter_mut().try_for_each(|(piece, placed)| make(piece, dirs).map(|made| *placed = made))
    };
    make_all(&mut first, dirs)?;
    let root = dirs.root;
    in_batches(&mut rest, |batch| make_all(batch, &mut Dirs::new(root)))?;

    let all = || first.iter().chain(&rest);
    report.0.extend(all().map(|(piece, placed)| (piece.path.clone(), *placed)));
    let sum = all().filter_map(|(_, placed)| placed.copy).map(copy_stamp).fold(0, u64::wrapping_add);
    let inode = report.at(top).copy.map_or(0, |meta| meta.inode);
    let (from, to, reuse) = (to_bytes(&plan.staged[top]), to_bytes(top), reuse.into_inner().flatten());
    Ok(Put { from, to, inode, copy_stamp: Some(sum), reuse, ..Put::default() })
}

fn file(
    piece: &Piece,
    source: &File,
    size: u64,
    staged: &Path,
    dirs: &mut Dirs,
) -> io::Result<(File, blake3::Hash)> {
    let (dir, name) = dirs.parent(staged)?;
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    // It must be writable until it has its xattrs.
    let file = File::from(fs::openat(dir, name, flags, Mode::from_raw_mode(piece.mode & MODE_BITS | 0o200))?);
    let hash = match size < MIN_CLONED {
        true => copy_xattrs(source, &file).and_then(|_| fingerprint(source, size, Some(&file)))?,
        false => clone_or_copy(source, size, &file)?,
    };
    fs::futimens(&file, &modified_at(piece.modified_ns))?;
    Ok((file, hash))
}

/// Fills the empty file `copy`, which is open for reading too, and returns its fingerprint. The two share their
/// blocks where the file system can do that.
pub fn clone_or_copy(file: &File, size: u64, copy: &File) -> io::Result<blake3::Hash> {
    copy_xattrs(file, copy)?;
    match fs::ioctl_ficlone(copy, file) {
        Ok(()) => copy.set_len(size).and_then(|()| fingerprint(copy, size, None)),
        Err(_) => fingerprint(file, size, Some(copy)),
    }
}

fn with_mode(file: &File, mode: u32) -> io::Result<Meta> {
    let meta = Meta::of(file)?;
    if meta.mode == mode { Ok(meta) } else { set_mode(file, mode) }
}

fn other(piece: &Piece, staged: &Path, dirs: &mut Dirs) -> io::Result<Meta> {
    let (dir, name) = dirs.parent(staged)?;
    match &piece.shape {
        Shape::Symlink(target) => fs::symlinkat(&target[..], &dir, name)?,
        Shape::Fifo => {
            fs::mknodat(&dir, name, FileType::Fifo, Mode::RUSR, 0)?;
            chmod(dirs, staged, piece.mode)?;
        }
        // A directory keeps mode u+rwx until the commit finishes, so that it can be filled, renamed and removed.
        _ => {
            umask::under(Some(0), piece.mode & MODE_BITS | 0o700, |mode| fs::mkdirat(&dir, name, mode))?;
            return Ok(Meta::at(dir, name)?);
        }
    }
    touch(dirs, staged, piece.modified_ns)?;
    Ok(Meta::at(dir, name)?)
}

/// A number that differs once an entry has been written to or replaced.
pub(super) fn copy_stamp(meta: Meta) -> u64 {
    let (inode, size, time) = if meta.is_dir() { (meta.inode, 0, 0) } else { meta.version() };
    hash64(&[[inode, size, time as u64].map(u64::to_le_bytes).as_flattened()])
}
