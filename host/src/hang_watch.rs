//! Noticing a process that hangs: it owes an answer, and for a long time none of its threads has run or asked to.
//!
//! That is so of one that is stopped, frozen or deadlocked. One that has much to do, or that a loaded machine keeps
//! waiting, is running or runnable. Whatever /proc does not tell counts as a sign of life.

use std::fs;
use std::time::Duration;

use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

/// How long a process may stand still. It is counted in looks, so time in which the host slept does not count.
pub(crate) const HANG_TIME: Duration = Duration::from_secs(60);
/// How long a process that may just have nothing to do is left in peace, before it is sent something to answer.
pub(crate) const PING_AFTER: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// A process with more is taken to be alive.
const MAX_THREADS: usize = 256;

pub(crate) struct HangWatch {
    pid: u32,
    /// It may be waiting for what it has started.
    with_children: bool,
    looks: Interval,
    last: Option<Marks>,
    still: Duration,
}

/// Sums that change whenever a thread has run and gone back to sleep.
#[derive(Clone, Copy, Default, PartialEq)]
struct Marks {
    /// Of the first thread, while it waits for events.
    event_loop: u64,
    work: u64,
}

impl HangWatch {
    pub fn new(pid: u32, with_children: bool) -> Self {
        let mut looks = interval_at(Instant::now() + LOOK_EVERY, LOOK_EVERY);
        looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self { pid, with_children, looks, last: None, still: Duration::ZERO }
    }

    /// Waits until it is time to look. A tick that came while nobody waited is passed over, so that a quick action
    /// pays for no look. Cancel safe.
    pub async fn due(&mut self) {
        while self.looks.tick().await.elapsed() > LOOK_EVERY / 2 {}
    }

    /// Says how long it has stood still. Once some work is overdue, it is no sign of life that the event loop wakes:
    /// the thread with that work may be deadlocked.
    pub fn look(&mut self, is_overdue: bool) -> Duration {
        let now = self.marks();
        let is_still = |(last, now): (Marks, Marks)| last == now || (is_overdue && last.work == now.work);
        self.still =
            if self.last.zip(now).is_some_and(is_still) { self.still + LOOK_EVERY } else { Duration::ZERO };
        self.last = now;
        self.still
    }

    /// Waits for `answer`. `None` if the process hangs first.
    pub async fn unless_hung<T>(&mut self, answer: impl Future<Output = T>) -> Option<T> {
        let hanging = async {
            self.due().await;
            while self.look(false) < HANG_TIME {
                self.due().await;
            }
        };
        tokio::select! {
            biased;
            answer = answer => Some(answer),
            () = hanging => None,
        }
    }

    /// Whether a signal has stopped it.
    pub fn is_stopped(&self) -> bool {
        Thread::read(self.pid, self.pid).is_some_and(|it| it.state == 'T')
    }

    /// `None` if a thread is runnable, or if that cannot be told.
    fn marks(&self) -> Option<Marks> {
        let (mut marks, mut processes, mut room) = (Marks::default(), vec![self.pid], MAX_THREADS);
        while let Some(pid) = processes.pop() {
            for entry in fs::read_dir(format!("/proc/{pid}/task")).ok()? {
                room = room.checked_sub(1)?;
                let tid = entry.ok()?.file_name().to_str()?.parse().ok()?;
                let Thread { state, sleeps } = Thread::read(pid, tid).filter(|it| it.state != 'R')?;
                let sum =
                    if tid == self.pid && state == 'S' { &mut marks.event_loop } else { &mut marks.work };
                // With its id, so that one thread in place of another shows too.
                *sum = sum.wrapping_add(sleeps).wrapping_add(u64::from(tid) << 32);
                if self.with_children {
                    let children = fs::read_to_string(format!("/proc/{pid}/task/{tid}/children")).ok()?;
                    processes.extend(children.split_whitespace().flat_map(str::parse::<u32>));
                }
            }
        }
        Some(marks)
    }
}

struct Thread {
    state: char,
    sleeps: u64,
}

impl Thread {
    fn read(pid: u32, tid: u32) -> Option<Self> {
        let status = fs::read(format!("/proc/{pid}/task/{tid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let (state, sleeps) =
            (field("State:")?.chars().next()?, field("voluntary_ctxt_switches:")?.parse().ok()?);
        // A kernel that does not count them, as gVisor's, says 0.
        (sleeps > 0 || state == 'Z').then_some(Self { state, sleeps })
    }
}
