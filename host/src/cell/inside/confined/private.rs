//! A cell's own directories, which without mounts are at paths of their own.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use crate::cell::View;
use crate::cell::inside::git_config::{GitConfig, quote};
use crate::cell::toolchains::Toolchain;

pub struct Private {
    /// Holds the rest, and goes with the cell. Commands can read it.
    scratch: PathBuf,
    pub tmp: PathBuf,
    pub home: PathBuf,
}

impl Private {
    /// With no `home`, makes one that goes with the cell.
    pub fn make(home: Option<PathBuf>) -> io::Result<Self> {
        // Short, to leave room in a socket's address.
        let scratch =
            std::env::temp_dir().canonicalize()?.join(format!("execd-{:012x}", rand::random::<u64>() >> 16));
        DirBuilder::new().mode(0o700).create(&scratch)?;
        let private = Self { tmp: scratch.join("tmp"), home: home.unwrap_or(scratch.join("home")), scratch };
        [&private.tmp, &private.home]
            .into_iter()
            .try_for_each(fs::create_dir_all)
            .inspect_err(|_| _ = crate::remove::tree(&private.scratch))?;
        Ok(private)
    }

    pub fn scratch(&self) -> &Path {
        &self.scratch
    }

    pub fn home_lasts(&self) -> bool {
        !self.home.starts_with(&self.scratch)
    }

    /// Puts a link to each of the owner's toolchains at its place in the home, unless a command has taken that.
    pub fn link(&self, view: &View, toolchains: &[(PathBuf, Toolchain)]) {
        for (real, toolchain) in toolchains {
            let Ok(place) = toolchain.path.strip_prefix(&view.home) else { continue };
            let link = self.home.join(place);
            let _ = link.parent().map(fs::create_dir_all);
            let _ = symlink(real, link);
        }
    }

    /// Writes git's settings, and gives the variables that lead here.
    pub fn furnish(&self, git: &GitConfig) -> io::Result<[(String, String); 3]> {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let (config, ignore) = (self.scratch.join("gitconfig"), self.scratch.join("gitignore"));
        let quoted = quote(&text(&ignore));
        let moved = if git.ignore.is_empty() { String::new() } else { format!("excludesFile = {quoted}\n") };
        fs::write(&ignore, &git.ignore)?;
        fs::write(&config, format!("{}[core]\n{moved}", git.config))?;
        let places = [("HOME", &self.home), ("TMPDIR", &self.tmp), ("GIT_CONFIG_SYSTEM", &config)];
        Ok(places.map(|(name, path)| (name.into(), text(path))))
    }
}
