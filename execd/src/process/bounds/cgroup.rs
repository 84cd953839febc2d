//! One command's cgroup. It has no limit of its own: it identifies the command's processes, and lets them be killed
//! together.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};

pub struct Cgroup {
    /// The cgroup that carries the limits. The files of a controller that is not enabled are missing in both.
    parent: OwnedFd,
    name: String,
    earlier_refusals: u64,
}

impl Cgroup {
    pub fn make(parent: &OwnedFd, name: String) -> io::Result<Self> {
        let mut cgroup = Self { parent: parent.try_clone()?, name, earlier_refusals: 0 };
        cgroup.earlier_refusals = cgroup.number(".", "pids.events", "max ");
        rustix::fs::mkdirat(parent, &cgroup.name, Mode::from_raw_mode(0o755))?;
        match cgroup.set("memory.oom.group") {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(cgroup),
        }
    }

    /// `cgroup.procs`, which a process writes to in order to move in.
    pub fn procs_file(&self) -> io::Result<OwnedFd> {
        self.open(&self.name, "cgroup.procs", OFlags::WRONLY).map(OwnedFd::from)
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.number(&self.name, "memory.events", "oom_kill ") > 0
    }

    /// The forks refused since it was made. Older kernels count them in the process's cgroup, and newer ones in the
    /// cgroup with the limit, where they may be another command's.
    pub fn refusals(&self) -> u64 {
        let shared = self.number(".", "pids.events", "max ").saturating_sub(self.earlier_refusals);
        shared + self.number(&self.name, "pids.events", "max ")
    }

    /// Whether three quarters of `pids.max` are in use, and no other command of the workspace or its branches has more
    /// processes.
    pub fn hoards(&self) -> bool {
        let held = |dir: &str| self.number(dir, "pids.current", "");
        let own = held(&self.name);
        let Ok(entries) = Dir::read_from(&self.parent) else { return false };
        let mut others = entries.map_while(Result::ok).filter_map(|entry| {
            let name = entry.file_name().to_str().ok()?;
            let is_other = entry.file_type() == FileType::Directory && !name.starts_with('.');
            (is_other && name != self.name).then(|| held(name))
        });
        own > 0 && held(".") * 4 >= self.number(".", "pids.max", "") * 3 && others.all(|held| held <= own)
    }

    pub fn kill(&self) {
        let _ = self.set("cgroup.kill");
    }

    /// Removes it, unless a process is still in it.
    pub fn remove(&self) -> bool {
        rustix::fs::unlinkat(&self.parent, &self.name, AtFlags::REMOVEDIR) != Err(rustix::io::Errno::BUSY)
    }

    fn set(&self, file: &str) -> io::Result<()> {
        self.open(&self.name, file, OFlags::WRONLY)?.write_all(b"1")
    }

    /// The number after `key` in a file, or else 0.
    fn number(&self, dir: &str, file: &str, key: &str) -> u64 {
        let text = self.open(dir, file, OFlags::RDONLY).and_then(io::read_to_string).unwrap_or_default();
        text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok()).unwrap_or(0)
    }

    fn open(&self, dir: &str, file: &str, access: OFlags) -> io::Result<File> {
        let path = format!("{dir}/{file}");
        Ok(rustix::fs::openat(&self.parent, path, access | OFlags::CLOEXEC, Mode::empty())?.into())
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        self.remove();
    }
}
