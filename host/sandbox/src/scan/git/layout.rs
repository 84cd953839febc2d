//! Where the workspace's repository is, and the pins that it has in a branch as well as in place.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use execd_policy::{HostPath, ResolvedPolicy};
use serde::{Deserialize, Serialize};

use super::{Pin, PinKind};
use crate::placeholders::Placeholder;
use crate::scan::{Aspect, StatCache, read_small};

#[derive(Default, Serialize, Deserialize)]
pub struct Layout {
    /// The git directory that has the objects.
    pub common: Option<HostPath>,
    /// The same, if it is outside the workspace. Git must be able to write it.
    pub shared: Option<HostPath>,
    /// The checkout's own git directory, which for a linked worktree lies beneath `common`.
    pub own: Option<HostPath>,
    pub pins: Vec<Pin>,
    pub note: Option<String>,
}

impl Layout {
    pub fn of(policy: &ResolvedPolicy, stats: &mut StatCache) -> Self {
        let dot_git = policy.root.join(".git");
        stats.add(&dot_git, Aspect::Identity);
        let mut layout = Self::default();
        let Ok(found) = dot_git.symlink_metadata() else { return layout };
        let (dir, common) = if found.is_dir() {
            (dot_git.clone(), dot_git)
        } else {
            layout.add(&dot_git, PinKind::ReadOnly);
            let Some(dirs) = follow(&policy.root) else {
                let note =
                    "`.git` names a directory that is not known to be this checkout's, so it is not shown.";
                layout.note = Some(note.into());
                return layout;
            };
            dirs
        };

        // A pin does not stop its parent from being renamed, unless that is pinned too.
        let is_inside = |it: &&Path| it.starts_with(&policy.root) && *it != &*policy.root;
        let parents: Vec<_> = common.ancestors().take_while(is_inside).collect();
        parents.into_iter().rev().for_each(|parent| layout.add(parent, PinKind::Writable));
        if !common.starts_with(&policy.root) {
            layout.shared = Some(common.clone().into());
        }
        stats.add(&common.join("config"), Aspect::Content);
        if !policy.writable_git_config {
            for (name, placeholder) in [("hooks", Placeholder::Directory), ("config", Placeholder::EmptyFile)]
            {
                let (path, placeholder) = (common.join(name).into(), Some(placeholder));
                layout.pins.push(Pin { path, kind: PinKind::ReadOnly, placeholder });
            }
            if dir != common {
                layout.add(&common.join("worktrees"), PinKind::Writable);
                layout.add(&dir, PinKind::Writable);
                layout.add(&dir.join("commondir"), PinKind::ReadOnly);
                layout.add(&dir.join("gitdir"), PinKind::ReadOnly);
            }
            layout.add(&dir.join("config.worktree"), PinKind::ReadOnly);
        }
        Self { common: Some(common.into()), own: Some(dir.into()), ..layout }
    }

    /// The checkout's own git directory among a branch's paths, where one outside the workspace is `.git`.
    pub fn own_in_branch(&self, root: &Path) -> PathBuf {
        let inside = |own: &HostPath| match &self.shared {
            Some(shared) => Some(Path::new(".git").iter().chain(own.strip_prefix(shared).ok()?).collect()),
            None => Some(own.strip_prefix(root).ok()?.into()),
        };
        self.own.as_ref().and_then(inside).unwrap_or(".git".into())
    }

    /// The repository's config, and the checkout's own.
    pub fn configs(&self) -> impl Iterator<Item = PathBuf> {
        let own = self.own.iter().map(|dir| dir.join("config.worktree"));
        self.common.iter().map(|dir| dir.join("config")).chain(own)
    }

    fn add(&mut self, path: &Path, kind: PinKind) {
        self.pins.push(Pin { path: path.into(), kind, placeholder: None });
    }
}

/// The git directory and common directory that a `.git` file or symlink names. A command may have made that, so
/// a directory outside the workspace counts only if it names this workspace in turn.
fn follow(root: &Path) -> Option<(PathBuf, PathBuf)> {
    let dir = git_directory(root)?;
    let (common, points_back) = match read_small(&dir.join("gitdir")) {
        // A linked worktree. Its `commondir` is not believed, as git always keeps it two levels down.
        Some(back) => {
            let common = dir.parent().filter(|it| it.ends_with("worktrees"))?.parent()?;
            (common.to_path_buf(), resolve(&dir, &back) == Some(root.join(".git")))
        }
        None => (dir.clone(), is_work_tree_of(root, &dir)),
    };
    let is_repository = common.join("HEAD").is_file() && common.join("objects").is_dir();
    // All of that can be forged in a directory that a policy once let commands write. Its name cannot.
    let is_named_so = common.iter().any(|name| name.as_bytes().ends_with(b".git") || name == ".bare");
    let is_inside = common.starts_with(root) && common != root;
    (is_repository && (is_inside || (points_back && is_named_so && common != root))).then_some((dir, common))
}

/// Where a checkout's `.git` leads.
pub fn git_directory(checkout: &Path) -> Option<PathBuf> {
    match read_small(&checkout.join(".git")) {
        Some(pointer) => resolve(checkout, pointer.strip_prefix(b"gitdir: ")?),
        None => resolve(checkout, b".git").filter(|dir| dir.is_dir()),
    }
}

/// The path in `file`, as git looks it up from `base`. It need not exist.
pub fn pointer(base: &Path, file: &Path) -> Option<PathBuf> {
    let text = read_small(file).filter(|text| text.len() < 2048 && !text.contains(&0))?;
    let mut path = PathBuf::new();
    for part in base.join(OsStr::from_bytes(text.trim_ascii_end())).components() {
        match part {
            Component::ParentDir => drop(path.pop()),
            part => path.push(part),
        }
    }
    Some(path)
}

fn is_work_tree_of(root: &Path, dir: &Path) -> bool {
    configured_work_tree(dir).is_some_and(|path| dir.join(path).canonicalize().is_ok_and(|it| it == root))
}

/// A submodule's `core.worktree`, as git writes it.
pub fn configured_work_tree(dir: &Path) -> Option<PathBuf> {
    let config = read_small(&dir.join("config"))?;
    let mut lines = config.split(|&byte| byte == b'\n');
    let back = lines.find_map(|line| line.trim_ascii().strip_prefix(b"worktree = "))?;
    let back = execd_proto::text::unquote(back).map_or_else(|| back.to_vec(), |(name, _)| name);
    Some(OsStr::from_bytes(&back).into())
}

fn resolve(base: &Path, path: &[u8]) -> Option<PathBuf> {
    base.join(OsStr::from_bytes(path.trim_ascii_end())).canonicalize().ok()
}
