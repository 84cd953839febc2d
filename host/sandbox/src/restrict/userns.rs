//! The privilege with which a cell is built, and giving it up.
//!
//! An ordinary user's launcher gets its power to mount from a new user namespace. Root's mounts first and
//! enters a user namespace last, which leaves every id visible as itself.

use std::cell::RefCell;
use std::collections::btree_map::{BTreeMap, Entry};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use execd_policy::HostPath;
use execd_policy::plan::{STAND_IN, cell_ids};
use execd_proto::{Code, Error, Result};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{PidfdFlags, WaitOptions, pidfd_open, waitpid};
use rustix::thread::{CapabilitySet, LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use super::diagnose::no_namespaces;
use crate::error::Step;
use crate::mount;
use crate::path::{self, pid_in_proc};
use crate::sys::{self, Alone};
use crate::user::{self, User};

/// The power to mount, in a namespace from which nothing spreads to the machine.
pub struct Privilege<'a> {
    /// Whose access decides what the cell may be shown.
    pub owner: User,
    /// Who commands run as.
    pub cell: User,
    pub user_namespace: OwnedFd,
    /// For each uid and gid, a namespace that swaps them with the stand-in.
    swaps: RefCell<BTreeMap<(u32, u32), OwnedFd>>,
    alone: &'a Alone,
}

/// The user namespace in which a cell's first process ends up.
#[derive(Clone, Copy, PartialEq)]
pub enum UserNamespace {
    /// That of all the workspace's cells, in which no other can then be made.
    Shared,
    /// The same, but others can. Only for runsc, as none of its commands runs on this kernel.
    Nesting,
    /// One that leaves a cell in an image free to make its own.
    Apart,
    /// One of its own, in which the cell's user is root and no other id exists. It keeps CAP_DAC_OVERRIDE, without which
    /// dpkg cannot install a read-only file. That reaches only the user's own files, and no mode is a wall.
    AsRoot,
}

pub fn cell_user(owner: &User) -> User {
    let (uid, gid) = cell_ids((owner.uid, owner.gid));
    User { uid, gid, groups: if owner.is_root() { Vec::new() } else { owner.groups.clone() } }
}

impl<'a> Privilege<'a> {
    /// Joins the user and mount namespaces in `existing`, or makes new ones if that is empty.
    pub fn take(alone: &'a Alone, owner: &User, existing: Vec<OwnedFd>) -> Result<Self> {
        let enter = || {
            if !existing.is_empty() {
                return join(existing, LinkNameSpaceType::Mount);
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

    /// Opens a path with the owner's rights.
    pub fn open(&self, path: &HostPath) -> Result<OwnedFd> {
        self.owner.acting(|| path::open(path)).flatten().step_on("open", path)
    }

    /// A detached mount of something that the owner has opened. For root it is idmapped: its owner on disk appears
    /// as the stand-in, and gets the files that commands make.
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
    pub fn clone_path(&self, path: &HostPath, flags: u64) -> Result<OwnedFd> {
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

    /// Becomes the cell's user, with no capability over another's files and no way to gain one.
    pub fn give_up(self, wanted: UserNamespace) -> Result<()> {
        let (privileged, as_root) = (user::privileged(), wanted == UserNamespace::AsRoot);
        let User { uid, gid, .. } = self.cell;
        let inside = if as_root { (0, 0) } else { (uid, gid) };
        let join = |namespace: &OwnedFd| {
            // They may have no number inside.
            self.cell.take_groups()?;
            Ok(move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))?)
        };
        match wanted {
            UserNamespace::AsRoot if privileged => {
                new_user_namespace(self.alone, &format!("0 {uid} 1"), &format!("0 {gid} 1"))
                    .and_then(|it| join(&it))
            }
            _ if privileged => join(&self.user_namespace),
            UserNamespace::Shared | UserNamespace::Nesting => Ok(()),
            _ => self
                .alone
                .unshare(UnshareFlags::NEWUSER)
                .and_then(|()| map_self(inside, (uid, gid)).map(drop)),
        }
        .step("enter the user namespace")?;
        // This sysctl is per user namespace. In a nested namespace a command could set file capabilities.
        if wanted != UserNamespace::Nesting {
            fs::write("/proc/sys/user/max_user_namespaces", "0").step("forbid nested user namespaces")?;
        }
        let kept = if as_root { CapabilitySet::DAC_OVERRIDE } else { CapabilitySet::empty() };
        user::bound_to(kept).step("drop capabilities")?;
        if privileged {
            user::take_ids(inside).step("change user")?;
        }
        user::keep_only(kept).step("drop capabilities")
    }
}

/// Leaves this thread no capability. Nor can an exec give one back, even to uid 0.
pub fn drop_capabilities() -> Result<()> {
    user::keep_only(CapabilitySet::empty()).step("drop capabilities")
}

/// Enters a namespace, and without privilege the user namespace that owns it. Gives the latter.
pub fn join(namespaces: Vec<OwnedFd>, kind: LinkNameSpaceType) -> io::Result<OwnedFd> {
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
    map_self((uid, gid), (uid, gid))
}

/// In a user namespace that this process has just made, maps its one uid and gid. Gives the namespace.
pub fn map_self(inside: (u32, u32), outside: (u32, u32)) -> io::Result<OwnedFd> {
    fs::write("/proc/self/setgroups", "deny")?;
    map_ids("self", &format!("{} {} 1", inside.0, outside.0), &format!("{} {} 1", inside.1, outside.1))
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
    let ranges = ranges.iter().filter(|range| range.2 > 0);
    ranges.map(|(from, to, count)| format!("{from} {to} {count}\n")).collect()
}

#[cfg(test)]
mod tests {
    use super::swap;

    #[test]
    fn a_swap_keeps_every_other_id() {
        let above = "2000000001 2000000001 2294967294\n";
        assert_eq!(swap(0), format!("0 2000000000 1\n1 1 1999999999\n2000000000 0 1\n{above}"));
        assert_eq!(swap(2_000_000_000), format!("0 0 2000000000\n2000000000 2000000000 1\n{above}"));
    }
}
