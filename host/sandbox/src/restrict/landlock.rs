//! Landlock, as a second wall behind the mounts. It keeps the cell inside its own tree even if a descriptor
//! from outside gets in, forbids changing mounts, and on newer kernels cuts off outside sockets and processes.

use std::os::fd::{AsFd, BorrowedFd};

use execd_proto::{Code, Error, Result};
use landlock::{
    ABI, Access, AccessFs, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, Scope,
};

use crate::error::Step;
use crate::path;

/// The newest version whose meaning this code knows.
const KNOWN: ABI = ABI::V9;

/// Restricts this thread and all that it starts, and names the protections that this kernel gave.
/// Besides its own tree it may use the directories in `reachable`, and outside servers' sockets in `sockets`.
pub fn restrict(reachable: &[BorrowedFd], sockets: &str) -> Result<Vec<String>> {
    let root = path::open("/".as_ref()).step("open the root")?;
    let sockets = path::open(sockets.as_ref()).step("open the directory of sockets")?;
    // Sockets made inside the cell need no rule, so this shuts out only those of outside servers.
    let granted = AccessFs::from_all(KNOWN) & !AccessFs::ResolveUnix;
    let rule = |dir: &_| Ok::<_, RulesetError>(PathBeneath::<BorrowedFd>::new(*dir, granted));
    let restrict = || {
        Ruleset::default()
            .handle_access(AccessFs::from_all(KNOWN))?
            .scope(Scope::from_all(KNOWN))?
            .create()?
            .add_rules([root.as_fd()].iter().chain(reachable).map(rule))?
            .add_rule(PathBeneath::new(&sockets, AccessFs::from_all(KNOWN)))?
            .restrict_self()
    };
    // The library drops what the kernel lacks without a word, so the version is checked first.
    let abi = version()?;
    restrict().map_err(std::io::Error::other).step("apply Landlock")?;
    Ok(protections(abi))
}

/// The version to use on this kernel.
pub fn version() -> Result<ABI> {
    let pretended = pretended().and_then(|(_, version)| version.parse().ok());
    let abi = ABI::from(crate::sys::landlock_version().min(pretended.unwrap_or(i32::MAX))).min(KNOWN);
    // Version 1 forbids every rename across directories.
    if abi < ABI::V2 {
        let next = "Boot Linux 5.19 or later with `landlock` in its list of security modules (`lsm=`).";
        return Err(Error::new(Code::Unsupported, "this kernel has no usable Landlock", next));
    }
    Ok(abi)
}

/// The variable by which tests simulate an older Landlock. Release builds ignore it.
pub fn pretended() -> Option<(&'static str, String)> {
    const NAME: &str = "EXECD_LANDLOCK_ABI";
    cfg!(debug_assertions).then(|| Some((NAME, std::env::var(NAME).ok()?)))?
}

/// What a version gives, as `hello` names it.
pub fn protections(abi: ABI) -> Vec<String> {
    let gained = [(ABI::V2, "landlock"), (ABI::V6, "landlock_scopes"), (ABI::V9, "landlock_sockets")];
    gained.iter().filter(|(since, _)| abi >= *since).map(|(_, name)| (*name).into()).collect()
}
