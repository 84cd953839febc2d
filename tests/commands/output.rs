//! The output log, its readers, and waiting on it.

use super::*;

#[tokio::test]
async fn a_quick_commands_output_is_never_lost() {
    let daemon = Daemon::start();
    for tty in [false, true] {
        for _ in 0..250 {
            let run = || stdout(&daemon, Exec { tty, ..argv(&["printf", "ok"]) });
            assert_eq!(futures_util::future::join_all([run(), run(), run(), run()]).await, ["ok"; 4]);
        }
    }
}

#[tokio::test]
async fn a_character_written_in_two_parts_is_whole_in_every_text_view() {
    let daemon = Daemon::start();
    let line = r"stty -echo 2>/dev/null; printf 'a\342\202'; read go; printf '\254b'";
    for (id, tty) in [("pipe", false), ("tty", true)] {
        let running = daemon.call_as(id, Exec { tty, keep_stdin: true, ..sh(line) });
        see(&daemon, id, "a").await;
        let screen = || daemon.call(Screen { command: id.into() });
        assert_eq!(screen().await.ok().map(|screen| screen.text), tty.then(|| "a".into()));
        let waiting = daemon.call(pattern_in(id, "a.b"));
        type_in(&daemon, id, "\n").await;
        assert_eq!(waiting.await.unwrap().matched, "a€b");
        assert_eq!(text(&running.await.unwrap().result, false), "a€b");
        assert_eq!(screen().await.ok().map(|screen| screen.text), tty.then(|| "a€b".into()));
    }
}

#[tokio::test]
async fn a_reader_starts_anywhere_even_after_the_end() {
    let daemon = Daemon::start();
    daemon.call_as("it", sh("printf 0123456789 >&2")).await.unwrap();
    let read = |offset| daemon.call(Output { command: "it".into(), offset, wait_ms: 60_000, taken: None });
    let part = read(4).await.unwrap();
    assert_eq!(part.chunks, [Chunk { offset: 4, stderr: true, data: "456789".into() }]);
    assert_eq!((part.next_offset, part.ending.unwrap().output_bytes), (10, 10));
    assert_eq!(read(10).await.unwrap().chunks, []);
    refused(read(11).await, Code::InvalidRequest);
    refused(daemon.follow("other", 0).next().await, Code::NotFound);
}

#[tokio::test]
async fn a_reader_that_asks_ahead_gets_each_byte_once_whatever_the_replies_hold() {
    let daemon = Daemon::start();
    // Each change of stream takes room in a reply, which then ends before the next request's start.
    let line = "seq 50000; for n in $(seq 1000); do printf '%0200d' $n; echo $n >&2; done; seq 50000";
    let result = daemon.call_as("it", sh(line)).await.unwrap().result;
    let (mut reader, mut offset, mut streams) = (daemon.follow("it", 0), 0, [Vec::new(), Vec::new()]);
    while let Some(part) = reader.next().await.unwrap() {
        for chunk in part.chunks {
            assert_eq!(chunk.offset, offset);
            offset += chunk.data.len() as u64;
            streams[usize::from(chunk.stderr)].extend(chunk.data);
        }
        assert_eq!((part.gap_bytes, part.next_offset), (0, offset));
    }
    assert_eq!(offset, result.ending.unwrap().output_bytes);
    let outside = Command::new("sh").args(["-c", line]).output().unwrap();
    assert!(streams == [outside.stdout, outside.stderr]);
}

#[tokio::test]
async fn a_caller_that_wants_every_byte_holds_up_its_own_command_only() {
    let daemon = Daemon::start();
    let mut running = daemon.start("it", every_byte(argv(&["seq", "600000"])), None);
    until("it is held", async || status(&daemon, "it").await.held).await;
    assert_eq!(stdout(&daemon, sh("echo other")).await, "other\n");
    assert_eq!(status(&daemon, "it").await.ending, None);
    assert!(read_all(&mut running).await == seq(600_000));
    assert_eq!(how(&running.finish().await.unwrap().result), How::ExitCode(0));
}

#[tokio::test]
async fn a_reader_that_never_reads_stops_neither_another_nor_the_command() {
    let daemon = Daemon::start();
    let exec = || every_byte(argv(&["seq", "600000"]));
    let _stalled = (daemon.start("both", exec(), None), daemon.follow("both", 0));
    assert!(read_all(&mut daemon.start("both", exec(), None)).await == seq(600_000));

    // A reader that did not ask for every byte takes over only after a while.
    let _stalled = daemon.start("one", exec(), None);
    let (mut reader, mut read) = (daemon.follow("one", 0), Vec::new());
    while let Some(part) = reader.next().await.unwrap() {
        part.chunks.iter().for_each(|chunk| read.extend_from_slice(&chunk.data));
    }
    assert!(read == seq(600_000));
    assert_eq!(reader.ending().unwrap().how, Some(How::ExitCode(0)));
}

#[tokio::test]
async fn a_caller_that_comes_back_finds_one_run_and_the_output_that_it_missed() {
    let daemon = Daemon::start();
    let exec = || every_byte(sh("echo ran >> runs; seq 600000"));
    let mut first = daemon.start("it", exec(), None);
    while first.next().await.unwrap().unwrap().chunks.is_empty() {}
    drop(first);
    until("it is held", async || status(&daemon, "it").await.held).await;
    let mut second = daemon.start("it", exec(), None);
    assert!(read_all(&mut second).await == seq(600_000));
    assert!(second.finish().await.unwrap().replayed);
    assert_eq!(daemon.tree.read("runs"), "ran\n");
}

#[tokio::test]
async fn another_request_under_a_used_id_is_shown_nothing() {
    let daemon = Daemon::start();
    daemon.call_as("it", sh("echo first")).await.unwrap();
    refused(daemon.start("it", sh("echo second"), None).next().await, Code::IdConflict);
}

#[tokio::test]
async fn one_stream_keeps_the_order_of_stdout_and_stderr() {
    let caller = Some(Caller { one_stream: true, ..Caller::default() });
    let exec = Exec { caller, ..sh("echo 1; echo 2 >&2; echo 3; echo 4 >&2") };
    assert_eq!(stdout(&Daemon::start(), exec).await, "1\n2\n3\n4\n");
}

#[tokio::test]
async fn a_wait_ends_by_match_quiet_deadline_or_exit() {
    let daemon =
        detached(Exec { keep_stdin: true, ..sh("echo step 1; read go; echo xstep 9; echo step 2; read go") })
            .await;
    let ask = |pattern: &str, offset| Wait { offset, ..pattern_in("it", pattern) };
    let first = daemon.call(ask(r"^step \d$", 0)).await.unwrap();
    assert_eq!((&*first.matched, first.next_offset), ("step 1", 6));
    let late = daemon.call(Wait { timeout_ms: Some(20), ..ask("step", 6) }).await.unwrap();
    assert_eq!((late.reason(), late.status.unwrap().ending), (WaitReason::Deadline, None));
    assert_eq!(daemon.call(Wait { quiet_ms: 20, ..ask("", 0) }).await.unwrap().reason(), WaitReason::Quiet);
    type_in(&daemon, "it", "\n").await;
    // Offset 8 is just past the `x`, which is not the start of a line.
    assert_eq!(daemon.call(ask(r"^step \d$", 8)).await.unwrap().matched, "step 2");
    type_in(&daemon, "it", "\n").await;
    assert_eq!(daemon.call(ask("never", 0)).await.unwrap().reason(), WaitReason::Ended);
    refused(daemon.call(ask("(", 0)).await, Code::InvalidRequest);
    refused(daemon.call(ask("(a{999}){999}", 0)).await, Code::InvalidRequest);
}

#[tokio::test]
async fn a_wait_counts_the_output_that_it_could_not_search() {
    let daemon = Daemon::start();
    daemon.call_as("it", sh("head -c 3000000 /dev/zero; echo END")).await.unwrap();
    let found = wait(&daemon, "it", "END").await;
    assert_eq!((found.reason(), found.next_offset), (WaitReason::Matched, 3_000_003));
    let (mut reader, mut dropped) = (daemon.follow("it", 0), 0);
    while let Some(part) = reader.next().await.unwrap() {
        dropped += part.gap_bytes;
    }
    assert_eq!(found.gap_bytes, dropped);
    assert!(found.gap_bytes > 0);
}

#[tokio::test]
async fn a_silence_longer_than_one_request_adds_up_and_starts_again_with_output() {
    let daemon = detached(Exec { keep_stdin: true, ..argv(&["cat"]) }).await;
    let quiet = Wait { command: "it".into(), timeout_ms: Some(20), quiet_ms: 200, ..Wait::default() };
    for line in ["one\n", "two\n"] {
        let typed = Instant::now();
        type_in(&daemon, "it", line).await;
        see(&daemon, "it", line).await;
        let resumed = Wait { waited_ms: u64::MAX, ..quiet.clone() };
        until("it is quiet", async || {
            daemon.call(resumed.clone()).await.unwrap().reason() == WaitReason::Quiet
        })
        .await;
        assert!(typed.elapsed().as_millis() >= 200);
    }
    // A new wait counts only the silence from its own start.
    assert_eq!(daemon.call(quiet).await.unwrap().reason(), WaitReason::Deadline);
}
