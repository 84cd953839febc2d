//! Serves one workspace over one channel: files, patches, git and commands, each at most once per id.
//!
//! The library never listens, connects or syncs to disk, and leaves process-wide state alone. [`program`]
//! holds what a process that is execd adds to it.

pub mod committer;
mod cores;
mod dispatch;
#[allow(missing_docs, reason = "public only for `fuzzing`")]
mod edit;
mod effects;
mod files;
mod find;
#[doc(hidden)]
pub mod fuzzing;
pub mod git_copies;
mod git_format;
mod kernel;
mod ledger;
mod monitor;
mod paging;
mod process;
pub mod program;
mod repo;
mod serve;
mod sys;
mod workspace;

pub use dispatch::has_feature;
pub use execd_policy::PathRules;
pub use files::transaction::journal_file;
pub use monitor::{HardLinks, Monitoring};
pub use process::Bounds;
#[doc(hidden)]
pub use process::wait_pattern;
pub use serve::serve;
pub use workspace::{Confine, Options};

/// Locks a mutex whose data stays valid even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
