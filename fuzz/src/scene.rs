//! A small workspace, and beside it a canary that its symlinks lead to.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

pub struct Scene {
    pub root: PathBuf,
    top: PathBuf,
}

impl Scene {
    pub fn new() -> Self {
        let top = tempfile::tempdir().unwrap().keep().canonicalize().unwrap();
        let root = top.join("w");
        for dir in ["out", "w", "w/d", "w/e"] {
            fs::create_dir(top.join(dir)).unwrap();
        }
        for file in ["out/f", "w/f", "w/g", "w/d/f"] {
            fs::write(top.join(file), "text").unwrap();
        }
        for (link, target) in [("in", "d"), ("d/up", ".."), ("out", "../out"), ("loop", "loop")] {
            symlink(target, root.join(link)).unwrap();
        }
        let scene = Self { root, top };
        symlink(scene.canary(), scene.root.join("far")).unwrap();
        scene
    }

    pub fn canary(&self) -> PathBuf {
        self.top.join("out/f")
    }

    /// Differs after any change to what is outside the workspace.
    pub fn outside(&self) -> impl PartialEq + std::fmt::Debug + use<> {
        ["", "out", "out/f"].map(|path| {
            let meta = self.top.join(path).symlink_metadata().ok()?;
            Some((meta.ino(), meta.mode(), meta.size(), meta.modified().ok(), meta.ctime_nsec()))
        })
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        if fs::remove_dir_all(&self.top).is_err() {
            unlock(&self.top);
            fs::remove_dir_all(&self.top).unwrap();
        }
    }
}

fn unlock(dir: &Path) {
    fs::set_permissions(dir, Permissions::from_mode(0o700)).unwrap();
    let entries = fs::read_dir(dir).unwrap().map(Result::unwrap);
    entries.filter(|it| it.file_type().unwrap().is_dir()).for_each(|it| unlock(&it.path()));
}
