//! A bare repository in /tmp, where git works on both sides' objects.
//!
//! Its config is written here, and it has no hooks, attributes or refs. So nothing that the branch's commands wrote
//! chooses a program or a setting.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use execd_proto::text::{quote, show_line};
use execd_proto::{Code, Error, Result};
use execd_tree::errors::os_error;
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use super::Git;
use super::refs::object_id;
use super::sides::{MAX_BYTES, too_large};
use crate::git::read_start;

/// For all the git commands of one repository's merge.
pub(in crate::committer) const TIMEOUT: Duration = Duration::from_secs(300);
const STDERR_BYTES: u64 = 1000;

/// The caches in an object store are not read, since they could lie about it.
const CONFIG: &str = "[core]\nrepositoryformatversion = 1\ncommitGraph = false\nmultiPackIndex = false\n\
    [pack]\nuseBitmaps = false\nwriteReverseIndex = false\n[merge]\nrenames = false\ndirectoryRenames = false\n";

pub(super) struct Scratch {
    dir: TempDir,
    search_path: String,
    deadline: Instant,
    /// A partial clone lacks objects by design.
    pub is_partial: bool,
}

/// How a git command ended.
pub(super) struct Answer {
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    stderr: String,
}

impl Answer {
    pub fn is_ok(&self) -> bool {
        self.code == Some(0)
    }

    pub fn output(self) -> Result<Vec<u8>> {
        if self.is_ok() {
            return Ok(self.stdout);
        }
        let message = format_args!("git failed: {}", show_line(self.stderr.trim()));
        Err(Error::new(Code::Io, message, "Set right what git names; `git fsck` finds damage."))
    }

    /// The ids with which its lines start.
    pub fn ids(self) -> Result<Vec<String>> {
        let output = self.output()?;
        let lines = output.split(|byte| *byte == b'\n');
        Ok(lines.filter_map(|line| object_id(line.split(|byte| *byte == b' ').next()?)).collect())
    }

    pub fn id(self) -> Result<String> {
        self.ids()?.pop().ok_or_else(|| Error::internal("git printed no id"))
    }
}

pub(super) fn failed(error: io::Error) -> Error {
    os_error("prepare a repository in", &std::env::temp_dir(), error)
}

/// One to a line.
pub(super) fn listed(items: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<u8> {
    items.into_iter().flat_map(|it| [it.as_ref().as_bytes(), b"\n"].concat()).collect()
}

impl Scratch {
    /// `common` is the repository's git directory, `like` any id in it, and `shallow` its file of that name.
    pub fn new(git: &Git, common: &Path, like: &str, shallow: Option<&[u8]>) -> io::Result<Self> {
        let objects = common.join("objects");
        let (workspace, branch) = (git.in_workspace(&objects), git.in_branch(&objects));
        let mut packs = fs::read_dir(workspace.join("pack")).into_iter().flatten().flatten();
        let is_partial = packs.any(|it| it.path().extension().is_some_and(|it| it == "promisor"));
        let search_path = git.env.get("PATH").cloned().unwrap_or("/usr/bin:/bin".into());
        let this = Self { dir: TempDir::new()?, search_path, deadline: Instant::now() + TIMEOUT, is_partial };
        for dir in ["refs", "info", "branch"] {
            fs::create_dir(this.path(dir))?;
        }
        let format = if like.len() == 64 { "sha256" } else { "sha1" };
        fs::write(this.path("config"), format!("{CONFIG}[extensions]\nobjectFormat = {format}\n"))?;
        fs::write(this.path("HEAD"), "ref: refs/heads/none\n")?;
        shallow.map_or(Ok(()), |it| fs::write(this.path("shallow"), it))?;
        // The branch's store without its `info`, whose alternates could name any directory.
        let names = fs::read_dir(&branch).into_iter().flatten().flatten().map(|it| it.file_name());
        for name in names.filter(|it| it.len() == 2 || it == "pack") {
            symlink(branch.join(&name), this.path("branch").join(name))?;
        }
        this.make_store("objects", &[workspace, this.path("branch")])?;
        Ok(this)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Makes an empty object store, which also shows the objects of `others`.
    pub fn make_store(&self, name: &str, others: &[PathBuf]) -> io::Result<()> {
        fs::create_dir_all(self.path(name).join("pack"))?;
        fs::create_dir_all(self.path(name).join("info"))?;
        let others = others.iter().map(|it| quote(it.as_os_str().as_encoded_bytes()));
        fs::write(self.path(name).join("info/alternates"), listed(others))
    }

    /// `words` are split at spaces.
    pub fn command(&self, words: &str) -> Command {
        let mut git = Command::new("git");
        git.args(words.split(' ')).current_dir(self.dir.path()).env_clear().env("PATH", &self.search_path);
        git.env("GIT_DIR", self.dir.path()).env("HOME", self.dir.path());
        git.envs([("GIT_CONFIG_NOSYSTEM", "1"), ("GIT_ATTR_NOSYSTEM", "1")]);
        git
    }

    pub fn ask(&self, words: &str, input: &[u8]) -> Result<Answer> {
        self.run(&mut self.command(words), input)
    }

    pub fn run(&self, git: &mut Command, input: &[u8]) -> Result<Answer> {
        let mut stdout = Vec::new();
        let answer = self.run_into(git, input, MAX_BYTES, &mut stdout)?;
        Ok(Answer { stdout, ..answer })
    }

    /// The same, with fewer than `limit` bytes of output going to `stdout`.
    pub fn run_into(
        &self,
        git: &mut Command,
        input: &[u8],
        limit: u64,
        mut stdout: impl Write,
    ) -> Result<Answer> {
        // Files, so that git never waits on any pipe but the one that is read here.
        let (stdin, stderr) = (self.path("stdin"), self.path("stderr"));
        git.stdin(fs::write(&stdin, input).and_then(|()| File::open(stdin)).map_err(failed)?);
        git.stderr(File::create(&stderr).map_err(failed)?).stdout(Stdio::piped()).process_group(0);
        let mut child = git.spawn().map_err(|error| {
            let next = "Install git in /usr/bin, or commit only paths outside the git directory.";
            Error::new(Code::Unsupported, format_args!("cannot run git: {error}"), next)
        })?;
        let (group, pipe) = (Pid::from_child(&child), child.stdout.take());
        // An object store can hold a FIFO. The watchdog is joined before the wait, so the group's id is not reused.
        let (done, waiting) = mpsc::channel::<()>();
        let left = self.deadline.saturating_duration_since(Instant::now());
        let read = std::thread::scope(|scope| {
            scope.spawn(move || {
                if waiting.recv_timeout(left) == Err(RecvTimeoutError::Timeout) {
                    let _ = kill_process_group(group, Signal::KILL);
                }
            });
            let read = pipe.map_or(Ok(0), |it| io::copy(&mut it.take(limit), &mut stdout));
            drop(done);
            read
        });
        let status = child.wait().map_err(failed)?;
        if read.map_err(failed)? == limit {
            return Err(too_large());
        }
        if Instant::now() >= self.deadline {
            let message = format_args!("git took more than {} seconds", TIMEOUT.as_secs());
            return Err(Error::new(Code::Io, message, "Check the branch's repository with `git fsck`."));
        }
        let stderr = read_start(&stderr, rustix::fs::OFlags::empty(), STDERR_BYTES).unwrap_or_default();
        Ok(Answer {
            code: status.code(),
            stdout: Vec::new(),
            stderr: String::from_utf8_lossy(&stderr).into(),
        })
    }

    /// False also if either is missing.
    pub fn is_ancestor(&self, older: &str, newer: &str) -> Result<bool> {
        Ok(self.ask(&format!("merge-base --is-ancestor {older} {newer}"), b"")?.is_ok())
    }

    /// Stores the merge by line of two blobs, with their base between them. `None` if they conflict.
    pub fn merge_blobs(&self, ids: &[String; 3]) -> Result<Option<String>> {
        for (name, id) in ["ours", "base", "theirs"].into_iter().zip(ids) {
            let blob = self.ask(&format!("cat-file blob {id}"), b"")?;
            if !blob.is_ok() {
                return Ok(None);
            }
            fs::write(self.path(name), blob.stdout).map_err(failed)?;
        }
        let merged = self.ask("merge-file --stdout --quiet ours base theirs", b"")?;
        merged.is_ok().then(|| self.ask("hash-object -w --stdin", &merged.stdout)?.id()).transpose()
    }
}
