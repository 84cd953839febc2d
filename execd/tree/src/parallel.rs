//! Spreads work on many files across threads.

use std::num::NonZero;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread;

static THREADS: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get).min(8));
/// Adjacent items go to one thread: they tend to share a directory, and would contend for its lock.
const BATCH: usize = 128;

/// Locks a mutex whose data stays valid even if a holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` on this thread and `help` on one more thread for each other core, and returns all their results.
pub fn with_workers<T: Send>(help: impl Fn() -> T + Sync, work: impl FnOnce() -> T) -> Vec<T> {
    thread::scope(|scope| {
        // If a thread cannot be started, the others do its share.
        let helpers = (1..*THREADS).filter_map(|_| thread::Builder::new().spawn_scoped(scope, &help).ok());
        let helpers: Vec<_> = helpers.collect();
        let join = |helper: thread::ScopedJoinHandle<T>| {
            helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        [work()].into_iter().chain(helpers.into_iter().map(join)).collect()
    })
}

/// Passes all of `items` to `work` in batches, on several threads if there are many. Stops at the first error.
pub fn in_batches<T: Send, E: Send>(
    items: &mut [T],
    work: impl Fn(&mut [T]) -> Result<(), E> + Sync,
) -> Result<(), E> {
    if items.len() <= BATCH {
        return work(items);
    }
    let batches = Mutex::new(items.chunks_mut(BATCH));
    let drain = || {
        let mut mine = std::iter::from_fn(|| lock(&batches).next());
        mine.try_for_each(&work).inspect_err(|_| lock(&batches).by_ref().for_each(drop))
    };
    with_workers(drain, drain).into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_is_worked_on_once_and_a_failure_is_told() {
        for length in [0, BATCH, BATCH + 1, 50 * BATCH + 7] {
            let mut items: Vec<_> = (0..length).collect();
            let raise = |batch: &mut [usize]| {
                batch.iter_mut().for_each(|item| *item += 1);
                Ok::<_, ()>(())
            };
            assert_eq!(in_batches(&mut items, raise), Ok(()));
            assert!(items.iter().copied().eq(1..=length));
            let refuse_last = |batch: &mut [usize]| if batch.contains(&length) { Err(()) } else { Ok(()) };
            assert_eq!(in_batches(&mut items, refuse_last).is_err(), length > 0);
        }
    }
}
