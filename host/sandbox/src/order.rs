//! What the host and a launcher say to each other. Both are the same program, so none of it is a stored format.
#![allow(missing_docs, reason = "a field that needs no comment has the same meaning as in `Spec`")]

use std::collections::BTreeMap;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::SystemTime;

use execd_policy::{Backend, CellPath, DirectoryId, GrantedPath, HostPath, ResolvedPolicy, Workdir};
use execd_proto::Limits;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use crate::error::Step;
use crate::handshake;
pub use crate::namespaces::overlay::drop_cache;
pub use crate::scan::Scanned;
pub use crate::scan::git::Pin;
pub use crate::scan::toolchains::Unshown;
use crate::user::User;

/// The argument that makes a program the launcher.
pub const LAUNCHER_ARG: &str = "--launcher";
/// How many TCP sockets one launcher makes.
pub const BATCH: usize = 8;
/// Tells a reaper to kill everything beneath it. SIGKILL would leave that undone.
pub const SWEEP: Signal = Signal::USR1;

/// What the host asks of a launcher. From `Refresh` to `Pin`, an order for a cell with namespaces comes with the
/// home's user and mount namespaces, the cell's mount namespace, and its attic.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Build a cell. Comes with the helper's socket, a committer's for a branch, then the home's namespaces if they exist.
    Build(Box<Spec>),
    /// Start a workspace's recorder, whose directory is `journal`. In an image it comes with the home's namespaces, if
    /// they exist.
    Record(Box<Spec>),
    /// Scan the owner's files again, and bring a live cell up to date.
    Refresh(Box<Refresh>),
    /// Mount a granted path in a live cell.
    Grant(Box<Granting>),
    /// Take one away. Its mount comes as one more descriptor.
    Revoke(Revoking),
    /// Mount this directory of the host's state as a lease's, making it if need be. `Revoke` takes it away.
    Keep { owner: User, directory: HostPath },
    /// Write the files that go with secrets. The bundle of CAs comes as one more descriptor.
    Secrets { owner: User, git_config: String },
    /// Hide paths, make them read-only, or make them writable again.
    Mask(Masking),
    /// Take what is harmless of the lock file beside this config.
    GitConfig { spec: Box<Spec>, config: CellPath },
    /// Protect these files of git's, making their placeholders.
    Pin { owner: User, workdir: Workdir, pins: Vec<Pin> },
    /// Make TCP sockets in a live cell. Comes with its user and network namespaces.
    TcpSockets { ipv6: bool },
    /// Listen in a live cell for the machine's socket at `path`. Comes with its user and mount namespaces.
    UnixListener { owner: User, path: HostPath, links: Vec<CellPath>, real: Vec<CellPath> },
}

/// What a launcher tells the host.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The private home is mounted. Comes with its user and mount namespaces, and then the contexts.
    Home(HomeMounted),
    /// A branch's overlays are mounted.
    Overlaid(Overlaid),
    /// The cell's first process exists. Comes with its pidfd.
    Started,
    /// Comes with the cell's mount namespace, mount table and attic; under Landlock alone, with execd's pidfd.
    Built(Built),
    /// Comes with the sockets that were ordered; after `Built`, with the network namespace, the cell's /proc and the
    /// proxy's listener. Where there is nftables, the filter's log, the name server's socket and raw sockets follow.
    Sockets,
    /// Comes with the contexts, and then with those of a branch's new overlays.
    Scanned((Scanned, HomeMounted)),
    /// A grant is about to come into sight, with these mounts moved onto it. Comes with its mount.
    Prepared(Vec<CellPath>),
    /// A lease's directory is in sight. Comes with its mount.
    Kept,
    /// A grant is out of sight. These sentences tell who still has it open.
    Revoked(Vec<String>),
    Config(ConfigOutcome),
    Done,
    Failed(execd_proto::Error),
}

/// What a launcher has done to the workspace's own home and toolchains.
#[derive(Default, Serialize, Deserialize)]
pub struct HomeMounted {
    /// It has changed a copy of the owner's settings, or the mask of a toolchain that was mounted already.
    pub changed: bool,
    /// The toolchains that have an overlay. The report comes with a context to [`drop_cache`] by for each.
    pub overlaid: Vec<String>,
}

/// What became of a change to git's config.
#[derive(Serialize, Deserialize)]
pub enum ConfigOutcome {
    Taken,
    /// It needs `--allow-git-config`.
    Refused,
    Failed,
}

/// Comes with the workspace's merged view and its upper directory. Then come the contexts to [`drop_cache`] by: of the
/// branch's `layers`, and of its `home`.
#[derive(Serialize, Deserialize)]
pub struct Overlaid {
    pub layers: usize,
    /// The private home, and each toolchain.
    pub home: usize,
    /// The upper directory is new, and only the live one lies beneath it.
    pub is_bare: bool,
}

/// Everything about one cell. Paths are free of symlinks, and are opened with the owner's rights.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spec {
    pub backend: Backend,
    pub owner: User,
    pub policy: ResolvedPolicy,
    /// The trees that grants have made writable. No symlink there is trusted.
    pub granted: Vec<HostPath>,
    /// The paths in later callers' `PATH` and CA variables, each after its variable's name.
    pub wanted: Vec<(String, String)>,
    /// Where execd keeps its journal.
    pub journal: HostPath,
    /// Where the private home and the toolchains' changes are kept, or else the changes to an image.
    pub private: HostPath,
    /// Where the launcher may put what the host is to delete.
    pub spent: HostPath,
    /// The host's own files, which no cell may show.
    pub host_paths: Vec<HostPath>,
    /// Show the workspace through an overlay, and build a committer's cell beside it.
    pub branch: Option<BranchSpec>,
    /// Filled in at launch, if a cgroup enforces the limits.
    pub cgroup: Option<CgroupSpec>,
}

impl Spec {
    /// Whether mounts keep commands from git's config and hooks.
    pub(crate) fn protects_git(&self) -> bool {
        self.backend != Backend::Landlock && !self.policy.writable_git_config
    }

    /// Whether git's harmless changes to that config are taken all the same.
    pub(crate) fn has_git_helper(&self) -> bool {
        self.protects_git() && self.backend != Backend::Runsc
    }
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
    /// Absent if the branch lies on the live directory, and its committer is to freeze nothing.
    pub frozen: Option<FrozenSpec>,
    /// The limits that it shares with its workspace. The policy has those, as lowered by the branch's own.
    pub shared_limits: Limits,
}

/// Where a workspace's frozen layers are kept, and which of them a branch stands on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FrozenSpec {
    /// Holds them all. The launcher makes it, for the cell's user.
    pub dir: HostPath,
    /// Absent while the branch lies on the live directory.
    pub name: Option<String>,
    /// Nothing live lies beneath the named layer.
    pub pinned: bool,
    /// A fork's layer, which lies on the named one.
    pub fork: Option<String>,
}

/// The workspace's cgroup, the one beneath it for this cell's commands, and how their names start there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CgroupSpec {
    pub workspace: HostPath,
    pub commands: HostPath,
    pub prefix: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Built {
    /// The walls in force, as `hello` names them.
    pub protections: Vec<String>,
    /// Where the cell falls short of the usual view.
    pub notes: Vec<String>,
    /// The directory that the cell has as its workspace, whatever has that path by now.
    pub directory: Option<DirectoryId>,
    pub scanned: Scanned,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Refresh {
    pub spec: Spec,
    /// When the cell started.
    pub started: SystemTime,
    /// Where it has git's settings, if it has no mounts.
    pub git_settings: Option<HostPath>,
    /// As in [`Scanned`].
    pub toolchains: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub struct Granting {
    pub owner: User,
    pub policy: ResolvedPolicy,
    pub host_paths: Vec<HostPath>,
    pub path: GrantedPath,
    /// The grants that are mounted already.
    pub earlier: Vec<GrantedPath>,
}

#[derive(Serialize, Deserialize)]
pub struct Revoking {
    pub owner: User,
    pub path: CellPath,
    /// The mounts that were moved onto the grant, and now move back.
    pub moved: Vec<CellPath>,
    /// The machine's trees that the cell still shows.
    pub real: Vec<CellPath>,
}

#[derive(Serialize, Deserialize)]
pub struct Masking {
    pub owner: User,
    pub root: CellPath,
    pub masks: Vec<Mask>,
    /// To be made writable again.
    pub lifted: Vec<CellPath>,
}

/// A path to hide, or else to make read-only.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mask {
    pub path: CellPath,
    pub hidden: bool,
}

pub(crate) fn report(channel: &OwnedFd, report: &Report, fds: &[BorrowedFd]) -> execd_proto::Result<()> {
    handshake::send(channel, report, fds).step("reach the host")
}
