//! What is asked for or granted on top of a policy, resolved. Whatever looks at paths runs with the owner's rights.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use execd_proto::{Error, Policy, Result};
use serde::{Deserialize, Serialize};

use crate::cell::{SCRATCH, SYSTEM, View};
use crate::place::{DirectoryId, Place, Resolved};
use crate::policy::{self, Reach};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Extra {
    /// Parents first.
    pub paths: Vec<ExtraPath>,
    pub reach: Reach,
    /// The workspace's settings of agents and editors that a model may change.
    pub settings: BTreeSet<Place>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ExtraPath {
    /// Free of symlinks.
    pub place: Place,
    /// Sorts the wider of two grants of one path first.
    pub read_only: bool,
    pub is_dir: bool,
    /// Which directory it was when it was shown to the operator. Editors replace files, so a file has its parent's.
    pub identity: DirectoryId,
    /// The asker's spelling, if that went through a symlink.
    pub alias: Option<Place>,
}

impl ExtraPath {
    fn resolve(given: &str, read_only: bool, view: &View, secret: &[Place]) -> Result<Self> {
        let (given, place) = follow(given)?;
        let mut alone = Policy::default();
        *(if read_only { &mut alone.allow_read } else { &mut alone.allow_write }) = vec![place.to_string()];
        policy::resolve(&view.root.to_string(), &alone, &BTreeMap::new(), secret)?;
        check_unguarded(&place, read_only, view)?;
        let is_dir = place.is_dir();
        let plain = given.components().all(|part| part != std::path::Component::ParentDir);
        let alias = (plain && given != place).then_some(given);
        let mut path = Self { place, read_only, is_dir, identity: DirectoryId::default(), alias };
        path.identity = DirectoryId::of(path.directory()).ok_or_else(|| missing(&path.place))?;
        Ok(path)
    }

    /// The directory that `identity` is of.
    pub fn directory(&self) -> &Path {
        self.place.parent().filter(|_| !self.is_dir).unwrap_or(&self.place)
    }

    /// Whether its path still leads to what was shown.
    pub fn is_unchanged(&self) -> bool {
        Resolved::of(&self.place).is_ok_and(|now| now.real == *self.place)
            && self.place.is_dir() == self.is_dir
            && DirectoryId::of(self.directory()) == Some(self.identity)
    }

    /// Whether it gives all that `other` does, in a cell with this view.
    pub fn covers(&self, other: &Self, view: &View) -> bool {
        (other.read_only || !self.read_only) && other.shows_through(&self.place, view)
    }

    /// Whether the policy gives it.
    pub fn is_in(&self, view: &View) -> bool {
        let readable = view.readable.iter().filter(|_| self.read_only);
        self.place.starts_with(&view.root)
            || view.writable.iter().chain(readable).any(|tree| self.shows_through(tree, view))
    }

    /// A tree does not show what lies under one of the cell's private directories.
    fn shows_through(&self, tree: &Path, view: &View) -> bool {
        let mut private = SCRATCH.iter().map(Path::new).chain([&*view.home]);
        let hides = |dir: &Path| self.place.starts_with(dir) && !tree.starts_with(dir);
        self.place.starts_with(tree) && !private.any(hides)
    }

    /// Whether every cell shows it. Root's commands see the system with an ordinary user's rights.
    fn is_systems(&self, view: &View) -> bool {
        let permits = |path: &Path, bits| path.metadata().is_ok_and(|it| it.mode() & bits == bits);
        let is_public = || {
            permits(&self.place, if self.is_dir { 0o005 } else { 0o004 })
                && self.place.ancestors().skip(1).all(|dir| permits(dir, 0o001))
        };
        self.read_only
            && SYSTEM.iter().any(|dir| self.shows_through(dir.as_ref(), view))
            && (!crate::user::privileged() || is_public())
    }
}

impl Extra {
    /// Resolves what `wanted` names, by the rules for a policy.
    pub fn resolve(wanted: &Policy, view: &View, secret: &[Place]) -> Result<Self> {
        let (mut paths, mut settings) = (Vec::new(), BTreeSet::new());
        for (given, read_only) in [(&wanted.allow_read, true), (&wanted.allow_write, false)] {
            for path in given {
                match policy::settings::around(&Place::parse(path)?, &view.root).filter(|_| !read_only) {
                    Some(setting) => {
                        _ = settings.insert(check_unguarded(&setting, false, view).map(|()| setting)?)
                    }
                    None => paths.push(ExtraPath::resolve(path, read_only, view, secret)?),
                }
            }
        }
        let reach = Reach::resolve(wanted, |given| {
            let (_, socket) = follow(given)?;
            let alone = Policy { allow_socket: vec![socket.to_string()], ..Policy::default() };
            policy::resolve(&view.root.to_string(), &alone, &BTreeMap::new(), secret).map(|_| socket)
        })?;
        Ok(Self::sum([Self { paths, reach, settings }]))
    }

    pub fn sum(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut sum = Self::default();
        for Self { paths, reach, settings } in parts {
            sum.settings.extend(settings);
            sum.paths.extend(paths);
            sum.reach.rules.extend(reach.rules);
            sum.reach.ports.extend(reach.ports);
            sum.reach.sockets.extend(reach.sockets);
        }
        sum.paths.sort();
        sum.paths.dedup();
        sum
    }

    pub fn is_empty(&self) -> bool {
        self.paths.is_empty() && self.settings.is_empty() && self.reach.is_empty()
    }

    /// What of this a workspace lacks. A granted directory that has since been replaced counts for nothing.
    pub fn lacking(self, view: &View, granted: &Self) -> Self {
        let mut rest = Self { reach: self.reach.beyond(&view.reach), ..self };
        rest.settings.retain(|setting| !view.writable_settings.contains(setting));
        rest.paths.retain(|path| !path.is_in(view) && !path.is_systems(view));
        let paths = granted.paths.iter().filter(|path| path.is_unchanged()).cloned().collect();
        rest.beyond(&Self { paths, ..granted.clone() }, view)
    }

    /// The entries of this that `other` does not cover.
    pub fn beyond(&self, other: &Self, view: &View) -> Self {
        let is_new = |path: &&ExtraPath| !other.paths.iter().any(|wider| wider.covers(path, view));
        Self {
            paths: self.paths.iter().filter(is_new).cloned().collect(),
            reach: self.reach.beyond(&other.reach),
            settings: &self.settings - &other.settings,
        }
    }

    /// The servers that a cell with this view may reach once this is granted.
    pub fn reach_with(&self, view: &View) -> Reach {
        Self::sum([&self.reach, &view.reach].map(|it| Self { reach: it.clone(), ..Self::default() })).reach
    }

    /// Each port and socket by itself, with its name.
    pub fn doors(&self) -> Vec<(String, Self)> {
        let port = |&it: &u16| (format!("port {it}"), Reach { ports: [it].into(), ..Reach::default() });
        let socket =
            |it: &Place| (it.to_string(), Reach { sockets: [it.clone()].into(), ..Reach::default() });
        let doors = self.reach.ports.iter().map(port).chain(self.reach.sockets.iter().map(socket));
        doors.map(|(name, reach)| (name, Self { reach, ..Self::default() })).collect()
    }

    pub fn writable(&self) -> impl Iterator<Item = &Place> + Clone {
        self.paths.iter().filter(|path| !path.read_only).map(|path| &path.place)
    }

    pub fn policy(&self) -> Policy {
        let mut policy = Policy::default();
        self.add_paths_to(&mut policy);
        self.reach.describe(&mut policy);
        policy
    }

    /// The policy in force in a cell with this view.
    pub fn policy_with(&self, view: &View) -> Policy {
        let mut policy = view.policy();
        self.add_paths_to(&mut policy);
        self.reach_with(view).describe(&mut policy);
        policy
    }

    fn add_paths_to(&self, policy: &mut Policy) {
        let paths = self.paths.iter().map(|path| (&path.place, path.read_only));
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
fn check_unguarded(place: &Place, read_only: bool, view: &View) -> Result<()> {
    let Ok(inside) = place.strip_prefix(&view.root) else { return Ok(()) };
    let is_gits =
        !view.writable_git_config && [".git/hooks", ".git/config"].iter().any(|it| inside.starts_with(it));
    let guards = view.guards()?;
    if guards.hides(inside) || (!read_only && (is_gits || guards.seals(inside))) {
        let message = format_args!("the policy hides {place}, or makes it read-only");
        return Err(Error::new(execd_proto::Code::Denied, message, "Name another path."));
    }
    Ok(())
}

/// A path as it was given, and where it leads.
fn follow(given: &str) -> Result<(Place, Place)> {
    let given = Place::parse(given)?;
    let real = Resolved::of(&given).map_err(|_| missing(&given))?.real;
    Ok((given, real.into()))
}

fn missing(path: &Place) -> Error {
    let message = format_args!("{path} does not exist, or is out of its owner's reach");
    Error::new(execd_proto::Code::NotFound, message, "Name a path that exists.")
}
