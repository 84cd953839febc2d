//! Keeping a model that acts in place from the [settings of agents and editors](execd_policy::settings).
//!
//! From an agent's first action until the cell ends, each is mounted read-only, with whatever it leads to through
//! symlinks. The owner's files are never moved. Only placeholders are made and removed, with the owner's rights.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::{fs, io};

use execd_policy::settings::names;
use execd_policy::{HostPath, ResolvedPolicy, trace};
use execd_proto::{Code, Error, Result, Retry};
use execd_sandbox::order::{Mask, Order, Spec};
use execd_sandbox::path;
use execd_sandbox::placeholders::{Placeholder, open_setting};
use rustix::fs::{AtFlags, FlockOperation, StatxFlags, flock};
use rustix::io::Errno;

use super::launcher::as_owner;
use super::live::Walls;
use super::namespaces::Namespaces;
use super::{Cell, masks};

/// The names in one setting that are looked through for symlinks.
const MAX_NAMES: usize = 4096;
/// The paths of one order, which must fit a packet.
const MAX_TARGET_BYTES: usize = 12 << 10;

#[derive(Default)]
pub(super) struct Settings {
    granted: BTreeSet<HostPath>,
    /// Empty until a model acts.
    protected: Vec<String>,
    /// Kept while they are stale, so that the old locks are let go only once the new ones are held.
    mounted: Vec<Target>,
    /// The mounts are not known to match `protected`.
    is_stale: bool,
    /// Each path that this cell has ever mounted, and not lifted since.
    sealed: BTreeSet<HostPath>,
}

/// A path that is mounted.
struct Target {
    path: HostPath,
    /// A placeholder's holds a shared lock, so that no other cell removes it.
    file: OwnedFd,
    is_placeholder: bool,
    version: Option<Version>,
}

/// The change time and the number of links.
type Version = (i64, u32, u32);

impl Settings {
    /// Decides which names to protect, and marks the mounts as out of date.
    fn choose(&mut self, policy: &ResolvedPolicy) {
        let is_open =
            |path: HostPath| policy.writable_settings.contains(&path) || self.granted.contains(&path);
        self.protected =
            names().filter(|name| !is_open(policy.root.join(name).into())).map(String::from).collect();
        self.is_stale = true;
    }

    /// Whether the owner has renamed, replaced or removed nothing that is mounted. This asks no filesystem.
    fn is_current(&self) -> bool {
        let is_same = |it: &Target| it.version.is_some() && version(&it.file) == it.version;
        !self.is_stale && self.mounted.iter().all(is_same)
    }

    async fn mount(&mut self, program: &Path, spec: &Spec, cell: &Namespaces) -> Result<()> {
        let (root, protected) = (spec.policy.root.clone(), self.protected.clone());
        let targets = as_owner(&spec.owner, move || open_all(&root, &protected)).await??;
        let paths: BTreeSet<_> = targets.iter().map(|it| it.path.clone()).collect();
        let lifted = &self.sealed - &paths;
        self.sealed.extend(paths.iter().cloned());
        (self.mounted, self.is_stale) = (Vec::new(), true);

        // What the policy itself masks is never lifted.
        let rules = spec.policy.path_rules()?;
        let may_lift = |path: &&HostPath| {
            path.strip_prefix(&spec.policy.root).is_ok_and(|it| !rules.seals(it) && !rules.hides(it))
        };
        let workdir = spec.policy.workdir();
        let read_only =
            paths.iter().map(|path| Mask { path: workdir.in_cell(path), hidden: false }).collect();
        let order = masks::order(
            spec,
            read_only,
            lifted.iter().filter(may_lift).map(|it| workdir.in_cell(it)).collect(),
        );
        cell.remount(program, &Order::Mask(order)).await?;
        (self.mounted, self.is_stale, self.sealed) = (targets, false, paths);
        remove_placeholders(spec, lifted).await
    }

    /// Removes the placeholders, once no command is left.
    pub async fn release(&mut self, spec: &Spec) {
        let Self { mut sealed, mounted, protected, .. } = std::mem::take(self);
        // The owner may have moved the workspace.
        sealed
            .extend(mounted.into_iter().filter_map(|target| path::current(&target.file).map(HostPath::from)));
        sealed.extend(protected.iter().map(|name| HostPath::from(spec.policy.root.join(name))));
        let _ = remove_placeholders(spec, sealed).await;
    }
}

impl Cell {
    /// The names that execd is to keep file actions from.
    pub fn protected_settings(&self) -> &[String] {
        &self.settings.protected
    }

    /// Has the settings protected for an action, if it is a model's or one has acted before. After an error the
    /// action must not run.
    pub async fn protect_settings(&mut self, program: &Path, by_model: bool) -> Result<()> {
        let (settings, spec) = (&mut self.settings, &self.refresher.order.spec);
        // What a branch changes is reviewed instead.
        if by_model && spec.branch.is_none() && settings.protected.is_empty() {
            settings.choose(&spec.policy);
        }
        let all_read_only = spec.policy.masks.read_only.contains(&spec.policy.root);
        match &self.walls {
            Walls::Namespaces(held) if !all_read_only && !settings.is_current() => {
                Box::pin(settings.mount(program, spec, held)).await
            }
            _ => Ok(()),
        }
    }

    pub(super) async fn grant_settings(&mut self, program: &Path, paths: &BTreeSet<HostPath>) -> Result<()> {
        let settings = &mut self.settings;
        if settings.granted == *paths {
            return Ok(());
        }
        settings.granted = paths.clone();
        if !settings.protected.is_empty() {
            settings.choose(&self.refresher.order.spec.policy);
        }
        self.protect_settings(program, false).await
    }
}

/// Removes the placeholders of a cell whose host was killed.
pub(super) async fn clear_leftovers(spec: &Spec) -> Result<()> {
    remove_placeholders(spec, names().map(|name| spec.policy.root.join(name).into()).collect()).await
}

async fn remove_placeholders(spec: &Spec, paths: BTreeSet<HostPath>) -> Result<()> {
    if paths.is_empty() {
        return Ok(());
    }
    as_owner(&spec.owner, move || paths.iter().for_each(|path| _ = Placeholder::Setting.remove(path))).await
}

/// Opens all that is to be mounted for these settings, parents first.
fn open_all(root: &HostPath, protected: &[String]) -> Result<Vec<Target>> {
    let mut targets = BTreeMap::new();
    let mut ahead: Vec<_> = protected.iter().map(|name| root.join(name)).collect();
    let mut bytes = 0;
    while let Some(start) = ahead.pop() {
        for path in follow(root, &start) {
            if path.ancestors().any(|it| targets.contains_key(it)) {
                continue;
            }
            bytes += path.as_os_str().len();
            let opened = if bytes > MAX_TARGET_BYTES { Err(Errno::MLINK.into()) } else { open(&path) };
            if let Some(target) = opened.map_err(|error| cannot_protect(&path, &error))? {
                ahead.extend(symlinks_in(&path).into_iter().filter(|_| !target.is_placeholder));
                targets.insert(path, target);
            }
        }
    }
    Ok(targets.into_values().collect())
}

/// Each symlink in the workspace on the way along a path, and then where it ends or first finds nothing.
fn follow(root: &Path, path: &Path) -> Vec<PathBuf> {
    let mut passed = Vec::new();
    for step in trace(path) {
        let is_missing = step.is_link.is_err();
        passed.extend((step.is_link.unwrap_or(true) || step.is_last).then_some(step.path));
        if is_missing {
            break;
        }
    }
    passed.into_iter().filter(|path| path.starts_with(root) && path != root).collect()
}

/// The symlinks in a directory and in those directly in it, such as `skills/NAME`.
fn symlinks_in(dir: &Path) -> Vec<PathBuf> {
    let list = |dir: &Path| {
        let entries = dir.symlink_metadata().is_ok_and(|it| it.is_dir()).then(|| fs::read_dir(dir).ok());
        entries.flatten().into_iter().flatten().flatten().take(MAX_NAMES)
    };
    let deeper = list(dir).flat_map(|entry| list(&entry.path())).take(MAX_NAMES);
    let links = list(dir).chain(deeper).filter(|entry| entry.file_type().is_ok_and(|it| it.is_symlink()));
    links.map(|entry| entry.path()).collect()
}

/// Opens a path, making a placeholder if it is missing. `None` if no command could make it either.
fn open(path: &Path) -> io::Result<Option<Target>> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(None) };
    let Some(file) = Placeholder::Setting.open(&path::open(parent)?, name.as_ref())? else { return Ok(None) };
    let (file, is_placeholder) = match open_setting(path) {
        Some(dir) => (flock(&dir, FlockOperation::NonBlockingLockShared).map(|()| dir)?, true),
        None => (file, false),
    };
    let version = version(&file).filter(|(_, _, links)| *links > 0);
    Ok(Some(Target { path: path.into(), file, is_placeholder, version }))
}

fn version(file: &OwnedFd) -> Option<Version> {
    let how = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
    let found = rustix::fs::statx(file, "", how, StatxFlags::CTIME | StatxFlags::NLINK).ok()?;
    Some((found.stx_ctime.tv_sec, found.stx_ctime.tv_nsec, found.stx_nlink))
}

fn cannot_protect(path: &Path, error: &io::Error) -> Error {
    let message = format_args!("cannot keep a model from changing {}: {error}", HostPath::from(path));
    let next =
        "Have the owner make its directory writable and leave room there, or let the model work on a branch.";
    Error::new(Code::Denied, message, next).with_retry(Retry::AfterChange)
}
