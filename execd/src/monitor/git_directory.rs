//! Repairs changes to `.git` that no mount can prevent, and that would make the owner's git use a repository that a
//! command made.
//!
//! `HEAD` cannot be mounted over, since git replaces it by rename, and with a broken `HEAD` git takes the workspace
//! itself for a bare repository. A new `commondir` redirects git, and not every repository can have a placeholder for
//! it. Git itself never causes either state, so the repair undoes none of the owner's work.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, OFlags};
use rustix::io::Errno;

use crate::git::{self, is_object_id};

const WHY: &str = "git would have used another repository, so it was put back";

/// The workspace's repository as a command found it.
pub(super) struct GitDirectory {
    /// The common git directory, which has the objects and the config.
    common: PathBuf,
    /// The content of `HEAD`. `None` in a linked worktree, where git simply fails on a broken one.
    head: Option<Vec<u8>>,
    had_commondir: bool,
}

impl GitDirectory {
    pub fn open(top: &Path) -> Option<Self> {
        let mut common = top.join(".git");
        let head = read(&common.join("HEAD")).filter(|head| is_head(head));
        if head.is_none() {
            common = git::gitdir(top, OFlags::NOFOLLOW)?;
            if common.parent()?.ends_with("worktrees") {
                common = common.parent()?.parent()?.into();
            }
        }
        Some(Self { had_commondir: common.join("commondir").symlink_metadata().is_ok(), common, head })
    }

    /// Repairs the directory, and returns each repaired path with the reason.
    pub fn restore(&self) -> Vec<(PathBuf, &'static str)> {
        let mut restored = Vec::new();
        for name in ["", "objects", "refs"].into_iter().filter(|_| self.head.is_some()) {
            let dir = self.common.join(name);
            if rustix::fs::access(&dir, Access::EXEC_OK) == Err(Errno::ACCESS) && unlock(&dir).is_ok() {
                restored.push(name);
            }
        }
        let path = self.common.join("commondir");
        if !self.had_commondir && path.symlink_metadata().is_ok() && self.is_protected() {
            restored.extend(self.in_directory(|| fs::remove_file(&path)).ok().map(|()| "commondir"));
        }
        if let Some(head) = self.head.as_ref().filter(|_| !self.has_head() && self.is_protected()) {
            restored.extend(self.in_directory(|| self.write_head(head)).ok().map(|()| "HEAD"));
        }
        restored.into_iter().map(|name| (Path::new(".git").join(name).components().collect(), WHY)).collect()
    }

    /// Whether the config is read-only. If not, the owner has allowed changes to git's config, or is removing the
    /// repository.
    fn is_protected(&self) -> bool {
        let config = File::options().append(true).custom_flags(NONBLOCK).open(self.common.join("config"));
        config.is_err_and(|it| {
            matches!(it.kind(), io::ErrorKind::ReadOnlyFilesystem | io::ErrorKind::PermissionDenied)
        })
    }

    fn has_head(&self) -> bool {
        let path = self.common.join("HEAD");
        match path.read_link() {
            Ok(target) => target.starts_with("refs/"),
            Err(_) => read(&path).is_some_and(|head| is_head(&head)),
        }
    }

    fn in_directory(&self, change: impl Fn() -> io::Result<()>) -> io::Result<()> {
        change().or_else(|_| unlock(&self.common).and_then(|()| change()))
    }

    fn write_head(&self, head: &[u8]) -> io::Result<()> {
        let (path, aside) = (self.common.join("HEAD"), format!("HEAD.broken-{}", execd_proto::fresh_id()));
        if fs::remove_file(&path).is_err_and(|error| error.kind() != io::ErrorKind::NotFound) {
            fs::rename(&path, self.common.join(aside))?;
        }
        File::create_new(path)?.write_all(head)
    }
}

const NONBLOCK: i32 = OFlags::NONBLOCK.bits() as i32;

fn is_head(text: &[u8]) -> bool {
    let name = text.strip_prefix(b"ref:").map(|name| name.strip_prefix(b" ").unwrap_or(name));
    is_object_id(text.trim_ascii_end()) || name.is_some_and(|name| name.starts_with(b"refs/"))
}

fn read(path: &Path) -> Option<Vec<u8>> {
    git::read_start(path, OFlags::NOFOLLOW, git::MAX_POINTER)
}

fn unlock(dir: &Path) -> io::Result<()> {
    fs::set_permissions(dir, fs::Permissions::from_mode(dir.metadata()?.permissions().mode() & 0o777 | 0o700))
}
