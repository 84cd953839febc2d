//! Which paths cross between checkouts, and under which names. An export leaves the others out, and an import refuses
//! them.

use std::path::{Path, PathBuf};

use execd_tree::path::as_path;

use crate::committer::home::is_home;
use crate::committer::repository::{Role, role};
use crate::committer::view::View;
use crate::git::outermost_git;
use crate::git_config::{is_branch_file, is_config};

/// The files of a home in which git keeps its settings and logins.
const GIT_IN_HOME: [&str; 4] =
    [".gitconfig", ".git-credentials", ".config/git/config", ".config/git/credentials"];

/// How a path crosses.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Crossing {
    File,
    /// As a file, unless the other side protects git's hooks.
    Hook,
    /// In its repository's bundle, if at all.
    ByValue,
    Never,
}

/// `is_new` says of a git directory whether it comes whole, as one that the branch has made.
pub(super) fn crossing(path: &Path, is_new: impl FnOnce(&Path) -> bool) -> Crossing {
    let Some(git_dir) = outermost_git(path) else { return Crossing::File };
    let name = path.strip_prefix(git_dir).unwrap_or(path);
    match role(path) {
        Role::Local => Crossing::ByValue,
        Role::File if is_config(path) || is_branch_file(path) => Crossing::Never,
        // It has the address of a remote, as the config has.
        Role::State if path.ends_with("FETCH_HEAD") => Crossing::ByValue,
        _ if is_new(git_dir) => Crossing::File,
        Role::File if name.starts_with("hooks") => Crossing::Hook,
        // Git LFS keeps its objects outside any pack.
        Role::File if name.ends_with("lfs") => Crossing::File,
        Role::Object if name.ancestors().any(|it| it.ends_with("lfs/objects")) => Crossing::File,
        Role::File => Crossing::Never,
        Role::State | Role::Object => Crossing::ByValue,
    }
}

/// A path of the home or of a toolchain in it, relative to the home.
pub(super) fn from_home(view: &View, path: &Path) -> Option<PathBuf> {
    let name = absolute(path).strip_prefix(absolute(homes(view).next()?)).ok()?.to_owned();
    GIT_IN_HOME.iter().all(|it| name != Path::new(it)).then_some(name)
}

/// Where this side has a path that is relative to the home.
pub(super) fn into_home(view: &View, name: &Path) -> Option<PathBuf> {
    let path = absolute(homes(view).next()?).join(name);
    let within = homes(view).filter_map(|top| Some((top, path.strip_prefix(absolute(top)).ok()?)));
    let (top, rest) = within.min_by_key(|(_, rest)| rest.as_os_str().len())?;
    Some(top.iter().chain(rest).collect::<PathBuf>()).filter(|it| from_home(view, it).is_some())
}

/// The id of the image that the branch runs in, or nothing.
pub(super) fn image_of(view: &View) -> String {
    view.image_top().map(|top| top.to_string_lossy().replace('\0', "")).unwrap_or_default()
}

/// The private home, then the toolchains.
fn homes(view: &View) -> impl Iterator<Item = &PathBuf> {
    view.tops.iter().filter(|it| is_home(it))
}

/// As commands see it.
fn absolute(path: &Path) -> PathBuf {
    let bytes = path.as_os_str().as_encoded_bytes().iter().map(|&byte| if byte == 0 { b'/' } else { byte });
    as_path(&bytes.collect::<Vec<_>>()).into()
}
