//! How many commands run and are remembered.

use futures_util::future::join_all;

use super::*;

async fn run_many(client: &Client, count: usize) {
    for _ in 0..count {
        stdout(client, argv(&["true"])).await;
    }
}

#[tokio::test]
async fn past_the_limit_on_running_commands_there_is_a_way_forward() {
    // A process of its own, since this takes hundreds of descriptors.
    let sandbox = Sandbox::new(None);
    let client = &lone::unconfined(&sandbox, "").client;
    let ids: Vec<_> = (0..limit(client, "running_commands").await).map(|id| format!("{id:0120}")).collect();
    let wide = format!("0.{}", "0".repeat(1000));
    join_all(ids.iter().map(|id| detach(client, id, argv(&["sleep", "300", &wide])))).await;
    assert!(refused(client.call_as("next", sh("true")).await, Code::Busy).next.contains("kill"));

    let listed = client.ps(Ps::default()).await.unwrap();
    assert!(listed.commands.iter().map(|it| &it.command).eq(&ids));
    assert!(listed.commands[0].line.ends_with('…'));
    kill(client, &ids[0]).await;
    assert_eq!(how(&client.call_as("next", sh("true")).await.unwrap().result), How::ExitCode(0));
}

#[tokio::test]
async fn commands_that_leave_processes_are_kept_up_to_a_limit_and_listed_in_pages() {
    let sandbox = Sandbox::new(None);
    let client = &lone::unconfined(&sandbox, "").client;
    let ids: Vec<_> = (0..limit(client, "kept_commands").await).map(|id| format!("{id:0120}")).collect();
    let line = format!("exec >&- 2>&-; sleep 300 & # {}", "x".repeat(300));
    for batch in ids.chunks(64) {
        join_all(batch.iter().map(|id| client.call_as(id, sh(&line))))
            .await
            .into_iter()
            .for_each(|it| drop(it.unwrap()));
    }
    refused(client.call_as("next", sh("true")).await, Code::Busy);
    assert_ne!(client.call(Ps::default()).await.unwrap().cursor, 0);
    assert!(client.ps(Ps::default()).await.unwrap().commands.iter().map(|it| &it.command).eq(&ids));
    kill(client, ids.last().unwrap()).await;
    assert_eq!(how(&client.call_as("next", sh("true")).await.unwrap().result), How::ExitCode(0));
}

#[tokio::test]
async fn old_logs_go_unless_something_still_depends_on_them() {
    let daemon = Daemon::start();
    daemon.call_as("lingers", sh("sleep 300 >&- 2>&- &")).await.unwrap();
    detach(&daemon, "detached", sh("exit 4")).await;
    daemon.call_as("unread", every_byte(argv(&["seq", "100000"]))).await.unwrap();
    daemon.call_as("old", argv(&["seq", "100000"])).await.unwrap();
    let kept = limit(&daemon, "kept_finished_commands").await;
    run_many(&daemon, kept - 1).await;
    assert!(log(&daemon, "old").await.starts_with("1\n"));
    run_many(&daemon, kept).await;

    refused(daemon.follow("old", 0).next().await, Code::NotFound);
    assert_eq!(end_of(&daemon, "detached").await.how, Some(How::ExitCode(4)));
    assert_eq!(status(&daemon, "lingers").await.process_count, 1);
    assert_eq!(daemon.ps(Ps::default()).await.unwrap().unread, 1);
    let mut unread = daemon.start("unread", argv(&["seq", "100000"]), None);
    assert!(read_all(&mut unread).await == seq(100_000));
    unread.finish().await.unwrap();
    assert_eq!(daemon.ps(Ps::default()).await.unwrap().unread, 0);
    kill(&daemon, "lingers").await;

    // With its log gone, a replay gives what the reply recorded, and counts the rest.
    let (mut replay, whole) = (daemon.start("old", argv(&["seq", "100000"]), None), seq(100_000));
    let (mut offset, mut gaps) = (0, Vec::new());
    while let Some(part) = replay.next().await.unwrap() {
        offset += part.gap_bytes as usize;
        gaps.push(part.gap_bytes);
        for chunk in part.chunks {
            assert!(whole[offset..].starts_with(&chunk.data));
            offset += chunk.data.len();
        }
    }
    assert_eq!((offset, gaps), (whole.len(), vec![0, replay.finish().await.unwrap().result.omitted_bytes]));
}

#[tokio::test]
async fn a_listing_cuts_long_lines_and_counts_the_processes_that_it_leaves_out() {
    let daemon = Daemon::start();
    let longest = limit(&daemon, "listed_line_bytes").await;
    for (id, extra) in [("whole", 0), ("cut", 1)] {
        daemon.call_as(id, argv(&["true", &"x".repeat(longest - "true ".len() + extra)])).await.unwrap();
    }
    assert_eq!(status(&daemon, "cut").await.line, status(&daemon, "whole").await.line + "…");

    let most = limit(&daemon, "listed_processes").await;
    daemon.call_as("many", sh(&"sleep 300 >&- 2>&- &\n".repeat(most + 1))).await.unwrap();
    let many = status(&daemon, "many").await;
    assert_eq!((many.processes.len(), many.process_count as usize), (most, most + 1));
}

#[tokio::test]
async fn a_long_match_is_cut() {
    let daemon = Daemon::start();
    let most = limit(&daemon, "match_bytes").await;
    daemon.call_as("it", argv(&["echo", &format!("a{}z", "-".repeat(most - 1))])).await.unwrap();
    assert!(see(&daemon, "it", "-+z").await.ends_with('z'));
    assert_eq!(see(&daemon, "it", "a-+z").await.len(), most);
}

#[tokio::test]
async fn finished_logs_go_when_together_they_take_too_much_memory() {
    let daemon = Daemon::start();
    let each = limit(&daemon, "log_tail_bytes").await;
    // Each takes a little more than that, and some are let go only when it is worth a scan.
    let (fitting, line) =
        (limit(&daemon, "kept_log_bytes").await / each - 1, format!("head -c {each} /dev/zero"));
    for id in 0..2 * fitting {
        daemon.call_as(&id.to_string(), sh(&line)).await.unwrap();
    }
    refused(daemon.follow("0", 0).next().await, Code::NotFound);
    daemon.follow(&fitting.to_string(), 0).next().await.unwrap();
}
