//! seccomp on both sides of gVisor: the machine's for gVisor, and gVisor's for commands.

use std::io;

use super::super::calls::{Calls, SIGNALLING, SYS_SETXATTRAT, is};
use super::super::seccomp;

/// Restricts gVisor as commands are elsewhere. As root of a namespace, it must also set no file capability.
pub fn restrict_gvisor() -> io::Result<()> {
    let sets_xattr = [libc::SYS_setxattr, libc::SYS_lsetxattr, libc::SYS_fsetxattr, SYS_SETXATTRAT];
    Calls::all(&sets_xattr).refuse(libc::EOPNOTSUPP)?;
    seccomp::restrict_cell().and_then(|()| seccomp::restrict_commands())
}

/// Restricts commands inside gVisor, which would not tell them that the machine has refused a set-id mode. Nor
/// does it shield process 1 from signals. The other threads of that process stay within reach.
pub fn restrict_commands() -> io::Result<()> {
    let mut denied = seccomp::forbidden()?;
    // The log is gVisor's own, and `dmesg` is how people tell that they are in it.
    denied.remove(libc::SYS_syslog);
    SIGNALLING.iter().try_for_each(|call| denied.when(*call, &[is(0, 1)]))?;
    denied.refuse(libc::EPERM)
}
