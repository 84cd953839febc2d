//! A cell's own directories, which without mounts are at paths of their own.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};

use execd_policy::ResolvedPolicy;

use crate::path;
use crate::scan::file_tree::{self, Node};
use crate::scan::git;
use crate::scan::toolchains::Installed;
use crate::user::User;

pub struct Dirs {
    /// Holds the rest, and is deleted with the cell. Commands can read it.
    pub scratch: PathBuf,
    pub tmp: PathBuf,
    pub home: PathBuf,
}

impl Dirs {
    /// Chooses the paths. With no `home`, one is made in `scratch`.
    pub fn name(home: Option<PathBuf>) -> io::Result<Self> {
        // Short, to leave room in a socket's address.
        let scratch =
            std::env::temp_dir().canonicalize()?.join(format!("execd-{:012x}", rand::random::<u64>() >> 16));
        Ok(Self { tmp: scratch.join("tmp"), home: home.unwrap_or(scratch.join("home")), scratch })
    }

    pub fn make(&self) -> io::Result<()> {
        DirBuilder::new().mode(0o700).create(&self.scratch)?;
        let made = [&self.tmp, &self.home].into_iter().try_for_each(fs::create_dir_all);
        made.inspect_err(|_| _ = crate::remove::tree(&self.scratch))
    }

    pub fn git_settings(&self) -> PathBuf {
        self.scratch.join("git")
    }

    pub fn home_lasts(&self) -> bool {
        !self.home.starts_with(&self.scratch)
    }

    /// Puts a link to each of the owner's toolchains at its place in the home, unless a command has taken that.
    pub fn link(
        &self,
        policy: &ResolvedPolicy,
        toolchains: &[Installed],
        user: &User,
        env: &mut BTreeMap<String, String>,
    ) -> io::Result<()> {
        for (index, toolchain) in toolchains.iter().enumerate() {
            let mut target = toolchain.real.to_path_buf();
            if toolchain.redacted {
                target = self.scratch.join(format!("toolchain-{index}"));
                mirror(toolchain, &target, user)?;
                let is_there = |value: &&mut String| {
                    Path::new(value).canonicalize().is_ok_and(|it| it == *toolchain.real)
                };
                env.values_mut().filter(is_there).for_each(|value| *value = text(&target));
                // Cargo looks for config above the project too, and would fail at the real file. Only this stops it.
                let parents = [toolchain.path.parent(), toolchain.real.parent()];
                let top = policy.root.ancestors().find(|dir| parents.contains(&dir.parent()));
                env.extend(top.map(|top| ("__CARGO_TEST_ROOT".into(), text(top))));
            }
            let Ok(place) = toolchain.path.strip_prefix(&policy.home) else { continue };
            let link = self.home.join(place);
            // An earlier cell's link, to the real one or to a mirror that has gone with that cell.
            if link.read_link().is_ok_and(|old| old != target && (old == *toolchain.real || !old.exists())) {
                let _ = fs::remove_file(&link);
            }
            let _ = link.parent().map(fs::create_dir_all);
            let _ = symlink(target, link);
        }
        Ok(())
    }

    /// The variables that lead here.
    pub fn variables(&self) -> [(String, String); 3] {
        let config = self.git_settings().join(git::CONFIG);
        let places = [("HOME", &self.home), ("TMPDIR", &self.tmp), ("GIT_CONFIG_SYSTEM", &config)];
        places.map(|(name, path)| (name.into(), text(path)))
    }
}

/// Makes a directory that has a toolchain's redacted files, and links to the rest.
fn mirror(toolchain: &Installed, dir: &Path, user: &User) -> io::Result<()> {
    let entries = toolchain.mask.iter().filter_map(|(name, node)| match node {
        Node::Whiteout => None,
        Node::File(_) => Some((name.clone(), node.clone())),
        _ => Some((name.clone(), Node::Link(toolchain.real.join(name).into()))),
    });
    fs::create_dir(dir)?;
    file_tree::sync(&path::open(dir)?, &entries.collect(), user).map(drop)
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into()
}
