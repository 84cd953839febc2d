//! The filesystem that commands see. Its mounts carry the policy: what is not mounted does not exist.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io};

use execd_policy::net::variables::{NODE_PRELOAD, NODE_SCRIPT};
use execd_policy::{ResolvedPolicy, SCRATCH, SYSTEM};
use execd_proto::Result;
use rustix::fs::{AtFlags, FileType, Gid, Mode, OFlags, Uid};
use rustix::mount::UnmountFlags;

use super::build::Parts;
use super::home::Home;
use super::mount::{self, DEVICES, READ_ONLY, WRITABLE};
use super::rights::Rights;
use super::{GENERATED, Step, WORKER, accounts, cover, device};
use crate::order::Spec;
use crate::sys;
use crate::user::User;

struct Entry {
    path: PathBuf,
    what: What,
}

enum What {
    Mount(OwnedFd, Backing),
    Symlink(PathBuf),
}

/// Whose files a mount shows, which decides whether mount points may be made in it.
#[derive(Clone, Copy, PartialEq)]
enum Backing {
    /// The machine's. A mount point would litter it.
    Real,
    /// Nobody's: it lasts as long as the cell.
    Scratch,
    /// The cell's own, where an earlier command may have put something in the way.
    Private,
}

/// Builds the tree and makes it this process's root. Says whether the worker program is in it.
pub fn enter(parts: &Parts, rights: &Rights) -> Result<bool> {
    let spec = parts.spec;
    let mut entries = Vec::new();
    system(&mut entries)?;
    scratch(&mut entries, &spec.policy)?;
    let has_worker = worker(&mut entries);
    if let Some(home) = &parts.home {
        private_home(&mut entries, spec, home)?;
        granted(&mut entries, &spec.policy, rights)?;
        devices(&mut entries, spec, rights)?;
    }
    workspace(&mut entries, parts, rights)?;
    // Parents first. Of two entries at one path, the later is on top.
    entries.sort_by_key(|entry| entry.path.components().count());

    let root = make_root(spec).step("make the root")?;
    for (index, entry) in entries.iter().enumerate() {
        let beneath = entries[..index].iter().rev().find_map(|parent| match parent.what {
            What::Mount(_, backing) if entry.path.starts_with(&parent.path) => Some(backing),
            _ => None,
        });
        place(&root, entry, beneath.unwrap_or(Backing::Scratch), &rights.cell)
            .step_on("mount", &entry.path)?;
    }
    pivot(&root).step("change the root")?;

    for host_paths in &spec.host_paths {
        if let Ok(visible) = mount::open(host_paths) {
            mount::mask(&visible).step_on("hide", host_paths)?;
        }
    }
    fs::create_dir_all(GENERATED)
        .and_then(|()| fs::create_dir(super::sockets::BROUGHT_IN))
        .step("make the cell's own files")?;
    parts.git.furnish(&rights.cell)?;
    fs::write(NODE_PRELOAD, NODE_SCRIPT).step("write Node's preload")?;
    accounts::add(&rights.cell, &spec.policy.home).step("name the cell's user")?;
    cover::prepare(&spec.policy)?;
    sys::mount_setattr(root.as_fd(), READ_ONLY, false, None).step("seal the root")?;
    Ok(has_worker)
}

fn add(
    entries: &mut Vec<Entry>,
    path: impl AsRef<Path>,
    backing: Backing,
    tree: io::Result<OwnedFd>,
) -> Result<()> {
    let path = path.as_ref();
    entries.push(Entry { path: path.into(), what: What::Mount(tree.step_on("mount", path)?, backing) });
    Ok(())
}

fn bind(source: impl AsRef<Path>, flags: u64) -> io::Result<OwnedFd> {
    mount::clone(mount::open(source.as_ref())?, flags, None)
}

fn symlink(path: impl Into<PathBuf>, target: impl Into<PathBuf>) -> Entry {
    Entry { path: path.into(), what: What::Symlink(target.into()) }
}

fn system(entries: &mut Vec<Entry>) -> Result<()> {
    for path in SYSTEM {
        match fs::read_link(path) {
            Ok(target) => entries.push(symlink(path, target)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(_) => add(entries, path, Backing::Real, bind(path, READ_ONLY))?,
        }
    }
    Ok(())
}

fn scratch(entries: &mut Vec<Entry>, policy: &ResolvedPolicy) -> Result<()> {
    for path in SCRATCH {
        add(entries, path, Backing::Scratch, super::limits::tmpfs(&policy.limits))?;
    }
    add(
        entries,
        "/proc",
        Backing::Real,
        Ok(mount::new("proc", &[], WRITABLE).map_err(super::obstacle::no_proc)?),
    )?;
    add(
        entries,
        "/dev/pts",
        Backing::Real,
        mount::new("devpts", &[("ptmxmode", "666"), ("mode", "600")], DEVICES),
    )?;
    for path in device::PLAIN {
        add(entries, path, Backing::Real, bind(path, mount::NODE))?;
    }
    entries.extend([
        symlink("/dev/ptmx", "pts/ptmx"),
        symlink("/dev/fd", "/proc/self/fd"),
        symlink("/dev/stdin", "/proc/self/fd/0"),
        symlink("/dev/stdout", "/proc/self/fd/1"),
        symlink("/dev/stderr", "/proc/self/fd/2"),
    ]);
    Ok(())
}

/// Shows this program, unless its file has been replaced since the host started.
fn worker(entries: &mut Vec<Entry>) -> bool {
    let runnable = |path: &PathBuf| rustix::fs::stat(path).is_ok_and(|file| file.st_mode & 0o005 == 0o005);
    let program = fs::read_link("/proc/self/exe").ok().filter(runnable);
    program.is_some_and(|program| add(entries, WORKER, Backing::Real, bind(program, READ_ONLY)).is_ok())
}

fn private_home(entries: &mut Vec<Entry>, spec: &Spec, home: &Home) -> Result<()> {
    add(entries, &spec.policy.home, Backing::Private, bind(&home.dir, WRITABLE))?;
    for toolchain in &home.toolchains {
        let backing = if toolchain.private { Backing::Private } else { Backing::Real };
        add(entries, &toolchain.path, backing, bind(&toolchain.source, WRITABLE))?;
    }
    Ok(())
}

/// What the policy adds.
fn granted(entries: &mut Vec<Entry>, policy: &ResolvedPolicy, rights: &Rights) -> Result<()> {
    for (paths, flags) in [(&policy.readable, READ_ONLY), (&policy.writable, WRITABLE)] {
        paths
            .iter()
            .try_for_each(|path| add(entries, path, Backing::Real, Ok(rights.clone_path(path, flags)?)))?;
    }
    entries.extend(policy.aliases.iter().map(|(alias, real)| symlink(&**alias, &**real)));
    Ok(())
}

fn devices(entries: &mut Vec<Entry>, spec: &Spec, rights: &Rights) -> Result<()> {
    // Every cell has the plainest devices already.
    for path in &spec.policy.devices {
        if entries.iter().any(|entry| entry.path == **path) {
            continue;
        }
        add(entries, path, Backing::Real, Ok(device::tree(path, &spec.private, rights)?))?;
    }
    let mut catalogues =
        device::CATALOGUES.iter().filter(|dir| !spec.policy.devices.is_empty() && Path::new(dir).is_dir());
    catalogues.try_for_each(|dir| add(entries, dir, Backing::Real, bind(dir, READ_ONLY)))
}

/// The workspace, and its git directory if that is outside. A committer, which has no home, only reads them.
fn workspace(entries: &mut Vec<Entry>, parts: &Parts, rights: &Rights) -> Result<()> {
    let (policy, is_committer) = (&parts.spec.policy, parts.home.is_none());
    let show = |entries: &mut Vec<Entry>, path: &Path, read_only: bool| {
        let flags = if is_committer || read_only { READ_ONLY } else { WRITABLE };
        let tree = match parts.overlays.as_ref().and_then(|overlays| overlays.view_of(path)) {
            Some(overlay) => bind(overlay, flags),
            None => Ok(rights.clone_path(path, flags)?),
        };
        add(entries, path, Backing::Real, tree)
    };
    if let Some(shared) = &parts.git.layout.shared {
        // What the policy says of `.git` holds for the directory that it stands for.
        let (path_rules, git) = (policy.path_rules()?, Path::new(".git"));
        if is_committer || !path_rules.hides(git) {
            show(entries, shared, path_rules.seals(git))?;
        } else if !policy.root.starts_with(shared) {
            add(entries, shared, Backing::Real, mount::shut_directory())?;
        }
    }
    show(entries, &policy.root, false)
}

fn make_root(spec: &Spec) -> io::Result<OwnedFd> {
    let root = mount::new("tmpfs", &[("mode", "755")], WRITABLE)?;
    // Any directory serves that no source is still to be opened through, and all are open by now.
    mount::attach(&root, mount::open(&spec.private)?)?;
    Ok(root)
}

fn place(root: &OwnedFd, entry: &Entry, beneath: Backing, user: &User) -> io::Result<()> {
    let path = entry.path.strip_prefix("/").unwrap_or(&entry.path);
    match &entry.what {
        What::Mount(tree, _) => {
            mount::attach(tree, mount_point(root, path, mount::kind(tree)?, beneath, user)?)
        }
        // A real directory has the link already.
        What::Symlink(_) if beneath == Backing::Real => Ok(()),
        What::Symlink(target) => {
            let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
            let parent = mount_point(root, parent, FileType::Directory, beneath, user)?;
            match rustix::fs::symlinkat(target, parent, name) {
                Err(rustix::io::Errno::EXIST) => Ok(()),
                made => Ok(made?),
            }
        }
    }
}

/// Opens `path` under `root`, making what is missing. No symlink is followed: a command may have planted it.
fn mount_point(
    root: &OwnedFd,
    path: &Path,
    kind: FileType,
    beneath: Backing,
    user: &User,
) -> io::Result<OwnedFd> {
    let mut at = root.try_clone()?;
    let mut names = path.iter().peekable();
    while let Some(name) = names.next() {
        let is_dir = names.peek().is_some() || kind == FileType::Directory;
        let wanted = if is_dir { FileType::Directory } else { FileType::RegularFile };
        let open = || mount::open_at(&at, name, OFlags::PATH | OFlags::NOFOLLOW);
        match open().and_then(|found| Ok((mount::kind(&found)?, found))) {
            Ok((found_kind, found)) if found_kind == wanted => {
                if beneath == Backing::Private && is_dir {
                    unlock(&found, user)?;
                }
                at = found;
                continue;
            }
            Ok(_) if beneath == Backing::Private => set_aside(&at, name)?,
            Ok(_) => return Err(rustix::io::Errno::NOTDIR.into()),
            Err(error) if error.kind() != io::ErrorKind::NotFound || beneath == Backing::Real => {
                return Err(error);
            }
            Err(_) => {}
        }
        // Outside the home these are not writable, so that a write beside the workspace fails and is not lost.
        let mode = Mode::from_raw_mode(if beneath == Backing::Private { 0o755 } else { 0o555 });
        if is_dir {
            rustix::fs::mkdirat(&at, name, mode)?
        } else {
            rustix::fs::mknodat(&at, name, wanted, mode, 0)?
        }
        if beneath == Backing::Private {
            let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
            rustix::fs::chownat(&at, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
        }
        at = open()?;
    }
    Ok(at)
}

/// Undoes a command's locking of a directory on the way to a mount, which would keep every later cell from starting.
fn unlock(dir: &OwnedFd, user: &User) -> io::Result<()> {
    let found = rustix::fs::fstat(dir)?;
    let mode = Mode::from_raw_mode(found.st_mode);
    if found.st_uid == user.uid && !mode.contains(Mode::XUSR) {
        rustix::fs::chmod(mount::by_descriptor(dir), mode | Mode::RWXU)?;
    }
    Ok(())
}

fn set_aside(dir: &OwnedFd, name: &std::ffi::OsStr) -> io::Result<()> {
    Ok(rustix::fs::renameat(dir, name, dir, format!("moved-aside-{}", execd_proto::fresh_id()))?)
}

fn pivot(root: &OwnedFd) -> io::Result<()> {
    rustix::process::fchdir(root)?;
    // The old root lands on top of the new one, from where it is taken off.
    rustix::process::pivot_root(".", ".")?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    rustix::process::chdir("/")?;
    // Stdin and stdout were opened on the machine's /dev.
    super::silence()
}
