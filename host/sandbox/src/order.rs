//! What the host and a launcher say to each other. Both are the same program, so none of it is a stored format.

use std::io;
use std::time::SystemTime;

use execd_policy::{Backend, DirectoryId, GrantedPath, HostPath, ResolvedPolicy};
use execd_proto::{Code, Error, Retry};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use crate::exclusions::Exclusion;
use crate::pins::Pin;
use crate::stamps::Stamps;
use crate::user::User;

/// The argument that makes a program the launcher.
pub const LAUNCHER_ARG: &str = "--cell";

/// Everything about one cell. Paths are free of symlinks, and are opened with the owner's rights.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub backend: Backend,
    pub owner: User,
    pub policy: ResolvedPolicy,
    /// What grants let commands change besides. No symlink there is trusted.
    pub granted: Vec<HostPath>,
    /// Where execd keeps its journal.
    pub journal: HostPath,
    /// Where the private home and the toolchains' changes are kept.
    pub private: HostPath,
    /// Where the launcher may put what the host is to delete.
    pub spent: HostPath,
    /// The host's own files, which no cell may show.
    pub host_paths: Vec<HostPath>,
    /// Show the workspace through an overlay, and build a committer's cell beside it.
    pub branch: Option<BranchSpec>,
    /// Where its limits are kept, if in a cgroup. The backend fills it in.
    pub cgroup: Option<Seat>,
}

/// Where a branch is kept.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BranchSpec {
    /// The overlays' upper and work directories.
    pub layers: HostPath,
    /// The committer's own directory.
    pub committer: HostPath,
    /// A file that exists if the branch has ever held a git directory outside the workspace.
    pub holds_git: HostPath,
}

/// What the host asks of a launcher.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Mount a granted path in a live cell. Comes with the home's namespaces and the cell's mount namespace.
    Grant(Box<Granting>),
    /// Take one away. Comes with the cell's user and mount namespaces, and the mount.
    Revoke(Revoking),
    /// Build a cell and become its execd.
    Build(Box<Spec>),
    /// Make TCP sockets in a live cell. Comes with its user and network namespaces.
    TcpSockets { ipv6: bool },
    /// Listen in a live cell for the machine's socket at `path`. Comes with its user and mount namespaces.
    UnixListener { owner: User, path: HostPath, links: Vec<HostPath> },
    /// Survey the owner's files again for a live cell. Comes with the same as a grant, if the cell has namespaces.
    Mend(Box<Mend>),
    /// Hide these or make them read-only in a live cell. Comes with its user and mount namespaces.
    Cover(Cover),
    /// Put these pins in a live cell. Comes with the same.
    Pin { owner: User, root: HostPath, pins: Vec<Pin> },
    /// Change which settings are read-only in a live cell. Comes with the same.
    Settings(Remount),
}

/// What a launcher tells the host, before any command has run.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The private home is mounted. Comes with its user and mount namespaces.
    Home,
    /// The cell's first process exists. Comes with its pidfd.
    Born,
    /// The cell is built. Comes with its mount namespace and mount table.
    Built(Built),
    Mended,
    Surveyed(Surveyed),
    /// Comes with the sockets that were ordered; after `Built`, with the network namespace and the proxy's listener.
    Sockets,
    /// A grant is about to come into sight, with these mounts moved onto it. Comes with its mount.
    Prepared(Vec<HostPath>),
    /// A grant is out of sight. These sentences tell who still has it open.
    Revoked(Vec<String>),
    Failed(execd_proto::Error),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Built {
    /// The walls in force, as `hello` names them.
    pub protections: Vec<String>,
    /// Where the cell falls short of the usual view.
    pub notes: Vec<String>,
    /// The directory that the cell has as its workspace, whatever has that path by now.
    pub directory: Option<DirectoryId>,
    pub surveyed: Surveyed,
}

/// One cell's place in its workspace's cgroup, as the launcher is told it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seat {
    pub workspace: HostPath,
    /// Starts the name of each of this cell's commands.
    pub prefix: String,
}

/// What a launcher needs to mount a granted path.
#[derive(Serialize, Deserialize)]
pub struct Granting {
    pub owner: User,
    pub policy: ResolvedPolicy,
    pub host_paths: Vec<HostPath>,
    pub path: GrantedPath,
    /// The grants that are mounted already.
    pub earlier: Vec<GrantedPath>,
}

/// What a launcher needs to take a granted path away.
#[derive(Serialize, Deserialize)]
pub struct Revoking {
    pub owner: User,
    pub path: HostPath,
    pub carried: Vec<HostPath>,
    /// The machine's trees that the cell still shows.
    pub real: Vec<HostPath>,
}

/// What a launcher is to mount in a live cell.
#[derive(Serialize, Deserialize)]
pub struct Cover {
    pub owner: User,
    pub root: HostPath,
    /// The workspace is a branch, which may not have noticed yet what was found in its base.
    pub overlaid: bool,
    pub found: Vec<Found>,
}

/// A path that needs a mount.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Found {
    pub path: HostPath,
    /// Otherwise it is read-only.
    pub hidden: bool,
}

/// What a launcher is to change in a live cell.
#[derive(Serialize, Deserialize)]
pub struct Remount {
    pub cover: Cover,
    /// To be made writable again.
    pub lifted: Vec<HostPath>,
}

/// What a launcher found, as far as the host must know it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Surveyed {
    /// What decides which of git's files are protected.
    pub repository: Stamps,
    /// What matters only to commands.
    pub tools: Stamps,
    /// The pins whose placeholders are to be removed in the end. A new cell does not have those yet.
    pub placeholders: Vec<Pin>,
    /// For those of them that are files in a work tree.
    pub exclusions: Vec<Exclusion>,
    /// Where a cell without mounts has git's settings.
    pub git_settings: Option<HostPath>,
}

/// What a launcher needs to survey for a live cell again.
#[derive(Clone, Serialize, Deserialize)]
pub struct Mend {
    pub spec: Spec,
    pub started: SystemTime,
    pub git_settings: Option<HostPath>,
}

/// How many TCP sockets one launcher makes.
pub const BATCH: usize = 8;

/// Tells a keeper to kill everything beneath it. SIGKILL would leave that undone.
pub const SWEEP: Signal = Signal::USR1;

/// The machine's trees that a cell with these grants shows, apart from the system.
pub fn real_trees<'a>(
    policy: &'a ResolvedPolicy,
    grants: impl Iterator<Item = &'a GrantedPath>,
) -> Vec<HostPath> {
    policy.writable_trees().chain(&policy.readable).chain(grants.map(|it| &it.real)).cloned().collect()
}

pub fn failed(error: io::Error) -> Error {
    let next =
        "Try again; if it lasts, have the operator check the machine's free memory, processes and files.";
    Error::new(Code::Io, format_args!("cannot start the workspace: {error}"), next).with_retry(Retry::Later)
}
