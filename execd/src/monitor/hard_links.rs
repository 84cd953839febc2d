//! Breaks hard links from installed files to files outside the workspace. uv, pnpm and conda link them from a cache
//! that all projects share, and no mount keeps a write through one link from reaching the others.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, io};

use execd_proto::{Code, Error, Result, Retry};
use execd_tree::Root;
use execd_tree::parallel::in_batches;
use execd_tree::path::{show, split};
use rustix::fs::{
    self, Access, AtFlags, FileType, Gid, Mode, OFlags, RenameFlags, Stat, Timespec, Timestamps,
};
use rustix::io::Errno;

use super::walk::{Dir, Visitor, walk};

/// The memory for the names of one round. What does not fit is left for the next.
const MAX_NAME_BYTES: usize = 64 << 20;

/// How many files are copied, of how many.
#[derive(Default)]
pub(super) struct Progress(AtomicUsize, AtomicUsize);

impl fmt::Display for Progress {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (self.0.load(Relaxed), self.1.load(Relaxed)) {
            (_, 0) => Ok(()),
            (done, all) => {
                write!(out, "copying files that are linked from an installer's cache: {done} of {all}")
            }
        }
    }
}

/// An inode with several names.
#[derive(Default)]
struct Linked {
    /// Those in the workspace.
    names: Vec<PathBuf>,
    links: usize,
    installed: bool,
}

struct Links;

impl Visitor for Links {
    type Found = Vec<(PathBuf, Stat)>;

    fn visit(&self, opened: &OwnedFd, dir: &Dir, name: &OsStr, is_dir: bool, found: &mut Self::Found) {
        let stat = (!is_dir).then(|| fs::statat(opened, name, AtFlags::SYMLINK_NOFOLLOW).ok()).flatten();
        let linked = stat.filter(|it| it.st_nlink > 1 && FileType::from_raw_mode(it.st_mode).is_file());
        if let Some(stat) = linked.filter(|_| found.len() < MAX_NAME_BYTES / 512) {
            found.push((dir.path.join(name), stat));
        }
    }
}

/// Copies each installed file that has a name outside the workspace, and says how many those were. Names inside
/// that shared an inode share the copy. `top` is the workspace.
pub(super) fn separate(root: &Root, top: Dir, progress: &Progress) -> Result<usize> {
    let (mut inodes, mut bytes) = (HashMap::<_, Linked>::new(), 0);
    walk(root, vec![top], &Links, |dir, found| {
        for (path, stat) in found.into_iter().flatten() {
            // Installed files get twice the budget, so that other links cannot crowd them out.
            if bytes < if dir.installed { 2 * MAX_NAME_BYTES } else { MAX_NAME_BYTES } {
                bytes += path.as_os_str().len() + 128;
                let linked = inodes.entry((stat.st_dev, stat.st_ino)).or_default();
                (linked.links, linked.installed) =
                    (stat.st_nlink as usize, linked.installed || dir.installed);
                linked.names.push(path);
            }
        }
    });
    let mut shared: Vec<_> =
        inodes.into_values().filter(|it| it.installed && it.names.len() < it.links).collect();
    shared.sort_unstable_by(|a, b| a.names[0].as_os_str().cmp(b.names[0].as_os_str()));

    progress.0.store(0, Relaxed);
    progress.1.store(shared.len(), Relaxed);
    let copied = AtomicUsize::new(0);
    let done = in_batches(&mut shared, |batch| {
        batch.iter().try_for_each(|Linked { names, .. }| {
            let mut copy = None;
            for name in names {
                match replace(root, name, copy) {
                    Ok(true) => copy = copy.or(Some(name)),
                    Ok(false) => {}
                    // It changed or vanished meanwhile. Counting it as copied causes another round.
                    Err(error) if error.kind() == io::ErrorKind::NotFound => _ = copied.fetch_add(1, Relaxed),
                    Err(error) => return Err(cannot_copy(name, &error)),
                }
            }
            copied.fetch_add(copy.is_some().into(), Relaxed);
            progress.0.fetch_add(1, Relaxed);
            Ok(())
        })
    });
    progress.1.store(0, Relaxed);
    done.map(|()| copied.into_inner())
}

/// Replaces a file with a copy, or with a link to the `earlier` copy. Returns false if no command could write it
/// anyway.
fn replace(root: &Root, path: &Path, earlier: Option<&PathBuf>) -> io::Result<bool> {
    let (dir, name) = split(path);
    let dir = root.open_resolved(dir, OFlags::RDONLY | OFlags::DIRECTORY)?;
    let old = fs::statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
    let can_change = match fs::accessat(&dir, name, Access::WRITE_OK, AtFlags::empty()) {
        Err(Errno::ROFS) => false,
        writable => writable.is_ok() || old.st_uid == rustix::process::geteuid().as_raw(),
    };
    let is_read_only = fs::fstatvfs(&dir)?.f_flag.contains(fs::StatVfsMountFlags::RDONLY);
    if !can_change || is_read_only || !FileType::from_raw_mode(old.st_mode).is_file() {
        return Ok(false);
    }
    // Listings skip a name of this form. It is derived from the inode, so the next attempt removes one that a crash
    // left.
    let staged = format!(".execd-{:024x}", old.st_ino);
    with_writable(&dir, || {
        let _ = fs::unlinkat(&dir, &staged, AtFlags::empty());
        let made = match earlier.map(|earlier| link(root, earlier, &dir, &staged)) {
            // A submodule's git directory is a mount of its own.
            Some(Err(error)) if error.kind() == io::ErrorKind::CrossesDevices => {
                copy(&dir, name, &old, &staged)
            }
            linked => linked.unwrap_or_else(|| copy(&dir, name, &old, &staged)),
        };
        let swapped = made.and_then(|()| swap(&dir, &staged, name, &old));
        let _ = fs::unlinkat(&dir, &staged, AtFlags::empty());
        swapped.map(|()| true)
    })
}

/// Runs `work` with the directory made writable. A read-only mode is no protection, since a command can chmod it too.
fn with_writable<T>(dir: &OwnedFd, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    // Keeps one thread from restoring the mode while another is still working in the same directory.
    static UNLOCKING: std::sync::RwLock<()> = std::sync::RwLock::new(());
    let shared = UNLOCKING.read();
    let mode = Mode::from_raw_mode(fs::fstat(dir)?.st_mode);
    if mode.contains(Mode::WUSR) {
        return work();
    }
    drop(shared);
    let _alone = UNLOCKING.write();
    fs::fchmod(dir, mode | Mode::WUSR)?;
    let done = work();
    fs::fchmod(dir, mode)?;
    done
}

fn copy(dir: &OwnedFd, name: &OsStr, old: &Stat, staged: &str) -> io::Result<()> {
    let flags = OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let mut from = File::from(fs::openat(dir, name, flags, Mode::empty())?);
    let flags = flags | OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
    let mut to = File::from(fs::openat(dir, staged, flags, Mode::RUSR | Mode::WUSR)?);
    // This is copy_file_range, which makes a reflink where the filesystem has them.
    io::copy(&mut from, &mut to)?;
    // A cell may not have the group.
    let _ = fs::fchown(&to, None, Some(Gid::from_raw(old.st_gid)));
    fs::fchmod(&to, Mode::from_raw_mode(old.st_mode & 0o777))?;
    let last_access = Timespec { tv_sec: old.st_atime as _, tv_nsec: old.st_atime_nsec as _ };
    let last_modification = Timespec { tv_sec: old.st_mtime as _, tv_nsec: old.st_mtime_nsec as _ };
    Ok(fs::futimens(&to, &Timestamps { last_access, last_modification })?)
}

fn link(root: &Root, earlier: &Path, dir: &OwnedFd, staged: &str) -> io::Result<()> {
    let (from, name) = split(earlier);
    let from = root.open_resolved(from, OFlags::PATH | OFlags::DIRECTORY)?;
    Ok(fs::linkat(from, name, dir, staged, AtFlags::empty())?)
}

/// Exchanges the two names. `NotFound` if the file is no longer `old`, so that a concurrent write is not lost.
fn swap(dir: &OwnedFd, staged: &str, name: &OsStr, old: &Stat) -> io::Result<()> {
    let version = |it: &Stat| (it.st_ino, it.st_size, it.st_mtime, it.st_mtime_nsec);
    let is_old = |name: &OsStr| {
        fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).is_ok_and(|it| version(&it) == version(old))
    };
    let exchange = || fs::renameat_with(dir, staged, dir, name, RenameFlags::EXCHANGE);
    if !is_old(name) {
        return Err(Errno::NOENT.into());
    }
    Ok(match exchange() {
        Ok(()) if !is_old(staged.as_ref()) => exchange().and(Err(Errno::NOENT)),
        Err(Errno::INVAL | Errno::NOSYS) => fs::renameat(dir, staged, dir, name),
        exchanged => exchanged,
    }?)
}

fn cannot_copy(path: &Path, error: &io::Error) -> Error {
    let message = format_args!(
        "{} is a hard link to a file outside the workspace, and cannot be copied before commands run: {error}",
        show(path)
    );
    let next = "Make room for the copy, or remove the file, or install it again without hard links.";
    Error::new(Code::Io, message, next).with_retry(Retry::AfterChange)
}
