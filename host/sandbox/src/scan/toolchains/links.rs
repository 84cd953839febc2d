//! Following the owner's symlinks, and none that a command could have made.

use std::io;
use std::path::{Component, Path, PathBuf};

use execd_policy::is_kernels;
use execd_policy::toolchains::{self, PROJECT_MARKS};

use super::{Extra, Finder};

/// The kernel's limit on symlinks in one path.
const MAX_LINKS: usize = 40;

/// Where a path leads.
pub struct Followed {
    pub real: PathBuf,
    /// The first spelling on the way that leads nowhere in the cell.
    missing: Option<PathBuf>,
}

impl Finder<'_> {
    /// Follows `path` for the sake of what the owner has `named`. Gives `None` if there is nothing to show.
    pub(super) fn follow(&mut self, named: &Path, path: &Path) -> Option<Followed> {
        let (mut ahead, mut missing) = (path.to_path_buf(), None);
        for _ in 0..MAX_LINKS {
            let (at, link) = first_link(&ahead).ok()?;
            if is_kernels(&at) || self.host_paths.iter().any(|it| at.starts_with(it)) {
                self.tools.lacks(named, "leads to what no cell is shown", None);
                return None;
            }
            let Some((target, rest)) = link else { return Some(Followed { real: at, missing }) };
            let dir = at.parent()?;
            let project = self.project_of(dir);
            if self.reader.is_writable(&at) || project.is_some() {
                let real = path.canonicalize().ok()?;
                if missing.is_none() && self.sees(&at) && self.sees(&real) {
                    return None;
                }
                // The target goes unnamed, or a command could have the owner told to show any file.
                let open = project.filter(|it| !self.reader.is_shown(it));
                let why = "leads through a symlink in a project, which is not followed";
                self.tools.lacks(named, why, open.as_deref());
                return None;
            }
            let spelled: PathBuf = at.join(&rest).components().collect();
            let is_alias = self
                .reader
                .policy
                .aliases
                .iter()
                .any(|(alias, _)| alias.starts_with(&at) && spelled.starts_with(alias));
            if !is_alias && !self.sees(&at) && !self.sees(&spelled) {
                missing = missing.or(Some(spelled).filter(|it| it.iter().all(|name| name != "..")));
            }
            ahead = dir.join(target).join(rest);
        }
        None
    }

    /// Makes the path that was followed lead to the same place in the cell. The whole spelling becomes one symlink,
    /// since the cell may have a directory of its own, such as `~/.config`, where the machine has a link.
    pub(super) fn link(&mut self, named: &Path, Followed { real, missing }: &Followed) {
        if let Some(missing) = missing {
            self.add(named, missing, Extra::Link(real.into()));
        }
    }

    /// The top of the project that holds `dir`. Any project may be some workspace, whose commands write there.
    pub(super) fn project_of(&mut self, dir: &Path) -> Option<PathBuf> {
        if let Some(known) = self.projects.get(dir) {
            return known.clone();
        }
        // Version managers are installed with git.
        let is_toolchain =
            self.candidates.iter().any(|it| !it.moved && dir.starts_with(&it.path)) && self.sees(dir);
        let is_system = execd_policy::SYSTEM.iter().any(|it| *it != "/opt" && dir.starts_with(it));
        if is_toolchain || is_system || !toolchains::is_narrow(dir, self.reader.policy) {
            return None;
        }
        let above = dir.parent().and_then(|parent| self.project_of(parent));
        let project = above.or_else(|| is_project(dir).then(|| dir.into()));
        self.projects.insert(dir.into(), project.clone());
        project
    }
}

pub fn is_project(dir: &Path) -> bool {
    dir.ends_with("node_modules/.bin")
        || PROJECT_MARKS.split_whitespace().any(|name| dir.join(name).symlink_metadata().is_ok())
}

/// Walks a path as far as its first symlink, and gives that with its target and the rest of the path.
fn first_link(path: &Path) -> io::Result<(PathBuf, Option<(PathBuf, PathBuf)>)> {
    let (mut at, mut names) = (PathBuf::from("/"), path.components());
    while let Some(name) = names.next() {
        match name {
            Component::Normal(name) => at.push(name),
            Component::ParentDir => _ = at.pop(),
            _ => continue,
        }
        match at.read_link() {
            Ok(target) => return Ok((at, Some((target, names.as_path().into())))),
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
            Err(error) => return Err(error),
        }
    }
    Ok((at, None))
}
