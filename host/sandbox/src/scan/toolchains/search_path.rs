//! What the PATH leads to: its directories, the programs that they link to, and those programs' interpreters.
//!
//! An installation is shown as far as its programs need it. Of any other place only the programs are.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use execd_policy::toolchains::{
    INSTALLATIONS, MAX_DIRECTORIES, ONLY_PROGRAMS, PREFIX, PREFIX_DIRECTORIES, Shows,
};
use execd_policy::{HostPath, SYSTEM};
use rustix::fs::{CWD, FsWord, OFlags};

use super::links::is_project;
use super::{Extra, Finder, Installed, mask};
use crate::path;
use crate::scan::file_tree::Node;
use crate::scan::{Aspect, quote};

/// The package manager's directories. They are large, and lead only to the system.
const PACKAGED: [&str; 5] = ["/usr/bin", "/usr/sbin", "/bin", "/sbin", "/nix/store"];
/// As much of a script as the kernel reads for its interpreter.
const HEAD_BYTES: u64 = 256;
/// WSL puts Windows' directories on the PATH by this filesystem, on which a look at each file takes seconds.
const V9FS: FsWord = 0x0102_1997;

impl Finder<'_> {
    /// Shows the programs of one directory on the PATH.
    pub(super) fn search(&mut self, named: &Path) {
        let is_packaged = |dir: &Path| PACKAGED.iter().any(|it| dir.starts_with(it));
        if is_packaged(named) || !self.visited.insert(named.into()) {
            return;
        }
        // What changes in the workspace calls for no new scan.
        if !self.reader.is_writable(named) {
            if !self.exists(named) {
                return;
            }
            self.reader.stats.add(named, Aspect::Content);
        }
        let Some(followed) = self.follow(named, named).filter(|it| it.real.is_dir()) else { return };
        self.link(named, &followed);
        let dir = &*followed.real;
        if is_packaged(dir) || self.reader.is_writable(dir) {
            return;
        }
        if !self.sees(dir)
            && dir.starts_with("/mnt")
            && rustix::fs::statfs(dir).is_ok_and(|it| it.f_type == V9FS)
        {
            return self.tools.lacks(named, "is on the PATH and is not shown, as it is Windows'", None);
        }
        if named == "/snap/bin" {
            self.tools.lacks(named, "is on the PATH, and no snap can start in a cell", None);
        }
        self.add_installation(dir);
        if !self.sees(dir) {
            if self.may_overlay(dir) && !dir.join(".git").exists() {
                self.add_discovered(dir, ONLY_PROGRAMS);
            }
            if let Some(project) = self.project_of(dir) {
                let why = "is on the PATH and in another project, so only its programs are shown";
                self.tools.lacks(named, why, Some(&project));
            }
        }
        let Ok(entries) = fs::read_dir(dir) else {
            return self.tools.lacks(named, "is on the PATH, and cannot be listed", None);
        };
        let mut entries =
            Vec::from_iter(entries.flatten().filter_map(|it| Some((it.path(), it.file_type().ok()?))));
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        for (path, kind) in entries {
            match () {
                _ if path.file_name().is_some_and(|it| it.as_bytes().starts_with(b".")) => {}
                _ if kind.is_symlink() && !self.stays_inside(&path) => {
                    self.add_linked(named, &path);
                    self.stand_in_for(named, &path);
                }
                _ if kind.is_file() => self.add_program(named, &path),
                _ => {}
            }
        }
    }

    /// A shell passes over a symlink that leads nowhere, and runs the system's program of that name. So one that is not
    /// followed becomes a script that says why, unless a grant has shown its target since.
    fn stand_in_for(&mut self, named: &Path, link: &Path) -> Option<()> {
        let why = self.tools.unshown.iter().find(|it| *it.path == *named)?;
        link.canonicalize().ok().filter(|real| is_executable(real) && !self.sees(real))?;
        let target = quote(link.with_file_name("").join(link.read_link().ok()?).as_os_str());
        let line = quote(format!("{}: not in the cell: {why}", HostPath::from(link)).as_ref());
        let script: [&[u8]; _] = [
            b"#!/bin/sh\nto=",
            &target,
            b"\n[ -e \"$to\" ] && exec \"$to\" \"$@\"\nprintf '%s\\n' ",
            &line,
            b" >&2\nexit 127\n",
        ];
        let holds = |it: &&mut Installed| link.starts_with(&it.real);
        let Installed { real: top, mask, .. } = self.tools.installed.iter_mut().rfind(holds)?;
        mask::put(mask, top, link.strip_prefix(&*top).ok()?, Node::Program(script.concat()))
    }

    /// Whether a symlink names a neighbour in its own toolchain, as thousands of Homebrew's do.
    fn stays_inside(&self, link: &Path) -> bool {
        let Some(target) = link.read_link().ok().filter(|it| it.is_relative()) else { return false };
        let mut to = link.with_file_name("");
        for name in target.components() {
            if name == Component::ParentDir { _ = to.pop() } else { to.push(name) }
        }
        let holds_both = |top: &Path| link.starts_with(top) && to.starts_with(top);
        self.tools.installed.iter().any(|it| holds_both(&it.real)) && self.sees(&to)
    }

    /// Shows the program that `path` leads to.
    fn add_linked(&mut self, named: &Path, path: &Path) {
        if !self.visited.insert(path.into()) {
            return;
        }
        if !path.exists() {
            // Its target may be installed next.
            return self.watch_file(path);
        }
        let Some(followed) = self.follow(named, path).filter(|it| is_executable(&it.real)) else { return };
        let shown = (self.tools.installed.len(), self.tools.extras.len());
        self.add_program(named, &followed.real);
        if self.sees(&followed.real) {
            self.link(named, &followed);
        }
        if shown != (self.tools.installed.len(), self.tools.extras.len()) {
            self.watch_file(path);
        }
        self.add_python_beside(named, path);
    }

    fn add_program(&mut self, named: &Path, real: &Path) {
        let Some(dir) = real.parent() else { return };
        if self.reader.is_writable(real) || SYSTEM.iter().any(|it| real.starts_with(it)) {
            return;
        }
        let Some(head) = program_head(real) else {
            if self.sees(real) {
                return;
            } else if is_executable(real) {
                let why = "is on the PATH, and a script there is not shown, as it does not start with `#!`";
                self.tools.lacks(named, why, None);
            }
            // A `chmod +x` changes no directory.
            return self.watch_file(real);
        };
        self.add_installation(dir);
        if !self.sees(real) {
            self.add(named, real, Extra::Program);
        }
        // A command may have written it, and would then choose what is shown.
        if let Some(project) = self.project_of(dir) {
            if head.starts_with(b"#!") && matches!(self.tools.extras.get(&real.into()), Some(Extra::Program))
            {
                let why = "is on the PATH, and links to a script of another project, which is shown alone";
                self.tools.lacks(named, why, Some(&project));
            }
            return;
        }
        if let Some(interpreter) = interpreter(&head) {
            self.add_linked(named, interpreter);
        }
        self.add_python_beside(named, real);
    }

    /// A virtual environment's programs need its interpreter, also where their first line has no room for the path.
    fn add_python_beside(&mut self, named: &Path, program: &Path) {
        let Some(top) = program.ancestors().nth(2) else { return };
        let marker = top.join("pyvenv.cfg");
        if self.visited.insert(marker.clone()) && marker.exists() {
            if let Some(bin) = self.follow(named, &top.join("bin")) {
                self.add_installation(&bin.real);
            }
            self.add_linked(named, &top.join("bin/python"));
        }
    }

    /// Shows the installation that `dir` is part of, if there is one.
    fn add_installation(&mut self, dir: &Path) {
        let tops = Vec::from_iter(dir.ancestors());
        for top in tops.into_iter().rev() {
            if self.sees(dir) {
                return;
            }
            if self.may_overlay(top) && self.project_of(top).is_none() {
                let known = INSTALLATIONS.iter().find(|(sign, _)| top.join(sign).exists()).map(|it| it.1);
                let has_dir =
                    dir == top.join("bin") || dir == top.join("sbin") || dir.starts_with(top.join("libexec"));
                if let Some(shows) = known.or_else(|| has_dir.then(|| plain_prefix(top))?) {
                    self.add_discovered(top, shows);
                }
            }
        }
    }

    /// Whether an overlay here would cover nothing else that a cell shows, and show nothing that the table hides.
    fn may_overlay(&self, dir: &Path) -> bool {
        let policy = self.reader.policy;
        let trees = policy.writable_trees().chain(&policy.readable).map(|it| &**it);
        let mut others =
            trees.chain(SYSTEM.iter().map(Path::new)).chain(self.candidates.iter().map(|it| &*it.path));
        let known = &self.tools.installed[..self.tools.installed.len() - self.discovered];
        self.discovered < MAX_DIRECTORIES
            && self.is_apart(dir)
            && !others.any(|it| it.starts_with(dir))
            && !known.iter().any(|it| dir.starts_with(&it.real))
            && self.tools.installed.iter().all(|it| *it.real != *dir)
    }
}

/// What to show of `top`, if it is laid out as `make install` leaves a prefix.
fn plain_prefix(top: &Path) -> Option<Shows> {
    let entries = fs::read_dir(top).ok()?.flatten();
    let dirs: Vec<PathBuf> =
        entries.filter(|it| it.path().is_dir()).map(|it| it.file_name().into()).collect();
    let is_usual = |dir: &PathBuf| PREFIX_DIRECTORIES.split_whitespace().any(|it| *dir == *it);
    (dirs.len() > 1 && dirs.iter().all(is_usual) && !is_project(top) && !top.join(".env").exists())
        .then_some(PREFIX)
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o111 != 0)
}

/// The start of a file that the kernel can run. The mode alone proves nothing: some filesystems give it to every file.
pub fn program_head(real: &Path) -> Option<Vec<u8>> {
    let open = || path::open_at(CWD, real, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY).ok();
    let mut head = Vec::with_capacity(HEAD_BYTES as usize);
    File::from(is_executable(real).then(open)??).take(HEAD_BYTES).read_to_end(&mut head).ok()?;
    (head.starts_with(b"#!") || head.starts_with(b"\x7fELF")).then_some(head)
}

fn interpreter(head: &[u8]) -> Option<&Path> {
    let word = head.strip_prefix(b"#!")?.trim_ascii_start().split(u8::is_ascii_whitespace).next()?;
    Some(Path::new(OsStr::from_bytes(word))).filter(|it| it.is_absolute())
}
