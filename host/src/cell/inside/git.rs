//! Where the workspace's repository is, and which pins keep commands from planting code in its hooks and config.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, OFlags};

use super::mount;
use crate::cell::{Pin, PinKind, View};

#[derive(Default)]
pub struct Layout {
    /// The git directory of this checkout.
    dir: Option<PathBuf>,
    /// A directory outside the workspace that git must be able to write.
    pub shared: Option<PathBuf>,
    /// Parents come before their children.
    pub pins: Vec<Pin>,
    pub note: Option<String>,
}

impl Layout {
    pub fn of(view: &View) -> Self {
        let dot_git = view.root.join(".git");
        let mut layout = Self::default();
        let Ok(found) = dot_git.symlink_metadata() else { return layout };
        let (dir, common) = if found.is_dir() {
            (dot_git.clone(), dot_git)
        } else {
            layout.add(&dot_git, PinKind::Sealed);
            let Some(dirs) = follow(&view.root) else {
                layout.note = Some(
                    "`.git` names a directory that is not known to be this checkout's, so it is not shown."
                        .into(),
                );
                return layout;
            };
            dirs
        };

        // A pin does not stop its parent from being renamed, unless that is pinned too.
        let parents: Vec<_> =
            common.ancestors().take_while(|it| it.starts_with(&view.root) && *it != &*view.root).collect();
        parents.into_iter().rev().for_each(|parent| layout.add(parent, PinKind::Fixed));
        if !common.starts_with(&view.root) {
            layout.shared = Some(common.clone());
        }
        if !view.writable_git_config {
            layout.add(&common.join("hooks"), PinKind::SealedDir);
            layout.add(&common.join("config"), PinKind::SealedFile);
            if dir != common {
                layout.add(&common.join("worktrees"), PinKind::Fixed);
                layout.add(&dir, PinKind::Fixed);
                layout.add(&dir.join("commondir"), PinKind::Sealed);
                layout.add(&dir.join("gitdir"), PinKind::Sealed);
            }
            layout.add(&dir.join("config.worktree"), PinKind::Sealed);
        }
        // What is hidden cannot be changed, and cannot be reached to be pinned.
        if let Ok(guards) = view.guards() {
            layout
                .pins
                .retain(|pin| !guards.hides(pin.path.strip_prefix(&view.root).unwrap_or(".git".as_ref())));
        }
        Self { dir: Some(dir), ..layout }
    }

    pub fn dir(&self) -> Option<&Path> {
        self.dir.as_deref()
    }

    fn add(&mut self, path: &Path, kind: PinKind) {
        self.pins.push(Pin { path: path.to_path_buf().into(), kind });
    }
}

/// The git directory and common directory that a `.git` file or symlink names. A command may have made that, so
/// a directory outside the workspace counts only if it names this workspace in turn.
fn follow(root: &Path) -> Option<(PathBuf, PathBuf)> {
    let dir = match read_small(&root.join(".git")) {
        Some(pointer) => resolve(root, pointer.strip_prefix(b"gitdir: ")?)?,
        None => resolve(root, b".git").filter(|dir| dir.is_dir())?,
    };
    let (common, points_back) = match read_small(&dir.join("gitdir")) {
        // A linked worktree. Its `commondir` is not believed, as git always keeps it two levels down.
        Some(back) => {
            let common = dir.parent().filter(|it| it.ends_with("worktrees"))?.parent()?;
            (common.to_path_buf(), resolve(&dir, &back) == Some(root.join(".git")))
        }
        None => (dir.clone(), submodule_work_tree(&dir).as_deref() == Some(root)),
    };
    let is_repository = common.join("HEAD").is_file() && common.join("objects").is_dir();
    // All of that can be forged in a directory that a policy once let commands write. Its name cannot.
    let is_named_so = common.iter().any(|name| name.as_bytes().ends_with(b".git") || name == ".bare");
    let is_inside = common.starts_with(root) && common != root;
    (is_repository && (is_inside || (points_back && is_named_so && common != root))).then_some((dir, common))
}

fn submodule_work_tree(dir: &Path) -> Option<PathBuf> {
    let config = read_small(&dir.join("config"))?;
    let back = config
        .split(|&byte| byte == b'\n')
        .find_map(|line| line.trim_ascii().strip_prefix(b"worktree = "))?;
    resolve(dir, &execd_proto::text::unquote(back).map_or_else(|| back.to_vec(), |(name, _)| name))
}

fn resolve(base: &Path, path: &[u8]) -> Option<PathBuf> {
    base.join(OsStr::from_bytes(path.trim_ascii_end())).canonicalize().ok()
}

/// The start of a regular file. Anything else could block.
pub fn read_small(path: &Path) -> Option<Vec<u8>> {
    let file = mount::open_at(CWD, path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY).ok()?;
    mount::kind(&file).ok().filter(|kind| kind.is_file())?;
    let mut content = Vec::new();
    File::from(file).take(64 << 10).read_to_end(&mut content).ok()?;
    Some(content)
}
