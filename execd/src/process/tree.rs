//! Finding and ending every process that a command started.
//!
//! A process can leave its group, its session and its parent, but it inherits its resource limits, and Linux has
//! not used RLIMIT_LOCKS since 2.4. So each command gets a value of its own there, as a tag.

use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{fs, io};

use execd_policy::net::variables::{MARK_BITS, mark_of};
use rustix::io::Errno;
use rustix::process::{self, Pid, PidfdFlags, Resource, Rlimit, Signal};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep};

use crate::sys;

/// How long SIGKILL is given to work. A process in uninterruptible sleep can outlast any wait.
const KILL_WAIT: Duration = Duration::from_secs(5);
/// How many processes are looked at before other actions get a turn.
const SCAN_BATCH: usize = 64;

/// The resource limit that holds tags. gVisor refuses to set RLIMIT_LOCKS, so there it is RLIMIT_RSS, which is just as
/// unused.
pub(crate) static TAG_LIMIT: LazyLock<Resource> = LazyLock::new(|| {
    let settable = |limit| process::setrlimit(limit, process::getrlimit(limit)).is_ok();
    if settable(Resource::Locks) { Resource::Locks } else { Resource::Rss }
});

/// Gives out tags that no other execd uses.
pub(super) struct Tags {
    /// Under another execd the hard limit is that one's tag. It stays, and ours go in the soft limit.
    hard: Option<u64>,
    first: u64,
    next: AtomicU64,
}

impl Tags {
    pub fn new() -> io::Result<Self> {
        let hard = process::getrlimit(*TAG_LIMIT).maximum;
        let room = hard.unwrap_or(u64::MAX).min(i64::MAX as u64);
        if room < 1 << 56 {
            let why =
                "the hard limit on file locks is too low to tell commands apart; set `ulimit -x unlimited`";
            return Err(io::Error::other(why));
        }
        let first = rand::random_range(room / 4..room / 2).next_multiple_of(1 << MARK_BITS);
        Ok(Self { hard, first, next: first.into() })
    }

    /// A tree with no process yet, and the limit that puts one in it. The tag's low bits tell a host which command a
    /// connection comes from.
    pub fn issue(&self, command: &str) -> (Tree, Rlimit) {
        let tag = self.next.fetch_add(1 << MARK_BITS, Ordering::Relaxed) + mark_of(command);
        (self.tree(tag..tag + 1), Rlimit { current: Some(tag), maximum: self.hard.or(Some(tag)) })
    }

    /// The processes of every command so far.
    pub fn all(&self) -> Tree {
        self.tree(self.first..self.next.load(Ordering::Relaxed))
    }

    fn tree(&self, tags: Range<u64>) -> Tree {
        Tree { tags, soft: self.hard.is_some() }
    }
}

/// The processes of some commands.
pub(super) struct Tree {
    tags: Range<u64>,
    soft: bool,
}

/// A live process.
pub(super) struct Member {
    pub tag: u64,
    pub pid: Pid,
    pub name: String,
}

/// What some processes have used.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub cpu: Duration,
    /// Of the largest one.
    pub peak_memory: u64,
}

impl Usage {
    /// The better of two lower bounds.
    pub fn max(self, other: Self) -> Self {
        Self { cpu: self.cpu.max(other.cpu), peak_memory: self.peak_memory.max(other.peak_memory) }
    }
}

impl Tree {
    /// The tag of the first command. Later commands have higher ones.
    pub fn tag(&self) -> u64 {
        self.tags.start
    }

    /// Runs on the event loop, since a fork bomb may have left no room for another thread.
    pub async fn members(&self) -> io::Result<Vec<Member>> {
        let mut members = Vec::new();
        for batch in self.candidates()?.chunks(SCAN_BATCH) {
            members.extend(batch.iter().filter_map(|pid| self.member(*pid)));
            yield_now().await;
        }
        Ok(members)
    }

    /// What the members have used so far, with the children that they waited for.
    pub async fn usage(&self) -> Usage {
        let mut total = Usage::default();
        for batch in self.members().await.unwrap_or_default().chunks(SCAN_BATCH) {
            for Member { pid, .. } in batch {
                let read = |file| fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
                let [stat, status] =
                    ["stat", "status"].map(|file| String::from_utf8_lossy(&read(file)).into_owned());
                total.cpu += cpu_time(&stat).unwrap_or_default();
                total.peak_memory = total.peak_memory.max(peak_memory(&status).unwrap_or(0));
            }
            yield_now().await;
        }
        total
    }

    /// How many processes and threads it has, including zombies.
    #[allow(clippy::unnecessary_cast, reason = "a link count is narrower on some architectures")]
    pub async fn tasks(&self) -> u64 {
        let mut tasks = 0;
        for batch in self.candidates().unwrap_or_default().chunks(SCAN_BATCH) {
            for pid in batch.iter().filter(|pid| self.tag_of(**pid).is_some()) {
                // The directory has a link for each thread, and the usual two.
                let threads = rustix::fs::stat(format!("/proc/{pid}/task"));
                tasks += threads.map_or(0, |dir| (dir.st_nlink as u64).saturating_sub(2));
            }
            yield_now().await;
        }
        tasks
    }

    /// Sends signals to every member, and says whether there was one.
    pub async fn signal(&self, signals: &[Signal]) -> io::Result<bool> {
        let members = self.members().await?;
        for batch in members.chunks(SCAN_BATCH) {
            batch.iter().for_each(|member| self.send(member.pid, signals));
            yield_now().await;
        }
        Ok(!members.is_empty())
    }

    /// One pass of SIGKILL, for when nothing can be awaited.
    pub fn kill_now(&self) {
        let members = self.candidates().into_iter().flatten().filter(|pid| self.tag_of(*pid).is_some());
        members.for_each(|pid| self.send(pid, &[Signal::KILL]));
    }

    /// Sends the `graceful` signals, and after `grace` kills what is left.
    pub async fn end(&self, graceful: &[Signal], grace: Duration) -> io::Result<()> {
        if !grace.is_zero() && self.signal(graceful).await? {
            self.repeat_until_empty(&[], grace).await?;
        }
        // Twice, since one scan can miss a child whose parent forked and exited during it.
        self.repeat_until_empty(&[Signal::KILL], KILL_WAIT).await?;
        self.repeat_until_empty(&[Signal::KILL], KILL_WAIT / 5).await
    }

    async fn repeat_until_empty(&self, signals: &[Signal], limit: Duration) -> io::Result<()> {
        let (deadline, mut pause) = (Instant::now() + limit, Duration::from_millis(1));
        while self.signal(signals).await? && Instant::now() < deadline {
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(50));
        }
        Ok(())
    }

    fn candidates(&self) -> io::Result<Vec<Pid>> {
        if self.tags.is_empty() {
            return Ok(Vec::new());
        }
        let pid = |entry: fs::DirEntry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
        fs::read_dir("/proc")?.filter_map(|entry| entry.map(pid).transpose()).collect()
    }

    fn member(&self, pid: Pid) -> Option<Member> {
        let tag = self.tag_of(pid)?;
        let name = match fs::read(format!("/proc/{pid}/stat")) {
            Ok(stat) => live_name(&String::from_utf8_lossy(&stat))?.into(),
            // If the process still has its tag, the read failed on our side, and the process must still be listed.
            Err(_) => self.tag_of(pid).map(|_| String::new())?,
        };
        Some(Member { tag, pid, name })
    }

    fn send(&self, pid: Pid, signals: &[Signal]) {
        // The pid may have been reused since the scan. So open a pidfd first, and then check the tag again.
        let pidfd = process::pidfd_open(pid, PidfdFlags::empty());
        for &signal in signals.iter().filter(|_| self.tag_of(pid).is_some()) {
            let _ = match &pidfd {
                Ok(pidfd) => process::pidfd_send_signal(pidfd, signal),
                // Without a pidfd this is wrong only if the pids wrapped around since the check.
                Err(Errno::NOSYS) => process::kill_process(pid, signal),
                Err(_) => return,
            };
        }
    }

    fn tag_of(&self, pid: Pid) -> Option<u64> {
        let limit = sys::limit_of(pid, *TAG_LIMIT).ok()?;
        if self.soft { limit.current } else { limit.maximum }.filter(|tag| self.tags.contains(tag))
    }
}

/// The name in a line of `/proc/PID/stat`, unless the process is dead.
fn live_name(stat: &str) -> Option<&str> {
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let mut fields = rest.split(' ');
    let (state, threads) = (fields.next()?, fields.nth(16)?);
    // A process whose first thread has exited shows as a zombie while its others run.
    (!matches!(state, "Z" | "X") || !matches!(threads, "0" | "1")).then_some(name)
}

/// The user and system time in a line of `/proc/PID/stat`: the process's own, and its reaped children's.
fn cpu_time(stat: &str) -> Option<Duration> {
    let times = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(4);
    let ticks: Option<u64> = times.map(|ticks| ticks.parse::<u64>().ok()).sum();
    Some(Duration::from_millis(ticks? * 1000 / rustix::param::clock_ticks_per_second()))
}

fn peak_memory(status: &str) -> Option<u64> {
    let size = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
    Some(size.trim().parse::<u64>().ok()? << 10)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_process_is_live_until_its_last_thread_is_dead() {
        for (name, state, threads, live) in [
            ("sleep", "S", 1, true),
            ("a) Z (b", "R", 1, true),
            ("gone", "Z", 1, false),
            ("mt", "Z", 2, true),
        ] {
            let stat = format!("7 ({name}) {state} 1 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 {threads} 0 99");
            assert_eq!(super::live_name(&stat), live.then_some(name));
        }
    }
}
