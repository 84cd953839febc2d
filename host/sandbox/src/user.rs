//! A user as the kernel knows them, and acting with their rights instead of the host's.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{
    CapabilitySet, CapabilitySets, set_thread_groups, set_thread_res_gid, set_thread_res_uid,
};
use serde::{Deserialize, Serialize};
use tokio_seqpacket::UCred;

/// The credentials that decide what someone may touch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    /// The effective uid.
    pub uid: u32,
    /// The effective gid.
    pub gid: u32,
    /// The supplementary groups.
    pub groups: Vec<u32>,
}

/// Whether this process is root, and so can act for other users.
pub fn privileged() -> bool {
    geteuid().is_root()
}

/// The process at the other end of a Unix socket, unless it is in another pid namespace.
pub fn peer_pid(socket: BorrowedFd) -> Option<i32> {
    let peer = nix::sys::socket::getsockopt(&socket, nix::sys::socket::sockopt::PeerCredentials).ok()?;
    Some(peer.pid()).filter(|pid| *pid != 0)
}

/// Keeps this thread and its children from ever gaining any other capability. It takes CAP_SETPCAP.
pub fn bound_to(kept: CapabilitySet) -> rustix::io::Result<()> {
    for each in
        (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)).filter(|it| !kept.contains(*it))
    {
        match rustix::thread::remove_capability_from_bounding_set(each) {
            // Past the last one that this kernel knows.
            Err(rustix::io::Errno::INVAL) => break,
            dropped => dropped?,
        }
    }
    Ok(())
}

/// Drops every other capability, and sets `no_new_privs`.
pub fn keep_only(kept: CapabilitySet) -> rustix::io::Result<()> {
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: kept };
    rustix::thread::set_capabilities(None, sets).and_then(|()| rustix::thread::set_no_new_privs(true))
}

impl User {
    /// The home that `/etc/passwd` gives.
    pub fn home(&self) -> Option<std::path::PathBuf> {
        let passwd = std::fs::read_to_string("/etc/passwd").ok()?;
        crate::environment::entry_of(&passwd, self.uid)?.split(':').nth(5).map(Into::into)
    }

    /// The calling thread's credentials.
    pub fn current() -> io::Result<Self> {
        let groups = getgroups()?.into_iter().map(Gid::as_raw).collect();
        Ok(Self { uid: geteuid().as_raw(), gid: getegid().as_raw(), groups })
    }

    /// The credentials that a socket's peer had when it connected.
    pub fn of_peer(socket: BorrowedFd) -> io::Result<Self> {
        // Not rustix's, which cannot represent a peer whose pid is outside this pid namespace.
        let peer = UCred::from_socket_peer(&socket)?;
        Ok(Self { uid: peer.uid(), gid: peer.gid(), groups: crate::sys::peer_groups(socket)? })
    }

    /// Whether the uid is 0.
    pub fn is_root(&self) -> bool {
        self.uid == 0
    }

    /// Does `work` on this thread with this user's rights. Only the effective ids change, so the user cannot
    /// signal or trace the thread meanwhile. Without privilege there is only one user to be.
    pub fn acting<T>(&self, work: impl FnOnce() -> T) -> io::Result<T> {
        if self.is_root() || !privileged() {
            return Ok(work());
        }
        let _back = Restore(Self::current()?);
        self.take_groups()?;
        set_thread_res_gid(None, Gid::from_raw(self.gid), None)?;
        set_thread_res_uid(None, Uid::from_raw(self.uid), None)?;
        Ok(work())
    }

    /// The same on a thread that may block.
    pub async fn acting_async<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        let user = self.clone();
        tokio::task::spawn_blocking(move || user.acting(work)).await?
    }

    /// Makes this thread the user, for good.
    pub fn become_for_good(&self) -> io::Result<()> {
        self.take_groups()?;
        take_ids((self.uid, self.gid))
    }

    pub(crate) fn take_groups(&self) -> rustix::io::Result<()> {
        set_thread_groups(&Vec::from_iter(self.groups.iter().copied().map(Gid::from_raw)))
    }
}

/// Gives this thread a uid and a gid, for good.
pub(crate) fn take_ids((uid, gid): (u32, u32)) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    set_thread_res_gid(gid, gid, gid)?;
    Ok(set_thread_res_uid(uid, uid, uid)?)
}

struct Restore(User);

impl Drop for Restore {
    fn drop(&mut self) {
        let restored = set_thread_res_uid(None, Uid::from_raw(self.0.uid), None)
            .and_then(|()| set_thread_res_gid(None, Gid::from_raw(self.0.gid), None))
            .and_then(|()| self.0.take_groups());
        if restored.is_err() {
            // Going on would do one user's work with another's rights.
            std::process::abort();
        }
    }
}
