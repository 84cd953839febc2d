//! The settings that agents and editors read from a project, and that can start programs outside any cell.
//!
//! Where a model acts in place, the host mounts these read-only. One that is missing gets a placeholder to mount on:
//! an empty directory, also for a file, since git sees none. The owner lifts that for one by allowing a write to it.

use std::path::Path;

use execd_proto::Result;

use crate::resolve::drop_covered;
use crate::{HostPath, Resolved};

pub const AGENTS: &[&str] = &[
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

pub const EDITORS: &[&str] = &[".vscode", ".idea", ".zed", ".helix", ".devcontainer"];

/// Installed packages carry their authors' settings, and nobody opens them as projects.
pub const PACKAGES: [&str; 2] = ["node_modules", "site-packages"];

/// A placeholder's modification time, in seconds. It outlasts a host that is killed, and goes when the owner puts
/// something in the directory.
pub const PLACEHOLDER_TIME: i64 = 946_684_802;

/// Their names in a project's directory.
pub fn names() -> impl Iterator<Item = &'static str> {
    AGENTS.iter().chain(EDITORS).copied()
}

/// The setting at the top of the workspace that a path is or lies in. It need not exist, and is not followed.
pub fn around(path: &Path, root: &HostPath) -> Option<HostPath> {
    path.ancestors().find_map(|path| named(path, root))
}

/// Parts the settings among a policy's writable paths from the others.
pub fn split(writable: &[String], root: &HostPath) -> Result<(Vec<HostPath>, Vec<String>)> {
    let (mut settings, mut others) = (Vec::new(), Vec::new());
    for given in writable {
        match named(&HostPath::parse(given)?, root) {
            Some(setting) => settings.push(setting),
            None => others.push(given.clone()),
        }
    }
    drop_covered(&mut settings, &[]);
    Ok((settings, others))
}

fn named(path: &Path, root: &HostPath) -> Option<HostPath> {
    let name = names().find(|name| path.ends_with(name))?;
    (Resolved::of(path.parent()?).ok()?.real == **root).then(|| root.join(name).into())
}
