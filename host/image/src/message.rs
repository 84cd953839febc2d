//! The packets between the host and an image process.

use std::collections::BTreeMap;

use execd_policy::image_name::{ImageName, is_hash};
use execd_policy::{CellPath, HostPath};
use execd_proto::{Error, Upstream};
use execd_sandbox::user::User;
use serde::{Deserialize, Serialize};

use crate::limits::{MAX_BYTES, MAX_LAYERS, MAX_SETTINGS};

/// The one packet from the host.
#[derive(Serialize, Deserialize)]
pub struct Order {
    /// Whose rights to work with.
    pub owner: User,
    /// What to do.
    pub task: Task,
}

/// What an image process does.
#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Store an image. Comes with the directories of layers and of trees, and an empty one to work in.
    Pull {
        /// Where it comes from.
        name: ImageName,
        /// The directory of the owner's `config.json`, as Docker keeps it.
        logins: Option<HostPath>,
        /// The caller's proxy and CAs.
        upstream: Upstream,
    },
    /// Copy what a tree has at this path. Comes with the tree, and an empty directory.
    CopyOut(CellPath),
}

/// A packet to the host. Any but `Progress` is the last.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// How far a pull has come.
    Progress(Progress),
    /// The image's tree and layers are in the store.
    Pulled(Unpacked),
    /// The copy is whole.
    Copied,
    /// The task has failed.
    Failed(Error),
}

/// As in `PullProgress`.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Progress {
    pub bytes: u64,
    pub total_bytes: u64,
    pub layers: u32,
    pub total_layers: u32,
}

/// All that the host learns of an image.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Unpacked {
    /// The name of its tree.
    pub id: String,
    /// The names of its layers, from the bottom.
    pub layers: Vec<String>,
    /// The size of the tree's files, each counted once however many links it has.
    pub bytes: u64,
    /// The variables in its config.
    pub env: BTreeMap<String, String>,
    /// The working directory in its config.
    pub workdir: String,
    /// The user in its config.
    pub user: String,
}

impl Unpacked {
    /// Whether this is within the limits, and safe to make paths and an environment from.
    pub fn is_sound(&self) -> bool {
        let texts =
            self.env.iter().flat_map(|(name, value)| [name, value]).chain([&self.workdir, &self.user]);
        self.layers.iter().chain([&self.id]).all(|it| is_hash(it))
            && self.layers.len() <= MAX_LAYERS
            && self.bytes <= MAX_BYTES
            && serde_json::to_vec(&(&self.env, &self.workdir, &self.user))
                .is_ok_and(|it| it.len() <= MAX_SETTINGS)
            && self.env.keys().all(|name| !name.is_empty() && !name.contains('='))
            && texts.into_iter().all(|it| !it.contains('\0'))
    }
}
