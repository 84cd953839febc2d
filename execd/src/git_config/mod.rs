//! The changes to a repository's config that commands may make without `--allow-git-config`.
//!
//! What git wrote in a cell is never copied. It is read as a [`Config`], and compared with what the cell showed. If the
//! [`Change`] between them is harmless, it is made again in the real text, which keeps its logins and comments.
//!
//! A branch never writes the config. It keeps its change in a file beside it, which a commit applies.

mod change;
mod harmless;
mod lexer;
mod syntax;

use std::path::{Path, PathBuf};

pub use self::change::Change;
pub use self::lexer::list;
pub use self::syntax::Config;

/// The largest config that commands can change. A scan must still be able to take the logins out of it.
pub const MAX_BYTES: usize = 512 << 10;
const MAX_SETTINGS: usize = 4096;

pub(crate) const LIMITS: &[(&str, u64)] =
    &[("git_config_bytes", MAX_BYTES as u64), ("git_config_settings", MAX_SETTINGS as u64)];

/// Whether a file in a git directory is a config.
pub fn is_config(path: &Path) -> bool {
    path.ends_with("config") || path.ends_with("config.worktree")
}

/// Where a branch keeps its change to a config.
pub fn branch_file(config: &Path) -> PathBuf {
    config.with_added_extension("branch")
}

pub(crate) fn is_branch_file(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "branch") && is_config(&path.with_extension(""))
}
