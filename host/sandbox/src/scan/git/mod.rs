//! What a cell needs to know of git: where the repository is ([`Layout`]), the owner's settings without their
//! credentials, and the [`Pin`]s on all that their own git would run.

mod conditions;
mod config;
mod keys;
mod layout;
mod pins;
mod protect;
mod settings;

use std::path::Path;
use std::time::SystemTime;

use execd_policy::{HostPath, ResolvedPolicy};
use serde::{Deserialize, Serialize};

pub use self::layout::Layout;
pub use self::pins::{Pin, PinKind};
use self::protect::{Finder, Protection};
pub use self::settings::{CONFIG, IMAGE_CONFIG};
use self::settings::{Copier, Settings};
use super::toolchains::Tools;
use super::{Reader, Scanned, StatCache};
use crate::user::User;

/// What a scan is for.
pub struct Purpose<'a> {
    pub policy: &'a ResolvedPolicy,
    pub granted: &'a [HostPath],
    /// Where commands will find the settings.
    pub settings: &'a Path,
    /// Commands change the real files, and mounts can stop them.
    pub in_place: bool,
    /// Git can write a protected config through the cell's helper.
    pub has_helper: bool,
    /// When the cell started, if it has.
    pub started: Option<SystemTime>,
}

#[derive(Serialize, Deserialize)]
pub struct Scan {
    pub layout: Layout,
    pub settings: Settings,
    pub protection: Protection,
    repository: StatCache,
    configs: StatCache,
}

/// Runs as the owner.
pub fn scan(purpose: Purpose) -> Scan {
    run(purpose, None, false)
}

/// The same for a fork, whose repository its parent's commands have written. Its `layout` may be known already.
pub fn scan_fork(purpose: Purpose, layout: Option<Layout>) -> Scan {
    run(purpose, layout, true)
}

fn run(purpose: Purpose, layout: Option<Layout>, is_fork: bool) -> Scan {
    let (Purpose { policy, granted, settings, in_place, has_helper, started }, mut repository) =
        (purpose, StatCache::default());
    let layout = layout.unwrap_or_else(|| Layout::of(policy, &mut repository));
    let mut reader = Reader::new(policy, granted.iter().chain(&layout.shared).cloned());

    let mut finder = Finder::new(policy, &layout, repository, started);
    finder.copies_config = !in_place && started.is_some();
    (finder.is_fork, finder.has_helper) = (is_fork, has_helper);
    let own = layout.common.as_deref().map(|common| (common, finder.settings_in(&common.join("config"))));
    let mut copier = Copier::new(&mut reader, settings);
    let settings = copier.copy(own.as_ref().map(|(common, own)| (*common, &own[..])), layout.own.as_deref());
    let (protection, repository) = finder.find(copier.sources, in_place && !policy.writable_git_config);
    Scan { layout, settings, protection, repository, configs: reader.stats }
}

impl Scan {
    pub fn notes(&self) -> impl Iterator<Item = String> {
        self.layout.note.iter().chain(&self.settings.notes).cloned()
    }

    /// Whether the files that it read are as they were.
    pub fn is_current(&self, owner: &User) -> bool {
        self.repository.is_current(owner) && self.configs.is_current(owner)
    }

    /// Spares the host watching the paths that cannot change for this cell.
    pub fn unwatched(mut self, is_fixed: impl Fn(&Path) -> bool) -> Self {
        self.repository.forget(&is_fixed);
        self.configs.forget(&is_fixed);
        self
    }

    /// What the host is to keep, together with its part of the scan of the owner's other tools.
    pub fn summary(self, Tools { stats, unshown, mut ca_files, .. }: Tools) -> Scanned {
        ca_files.extend(self.settings.ca_files);
        let Self { protection: Protection { placeholders, exclusions, .. }, repository, mut configs, .. } =
            self;
        configs.extend(stats);
        Scanned {
            repository,
            tools: configs,
            placeholders,
            exclusions,
            unshown,
            ca_files,
            ..Scanned::default()
        }
    }
}
