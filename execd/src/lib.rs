//! Serves one workspace over one channel: files, patches, git and commands, each at most once per id.
//!
//! [`serve`] opens the workspace that its [`Options`] describe, recovers from the journal, and then reads requests.
//! The `ledger` admits each by its id, and `dispatch` starts its handler in `files`, `edit`, `find`, `process` or
//! `repo`. A handler gets a `Context` with the request's id and only its own module's state. Every path is resolved,
//! and every file changed, by [`execd_tree`]. The [`committer`] is a second service on the same request loop.
//!
//! The library never listens, connects or syncs to disk, and leaves process-wide state alone. [`program`] adds what
//! belongs to a process that is execd.

pub mod committer;
mod context;
mod dispatch;
#[allow(missing_docs, reason = "public only for `fuzzing`")]
mod edit;
mod files;
mod find;
#[doc(hidden)]
pub mod fuzzing;
#[allow(missing_docs, reason = "public only for `fuzzing`")]
mod git;
pub mod git_config;
pub mod git_copies;
mod inotify;
mod kernel;
mod ledger;
mod monitor;
mod paging;
mod process;
pub mod program;
mod repo;
mod sensitive;
mod serve;
mod sys;
#[allow(missing_docs, reason = "public only for `fuzzing`")]
mod text;
pub mod walls;
mod workspace;

pub use dispatch::serve;
pub use execd_policy::PathRules;
pub use execd_tree::{CopyUp, journal_file, overwrite};
pub use files::SAVED_TMP;
pub use git::fsmonitor::TOKEN as FSMONITOR_TOKEN;
pub use monitor::{HardLinks, Monitoring, hidden_in_index};
pub use process::{Bounds, Confine, Emulator};
pub use serve::has_feature;
pub use workspace::{Beyond, Options};
