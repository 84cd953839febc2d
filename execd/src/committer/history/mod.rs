//! The history of a branch, or of a workspace in place: what each action changed, and going back.
//!
//! A [`History`] is a `log` of `Step`s, each with the state of its paths before and after, and a store of their
//! contents. The host brackets each action with [`History::begin`] and [`History::end`], and both `capture` what has
//! changed. What `end` finds is the action's, and what `begin` finds was done between actions. `rewind` merges the
//! steps back in reverse, `fork` builds a layer from them, and `budget` keeps them bounded.

mod budget;
mod capture;
mod checkouts;
mod coverage;
pub mod fork;
mod image;
mod log;
mod past;
mod rewind;
pub mod service;
mod show;

use std::collections::{HashMap, HashSet};
use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use execd_policy::PathRules;
use execd_proto::step::Kind;
use execd_proto::{BeginStep, Checkpoint, Code, EndStep, Error, Result, Retry, fresh_id, text};
use execd_tree::path::as_path;
use execd_tree::snapshot::{Origin, Store};
use execd_tree::{Journal, Receipt, Root};
use rustix::fs::{self, Mode, OFlags};

pub(super) use self::budget::{MAX_BYTES, MAX_CHANGES, MAX_CHECKPOINTS, MAX_STEPS};
use self::capture::{Captured, Tracker};
pub(super) use self::coverage::{MAX_COVERED, MAX_FILE, MAX_IGNORED};
use self::image::ImageLayers;
use self::log::{By, Change, Log, Record, Step};
use super::base::{Base, cannot_use, notes};
use super::content;
use super::repository::release_stale_locks;
use super::review::Patch;
use super::view::now_ns;

/// In the state directory.
const DIR: &str = "history";
/// The fewest characters that an id can be cut to.
const SHORTEST_ID: usize = 4;
/// More than a host has in flight.
const MAX_OPEN: usize = 1024;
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
        let ((tracker, patience, patch), epoch) = (Default::default(), rand::random());
        Ok((Self { site, log, tracker, journal, receipts: ids, patience, patch, epoch }, receipts))
    }

    /// Ends the steps that the last process left open. What has changed since is taken for the newest one's.
    pub fn recover(&mut self) {
        for Step { id, .. } in self.log.open.clone().into_iter().rev() {
            let _ = self.end(EndStep { id, ending: "cut off".into(), ..EndStep::default() });
        }
    }

    fn has_started(&self) -> bool {
        !self.log.steps.is_empty() || self.has_open_steps()
    }

    pub fn has_open_steps(&self) -> bool {
        !self.log.open.is_empty()
    }

    /// Whether a step can begin or end with no more work than one write.
    pub fn is_quiet(&self) -> bool {
        self.tracker.is_quiet() && !self.needs_trimming()
    }

    pub fn begin(&mut self, begin: BeginStep) -> Result<()> {
        let BeginStep { id, action, subject, background_after_ms, has_run } = begin;
        if !has_run {
            self.catch_up()?;
        }
        let until = background_after_ms.and_then(|ms| Instant::now().checked_add(Duration::from_millis(ms)));
        self.open_step(Step {
            id: id.clone(),
            kind: Kind::Action.into(),
            action,
            subject,
            ..Step::default()
        })?;
        self.patience.extend(until.map(|it| (id, it)));
        Ok(())
    }

    fn open_step(&mut self, step: Step) -> Result<()> {
        // An id comes again if its action was never sent.
        let oldest = self.log.open.first().filter(|_| self.log.open.len() >= MAX_OPEN);
        let closed = self.log.open.iter().find(|it| it.id == step.id).or(oldest).map(|it| it.id.clone());
        closed.iter().for_each(|id| _ = self.patience.remove(id));
        self.append(Record { closed, opened: Some(step), ..Record::default() })
    }

    pub fn end(&mut self, end: EndStep) -> Result<()> {
        let EndStep { id, ending, used_network, refused, ended_ns } = end;
        let Some(step) = self.log.open.iter().find(|it| it.id == id).cloned() else { return Ok(()) };
        self.patience.remove(&id);
        let ending = if ending.is_empty() { "ended".into() } else { ending };
        // A part that was captured while it ran would read as running still.
        let is_listed =
            step.kind() == Kind::Action && (!refused || self.log.steps.iter().rev().any(|it| it.id == id));
        // If this fails it stays open, and the next capture ends it.
        let step = Step { ending, used_network, ..step };
        self.log.open.iter_mut().filter(|it| it.id == id).for_each(|it| it.clone_from(&step));
        // The reply has gone out, so in place the owner may have saved a file since.
        self.record(
            step,
            is_listed,
            Some(id),
            Some(ended_ns).filter(|it| *it != 0 && self.site.base.is_none()),
        )
    }

    /// Captures what has changed since the last step, while no action starts or ends.
    fn catch_up(&mut self) -> Result<()> {
        while let Some(step) = self.log.open.iter().find(|it| !it.ending.is_empty()).cloned() {
            let (is_listed, id) = (step.kind() == Kind::Action, step.id.clone());
            self.record(step, is_listed, Some(id), None)?;
        }
        let in_foreground =
            |it: &&Step| self.patience.get(&it.id).is_none_or(|until| Instant::now() < *until);
        let step = self.log.open.iter().rfind(in_foreground).cloned().unwrap_or_else(|| {
            let kind = if self.site.base.is_some() { Kind::Background } else { Kind::Owner };
            Step { id: fresh_id(), kind: kind.into(), ..Step::default() }
        });
        self.record(step, false, None, None)
    }

    /// Captures the changes as those of `step`. Unless it `is_listed` anyway, it is recorded only if there are any.
    fn record(
        &mut self,
        step: Step,
        is_listed: bool,
        closed: Option<String>,
        until_ns: Option<i64>,
    ) -> Result<()> {
        let captured = self.tracker.capture(&self.site, &self.log, until_ns);
        let Captured { mut changes, mut seen } = captured.inspect_err(|_| self.tracker.look_everywhere())?;
        // What is there at the start is nobody's change.
        if !self.has_started() || !(is_listed || changes.iter().any(Change::shows)) {
            seen.extend(changes.drain(..).map(|it| Change { before: None, ..it }));
        }
        let elsewhere =
            checkouts::changed_elsewhere(&self.site, if step.action == REWIND { &[] } else { &changes });
        for change in &mut changes {
            let is_owners = step.kind() == Kind::Owner || elsewhere.contains(change.path());
            change.set_by(if is_owners { By::Owner } else { By::Agent });
        }
        let step = (is_listed || !changes.is_empty()).then(|| self.numbered(Step { changes, ..step }));
        self.append(Record { closed, step, seen, ..Record::default() })
            .inspect_err(|_| self.tracker.look_everywhere())
    }

    fn numbered(&self, step: Step) -> Step {
        let number = self.log.steps.last().map_or(1, |it| it.number + 1);
        Step { number, time_ms: now_ns() / 1_000_000, ..step }
    }

    fn append(&mut self, record: Record) -> Result<()> {
        self.log.append(record).map_err(cannot_use("record the history"))
    }

    pub fn checkpoint(
        &mut self,
        id: String,
        Checkpoint { mut name, delete }: Checkpoint,
    ) -> Result<execd_proto::Step> {
        let named =
            |log: &Log, name: &str| log.steps.iter().position(|it| !name.is_empty() && it.checkpoint == name);
        if delete {
            let at = named(&self.log, &name).ok_or_else(|| no_point(&name))?;
            self.log.steps[at].checkpoint.clear();
            self.rewrite().inspect_err(|_| self.log.steps[at].checkpoint = name)?;
            return Ok(self.describe(&self.log.steps[at]));
        }
        if name.is_empty() {
            let numbers =
                self.log.steps.iter().filter_map(|it| it.checkpoint.strip_prefix('c')?.parse::<u32>().ok());
            name = format!("c{}", u64::from(numbers.max().unwrap_or(0)) + 1);
        }
        text::check_name(&name, "checkpoint")?;
        if named(&self.log, &name).is_some() {
            let message = format_args!("there is already a checkpoint {name:?}");
            return Err(Error::new(Code::Exists, message, "Choose another name."));
        }
        self.catch_up()?;
        self.check_room_for_checkpoint()?;
        let step = Step { checkpoint: name.clone(), ..own_step(id, "checkpoint", name) };
        self.mark(step)?;
        Ok(self.log.steps.last().map(|it| self.describe(it)).unwrap_or_default())
    }

    /// Adds a step that changes nothing.
    fn mark(&mut self, step: Step) -> Result<()> {
        let step = self.numbered(Step { ending: "ok".into(), ..step });
        self.append(Record { step: Some(step), ..Record::default() })
    }

    /// The steps from the first to the last that have a point's id.
    fn find(&self, point: &str) -> Result<RangeInclusive<usize>> {
        let steps = || self.log.steps.iter().enumerate().filter(|(_, it)| it.kind() != Kind::Merged);
        if let Some((at, _)) = steps().find(|(_, it)| !point.is_empty() && it.checkpoint == point) {
            return Ok(at..=at);
        }
        let is_whole = steps().any(|(_, it)| it.id == point);
        let fits = |id: &str| {
            if is_whole { id == point } else { point.len() >= SHORTEST_ID && id.starts_with(point) }
        };
        let mut found = steps().filter(|(_, it)| fits(&it.id));
        let (first, step) = found.next().ok_or_else(|| no_point(point))?;
        let mut last = first;
        for (at, other) in found {
            if other.id != step.id {
                let message = format_args!("{point:?} starts both {:?} and {:?}", step.id, other.id);
                return Err(Error::invalid(message, "Give more of the id."));
            }
            last = at;
        }
        Ok(first..=last)
    }

    /// Call it before the branch takes changes from its workspace, and its base these records. Then pass the result to
    /// [`Self::end`].
    pub fn begin_taking(&mut self, action: &str, records: &[notes::Record]) -> Result<EndStep> {
        let id = fresh_id();
        if self.has_started() {
            self.catch_up()?;
            self.open_step(Step {
                id: id.clone(),
                kind: Kind::Owner.into(),
                action: action.into(),
                ..Step::default()
            })?;
        }
        // Only now, since the step before may just have been captured.
        self.remember_base(records).inspect_err(|_| self.log.open.retain(|it| it.id != id))?;
        Ok(EndStep { id, ending: "ok".into(), ..EndStep::default() })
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

fn no_point(point: &str) -> Error {
    let next = "Give a checkpoint's name, or four or more characters of an id that `history` lists.";
    Error::new(Code::NotFound, format_args!("the history has no step or checkpoint {point:?}"), next)
        .with_retry(Retry::AfterChange)
}
