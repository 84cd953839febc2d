//! Sharing work on many files among the machine's cores.

use std::num::NonZero;
use std::sync::{LazyLock, Mutex};
use std::thread;

use crate::lock;

static THREADS: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get).min(8));
/// Neighbours go to one thread, as they tend to share a directory and so its lock.
const BATCH: usize = 128;

/// Runs `help` on each other core while this thread runs `work`, and gives the results of all.
pub(crate) fn with_help<T: Send>(help: impl Fn() -> T + Sync, work: impl FnOnce() -> T) -> Vec<T> {
    thread::scope(|scope| {
        // A thread that cannot be had is done without.
        let helpers = (1..*THREADS).filter_map(|_| thread::Builder::new().spawn_scoped(scope, &help).ok());
        let helpers: Vec<_> = helpers.collect();
        let join = |helper: thread::ScopedJoinHandle<T>| {
            helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        [work()].into_iter().chain(helpers.into_iter().map(join)).collect()
    })
}

/// Hands all of `items` to `work`, a batch at a time, until it fails.
pub(crate) fn in_batches<T: Send, E: Send>(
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
    with_help(drain, drain).into_iter().collect()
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
