//! What a policy hides or makes read-only inside the workspace, each in one spelling.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use execd_proto::{Code, Error, Policy, Result, Retry, text};
use serde::{Deserialize, Serialize};

use crate::resolve::{distrust_links, drop_covered, unreachable};
use crate::{HostPath, PathRules, Resolved, workspace_path};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Masks {
    /// In the order given, since a later `!` undoes an earlier glob.
    pub hide: Vec<String>,
    /// Real paths in the workspace.
    pub read_only: Vec<HostPath>,
}

impl Masks {
    /// `given` is the owner's spelling of `root`.
    pub fn resolve(policy: &Policy, root: &HostPath, given: &Path, writable: &[HostPath]) -> Result<Self> {
        let tops = [&**root, given];
        let hide = policy.hide.iter().map(|it| glob(it, tops)).collect::<Result<_>>()?;
        let mut read_only = policy.read_only.iter().map(|it| sealed(it, root)).collect::<Result<_>>()?;
        drop_covered(&mut read_only, &[]);
        let masks = Self { hide, read_only };
        masks.path_rules(root)?;

        masks.check_anchored(root, writable).map(|()| masks)
    }

    /// A command could rename a directory in between, and the next cell would show the workspace by that name.
    pub fn check_anchored(&self, root: &HostPath, writable: &[HostPath]) -> Result<()> {
        let is_above = |path: &&HostPath| root.ancestors().skip(2).any(|above| above == &***path);
        if let Some(above) = writable.iter().find(is_above).filter(|_| !self.is_empty()) {
            let message = format_args!(
                "with {above} writable, commands could move the workspace away from its hidden and read-only paths"
            );
            let next = "Make only the directories beside the workspace writable.";
            return Err(Error::new(Code::Denied, message, next).with_retry(Retry::AfterChange));
        }
        Ok(())
    }

    /// Adds all that `other` hides or makes read-only.
    pub fn add(&mut self, other: &Self) {
        if self.hide.is_empty() {
            self.hide.clone_from(&other.hide);
        } else if self.hide != other.hide {
            // One list's `!` must not undo a glob of the other, so only those that both have come last.
            let later = other.hide.iter().filter(|glob| !glob.starts_with('!') || self.hide.contains(glob));
            let later = Vec::from_iter(later.cloned());
            // The last match decides, so an earlier copy adds nothing, and each fork of a chain would add one.
            self.hide.retain(|glob| !later.contains(glob));
            self.hide.extend(later);
        }
        self.read_only.extend(other.read_only.iter().cloned());
        drop_covered(&mut self.read_only, &[]);
    }

    pub fn is_empty(&self) -> bool {
        self.hide.is_empty() && self.read_only.is_empty()
    }

    pub fn path_rules(&self, root: &Path) -> Result<PathRules> {
        PathRules::new(&self.hide, self.read_only_in(root).map(PathBuf::from).collect())
    }

    pub fn describe(&self, root: &Path, policy: &mut Policy) {
        policy.hide.clone_from(&self.hide);
        policy.read_only = self.read_only_in(root).map(workspace_path::encode).collect();
    }

    fn read_only_in(&self, root: &Path) -> impl Iterator<Item = &Path> {
        self.read_only.iter().filter_map(move |path| path.strip_prefix(root).ok())
    }
}

/// A glob that starts with `./` if it was tied to the top of the workspace, and has no needless slash.
fn glob(given: &str, tops: [&Path; 2]) -> Result<String> {
    let invalid = |why: &str, next: &str| Error::invalid(format_args!("cannot hide {given:?}: {why}"), next);
    let (not, glob) = given.split_at(given.starts_with('!').into());
    let mut path = Path::new(glob);
    let from_top = path.is_absolute() || path.starts_with(".");
    if let Some(inner) = tops.iter().find_map(|top| path.strip_prefix(top).ok()) {
        path = inner;
    } else if path.is_absolute() && path.components().take(2).collect::<PathBuf>().is_dir() {
        // `/.env` is how .gitignore names the top's. `/home/me/.ssh` is not, and would hide nothing.
        let next =
            "Start with `./` for a path in the workspace; to keep another out, allow no path above it.";
        return Err(invalid("it is outside the workspace", next));
    }
    if path.components().any(|part| part == Component::ParentDir) {
        return Err(invalid("it has `..` in it", "Write the glob from the top of the workspace."));
    }
    let names = path.components().filter(|part| matches!(part, Component::Normal(_)));
    let names = names.collect::<PathBuf>().to_string_lossy().into_owned();
    if names.is_empty() || names.trim() != names || names.contains(char::is_control) {
        let next = "Give a name or a glob, such as `.env` or `*.pem`; `?` matches any one character.";
        return Err(invalid("it is empty, or has a control character or a space at one end", next));
    }
    Ok(format!("{not}{}{names}", if from_top { "./" } else { "" }))
}

fn sealed(given: &str, root: &HostPath) -> Result<HostPath> {
    let bytes = text::decode_path(given).filter(|bytes| !bytes.is_empty()).ok_or_else(|| {
        let next = "Give a path in the workspace, or `.` for all.";
        Error::invalid(format_args!("{given:?} is not a path"), next)
    })?;
    let path = root.join(OsStr::from_bytes(&bytes));
    let resolved = Resolved::of(&path).map_err(|error| unreachable(&path.clone().into(), error))?;
    if !resolved.real.starts_with(root) {
        let message = format_args!("{} is outside the workspace", text::show_path(given));
        let next = "Name a path in the workspace; `allow_read` (--allow-read) shows another read-only.";
        return Err(Error::new(Code::OutsideWorkspace, message, next));
    }
    distrust_links(&resolved, [root].into_iter())?;
    Ok(resolved.real.into())
}
