//! What execd does for the workspace around each command.
//!
//! Before a command, [`hard_links`] breaks links to an installer's cache, and git is told of [`hidden_files`]. After it,
//! the command's ending names the sensitive paths that changed and the protected ones that git [`left_behind`], and a broken [`git_directory`] is
//! repaired. The [`tracker`] finds the links and the sensitive paths: it walks the workspace once and then follows
//! inotify, so a quiet workspace costs one read.

mod git_directory;
mod hard_links;
mod hidden_files;
mod left_behind;
mod tracker;
mod walk;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::{Code, Ending, Error, NotedPath, Result};
use execd_tree::Root;
use execd_tree::path::encode;
use rustix::io::Errno;
use rustix::process::{WaitId, WaitIdOptions, waitid};
use tokio::sync::{Mutex, OwnedMutexGuard};

use self::git_directory::GitDirectory;
use self::hard_links::Progress;
use self::hidden_files::Marks;
pub use self::hidden_files::hidden_in_index;
use self::left_behind::Index;
use self::tracker::{Snapshot, Tracker};
use crate::context::blocking;
use crate::git::index_path;
use crate::git::stand_in::{self, Translation};
use crate::{git_config, git_copies};

/// The room in an ending for paths and their reasons.
const NOTED_BYTES: usize = 8 << 10;

/// How often links are broken before one command, while an installer keeps making more.
const ROUNDS: usize = 16;

pub(crate) const LIMITS: &[(&str, u64)] = &[("noted_path_bytes", NOTED_BYTES as u64)];

/// Paths for a command's ending, each with its reason.
type Noted = Vec<(PathBuf, &'static str)>;

/// How changes to the workspace are found.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Monitoring {
    /// By inotify, or by walking if the kernel has no watch to spare.
    #[default]
    Watch,
    /// Like `Watch`, but only in the top directory and its settings directories, for a kernel on which a walk is slow.
    /// The host must then run [`HardLinks`] itself.
    Top,
    /// Not at all. An overlay breaks hard links by itself, and its changes are reviewed.
    Off,
}

pub(crate) struct Monitor {
    pub root: Arc<Root>,
    /// The root's real, absolute path.
    pub path: PathBuf,
    monitoring: Monitoring,
    state: Arc<Mutex<State>>,
    progress: Arc<Progress>,
    marks: Marks,
    translation: Translation,
}

struct State {
    tracker: Tracker,
    /// The snapshot at which changes were last reported, for as long as any command's process may be running. A change
    /// that such a process makes between two commands is then reported by the next.
    reported: Option<Snapshot>,
}

/// How the workspace stood when a command started.
pub(crate) struct BeforeCommand {
    sensitive: Option<Snapshot>,
    index: Option<Index>,
    git: Option<GitDirectory>,
    translation: Option<Translation>,
}

impl Monitor {
    pub fn new(root: Arc<Root>, path: PathBuf, monitoring: Monitoring) -> Self {
        let tracker = Tracker::new(root.clone(), path.clone(), monitoring == Monitoring::Top);
        let state = Arc::new(State { tracker, reported: None }.into());
        Self {
            root,
            path,
            monitoring,
            state,
            progress: Arc::default(),
            marks: Marks::default(),
            translation: Translation::default(),
        }
    }

    /// What commands are waiting for. Empty if nothing.
    pub fn progress(&self) -> String {
        self.progress.to_string()
    }

    /// Readies the workspace for a command with this `line`. After an error the command must not start.
    pub async fn before(&self, line: &str) -> Result<BeforeCommand> {
        let sensitive = self.prepared().await?.map(|mut state| {
            let now = state.tracker.sensitive.clone();
            state.reported.get_or_insert(now).clone()
        });
        if self.root.path_rules.hides_any() {
            self.marks.keep(&index_path(&self.path), &self.root.path_rules).await;
        }
        // It takes time in a large repository, which other commands must not pay.
        let translation = match line.contains("git") && stand_in::is_in_use() {
            true => Some(self.translation.begin(self.root.clone(), index_path(&self.path)).await),
            false => None,
        };
        let git = sensitive.as_ref().and_then(|_| GitDirectory::open(&self.path));
        Ok(BeforeCommand { sensitive, index: Index::open(&self.root, &self.path), git, translation })
    }

    /// Leaves no installed file with a link outside the workspace.
    pub async fn separate_links(&self) -> Result<()> {
        self.prepared().await.map(drop)
    }

    async fn prepared(&self) -> Result<Option<OwnedMutexGuard<State>>> {
        if self.monitoring == Monitoring::Off {
            return Ok(None);
        }
        let mut state = self.state.clone().lock_owned().await;
        if state.tracker.has_events() || state.tracker.has_links {
            let progress = self.progress.clone();
            state = blocking(move || state.prepare(&progress).map(|()| state)).await?;
        }
        Ok(Some(state))
    }

    /// Adds to a command's ending the sensitive paths that changed, and the protected ones that it could not change.
    pub async fn after(&self, before: BeforeCommand, output: &[u8], ending: &mut Ending) {
        if let Some(translation) = before.translation {
            translation.end(index_path(&self.path)).await;
        }
        let restored = before.git.map(|git| git.restore()).unwrap_or_default();
        let changed = match before.sensitive {
            Some(earlier) => self.changed_since(earlier).await,
            None => Ok(Vec::new()),
        };
        let mut changed = changed.unwrap_or_else(|_| vec![(PathBuf::new(), walk::UNREADABLE)]);
        changed.retain(|(path, _)| !git_copies::is_at(&self.path.join(path)));
        let complaints = left_behind::complaints(output);
        let pinned = left_behind::pinned(&self.root, &complaints);
        let dropped = git_copies::restore(&self.path);
        let left = match before.index {
            Some(index) => index.left_behind(&self.root, complaints).await,
            None => Vec::new(),
        };
        let (changed, left) = ([restored, changed].concat(), [left, pinned, dropped].concat());
        let mut room = NOTED_BYTES;
        for (paths, listed) in [(changed, &mut ending.sensitive), (left, &mut ending.left_behind)] {
            for (path, why) in paths {
                let path = encode(&path);
                match room.checked_sub(path.len() + why.len()) {
                    Some(rest) => {
                        room = rest;
                        listed.push(NotedPath { path, why: why.into() });
                    }
                    None => ending.more_paths += 1,
                }
            }
        }
    }

    async fn changed_since(&self, earlier: Snapshot) -> Result<Noted> {
        let mut state = self.state.clone().lock_owned().await;
        if state.tracker.has_events() {
            let update = move || {
                state.tracker.update();
                Ok(state)
            };
            state = blocking(update).await?;
        }
        let now = state.tracker.sensitive.clone();
        state.reported = has_children().then(|| now.clone());
        Ok(tracker::changes(&earlier, &now, |path| self.is_protected_config(path)))
    }

    /// Only the owner can write such a file, and the helper its harmless keys.
    fn is_protected_config(&self, path: &Path) -> bool {
        git_config::is_config(path) && left_behind::is_read_only(&self.root, path)
    }
}

/// Breaks a workspace's hard links from outside, for a host whose execd runs with [`Monitoring::Top`].
pub struct HardLinks(State);

impl HardLinks {
    /// `root` is the workspace, which has the absolute `path`.
    pub fn new(root: OwnedFd, path: &Path) -> Self {
        Self(State { tracker: Tracker::new(Arc::new(root.into()), path.into(), false), reported: None })
    }

    /// Leaves no installed file with a link outside the workspace. It may block.
    pub fn separate(&mut self) -> Result<()> {
        // Reads the queued events, which `prepare` works from.
        self.0.tracker.has_events();
        self.0.prepare(&Progress::default())
    }
}

impl State {
    fn prepare(&mut self, progress: &Progress) -> Result<()> {
        self.tracker.update();
        for _ in 0..ROUNDS {
            if !self.tracker.has_links
                || hard_links::separate(&self.tracker.root, self.tracker.top(), progress)? == 0
            {
                self.tracker.has_links = false;
                return Ok(());
            }
            // An installer may still be at work.
            self.tracker.invalidate();
            self.tracker.update();
        }
        Err(Error::new(Code::Busy, "an installer keeps linking files into the workspace", "Send it again."))
    }
}

/// Whether a command has left a process running. execd is a subreaper, so any such process is its child.
fn has_children() -> bool {
    let only_look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(WaitId::All, only_look), Err(Errno::CHILD))
}
