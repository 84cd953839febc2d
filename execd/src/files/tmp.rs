//! Carrying temporary files from a cell that stops for being idle to the next one.
//!
//! They live in memory, which bounds their size and goes with the cell. So execd copies them to its state directory,
//! and the next execd copies them back before any command runs. The host deletes that copy.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::{Code, Digest, Done, Error, FileKind, Result, SaveTmp};
use execd_tree::errors::os_error;
use execd_tree::path::is_staged;
use execd_tree::{Entry, Journal, Meta, New, READ, Receipt, Root, Transaction, beneath};
use rustix::fs::{self, Access, AtFlags, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::listing::Listing;
use crate::context::blocking;

/// The copy's name in the state directory.
pub const SAVED_TMP: &str = "tmp";
/// The most entries and bytes that are saved from one directory.
pub(super) const MOST: (usize, u64) = (100_000, 1 << 30);
/// So many are put back without holding up a cell's start.
pub(super) const SMALL: (usize, u64) = (1000, 16 << 20);
/// A longer path would not fit beneath the copy's working names.
const LONGEST_PATH: usize = 4000;

#[derive(Default)]
pub(crate) struct Tmp {
    state: Option<OwnedFd>,
    dirs: Vec<Dir>,
}

struct Dir {
    /// Opened at the start, since a grant may be mounted over it.
    root: Arc<Root>,
    /// The name of its copy.
    name: PathBuf,
    /// What the sandbox has put there, as mount points.
    given: BTreeSet<PathBuf>,
}

impl Tmp {
    /// Opens these directories, and puts back what was saved of them.
    pub fn restore(paths: &[(&str, PathBuf)], state: Option<&OwnedFd>) -> io::Result<Self> {
        let Some(state) = state.filter(|_| !paths.is_empty()) else { return Ok(Self::default()) };
        let (saved, mut dirs) = (open_saved(state).ok().map(Arc::new), Vec::new());
        for (name, path) in paths {
            let (root, name) = (Arc::new(Root::open(path)?), PathBuf::from(name));
            let given = root.children("".as_ref()).map_err(io::Error::other)?.into_iter().collect();
            let dir = Dir { root, name, given };
            saved.iter().for_each(|saved| dir.restore(saved));
            dirs.push(dir);
        }
        Ok(Self { state: Some(state.try_clone()?), dirs })
    }

    fn save(&self, most: (usize, u64)) -> Result<()> {
        let Some(state) = &self.state else { return Ok(()) };
        let save = |dir: &Dir| {
            let listing = dir.list(most)?;
            if listing.0.len() == 1 {
                return Ok(());
            }
            let made = fs::mkdirat(state, SAVED_TMP, Mode::RWXU);
            let saved = made.or_else(|errno| if errno == Errno::EXIST { Ok(()) } else { Err(errno) });
            let saved = saved.and_then(|()| open_saved(state));
            put(
                &listing,
                &dir.root,
                &saved.map_err(|errno| os_error("save", "tmp".as_ref(), errno))?,
                &dir.name,
            )
        };
        // One that is too large does not cost the others.
        Vec::from_iter(self.dirs.iter().map(save)).into_iter().collect()
    }
}

pub(crate) async fn save_tmp(tmp: Arc<Tmp>, SaveTmp { only_if_small }: SaveTmp) -> Result<Done> {
    blocking(move || tmp.save(if only_if_small { SMALL } else { MOST })).await.map(|()| Done {})
}

impl Dir {
    fn list(&self, (entries, bytes): (usize, u64)) -> Result<Listing> {
        let top = Meta::of(&*self.root).map_err(|errno| os_error("save", "tmp".as_ref(), errno))?;
        let listing = Listing::of(&self.root, ("".as_ref(), top), entries, |path| Ok(self.look(path)))?;
        if listing.bytes() > bytes {
            let message = format_args!("the temporary files have more than {bytes} bytes");
            return Err(Error::new(Code::TooLarge, message, "Keep large files in the home."));
        }
        Ok(listing)
    }

    /// Describes an entry that commands made, if it can be copied. What is mounted here is not theirs.
    fn look(&self, path: &Path) -> Option<Meta> {
        let is_working = path.file_name().is_some_and(|name| is_staged(name.as_encoded_bytes()));
        if is_working || self.given.contains(path) || path.as_os_str().len() > LONGEST_PATH {
            return None;
        }
        let open =
            |flags| beneath(&*self.root, path, flags, ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV);
        let meta = open(OFlags::PATH | OFlags::NOFOLLOW).and_then(Meta::of).ok()?;
        let can_be_copied = match meta.kind {
            FileKind::File => open(READ).is_ok(),
            FileKind::Directory => {
                open(READ).and_then(|dir| fs::accessat(dir, ".", Access::EXEC_OK, AtFlags::empty())).is_ok()
            }
            kind => matches!(kind, FileKind::Symlink | FileKind::Fifo),
        };
        can_be_copied.then_some(meta)
    }

    /// Each name comes back whole or not at all, as when the cell has less room now, or a mount by that name.
    fn restore(&self, saved: &Arc<Root>) {
        for path in saved.children(&self.name).unwrap_or_default() {
            let (Some(name), Ok(meta)) = (path.file_name(), saved.stat(&path)) else { continue };
            let listing = Listing::of(saved, (&path, meta), usize::MAX, |path| saved.look(path));
            let _ = listing.and_then(|listing| put(&listing, saved, &self.root, name.as_ref()));
        }
    }
}

fn open_saved(state: &OwnedFd) -> rustix::io::Result<Root> {
    beneath(state, SAVED_TMP.as_ref(), OFlags::PATH | OFlags::DIRECTORY, ResolveFlags::NO_SYMLINKS)
        .map(Root::from)
}

/// Copies a listing to a path where nothing is. It needs no journal: after a crash, the source is still there or
/// would be gone anyway.
fn put(listing: &Listing, from: &Arc<Root>, to: &Root, path: &Path) -> Result<()> {
    if to.look(path)?.is_some() {
        return Err(os_error("write", path, Errno::EXIST));
    }
    let mut transaction = Transaction::default();
    transaction.put(&Entry { path: path.into(), found: None }, New::Copy(listing.pieces(from, path)?))?;
    let receipt = Receipt { id: String::new(), digest: Digest::of(&SaveTmp::default().into()), reply: None };
    transaction.commit(to, &mut Journal::default(), |_| Ok(((), receipt)))
}
