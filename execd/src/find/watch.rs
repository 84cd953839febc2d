//! The `watch` action. Nothing runs between requests: the kernel queues events until a caller asks.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use execd_proto::{Code, Error, MAX_PAYLOAD, Message, Result, Watch, WatchChange, WatchResult, text};
use rustix::io::Errno;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{Instant, sleep, timeout_at};

use super::Finder;
use super::filter::{Filter, Omit};
use super::mirror::Mirror;
use super::page::{self, unreachable};
use super::skipped::SkipCounts;
use super::walk::MAX_PATH;
use crate::context::blocking;
use crate::inotify::Inotify;
use crate::paging::{bad_cursor, framed};
use crate::sys;

pub(super) const MAX_WATCHES: usize = 16;
/// Shorter than the cache's idle time, so that no watch expires while it is waited on.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(30);
/// The pause after a first event, for the rest of its burst.
const DEBOUNCE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, prost::Message)]
struct Cursor {
    #[prost(fixed64, tag = 1)]
    watch: u64,
    /// How many replies with changes came before.
    #[prost(uint64, tag = 2)]
    replies: u64,
}

pub(super) struct Shared {
    /// The request that started it, without cursor and wait.
    scope: Watch,
    events: AsyncFd<OwnedFd>,
    state: Arc<Mutex<State>>,
}

struct State {
    mirror: Mirror,
    cursor: Cursor,
    /// The latest reply with changes, kept for a caller that repeats the previous cursor.
    latest: WatchResult,
}

pub(crate) async fn watch(finder: Arc<Finder>, request: Watch) -> Result<WatchResult> {
    let _slot = finder.waiting.try_acquire().map_err(|_| {
        let message = format_args!("{MAX_WATCHES} watches are already being waited on");
        Error::new(Code::Busy, message, "Ask again when one has answered, or watch a common parent.")
    })?;
    let scope = Watch { cursor: Bytes::new(), wait_ms: 0, ..request.clone() };
    if request.cursor.is_empty() {
        return begin(&finder, scope).await;
    }
    let cursor = Cursor::decode(request.cursor).map_err(|_| bad_cursor())?;
    if let Some(shared) = finder.watches.take(cursor.watch) {
        finder.watches.put(cursor.watch, shared.clone());
        if shared.scope != scope {
            return Err(bad_cursor());
        }
        let deadline = Instant::now() + Duration::from_millis(request.wait_ms.into()).min(MAX_WAIT);
        if let Some(report) = wait(&finder, &shared, cursor, deadline).await {
            return Ok(report);
        }
        finder.watches.take(cursor.watch);
    }
    Ok(WatchResult { lost: true, ..begin(&finder, scope).await? })
}

async fn begin(finder: &Arc<Finder>, scope: Watch) -> Result<WatchResult> {
    let _turn = finder.walking.acquire().await;
    let finder = finder.clone();
    blocking(move || {
        let mut filter = Filter::new(&scope.globs, Omit::unless(scope.include_ignored), &finder.root)?;
        let mut skips = SkipCounts::default();
        let start = page::start(&finder, &scope.path, &mut filter, &mut skips)?;
        let refused = |errno| refusal(&scope.path, errno);
        let inotify = Inotify::new().map_err(refused)?;
        let events = rustix::io::fcntl_dupfd_cloexec(&inotify.0, 0).map_err(refused)?;
        let events = sys::register(events, Interest::READABLE).map_err(Error::internal)?;
        let mut mirror = Mirror::new(inotify, start, filter, skips).map_err(refused)?;
        let cursor = Cursor { watch: rand::random(), replies: 0 };
        let skipped = std::mem::take(&mut mirror.skips).report();
        let state = Arc::new(Mutex::new(State { mirror, cursor, latest: WatchResult::default() }));
        finder.watches.put(cursor.watch, Arc::new(Shared { scope, events, state }));
        Ok(WatchResult { skipped, ..quiet(cursor) })
    })
    .await
}

fn refusal(path: &str, errno: Errno) -> Error {
    match errno {
        Errno::NOSPC => {
            let next = "Watch a subdirectory, or exclude large ones with globs.";
            Error::new(Code::TooLarge, "there are too many files or directories to watch", next)
        }
        Errno::MFILE | Errno::NFILE => {
            Error::new(Code::Busy, "the system allows no more watches", "Ask again in a minute.")
        }
        Errno::NOENT | Errno::NOSYS => {
            Error::new(Code::Unsupported, "watching needs inotify and /proc", "List the directory instead.")
        }
        _ => unreachable(path, errno),
    }
}

fn quiet(cursor: Cursor) -> WatchResult {
    WatchResult { cursor: cursor.encode_to_vec().into(), ..WatchResult::default() }
}

/// What follows the cursor, or `None` if that can no longer be known.
async fn wait(
    finder: &Arc<Finder>,
    shared: &Shared,
    cursor: Cursor,
    deadline: Instant,
) -> Option<WatchResult> {
    let Ok(mut state) = timeout_at(deadline, shared.state.clone().lock_owned()).await else {
        return Some(quiet(cursor));
    };
    match state.cursor.replies.checked_sub(cursor.replies)? {
        0 => {}
        1 => return Some(state.latest.clone()),
        _ => return None,
    }
    loop {
        let report;
        (state, report) = poll(finder, state).await?;
        if report.is_some() || Instant::now() >= deadline {
            return report.or(Some(quiet(cursor)));
        }
        match timeout_at(deadline, shared.events.readable()).await {
            Ok(ready) => ready.ok()?.clear_ready(),
            Err(_) => continue,
        }
        sleep(DEBOUNCE).await;
    }
}

async fn poll(finder: &Arc<Finder>, mut state: Locked) -> Option<(Locked, Option<WatchResult>)> {
    let _turn = finder.walking.acquire().await;
    let finder = finder.clone();
    let polled = blocking(move || Ok(state.report(&finder).map(|report| (state, report))));
    polled.await.ok()?.ok()
}

type Locked = OwnedMutexGuard<State>;

impl State {
    fn report(&mut self, finder: &Finder) -> rustix::io::Result<Option<WatchResult>> {
        // New events stay with the kernel until the old ones are sent, which bounds what is held here.
        if !self.mirror.has_backlog() {
            // After a failure, skipping two replies makes every outstanding cursor stale.
            self.mirror.update(&finder.root).inspect_err(|_| self.cursor.replies += 2)?;
        }
        // Quoting can make a path four times as long.
        let (mut changes, mut bytes) = (Vec::new(), 4 * MAX_PATH);
        while bytes < MAX_PAYLOAD
            && let Some((path, event, directory)) = self.mirror.next_change()
        {
            let change = WatchChange { path: text::encode_path(&path), event: event.into(), directory };
            bytes += framed(&change);
            changes.push(change);
        }
        let skipped = std::mem::take(&mut self.mirror.skips).report();
        if changes.is_empty() && skipped.is_empty() {
            return Ok(None);
        }
        self.cursor.replies += 1;
        self.latest = WatchResult { changes, skipped, ..quiet(self.cursor) };
        Ok(Some(self.latest.clone()))
    }
}
