//! What all answers that come in pages share.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use execd_proto::{Error, Message};
use execd_tree::parallel::lock;
use tokio::time::{Instant, sleep_until};

/// How long a cached item is kept after its last use.
pub(crate) const IDLE: Duration = Duration::from_secs(60);

/// The most that a message takes as an item of a page, with its tag and length.
pub(crate) fn framed(message: &impl Message) -> usize {
    message.encoded_len() + 4
}

pub(crate) fn bad_cursor() -> Error {
    Error::invalid("the cursor does not belong to this request", "Send it again without a cursor.")
}

/// Keeps state between the pages of an answer. Callers never say that they are done, so it is bounded and its items
/// expire. An empty cache has no timer.
pub(crate) struct CursorCache<T> {
    capacity: usize,
    idle: Duration,
    state: Arc<Mutex<State<T>>>,
}

struct State<T> {
    /// Each with its key and expiry, soonest first.
    items: VecDeque<(u64, Instant, T)>,
    swept: bool,
}

impl<T: Send + 'static> CursorCache<T> {
    pub fn new(capacity: usize) -> Self {
        let state = State { items: VecDeque::new(), swept: false };
        Self { capacity, idle: IDLE, state: Arc::new(Mutex::new(state)) }
    }

    /// Keeps `item`, in place of the oldest if there is no room.
    pub fn put(&self, key: u64, item: T) {
        let mut state = lock(&self.state);
        state.items.retain(|(other, ..)| *other != key);
        if state.items.len() == self.capacity {
            state.items.pop_front();
        }
        state.items.push_back((key, Instant::now() + self.idle, item));
        if !std::mem::replace(&mut state.swept, true) {
            tokio::spawn(sweep(Arc::downgrade(&self.state)));
        }
    }

    pub fn take(&self, key: u64) -> Option<T> {
        let mut state = lock(&self.state);
        let at = state.items.iter().position(|(other, ..)| *other == key)?;
        state.items.remove(at).map(|(.., item)| item)
    }
}

async fn sweep<T>(state: Weak<Mutex<State<T>>>) {
    let expire = |state: Arc<Mutex<State<T>>>| {
        let (mut state, now) = (lock(&state), Instant::now());
        state.items.retain(|(_, expiry, _)| *expiry > now);
        state.swept = !state.items.is_empty();
        state.items.front().map(|(_, expiry, _)| *expiry)
    };
    while let Some(next) = state.upgrade().and_then(expire) {
        sleep_until(next).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_oldest_gives_way() {
        let cache = CursorCache::new(2);
        (1..=3).for_each(|key| cache.put(key, key));
        assert_eq!([1, 2, 3, 3].map(|key| cache.take(key)), [None, Some(2), Some(3), None]);
    }

    #[tokio::test]
    async fn what_nobody_asks_for_is_dropped_and_leaves_no_timer() {
        let cache = CursorCache { idle: Duration::from_millis(1), ..CursorCache::new(2) };
        for _ in 0..2 {
            let (kept, dropped) = tokio::sync::oneshot::channel::<()>();
            cache.put(1, kept);
            dropped.await.unwrap_err();
            assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
        }
    }
}
