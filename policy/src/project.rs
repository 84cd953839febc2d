//! Which directory is the project that a user stands in, and how they spell it. Runs with the user's rights.
//!
//! Commands can change all that is in a workspace, so nothing there is read: git's answer would follow a planted
//! `core.worktree` anywhere. Only the name `.git` is looked for.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use execd_proto::{Code, Error, Result, Retry};

use crate::resolve::{is_kernels, unreachable};
use crate::{HostPath, ResolvedPolicy};

/// A directory that could be the project.
#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    pub directory: HostPath,
    pub git: Git,
}

/// Whether a directory has a `.git`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Git {
    None,
    /// The directory and its `.git` are the user's.
    Own,
    /// Somebody else could have put it there.
    Foreign,
}

/// The real path of `directory` and its ancestors, nearest first, without `homes` and what is above them. The
/// directory itself is refused only for the first home.
pub fn candidates(directory: &str, uid: u32, homes: [Option<PathBuf>; 2]) -> Result<Vec<Candidate>> {
    let given = HostPath::parse(directory)?;
    let real = given.canonicalize().map_err(|error| unreachable(&given, error))?;
    let homes = homes.map(|home| home?.canonicalize().ok());
    let holds = |home: &Option<PathBuf>, directory: &Path| home.iter().any(|it| it.starts_with(directory));
    if holds(&homes[0], &real) {
        let message = format_args!("{given} is your home or above it, and so is not taken for a project");
        let next = "Go to the project's directory, or name one with -C.";
        return Err(Error::new(Code::Denied, message, next).with_retry(Retry::AfterChange));
    }
    let may_be = |it: &&Path| !is_kernels(it) && !homes.iter().any(|home| holds(home, it));
    let all = [&*real].into_iter().chain(real.ancestors().skip(1).take_while(may_be));
    Ok(all.map(|it| Candidate { directory: it.into(), git: git_in(it, uid) }).collect())
}

/// Looks for `.git`, of whatever kind, and follows no symlink.
pub fn git_in(directory: &Path, uid: u32) -> Git {
    match directory.join(".git").symlink_metadata() {
        Ok(git) if git.uid() == uid && directory.metadata().is_ok_and(|it| it.uid() == uid) => Git::Own,
        Ok(_) => Git::Foreign,
        Err(_) => Git::None,
    }
}

impl ResolvedPolicy {
    /// Lets commands use `given`, if that leads into the workspace through a symlink.
    pub fn add_spelling(&mut self, given: &Path) {
        let mut given = without_dots(given);
        if given.starts_with(&self.root) {
            return;
        }
        // A link cannot be made beneath another, so it goes where that one leads.
        if let Some((rest, real)) =
            self.aliases.iter().find_map(|it| Some((given.strip_prefix(&it.0).ok()?, &it.1)))
        {
            given = real.join(rest);
        }
        let within =
            |it: &Path| Some((it.into(), it.canonicalize().ok().filter(|it| it.starts_with(&self.root))?));
        let found: Option<(HostPath, PathBuf)> = given.ancestors().map_while(within).last();
        if let Some((alias, real)) = found.filter(|(alias, real)| **alias != **real && !is_kernels(alias)) {
            self.aliases.retain(|(other, _)| !other.starts_with(&alias));
            self.aliases.push((alias, real.into()));
        }
    }

    /// The spelling that [`Self::add_spelling`] took.
    pub fn spelling(&self) -> Option<&HostPath> {
        self.aliases.iter().rfind(|(_, real)| real.starts_with(&self.root)).map(|(given, _)| given)
    }
}

/// A path as a shell's `cd` reads it.
fn without_dots(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut plain, part| {
        match part {
            Component::ParentDir => _ = plain.pop(),
            part => plain.push(part),
        }
        plain
    })
}
