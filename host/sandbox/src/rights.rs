//! The privilege with which a cell is built, and giving it up.
//!
//! An ordinary user's launcher gets its power to mount from a new user namespace. Root's mounts first and
//! enters a user namespace last, which leaves every id visible as itself.

use std::cell::RefCell;
use std::collections::btree_map::{BTreeMap, Entry};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use execd_proto::{Code, Error, Result};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{PidfdFlags, WaitOptions, pidfd_open, waitpid};
use rustix::thread::{
    CapabilitySet, CapabilitySets, LinkNameSpaceType, UnshareFlags, move_into_link_name_space,
};

use super::obstacle::no_namespaces;
use super::{Step, mount};
use crate::path::pid_in_proc;
use crate::sys::{self, Alone};
use crate::user::{self, User};

/// The uid and gid of root's cells. Uid 0 would own the system's files even without capabilities. No usual
/// allocator hands out this id.
const STAND_IN: u32 = 2_000_000_000;

pub struct Rights<'a> {
    /// Whose access decides what the cell may be shown.
    pub owner: User,
    /// Who commands run as.
    pub cell: User,
    user_namespace: OwnedFd,
    /// For each uid and gid, a namespace that swaps them with the stand-in.
    swaps: RefCell<BTreeMap<(u32, u32), OwnedFd>>,
    alone: &'a Alone,
}

pub fn cell_user(owner: &User) -> User {
    if owner.is_root() { User { uid: STAND_IN, gid: STAND_IN, groups: Vec::new() } } else { owner.clone() }
}

impl<'a> Rights<'a> {
    /// Enters a mount namespace that this process may change, and from which nothing spreads to the machine.
    /// It is the one in `existing`, unless that is empty.
    pub fn take(alone: &'a Alone, owner: &User, existing: Vec<OwnedFd>) -> Result<Self> {
        let enter = || {
            if !existing.is_empty() {
                return join(existing);
            }
            let namespace = if user::privileged() {
                new_user_namespace(alone, &same_ids("uid_map")?, &same_ids("gid_map")?)?
            } else {
                enter_own_user_namespace(alone)?
            };
            alone.unshare(UnshareFlags::NEWNS)?;
            mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
            Ok(namespace)
        };
        let user_namespace = enter().map_err(no_namespaces)?;
        // Without privilege the cell has this process's ids, whatever group the client had.
        let owner = if user::privileged() { owner.clone() } else { User::current().step("read the ids")? };
        Ok(Self { cell: cell_user(&owner), owner, user_namespace, swaps: RefCell::default(), alone })
    }

    pub fn user_namespace(&self) -> BorrowedFd<'_> {
        self.user_namespace.as_fd()
    }

    /// Opens a path with the owner's rights.
    pub fn open(&self, path: &Path) -> Result<OwnedFd> {
        self.owner.acting(|| mount::open(path)).flatten().step_on("open", path)
    }

    /// A detached mount of something that the owner has opened. In root's cell the stand-in takes the place of
    /// its owner, so what commands make there belongs on disk to whoever owns its top.
    pub fn clone_owned(&self, source: &OwnedFd, flags: u64) -> io::Result<OwnedFd> {
        if !self.owner.is_root() {
            return mount::clone(source, flags, None);
        }
        let top = rustix::fs::fstat(source)?;
        let ids = (top.st_uid, top.st_gid);
        let mut swaps = self.swaps.borrow_mut();
        let idmap = match swaps.entry(ids) {
            Entry::Occupied(made) => made.into_mut(),
            Entry::Vacant(new) => new.insert(new_user_namespace(self.alone, &swap(ids.0), &swap(ids.1))?),
        };
        let idmap = Some(OwnedFd::as_fd(idmap));
        match mount::clone(source, flags, idmap) {
            // Mounts beneath it, such as the host's own, may take no idmap. They then show what any user could read.
            Err(_) if flags == mount::READ_ONLY => {
                let tree = mount::clone(source, flags, None)?;
                sys::mount_setattr(tree.as_fd(), flags, false, idmap).map(|()| tree)
            }
            cloned => cloned,
        }
    }

    /// Opens a path with the owner's rights, and mounts it as [`Self::clone_owned`] does.
    pub fn clone_path(&self, path: &Path, flags: u64) -> Result<OwnedFd> {
        let source = self.open(path)?;
        self.clone_owned(&source, flags).step_on("mount", path).map_err(|error| {
            if !self.owner.is_root() {
                return error;
            }
            let next = "Run as an ordinary user, pass `--backend landlock`, or move it to a filesystem with \
                        idmapped mounts, such as ext4.";
            Error::new(Code::Unsupported, error.message, next)
        })
    }

    /// Becomes the cell's user, with no capability and no way to gain one.
    pub fn give_up(self) -> Result<()> {
        self.shed(false)
    }

    /// The same for runsc, which makes user namespaces of its own. No command runs on this kernel to make one.
    pub fn give_up_all_but_namespaces(self) -> Result<()> {
        self.shed(true)
    }

    fn shed(self, may_nest: bool) -> Result<()> {
        let privileged = user::privileged();
        if privileged {
            move_into_link_name_space(self.user_namespace.as_fd(), Some(LinkNameSpaceType::User))
                .step("enter the user namespace")?;
        }
        // This setting is the cell's own. In a nested namespace a command could set file capabilities.
        if !may_nest {
            fs::write("/proc/sys/user/max_user_namespaces", "0").step("forbid nested user namespaces")?;
        }
        for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
            match rustix::thread::remove_capability_from_bounding_set(capability) {
                Err(rustix::io::Errno::INVAL) => break,
                dropped => dropped.step("drop capabilities")?,
            }
        }
        if privileged {
            self.cell.become_for_good().step("change user")?;
        }
        drop_capabilities()
    }
}

/// Leaves this thread no capability. Nor can an exec give one back, even to uid 0.
pub fn drop_capabilities() -> Result<()> {
    let none = CapabilitySet::empty();
    rustix::thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )
    .step("drop capabilities")?;
    rustix::thread::set_no_new_privs(true).step("forbid new privileges")
}

/// Enters a mount namespace, and without privilege the user namespace that owns it. Gives the latter.
pub fn join(namespaces: Vec<OwnedFd>) -> io::Result<OwnedFd> {
    join_as(namespaces, LinkNameSpaceType::Mount)
}

/// The same for a namespace of any kind.
pub fn join_as(namespaces: Vec<OwnedFd>, kind: LinkNameSpaceType) -> io::Result<OwnedFd> {
    let [user, other] = crate::handshake::exactly(namespaces)?;
    if !user::privileged() {
        move_into_link_name_space(user.as_fd(), Some(LinkNameSpaceType::User))?;
    }
    move_into_link_name_space(other.as_fd(), Some(kind))?;
    Ok(user)
}

fn enter_own_user_namespace(alone: &Alone) -> io::Result<OwnedFd> {
    let User { uid, gid, .. } = User::current()?;
    alone.unshare(UnshareFlags::NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    map_ids("self", &format!("{uid} {uid} 1"), &format!("{gid} {gid} 1"))
}

fn new_user_namespace(alone: &Alone, uid_map: &str, gid_map: &str) -> io::Result<OwnedFd> {
    // A zombie keeps its user namespace, so the child has nothing to wait for.
    let Some(child) = alone.fork(libc::CLONE_NEWUSER)? else { sys::exit_now() };
    // /proc may belong to another pid namespace, where the child has another number.
    let number = pid_in_proc(&pidfd_open(child, PidfdFlags::empty())?).ok_or(io::ErrorKind::NotFound.into());
    let namespace = number.and_then(|number| map_ids(&number.to_string(), uid_map, gid_map));
    waitpid(Some(child), WaitOptions::from_bits_retain(libc::__WALL as u32))?;
    namespace
}

fn map_ids(process: &str, uid_map: &str, gid_map: &str) -> io::Result<OwnedFd> {
    fs::write(format!("/proc/{process}/uid_map"), uid_map)?;
    fs::write(format!("/proc/{process}/gid_map"), gid_map)?;
    Ok(File::open(format!("/proc/{process}/ns/user"))?.into())
}

/// A map that keeps each id that exists here.
fn same_ids(map: &str) -> io::Result<String> {
    let ours = fs::read_to_string(format!("/proc/self/{map}"))?;
    let numbers: Vec<_> = ours.split_whitespace().collect();
    Ok(numbers.chunks_exact(3).map(|range| format!("{0} {0} {1}\n", range[0], range[2])).collect())
}

/// A map that swaps `id` with the stand-in and keeps the rest. A file of an unmapped id could not be replaced.
fn swap(id: u32) -> String {
    let (low, high) = (id.min(STAND_IN), id.max(STAND_IN));
    let ranges = [
        (0, 0, low),
        (low, high, 1),
        (low + 1, low + 1, (high - low).saturating_sub(1)),
        (high, low, u32::from(high != low)),
        (high.saturating_add(1), high.saturating_add(1), u32::MAX - high.saturating_add(1)),
    ];
    ranges
        .iter()
        .filter(|range| range.2 > 0)
        .map(|(from, to, count)| format!("{from} {to} {count}\n"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::swap;

    #[test]
    fn a_swap_keeps_every_other_id() {
        assert_eq!(
            swap(0),
            "0 2000000000 1\n1 1 1999999999\n2000000000 0 1\n2000000001 2000000001 2294967294\n"
        );
        assert_eq!(
            swap(2_000_000_000),
            "0 0 2000000000\n2000000000 2000000000 1\n2000000001 2000000001 2294967294\n"
        );
    }
}
