//! The paths in a workspace that a policy hides or makes read-only.
//!
//! execd holds its own actions to them. Holding commands to them is the work of whoever builds its
//! walls, who asks the same questions here.

use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use execd_proto::{Code, Error, Result, Retry};

use crate::globs::{Globs, Malformed};
use crate::settings::PACKAGES;
use crate::workspace_path::{as_path, encode, is_staged, show};

const GIT: &str = ".git";

/// Which paths are hidden and which read-only. Every path is relative to the workspace, or after
/// [`Self::at`] may be absolute.
#[derive(Clone, Default)]
pub struct PathRules {
    workspace: Option<Arc<Path>>,
    hidden: Option<Arc<Hidden>>,
    read_only: Arc<[PathBuf]>,
    /// The names of the [settings](crate::settings) that are protected at present.
    settings: Arc<Mutex<Vec<String>>>,
}

struct Hidden {
    lines: Vec<String>,
    globs: Globs,
    /// Only the globs that start with `.git` apply in it, or `*secret*` would hide a branch of that name.
    globs_in_git: Globs,
    /// For each glob, the path that all its matches start with.
    stems: Vec<PathBuf>,
}

impl PathRules {
    /// `hide` are globs as in `.gitignore`, where `./` stands for the top as `/` does.
    pub fn new(hide: &[String], read_only: Vec<PathBuf>) -> Result<Self> {
        let hidden = (!hide.is_empty()).then(|| Hidden::new(hide).map(Arc::new)).transpose()?;
        Ok(Self { workspace: None, hidden, read_only: read_only.into(), settings: Arc::default() })
    }

    /// The same rules, which also know absolute paths: they hold for those beneath `workspace`, and for no others.
    pub fn at(&self, workspace: &Path) -> Self {
        Self { workspace: Some(workspace.into()), ..self.clone() }
    }

    /// A path from the workspace's top, unless it is elsewhere.
    fn inside<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        self.workspace
            .as_ref()
            .filter(|_| path.is_absolute())
            .map_or(Some(path), |top| path.strip_prefix(top).ok())
    }

    fn settings(&self) -> MutexGuard<'_, Vec<String>> {
        self.settings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn protect_settings(&self, names: Vec<String>) {
        *self.settings() = names;
    }

    pub fn is_empty(&self) -> bool {
        !self.hides_any() && self.read_only.is_empty() && self.settings().is_empty()
    }

    /// The protected setting that a path is or lies in, in any directory.
    fn setting(&self, path: &Path) -> Option<String> {
        let protected = self.settings();
        let mut own =
            self.inside(path)?.iter().take_while(|name| PACKAGES.iter().all(|packages| name != packages));
        own.find_map(|name| protected.iter().find(|it| name.eq_ignore_ascii_case(it)).cloned())
    }

    /// Why commands cannot change a path, if they cannot.
    pub fn obstacle(&self, path: &Path) -> Option<&'static str> {
        if self.hides(path) {
            Some("the policy hides it")
        } else if self.seals(path) {
            Some("the policy makes it read-only")
        } else {
            let top = path.iter().next()?;
            self.setting(top.as_ref()).map(|_| "the settings of agents and editors are read-only for a model")
        }
    }

    /// Whether there is any glob.
    pub fn hides_any(&self) -> bool {
        self.hidden.is_some()
    }

    /// Whether a path, or a directory that it is in, is hidden.
    pub fn hides(&self, path: &Path) -> bool {
        let Some((hidden, path)) = self.hidden.as_ref().zip(self.inside(path)) else { return false };
        path.ancestors().filter(|it| !it.as_os_str().is_empty()).any(|it| hidden.matches(it))
    }

    /// Whether a path exists for callers at all, in listings, searches, watches and views of the repository.
    pub fn shows(&self, path: &[u8]) -> bool {
        !path.split(|&byte| byte == b'/').any(is_staged) && !self.hides(as_path(path))
    }

    /// Whether a path is hidden, and the directory that it is in is not.
    pub fn hides_from(&self, path: &Path) -> bool {
        self.hides(path) && !path.parent().is_some_and(|dir| self.hides(dir))
    }

    /// Whether a path is read-only, or is in a directory that is.
    pub fn seals(&self, path: &Path) -> bool {
        self.inside(path).is_some_and(|path| self.read_only.iter().any(|top| path.starts_with(top)))
    }

    /// Whether this very path was named as read-only.
    pub fn seals_from(&self, path: &Path) -> bool {
        self.read_only.iter().any(|top| top == path)
    }

    /// Whether something beneath a directory could be hidden, or be named as read-only.
    pub fn may_lie_beneath(&self, dir: &Path) -> bool {
        let stems = self.hidden.iter().flat_map(|hidden| &hidden.stems);
        let mut stems = stems.filter(|stem| !dir.starts_with(GIT) || stem.starts_with(GIT));
        stems.any(|stem| stem.starts_with(dir) || dir.starts_with(stem))
            || self.read_only.iter().any(|top| top != dir && top.starts_with(dir))
    }

    /// The globs as the content of an ignore file.
    pub fn ignore_file(&self) -> String {
        self.hidden.iter().flat_map(|hidden| &hidden.lines).flat_map(|line| [line, "\n"]).collect()
    }

    /// Refuses a path that is hidden as it is spelled, whether or not it exists. After a `..` the spelling says
    /// nothing.
    pub fn check(&self, path: &Path) -> Result<()> {
        let parts = path.components().filter(|part| *part != Component::CurDir);
        let spelled = parts.take_while(|part| *part != Component::ParentDir);
        if !self.hides_any() || !self.hides(&spelled.collect::<PathBuf>()) {
            return Ok(());
        }
        Err(denied(path, "hidden", "hide").with_detail("errno", "EACCES"))
    }

    /// Refuses a resolved path that is read-only, also one that is not there to be mounted on.
    pub fn check_writable(&self, path: &Path) -> Result<()> {
        if self.seals(path) {
            return Err(denied(path, "read-only", "read_only").with_detail("errno", "EROFS"));
        }
        let Some(setting) = self.setting(path) else { return Ok(()) };
        let message = format_args!(
            "{} is read-only while a model works here: an agent or editor may run what it names, outside the sandbox",
            show(path)
        );
        let next = format_args!("Ask the workspace's owner for write access to the workspace's {setting}.");
        let error = Error::new(Code::Denied, message, next).with_retry(Retry::AfterChange);
        Err(error
            .with_detail("path", encode(path))
            .with_detail("setting", setting)
            .with_detail("errno", "EROFS"))
    }
}

fn denied(path: &Path, how: &str, key: &str) -> Error {
    let message = format_args!("{} is {how} by the workspace's policy", show(path));
    let next =
        format_args!("Use another path, or ask the workspace's owner to change `{key}` in the policy.");
    Error::new(Code::Denied, message, next).with_detail("path", encode(path))
}

impl Hidden {
    fn new(hide: &[String]) -> Result<Self> {
        let bad = |error| Error::invalid(error, "Write the glob as in .gitignore, such as `*.pem`.");
        let compile = |lines: &[String]| Globs::new(lines.iter().map(String::as_str), Malformed::Refused);
        let (mut lines, mut in_git, mut stems) = (Vec::new(), Vec::new(), Vec::new());
        for given in hide {
            let (line, glob) = ignore_line(given);
            let stem = stem(glob);
            // Web frameworks name directories `[id]`, which a glob reads as an `i` or a `d`.
            let as_text = (line.contains('[') && !line.contains('\\')).then(|| line.replace('[', "\\["));
            let both = [line].into_iter().chain(as_text);
            if stem.starts_with(GIT) {
                in_git.extend(both.clone());
            }
            stems.extend((!given.starts_with('!')).then_some(stem));
            lines.extend(both);
        }
        let (globs, globs_in_git) = (compile(&lines).map_err(bad)?, compile(&in_git).map_err(bad)?);
        Ok(Self { lines, globs, globs_in_git, stems })
    }

    /// Every path is taken for a directory, so that the answer never depends on what is there.
    fn matches(&self, path: &Path) -> bool {
        let in_git = path.parent().is_some_and(|dir| dir.starts_with(GIT));
        let (globs, path) =
            (if in_git { &self.globs_in_git } else { &self.globs }, path.as_os_str().as_encoded_bytes());
        globs.decide(path.strip_prefix(b"./").unwrap_or(path), true) == Some(true)
    }
}

/// A caller's glob as a line of an ignore file, and the glob in it. `./a` means the root's, and `#` starts no comment.
pub fn ignore_line(given: &str) -> (String, &str) {
    let (not, glob) = given.split_at(given.starts_with('!').into());
    let glob = glob.strip_prefix('.').filter(|rest| rest.starts_with('/')).unwrap_or(glob);
    (format!("{not}{}{glob}", if glob.starts_with('#') { "\\" } else { "" }), glob)
}

/// The names that a glob starts with, up to its first wildcard. One without a slash matches at any depth.
fn stem(glob: &str) -> PathBuf {
    let glob = glob.trim_end().trim_end_matches('/');
    let names = glob.split('/').filter(|_| glob.contains('/')).filter(|name| !name.is_empty());
    names.take_while(|name| !name.contains(['*', '?', '[', '{', '\\'])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn globs_hide_as_in_gitignore_and_a_walk_finds_every_match() {
        for (globs, hidden, shown) in [
            (".env", ".env a/b/.env .env/bin/python", "env a.env .envrc .git/.env"),
            ("./.env", ".env", "a/.env"),
            ("app/[id]/key", "app/[id]/key app/i/key", "app/x/key"),
            (".env* !.env.example", ".env a/.env.local", ".env.example a/.env.example"),
            ("keys !keys/public", "keys keys/public a/keys/b", "keys2"),
            ("a/*.pem", "a/b.pem", "a a/b/c.pem b/a/b.pem"),
            ("**/prod/*.{key,crt}", "prod/a.key x/y/prod/b.crt", "prod prod/a.txt"),
            ("*secret* .git/config", "a/secrets .git/config", ".git/refs/heads/secret-fix .git"),
            (".git", ".git .git/HEAD a/.git", ".gitignore"),
            ("#notes#", "#notes#", "notes"),
        ] {
            let path_rules =
                PathRules::new(&globs.split(' ').map(String::from).collect::<Vec<_>>(), vec![]).unwrap();
            for path in hidden.split(' ').map(Path::new) {
                assert!(path_rules.hides(path), "{globs}: {path:?}");
                let is_reached = |dir| path_rules.hides(dir) || path_rules.may_lie_beneath(dir);
                assert!(path.ancestors().skip(1).all(is_reached), "{globs}: {path:?}");
            }
            assert_eq!(shown.split(' ').find(|path| path_rules.hides(path.as_ref())), None, "{globs}");
        }
    }

    #[test]
    fn a_glob_with_a_slash_spares_the_walk_other_directories() {
        let path_rules = PathRules::new(&["./.env".into(), "keys/*.pem".into()], vec!["a/b".into()]).unwrap();
        let entered =
            ["", "keys", "a", "a/b", "target", ".git"].map(|dir| path_rules.may_lie_beneath(dir.as_ref()));
        assert_eq!(entered, [true, true, true, false, false, false]);
    }
}
