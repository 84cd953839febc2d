//! Structured views of the git repository. Git defines each answer; libgit2 gives it where it is sure to agree.
//! Both run as commands do, and what they print is read by one parser.

mod compatible;
mod engine;
mod libgit2;
mod parse;
mod query;

use std::ffi::OsString;
use std::sync::Arc;

use bytes::Bytes;
use execd_proto::*;
use execd_tree::data::hash64;
use tokio::sync::Semaphore;

pub use self::libgit2::worker;
use self::query::{Query, View};
use crate::context::blocking;
use crate::paging::{CursorCache, bad_cursor};
use crate::process::Commands;

pub(crate) const LIMITS: &[(&str, u64)] = &[
    ("repo_answer_bytes", engine::MAX_OUTPUT as u64),
    ("repo_timeout_ms", engine::TIMEOUT.as_millis() as u64),
    ("repo_entries", parse::MAX_ENTRIES as u64),
    ("repo_message_bytes", parse::MAX_MESSAGE as u64),
    ("repo_commits", query::MAX_COMMITS as u64),
];

/// Answers that are worked out at once, and answers that are kept for their later pages.
const ANSWERS: usize = 4;

pub(crate) struct Repo {
    commands: Arc<Commands>,
    /// How the worker's command line starts.
    worker: Option<Vec<OsString>>,
    working: Semaphore,
    /// The pages of long answers, by fingerprint.
    kept: CursorCache<Vec<Outcome>>,
}

impl Repo {
    pub fn new(commands: Arc<Commands>, worker: Option<Vec<OsString>>) -> Self {
        Self { commands, worker, working: Semaphore::new(ANSWERS), kept: CursorCache::new(ANSWERS) }
    }
}

#[derive(prost::Message)]
struct Cursor {
    /// A hash of the request and of all that it printed.
    #[prost(fixed64, tag = 1)]
    fingerprint: u64,
    #[prost(uint32, tag = 2)]
    page: u32,
}

pub(crate) async fn status(repo: Arc<Repo>, mut request: RepoStatus) -> Result<RepoStatusResult> {
    let (page, cursor) = page(repo, std::mem::take(&mut request.cursor), request.into()).await?;
    Ok(RepoStatusResult { cursor, ..RepoStatus::unwrap(page)? })
}

pub(crate) async fn diff(repo: Arc<Repo>, mut request: RepoDiff) -> Result<RepoDiffResult> {
    let (page, cursor) = page(repo, std::mem::take(&mut request.cursor), request.into()).await?;
    Ok(RepoDiffResult { cursor, ..RepoDiff::unwrap(page)? })
}

pub(crate) async fn log(repo: Arc<Repo>, mut request: RepoLog) -> Result<RepoLogResult> {
    let (page, cursor) = page(repo, std::mem::take(&mut request.cursor), request.into()).await?;
    Ok(RepoLogResult { cursor, ..RepoLog::unwrap(page)? })
}

/// The page at a cursor, and the cursor after it.
async fn page(repo: Arc<Repo>, cursor: Bytes, action: Action) -> Result<(Outcome, Bytes)> {
    let (kept, name) = (&repo.kept, action.name());
    let Cursor { fingerprint: wanted, page: number } = Cursor::decode(cursor).map_err(|_| bad_cursor())?;
    let (fingerprint, pages) = match kept.take(wanted) {
        Some(pages) => (wanted, pages),
        None => answer(&repo, action).await?,
    };
    if number > 0 && fingerprint != wanted {
        let next = "Send it again without a cursor.";
        return Err(Error::new(Code::Conflict, "the repository has changed since the first page", next));
    }
    let page = pages.get(number as usize).filter(|page| page.answers() == Some(name));
    let page = page.ok_or_else(bad_cursor)?.clone();
    if number as usize + 1 == pages.len() {
        return Ok((page, Bytes::new()));
    }
    kept.put(fingerprint, pages);
    Ok((page, Cursor { fingerprint, page: number + 1 }.encode_to_vec().into()))
}

/// All the pages of an answer, and its fingerprint.
async fn answer(repo: &Arc<Repo>, action: Action) -> Result<(u64, Vec<Outcome>)> {
    let query = Query::new(&action)?;
    let path_rules = repo.commands.root.path_rules.clone();
    path_rules.check(".git".as_ref())?;
    query.paths.iter().try_for_each(|path| path_rules.check(path))?;
    let request = Bytes::from(Request { action: Some(action), ..Request::default() }.encode_to_vec());
    let _turn = repo.working.acquire().await;
    let (output, truncated) = engine::ask(repo, &query, request.clone()).await?;
    blocking(move || {
        let pages = match query.view {
            View::Status => parse::status(&path_rules, &output, truncated),
            View::Diff { stat_only, .. } => parse::diff(&path_rules, &output, truncated, stat_only),
            View::Log { limit, .. } => parse::log(&output, truncated, limit as usize),
        };
        Ok((hash64(&[&request, &output]), pages))
    })
    .await
}
