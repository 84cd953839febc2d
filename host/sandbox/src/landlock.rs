//! Landlock, as a second wall behind the mounts. It keeps the cell inside its own tree even if a descriptor
//! from outside gets in, forbids changing mounts, and on newer kernels cuts off outside sockets and processes.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use execd_proto::{Code, Error, Result};
use landlock::{
    ABI, Access, AccessFs, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, Scope,
};

use super::sockets::BROUGHT_IN;
use super::{Step, mount};

/// The newest version whose meaning this code knows.
const KNOWN: ABI = ABI::V9;

/// Restricts this thread and all that it starts, and names the protections that this kernel gave.
/// Besides its own tree it may use the directories in `reachable`.
pub fn restrict(reachable: &[BorrowedFd]) -> Result<Vec<String>> {
    let root = mount::open(Path::new("/")).step("open the root")?;
    let sockets = mount::open(Path::new(BROUGHT_IN)).step("open the directory of sockets")?;
    // Sockets made inside the cell need no rule, so this shuts out only those of outside servers.
    let granted = AccessFs::from_all(KNOWN) & !AccessFs::ResolveUnix;
    let restrict = || {
        Ruleset::default()
            .handle_access(AccessFs::from_all(KNOWN))?
            .scope(Scope::from_all(KNOWN))?
            .create()?
            .add_rules(
                [root.as_fd()]
                    .iter()
                    .chain(reachable)
                    .map(|dir| Ok::<_, RulesetError>(PathBeneath::new(dir, granted))),
            )?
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

/// The variable by which tests stand in an older kernel for this one. Release builds have none of it.
pub fn pretended() -> Option<(&'static str, String)> {
    const NAME: &str = "EXECD_LANDLOCK_ABI";
    cfg!(debug_assertions).then(|| Some((NAME, std::env::var(NAME).ok()?)))?
}

/// What a version gives, as `hello` names it.
pub fn protections(abi: ABI) -> Vec<String> {
    let gained = [(ABI::V2, "landlock"), (ABI::V6, "landlock_scopes"), (ABI::V9, "landlock_sockets")];
    gained.iter().filter(|(since, _)| abi >= *since).map(|(_, name)| (*name).into()).collect()
}
