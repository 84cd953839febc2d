//! Git in a cell: the owner's settings, the pins on what their own git would run, and their other worktrees.

mod config;
mod copies;
mod keys;
mod layout;
mod protect;
mod settings;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::SystemTime;

use execd_policy::{HostPath, ResolvedPolicy, SYSTEM};
use execd_proto::Result;
use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use self::config::Git;
use self::protect::{Finder, Protection, Sibling};
use self::settings::{Copier, Settings};
use super::points::{self, Points};
use super::survey::{Reader, read_small};
use super::{GIT_SETTINGS, Step, mount, node, pins};
use crate::order::{Surveyed, real_trees};
use crate::stamps::Stamps;
use crate::user::User;

pub use self::layout::Layout;
pub use self::settings::CONFIG;

/// What a survey is for.
pub struct Purpose<'a> {
    pub policy: &'a ResolvedPolicy,
    pub granted: &'a [HostPath],
    /// Where commands will find the settings.
    pub settings: &'a Path,
    /// Commands change the real files, and mounts can stop them.
    pub in_place: bool,
    /// When the cell started, if it has.
    pub started: Option<SystemTime>,
}

#[derive(Serialize, Deserialize)]
pub struct Survey {
    pub layout: Layout,
    pub settings: Settings,
    protection: Protection,
    repository: Stamps,
    configs: Stamps,
}

/// Runs as the owner.
pub fn survey(Purpose { policy, granted, settings, in_place, started }: Purpose) -> Survey {
    let mut repository = Stamps::default();
    let layout = Layout::of(policy, &mut repository);
    let mut reader = Reader::new(policy, granted.iter().chain(&layout.shared).cloned());
    let git = Git::find(&reader);

    let mut finder = Finder::new(policy, &layout, &git, repository, started);
    let own = layout.common.as_deref().map(|common| (common, finder.settings_in(&common.join("config"))));
    let mut copier = Copier::new(&mut reader, &git, settings);
    let settings = copier.copy(own.as_ref().map(|(common, own)| (*common, &own[..])));
    let (protection, repository) = finder.find(copier.sources, in_place && !policy.writable_git_config);
    Survey { layout, settings, protection, repository, configs: reader.stamps }
}

impl Survey {
    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.layout.note.iter().chain(&self.settings.notes).cloned()
    }

    /// Writes the settings in the directory `name` of `parent`.
    pub fn write_settings(&self, parent: &OwnedFd, name: &Path, user: &User) -> io::Result<()> {
        match rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755)) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        node::sync(&mount::open_at(parent, name, OFlags::PATH)?, &self.settings.files, user).map(drop)
    }

    /// Puts the settings in the cell whose mount namespace this process is in.
    pub fn furnish(&self, user: &User) -> Result<()> {
        let write = || self.write_settings(&points::writable_root()?, GIT_SETTINGS[1..].as_ref(), user);
        write().step("write git's config")?;
        self.settings
            .redacted
            .iter()
            .try_for_each(|(file, text)| cover(file, text, 0o444).step_on("hide", file))
    }

    /// Puts the pins in that cell, and has git there find the other worktrees.
    pub fn protect(&self, policy: &ResolvedPolicy, user: &User) -> Result<()> {
        if self.protection.too_many {
            let why = io::Error::other("it has too many submodules, worktrees or included files");
            return Err(why).step("protect the repository");
        }
        pins::apply(&self.protection.pins, &policy.root, user)?;
        self.protection
            .redacted
            .iter()
            .try_for_each(|(file, text)| cover(file, text, 0o444).step_on("hide", file))?;
        let mut real = real_trees(policy, [].into_iter());
        real.extend(
            SYSTEM.iter().map(|dir| Path::new(dir).to_path_buf().into()).chain(self.layout.shared.clone()),
        );
        let points = Points { user, real: &real };
        for (pin, text) in &self.protection.copies {
            // A command may have wrecked the copies, and the real file must not be left writable.
            copies::stand_in(&pin.path, text, &points)
                .or_else(|_| pins::apply(std::slice::from_ref(pin), &policy.root, user))?;
        }
        self.settings
            .unseen_hooks
            .iter()
            .try_for_each(|it| failing_hook(it, &points).step_on("stand in for", it))?;
        self.protection.siblings.iter().try_for_each(|it| stand_in(it, &points).step_on("protect", &it.dir))
    }

    /// What the host is to keep. `toolchains` are their stamps.
    pub fn summary(self, toolchains: Stamps) -> Surveyed {
        let Self { protection, repository, configs: mut tools, .. } = self;
        tools.extend(toolchains);
        Surveyed {
            repository,
            tools,
            placeholders: protection.placeholders,
            exclusions: protection.exclusions,
            git_settings: None,
        }
    }
}

/// Mounts a read-only file that holds `text` on another, if the cell shows that.
fn cover(file: &Path, text: &[u8], mode: u32) -> io::Result<()> {
    let Some(target) = mount::open(file).ok().filter(|it| mount::kind(it).is_ok_and(|kind| kind.is_file()))
    else {
        return Ok(());
    };
    if read_small(file).as_deref() == Some(text) {
        return Ok(());
    }
    let (path, _) = points::in_attic(FileType::RegularFile)?;
    let copy =
        mount::open_at(points::writable_root()?, path.strip_prefix("/").unwrap_or(&path), OFlags::WRONLY)?;
    rustix::fs::fchmod(&copy, Mode::from_raw_mode(mode))?;
    File::from(copy).write_all(text)?;
    mount::attach(mount::clone(mount::open(&path)?, mount::READ_ONLY, None)?, target)
}

/// Git passes over a hook that it does not find, so the cell gets one that fails.
fn failing_hook(hook: &Path, points: &Points) -> io::Result<()> {
    const SCRIPT: &str = "#!/bin/sh\necho \"the hook $0 is outside the cell; show it with --allow-read ${0%/*}\" >&2\nexit 1\n";
    match points.open(hook, FileType::RegularFile) {
        // A grant may show the real one.
        Ok(point) if rustix::fs::fstat(&point)?.st_size == 0 => cover(hook, SCRIPT.as_bytes(), 0o555),
        _ => Ok(()),
    }
}

/// Git prunes a worktree whose `.git` it does not find, so the cell gets an empty file there. Where it cannot have
/// one, that worktree's part of the repository is read-only.
fn stand_in(Sibling { dir, dot_git }: &Sibling, points: &Points) -> io::Result<()> {
    let found = if points.real.iter().any(|tree| dot_git.starts_with(tree)) {
        points.user.acting(|| dot_git.symlink_metadata().map(drop))?
    } else {
        let there = mount::open_at(CWD, dot_git, OFlags::PATH | OFlags::NOFOLLOW);
        let point = there.or_else(|_| points.open(dot_git, FileType::RegularFile));
        point.and_then(|point| mount::onto_itself(&point, true))
    };
    match (found, mount::open(dir)) {
        (Err(_), Ok(dir)) => mount::onto_itself(&dir, true),
        _ => Ok(()),
    }
}
