//! Directories by descriptor. Each step opens one name and follows no link, so whatever is renamed or swapped
//! meanwhile, no step leaves the directory that it started in.

use std::fs::File;
use std::os::fd::{BorrowedFd, OwnedFd};

use execd_proto::FileKind;
use execd_tree::{Meta, READ, dir};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, openat, statat};
use rustix::io::Result;

use super::filter::Rules;

const STEP: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);

/// An open directory.
pub(super) struct Dir {
    pub fd: OwnedFd,
    /// From the root, which is empty, or absolute.
    pub path: Vec<u8>,
    pub rules: Rules,
}

/// Opens a directory to look names up in, which needs no right to list it.
pub(super) fn open_dir(parent: BorrowedFd, name: &[u8]) -> Result<OwnedFd> {
    openat(parent, name, STEP | OFlags::PATH | OFlags::DIRECTORY, Mode::empty())
}

/// Opens a regular file, and gives its size. `None` if it is something else, which is never waited for.
pub(super) fn open_file(parent: BorrowedFd, name: &[u8]) -> Result<Option<(File, u64)>> {
    let file = openat(parent, name, STEP | READ, Mode::empty())?;
    let meta = Meta::of(&file)?;
    Ok((meta.kind == FileKind::File).then(|| (file.into(), meta.size)))
}

/// The type of one name in a directory, without following it.
pub(super) fn type_at(parent: BorrowedFd, name: &[u8]) -> Result<FileType> {
    statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).map(|stat| FileType::from_raw_mode(stat.st_mode))
}

/// A sorted run of a directory's names.
#[derive(Default)]
pub(super) struct Names {
    pub sorted: Vec<(Box<[u8]>, FileType)>,
    /// The directory has no later name.
    pub complete: bool,
}

impl Names {
    /// Reads the first `most` names that are not before `from`. Memory is bounded by `most`, not by the directory.
    pub fn read(dir: BorrowedFd, from: &[u8], most: usize) -> Result<Self> {
        let listable = openat(dir, ".", STEP | OFlags::DIRECTORY, Mode::empty())?;
        let mut names = Self { sorted: Vec::new(), complete: true };
        dir::for_each(listable, |name, kind| {
            if name.as_encoded_bytes() >= from {
                names.sorted.push((name.as_encoded_bytes().into(), kind));
            }
            if names.sorted.len() == 2 * most {
                names.keep_first(most);
            }
            Ok(())
        })?;
        names.keep_first(most);
        names.sorted.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        // A name that is replaced while the directory is read can come twice.
        names.sorted.dedup_by(|a, b| a.0 == b.0);
        Ok(names)
    }

    fn keep_first(&mut self, most: usize) {
        if self.sorted.len() > most {
            self.sorted.select_nth_unstable_by(most, |a, b| a.0.cmp(&b.0));
            self.sorted.truncate(most);
            self.complete = false;
        }
    }
}

pub(super) fn components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
}

pub(super) fn join(dir: &[u8], name: &[u8]) -> Vec<u8> {
    if matches!(dir, [] | [b'/']) { [dir, name].concat() } else { [dir, b"/", name].concat() }
}

/// The directory that a path is in, and its name there.
pub(super) fn split(path: &[u8]) -> (&[u8], &[u8]) {
    memchr::memrchr(b'/', path).map_or((&[], path), |slash| (&path[..slash.max(1)], &path[slash + 1..]))
}

pub(super) fn name_of(path: &[u8]) -> &[u8] {
    split(path).1
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::fd::AsFd;

    #[test]
    fn a_directory_larger_than_memory_allows_is_read_in_sorted_runs() {
        let scratch = tempfile::tempdir().unwrap();
        let all: Vec<_> = (0..50).map(|n| format!("{n:02}").into_bytes()).collect();
        (0..50).for_each(|n| std::fs::write(scratch.path().join(format!("{n:02}")), "").unwrap());
        let dir = File::open(scratch.path()).unwrap();
        for (from, most, wanted, complete) in
            [("", 7, 0..7, false), ("20", 7, 20..27, false), ("43", 7, 43..50, true), ("", 25, 0..25, false)]
        {
            let names = Names::read(dir.as_fd(), from.as_bytes(), most).unwrap();
            let got: Vec<_> = names.sorted.iter().map(|(name, _)| name.to_vec()).collect();
            assert_eq!((&got[..], names.complete), (&all[wanted], complete));
        }
    }
}
