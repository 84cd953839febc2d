//! Which obstacles the machine bears out. It runs with the owner's ids, opens no file of theirs, and connects to nothing.

use std::cell::LazyCell;
use std::fs::Metadata;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use execd_policy::{Granted, HostPath, trace};
use execd_proto::Policy;
use execd_proto::suspect::Cause;
use rustix::fs::{Access, AtFlags, CWD, FsWord, accessat, statfs};

use super::{Finding, Obstacle};
use crate::store::Setup;

struct Machine<'a> {
    setup: &'a Setup,
    host_paths: &'a [HostPath],
}

pub(super) fn confirm(obstacles: Vec<Obstacle>, setup: &Setup, host_paths: &[HostPath]) -> Vec<Finding> {
    let (machine, listeners) =
        (Machine { setup, host_paths }, LazyCell::new(execd::walls::loopback_listeners));
    let confirm = |obstacle| {
        let (obstacle, exists) = match obstacle {
            Obstacle::Path(cause, path) => machine.path(cause, path)?,
            Obstacle::Device(path) => {
                let (real, found) = machine.find(&path)?;
                let is_device = found.file_type().is_char_device() && may(&real, Access::WRITE_OK);
                let holds_some = found.is_dir() && real != Path::new("/dev/pts");
                (is_device || holds_some).then_some((Obstacle::Device(path), true))?
            }
            Obstacle::Program(name, directories) => (machine.program(name, directories)?, true),
            Obstacle::Port(port) => listeners.contains(&port).then_some((obstacle, true))?,
            Obstacle::Variable(_) => (obstacle, true),
        };
        Some(Finding { obstacle, exists: Some(exists) })
    };
    obstacles.into_iter().filter_map(confirm).collect()
}

impl Machine<'_> {
    fn path(&self, cause: Cause, path: HostPath) -> Option<(Obstacle, bool)> {
        if matches!(cause, Cause::Hidden | Cause::ReadOnly | Cause::Setting | Cause::Git) {
            return Some((Obstacle::Path(cause, path), true));
        }
        let Some((_, found)) = self.find(&path) else {
            let may_be_made = || self.find(path.parent()?).filter(|(dir, _)| may(dir, Access::WRITE_OK));
            let stands = cause == Cause::Private || (cause == Cause::Unwritable && may_be_made().is_some());
            return stands.then_some((Obstacle::Path(cause, path), false));
        };
        let (mut wanted, named) = (Policy::default(), vec![path.to_string()]);
        let cause = match cause {
            Cause::Missing | Cause::Socket if found.file_type().is_socket() => Cause::Socket,
            Cause::Socket => Cause::Missing,
            cause => cause,
        };
        match cause {
            Cause::Socket => wanted.allow_socket = named,
            Cause::Missing | Cause::Unreadable => wanted.allow_read = named,
            _ => wanted.allow_write = named,
        }
        (cause == Cause::Private || self.would_help(&wanted)).then_some((Obstacle::Path(cause, path), true))
    }

    /// The program with the directories that it needs: the one on the PATH, and the one that it links to.
    fn program(&self, name: String, directories: Vec<HostPath>) -> Option<Obstacle> {
        let runs = |(real, found): &(PathBuf, Metadata)| found.is_file() && may(real, Access::EXEC_OK);
        let (dir, (real, _)) = directories.into_iter().find_map(|dir| {
            let found = self.find(&dir.join(&name)).filter(runs)?;
            Some((dir, found))
        })?;
        let target = Some(real.parent()?).filter(|it| self.find(&dir).is_some_and(|(dir, _)| dir != *it));
        let mut needed: Vec<_> = [dir].into_iter().chain(target.map(HostPath::from)).collect();
        needed
            .retain(|it| self.would_help(&Policy { allow_read: vec![it.to_string()], ..Policy::default() }));
        (!needed.is_empty()).then_some(Obstacle::Program(name, needed))
    }

    /// Whether the owner could allow this, and the cell would gain by it.
    fn would_help(&self, wanted: &Policy) -> bool {
        let Setup { policy, granted, .. } = self.setup;
        Granted::resolve(wanted, policy, self.host_paths)
            .is_ok_and(|it| !it.lacking(policy, granted).is_empty())
    }

    /// Where a path leads, and what is there. A command chose it, so no name of it may reach an automounter, which
    /// would look it up on the network.
    fn find(&self, path: &Path) -> Option<(PathBuf, Metadata)> {
        let known = [&self.setup.policy.home, &self.setup.policy.root];
        let goes_on_as_known = |dir: &Path| {
            let next = |it: &&HostPath| Some(dir.join(it.strip_prefix(dir).ok()?.iter().next()?));
            known.iter().filter_map(next).any(|next| path.starts_with(next))
        };
        let is_automounted =
            |dir: &Path| statfs(dir).is_ok_and(|it| it.f_type == libc::AUTOFS_SUPER_MAGIC as FsWord);
        let mut real = PathBuf::new();
        for step in trace(path) {
            if !step.is_link.ok()? {
                real = step.path;
                if real.starts_with("/proc")
                    || (!step.is_last && is_automounted(&real) && !goes_on_as_known(&real))
                {
                    return None;
                }
            }
        }
        real.symlink_metadata().ok().map(|found| (real, found))
    }
}

fn may(path: &Path, access: Access) -> bool {
    accessat(CWD, path, access, AtFlags::EACCESS).is_ok()
}
