//! A checked request, and the git command that defines its answer.

use std::ffi::OsString;
use std::path::{Component, PathBuf};

use execd_proto::{Action, Code, Error, RepoDiff, RepoLog, Result};
use execd_tree::errors::leads_outside;
use execd_tree::path::decode;

pub(super) const MAX_COMMITS: u32 = 10_000;
const USUAL_COMMITS: u32 = 20;
const USUAL_CONTEXT: u32 = 3;
/// Enough for any whole file, and clear of overflow in git.
const MAX_CONTEXT: u32 = 1 << 28;

/// How every command line starts.
pub(super) const GIT: &str = "git --no-optional-locks --work-tree=. -c core.fsmonitor=false -c core.quotePath=true \
    -c diff.autoRefreshIndex=false -c diff.suppressBlankEmpty=false ";

/// Each commit as these fields, each ended by NUL.
const LOG_FORMAT: &str = "--format=%H%x00%P%x00%an%x00%ae%x00%ad%x00%cn%x00%ce%x00%cd%x00%B";

pub(super) struct Query {
    pub view: View,
    /// Empty for the whole repository.
    pub paths: Vec<PathBuf>,
}

/// For a `Log`, one commit over `limit` is asked for, to learn whether there are more.
pub(super) enum View {
    Status,
    Diff { staged: bool, from: Option<String>, to: Option<String>, context: u32, stat_only: bool },
    Log { revision: Option<String>, skip: u32, limit: u32 },
}

impl Query {
    pub fn new(action: &Action) -> Result<Self> {
        let (view, paths) = match action {
            Action::RepoStatus(status) => (View::Status, &status.paths),
            Action::RepoDiff(diff) => (View::diff(diff)?, &diff.paths),
            Action::RepoLog(log) => (View::log(log)?, &log.paths),
            _ => return Err(Error::internal("this is no question about a repository")),
        };
        let mut paths = paths.iter().map(|path| normalize(path)).collect::<Result<Vec<_>>>()?;
        if paths.iter().any(|path| path.as_os_str().is_empty()) {
            paths.clear();
        }
        Ok(Self { view, paths })
    }

    /// The command line. It overrules each setting that would change the output's form, write the index, start
    /// a monitor or move the working tree.
    pub fn git_command(&self) -> Vec<OsString> {
        let mut words = String::from(GIT);
        words += &match &self.view {
            View::Status => {
                "status --porcelain=v2 -z --branch --ahead-behind --untracked-files=all --find-renames".into()
            }
            View::Diff { staged, context, from, to, .. } => {
                // Outside a repository, `git diff A B` compares any two files, so it never gets revisions. It is used
                // only for `--cached`, where it needs no HEAD. `--ours` gives a conflict a plain patch.
                let command = match (staged, from, to) {
                    (false, None, _) => "diff-files --ours",
                    (true, None, _) => "diff --cached",
                    (false, Some(_), None) => "diff-index",
                    (true, Some(_), None) => "diff-index --cached --ita-invisible-in-index",
                    (_, Some(_), Some(_)) => "diff-tree -r",
                };
                format!(
                    "{command} --patch --unified={context} --inter-hunk-context=0 --diff-algorithm=myers \
                     --indent-heuristic --find-renames --full-index --src-prefix=a/ --dst-prefix=b/ \
                     --no-color --no-ext-diff --no-textconv --submodule=short -O/dev/null"
                )
            }
            View::Log { skip, limit, .. } => format!(
                "log -z {LOG_FORMAT} --date=raw --encoding=UTF-8 --no-color --no-show-signature --no-follow \
                 --skip={skip} --max-count={}",
                limit + 1,
            ),
        };
        let words = words.split_whitespace().chain(self.revisions()).chain(["--"]).map(OsString::from);
        let literal = |path: &PathBuf| [":(literal)".as_ref(), path.as_os_str()].into_iter().collect();
        words.chain(self.paths.iter().map(literal)).collect()
    }

    fn revisions(&self) -> Vec<&str> {
        match &self.view {
            View::Status => Vec::new(),
            View::Diff { from, to, .. } => from.iter().chain(to).map(String::as_str).collect(),
            View::Log { revision, .. } => revision.as_deref().into_iter().collect(),
        }
    }
}

impl View {
    fn diff(diff: &RepoDiff) -> Result<Self> {
        let (from, to) = (revision(&diff.from)?, revision(&diff.to)?);
        if to.is_some() && (from.is_none() || diff.staged) {
            let next = "Give `from` and `to` to compare two revisions, or leave `to` out.";
            return Err(Error::invalid("`to` needs `from`, and cannot go with `staged`", next));
        }
        let context = diff.context.unwrap_or(USUAL_CONTEXT).min(MAX_CONTEXT);
        Ok(Self::Diff { staged: diff.staged, from, to, context, stat_only: diff.stat_only })
    }

    fn log(log: &RepoLog) -> Result<Self> {
        if log.limit > MAX_COMMITS {
            let message = format_args!("at most {MAX_COMMITS} commits are given at once");
            let next = "Ask for fewer, and reach the rest with `skip`.";
            return Err(Error::new(Code::TooLarge, message, next));
        }
        let limit = if log.limit == 0 { USUAL_COMMITS } else { log.limit };
        Ok(Self::Log { revision: revision(&log.revision)?, skip: log.skip.min(i32::MAX as u32), limit })
    }
}

fn revision(name: &str) -> Result<Option<String>> {
    if name.starts_with('-') || name.contains('\0') {
        let next = "Name a branch, a tag or a commit, such as `HEAD~1`.";
        return Err(Error::invalid(format_args!("{name:?} is not a revision"), next));
    }
    Ok((!name.is_empty()).then(|| name.into()))
}

/// A path as git records it. It need not exist, so no symlink is looked at.
fn normalize(wire: &str) -> Result<PathBuf> {
    let (given, mut plain) = (decode(wire)?, PathBuf::new());
    for part in given.components() {
        match part {
            Component::Normal(name) => plain.push(name),
            Component::ParentDir if !plain.pop() => return Err(leads_outside(&given)),
            _ => {}
        }
    }
    Ok(plain)
}
