//! A policy with its paths resolved: what a cell shows of the machine.

use std::collections::BTreeMap;

use execd_proto::{Limits, Policy, Result};
use serde::{Deserialize, Serialize};

use crate::{CellPath, GrantedPath, HostPath, Image, Masks, NetPolicy, PathRules, Workdir, toolchains};

/// What commands see of the machine, read-only.
pub const SYSTEM: &[&str] = &[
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
    "/var/lib/ca-certificates",
    "/sys/devices/system",
];

/// The temporary directories that each cell has to itself.
pub const SCRATCH: &[&str] = &["/tmp", "/var/tmp", "/dev/shm"];

/// What a cell shows of the machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResolvedPolicy {
    pub root: HostPath,
    /// The owner's real home. The private one appears at this path.
    pub home: HostPath,
    pub readable: Vec<HostPath>,
    pub writable: Vec<HostPath>,
    /// The owner's spelling of a path that went through a symlink, and where it led.
    pub aliases: Vec<(HostPath, HostPath)>,
    /// Git's hooks and config may be changed.
    pub writable_git_config: bool,
    /// The settings of agents and editors that a model may change.
    pub writable_settings: Vec<HostPath>,
    /// The owner's PATH and toolchain variables.
    pub env: BTreeMap<String, String>,
    /// The variables that the policy sets.
    pub policy_env: BTreeMap<String, String>,
    pub masks: Masks,
    pub devices: Vec<HostPath>,
    pub net: NetPolicy,
    pub limits: Limits,
    /// What commands have in place of the machine's system, the private home and the toolchains.
    pub image: Option<Image>,
}

impl ResolvedPolicy {
    /// The workspace, on the machine and in the cell.
    pub fn workdir(&self) -> Workdir {
        let at = self.image.as_ref().map_or_else(|| self.root.in_cell(), |it| it.workdir.clone());
        Workdir { real: self.root.clone(), at }
    }

    /// What commands see of the machine's system.
    pub fn system(&self) -> &'static [&'static str] {
        if self.image.is_some() { &[] } else { SYSTEM }
    }

    /// Whether the workspace is the host's copy of part of an image.
    pub fn has_own_directory(&self) -> bool {
        self.image.as_ref().is_some_and(|it| it.own_directory)
    }

    /// The real trees that commands can change.
    pub fn writable_trees(&self) -> impl Iterator<Item = &HostPath> + Clone {
        self.writable.iter().chain([&self.root])
    }

    /// Where a cell with these grants shows trees of the machine, apart from the system.
    pub fn real_trees<'a>(&'a self, grants: impl IntoIterator<Item = &'a GrantedPath>) -> Vec<CellPath> {
        let (granted, workdir) = (grants.into_iter().map(|it| &it.real), self.workdir());
        self.writable_trees().chain(&self.readable).chain(granted).map(|it| workdir.in_cell(it)).collect()
    }

    /// The request that resolves to this policy.
    pub fn to_proto(&self) -> Policy {
        let shown = |paths: &[HostPath]| paths.iter().map(HostPath::to_string).collect::<Vec<_>>();
        let mut policy = Policy {
            allow_read: shown(&self.readable),
            allow_write: [shown(&self.writable), shown(&self.writable_settings)].concat(),
            writable_git_config: self.writable_git_config,
            allow_device: shown(&self.devices),
            env: self.policy_env.clone(),
            limits: (self.limits != Limits::default()).then_some(self.limits),
            ..Policy::default()
        };
        self.masks.describe(&self.root, &mut policy);
        self.net.describe(&mut policy);
        self.image.iter().for_each(|it| it.describe(&mut policy));
        policy
    }

    /// What is hidden and read-only in the workspace.
    pub fn path_rules(&self) -> Result<PathRules> {
        self.masks.path_rules(&self.root)
    }

    /// The same, with paths spelled as the owner gave them.
    pub fn to_proto_as_given(&self) -> Policy {
        let given =
            |paths: &[HostPath]| paths.iter().map(|path| self.as_given(path).to_string()).collect::<Vec<_>>();
        let allow_write = [given(&self.writable), given(&self.writable_settings)].concat();
        Policy { allow_read: given(&self.readable), allow_write, ..self.to_proto() }
    }

    fn as_given<'a>(&'a self, path: &'a HostPath) -> &'a HostPath {
        self.aliases.iter().find(|(_, real)| real == path).map_or(path, |(given, _)| given)
    }

    /// Refuses a policy whose commands could get around its hidden and read-only paths.
    pub fn check_masks(&self) -> Result<()> {
        self.masks.check_anchored(&self.root, &self.writable)
    }

    /// The variables that resolve to this policy.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let home = self.as_given(&self.home);
        self.env.clone().into_iter().chain([("HOME".into(), home.to_string())]).collect()
    }

    /// Whether a cell built from this policy also serves for `other`. A live cell takes in a new PATH or CA file.
    pub fn serves(&self, other: &Self) -> bool {
        let without_path = |resolved: &Self| {
            let mut resolved = resolved.clone();
            resolved.env.retain(|name, _| !toolchains::names_paths(name));
            resolved
        };
        without_path(self) == without_path(other)
    }
}
