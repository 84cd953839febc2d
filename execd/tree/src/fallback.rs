//! Emulates openat2 with `RESOLVE_BENEATH` on a kernel that lacks it, by opening one name at a time with `O_NOFOLLOW`.
//!
//! The kernel never follows a symlink here, and each `..` must lead back to the directory that the walk came from. Any
//! sign of a concurrent rename gives EAGAIN, as openat2 does.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::{Errno, Result};

use crate::root::MAX_SYMLINKS;

const PATH_MAX: usize = libc::PATH_MAX as usize;
const PASSING: OFlags = OFlags::PATH.union(OFlags::DIRECTORY);

/// Opens `path` as openat2 does with `RESOLVE_BENEATH`. Of `resolve`, it heeds `NO_SYMLINKS` and `NO_XDEV`.
pub(crate) fn open(
    top: BorrowedFd,
    path: &[u8],
    mut flags: OFlags,
    resolve: ResolveFlags,
) -> Result<OwnedFd> {
    let (mut ahead, mut symlinks) = (Vec::new(), 0);
    push(&mut ahead, path, &mut flags)?;
    let mount = resolve.contains(ResolveFlags::NO_XDEV).then(|| mount_of(top)).transpose()?;
    // Ancestors are remembered by device and inode, so that depth costs no descriptors.
    let (mut current, mut above) = (None::<OwnedFd>, Vec::new());

    while let Some(name) = ahead.pop() {
        let dir = current.as_ref().map_or(top, AsFd::as_fd);
        let came_from = (name == b"..").then(|| above.last().copied().ok_or(Errno::XDEV)).transpose()?;
        let next = match step(dir, &name, if ahead.is_empty() { flags } else { PASSING })? {
            Found::Entry(next) => next,
            Found::Symlink(link) => {
                symlinks += 1;
                if symlinks > MAX_SYMLINKS || resolve.contains(ResolveFlags::NO_SYMLINKS) {
                    return Err(Errno::LOOP);
                }
                push(&mut ahead, fs::readlinkat(link, "", Vec::new())?.as_bytes(), &mut flags)?;
                continue;
            }
        };
        if came_from.is_some() && came_from != Some(identity(&next)?) {
            return Err(Errno::AGAIN);
        }
        if mount.is_some() && mount != Some(mount_of(&next)?) {
            return Err(Errno::XDEV);
        }
        if ahead.is_empty() {
            return still_beneath(top, dir, above.len()).map(|()| next);
        }
        match &name[..] {
            b"." => {}
            b".." => drop(above.pop()),
            _ => above.push(identity(dir)?),
        }
        current = Some(next);
    }
    Err(Errno::NOENT)
}

/// Puts the names of a relative path on the stack, first name on top.
fn push(ahead: &mut Vec<Vec<u8>>, path: &[u8], flags: &mut OFlags) -> Result<()> {
    match path {
        [] => return Err(Errno::NOENT),
        _ if path.len() >= PATH_MAX => return Err(Errno::NAMETOOLONG),
        [b'/', ..] => return Err(Errno::XDEV),
        [.., b'/'] if ahead.is_empty() => *flags = (*flags | OFlags::DIRECTORY) - OFlags::NOFOLLOW,
        _ => {}
    }
    ahead.extend(path.rsplit(|byte| *byte == b'/').filter(|name| !name.is_empty()).map(Vec::from));
    Ok(())
}

enum Found {
    Entry(OwnedFd),
    /// One that is to be followed.
    Symlink(OwnedFd),
}

fn step(dir: BorrowedFd, name: &[u8], flags: OFlags) -> Result<Found> {
    let open = |flags| fs::openat(dir, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty());
    let kind = |entry: &OwnedFd| fs::fstat(entry).map(|stat| FileType::from_raw_mode(stat.st_mode));
    match open(flags) {
        opened if flags.contains(OFlags::NOFOLLOW) => opened.map(Found::Entry),
        Ok(entry) if flags & PASSING == OFlags::PATH && kind(&entry)?.is_symlink() => {
            Ok(Found::Symlink(entry))
        }
        Err(refusal @ (Errno::LOOP | Errno::NOTDIR)) => {
            let entry = open(OFlags::PATH)?;
            match kind(&entry)? {
                FileType::Symlink => Ok(Found::Symlink(entry)),
                kind if refusal == Errno::NOTDIR && !kind.is_dir() => Err(refusal),
                _ => Err(Errno::AGAIN),
            }
        }
        opened => opened.map(Found::Entry),
    }
}

/// Checks that `dir` is still `depth` levels beneath `top`, and was not renamed out of it during the walk.
fn still_beneath(top: BorrowedFd, dir: BorrowedFd, mut depth: usize) -> Result<()> {
    let mut reached = None::<OwnedFd>;
    while depth > 0 {
        let levels = depth.min(PATH_MAX / 4);
        let from = reached.as_ref().map_or(dir, AsFd::as_fd);
        reached = Some(fs::openat(from, "../".repeat(levels), PASSING | OFlags::CLOEXEC, Mode::empty())?);
        depth -= levels;
    }
    match reached {
        Some(reached) if identity(&reached)? != identity(top)? => Err(Errno::AGAIN),
        _ => Ok(()),
    }
}

fn identity(entry: impl AsFd) -> Result<(u64, u64)> {
    fs::fstat(entry).map(|stat| (stat.st_dev, stat.st_ino))
}

/// Where the kernel does not number its mounts, the device tells them apart.
fn mount_of(entry: impl AsFd) -> Result<u64> {
    match fs::statx(&entry, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID) {
        Ok(found) if found.stx_mask & StatxFlags::MNT_ID.bits() != 0 => Ok(found.stx_mnt_id),
        _ => Ok(identity(entry)?.0),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn every_short_path_opens_or_fails_as_with_openat2() {
        let scratch = tempfile::tempdir().unwrap();
        let at = |path: &str| scratch.path().join("top").join(path);
        std::fs::create_dir_all(at("d/d")).unwrap();
        let links = [("in", "d"), ("up", ".."), ("abs", "/"), ("loop", "loop"), ("lf", "f"), ("slash", "f/")];
        for dir in ["", "d/"] {
            std::fs::write(at(&format!("{dir}f")), "").unwrap();
            links.iter().for_each(|(name, target)| symlink(target, at(&format!("{dir}{name}"))).unwrap());
        }
        (0..=MAX_SYMLINKS).for_each(|n| symlink(format!("{}", n + 1), at(&n.to_string())).unwrap());
        std::fs::write(at(&(MAX_SYMLINKS + 1).to_string()), "").unwrap();

        let names = ["d", "f", "none", ".", "..", "", "in", "up", "abs", "loop", "lf", "slash"];
        let longer = |paths: &[String]| -> Vec<_> {
            paths.iter().flat_map(|path| names.map(|name| format!("{path}/{name}"))).collect()
        };
        let one = names.map(String::from).to_vec();
        let edges = vec!["0".into(), "1".into(), "./".repeat(2047) + "f", "./".repeat(2048)];
        compare(&at(""), &[longer(&longer(&one)), longer(&one), one, edges].concat());
        compare("/".as_ref(), &["proc", "proc/..", "proc/version", "dev/null"].map(String::from));
    }

    fn compare(top: &std::path::Path, paths: &[String]) {
        let top = fs::open(top, PASSING, Mode::empty()).unwrap();
        let (path_only, no_follow) = (OFlags::PATH, OFlags::NOFOLLOW);
        for flags in
            [OFlags::RDONLY, no_follow, path_only, path_only | no_follow, PASSING, PASSING | no_follow]
        {
            for resolve in [ResolveFlags::empty(), ResolveFlags::NO_SYMLINKS, ResolveFlags::NO_XDEV] {
                for path in paths {
                    let kernel =
                        || fs::openat2(&top, path, flags, Mode::empty(), resolve | ResolveFlags::BENEATH);
                    // Any rename on the machine can make the kernel give up, and count links twice.
                    let ours = open(top.as_fd(), path.as_bytes(), flags, resolve).and_then(identity);
                    let agrees = (0..1000).any(|_| kernel().and_then(identity) == ours);
                    assert!(agrees, "{path:?} {flags:?} {resolve:?}: {ours:?}, not {:?}", kernel());
                }
            }
        }
    }

    #[test]
    fn a_directory_that_was_carried_out_is_noticed() {
        let scratch = tempfile::tempdir().unwrap();
        let at = |path: &str| scratch.path().join(path);
        std::fs::create_dir_all(at("top/a/b")).unwrap();
        let [top, inner] = ["top", "top/a/b"].map(|path| fs::open(at(path), PASSING, Mode::empty()).unwrap());
        assert_eq!(still_beneath(top.as_fd(), inner.as_fd(), 2), Ok(()));
        std::fs::rename(at("top/a"), at("a")).unwrap();
        assert_eq!(still_beneath(top.as_fd(), inner.as_fd(), 2), Err(Errno::AGAIN));
    }
}
