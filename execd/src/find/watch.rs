//! The `watch` action. Nothing runs between requests: the kernel queues events until a caller asks.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use execd_proto::{Code, Error, MAX_PAYLOAD, Message, Result, Watch, WatchChange, WatchResult, text};
use rustix::fs::inotify::{self, CreateFlags};
use rustix::io::Errno;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{Instant, sleep, timeout_at};

use super::filter::{Filter, Omit};
use super::mirror::Mirror;
use super::page::{self, unreachable};
use super::skips::Skips;
use super::walk::MAX_PATH;
use crate::paging::{bad_cursor, framed};
use crate::sys;
use crate::workspace::{Context, Workspace, blocking};

pub(super) const MAX_WATCHES: usize = 16;
/// Shorter than a watch is kept, so that none expires while it is waited on.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(30);
/// The pause after a first event, for the rest of its burst.
const SETTLE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, prost::Message)]
struct Cursor {
    #[prost(fixed64, tag = 1)]
    watch: u64,
    /// How many replies with news came before.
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
    /// The latest news, for a caller who never got it.
    latest: WatchResult,
}

pub(crate) async fn watch(cx: Context, request: Watch) -> Result<WatchResult> {
    let finder = &cx.workspace.finder;
    let _slot = finder.waiting.try_acquire().map_err(|_| {
        let message = format_args!("{MAX_WATCHES} watches are already being waited on");
        Error::new(Code::Busy, message, "Ask again when one has answered, or watch a common parent.")
    })?;
    let scope = Watch { cursor: Bytes::new(), wait_ms: 0, ..request.clone() };
    if request.cursor.is_empty() {
        return begin(&cx, scope).await;
    }
    let cursor = Cursor::decode(request.cursor).map_err(|_| bad_cursor())?;
    if let Some(shared) = finder.watches.take(cursor.watch) {
        finder.watches.put(cursor.watch, shared.clone());
        if shared.scope != scope {
            return Err(bad_cursor());
        }
        let deadline = Instant::now() + Duration::from_millis(request.wait_ms.into()).min(MAX_WAIT);
        if let Some(news) = wait(&cx, &shared, cursor, deadline).await {
            return Ok(news);
        }
        finder.watches.take(cursor.watch);
    }
    Ok(WatchResult { lost: true, ..begin(&cx, scope).await? })
}

async fn begin(cx: &Context, scope: Watch) -> Result<WatchResult> {
    let _turn = cx.workspace.finder.walking.acquire().await;
    let workspace = cx.workspace.clone();
    blocking(move || {
        let path_rules = &workspace.files.root.path_rules;
        let filter = Filter::new(&scope.globs, Omit::unless(scope.include_ignored), path_rules)?;
        let mut skips = Skips::default();
        let start = page::start(&workspace, &scope.path, &filter, &mut skips)?;
        let refused = |errno| refusal(&scope.path, errno);
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(refused)?;
        let events = rustix::io::fcntl_dupfd_cloexec(&inotify, 0).map_err(refused)?;
        let events = sys::register(events, Interest::READABLE).map_err(Error::internal)?;
        let mut mirror = Mirror::new(inotify, start, filter, skips).map_err(refused)?;
        let cursor = Cursor { watch: rand::random(), replies: 0 };
        let skipped = std::mem::take(&mut mirror.skips).report();
        let state = Arc::new(Mutex::new(State { mirror, cursor, latest: WatchResult::default() }));
        workspace.finder.watches.put(cursor.watch, Arc::new(Shared { scope, events, state }));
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
async fn wait(cx: &Context, shared: &Shared, cursor: Cursor, deadline: Instant) -> Option<WatchResult> {
    let Ok(mut state) = timeout_at(deadline, shared.state.clone().lock_owned()).await else {
        return Some(quiet(cursor));
    };
    match state.cursor.replies.checked_sub(cursor.replies)? {
        0 => {}
        1 => return Some(state.latest.clone()),
        _ => return None,
    }
    loop {
        let news;
        (state, news) = poll(cx, state).await?;
        if news.is_some() || Instant::now() >= deadline {
            return news.or(Some(quiet(cursor)));
        }
        match timeout_at(deadline, shared.events.readable()).await {
            Ok(ready) => ready.ok()?.clear_ready(),
            Err(_) => continue,
        }
        sleep(SETTLE).await;
    }
}

async fn poll(cx: &Context, mut state: Locked) -> Option<(Locked, Option<WatchResult>)> {
    let _turn = cx.workspace.finder.walking.acquire().await;
    let workspace = cx.workspace.clone();
    let polled = blocking(move || Ok(state.news(&workspace).map(|news| (state, news))));
    polled.await.ok()?.ok()
}

type Locked = OwnedMutexGuard<State>;

impl State {
    fn news(&mut self, workspace: &Workspace) -> rustix::io::Result<Option<WatchResult>> {
        // New events stay with the kernel until the old ones are sent, which bounds what is held here.
        if !self.mirror.has_backlog() {
            // Whoever else waits with this cursor must not carry on from a mirror that failed.
            self.mirror.update(workspace.files.root.as_fd()).inspect_err(|_| self.cursor.replies += 2)?;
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
