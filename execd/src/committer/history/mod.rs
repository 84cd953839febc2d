//! The history of a branch, or of a workspace in place: what each action changed, and going back.
//!
//! A [`History`] is a `log` of `Step`s, each with the state of its paths before and after, and a store of their
//! contents. The host brackets each action with [`History::begin`] and [`History::end`] in `steps`, and both `capture`
//! what has changed. What `end` finds is the action's, and what `begin` finds was done between actions. `rewind` merges
//! the steps since one of the `points` back in reverse, `fork` builds a layer from them, and `budget` keeps them bounded.

mod budget;
mod capture;
mod checkouts;
mod coverage;
pub mod fork;
pub mod fuzzing;
mod head;
mod image;
mod log;
mod past;
mod points;
mod rewind;
pub mod service;
mod show;
mod steps;

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use execd_policy::PathRules;
use execd_proto::Result;
use execd_proto::step::Kind;
use execd_tree::path::as_path;
use execd_tree::snapshot::{Origin, Store};
use execd_tree::{Journal, Receipt, Root};
use rustix::fs::{self, Mode, OFlags};

pub(super) use self::budget::{MAX_BYTES, MAX_CHANGES, MAX_CHECKPOINTS, MAX_STEPS};
use self::capture::Tracker;
pub(super) use self::coverage::{MAX_COVERED, MAX_FILE, MAX_IGNORED};
use self::image::ImageLayers;
use self::log::{Log, Record, Step};
use self::steps::EndTimes;
use super::base::{Base, cannot_use, notes};
use super::content;
use super::repository::release_stale_locks;
use super::review::Patch;

/// In the state directory.
const DIR: &str = "history";
const REWIND: &str = "rewind";

/// The tree that a history is of.
pub(super) struct Site {
    root: Arc<Root>,
    /// Absent in place.
    base: Option<Arc<Base>>,
    /// Only in place.
    image: Option<Box<ImageLayers>>,
    /// The top directory, and each that is grafted on it.
    tops: Vec<PathBuf>,
    /// The workspace's real path.
    path: PathBuf,
    own_git: PathBuf,
    path_rules: PathRules,
    protects_git: bool,
    /// The history's own directory.
    dir: Arc<Root>,
    store: Store,
}

/// What differs between a branch's history and one in place.
pub(super) enum Of {
    Branch(Arc<Base>),
    Workspace {
        root: Arc<Root>,
        image: Option<Box<ImageLayers>>,
        path: PathBuf,
        own_git: PathBuf,
        path_rules: PathRules,
    },
}

pub(super) struct History {
    site: Arc<Site>,
    log: Log,
    tracker: Tracker,
    /// Of rewinds.
    journal: Journal,
    /// The ids that the journal has receipts of.
    receipts: HashSet<String>,
    /// When each open step that has a limit goes to the background.
    patience: HashMap<String, Instant>,
    end_times: EndTimes,
    /// The last diff, for its later pages.
    patch: Option<Patch>,
    /// Differs whenever the live layer may have changed.
    epoch: u64,
}

impl Site {
    fn is_top(&self, path: &Path) -> bool {
        self.tops.iter().any(|it| it == path)
    }

    /// The image that a path is in, for a workspace in place.
    fn image_at(&self, path: &Path) -> Option<&ImageLayers> {
        self.image.as_deref().filter(|it| path.starts_with(&it.top))
    }
}

impl History {
    pub fn exists(state_dir: &Root) -> bool {
        state_dir.stat(DIR.as_ref()).is_ok()
    }

    /// Finishes or rolls back a rewind that a crash interrupted, and returns the receipts of rewinds.
    pub fn open(of: Of, state_dir: &Root, protects_git: bool) -> io::Result<(Self, Vec<Receipt>)> {
        let _ = fs::mkdirat(state_dir, DIR, Mode::RWXU);
        let open = || state_dir.open_resolved(DIR.as_ref(), OFlags::RDONLY | OFlags::DIRECTORY);
        let dir = Arc::new(Root::from(open()?));
        let (root, tops, path, own_git, path_rules, base, image) = match of {
            Of::Branch(base) => {
                let view = &base.view;
                let (path, own_git, path_rules) =
                    (view.path.clone(), view.own_git.clone(), view.path_rules.clone());
                (view.merged.clone(), view.tops.clone(), path, own_git, path_rules, Some(base), None)
            }
            Of::Workspace { root, image, path, own_git, path_rules } => {
                let git = Some(PathBuf::from(crate::git::GIT)).filter(|it| root.is_graft(it));
                let tops =
                    [PathBuf::new()].into_iter().chain(git).chain(image.as_ref().map(|it| it.top.clone()));
                (root, tops.collect(), path, own_git, path_rules, None, image)
            }
        };
        let (journal, receipts) = Journal::open(open()?, &root)?;
        release_stale_locks(&root, &dir);
        let (log, store) = (Log::open(&dir, base.is_some())?, Store::new(dir.clone()));
        let site =
            Site { root, base, image, tops, path, own_git, path_rules, protects_git, dir, store }.into();
        let ids = receipts.iter().map(|it| it.id.clone()).collect();
        let ((tracker, patience, end_times, patch), epoch) = (Default::default(), rand::random());
        Ok((Self { site, log, tracker, journal, receipts: ids, patience, end_times, patch, epoch }, receipts))
    }

    fn append(&mut self, record: Record) -> Result<()> {
        self.log.append(record).map_err(cannot_use("record the history"))
    }

    /// Call it before the branch's base takes these records. A fork of an earlier point needs the base as it was.
    pub fn remember_base(&mut self, records: &[notes::Record]) -> Result<()> {
        let (Some(base), false) = (&self.site.base, self.log.steps.is_empty()) else { return Ok(()) };
        let mut old = Vec::new();
        for path in records.iter().filter(|it| it.is_origin()).map(|it| as_path(&it.path)) {
            let origin = base.get(path)?.unwrap_or(Origin::Absent);
            let is_secret =
                self.site.path_rules.hides(path) || path.ancestors().any(|it| self.log.dropped.contains(it));
            if let Some(was) = origin
                .state()
                .filter(|it| !is_secret && base.store.has(&it.content) && !self.site.store.has(&it.content))
            {
                // Without it, a fork's commit can only conflict there.
                let _ = content::keep_again(&self.site.store, path, &base.store.locate(&was.content), was);
            }
            old.push(notes::Record::of(path, origin));
        }
        self.append(Record { base: old, ..Record::default() })
    }

    /// Call it when the live layer may have changed.
    pub fn live_changed(&mut self) {
        self.epoch = rand::random();
    }
}

fn own_step(id: String, action: &str, subject: String) -> Step {
    Step { id, kind: Kind::Action.into(), action: action.into(), subject, ..Step::default() }
}
