//! Turns what a client asks a cell to show into real paths, or refuses it. Runs with the owner's rights.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use execd_proto::{Code, Error, Policy, Result, Retry};
use rustix::fs::{Access, AtFlags, CWD};

use crate::{
    HostPath, Image, Masks, NetPolicy, Resolved, ResolvedPolicy, SYSTEM, devices, limits, settings,
    toolchains,
};

pub const MAX_PATHS: usize = 64;
/// A resolved policy must fit the packet that carries it to the launcher, and a page of a listing.
const MAX_RESOLVED_BYTES: usize = 48 << 10;
/// The private home's path when the owner's own cannot be used.
const SPARE_HOME: &str = "/home/execd";

/// What a cell on `directory` will show. `host_paths` are the host's own files.
pub fn resolve(
    directory: &str,
    policy: &Policy,
    env: &BTreeMap<String, String>,
    host_paths: &[HostPath],
) -> Result<ResolvedPolicy> {
    resolve_with_links(directory, policy, None, env, host_paths).map(|(resolved, _)| resolved)
}

/// The same in the `image` that the policy names, and those of its paths that went through a symlink.
pub fn resolve_with_links(
    directory: &str,
    policy: &Policy,
    image: Option<Image>,
    env: &BTreeMap<String, String>,
    host_paths: &[HostPath],
) -> Result<(ResolvedPolicy, Vec<Resolved>)> {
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
    let mut resolver = Resolver { host_paths, aliases: Vec::new(), followed: Vec::new() };
    let is_own = image.as_ref().is_some_and(|it| it.own_directory);
    let root =
        if is_own { HostPath::parse(directory)? } else { resolver.resolve(directory, Use::Workspace)? };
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
    let net = NetPolicy::resolve(policy, |path| resolver.socket(path))?;
    // A command could have put a symlink on the way to any of them.
    resolver.followed.iter().try_for_each(|it| distrust_links(it, writable.iter().chain([&root])))?;
    // Nobody's git runs in the host's own directory.
    let writable_git_config = policy.writable_git_config || is_own;
    let masks = Masks::resolve(policy, &root, &HostPath::parse(directory)?, &writable)?;
    let shown: Vec<_> = readable.iter().chain(&writable).chain([&root]).collect();
    let devices = devices::resolve(&policy.allow_device, &shown)?;
    let policy_env = checked_variables(&policy.env)?;
    net.check_not_set(&policy_env)?;
    let limits = limits::resolve(policy)?;
    let resolved = ResolvedPolicy {
        root,
        home,
        readable,
        writable,
        aliases: resolver.aliases,
        writable_git_config,
        writable_settings,
        env,
        policy_env,
        masks,
        devices,
        net,
        limits,
        image,
    };
    resolved.readable.iter().chain(&resolved.writable).try_for_each(|it| resolved.check_fits_image(it))?;
    if serde_json::to_vec(&resolved).map_err(Error::internal)?.len() > MAX_RESOLVED_BYTES {
        let message =
            format_args!("the policy and the toolchain variables take over {MAX_RESOLVED_BYTES} bytes");
        return Err(Error::new(Code::TooLarge, message, "Name fewer paths or variables, or shorten PATH."));
    }
    Ok((resolved, resolver.followed.into_iter().filter(Resolved::has_links).collect()))
}

fn checked_variables(env: &BTreeMap<String, String>) -> Result<BTreeMap<String, String>> {
    let is_malformed = |name: &str| name.is_empty() || name.contains(['=', '\0']);
    if let Some((name, _)) = env.iter().find(|(name, value)| is_malformed(name) || value.contains('\0')) {
        let next = "Give it a name without `=`, and leave out NUL bytes.";
        return Err(Error::invalid(format_args!("the policy cannot set the variable {name:?}"), next));
    }
    Ok(env.clone())
}

/// Refuses a path that went through a symlink in one of these trees.
pub fn distrust_links<'a>(
    resolved: &Resolved,
    trees: impl Iterator<Item = &'a HostPath> + Clone,
) -> Result<()> {
    let Some(link) = resolved.link_within(trees) else { return Ok(()) };
    let message = format_args!("{} is a symlink that commands can change", link.display());
    let next = format_args!("If you mean {}, name that path itself.", resolved.real.display());
    Err(Error::new(Code::Denied, message, next).with_retry(Retry::AfterChange))
}

/// Sorts paths, and drops those beneath another of them or beneath one of `others`.
pub fn drop_covered(paths: &mut Vec<HostPath>, others: &[HostPath]) {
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

pub struct Resolver<'a> {
    pub host_paths: &'a [HostPath],
    aliases: Vec<(HostPath, HostPath)>,
    followed: Vec<Resolved>,
}

impl Resolver<'_> {
    fn resolve_all(&mut self, paths: &[String], used: Use) -> Result<Vec<HostPath>> {
        paths.iter().map(|path| self.resolve(path, used)).collect()
    }

    fn resolve(&mut self, path: &str, used: Use) -> Result<HostPath> {
        let given = HostPath::parse(path)?;
        let real = self.follow(&given).map_err(|error| unreachable(&given, error))?;
        let refuse = |code, why: &str, next| {
            Err(Error::new(code, format_args!("{given} {why}"), next).with_retry(Retry::AfterChange))
        };
        // A readable tree can have the host's files masked. In a writable one their parent could be swapped.
        let overlaps =
            |own: &HostPath| real.starts_with(own) || (used != Use::Read && own.starts_with(&real));
        if self.host_paths.iter().any(overlaps) {
            let next = "Name a narrower directory, or move the host's files with EXECD_STATE_DIR.";
            return refuse(Code::Denied, "overlaps the host's state directory or socket", next);
        }
        if is_kernels(&real) {
            let next = "Name a directory outside /proc, /sys and /dev, and not / itself.";
            return refuse(Code::Denied, "would open the walls of the cell", next);
        }
        let kind = real.metadata().map_err(|error| unreachable(&given, error))?.file_type();
        if used == Use::Workspace && !kind.is_dir() {
            return refuse(Code::WrongType, "is not a directory", "Name the project's directory.");
        }
        if !kind.is_dir() && !kind.is_file() {
            let next = "Leave it out of the policy.";
            return refuse(Code::WrongType, "is neither a file nor a directory", next);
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
    fn home(&mut self, home: &str, root: &HostPath) -> Option<HostPath> {
        let given = HostPath::parse(home).ok()?;
        let real = self.follow(&given).ok().filter(|real| real.is_dir())?;
        let is_in_usr = real.parent() == Some("/usr".as_ref());
        let covers_system = is_in_usr || SYSTEM.iter().any(|dir| Path::new(dir).starts_with(&real));
        if covers_system || is_kernels(&real) || (real.starts_with(root) && real != *root) {
            return None;
        }
        self.note_alias(given, &real);
        Some(real)
    }

    pub fn follow(&mut self, path: &HostPath) -> io::Result<HostPath> {
        let resolved = Resolved::of(path)?;
        let real = resolved.real.clone().into();
        self.followed.push(resolved);
        Ok(real)
    }

    pub fn note_alias(&mut self, given: HostPath, real: &HostPath) {
        let plain = !given.components().any(|part| part == std::path::Component::ParentDir);
        if plain && given != *real && !is_kernels(&given) {
            self.aliases.push((given, real.clone()));
        }
    }
}

/// Whether a path is, or holds, one of the kernel's own filesystems.
pub fn is_kernels(path: &Path) -> bool {
    let within = ["/proc", "/sys", "/dev"].iter().any(|dir| path.starts_with(dir));
    path.parent().is_none() || (within && !path.starts_with("/dev/shm"))
}

pub fn unreachable(path: &HostPath, error: io::Error) -> Error {
    let (code, next) = match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
            (Code::NotFound, "Name a path that exists.")
        }
        io::ErrorKind::PermissionDenied => (Code::Denied, "Name a path that your user has these rights to."),
        _ => (Code::Io, "Name another path."),
    };
    Error::new(code, format_args!("cannot use {path}: {error}"), next)
}
