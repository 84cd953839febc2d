//! The last new fork's scan of git, kept for its siblings. They stand on the same layers, which never change, and a scan
//! takes about as long as building a cell.

use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use execd_policy::ResolvedPolicy;

use super::branch;
use crate::order::Spec;
use crate::scan::git::Scan;

/// In the workspace's private directory, where no cell can reach it. It holds a key, and then the scan.
const FILE: &str = "fork-scan";

/// The kept scan, if a new one would find the same.
pub fn find(spec: &Spec) -> Option<Scan> {
    let (key, kept) = (key(spec)?, fs::read(spec.private.join(FILE)).ok()?);
    let scan: Scan = serde_json::from_slice(kept.strip_prefix(key.as_bytes())?).ok()?;
    scan.is_current(&spec.owner).then_some(scan)
}

/// After a failure the next fork scans again.
pub fn keep(spec: &Spec, scan: &Scan) {
    let Some(key) = key(spec) else { return };
    let draft = spec.spent.join(FILE);
    let write = || {
        fs::create_dir_all(&spec.spent)?;
        fs::write(&draft, [key.as_bytes(), &serde_json::to_vec(scan)?[..]].concat())?;
        fs::rename(&draft, spec.private.join(FILE))
    };
    let _: io::Result<()> = write();
}

/// Identifies this program, and all that a scan depends on besides the files that it records. `None` unless the cell
/// is a new fork's.
fn key(Spec { owner, policy, granted, branch, .. }: &Spec) -> Option<blake3::Hash> {
    let branch = branch.as_ref()?;
    let layers = branch.frozen.as_ref().filter(|it| it.fork.is_some() && branch::is_new(branch))?;
    let program = fs::metadata("/proc/self/exe").ok()?;
    // No scan reads these, and the variables may be secrets.
    let policy =
        ResolvedPolicy { policy_env: Default::default(), limits: Default::default(), ..policy.clone() };
    let all = (program.ino(), program.mtime(), program.mtime_nsec(), owner, policy, granted, layers);
    Some(blake3::hash(&serde_json::to_vec(&all).ok()?))
}
