//! Images: what a pull has found, and how a cell is to run in one.

use std::collections::BTreeMap;
use std::path::Path;

use execd_proto::env::LOCALE;
use execd_proto::{Code, Error, Policy, Result, Retry};
use serde::{Deserialize, Serialize};

use crate::path::trace_in;
use crate::spelling::{self, Spelled};
use crate::{CellPath, HostPath, ResolvedPolicy, toolchains};

/// Where a workspace without a directory appears, if neither the policy nor the image says.
const USUAL_WORKDIR: &str = "/workspace";
/// What a cell mounts itself.
const RESERVED: [&str; 4] = ["/proc", "/sys", "/dev", crate::plan::OWN];
/// The kinds of image that lie on this machine. A path follows each.
const LOCAL: [&str; 3] = ["oci:", "docker-archive:", "dir:"];
/// The name of an image's only user.
pub const USER: &str = "root";

/// An image in its owner's store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pulled {
    /// Spelled in full.
    pub name: String,
    /// In hex.
    pub id: String,
    /// Its files, which never change.
    pub rootfs: HostPath,
    pub env: BTreeMap<String, String>,
    /// As its config has them, or empty.
    pub workdir: String,
    pub user: String,
}

/// The image that a cell runs in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    pub name: String,
    pub id: String,
    pub rootfs: HostPath,
    pub env: BTreeMap<String, String>,
    /// Where the workspace appears. The image has no symlink on the way.
    pub workdir: CellPath,
    /// It names another user, and the policy has overruled that.
    pub overrules_user: bool,
    /// The workspace is the host's copy of what the image has at `workdir`.
    pub own_directory: bool,
}

impl Image {
    /// `directory` is the workspace's real path, unless it is to have its own. This looks into the store, so call it
    /// with the host's rights.
    pub fn new(pulled: Pulled, policy: &Policy, directory: Option<&HostPath>) -> Result<Self> {
        let Pulled { name, id, rootfs, env, workdir, user } = pulled;
        let overrules_user = !is_root(&user);
        if overrules_user && policy.user.is_empty() {
            let message = format_args!("{name} asks for the user {user:?}, and a cell has only root");
            let next = "Run it as root, with `--user root`.";
            return Err(Error::new(Code::Unsupported, message, next).with_retry(Retry::AfterChange));
        }
        let own = Some(&*workdir).filter(|it| Path::new(it).parent().is_some() && it.starts_with('/'));
        let usual = directory.map_or(USUAL_WORKDIR.into(), HostPath::to_string);
        let workdir = Some(&*policy.workdir).filter(|it| !it.is_empty()).or(own).unwrap_or(&usual);
        let workdir = locate(&rootfs, workdir)?;
        Ok(Self { name, id, rootfs, env, workdir, overrules_user, own_directory: directory.is_none() })
    }

    /// What stands for its root among the paths of a history or a branch, where those of other images may be too.
    /// It is shown as `/`.
    pub fn root_name(&self) -> CellPath {
        CellPath::new(&format!("//{}", self.id))
    }

    /// Whether commands take this variable from their caller. The machine's paths and locales mean nothing here.
    pub fn inherits(&self, name: &str) -> bool {
        !self.env.contains_key(name) && !toolchains::names_paths(name) && !LOCALE.contains(name)
    }

    pub(crate) fn describe(&self, policy: &mut Policy) {
        (policy.image, policy.workdir) = (self.name.clone(), self.workdir.to_string());
        policy.user = if self.overrules_user { USER.into() } else { String::new() };
    }
}

impl ResolvedPolicy {
    /// Refuses a path that a cell in an image cannot show: one that would cover the workspace, or show the owner's home
    /// or the workspace a second time, without its masks.
    pub fn check_fits_image(&self, path: &HostPath) -> Result<()> {
        let Some(Image { workdir, .. }) = &self.image else { return Ok(()) };
        let is_moved = **workdir != *self.root;
        let why = match () {
            _ if is_moved && (path.starts_with(workdir) || workdir.starts_with(path)) => {
                format!("the workspace appears at {workdir}")
            }
            _ if is_moved && self.root.starts_with(path) => "it holds the workspace".into(),
            _ if self.home.starts_with(path) && self.home != *path => "it holds your home".into(),
            _ => return Ok(()),
        };
        let message = format_args!("{path} cannot be shown in the image, as {why}");
        let error =
            Error::new(Code::Conflict, message, "Name a narrower path, or choose another `--workdir`.");
        Err(error.with_retry(Retry::AfterChange))
    }
}

/// Refuses what a policy cannot say of an image, before one is pulled.
pub fn check(policy: &Policy) -> Result<()> {
    if policy.image.is_empty() && !(policy.workdir.is_empty() && policy.user.is_empty()) {
        let next = "Name one with `--image`, or leave them out.";
        return Err(Error::invalid("`--workdir` and `--user` are for an image", next));
    }
    if !is_root(&policy.user) {
        let message = format_args!("cannot run as {:?}: a cell in an image has only root", policy.user);
        let error =
            Error::new(Code::Unsupported, message, "Run as root, which has no power outside the cell.");
        return Err(error.with_retry(Retry::AfterChange));
    }
    Ok(())
}

/// Whether `USER[:GROUP]`, as an image's config has it, means root.
fn is_root(user: &str) -> bool {
    user.split(':').all(|it| ["", "0", USER].contains(&it))
}

/// Where a working directory leads in an image.
fn locate(rootfs: &Path, workdir: &str) -> Result<CellPath> {
    let refuse = |why| {
        let next = "Give `--workdir` the full path of a directory for the project, such as /app.";
        Error::invalid(format_args!("the workspace cannot appear at {workdir:?}, which {why}"), next)
    };
    let given = HostPath::parse(workdir).map_err(|_| refuse("is not an absolute path"))?;
    let last = trace_in(rootfs, &given).last().filter(|it| it.is_last);
    let real = last.ok_or_else(|| refuse("is a loop of symlinks"))?.path;
    let inside = rootfs.join(real.strip_prefix("/").unwrap_or(&real));
    if real.parent().is_none() || real == Path::new("/etc") || RESERVED.iter().any(|it| real.starts_with(it))
    {
        return Err(refuse("the cell needs for itself"));
    }
    if inside.ancestors().find_map(|it| it.symlink_metadata().ok()).is_some_and(|it| !it.is_dir()) {
        return Err(refuse("is not a directory in the image"));
    }
    Ok(real.into())
}

/// The kind of a local image, and what follows it.
pub fn local(name: &str) -> Option<(&'static str, &str)> {
    LOCAL.into_iter().find_map(|kind| Some((kind, name.strip_prefix(kind)?)))
}

/// A name as it travels. A local image's relative path starts at `base`, and `~` is this user's home.
pub fn absolute(name: &str, base: &Path) -> Spelled<String> {
    match local(name) {
        // As in `oci:.:TAG`, whose last name would keep its dot.
        Some(("oci:", rest)) if let Some((path, tag)) = rest.split_once(':') => {
            Ok(format!("oci:{}:{tag}", spelling::path(path.as_ref(), base)?))
        }
        Some((kind, path)) => Ok(format!("{kind}{}", spelling::path(path.as_ref(), base)?)),
        None if name.is_empty() => Err("Name an image, such as debian:12."),
        None => Ok(name.into()),
    }
}
