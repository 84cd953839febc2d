//! The `list`, `search` and `watch` actions. All three use one `Walk`, which goes by descriptor in sorted order, and
//! one `Filter`.

mod brackets;
mod dir;
mod filter;
mod grep;
mod list;
mod mirror;
mod page;
mod search;
mod skipped;
mod walk;
mod watch;

use std::sync::Arc;

use execd_tree::Root;
use tokio::sync::Semaphore;

use crate::paging::{self, CursorCache};
pub(crate) use list::{is_placeholder, list};
pub(crate) use search::search;
pub(crate) use watch::watch;

pub(crate) const LIMITS: &[(&str, u64)] = &[
    ("globs", filter::MAX_GLOBS as u64),
    ("ignore_file_bytes", filter::MAX_IGNORE_FILE),
    ("ignore_rule_bytes", filter::MAX_RULE_BYTES as u64),
    ("walk_depth", walk::MAX_DEPTH as u64),
    ("walk_path_bytes", walk::MAX_PATH as u64),
    ("search_pattern_bytes", grep::MAX_PATTERN as u64),
    ("search_context_lines", grep::MAX_CONTEXT as u64),
    ("search_line_bytes", grep::MAX_LINE as u64),
    ("search_shown_line_bytes", grep::MAX_SHOWN as u64),
    ("watches", watch::MAX_WATCHES as u64),
    ("watch_wait_ms", watch::MAX_WAIT.as_millis() as u64),
    ("watch_idle_ms", paging::IDLE.as_millis() as u64),
    ("watch_bytes", mirror::MAX_BYTES as u64),
];

/// Walks that run at once, which bounds their threads, descriptors and memory. Others wait their turn.
const WALKS: usize = 4;

/// Finds things beneath one root.
pub(crate) struct Finder {
    root: Arc<Root>,
    kept: Arc<Kept>,
}

/// What a workspace keeps between requests.
pub(crate) struct Kept {
    walking: Semaphore,
    cached: CursorCache<walk::CachedNames>,
    patterns: CursorCache<grep::Pattern>,
    waiting: Semaphore,
    watches: CursorCache<Arc<watch::Shared>>,
}

impl Finder {
    pub fn new(root: Arc<Root>) -> Self {
        let kept = Kept {
            walking: Semaphore::new(WALKS),
            cached: CursorCache::new(WALKS),
            patterns: CursorCache::new(WALKS),
            waiting: Semaphore::new(watch::MAX_WATCHES),
            watches: CursorCache::new(watch::MAX_WATCHES),
        };
        Self { root, kept: kept.into() }
    }

    /// The same, with the same limits and caches, for a request's own root.
    pub fn on(&self, root: &Arc<Root>) -> Arc<Self> {
        Arc::new(Self { root: root.clone(), kept: self.kept.clone() })
    }
}

impl std::ops::Deref for Finder {
    type Target = Kept;

    fn deref(&self) -> &Kept {
        &self.kept
    }
}
