//! The files that a cell may use, as Landlock rules. A rule covers all beneath its path and none can take away, so
//! a tree with something to hide is granted piece by piece.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use execd::program::Ruleset as MakeRuleset;
use execd_policy::{HostPath, ResolvedPolicy, SYSTEM, plan};
use execd_proto::Result;
use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, Scope, make_bitflags,
};
use rustix::fs::{Mode, OFlags};

use super::dirs::Dirs;
use crate::error::Step;
use crate::path;
use crate::scan::file_tree::{self, Node};
use crate::scan::git;
use crate::scan::toolchains::{Extra, Installed, Tools};

type Rights = BitFlags<AccessFs>;

const LIST: Rights = make_bitflags!(AccessFs::{ReadDir});
const READ: Rights = make_bitflags!(AccessFs::{ReadFile | ReadDir | Execute});
const WRITE: Rights = make_bitflags!(AccessFs::{
    ReadFile | ReadDir | Execute | WriteFile | Truncate | Refer | RemoveDir | RemoveFile
        | MakeDir | MakeReg | MakeSock | MakeFifo | MakeSym
});
/// No outside server listens in the cell's own directories, so there commands may reach each other's sockets.
const SOCKETS: Rights = make_bitflags!(AccessFs::{ResolveUnix});
const DEVICE: Rights = make_bitflags!(AccessFs::{ReadFile | WriteFile | Truncate | IoctlDev});
/// Enough for semaphores and shared memory, with no listing of other programs' names.
const UNLISTED: Rights = make_bitflags!(AccessFs::{ReadFile | WriteFile | Truncate | MakeReg | RemoveFile});

/// A path that is missing, a symlink or out of reach gets no rule.
const SKIPPED: [i32; 4] = [libc::ENOENT, libc::ENOTDIR, libc::ELOOP, libc::EACCES];
const SHARED_MEMORY: &str = "/dev/shm";

pub struct Rules {
    rules: Vec<(PathBuf, Rights)>,
    scratch: PathBuf,
}

impl Rules {
    /// Runs as the cell's user.
    pub fn of(
        policy: &ResolvedPolicy,
        host_paths: &[HostPath],
        git: &git::Scan,
        tools: &Tools,
        dirs: &Dirs,
    ) -> Result<Self> {
        for path in policy.writable_trees().chain(&policy.readable) {
            path::open(path).step_on("open", path)?;
        }
        let mut hidden: Vec<_> = host_paths.iter().map(|it| it.to_path_buf()).collect();
        hidden.extend(git.settings.redacted.iter().map(|(file, _)| file.to_path_buf()));
        let programs = tools.extras.iter().filter(|(_, extra)| matches!(extra, Extra::Program));
        let mut shown = Vec::from_iter(programs.map(|(path, _)| (path.to_path_buf(), READ)));
        for Installed { real, mask, redacted, .. } in &tools.installed {
            shown.extend(mask.is_empty().then(|| (real.to_path_buf(), READ)));
            for (path, node) in file_tree::walk(real, mask) {
                match node {
                    Node::Dir(_) => shown.push((path, LIST)),
                    Node::Real => shown.push((path, READ)),
                    Node::File(_) if !redacted => shown.push((path.canonicalize().unwrap_or(path), READ)),
                    _ => hidden.push(path),
                }
            }
        }
        if crate::user::privileged() {
            // Uid 0 owns these, and needs no capability to read them.
            find_private(Path::new("/etc"), &mut hidden);
        }
        // Where one is missing, its directory need not be taken apart.
        hidden.retain(|path| path.symlink_metadata().is_ok());

        let mut all = Self { rules: shown, scratch: dirs.scratch.clone() };
        SYSTEM.iter().for_each(|path| all.read_around(path.as_ref(), &hidden));
        hidden.retain(|path| host_paths.iter().any(|it| **it == **path));
        policy.readable.iter().for_each(|path| all.read_around(path, &hidden));

        let rules = &mut all.rules;
        rules.extend([("/proc".into(), READ), (dirs.scratch.clone(), READ)]);
        let devices = plan::DEVICES.into_iter().chain(["/dev/ptmx"]);
        rules.extend(devices.filter_map(|path| Some((fs::canonicalize(path).ok()?, DEVICE))));
        let shared = fs::canonicalize(SHARED_MEMORY).ok();
        let holds_ours = |dir: &PathBuf| hidden.iter().chain([&all.scratch]).any(|it| it.starts_with(dir));
        rules.extend(shared.filter(|dir| !holds_ours(dir)).map(|dir| (dir, UNLISTED)));
        let writable = policy.writable_trees().chain(&git.layout.shared);
        rules.extend(writable.map(|path| (path.to_path_buf(), WRITE)));
        rules.extend([&dirs.home, &dirs.tmp].map(|path| (path.clone(), WRITE | SOCKETS)));
        Ok(all)
    }

    /// Grants reading of all beneath `path` but what is `hidden`, whose names can still be listed.
    fn read_around(&mut self, path: &Path, hidden: &[PathBuf]) {
        if hidden.iter().any(|it| it == path) {
            return;
        }
        if !hidden.iter().any(|it| it.starts_with(path)) {
            return self.rules.push((path.into(), READ));
        }
        self.rules.push((path.into(), LIST));
        entries(path).for_each(|(entry, _)| self.read_around(&entry, hidden));
    }

    /// The trees in which commands may write.
    pub fn writable(&self) -> impl Iterator<Item = &PathBuf> {
        self.rules.iter().filter(|(_, rights)| rights.contains(WRITE)).map(|(path, _)| path)
    }

    /// Those trees, open. There commands may change modes and times.
    pub fn changeable(&self) -> Vec<OwnedFd> {
        self.writable().filter_map(|path| path::open(path).ok()).collect()
    }

    /// Confines this thread and all that it starts. execd has a little more than its commands.
    pub fn restrict_execd(&self, abi: ABI, journal: Option<&OwnedFd>) -> io::Result<()> {
        let (scratch, terminals) = (path::open(&self.scratch)?, File::open("/dev/pts").ok());
        let mut more = vec![(scratch.as_fd(), WRITE)];
        more.extend(journal.map(|journal| (journal.as_fd(), WRITE)));
        more.extend(terminals.as_ref().map(|terminals| (terminals.as_fd(), DEVICE)));
        self.ruleset(abi, &more)?.restrict_self().map(drop).map_err(io::Error::other)
    }

    /// Leaves this thread, and all that it starts, only these directories and a look at /proc.
    pub fn restrict_recorder<'a>(abi: ABI, dirs: impl Iterator<Item = &'a OwnedFd>) -> io::Result<()> {
        let rules = Self { rules: vec![("/proc".into(), READ)], scratch: PathBuf::new() };
        let dirs: Vec<_> = dirs.map(|dir| (dir.as_fd(), WRITE)).collect();
        rules.ruleset(abi, &dirs)?.restrict_self().map(drop).map_err(io::Error::other)
    }

    /// Makes each command's ruleset. One that has a terminal may open that by name, and no other.
    pub fn for_commands(self, abi: ABI) -> io::Result<MakeRuleset> {
        let descriptor =
            |ruleset| Option::<OwnedFd>::from(ruleset).ok_or(io::Error::from(io::ErrorKind::Unsupported));
        let usual = descriptor(self.ruleset(abi, &[])?)?;
        Ok(Box::new(move |terminal| match terminal {
            None => usual.try_clone(),
            Some(terminal) => descriptor(self.ruleset(abi, &[(terminal, DEVICE)])?),
        }))
    }

    fn ruleset(&self, abi: ABI, more: &[(BorrowedFd, Rights)]) -> io::Result<RulesetCreated> {
        // Left to itself the library drops what the kernel lacks, without a word.
        let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        let mut ruleset = ruleset.handle_access(AccessFs::from_all(abi)).map_err(io::Error::other)?;
        if super::notes::scopes_signals(abi) {
            ruleset = ruleset.scope(Scope::from_all(abi)).map_err(io::Error::other)?;
        }
        let mut ruleset = ruleset.create().map_err(io::Error::other)?;
        let mut allow = |file: BorrowedFd, rights: Rights| {
            let fitting =
                if path::kind(file)?.is_dir() { AccessFs::from_all(abi) } else { AccessFs::from_file(abi) };
            if !(rights & fitting).is_empty() {
                let rule = PathBeneath::new(file, rights & fitting);
                (&mut ruleset).add_rule(rule).map_err(io::Error::other)?;
            }
            io::Result::Ok(())
        };
        for (path, rights) in &self.rules {
            match open(path) {
                Ok(file) => allow(file.as_fd(), *rights)?,
                Err(error) if error.raw_os_error().is_some_and(|it| SKIPPED.contains(&it)) => {}
                Err(error) => return Err(error),
            }
        }
        // execd runs its own program as the worker that reads repositories.
        let program = rustix::fs::open("/proc/self/exe", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        allow(program.as_fd(), READ)?;
        more.iter().try_for_each(|(file, rights)| allow(*file, *rights))?;
        Ok(ruleset)
    }
}

/// Opens a path that must hold no symlink, also on the thread that starts commands, which has no openat2.
fn open(path: &Path) -> io::Result<OwnedFd> {
    match path::open(path) {
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => {
            let file =
                rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
            let direct =
                fs::read_link(path::by_descriptor(&file))? == path && !path::kind(&file)?.is_symlink();
            if direct { Ok(file) } else { Err(io::Error::from_raw_os_error(libc::ELOOP)) }
        }
        opened => opened,
    }
}

/// What a directory holds, but for symlinks: they need no rule, and lead only where one allows.
fn entries(dir: &Path) -> impl Iterator<Item = (PathBuf, Metadata)> + use<> {
    let all = fs::read_dir(dir).into_iter().flatten().flatten();
    all.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink()))
        .filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
}

/// Finds what beneath `dir` is not for every user to read.
fn find_private(dir: &Path, found: &mut Vec<PathBuf>) {
    for (path, entry) in entries(dir) {
        let needed = if entry.is_dir() { 0o005 } else { 0o004 };
        if entry.mode() & needed != needed {
            found.push(path);
        } else if entry.is_dir() {
            find_private(&path, found);
        }
    }
}
