//! Giving up privilege for good, and then all that one task does not need. Any failure ends the task.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use execd_net::confine::{self, LIBRARIES, RESOLVER_FILES};
use execd_sandbox::user::{self, User};
use landlock::{
    ABI, AccessFs, PathBeneath, RulesetCreatedAttr, RulesetError, make_bitflags, path_beneath_rules,
};
use libc::*;
use rustix::process::{self, Resource, Rlimit};
use rustix::thread::{self, CapabilitySet};

use crate::limits::MAX_MEMORY;

/// The calls on files, beyond those that the network process has.
#[rustfmt::skip]
const CALLS: &[c_long] = &[
    SYS_openat, SYS_openat2, SYS_getdents64, SYS_readlinkat, SYS_copy_file_range, SYS_flock, SYS_clock_nanosleep,
    SYS_mkdirat, SYS_linkat, SYS_symlinkat, SYS_unlinkat, SYS_renameat2, SYS_fchmod, SYS_utimensat,
];

/// What a task reads: never both.
pub enum Needs<'a> {
    Network,
    /// This file, or all beneath this directory.
    Files(BorrowedFd<'a>),
}

/// Becomes the owner. Root becomes the stand-in that has its `store`, and keeps the right to read what it names.
pub fn drop_privilege(owner: &User, store: &OwnedFd) -> io::Result<()> {
    let most = process::getrlimit(Resource::Data).current.map_or(MAX_MEMORY, |it| it.min(MAX_MEMORY));
    process::setrlimit(Resource::Data, Rlimit { current: Some(most), maximum: Some(most) })?;
    if !(owner.is_root() && user::privileged()) {
        return confine::drop_privilege(owner, CapabilitySet::empty());
    }
    let (held, store) = (thread::capabilities(None)?.permitted, rustix::fs::fstat(store)?);
    // A container may have only the second. What more that allows, Landlock refuses.
    let readers = [CapabilitySet::DAC_READ_SEARCH, CapabilitySet::DAC_OVERRIDE];
    let kept = readers.into_iter().find(|it| held.contains(*it)).unwrap_or(CapabilitySet::empty());
    confine::drop_privilege(&User { uid: store.st_uid, gid: store.st_gid, groups: Vec::new() }, kept)
}

/// Threads that start later inherit this.
pub fn restrict(needs: Needs, writes: &[BorrowedFd]) -> io::Result<()> {
    let has_network = matches!(needs, Needs::Network);
    if has_network {
        user::keep_only(CapabilitySet::empty())?;
    }
    restrict_files(needs, writes).map_err(io::Error::other)?;
    confine::restrict_calls(CALLS, has_network).map_err(io::Error::other)
}

fn restrict_files(needs: Needs, writes: &[BorrowedFd]) -> Result<(), RulesetError> {
    let read = make_bitflags!(AccessFs::{ReadFile | ReadDir});
    let special = make_bitflags!(AccessFs::{MakeChar | MakeBlock | MakeFifo | MakeSock});
    let write = read | (AccessFs::from_write(ABI::V2) & !special);
    let rules = match needs {
        Needs::Network => confine::no_files()?
            .add_rules(path_beneath_rules(RESOLVER_FILES.iter().chain(&LIBRARIES), AccessFs::ReadFile))?,
        Needs::Files(source) => confine::no_files()?.add_rule(PathBeneath::new(source, read))?,
    };
    rules
        .add_rules(writes.iter().map(|dir| Ok::<_, RulesetError>(PathBeneath::new(dir, write))))?
        .restrict_self()
        .map(drop)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::os::fd::AsFd;

    use super::*;

    /// Both restrictions are per thread.
    #[test]
    fn a_local_task_reads_its_source_writes_its_store_and_has_no_socket() {
        let scratch = tempfile::tempdir().unwrap();
        let files = ["source", "store", "other"].map(|name| scratch.path().join(name).join("file"));
        let [source, store, _] = files.each_ref().map(|file| {
            fs::create_dir(file.parent().unwrap()).and_then(|()| fs::write(file, "x")).unwrap();
            File::open(file.parent().unwrap()).unwrap()
        });
        let attempts = || {
            restrict(Needs::Files(source.as_fd()), &[store.as_fd()]).unwrap();
            let may = |file| (fs::read(file).is_ok(), File::options().append(true).open(file).is_ok());
            assert_eq!(files.each_ref().map(may), [(true, false), (true, true), (false, false)]);
            assert_eq!(std::net::UdpSocket::bind("127.0.0.1:0").unwrap_err().raw_os_error(), Some(ENOSYS));
            assert!(std::process::Command::new("/bin/true").status().is_err());
        };
        std::thread::scope(|scope| scope.spawn(attempts).join().unwrap());
    }
}
