//! Undoing what no mount can prevent in `.git`, and what would have the owner's git use a repository of a command's.
//!
//! Git replaces `HEAD` by name, and with a broken one takes the workspace itself for a bare repository. And not every
//! repository can have a placeholder for `commondir`. Git leaves neither state, so no work of the owner's is undone.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, OFlags};
use rustix::io::Errno;

use crate::files::path::as_path;

const WHY: &str = "git would have used another repository, so it was put back";

/// The workspace's repository as a command found it.
pub(super) struct GitDirectory {
    /// The one that has the objects.
    common: PathBuf,
    /// Absent in a linked worktree, where git stops at a broken one.
    head: Option<Vec<u8>>,
    had_commondir: bool,
}

impl GitDirectory {
    pub fn open(top: &Path) -> Option<Self> {
        let mut common = top.join(".git");
        let head = read(&common.join("HEAD")).filter(|head| is_head(head));
        if head.is_none() {
            common = top.join(as_path(read(&common)?.strip_prefix(b"gitdir: ")?.trim_ascii_end()));
            if common.parent()?.ends_with("worktrees") {
                common = common.parent()?.parent()?.into();
            }
        }
        Some(Self { had_commondir: common.join("commondir").symlink_metadata().is_ok(), common, head })
    }

    /// Gives each path that had to be put back, with the reason.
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

    /// Otherwise the owner has said yes, or is removing the repository.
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
    let is_id = matches!(text.trim_ascii_end().len(), 40 | 64)
        && text.trim_ascii_end().iter().all(u8::is_ascii_hexdigit);
    is_id
        || text
            .strip_prefix(b"ref:")
            .is_some_and(|name| name.strip_prefix(b" ").unwrap_or(name).starts_with(b"refs/"))
}

/// The start of a regular file.
fn read(path: &Path) -> Option<Vec<u8>> {
    let file =
        File::options().read(true).custom_flags(NONBLOCK | OFlags::NOFOLLOW.bits() as i32).open(path).ok()?;
    let mut text = Vec::new();
    file.metadata().ok().filter(fs::Metadata::is_file)?;
    file.take(4096).read_to_end(&mut text).ok().map(|_| text)
}

fn unlock(dir: &Path) -> io::Result<()> {
    fs::set_permissions(dir, fs::Permissions::from_mode(dir.metadata()?.permissions().mode() & 0o777 | 0o700))
}
