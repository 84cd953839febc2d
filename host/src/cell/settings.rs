//! Keeping a model that acts in place from the [settings of agents and editors](execd_policy::settings).
//!
//! From an agent's first action until the cell ends, each is mounted read-only, with whatever it leads to through
//! symlinks. The owner's files are never moved. Only placeholders are made and removed, with the owner's rights.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use execd_policy::settings::{PLACEHOLDER_TIME, names};
use execd_policy::{Backend, HostPath, PathRules};
use execd_proto::{Code, Error, Result, Retry};
use execd_sandbox::order::{Cover, Found, Order, Remount, Spec, failed};
use execd_sandbox::path;
use execd_sandbox::placeholders::open_placeholder;
use execd_sandbox::user::User;
use rustix::fs::{AtFlags, FlockOperation, Mode, OFlags, StatxFlags, Timespec, Timestamps, flock};
use rustix::io::Errno;

use super::Cell;
use super::launcher::in_time;
use super::live::Walls;

/// The symlinks that are followed from one setting, and the names that are looked through for them.
const MAX_LINKS: usize = 40;
const MAX_NAMES: usize = 4096;
/// The paths of one order, which must fit a packet.
const MAX_TARGET_BYTES: usize = 12 << 10;

pub(super) struct Settings {
    owner: User,
    root: HostPath,
    path_rules: PathRules,
    /// What a branch changes is reviewed instead.
    in_place: bool,
    can_mount: bool,
    allowed: Vec<HostPath>,
    granted: BTreeSet<HostPath>,
    /// Empty until a model acts.
    protected: Vec<String>,
    /// `None` while the mounts are not known to match `protected`.
    mounted: Option<Vec<Target>>,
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
    pub fn new(spec: &Spec) -> Result<Self> {
        let path_rules = spec.policy.path_rules()?;
        Ok(Self {
            owner: spec.owner.clone(),
            root: spec.policy.root.clone(),
            in_place: spec.branch.is_none(),
            can_mount: spec.backend == Backend::Namespaces && !path_rules.seals("".as_ref()),
            path_rules,
            allowed: spec.policy.writable_settings.clone(),
            granted: BTreeSet::new(),
            protected: Vec::new(),
            mounted: Some(Vec::new()),
            sealed: BTreeSet::new(),
        })
    }

    fn choose(&mut self) {
        let is_open = |path: HostPath| self.allowed.contains(&path) || self.granted.contains(&path);
        let protected =
            names().filter(|name| !is_open(self.root.join(name).into())).map(String::from).collect();
        self.protected = protected;
        // The old locks are let go only once the new ones are held.
        self.mounted.iter_mut().flatten().for_each(|target| target.version = None);
        self.mounted.take_if(|targets| targets.is_empty());
    }

    /// Whether the owner has renamed, replaced or removed nothing that is mounted. This asks no filesystem.
    fn is_current(&self) -> bool {
        let is_same = |it: &Target| it.version.is_some() && version(&it.file) == it.version;
        self.mounted.as_ref().is_some_and(|targets| targets.iter().all(is_same))
    }

    /// Removes the placeholders, once no command is left.
    pub async fn release(&mut self) {
        let mut sealed = std::mem::take(&mut self.sealed);
        // The owner may have moved the workspace.
        let mounted = self.mounted.take().into_iter().flatten();
        sealed.extend(mounted.filter_map(|target| path::current(&target.file).map(HostPath::from)));
        sealed.extend(self.protected.iter().map(|name| HostPath::from(self.root.join(name))));
        if !sealed.is_empty() {
            let _ =
                as_owner(&self.owner, move || sealed.iter().for_each(|path| remove_placeholder(path))).await;
        }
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
        let settings = &mut self.settings;
        if by_model && settings.in_place && settings.protected.is_empty() {
            settings.choose();
        }
        if !settings.can_mount || settings.is_current() {
            return Ok(());
        }
        Box::pin(self.mount_settings(program)).await
    }

    pub(super) async fn grant_settings(
        &mut self,
        program: &Path,
        granted: &BTreeSet<HostPath>,
    ) -> Result<()> {
        let settings = &mut self.settings;
        if settings.granted == *granted {
            return Ok(());
        }
        settings.granted = granted.clone();
        if !settings.protected.is_empty() {
            settings.choose();
        }
        self.protect_settings(program, false).await
    }

    async fn mount_settings(&mut self, program: &Path) -> Result<()> {
        let (Walls::Namespaces(held), settings) = (&self.walls, &mut self.settings) else { return Ok(()) };
        let (owner, root, protected) =
            (settings.owner.clone(), settings.root.clone(), settings.protected.clone());
        let targets = as_owner(&owner, {
            let root = root.clone();
            move || open_all(&root, &protected)
        });
        let targets = targets.await??;
        let paths: BTreeSet<_> = targets.iter().map(|it| it.path.clone()).collect();
        let lifted = &settings.sealed - &paths;
        settings.sealed.extend(paths.iter().cloned());
        settings.mounted = None;

        let inside = |path: &HostPath| path.strip_prefix(&root).unwrap_or(path).to_owned();
        let is_ours = |path: &HostPath| {
            !settings.path_rules.seals(&inside(path)) && !settings.path_rules.hides(&inside(path))
        };
        let found = paths.iter().map(|path| Found { path: path.clone(), hidden: false }).collect();
        let order = Remount {
            lifted: lifted.iter().filter(|path| is_ours(path)).cloned().collect(),
            cover: Cover { owner: owner.clone(), root: root.clone(), overlaid: false, found },
        };
        held.remount(program, &Order::Settings(order)).await?;
        (settings.mounted, settings.sealed) = (Some(targets), paths);
        if !lifted.is_empty() {
            as_owner(&owner, move || lifted.iter().for_each(|path| remove_placeholder(path))).await?;
        }
        Ok(())
    }
}

/// Removes the placeholders of a cell whose host was killed.
pub(super) async fn clear_leftovers(spec: &Spec) -> Result<()> {
    let root = spec.policy.root.clone();
    as_owner(&spec.owner, move || names().for_each(|name| remove_placeholder(&root.join(name)))).await
}

async fn as_owner<T: Send + 'static>(owner: &User, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let owner = owner.clone();
    let working = tokio::task::spawn_blocking(move || owner.acting(work));
    in_time(async { working.await.map_err(Error::internal)?.map_err(failed) }).await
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
    let parts =
        |path: &Path| path.components().rev().map(|it| PathBuf::from(it.as_os_str())).collect::<Vec<_>>();
    let (mut ahead, mut at, mut passed) = (parts(path), PathBuf::new(), Vec::new());
    while let Some(part) = ahead.pop().filter(|_| passed.len() < MAX_LINKS) {
        match part.components().next() {
            Some(Component::ParentDir) => _ = at.pop(),
            Some(Component::CurDir) => {}
            _ => at.push(part),
        }
        match fs::read_link(&at) {
            Ok(target) => {
                ahead.extend(parts(&target));
                passed.push(at.clone());
                at.pop();
            }
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
            Err(_) => break,
        }
    }
    passed.into_iter().chain([at]).filter(|path| path.starts_with(root) && path != root).collect()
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
    let parent = path::open(parent)?;
    match rustix::fs::mkdirat(&parent, name, Mode::from_raw_mode(0o755)) {
        Ok(()) => {
            let time = Timespec { tv_sec: PLACEHOLDER_TIME, tv_nsec: 0 };
            let times = Timestamps { last_access: time, last_modification: time };
            rustix::fs::utimensat(&parent, name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
        }
        Err(Errno::EXIST) => {}
        Err(Errno::ROFS | Errno::NOTDIR) => return Ok(None),
        // The directory's owner could change its mode.
        Err(Errno::ACCESS) if rustix::fs::fstat(&parent)?.st_uid != rustix::process::geteuid().as_raw() => {
            return Ok(None);
        }
        Err(errno) => return Err(errno.into()),
    }
    let (file, is_placeholder) = match open_placeholder(path) {
        Some(dir) => (flock(&dir, FlockOperation::NonBlockingLockShared).map(|()| dir)?, true),
        None => (path::open_at(&parent, name, OFlags::PATH | OFlags::NOFOLLOW)?, false),
    };
    let version = version(&file).filter(|(_, _, links)| *links > 0);
    Ok(Some(Target { path: path.to_owned().into(), file, is_placeholder, version }))
}

/// Leaves one that another cell holds. The kernel leaves one that is not empty.
fn remove_placeholder(path: &Path) {
    let Some(dir) = open_placeholder(path) else { return };
    if flock(&dir, FlockOperation::NonBlockingLockExclusive).is_ok() {
        let _ = rustix::fs::unlinkat(
            &dir,
            Path::new("..").join(path.file_name().unwrap_or_default()),
            AtFlags::REMOVEDIR,
        );
    }
}

fn version(file: &OwnedFd) -> Option<Version> {
    let how = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
    let found = rustix::fs::statx(file, "", how, StatxFlags::CTIME | StatxFlags::NLINK).ok()?;
    Some((found.stx_ctime.tv_sec, found.stx_ctime.tv_nsec, found.stx_nlink))
}

fn cannot_protect(path: &Path, error: &io::Error) -> Error {
    let message =
        format_args!("cannot keep a model from changing {}: {error}", HostPath::from(path.to_owned()));
    let next =
        "Have the owner make its directory writable and leave room there, or let the model work on a branch.";
    Error::new(Code::Denied, message, next).with_retry(Retry::AfterChange)
}
