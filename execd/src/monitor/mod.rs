//! What execd does for the workspace around each command.
//!
//! Before it, files that are linked from an installer's cache get inodes of their own ([`hard_links`]). After it, its
//! ending names the sensitive paths that changed, and the protected ones that git [`left_behind`]. The [`scan`] that
//! finds the first two walks the workspace once, and then follows inotify, so a quiet workspace costs one read.
//! A [`git_directory`] that the command has broken is put back.

mod git_directory;
mod hard_links;
mod left_behind;
mod scan;
mod walk;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::{Chunk, Code, Ending, Error, NotedPath, Result};
use rustix::io::Errno;
use rustix::process::{WaitId, WaitIdOptions, waitid};
use tokio::sync::{Mutex, OwnedMutexGuard};

use self::git_directory::GitDirectory;
use self::hard_links::Progress;
use self::left_behind::Index;
use self::scan::{Scan, Snapshot};
use crate::files::path::encode;
use crate::files::root::Root;
use crate::git_copies;
use crate::workspace::blocking;

/// The room in an ending for paths and their reasons.
const NOTED_BYTES: usize = 8 << 10;

/// How often files are copied before one command.
const ROUNDS: usize = 16;

pub(crate) const LIMITS: &[(&str, u64)] = &[("noted_path_bytes", NOTED_BYTES as u64)];

/// How changes to the workspace are found.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Monitoring {
    /// By inotify, or by walking if the kernel has no watch to spare.
    #[default]
    Watch,
    /// The same, but only at the top and in the directories of settings there, for a kernel on which a walk is slow.
    /// Someone outside must see to [`HardLinks`].
    Top,
    /// Not at all. An overlay breaks hard links by itself, and its changes are reviewed.
    Off,
}

pub(crate) struct Monitor {
    root: Arc<Root>,
    /// The root's absolute path.
    path: PathBuf,
    monitoring: Monitoring,
    state: Arc<Mutex<State>>,
    progress: Arc<Progress>,
}

struct State {
    scan: Scan,
    /// While any process of a command's may be running: how things stood when changes were last named.
    named: Option<Snapshot>,
}

/// How the workspace stood when a command started.
pub(crate) struct Baseline {
    sensitive: Option<Snapshot>,
    index: Option<Index>,
    git: Option<GitDirectory>,
}

impl Monitor {
    pub fn new(workspace: &Root, path: &Path, monitoring: Monitoring) -> io::Result<Self> {
        let mut root = Root::from(workspace.as_fd().try_clone_to_owned()?);
        root.path_rules = workspace.path_rules.clone();
        let root = Arc::new(root);
        let state = Arc::new(
            State { scan: Scan::new(root.clone(), path.into(), monitoring == Monitoring::Top), named: None }
                .into(),
        );
        Ok(Self { root, path: path.into(), monitoring, state, progress: Arc::default() })
    }

    /// What commands are waiting for. Empty if nothing.
    pub fn progress(&self) -> String {
        self.progress.to_string()
    }

    /// Readies the workspace for a command. After an error the command must not start.
    pub async fn before(&self) -> Result<Baseline> {
        let sensitive = self.prepared().await?.map(|mut state| {
            let now = state.scan.sensitive.clone();
            state.named.get_or_insert(now).clone()
        });
        let git = sensitive.as_ref().and_then(|_| GitDirectory::open(&self.path));
        Ok(Baseline { sensitive, index: Index::open(&self.root, &self.path), git })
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
        if state.scan.has_news() || state.scan.has_links {
            let progress = self.progress.clone();
            state = blocking(move || state.prepare(&progress).map(|()| state)).await?;
        }
        Ok(Some(state))
    }

    /// Adds to a command's ending what it did that its caller must know.
    pub async fn after(&self, baseline: Baseline, output: Vec<Chunk>, ending: &mut Ending) {
        let restored = baseline.git.map(|git| git.restore()).unwrap_or_default();
        let changed = match baseline.sensitive {
            Some(earlier) => self.changed_since(earlier).await,
            None => Ok(Vec::new()),
        };
        let mut changed = changed.unwrap_or_else(|_| vec![(PathBuf::new(), walk::UNLISTED)]);
        changed.retain(|(path, _)| !git_copies::is_at(&self.path.join(path)));
        let text = output.iter().map(|chunk| &chunk.data[..]).collect::<Vec<_>>().concat();
        let complaints = left_behind::complaints(&text);
        let pinned = left_behind::pinned(&self.root, &complaints);
        let refused = left_behind::refused(&self.root, &self.path, &text);
        let dropped = git_copies::restore(&self.path);
        let left = match baseline.index {
            Some(index) => index.left_behind(&self.root, complaints).await,
            None => Vec::new(),
        };
        let (changed, left) = ([restored, changed].concat(), [left, pinned, refused, dropped].concat());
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

    async fn changed_since(&self, earlier: Snapshot) -> Result<Vec<(PathBuf, &'static str)>> {
        let mut state = self.state.clone().lock_owned().await;
        if state.scan.has_news() {
            let update = move || {
                state.scan.update();
                Ok(state)
            };
            state = blocking(update).await?;
        }
        let now = state.scan.sensitive.clone();
        state.named = has_children().then(|| now.clone());
        Ok(scan::changes(&earlier, &now))
    }
}

/// The care of a workspace's hard links by itself, for a host whose execd cannot take it.
pub struct HardLinks(State);

impl HardLinks {
    /// `root` is the workspace, which has the absolute `path`.
    pub fn new(root: OwnedFd, path: &Path) -> Self {
        Self(State { scan: Scan::new(Arc::new(root.into()), path.into(), false), named: None })
    }

    /// Leaves no installed file with a link outside the workspace. It may block.
    pub fn separate(&mut self) -> Result<()> {
        if self.0.scan.has_news() || self.0.scan.has_links {
            self.0.prepare(&Progress::default())
        } else {
            Ok(())
        }
    }
}

impl State {
    fn prepare(&mut self, progress: &Progress) -> Result<()> {
        self.scan.update();
        for _ in 0..ROUNDS {
            if !self.scan.has_links || hard_links::separate(&self.scan.root, self.scan.top(), progress)? == 0
            {
                self.scan.has_links = false;
                return Ok(());
            }
            // An installer may still be at work.
            self.scan.distrust();
            self.scan.update();
        }
        Err(Error::new(Code::Busy, "an installer keeps linking files into the workspace", "Send it again."))
    }
}

/// What commands leave running becomes this process's child.
fn has_children() -> bool {
    let only_look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(waitid(WaitId::All, only_look), Err(Errno::CHILD))
}
