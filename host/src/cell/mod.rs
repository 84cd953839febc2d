//! A cell: execd and its commands inside namespaces, Landlock and seccomp.
//!
//! Namespaces need a process with one thread, so the host starts a launcher and tells it what to build.
//! [`live`] is the host's side of that, and [`inside`] the launcher's.

mod backend;
pub(crate) mod cgroup;
mod confined;
mod exclusions;
mod grants;
mod guard;
mod handshake;
mod hard_links;
mod homes;
mod inside;
mod launcher;
mod live;
mod lookout;
mod namespaces;
pub(crate) mod path;
mod placeholders;
mod process;
mod settings;
mod sockets;
mod stamps;
pub(crate) mod toolchains;
mod upkeep;

use std::collections::BTreeMap;

pub(crate) use backend::{Ability, Backend};
use execd_proto::Limits;
pub(crate) use grants::{Regranted, clear_mount_points};
pub(crate) use homes::Homes;
pub(crate) use inside::PROBE_ARG;
pub use inside::{confine, launcher};
pub(crate) use live::{Cell, Clerk};
pub(crate) use lookout::{MAX_FOUND, MAX_NAME_BYTES};
use serde::{Deserialize, Serialize};

use crate::place::{DirectoryId, Place};
use crate::policy::{Guarded, Reach};
use crate::user::User;

/// The argument that makes a program the launcher.
const LAUNCHER_ARG: &str = "--cell";

/// What commands see of the machine, read-only.
pub(crate) const SYSTEM: &[&str] = &[
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/etc",
    "/opt",
    "/nix/store",
    "/sys/devices/system",
];

/// The temporary directories that each cell has to itself.
pub(crate) const SCRATCH: &[&str] = &["/tmp", "/var/tmp", "/dev/shm"];

/// Everything about one cell. Paths are free of symlinks, and are opened with the owner's rights.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub backend: Backend,
    pub owner: User,
    pub view: View,
    /// What grants let commands change besides. No symlink there is trusted.
    pub granted: Vec<Place>,
    /// Where execd keeps its journal.
    pub journal: Place,
    /// Where the private home and the toolchains' changes are kept.
    pub private: Place,
    /// Where the launcher may put what the host is to delete.
    pub spent: Place,
    /// The host's own files, which no cell may show.
    pub secret: Vec<Place>,
    /// Show the workspace through an overlay, and build a clerk's cell beside it.
    pub branch: Option<BranchSpec>,
    /// Where its limits are kept, if in a cgroup. The backend fills it in.
    pub cgroup: Option<cgroup::Seat>,
}

/// Where a branch is kept.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct BranchSpec {
    /// The overlays' upper and work directories.
    pub layers: Place,
    /// The clerk's own directory.
    pub clerk: Place,
    /// A file that exists if the branch has ever held a git directory outside the workspace.
    pub holds_git: Place,
}

/// What a cell shows of the machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct View {
    pub root: Place,
    /// The owner's real home. The private one appears at this path.
    pub home: Place,
    pub readable: Vec<Place>,
    pub writable: Vec<Place>,
    /// The owner's spelling of a path that went through a symlink, and where it led.
    pub aliases: Vec<(Place, Place)>,
    /// Git's hooks and config may be changed.
    pub writable_git_config: bool,
    /// The settings of agents and editors that a model may change.
    #[serde(default)]
    pub writable_settings: Vec<Place>,
    /// The owner's PATH and toolchain variables.
    pub env: BTreeMap<String, String>,
    /// The variables that the policy sets.
    #[serde(default)]
    pub policy_env: BTreeMap<String, String>,
    #[serde(default)]
    pub guarded: Guarded,
    #[serde(default)]
    pub devices: Vec<Place>,
    #[serde(default)]
    pub reach: Reach,
    #[serde(default)]
    pub limits: Limits,
}

impl View {
    /// The real trees that commands can change.
    fn writable_trees(&self) -> impl Iterator<Item = &Place> + Clone {
        self.writable.iter().chain([&self.root])
    }
}

/// What the host asks of a launcher.
#[derive(Serialize, Deserialize)]
enum Order {
    /// Mount a granted path in a live cell. Comes with the home's namespaces and the cell's mount namespace.
    Grant(Box<grants::Granting>),
    /// Take one away. Comes with the cell's user and mount namespaces, and the mount.
    Revoke(grants::Revoking),
    /// Build a cell and become its execd.
    Build(Box<Spec>),
    /// Make TCP sockets in a live cell. Comes with its user and network namespaces.
    TcpSockets { ipv6: bool },
    /// Listen in a live cell for the machine's socket at `path`. Comes with its user and mount namespaces.
    UnixListener { owner: User, path: Place, links: Vec<Place> },
    /// Survey the owner's files again for a live cell. Comes with the same as a grant, if the cell has namespaces.
    Mend(Box<upkeep::Mend>),
    /// Hide these or make them read-only in a live cell. Comes with its user and mount namespaces.
    Cover(guard::Cover),
    /// Put these pins in a live cell. Comes with the same.
    Pin { owner: User, root: Place, pins: Vec<inside::pins::Pin> },
    /// Change which settings are read-only in a live cell. Comes with the same.
    Settings(settings::Remount),
}

/// What a launcher tells the host, before any command has run.
#[derive(Serialize, Deserialize)]
enum Report {
    /// The private home is mounted. Comes with its user and mount namespaces.
    Home,
    /// The cell's first process exists. Comes with its pidfd.
    Born,
    /// The cell is built. Comes with its mount namespace and mount table.
    Built(Built),
    Mended,
    Surveyed(upkeep::Surveyed),
    /// Comes with the sockets that were ordered; after `Built`, with the network namespace and the proxy's listener.
    Sockets,
    /// A grant is about to come into sight, with these mounts moved onto it. Comes with its mount.
    Prepared(Vec<Place>),
    /// A grant is out of sight. These sentences tell who still has it open.
    Revoked(Vec<String>),
    Failed(execd_proto::Error),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Built {
    /// The walls in force, as `hello` names them.
    pub protections: Vec<String>,
    /// Where the cell falls short of the usual view.
    pub notes: Vec<String>,
    /// The directory that the cell has as its workspace, whatever has that path by now.
    pub directory: Option<DirectoryId>,
    surveyed: upkeep::Surveyed,
}
