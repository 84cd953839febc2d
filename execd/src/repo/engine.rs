//! Runs a query: in the libgit2 worker if that accepts it, and otherwise with git.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use execd_proto::ending::How;
use execd_proto::{Code, Error, Result};
use execd_tree::Meta;
use execd_tree::path::as_path;
use rustix::io::Errno;

use super::Repo;
use super::libgit2::WORKER_FLAG;
use super::parse::fields;
use super::query::{GIT, Query, View};
use crate::context::blocking;
use crate::git;
use crate::git::stand_in::{self, IndexCopy};
use crate::process::{Env, Helper, git_environment};

pub(super) const MAX_OUTPUT: usize = 32 << 20;
pub(super) const TIMEOUT: Duration = Duration::from_secs(60);
/// After this long git is asked instead.
const WORKER_TIMEOUT: Duration = Duration::from_secs(5);
/// With a larger index git is the faster, as it looks at the files on several threads.
const WORKER_INDEX_BYTES: u64 = 64 << 10;

/// Git's output for a query, and whether it was truncated. `request` is the same query, encoded for the worker.
pub(super) async fn ask(repo: &Repo, query: &Query, request: Bytes) -> Result<(Bytes, bool)> {
    if Meta::at(&repo.commands.root, ".git".as_ref()) == Err(Errno::NOENT) {
        return Err(no_repository());
    }
    let mut env = git_environment(&repo.commands)?;
    // Git's complaints are read below.
    env.insert("LC_ALL".into(), "C".into());
    let (path_rules, mut command) = (&repo.commands.root.path_rules, query.git_command());
    let index = git::index_path(&repo.commands.monitor.path);
    let looks_at_files = matches!(query.view, View::Status | View::Diff { staged: false, to: None, .. });
    let is_large = looks_at_files && index.metadata().is_ok_and(|it| it.len() > WORKER_INDEX_BYTES);
    let root = repo.commands.root.clone();
    let own_index = match looks_at_files && stand_in::is_in_use() {
        true => blocking(move || Ok(IndexCopy::new(&root, &index))).await?,
        false => None,
    };
    env.extend(own_index.iter().map(|it| ("GIT_INDEX_FILE".into(), it.0.display().to_string())));
    if !path_rules.hides_any() {
        if !is_large
            && own_index.is_none()
            && let Some(output) = ask_worker(repo, env.clone(), request).await
        {
            return Ok((output.into(), false));
        }
    } else if matches!(query.view, View::Diff { staged: false, to: None, .. }) {
        // Git gives up on the whole diff at a tracked file that it cannot read.
        let tracked = GIT.split_whitespace().chain(["ls-files", "-z"]).map(OsString::from).collect();
        let (tracked, _) = ask_git(repo, query, tracked, env.clone()).await?;
        let hidden = fields(&tracked)
            .filter_map(|path| as_path(path).ancestors().filter(|it| path_rules.hides(it)).last());
        let exclude = |path: &Path| [":(exclude,literal)".as_ref(), path.as_os_str()].into_iter().collect();
        command.extend(hidden.map(exclude).collect::<BTreeSet<OsString>>());
    }
    ask_git(repo, query, command, env).await
}

async fn ask_git(repo: &Repo, query: &Query, command: Vec<OsString>, env: Env) -> Result<(Bytes, bool)> {
    let mut git = Helper::start(&repo.commands, command, env, Bytes::new(), TIMEOUT)?;
    let mut output = Vec::new();
    while let Some(part) = git.read().await? {
        output.extend_from_slice(&part);
        if output.len() > MAX_OUTPUT {
            output.truncate(MAX_OUTPUT);
            return Ok((output.into(), true));
        }
    }
    let (how, stderr) = git.finish().await?;
    match how {
        Some(How::ExitCode(0)) => Ok((output.into(), false)),
        Some(How::NotStarted(why)) => {
            Err(Error::new(Code::Unsupported, why.message, "Ask the operator to install git."))
        }
        Some(How::TimedOut(_)) => {
            let message = format_args!("git gave no answer in {} s", TIMEOUT.as_secs());
            Err(Error::new(Code::Io, message, "Name fewer paths, or run git as a command."))
        }
        _ if stderr.is_empty() => failed(query, "it ended without an answer"),
        _ => failed(query, stderr.trim()),
    }
}

/// The worker's whole answer, if there is a worker and it gives one.
async fn ask_worker(repo: &Repo, env: Env, request: Bytes) -> Option<Vec<u8>> {
    let argv = repo.worker.as_ref()?.iter().map(|it| &**it).chain([OsStr::new(WORKER_FLAG)]);
    let worker = Helper::start(&repo.commands, argv, env, request, WORKER_TIMEOUT).ok()?;
    worker.output(MAX_OUTPUT).await
}

/// What git's complaint means to the caller.
fn failed(query: &Query, stderr: &str) -> Result<(Bytes, bool)> {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| stderr.contains(phrase));
    if matches!(query.view, View::Log { .. }) && says(&["does not have any commits yet"]) {
        Ok((Bytes::new(), false))
    } else if says(&["not a git repository", "git diff --no-index"]) {
        Err(no_repository())
    } else if says(&["bad revision", "bad object", "unknown revision", "Invalid revision range"]) {
        let next = "Name a branch, a tag or a commit that the log shows.";
        Err(Error::new(Code::NotFound, format_args!("git: {stderr}"), next))
    } else {
        let next = "Run `git status` to see what is wrong with the repository.";
        Err(Error::new(Code::Io, format_args!("git: {stderr}"), next))
    }
}

fn no_repository() -> Error {
    let next = "Run `git init`, or use the repository's top directory as the workspace.";
    Error::new(Code::NotFound, "the workspace's root is not a git repository", next)
}
