//! A command's stdin.

use super::*;

fn input(data: &'static str, offset: Option<u64>) -> Input {
    Input { command: "it".into(), data: data.into(), offset, ..Input::default() }
}

#[tokio::test]
async fn stdin_is_what_was_given_and_then_ends() {
    let daemon = Daemon::start();
    assert_eq!(stdout(&daemon, argv(&["cat"])).await, "");
    assert_eq!(stdout(&daemon, Exec { stdin: "given".into(), ..argv(&["cat"]) }).await, "given");
    assert_eq!(stdout(&daemon, Exec { stdin: vec![0; MAX_PAYLOAD].into(), ..argv(&["true"]) }).await, "");
    detach(&daemon, "it", argv(&["sleep", "300"])).await;
    refused(daemon.call(input("late", None)).await, Code::WrongPhase);
}

#[tokio::test]
async fn repeated_input_is_typed_once() {
    let daemon = detached(Exec { keep_stdin: true, ..argv(&["cat"]) }).await;
    for _ in 0..2 {
        daemon.call_as("key", input("id ", None)).await.unwrap();
        assert_eq!(daemon.call(input("abc", Some(0))).await.unwrap().taken, 3);
    }
    assert_eq!(daemon.call(input("bcde", Some(1))).await.unwrap().taken, 5);
    daemon.call(Input { close: true, ..input("ab", Some(0)) }).await.unwrap();
    daemon.call(Input { writer: "other".into(), ..input(" more", Some(0)) }).await.unwrap();
    refused(daemon.call(input("gap", Some(6))).await, Code::InvalidRequest);
    refused(daemon.call(input("gap", Some(u64::MAX))).await, Code::InvalidRequest);
    daemon.call(Input { close: true, ..input("", Some(5)) }).await.unwrap();
    assert_eq!(end_of(&daemon, "it").await.how, Some(How::ExitCode(0)));
    assert_eq!(log(&daemon, "it").await, "id abcde more");
}

#[tokio::test]
async fn input_waits_for_a_slow_command_in_bounded_memory() {
    let daemon =
        detached(Exec { keep_stdin: true, ..sh("until [ -e go ]; do sleep 0.01; done; wc -c") }).await;
    let (block, mut sent) = (Input { data: vec![0; 1 << 16].into(), ..input("", None) }, 0);
    let full = loop {
        match daemon.call(block.clone()).await {
            Ok(_) => sent += 1 << 16,
            full => break full,
        }
        // The pipe holds some too.
        assert!(sent <= limit(&daemon, "stdin_buffer_bytes").await + (1 << 20));
    };
    refused(full, Code::Busy);
    let mut stdin = daemon.stdin("it", "");
    let (written, ()) =
        tokio::join!(stdin.write(vec![0; 2_000_000].into()), async { daemon.tree.write("go", "") });
    written.unwrap();
    stdin.close().await.unwrap();
    assert_eq!(see(&daemon, "it", r"\d+").await, (sent + 2_000_000).to_string());
}

#[tokio::test]
async fn closing_a_terminals_input_ends_an_unfinished_line_and_then_the_file_once() {
    let daemon = detached(Exec { tty: true, ..sh("cat > first; echo next; cat > second") }).await;
    for _ in 0..2 {
        daemon.call(Input { close: true, ..input("one", Some(0)) }).await.unwrap();
    }
    see(&daemon, "it", "next").await;
    daemon.call(Input { close: true, ..input("two\n", None) }).await.unwrap();
    end_of(&daemon, "it").await;
    assert_eq!([daemon.tree.read("first"), daemon.tree.read("second")], ["one", "two\n"]);
}

#[tokio::test]
async fn only_so_many_writers_offsets_are_remembered() {
    let daemon = detached(Exec { keep_stdin: true, ..argv(&["cat"]) }).await;
    let from = |writer: usize, offset| Input { writer: writer.to_string(), ..input("x", Some(offset)) };
    for writer in 0..=limit(&daemon, "stdin_writers").await {
        daemon.call(from(writer, 0)).await.unwrap();
    }
    refused(daemon.call(from(0, 1)).await, Code::InvalidRequest);
    assert_eq!(daemon.call(from(1, 1)).await.unwrap().taken, 2);
}
