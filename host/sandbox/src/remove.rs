//! Deleting a tree that commands filled. It may be deeper than any stack, and hold locked directories and
//! symlinks that lead anywhere.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags, chmodat, openat, renameat, unlinkat};
use rustix::io::Errno;
use rustix::thread::CapabilitySet;

/// Deletes a directory that no process is using. One that is missing is fine.
pub fn tree(path: &Path) -> io::Result<()> {
    let top = match open(CWD, path) {
        Err(Errno::NOENT) => return Ok(()),
        top => top?,
    };
    // Each round empties the directories at the top, moving theirs up for the next. So two are open at most.
    loop {
        match std::fs::remove_dir(path) {
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
            removed => return removed,
        }
        clear(&top, |name| {
            let dir = open(&top, name)?;
            clear(&dir, |child| renameat(&dir, child, &top, execd_proto::fresh_id()))?;
            unlinkat(&top, name, AtFlags::REMOVEDIR)
        })?;
    }
}

/// Whether this thread can enter any directory. The uid 0 of a cell cannot.
fn overrides_modes() -> bool {
    rustix::thread::capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::DAC_OVERRIDE))
}

fn open(dir: impl rustix::fd::AsFd, name: impl rustix::path::Arg) -> Result<OwnedFd, Errno> {
    openat(dir, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

/// Unlinks what is not a directory, and unlocks and hands over what is.
fn clear(
    dir: &OwnedFd,
    mut directory: impl FnMut(&std::ffi::CStr) -> Result<(), Errno>,
) -> Result<(), Errno> {
    for entry in Dir::read_from(dir)? {
        let entry = entry?;
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        match unlinkat(dir, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => {
                // Root needs no unlocking, and so never names a path to a call that follows symlinks.
                if !overrides_modes() {
                    chmodat(dir, name, Mode::RWXU, AtFlags::empty())?;
                }
                directory(name)?;
            }
            Ok(()) | Err(Errno::NOENT) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use rustix::fs::{fchmod, mkdirat, symlinkat};

    use super::*;

    #[test]
    fn a_deep_locked_tree_goes_and_what_it_links_to_stays() {
        let scratch = tempfile::tempdir().unwrap();
        let (top, kept) = (scratch.path().join("top"), scratch.path().join("kept"));
        std::fs::create_dir_all(kept.join("inside")).unwrap();
        std::fs::create_dir(&top).unwrap();
        let mut at = open(CWD, &top).unwrap();
        for depth in 0..3000 {
            mkdirat(&at, "d", Mode::RWXU).unwrap();
            symlinkat(&kept, &at, "link").unwrap();
            let next = open(&at, "d").unwrap();
            if depth > 0 {
                fchmod(&at, Mode::empty()).unwrap();
            }
            at = next;
        }
        tree(&top).unwrap();
        assert!(!top.exists() && kept.join("inside").exists());
    }
}
