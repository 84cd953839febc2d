//! The kinds of wall that a cell can have, and the one table of what each can enforce.

use std::fmt;

use execd_proto::{Code, Error, Policy, Result, Retry};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Namespaces,
    Landlock,
    Runsc,
}

/// Something that a workspace may ask for, and that not every backend can give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ability {
    Branches,
    NetworkRules,
    HostPorts,
    Sockets,
    HiddenFiles,
    ReadOnlyPaths,
    Devices,
    Limits,
    TmpSize,
    LiveGrants,
    Forwarding,
    Images,
}

impl Ability {
    const ALL: [Self; 12] = [
        Self::Branches,
        Self::NetworkRules,
        Self::HostPorts,
        Self::Sockets,
        Self::HiddenFiles,
        Self::ReadOnlyPaths,
        Self::Devices,
        Self::Limits,
        Self::TmpSize,
        Self::LiveGrants,
        Self::Forwarding,
        Self::Images,
    ];

    /// What users call it, and the backends that have it. docs/backends.md shows the same table.
    fn row(self) -> (&'static str, &'static [Backend]) {
        use Backend::{Namespaces, Runsc};
        match self {
            Self::Branches => ("branches", &[Namespaces]),
            Self::NetworkRules => ("network rules", &[Namespaces]),
            Self::HostPorts => ("the machine's ports", &[Namespaces]),
            Self::Sockets => ("the machine's sockets", &[Namespaces]),
            Self::HiddenFiles => ("hidden files", &[Namespaces]),
            Self::ReadOnlyPaths => ("read-only paths in the workspace", &[Namespaces]),
            Self::Devices => ("devices", &[Namespaces]),
            Self::Limits => ("limits on memory, processes or CPU", &[Namespaces]),
            Self::TmpSize => ("a size for temporary directories", &[Namespaces, Runsc]),
            Self::LiveGrants => ("grants to a running workspace", &[Namespaces]),
            Self::Forwarding => ("forwarded ports", &[Namespaces]),
            Self::Images => ("images", &[Namespaces]),
        }
    }

    fn needed_by(policy: &Policy) -> impl Iterator<Item = Self> {
        let limits = policy.limits.unwrap_or_default();
        let needs = [
            (Self::NetworkRules, !policy.allow_net.is_empty() || !policy.secrets.is_empty()),
            (Self::HostPorts, !policy.allow_port.is_empty()),
            (Self::Sockets, !policy.allow_socket.is_empty()),
            (Self::HiddenFiles, !policy.hide.is_empty()),
            (Self::ReadOnlyPaths, !policy.read_only.is_empty()),
            (Self::Devices, !policy.allow_device.is_empty()),
            (Self::Limits, execd_proto::Limits { tmp_bytes: 0, ..limits } != Default::default()),
            (Self::TmpSize, limits.tmp_bytes != 0),
            (Self::Images, !policy.image.is_empty()),
        ];
        needs.into_iter().filter_map(|(ability, needed)| needed.then_some(ability))
    }
}

impl Backend {
    pub const ALL: [Self; 3] = [Self::Namespaces, Self::Landlock, Self::Runsc];
    /// Where runsc may be. No caller's PATH has a say in what the walls are made of.
    pub const RUNSC_PATHS: [&'static str; 2] = ["/usr/local/bin/runsc", "/usr/bin/runsc"];

    /// The first of those that exists.
    pub fn runsc() -> Option<&'static str> {
        Self::RUNSC_PATHS.into_iter().find(|path| std::path::Path::new(path).exists())
    }

    /// The backend that a request means. An empty name is the default.
    pub fn named(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|it| name.is_empty() || it.name() == name).ok_or_else(|| {
            let next = format_args!("Use one of: {}.", Self::ALL.map(Self::name).join(", "));
            Error::new(Code::Unsupported, format_args!("this host has no backend {name:?}"), next)
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Namespaces => "namespaces",
            Self::Landlock => "landlock",
            Self::Runsc => "runsc",
        }
    }

    /// Refuses what this backend lacks. Call it before any work.
    pub fn require(self, ability: Ability) -> Result<()> {
        let (what, able) = ability.row();
        if able.contains(&self) {
            return Ok(());
        }
        let message = format_args!("the backend `{self}` does not offer {what}");
        let next = format_args!("Do without {what}, or run the workspace with `--backend {}`.", able[0]);
        Err(Error::new(Code::Unsupported, message, next).with_retry(Retry::AfterChange))
    }

    /// The note in `hello` that names all that it would refuse.
    pub fn lacks(self) -> Option<String> {
        let rows = Ability::ALL.into_iter().map(Ability::row);
        let lacking: Vec<_> = rows.filter(|(_, able)| !able.contains(&self)).map(|(what, _)| what).collect();
        (!lacking.is_empty()).then(|| format!("This backend does not offer: {}.", lacking.join("; ")))
    }

    /// Refuses a policy that this backend cannot enforce in full.
    pub fn admit(self, policy: &Policy) -> Result<()> {
        Ability::needed_by(policy).try_for_each(|ability| self.require(ability))
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.name())
    }
}
