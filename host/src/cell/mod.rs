//! The host's side of a cell: execd and its commands inside namespaces, Landlock and seccomp.
//!
//! [`Cell::launch`] starts a launcher ([`execd_sandbox`]), sends it `Order::Build`, and takes descriptors from its
//! reports: the home's namespaces, a pidfd, the mount namespace, the sockets. The launcher's socket then becomes
//! execd's channel. Each later change is one more order to a new launcher: `refresh` follows the owner's git and
//! toolchains, `masks` hidden and read-only paths, `settings` those of agents and editors, and `grants` the rest.

pub(crate) mod cgroup;
mod git_config;
mod grants;
mod hard_links;
mod launcher;
pub(crate) mod limits;
mod live;
mod masks;
mod namespaces;
mod overlays;
mod process;
mod recorder;
mod refresh;
mod settings;
mod sockets;
mod wanted;

pub(crate) use grants::{Regranted, clear_mount_points};
pub(crate) use launcher::{in_time, last_words};
pub(crate) use live::{Cell, Committer, kill};
pub(crate) use masks::{MAX_FOUND, MAX_NAME_BYTES};
pub(crate) use namespaces::Homes;
pub(crate) use process::Process;
pub(crate) use recorder::Recorder;
pub(crate) use sockets::Entrances;
