//! What is asked for or granted on top of a policy, resolved. Whatever looks at paths runs with the owner's rights.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use execd_proto::{Error, Policy, Result};
use serde::{Deserialize, Serialize};

use crate::{
    DirectoryId, HostPath, NetPolicy, Resolved, ResolvedPolicy, SCRATCH, resolve_with_links, settings,
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Granted {
    /// Parents first.
    pub paths: Vec<GrantedPath>,
    pub net: NetPolicy,
    /// The workspace's settings of agents and editors that a model may change.
    pub settings: BTreeSet<HostPath>,
    /// The names of secrets that are asked for. Only the owner binds one to a destination, which puts it in `net`.
    pub unbound: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GrantedPath {
    /// Free of symlinks.
    pub real: HostPath,
    /// Sorts the wider of two grants of one path first.
    pub read_only: bool,
    pub is_dir: bool,
    /// Which directory it was when it was shown to the operator. Editors replace files, so a file has its parent's.
    pub identity: DirectoryId,
    /// The asker's spelling, if that went through a symlink.
    pub alias: Option<HostPath>,
}

impl GrantedPath {
    fn resolve(given: &str, read_only: bool, base: &ResolvedPolicy, host_paths: &[HostPath]) -> Result<Self> {
        let (given, place) = follow(given)?;
        let mut alone = Policy::default();
        *(if read_only { &mut alone.allow_read } else { &mut alone.allow_write }) = vec![place.to_string()];
        check_alone(&alone, base, host_paths)?;
        if !place.starts_with(&base.root) {
            base.check_fits_image(&place)?;
        }
        check_unmasked(&place, read_only, base)?;
        let is_dir = place.is_dir();
        let plain = given.components().all(|part| part != std::path::Component::ParentDir);
        let alias = (plain && given != place).then_some(given);
        let mut path = Self { real: place, read_only, is_dir, identity: DirectoryId::default(), alias };
        path.identity = DirectoryId::of(path.directory()).ok_or_else(|| missing(&path.real))?;
        Ok(path)
    }

    /// The directory that `identity` is of.
    pub fn directory(&self) -> &Path {
        self.real.parent().filter(|_| !self.is_dir).unwrap_or(&self.real)
    }

    /// Whether its path still leads to what was shown.
    pub fn is_unchanged(&self) -> bool {
        Resolved::of(&self.real).is_ok_and(|now| now.real == *self.real)
            && self.real.is_dir() == self.is_dir
            && DirectoryId::of(self.directory()) == Some(self.identity)
    }

    /// Whether it gives all that `other` does, in a cell with this policy.
    pub fn covers(&self, other: &Self, base: &ResolvedPolicy) -> bool {
        (other.read_only || !self.read_only) && other.shows_through(&self.real, base)
    }

    /// Whether the policy gives it.
    pub fn is_in(&self, base: &ResolvedPolicy) -> bool {
        let readable = base.readable.iter().filter(|_| self.read_only);
        self.real.starts_with(&base.root)
            || base.writable.iter().chain(readable).any(|tree| self.shows_through(tree, base))
    }

    /// A tree does not show what lies under one of the cell's private directories.
    fn shows_through(&self, tree: &Path, base: &ResolvedPolicy) -> bool {
        let mut private = SCRATCH.iter().map(Path::new).chain([&*base.home]);
        let hides = |dir: &Path| self.real.starts_with(dir) && !tree.starts_with(dir);
        self.real.starts_with(tree) && !private.any(hides)
    }

    /// Whether every cell shows it. Root's commands see the system with an ordinary user's rights.
    fn is_systems(&self, base: &ResolvedPolicy) -> bool {
        let permits = |path: &Path, bits| path.metadata().is_ok_and(|it| it.mode() & bits == bits);
        let is_public = || {
            permits(&self.real, if self.is_dir { 0o005 } else { 0o004 })
                && self.real.ancestors().skip(1).all(|dir| permits(dir, 0o001))
        };
        self.read_only
            && base.system().iter().any(|dir| self.shows_through(dir.as_ref(), base))
            && (!rustix::process::geteuid().is_root() || is_public())
    }
}

impl Granted {
    /// Resolves what `wanted` names, by the rules for a policy.
    pub fn resolve(wanted: &Policy, base: &ResolvedPolicy, host_paths: &[HostPath]) -> Result<Self> {
        let (mut paths, mut settings) = (Vec::new(), BTreeSet::new());
        for (given, read_only) in [(&wanted.allow_read, true), (&wanted.allow_write, false)] {
            for path in given {
                match settings::around(&HostPath::parse(path)?, &base.root).filter(|_| !read_only) {
                    Some(setting) => {
                        _ = settings.insert(check_unmasked(&setting, false, base).map(|()| setting)?)
                    }
                    None => paths.push(GrantedPath::resolve(path, read_only, base, host_paths)?),
                }
            }
        }
        let net = NetPolicy::resolve(wanted, |given| {
            let (_, socket) = follow(given)?;
            let alone = Policy { allow_socket: vec![socket.to_string()], ..Policy::default() };
            check_alone(&alone, base, host_paths).map(|()| socket)
        })?;
        Ok(Self::sum([Self { paths, net, settings, unbound: BTreeSet::new() }]))
    }

    pub fn sum(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut sum = Self::default();
        for Self { paths, net, settings, unbound } in parts {
            sum.unbound.extend(unbound);
            sum.net.secrets.extend(net.secrets);
            sum.settings.extend(settings);
            sum.paths.extend(paths);
            sum.net.rules.extend(net.rules);
            sum.net.ports.extend(net.ports);
            sum.net.sockets.extend(net.sockets);
        }
        sum.paths.sort();
        sum.paths.dedup();
        sum
    }

    pub fn is_empty(&self) -> bool {
        self.paths.is_empty() && self.settings.is_empty() && self.net.is_empty() && self.unbound.is_empty()
    }

    /// What of this a workspace lacks. A granted directory that has since been replaced counts for nothing.
    pub fn lacking(self, base: &ResolvedPolicy, granted: &Self) -> Self {
        let mut rest = Self { net: self.net.beyond(&base.net), ..self };
        rest.settings.retain(|setting| !base.writable_settings.contains(setting));
        rest.paths.retain(|path| !path.is_in(base) && !path.is_systems(base));
        let paths = granted.paths.iter().filter(|path| path.is_unchanged()).cloned().collect();
        rest.beyond(&Self { paths, ..granted.clone() }, base)
    }

    /// The entries of this that `other` does not cover.
    pub fn beyond(&self, other: &Self, base: &ResolvedPolicy) -> Self {
        let is_new = |path: &&GrantedPath| !other.paths.iter().any(|wider| wider.covers(path, base));
        Self {
            paths: self.paths.iter().filter(is_new).cloned().collect(),
            net: self.net.beyond(&other.net),
            settings: &self.settings - &other.settings,
            unbound: &self.unbound - &other.unbound,
        }
    }

    /// The servers that a cell with this policy may reach once this is granted.
    pub fn net_with(&self, base: &ResolvedPolicy) -> NetPolicy {
        Self::sum([&self.net, &base.net].map(|it| Self { net: it.clone(), ..Self::default() })).net
    }

    /// Each port and socket by itself, with its name.
    pub fn services(&self) -> Vec<(String, Self)> {
        let port =
            |&it: &u16| (format!("port {it}"), NetPolicy { ports: [it].into(), ..NetPolicy::default() });
        let socket = |it: &HostPath| {
            (it.to_string(), NetPolicy { sockets: [it.clone()].into(), ..NetPolicy::default() })
        };
        let services = self.net.ports.iter().map(port).chain(self.net.sockets.iter().map(socket));
        services.map(|(name, net)| (name, Self { net, ..Self::default() })).collect()
    }

    pub fn writable(&self) -> impl Iterator<Item = &HostPath> + Clone {
        self.paths.iter().filter(|path| !path.read_only).map(|path| &path.real)
    }

    pub fn to_proto(&self) -> Policy {
        let mut policy = Policy::default();
        self.add_paths_to(&mut policy);
        self.net.describe(&mut policy);
        policy.secrets.extend(self.unbound.iter().cloned());
        policy
    }

    /// The policy in force in a cell with this policy.
    pub fn to_proto_with(&self, base: &ResolvedPolicy) -> Policy {
        let mut policy = base.to_proto();
        self.add_paths_to(&mut policy);
        self.net_with(base).describe(&mut policy);
        policy
    }

    fn add_paths_to(&self, policy: &mut Policy) {
        let paths = self.paths.iter().map(|path| (&path.real, path.read_only));
        for (place, read_only) in paths.chain(self.settings.iter().map(|place| (place, false))) {
            let list = if read_only { &mut policy.allow_read } else { &mut policy.allow_write };
            let shown = place.to_string();
            if !list.contains(&shown) {
                list.push(shown);
            }
        }
    }

    /// Its size as it is stored, which is more than it takes in a frame.
    pub fn bytes(&self) -> usize {
        serde_json::to_vec(self).map_or(usize::MAX, |json| json.len())
    }
}

/// No grant lifts what the policy keeps from commands inside the workspace.
fn check_unmasked(place: &HostPath, read_only: bool, base: &ResolvedPolicy) -> Result<()> {
    let Ok(inside) = place.strip_prefix(&base.root) else { return Ok(()) };
    let is_gits =
        !base.writable_git_config && [".git/hooks", ".git/config"].iter().any(|it| inside.starts_with(it));
    let path_rules = base.path_rules()?;
    if path_rules.hides(inside) || (!read_only && (is_gits || path_rules.seals(inside))) {
        let message = format_args!("the policy hides {place}, or makes it read-only");
        return Err(Error::new(execd_proto::Code::Denied, message, "Name another path."));
    }
    Ok(())
}

/// A path as it was given, and where it leads.
fn follow(given: &str) -> Result<(HostPath, HostPath)> {
    let given = HostPath::parse(given)?;
    let real = Resolved::of(&given).map_err(|_| missing(&given))?.real;
    Ok((given, real.into()))
}

fn missing(path: &HostPath) -> Error {
    let message = format_args!("{path} does not exist, or is out of its owner's reach");
    Error::new(execd_proto::Code::NotFound, message, "Name a path that exists.")
}

/// Refuses what the workspace of `base` could not have in its policy.
fn check_alone(wanted: &Policy, base: &ResolvedPolicy, host_paths: &[HostPath]) -> Result<()> {
    let own = base.image.clone().filter(|it| it.own_directory);
    resolve_with_links(&base.root.to_string(), wanted, own, &BTreeMap::new(), host_paths).map(drop)
}

/// Refuses a policy with a field that no grant can carry.
pub fn check_grantable(policy: &Policy) -> Result<()> {
    if policy.clone().split_grantable().1 == Policy::default() {
        return Ok(());
    }
    let next = "Leave the rest out; only the workspace's owner can change it, in the policy.";
    Err(Error::invalid("a grant holds only paths, hosts, ports, sockets and secrets", next))
}
