//! The real git, as a judge.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

/// Git takes a millisecond or two to start, so the fuzzer asks it about one input in so many.
const SAMPLE: u8 = 16;

/// An empty repository.
pub struct Git(TempDir);

impl Git {
    /// `None` if this input is not in the sample. In the suite every seed is.
    pub fn judging(input: &[u8]) -> Option<Self> {
        if !cfg!(test) && !blake3::hash(input).as_bytes()[0].is_multiple_of(SAMPLE) {
            return None;
        }
        let git = Self(tempfile::tempdir().unwrap());
        [".git/objects", ".git/refs"].iter().for_each(|dir| fs::create_dir_all(git.path(dir)).unwrap());
        git.write(".git/HEAD", b"ref: refs/heads/main\n");
        Some(git)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: &[u8]) {
        fs::write(self.path(name), content).unwrap();
    }

    /// Its stdout, if it succeeds.
    pub fn run(&self, args: &[&str], stdin: &[u8]) -> Option<Vec<u8>> {
        self.write("stdin", stdin);
        let mut git = Command::new("git");
        git.args(args).current_dir(&self.0).stdin(File::open(self.path("stdin")).unwrap());
        git.env("GIT_DIR", ".git").env("GIT_CONFIG_NOSYSTEM", "1").env("HOME", self.0.path());
        let ran = git.env_remove("XDG_CONFIG_HOME").env_remove("GIT_INDEX_FILE").output().unwrap();
        ran.status.success().then_some(ran.stdout)
    }
}
