//! Turns what a client asks a cell to show into real paths, or refuses it. Runs with the owner's rights.

mod devices;
mod file;
mod guarded;
pub(crate) mod limits;
mod reach;
mod restrictions;
pub(crate) mod settings;
pub mod spelling;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use execd_proto::{Code, Error, Limits, Policy, Result, Retry};
pub use file::{policy_file_within, read_far_policy, read_policy};
pub(crate) use guarded::Guarded;
pub(crate) use reach::Reach;
pub(crate) use restrictions::Restrictions;
use rustix::fs::{Access, AtFlags, CWD};

use crate::cell::{SYSTEM, View, toolchains};
use crate::place::{Place, Resolved};

pub(crate) const MAX_PATHS: usize = 64;
/// A view must fit the packet that carries it to the launcher, and its policy a page of a listing.
const MAX_VIEW: usize = 48 << 10;
/// The private home's path when the owner's own cannot be used.
const SPARE_HOME: &str = "/home/execd";

/// What a cell on `directory` will show. `secret` are the host's own files.
pub(crate) fn resolve(
    directory: &str,
    policy: &Policy,
    env: &BTreeMap<String, String>,
    secret: &[Place],
) -> Result<View> {
    resolve_with_links(directory, policy, env, secret).map(|(view, _)| view)
}

/// The same, and those of its paths that went through a symlink.
pub(crate) fn resolve_with_links(
    directory: &str,
    policy: &Policy,
    env: &BTreeMap<String, String>,
    secret: &[Place],
) -> Result<(View, Vec<Resolved>)> {
    let lists = [
        (policy.allow_read.len() + policy.allow_write.len(), "paths"),
        (policy.read_only.len(), "read-only paths"),
        (policy.hide.len(), "globs"),
        (policy.allow_device.len(), "devices"),
    ];
    if let Some((_, what)) = lists.iter().find(|(length, _)| *length > MAX_PATHS) {
        let message = format_args!("a policy can name {MAX_PATHS} {what}");
        return Err(Error::new(Code::TooLarge, message, "Name a directory that holds several of them."));
    }
    let mut resolver = Resolver { secret, aliases: Vec::new(), followed: Vec::new() };
    let root = resolver.resolve(directory, Use::Workspace)?;
    let (writable_settings, others) = settings::split(&policy.allow_write, &root)?;
    let mut writable = resolver.resolve_all(&others, Use::Write)?;
    let mut readable = resolver.resolve_all(&policy.allow_read, Use::Read)?;
    // A grant only adds: mounted again inside a writable tree, a path could not be replaced, or even written.
    drop_covered(&mut writable, std::slice::from_ref(&root));
    drop_covered(&mut readable, &[&writable[..], std::slice::from_ref(&root)].concat());

    let mut env = env.clone();
    env.retain(|name, value| toolchains::shapes_cell(name) && !value.contains('\0'));
    let home = env.remove("HOME").and_then(|home| resolver.home(&home, &root));
    let home = home.unwrap_or_else(|| PathBuf::from(SPARE_HOME).into());
    let reach = Reach::resolve(policy, |path| resolver.socket(path))?;
    resolver.distrust_links(&root, &writable)?;
    let writable_git_config = policy.writable_git_config;
    let guarded = Guarded::resolve(policy, &root, &Place::parse(directory)?, &writable)?;
    let shown: Vec<_> = readable.iter().chain(&writable).chain([&root]).collect();
    let devices = devices::resolve(&policy.allow_device, &shown)?;
    let policy_env = checked_variables(&policy.env)?;
    let limits = limits::resolve(policy)?;
    let view = View {
        root,
        home,
        readable,
        writable,
        aliases: resolver.aliases,
        writable_git_config,
        writable_settings,
        env,
        policy_env,
        guarded,
        devices,
        reach,
        limits,
    };
    if serde_json::to_vec(&view).map_err(Error::internal)?.len() > MAX_VIEW {
        let message = format_args!("the policy and the toolchain variables take over {MAX_VIEW} bytes");
        return Err(Error::new(Code::TooLarge, message, "Name fewer paths or variables, or shorten PATH."));
    }
    Ok((view, resolver.followed.into_iter().filter(Resolved::has_links).collect()))
}

fn checked_variables(env: &BTreeMap<String, String>) -> Result<BTreeMap<String, String>> {
    match env
        .iter()
        .find(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0'))
    {
        Some((name, _)) => Err(Error::invalid(
            format_args!("the policy cannot set the variable {name:?}"),
            "Give it a name without `=`, and leave out NUL bytes.",
        )),
        None => Ok(env.clone()),
    }
}

/// Refuses a path that went through a symlink in one of these trees.
pub(crate) fn distrust_links<'a>(
    resolved: &Resolved,
    trees: impl Iterator<Item = &'a Place> + Clone,
) -> Result<()> {
    let Some(link) = resolved.link_within(trees) else { return Ok(()) };
    let message = format_args!("{} is a symlink that commands can change", link.display());
    let next = format_args!("If you mean {}, name that path itself.", resolved.real.display());
    Err(Error::new(Code::Denied, message, next).with_retry(Retry::AfterChange))
}

/// Sorts paths, and drops those beneath another of them or beneath one of `others`.
fn drop_covered(paths: &mut Vec<Place>, others: &[Place]) {
    paths.sort();
    paths.dedup_by(|path, earlier| path.starts_with(earlier));
    paths.retain(|path| !others.iter().any(|other| path.starts_with(other)));
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Workspace,
    Write,
    Read,
}

struct Resolver<'a> {
    secret: &'a [Place],
    aliases: Vec<(Place, Place)>,
    followed: Vec<Resolved>,
}

impl Resolver<'_> {
    fn resolve_all(&mut self, paths: &[String], used: Use) -> Result<Vec<Place>> {
        paths.iter().map(|path| self.resolve(path, used)).collect()
    }

    fn resolve(&mut self, path: &str, used: Use) -> Result<Place> {
        let given = Place::parse(path)?;
        let real = self.follow(&given).map_err(|error| unreachable(&given, error))?;
        let refuse = |code, why: &str, next| {
            Err(Error::new(code, format_args!("{given} {why}"), next).with_retry(Retry::AfterChange))
        };
        // A readable tree can have the host's files masked. In a writable one their parent could be swapped.
        if self
            .secret
            .iter()
            .any(|secret| real.starts_with(secret) || (used != Use::Read && secret.starts_with(&real)))
        {
            let next = "Name a narrower directory, or move the host's files with EXECD_STATE_DIR.";
            return refuse(Code::Denied, "overlaps the host's state directory or socket", next);
        }
        if is_kernels(&real) {
            return refuse(
                Code::Denied,
                "would open the walls of the cell",
                "Name a directory outside /proc, /sys and /dev, and not / itself.",
            );
        }
        let kind = real.metadata().map_err(|error| unreachable(&given, error))?.file_type();
        if used == Use::Workspace && !kind.is_dir() {
            return refuse(Code::WrongType, "is not a directory", "Name the project's directory.");
        }
        if !kind.is_dir() && !kind.is_file() {
            return refuse(
                Code::WrongType,
                "is neither a file nor a directory",
                "Leave it out of the policy.",
            );
        }
        let mut access = if used == Use::Write { Access::WRITE_OK } else { Access::READ_OK };
        access.set(Access::EXEC_OK, kind.is_dir());
        rustix::fs::accessat(CWD, &*real, access, AtFlags::EACCESS)
            .map_err(|error| unreachable(&given, error.into()))?;
        if used != Use::Workspace {
            self.note_alias(given, &real);
        }
        Ok(real)
    }

    /// The owner's home, unless a private one at that path would cover something that commands need.
    fn home(&mut self, home: &str, root: &Place) -> Option<Place> {
        let given = Place::parse(home).ok()?;
        let real = self.follow(&given).ok().filter(|real| real.is_dir())?;
        let covers_system = SYSTEM
            .iter()
            .any(|dir| Path::new(dir).starts_with(&real) || real.parent() == Some("/usr".as_ref()));
        if covers_system || is_kernels(&real) || (real.starts_with(root) && real != *root) {
            return None;
        }
        self.note_alias(given, &real);
        Some(real)
    }

    fn follow(&mut self, path: &Place) -> io::Result<Place> {
        let resolved = Resolved::of(path)?;
        let real = resolved.real.clone().into();
        self.followed.push(resolved);
        Ok(real)
    }

    /// Refuses any path that went through a symlink which a command could have put there.
    fn distrust_links(&self, root: &Place, writable: &[Place]) -> Result<()> {
        self.followed.iter().try_for_each(|resolved| distrust_links(resolved, writable.iter().chain([root])))
    }

    fn note_alias(&mut self, given: Place, real: &Place) {
        let plain = !given.components().any(|part| part == std::path::Component::ParentDir);
        if plain && given != *real && !is_kernels(&given) {
            self.aliases.push((given, real.clone()));
        }
    }
}

/// Whether a path is, or holds, one of the kernel's own filesystems.
fn is_kernels(path: &Path) -> bool {
    let within = ["/proc", "/sys", "/dev"].iter().any(|dir| path.starts_with(dir));
    path.parent().is_none() || (within && !path.starts_with("/dev/shm"))
}

fn unreachable(path: &Place, error: io::Error) -> Error {
    let (code, next) = match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
            (Code::NotFound, "Name a path that exists.")
        }
        io::ErrorKind::PermissionDenied => (Code::Denied, "Name a path that your user has these rights to."),
        _ => (Code::Io, "Name another path."),
    };
    Error::new(code, format_args!("cannot use {path}: {error}"), next)
}

impl View {
    /// The policy that resolves to this view.
    pub fn policy(&self) -> Policy {
        let shown = |paths: &[Place]| paths.iter().map(Place::to_string).collect::<Vec<_>>();
        let mut policy = Policy {
            allow_read: shown(&self.readable),
            allow_write: [shown(&self.writable), shown(&self.writable_settings)].concat(),
            writable_git_config: self.writable_git_config,
            allow_device: shown(&self.devices),
            env: self.policy_env.clone(),
            limits: (self.limits != Limits::default()).then_some(self.limits),
            ..Policy::default()
        };
        self.guarded.describe(&self.root, &mut policy);
        self.reach.describe(&mut policy);
        policy
    }

    /// What is hidden and read-only in the workspace.
    pub fn guards(&self) -> Result<execd::Guards> {
        self.guarded.guards(&self.root)
    }

    /// The same, with paths spelled as the owner gave them.
    pub fn policy_as_given(&self) -> Policy {
        let given =
            |paths: &[Place]| paths.iter().map(|path| self.as_given(path).to_string()).collect::<Vec<_>>();
        let allow_write = [given(&self.writable), given(&self.writable_settings)].concat();
        Policy { allow_read: given(&self.readable), allow_write, ..self.policy() }
    }

    fn as_given<'a>(&'a self, path: &'a Place) -> &'a Place {
        self.aliases.iter().find(|(_, real)| real == path).map_or(path, |(given, _)| given)
    }

    /// Refuses a view whose commands could get around its hidden and read-only paths.
    pub fn check_guards(&self) -> Result<()> {
        self.guarded.check_anchored(&self.root, &self.writable)
    }

    /// The variables that resolve to this view.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let home = self.as_given(&self.home);
        self.env.clone().into_iter().chain([("HOME".into(), home.to_string())]).collect()
    }

    /// Whether a cell built from this view also serves for `other`. PATH comes with each command.
    pub fn serves(&self, other: &Self) -> bool {
        let without_path = |view: &Self| {
            let mut view = view.clone();
            view.env.remove("PATH");
            view
        };
        without_path(self) == without_path(other)
    }
}
