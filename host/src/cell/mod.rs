//! A cell: execd and its commands inside namespaces, Landlock and seccomp.
//!
//! Namespaces need a process with one thread, so the host starts a launcher and tells it what to build.
//! This is the host's side of that, and [`execd_sandbox`] is the launcher's.

pub(crate) mod cgroup;
mod confined;
mod grants;
mod guard;
mod hard_links;
mod homes;
mod launcher;
pub(crate) mod limits;
mod live;
mod lookout;
mod namespaces;
mod process;
mod settings;
mod sockets;
mod upkeep;

pub(crate) use grants::{Regranted, clear_mount_points};
pub(crate) use homes::Homes;
pub(crate) use live::{Cell, Committer};
pub(crate) use lookout::{MAX_FOUND, MAX_NAME_BYTES};
