//! Finding all that tells the owner's git what to run: hooks, config, and the pointers that lead to those.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use execd::committer::{command_words, looks_like_path};
use execd_policy::{CellPath, HostPath, ResolvedPolicy};
use serde::{Deserialize, Serialize};

use super::config::{self, Setting};
use super::keys;
use super::layout::{self, Layout};
use super::pins::{Pin, PinKind, PinSet};
use crate::placeholders::{Exclusion, Placeholder};
use crate::scan::{Aspect, MAX_FILE, StatCache, read_small};

/// Directories and files that are looked into. A command can make any number.
const MAX_VISITS: usize = 4096;
/// The most bytes of settings and copies that are kept.
const MAX_BYTES: usize = 2 * MAX_FILE;

#[derive(Default, Serialize, Deserialize)]
pub struct Protection {
    /// Parents come before their children.
    pub pins: Vec<Pin>,
    /// The pins whose placeholders the host is to remove in the end, and in a new cell to have made.
    pub placeholders: Vec<Pin>,
    pub exclusions: Vec<Exclusion>,
    /// The pins in whose place commands get a writable copy, each with what that is to hold.
    pub copies: Vec<(Pin, Vec<u8>)>,
    /// The config files that hold a login, each with what commands are to find in it.
    pub redacted: Vec<(HostPath, Vec<u8>)>,
    /// The repository's other worktrees: each one's part of the git directory, and its `.git` file.
    pub siblings: Vec<(CellPath, CellPath)>,
    /// A limit was reached, so something may be unprotected.
    pub too_many: bool,
}

pub struct Finder<'a> {
    policy: &'a ResolvedPolicy,
    layout: &'a Layout,
    started: Option<SystemTime>,
    /// A branch's pin keeps the config that it was put on, so the owner's later one comes as a copy.
    pub copies_config: bool,
    /// Commands have written the repository, and may have tried to keep a login out of the scan's sight.
    pub is_fork: bool,
    /// Without one, commands get a copy of each submodule's config, which git writes anew in everyday use.
    pub has_helper: bool,
    /// Directories that cannot be looked into. A command could unlock them again.
    locked: Vec<PathBuf>,
    /// The owner's settings that hold for every repository, whatever their conditions.
    global: Vec<Setting>,
    parsed: BTreeMap<PathBuf, Vec<Setting>>,
    bytes: usize,
    visited: BTreeSet<PathBuf>,
    /// Checkouts whose submodules are still to be looked for.
    checkouts: Vec<PathBuf>,
    /// Directories that may be git directories of submodules, or hold some.
    modules: Vec<PathBuf>,
    /// The files of submodules that git writes anew in everyday use.
    rewritten: BTreeSet<PathBuf>,
    pins: PinSet<'a>,
    found: Protection,
}

impl<'a> Finder<'a> {
    pub fn new(
        policy: &'a ResolvedPolicy,
        layout: &'a Layout,
        stats: StatCache,
        started: Option<SystemTime>,
    ) -> Self {
        let pins = PinSet::new(policy, layout, stats);
        let (global, parsed, bytes, visited, checkouts, modules, rewritten, found) = Default::default();
        Self {
            policy,
            layout,
            started,
            copies_config: false,
            is_fork: false,
            has_helper: false,
            locked: Vec::new(),
            pins,
            global,
            parsed,
            bytes,
            visited,
            checkouts,
            modules,
            rewritten,
            found,
        }
    }

    /// `configs` are the owner's files. Unless `thorough`, only the pins of the layout and of logins are kept.
    pub fn find(mut self, configs: Vec<(PathBuf, Vec<Setting>)>, thorough: bool) -> (Protection, StatCache) {
        for (file, settings) in configs {
            self.pins.follow(&file, PinKind::ReadOnly, Some(Placeholder::EmptyFile));
            self.global.extend(settings);
        }
        if let Some(common) = &self.layout.common {
            self.repository(common, Some(&self.policy.root));
        }
        loop {
            if let Some(checkout) = self.checkouts.pop() {
                self.submodules(&checkout);
            } else if let Some(dir) = self.modules.pop() {
                self.module(&dir);
            } else {
                break;
            }
        }
        if !thorough {
            self.pins.clear();
            // Under another name, the next cell would show the login.
            let dirs = self.found.redacted.iter().filter_map(|(file, _)| file.parent());
            dirs.for_each(|dir| self.pins.follow(dir, PinKind::Parent, None));
        }
        let distrusts = thorough || (self.is_fork && !self.policy.writable_git_config);
        for dir in self.locked.iter().filter(|_| distrusts) {
            self.pins.follow(dir, PinKind::ReadOnly, None);
        }
        self.layout.pins.iter().for_each(|pin| self.pins.add(&pin.path, pin.kind, pin.placeholder));
        let path_rules = self.policy.path_rules().unwrap_or_default();
        for (mut pin, is_read_only) in self.pins.needed(&path_rules) {
            let copy =
                (self.rewritten.contains(&*pin.path) && !is_read_only).then(|| self.copy_of(&pin.path));
            if let Some(text) = copy.flatten() {
                self.found.copies.push((pin, text));
                continue;
            }
            if thorough && let Some(exclusion) = self.pins.track_placeholder(&pin) {
                self.found.exclusions.extend(exclusion);
                self.found.placeholders.push(pin.clone());
                // A new cell gets it later, before the first action that could write.
                pin.placeholder = pin.placeholder.filter(|_| self.started.is_some());
            }
            self.found.pins.push(pin);
        }
        self.found.too_many = distrusts && (self.found.too_many || self.pins.overflowed);
        (self.found, self.pins.stats)
    }

    /// What commands are to find in a file that they get a copy of.
    fn copy_of(&mut self, file: &Path) -> Option<Vec<u8>> {
        let text = read_small(file).filter(|text| self.bytes + text.len() <= MAX_BYTES)?;
        self.bytes += text.len();
        self.pins.stats.add(file, Aspect::Content);
        let redacted = self.found.redacted.iter().position(|(path, _)| &**path == file);
        Some(redacted.map_or(text, |at| self.found.redacted.remove(at).1))
    }

    /// Pins a git directory that has objects of its own. `checkout` is the one that led to it.
    fn repository(&mut self, dir: &Path, checkout: Option<&Path>) {
        if !self.pins.is_writable(dir) || !self.visit(dir) {
            return;
        }
        self.pins.follow(dir, PinKind::Writable, None);
        // Without one of these git would pass it over, and look for another repository.
        for name in ["objects", "refs"] {
            self.pins.follow(&dir.join(name), PinKind::Parent, None);
        }
        let placeholder = takes_commondir(dir).then_some(Placeholder::CommonDir);
        self.pins.follow(&dir.join("commondir"), PinKind::ReadOnly, placeholder);
        self.hooks(&dir.join("hooks"));
        if self.layout.common.as_deref() != Some(dir) && !self.has_helper {
            self.rewritten.insert(dir.join("config"));
        }
        let mut settings = self.config(&dir.join("config"));
        settings.extend(self.config(&dir.join("config.worktree")));
        self.modules.push(dir.join("modules"));
        self.watch(&dir.join("modules"));
        for worktree in self.subdirectories(&dir.join("worktrees")) {
            self.worktree(&worktree, dir, &settings);
        }
        self.checkout(checkout.unwrap_or(dir), dir, &settings);
    }

    /// Pins a linked worktree's part of a git directory.
    fn worktree(&mut self, dir: &Path, repository: &Path, shared: &[Setting]) {
        self.pins.stats.add(&dir.join("gitdir"), Aspect::Content);
        let Some(dot_git) = layout::pointer(dir, &dir.join("gitdir")).filter(|it| it.ends_with(".git"))
        else {
            return;
        };
        let (Some(checkout), true) = (dot_git.parent(), self.visit(dir)) else { return };
        // It is gone, or it is in the cell's own /tmp or home. The owner's git would prune it too.
        if !dot_git.symlink_metadata().map_or_else(|error| is_locked(&error), |it| it.is_file()) {
            return self.pins.stats.add(&dot_git, Aspect::Identity);
        }
        // A command may have added it, and may then remove it.
        let born = || dir.metadata().and_then(|dir| dir.created());
        let is_new = self.started.is_some_and(|started| born().is_ok_and(|born| born > started));
        if is_new && checkout.starts_with(&self.policy.root) {
            return;
        }
        self.found.siblings.push((dir.into(), dot_git.clone().into()));
        self.pins.follow(dir, PinKind::Writable, None);
        for pointer in [dir.join("commondir"), dir.join("gitdir"), dot_git.clone()] {
            self.pins.follow(&pointer, PinKind::ReadOnly, None);
        }
        let own = self.config(&dir.join("config.worktree"));
        self.modules.push(dir.join("modules"));
        self.checkout(checkout, repository, &[shared, &own].concat());
    }

    /// Pins the hooks and scripts that settings make git run in a work tree.
    fn checkout(&mut self, top: &Path, repository: &Path, own: &[Setting]) {
        self.pins.work_trees.extend(top.canonicalize().ok().map(|top| (top, repository.into())));
        for setting in [&self.global, own].concat() {
            if let (true, Some(path)) = (setting.key() == "core.hookspath", setting.path(&self.policy.home)) {
                self.hooks(&top.join(&path));
                // Husky's hooks only run those of the directory above.
                if let Some(above) = path.parent().filter(|_| path.ends_with("_")) {
                    self.hooks(&top.join(above));
                }
            } else if runs_something(&setting) {
                for word in command_words(&setting.text()) {
                    let (from, word) =
                        word.strip_prefix("~/").map_or((top, word), |rest| (&self.policy.home, rest));
                    let path = from.join(word);
                    if path.is_file() || (looks_like_path(word) && !path.exists() && top.exists()) {
                        self.pins.follow(&path, PinKind::ReadOnly, Some(Placeholder::Script));
                    }
                }
            }
        }
        self.checkouts.extend(top.canonicalize().ok().filter(|top| top.starts_with(&self.policy.root)));
    }

    fn hooks(&mut self, dir: &Path) {
        // With hooks at the workspace's top, only they are read-only.
        let is_top = dir.canonicalize().is_ok_and(|dir| dir == *self.policy.root);
        if !is_top {
            self.pins.follow(dir, PinKind::ReadOnly, Some(Placeholder::Directory));
        }
        self.watch(dir);
        for entry in fs::read_dir(dir).into_iter().flatten().flatten().take(MAX_VISITS) {
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_hook = ["pre-", "post-"].iter().any(|it| name.starts_with(it)) || name.ends_with("-msg");
            if if is_top { is_hook } else { entry.file_type().is_ok_and(|kind| kind.is_symlink()) } {
                self.pins.follow(&entry.path(), PinKind::ReadOnly, Some(Placeholder::Script));
            }
        }
    }

    /// Pins a repository's config file and all that it includes, and gives their settings.
    fn config(&mut self, file: &Path) -> Vec<Setting> {
        self.redact(file);
        let (mut files, mut seen, mut all) = (vec![file.to_path_buf()], BTreeSet::new(), Vec::new());
        while let Some(file) = files.pop() {
            self.pins.follow(&file, PinKind::ReadOnly, Some(Placeholder::EmptyFile));
            let Some(real) = file.canonicalize().ok().filter(|real| seen.insert(real.clone())) else {
                continue;
            };
            let settings = self.settings_in(&real);
            let included =
                settings.iter().filter(|it| it.is_include()).filter_map(|it| it.path(&self.policy.home));
            files.extend(included.map(|path| file.with_file_name("").join(path)));
            all.extend(settings);
        }
        all
    }

    /// Takes logins out of a repository's config. Commands cannot write that file, so a copy serves them as well.
    fn redact(&mut self, file: &Path) {
        let Some(text) = read_small(file).filter(|_| !self.policy.writable_git_config) else { return };
        let settings = if keys::may_log_in(&text) { config::parse(&text) } else { Some(Vec::new()) };
        let Some(settings) = settings else { return };
        let rest: Vec<_> = settings.iter().filter_map(keys::without_login).collect();
        let is_own = self.layout.configs().any(|it| it == file);
        let copy = match rest == settings {
            true if self.copies_config && is_own => text,
            true => return,
            false => config::write(&rest),
        };
        if self.afford(copy.len()) {
            self.found.redacted.push((file.into(), copy));
        }
    }

    /// Says whether this much more can be kept in memory.
    fn afford(&mut self, bytes: usize) -> bool {
        self.bytes += bytes;
        self.found.too_many |= self.bytes > MAX_BYTES;
        !self.found.too_many
    }

    /// The settings in one file that can name another.
    pub fn settings_in(&mut self, file: &Path) -> Vec<Setting> {
        if !self.parsed.contains_key(file) && self.visit(file) {
            let mut settings = read_small(file).and_then(|text| config::parse(&text)).unwrap_or_default();
            settings.retain(|it| it.is_include() || it.name == "path" || runs_something(it));
            if !self.afford(config::write(&settings).len()) {
                settings.clear();
            }
            self.parsed.insert(file.into(), settings);
        }
        self.parsed.get(file).cloned().unwrap_or_default()
    }

    fn submodules(&mut self, top: &Path) {
        if top == &*self.policy.root {
            self.pins.stats.add(&top.join(".gitmodules"), Aspect::Content);
        }
        for setting in self.settings_in(&top.join(".gitmodules")).iter().filter(|it| it.name == "path") {
            let Some(checkout) = setting.path("~".as_ref()).and_then(|it| top.join(it).canonicalize().ok())
            else {
                continue;
            };
            let dot_git = checkout.join(".git");
            if !self.pins.is_writable(&checkout) {
                continue;
            }
            let Ok(found) = dot_git.symlink_metadata() else { continue };
            let kind = if found.is_dir() { PinKind::Writable } else { PinKind::ReadOnly };
            self.pins.follow(&dot_git, kind, None);
            self.rewritten.insert(dot_git);
            match layout::git_directory(&checkout) {
                Some(dir) if is_repository(&dir) => self.repository(&dir, Some(&checkout)),
                Some(dir) if self.is_fork && self.pins.is_writable(&dir) => self.redact(&dir.join("config")),
                _ => {}
            }
        }
    }

    /// Finds the submodules that no checkout leads to. A submodule's name can have any number of parts.
    fn module(&mut self, dir: &Path) {
        if is_repository(dir) {
            // A command may have taken it out of `.gitmodules`.
            let checkout = layout::configured_work_tree(dir).map(|path| dir.join(path));
            if let Some(checkout) = checkout.as_ref().filter(|it| !it.join(".git").is_dir()) {
                self.pins.follow(&checkout.join(".git"), PinKind::ReadOnly, None);
            }
            self.repository(dir, checkout.as_deref());
        } else if dir.is_dir() && self.visit(dir) {
            // A branch can remove a submodule's objects, which leaves its config.
            if self.is_fork {
                self.redact(&dir.join("config"));
            }
            let beneath = self.subdirectories(dir);
            self.modules.extend(beneath);
        }
    }

    fn subdirectories(&mut self, dir: &Path) -> Vec<PathBuf> {
        self.pins.stats.add(dir, Aspect::Content);
        // The `.` needs the right to search it.
        let entries = dir.join(".").metadata().and_then(|_| fs::read_dir(dir));
        self.locked.extend(entries.as_ref().is_err_and(is_locked).then(|| dir.into()));
        let entries = entries.into_iter().flatten().flatten();
        let dirs = entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()));
        dirs.take(MAX_VISITS).map(|it| it.path()).collect()
    }

    /// Each recorded path costs every action a statx(2). So those inside a submodule are left out: it is scanned
    /// again when its config is replaced.
    fn watch(&mut self, path: &Path) {
        let modules = self.layout.common.as_ref().map(|dir| dir.join("modules"));
        if !modules.zip(path.parent()).is_some_and(|(modules, dir)| dir.starts_with(modules)) {
            self.pins.stats.add(path, Aspect::Content);
        }
    }

    /// Says whether this is the first visit, and within the limit.
    fn visit(&mut self, path: &Path) -> bool {
        self.found.too_many |= self.visited.len() == MAX_VISITS;
        !self.found.too_many && self.visited.insert(path.into())
    }
}

/// Whether git runs what it names without being asked to.
fn runs_something(setting: &Setting) -> bool {
    matches!(
        (&*setting.section, &*setting.name),
        ("core", "fsmonitor" | "hookspath")
            | ("filter", "clean" | "smudge" | "process")
            | ("diff", "command" | "external" | "textconv")
            | ("hook", "command")
            | ("merge", "driver")
    )
}

fn is_locked(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied
}

fn is_repository(dir: &Path) -> bool {
    dir.join("objects").is_dir() && dir.join("config").exists()
}

/// Whether git is the same with a `commondir` that names this very directory. With one it overlooks `core.bare` and
/// `core.worktree`, and locks a reftable twice.
fn takes_commondir(dir: &Path) -> bool {
    let config =
        String::from_utf8_lossy(&read_small(&dir.join("config")).unwrap_or_default()).to_ascii_lowercase();
    let differs =
        config.lines().any(|line| match line.rsplit(']').next().unwrap_or_default().split_once('=') {
            Some((name, value)) if name.trim() == "bare" => value.trim() != "false",
            Some((name, _)) => name.trim() == "worktree" && dir.ends_with(".git"),
            None => line.trim() == "bare",
        });
    !differs && !dir.join("reftable").exists()
}
