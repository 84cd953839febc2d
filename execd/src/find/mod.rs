//! Finding paths, text and changes. All three stand on one walk by descriptor, and one filter.

mod dir;
mod filter;
mod grep;
mod list;
mod mirror;
mod page;
mod search;
mod skips;
mod walk;
mod watch;

use std::sync::Arc;

use tokio::sync::Semaphore;

pub(crate) use list::list;
pub(crate) use search::search;
pub(crate) use watch::watch;

use crate::paging::{self, Shelf};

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

/// What a workspace keeps between requests.
pub(crate) struct Finder {
    walking: Semaphore,
    parked: Shelf<walk::Parked>,
    patterns: Shelf<grep::Pattern>,
    waiting: Semaphore,
    watches: Shelf<Arc<watch::Shared>>,
}

impl Default for Finder {
    fn default() -> Self {
        Self {
            walking: Semaphore::new(WALKS),
            parked: Shelf::new(WALKS),
            patterns: Shelf::new(WALKS),
            waiting: Semaphore::new(watch::MAX_WATCHES),
            watches: Shelf::new(watch::MAX_WATCHES),
        }
    }
}
