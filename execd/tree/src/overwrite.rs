//! Changing a small file without replacing it, for one that has mounts on it: a rename would take those off.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use crate::lease::{TIMEOUT, wait_for};
use crate::sys::{LeaseKind, set_lease};

/// Turns the text `old` in `file` into `new`. No reader gets a part of each: ETXTBSY if one stays for too long. A crash
/// can leave blank lines at the end.
pub fn overwrite(file: &File, old: &[u8], new: &[u8]) -> io::Result<()> {
    let same = old.iter().zip(new).take_while(|(a, b)| a == b).count();
    if same == old.len().max(new.len()) {
        return Ok(());
    }
    let is_leased = same < old.len() && wait_for(file, LeaseKind::Write, TIMEOUT)?;
    let mut rest = new[same..].to_vec();
    rest.resize(old.len().max(new.len()) - same, b'\n');
    let written = match fallocate(file, FallocateFlags::KEEP_SIZE, same as u64, rest.len() as u64) {
        Err(full @ (Errno::NOSPC | Errno::DQUOT)) => Err(full.into()),
        _ => file.write_all_at(&rest, same as u64),
    };
    let done = written.and_then(|()| file.set_len(new.len() as u64));
    if is_leased {
        let _ = set_lease(file, LeaseKind::None);
        // A reader that would not wait was turned away. The new time has it come back.
        let _ = file.set_modified(std::time::SystemTime::now());
    }
    done
}
