//! What a workspace's commands may see and reach. This crate decides, and enforces nothing.
//!
//! A client sends an [`execd_proto::Policy`], which [`read_policy`] may have read from a file. [`resolve()`] follows its
//! paths and gives a [`ResolvedPolicy`], whose [`HostPath`]s are free of symlinks. What an operator allows on top of
//! that is [`Granted`], up to the host's [`Ceiling`]. [`PathRules`] say what is hidden or read-only inside the
//! workspace, and a [`NetPolicy`] where commands may connect. A [`plan::MountPlan`] lays the policy out as
//! mounts, each at a [`CellPath`]. Resolving looks at paths, with the caller's rights. Nothing here writes, connects
//! or starts a process.
#![forbid(unsafe_code)]
#![allow(missing_docs, reason = "only execd's own crates use it")]

mod backend;
mod ceiling;
mod devices;
mod file;
pub mod globs;
mod granted;
pub mod image;
pub mod image_name;
pub mod limits;
mod masks;
pub mod net;
mod path;
pub mod path_rules;
pub mod plan;
pub mod project;
mod resolve;
mod resolved;
mod restrictions;
pub mod settings;
pub mod spelling;
pub mod tool_settings;
pub mod toolchains;
pub mod workspace_path;

pub use backend::{Ability, Backend};
pub use ceiling::Ceiling;
pub use file::{SecretSource, SecretSources, policy_file_within, read_far_policy, read_policy};
pub use granted::{Granted, GrantedPath, check_grantable};
pub use image::{Image, Pulled};
pub use masks::Masks;
pub use net::NetPolicy;
pub use net::secret::{SecretRule, SecretValues};
pub use path::{CellPath, DevIno, DirectoryId, HostPath, Resolved, Workdir, trace};
pub use path_rules::PathRules;
pub use resolve::{MAX_PATHS, distrust_links, is_kernels, resolve, resolve_with_links};
pub use resolved::{ResolvedPolicy, SCRATCH, SYSTEM};
pub use restrictions::Restrictions;
