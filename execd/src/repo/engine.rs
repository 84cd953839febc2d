//! Asking the worker, and then git.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use execd_proto::ending::How;
use execd_proto::{Code, Error, Result};
use rustix::io::Errno;

use super::libgit2::WORKER_FLAG;
use super::parse::fields;
use super::question::{GIT, Question, View};
use crate::files::path::as_path;
use crate::files::root::Meta;
use crate::process::{Env, Finished, Unlisted, git_environment};
use crate::workspace::Workspace;

pub(super) const MAX_OUTPUT: usize = 32 << 20;
pub(super) const TIMEOUT: Duration = Duration::from_secs(60);
/// After this long git is asked instead.
const WORKER_TIMEOUT: Duration = Duration::from_secs(5);

/// Git's output for a question, and whether its end is missing. `request` is the same question, encoded.
pub(super) async fn ask(workspace: &Workspace, question: &Question, request: Bytes) -> Result<(Bytes, bool)> {
    if Meta::at(&workspace.files.root, ".git".as_ref()) == Err(Errno::NOENT) {
        return Err(no_repository());
    }
    let mut env = git_environment(workspace)?;
    // Git's complaints are read below.
    env.insert("LC_ALL".into(), "C".into());
    let (path_rules, mut command) = (&workspace.files.root.path_rules, question.git_command());
    if !path_rules.hides_any() {
        if let Some(output) = ask_worker(workspace, env.clone(), request).await {
            return Ok((output.into(), false));
        }
    } else if matches!(question.view, View::Diff { staged: false, to: None, .. }) {
        // Git gives up on the whole diff at a tracked file that it cannot read.
        let tracked = GIT.split_whitespace().chain(["ls-files", "-z"]).map(OsString::from).collect();
        let (tracked, _) = ask_git(workspace, question, tracked, env.clone()).await?;
        let hidden = fields(&tracked)
            .filter_map(|path| as_path(path).ancestors().filter(|it| path_rules.hides(it)).last());
        let exclude = |path: &Path| [":(exclude,literal)".as_ref(), path.as_os_str()].into_iter().collect();
        command.extend(hidden.map(exclude).collect::<BTreeSet<OsString>>());
    }
    ask_git(workspace, question, command, env).await
}

async fn ask_git(
    workspace: &Workspace,
    question: &Question,
    command: Vec<OsString>,
    env: Env,
) -> Result<(Bytes, bool)> {
    let mut git = Unlisted::start(workspace, command, env, Bytes::new(), TIMEOUT)?;
    let mut output = Vec::new();
    while let Some(part) = git.read().await? {
        output.extend_from_slice(&part);
        if output.len() > MAX_OUTPUT {
            output.truncate(MAX_OUTPUT);
            return Ok((output.into(), true));
        }
    }
    let Finished { how, stderr } = git.finish().await?;
    match how {
        Some(How::ExitCode(0)) => Ok((output.into(), false)),
        Some(How::NotStarted(why)) => {
            Err(Error::new(Code::Unsupported, why.message, "Ask the operator to install git."))
        }
        Some(How::TimedOut(_)) => {
            let message = format_args!("git gave no answer in {} s", TIMEOUT.as_secs());
            Err(Error::new(Code::Io, message, "Name fewer paths, or run git as a command."))
        }
        _ if stderr.is_empty() => failed(question, "it ended without an answer"),
        _ => failed(question, stderr.trim()),
    }
}

/// The worker's whole answer, if there is a worker and it gives one.
async fn ask_worker(workspace: &Workspace, env: Env, request: Bytes) -> Option<Vec<u8>> {
    let argv = [workspace.repo.worker.as_ref()?.as_os_str(), OsStr::new(WORKER_FLAG)];
    let worker = Unlisted::start(workspace, argv, env, request, WORKER_TIMEOUT).ok()?;
    let (output, finished) = worker.collect(MAX_OUTPUT).await.ok()??;
    (finished.how == Some(How::ExitCode(0))).then_some(output)
}

/// What git's complaint means to the caller.
fn failed(question: &Question, stderr: &str) -> Result<(Bytes, bool)> {
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| stderr.contains(phrase));
    if matches!(question.view, View::Log { .. }) && says(&["does not have any commits yet"]) {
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
