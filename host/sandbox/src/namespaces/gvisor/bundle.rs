//! What runsc is told to run, as an OCI bundle. It and runsc's state are on a tmpfs that goes with the cell.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use execd_policy::ResolvedPolicy;
use rustix::fs::CWD;
use rustix::mount::OpenTreeFlags;
use serde_json::{Value, json};

use super::guest;
use crate::mount::{self, WRITABLE};
use crate::path;

/// The tmpfs covers this for runsc alone: commands get a copy of the tree from before.
pub const DIRECTORY: &str = "/dev/shm";
pub const STATE: &str = "/dev/shm/state";
const ROOT: &str = "/dev/shm/root";

pub fn make(policy: &ResolvedPolicy, execd: &Path) -> io::Result<()> {
    // gVisor would otherwise make its own of these, with no limit on their size.
    let mut mounts = BTreeSet::from(["/tmp", "/dev/shm"].map(PathBuf::from));
    // It takes the whole tree for one filesystem. Told of these, it shows execd where a removal must stop, and
    // refuses a change of mode or size on a read-only one, where it would otherwise claim to have made it.
    let is_inner =
        |path: &PathBuf| policy.writable_trees().chain(&policy.readable).any(|tree| path.starts_with(tree));
    mounts.extend(mount::table()?.into_iter().filter(|path| is_inner(path) && fs::read_dir(path).is_ok()));
    // JSON cannot spell other names.
    let mounts = mounts.iter().filter_map(|path| path.to_str()).map(bind).collect::<io::Result<Vec<_>>>()?;

    let how = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let tree = rustix::mount::open_tree(CWD, "/", how)?;
    mount::attach(mount::new("tmpfs", &[("mode", "700")], WRITABLE)?, path::open(DIRECTORY.as_ref())?)?;
    fs::create_dir(ROOT)?;
    mount::attach(tree, path::open(ROOT.as_ref())?)?;
    // Commands see gVisor's own. This one would show gVisor's own processes to its guest.
    mount::mask(&path::open(&Path::new(ROOT).join("proc"))?)?;

    let namespaces = ["pid", "network", "ipc", "uts", "mount"].map(|kind| json!({ "type": kind }));
    let config = json!({
        "ociVersion": "1.0.2",
        "root": { "path": ROOT },
        "hostname": rustix::system::uname().nodename().to_string_lossy(),
        "mounts": mounts,
        "process": {
            "args": [execd, guest::ARG],
            "env": [format!("HOME={}", policy.home.to_string_lossy())],
            "cwd": "/",
            "user": { "uid": 0, "gid": 0 },
            "capabilities": {},
            "noNewPrivileges": true,
        },
        "linux": { "namespaces": namespaces },
    });
    fs::write(Path::new(DIRECTORY).join("config.json"), config.to_string())
}

fn bind(path: &str) -> io::Result<Value> {
    let access = if mount::is_read_only(&path::open(path.as_ref())?)? { "ro" } else { "rw" };
    let source = format!("{ROOT}{path}");
    Ok(json!({ "type": "bind", "source": source, "destination": path, "options": ["rbind", access] }))
}
