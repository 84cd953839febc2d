//! The limits that are times, on an execd whose clock moves only when the test moves it.

use std::cell::Cell;
use std::pin::pin;

use futures_util::FutureExt;

use super::*;

/// Timers are rounded up to a millisecond.
const JUST: u64 = 1;

struct Stopped {
    client: Client,
    clock: Clock,
    sandbox: Sandbox,
}

/// Runs again when dropped, so that its execd can end.
struct Clock {
    file: File,
    now: Cell<u64>,
    execd: Awaited,
}

impl Drop for Clock {
    fn drop(&mut self) {
        self.file.write_all_at(&(-1i64).to_ne_bytes(), 0).unwrap();
        signal(self.execd.0.id(), Signal::TERM);
    }
}

/// Makes `clock.so`, and gives the file `clock` that holds its time.
pub(super) fn make_clock(dir: &Tree) -> File {
    dir.compile("clock.so", include_str!("clock.c"));
    dir.write("clock", 0i64.to_ne_bytes());
    File::options().write(true).open(dir.path("clock")).unwrap()
}

impl Stopped {
    fn start() -> Self {
        let sandbox = Sandbox::new(None);
        let (file, top) = (make_clock(&sandbox.outside), path_str(&sandbox.outside));
        let before = format!("export PATH={top}/bin:$PATH CLOCK={top}/clock LD_PRELOAD={top}/clock.so");
        let Lone { client, process } =
            Lone::of(sandbox.execd(&before).words("--workspace . --state ../state --unconfined"));
        Self { client, clock: Clock { file, now: 0.into(), execd: process }, sandbox }
    }

    async fn limit(&self, name: &str) -> u64 {
        self.client.call(Hello {}).await.unwrap().limits[name]
    }

    /// Moves the clock once execd has taken what was sent, and has it look at its timers.
    async fn pass(&self, milliseconds: u64) {
        let Clock { file, now, .. } = &self.clock;
        self.client.call(Hello {}).await.unwrap();
        now.set(now.get() + milliseconds);
        file.write_all_at(&now.get().to_ne_bytes(), 0).unwrap();
        for _ in 0..3 {
            self.client.call(Hello {}).await.unwrap();
        }
    }

    /// The same, and what has expired is gone. execd can answer `hello` without a turn of its timers, but cannot
    /// learn of a command's end.
    async fn idle(&self, milliseconds: u64) {
        self.pass(milliseconds).await;
        self.client.call(sh("true")).await.unwrap();
    }

    /// Requires that a request, which has just been sent, is answered when the limit is reached.
    async fn ends_at<T>(&self, limit: &str, reply: impl Future<Output = T>) -> T {
        let mut reply = pin!(reply);
        self.pass(self.limit(limit).await - JUST).await;
        assert!(reply.as_mut().now_or_never().is_none(), "it ended before {limit}");
        self.pass(2 * JUST).await;
        tokio::time::timeout(PATIENCE, reply).await.unwrap_or_else(|_| panic!("it went on past {limit}"))
    }

    /// The same for a wait whose start cannot be seen from here, so that only its least length is known.
    async fn lasts<T>(&self, limit: &str, reply: impl Future<Output = T>) -> T {
        let (mut reply, length) = (pin!(reply), self.limit(limit).await);
        self.pass(length - JUST).await;
        assert!(reply.as_mut().now_or_never().is_none(), "it ended before {limit}");
        let passing = async {
            loop {
                self.pass(length / 10).await;
            }
        };
        tokio::select! {
            ended = tokio::time::timeout(PATIENCE, reply) => ended.unwrap(),
            never = passing => never,
        }
    }

    /// Starts a shell line, and waits for it to say `ready`.
    async fn detach(&self, line: &str) {
        self.client.call_as("it", Exec { detach: true, ..sh(line) }).await.unwrap();
        self.client.call(Wait { pattern: "ready".into(), ..wait() }).await.unwrap();
    }
}

fn wait() -> Wait {
    Wait { command: "it".into(), ..Wait::default() }
}

#[tokio::test]
async fn the_longest_wait_for_a_command_ends_at_the_limit() {
    let execd = Stopped::start();
    execd.detach("echo ready; exec sleep 300").await;
    let waited = execd.client.call(Wait { timeout_ms: Some(u64::MAX), ..wait() });
    assert_eq!(execd.ends_at("wait_ms", waited).await.unwrap().reason(), WaitReason::Deadline);
    let output = Output { command: "it".into(), offset: 6, wait_ms: u64::MAX, taken: None };
    assert_eq!(execd.ends_at("wait_ms", execd.client.call(output)).await.unwrap().chunks, []);
}

#[tokio::test]
async fn a_watch_waits_and_is_kept_up_to_its_limits() {
    let execd = Stopped::start();
    let cursor = execd.client.call(Watch::default()).await.unwrap().cursor;
    let ask = |wait_ms| execd.client.call(Watch { cursor: cursor.clone(), wait_ms, ..Watch::default() });
    assert_eq!(execd.ends_at("watch_wait_ms", ask(u32::MAX)).await.unwrap().changes, []);
    let idle = execd.limit("watch_idle_ms").await;
    for (silence, lost) in [(0, false), (idle - JUST, false), (idle + JUST, true)] {
        execd.idle(silence).await;
        assert_eq!(ask(0).await.unwrap().lost, lost, "after {silence} ms");
    }
}

#[tokio::test]
async fn an_upload_expires_when_it_has_been_idle_for_the_limit() {
    let execd = Stopped::start();
    let idle = execd.limit("upload_idle_seconds").await * 1000;
    for (offset, (silence, kept)) in (0..).zip([(0, true), (idle - JUST, true), (idle + JUST, false)]) {
        execd.idle(silence).await;
        let chunk = Upload { handle: "it".into(), offset, data: "x".into(), discard: false };
        assert_eq!(execd.client.call(chunk).await.is_ok(), kept, "after {silence} ms");
    }
}

#[tokio::test]
async fn unread_output_counts_as_read_at_the_limit() {
    let execd = Stopped::start();
    execd.client.call(every_byte(sh("seq 100000"))).await.unwrap();
    for (silence, unread) in [(execd.limit("unread_log_ms").await - JUST, 1), (JUST, 0)] {
        execd.pass(silence).await;
        assert_eq!(execd.client.call(Ps::default()).await.unwrap().unread, unread);
    }
}

#[tokio::test]
async fn a_silent_reader_holds_up_another_until_the_limit() {
    let execd = Stopped::start();
    let total = 4 * execd.limit("log_tail_bytes").await;
    let _silent = execd.client.call_as("it", every_byte(sh(&format!("head -c {total} /dev/zero"))));
    let read_all = async {
        let mut offset = 0;
        while offset < total {
            let output = Output { command: "it".into(), offset, wait_ms: u64::MAX, taken: None };
            offset = execd.client.call(output).await.unwrap().next_offset;
        }
    };
    let mut read_all = pin!(read_all);
    // The other reader gets as far as it can first.
    for _ in 0..200 {
        assert!(read_all.as_mut().now_or_never().is_none());
        execd.pass(0).await;
    }
    execd.lasts("reader_stall_ms", read_all).await;
}

#[tokio::test]
async fn a_command_that_will_not_end_has_its_grace_and_is_then_killed() {
    let execd = Stopped::start();
    execd.detach("trap ': >asked' TERM; echo ready; while :; do sleep 300 & wait; done").await;
    let killed = execd.client.call(Kill { command: "it".into(), grace_ms: None });
    execd.pass(0).await;
    eventually("it is asked to end", || execd.sandbox.tree.has("asked"));
    let _ = execd.lasts("kill_grace_ms", killed).await;
    let ending = execd.client.call(wait()).await.unwrap().status.unwrap().ending.unwrap();
    assert_eq!(ending.how, Some(ending::How::Signal(9)));
}

#[tokio::test]
async fn output_that_a_command_leaves_open_is_drained_for_the_limit() {
    let execd = Stopped::start();
    let ended = execd.client.call(sh(
        "(while kill -0 $$ && ! grep -q zombie /proc/$$/status; do :; done; : >gone; exec sleep 300) 2>&- &",
    ));
    execd.pass(0).await;
    eventually("the command's own process is gone", || execd.sandbox.tree.has("gone"));
    execd.lasts("drain_ms", ended).await.unwrap();
}

#[tokio::test]
async fn a_git_that_gives_no_answer_is_given_up_at_the_limit() {
    let execd = Stopped::start();
    execd.sandbox.tree.mkdir(".git");
    execd.sandbox.outside.executable("bin/git", "#!/bin/sh\n: >asked; exec sleep 300");
    let status = execd.client.call(RepoStatus::default());
    execd.pass(0).await;
    eventually("git is asked", || execd.sandbox.tree.has("asked"));
    assert!(execd.lasts("repo_timeout_ms", status).await.unwrap_err().message.contains("no answer"));
}
