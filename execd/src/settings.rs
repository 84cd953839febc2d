//! The settings that agents and editors read from a project, and that can start programs outside any cell.
//!
//! Where a model acts in place, the host mounts these read-only. One that is missing gets a placeholder to mount on:
//! an empty directory, also for a file, since git sees none.

use crate::files::root::{Meta, nanoseconds};

pub(crate) const AGENTS: &[&str] = &[
    ".claude",
    ".codex",
    ".cursor",
    ".gemini",
    ".qwen",
    ".windsurf",
    ".continue",
    ".kiro",
    ".roo",
    ".amazonq",
    ".opencode",
    "opencode.json",
    "opencode.jsonc",
    ".aider.conf.yml",
    ".mcp.json",
];

pub(crate) const EDITORS: &[&str] = &[".vscode", ".idea", ".zed", ".helix", ".devcontainer"];

/// Installed packages carry their authors' settings, and nobody opens them as projects.
pub(crate) const PACKAGES: [&str; 2] = ["node_modules", "site-packages"];

/// A placeholder's modification time, in seconds. It outlasts a host that is killed, and goes when the owner puts
/// something in the directory.
pub const PLACEHOLDER_TIME: i64 = 946_684_802;

/// Their names in a project's directory.
pub fn names() -> impl Iterator<Item = &'static str> {
    AGENTS.iter().chain(EDITORS).copied()
}

pub(crate) fn is_placeholder(path: &[u8], meta: &Meta) -> bool {
    meta.is_dir()
        && meta.modified_ns == nanoseconds(PLACEHOLDER_TIME, 0)
        && names().any(|it| it.as_bytes() == path)
}
