//! A branch's overlays: one on the workspace, and one on a git directory that lies outside it.

use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use execd::committer::{Layer, Layers};
use execd_proto::{Code, Error, Result};

use super::rights::Rights;
use super::{Step, mount, overlay, state};
use crate::order::{BranchSpec, Spec};

pub struct Overlays {
    tree: Overlay,
    git: Option<Overlay>,
    mounted: SystemTime,
}

struct Overlay {
    /// The real directory, and where cells see the overlay.
    path: PathBuf,
    /// Holds `upper`, and the merged view at `policy`.
    layers: PathBuf,
}

impl Overlays {
    /// Mounts them in this process's mount namespace, from where both the cell and its committer take them.
    pub fn mount(spec: &Spec, branch: &BranchSpec, git_dir: Option<&Path>, rights: &Rights) -> Result<Self> {
        if git_dir.is_some() {
            fs::File::options().create(true).append(true).open(&branch.holds_git).step("mark the branch")?;
        } else if branch.holds_git.exists() {
            // A commit would land the files and drop git's state.
            let message = "the repository that this branch holds is no longer where `.git` says";
            let next = "Put it back, or run `git worktree repair` in it; or abort the branch.";
            return Err(Error::new(Code::Conflict, message, next));
        }
        let mounted = SystemTime::now();
        let tree = Overlay::mount(&spec.policy.root, branch.layers.join("tree"), spec, rights)?;
        let git =
            git_dir.map(|dir| Overlay::mount(dir, branch.layers.join("git"), spec, rights)).transpose()?;
        Ok(Self { tree, git, mounted })
    }

    /// Where the overlay on `path` is mounted, if there is one.
    pub fn view_of(&self, path: &Path) -> Option<PathBuf> {
        let overlay = [&self.tree].into_iter().chain(&self.git).find(|overlay| overlay.path == path)?;
        Some(overlay.layers.join("view"))
    }

    /// The descriptors that only the committer gets.
    pub fn site(&self, spec: &BranchSpec, rights: &Rights) -> Result<Layers> {
        state::make_dir(&spec.committer, &rights.cell).step("make the committer's directory")?;
        Ok(Layers {
            tree: self.tree.layer(rights)?,
            git: self.git.as_ref().map(|git| git.layer(rights)).transpose()?,
            state: mount::sealed_off(&spec.committer, mount::WRITABLE)
                .step("open the committer's directory")?,
            mounted: self.mounted,
        })
    }
}

impl Overlay {
    fn mount(path: &Path, layers: PathBuf, spec: &Spec, rights: &Rights) -> Result<Self> {
        let real = rights.open(path)?;
        let mount = || {
            if let Some(inner) = mount::points()?.iter().find(|it| it.starts_with(path) && *it != path) {
                // An overlay would show the empty directory under it instead.
                return Err(io::Error::other(format!("{} is a mount of its own", inner.display())));
            }
            fs::create_dir_all(layers.join("view"))?;
            mount::attach(
                overlay::new(&real, &layers, None, spec, rights)?,
                mount::open(&layers.join("view"))?,
            )
        };
        mount().map_err(|error| {
            let message =
                format_args!("cannot make a branch, as {} cannot be overlaid: {error}", path.display());
            match error.kind() {
                io::ErrorKind::StorageFull => {
                    Error::new(Code::Io, message, "Free some space on the host's disk.")
                }
                _ => {
                    let next =
                        "Work without a branch, or meet the conditions under Limits in docs/branches.md.";
                    Error::new(Code::Unsupported, message, next)
                }
            }
        })?;
        Ok(Self { path: path.into(), layers })
    }

    fn layer(&self, rights: &Rights) -> Result<Layer> {
        let base = rights.clone_path(&self.path, mount::WRITABLE)?;
        Ok(Layer {
            path: self.path.clone(),
            base: mount::open_top(&base).step_on("open", &self.path)?,
            upper: mount::sealed_off(&self.layers.join("upper"), mount::READ_ONLY).step("open the branch")?,
        })
    }
}
