//! Pages of a walk. A cursor holds all that is needed to resume, so it survives a restart of execd. The cache beside it
//! only saves time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use execd_proto::{Code, Error, MAX_PAYLOAD, Message, Result, Skipped, text};
use execd_tree::Follow;
use execd_tree::errors::{NOT_SHOWN, WithErrno, os_error};
use execd_tree::path::decode_any;
use rustix::io::Errno;

use super::Finder;
use super::filter::{Filter, Omit};
use super::grep::Position;
use super::skipped::SkipCounts;
use super::walk::{MAX_DEPTH, MAX_PATH, Start, Walk};
use crate::context::blocking;
use crate::paging::{bad_cursor, framed};

/// A page ends after this long, full or not, so that no work goes on for a caller who has left.
const PAGE_TIME: Duration = Duration::from_secs(2);

/// The first thing that has not been sent.
#[derive(prost::Message)]
pub(super) struct Cursor {
    #[prost(bytes = "vec", tag = 1)]
    pub path: Vec<u8>,
    #[prost(message, required, tag = 2)]
    pub position: Position,
    #[prost(fixed64, tag = 3)]
    cached: u64,
}

/// What a request asks to have walked.
pub(super) struct Scope {
    pub path: String,
    pub globs: Vec<String>,
    pub omit: Omit,
    pub recursive: bool,
    pub cursor: Bytes,
}

/// The room and time left for a page, and what it has skipped.
pub(super) struct Page {
    room: usize,
    deadline: Instant,
    pub skips: SkipCounts,
    pub next: Option<Cursor>,
}

impl Page {
    /// Takes the room for a message, if there is enough.
    pub fn fits(&mut self, message: &impl Message) -> bool {
        self.room.checked_sub(framed(message)).inspect(|left| self.room = *left).is_some()
    }

    pub fn is_late(&self) -> bool {
        Instant::now() > self.deadline
    }

    /// Ends the page before this position in `path`.
    pub fn end_at(&mut self, path: Vec<u8>, position: Position) {
        self.next = Some(Cursor { path, position, cached: rand::random() });
    }
}

/// Fills one page on another thread, and gives it with its skips and its cursor.
pub(super) async fn fill<T: Send + 'static>(
    finder: Arc<Finder>,
    scope: Scope,
    fill: impl FnOnce(&mut Walk, &Cursor, &mut Page) -> Result<T> + Send + 'static,
) -> Result<(T, Vec<Skipped>, Bytes)> {
    let _turn = finder.walking.acquire().await;
    let finder = finder.clone();
    blocking(move || {
        let cache = &finder.cached;
        let cursor = Cursor::decode(scope.cursor.clone()).map_err(|_| bad_cursor())?;
        let mut filter = Filter::new(&scope.globs, scope.omit, &finder.root)?;
        let mut skips = SkipCounts::default();
        let start = start(&finder, &scope.path, &mut filter, &mut skips)?;
        let mut from = &[][..];
        if !scope.cursor.is_empty() {
            from = cursor.path.strip_prefix(&start.dir.path[..]).ok_or_else(bad_cursor)?;
            skips = SkipCounts::default();
        }
        let cached = cache.take(cursor.cached).unwrap_or_default();
        let mut walk = Walk::new(start, &filter, scope.recursive, from, cached)
            .map_err(|it| unreachable(&scope.path, it))?;
        let mut page = Page { room: MAX_PAYLOAD, deadline: Instant::now() + PAGE_TIME, skips, next: None };
        let found = fill(&mut walk, &cursor, &mut page)?;
        let next = page.next.map(|next| {
            cache.put(next.cached, walk.into_names());
            next.encode_to_vec().into()
        });
        Ok((found, page.skips.report(), next.unwrap_or_default()))
    })
    .await
}

/// Resolves a request's path, and opens it for a walk.
pub(super) fn start(
    finder: &Finder,
    path: &str,
    filter: &mut Filter,
    skips: &mut SkipCounts,
) -> Result<Start> {
    let root = &finder.root;
    let real = root.resolve(&decode_any(path)?, Follow::All)?.path;
    filter.top = real.into_os_string().into_encoded_bytes();
    Start::open(&filter.top, filter, skips).map_err(|errno| unreachable(path, errno))
}

/// Why the path that a request names cannot be walked.
pub(super) fn unreachable(path: &str, errno: Errno) -> Error {
    let shown = text::show_path(if path.is_empty() { "." } else { path });
    let (code, why, next) = match errno {
        Errno::NOENT if path.starts_with('/') => (Code::NotFound, "it does not exist".into(), NOT_SHOWN),
        Errno::NOENT | Errno::NOTDIR | Errno::LOOP => {
            (Code::NotFound, "it does not exist".into(), "List its parent to see what is there.")
        }
        Errno::ACCESS => (Code::Denied, "permission denied".into(), "Change its mode, or name another path."),
        Errno::NAMETOOLONG => {
            let why = format!("it is over {MAX_DEPTH} directories deep or {MAX_PATH} bytes long");
            (Code::TooLarge, why, "Run `find` to look inside.")
        }
        Errno::MFILE | Errno::NFILE | Errno::NOMEM => return os_error("read", path.as_ref(), errno),
        _ => (Code::Io, errno.to_string(), "Try again, or name another path."),
    };
    Error::new(code, format_args!("cannot read {shown}: {why}"), next)
        .with_detail("path", path)
        .with_errno(errno)
}
