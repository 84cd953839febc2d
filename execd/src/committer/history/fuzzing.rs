//! What a `log` comes to, as a plain value for the targets in `fuzz/`.

use std::collections::BTreeMap;
use std::io;

use execd_tree::Root;

use super::log::Log;

/// Describes the `log` in `dir`. With `rewrites`, the file is then written anew.
pub fn read_history(dir: &Root, is_of_branch: bool, rewrites: bool) -> io::Result<String> {
    let mut log = Log::open(dir, is_of_branch)?;
    if rewrites {
        log.rewrite(dir)?;
    }
    let Log { steps, open, head, dropped, .. } = &log;
    Ok(format!("{:?}", (steps, open, dropped, BTreeMap::from_iter(head.all()), head.paths, head.bytes)))
}
