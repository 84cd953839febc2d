//! How commands start and end, and what they leave behind.

use super::*;

#[tokio::test]
async fn each_way_to_end_has_its_own_type() {
    let daemon = Daemon::with_files(&[("data", "echo no")]);
    daemon.tree.executable("foreign", b"\x7fELF\0\0\0");
    assert_eq!(how(&daemon.call(sh("exit 3")).await.unwrap()), How::ExitCode(3));
    assert_eq!(how(&daemon.call(sh("kill -9 $$")).await.unwrap()), How::Signal(9));
    for (program, not_found) in
        [("no-such-tool", true), ("./gone", true), ("./data", false), ("./foreign", false)]
    {
        for detach in [false, true] {
            let result = daemon.call(Exec { detach, ..argv(&[program]) }).await.unwrap();
            let How::NotStarted(why) = how(&result) else { panic!("{result:?}") };
            assert!(why.message.starts_with(program) && why.not_found == not_found, "{why:?}");
        }
    }
}

#[tokio::test]
async fn a_program_is_found_as_a_shell_would_find_it() {
    let daemon = Daemon::with_files(&[("sub/plain/tool", "echo wrong")]);
    daemon.tree.executable("sub/bin/tool", "echo \"no interpreter line: $1\"");
    let env = [("PATH".into(), "/nowhere:plain:bin".into())].into();
    let exec = Exec { cwd: "sub".into(), env, ..argv(&["tool", "a $b"]) };
    assert_eq!(stdout(&daemon, exec).await, "no interpreter line: a $b\n");
}

#[tokio::test]
async fn the_environment_is_the_workspaces_then_the_callers_then_the_requests() {
    let daemon = Daemon::start();
    let caller = Caller {
        env: [("A".into(), "caller".into()), ("B".into(), "caller".into())].into(),
        ..Caller::default()
    };
    let exec = Exec { env: [("B".into(), "own".into())].into(), caller: Some(caller), ..argv(&["env"]) };
    assert_eq!(stdout(&daemon, exec).await, "A=caller\nB=own\nPATH=/usr/local/bin:/usr/bin:/bin\n");
}

#[tokio::test]
async fn a_bad_request_is_refused_and_leaves_its_id_free() {
    let daemon = Daemon::start();
    daemon.tree.symlink("out", "..");
    let with_env = |name: &str, value: &str| Exec { env: [(name.into(), value.into())].into(), ..sh("true") };
    let flat = Some(Caller { size: Some(TerminalSize { columns: 80, rows: 0 }), ..Caller::default() });
    for (exec, code) in [
        (Exec::default(), Code::InvalidRequest),
        (argv(&[""]), Code::InvalidRequest),
        (argv(&["echo", "a\0b"]), Code::InvalidRequest),
        (Exec { shell: "true".into(), ..argv(&["true"]) }, Code::InvalidRequest),
        (Exec { quoted: true, ..argv(&["echo", "\"open"]) }, Code::InvalidRequest),
        (with_env("A=B", ""), Code::InvalidRequest),
        (with_env("A", "\0"), Code::InvalidRequest),
        (Exec { tty: true, caller: flat, ..sh("true") }, Code::InvalidRequest),
        (Exec { cwd: "missing".into(), ..sh("true") }, Code::NotFound),
        (Exec { cwd: "..".into(), ..sh("true") }, Code::OutsideWorkspace),
        (Exec { cwd: "out".into(), ..sh("true") }, Code::OutsideWorkspace),
    ] {
        refused(daemon.call_as("id", exec).await, code);
    }
    assert!(!daemon.call_as("id", sh("true")).await.unwrap().replayed);
}

#[tokio::test]
async fn the_largest_numbers_are_taken_as_no_limit() {
    let daemon = detached(Exec { timeout_ms: u64::MAX, ..sh("echo up; sleep 100") }).await;
    let (command, most) = (String::from("it"), u64::MAX);
    daemon
        .call(Output { command: command.clone(), offset: 0, wait_ms: most, taken: Some(most) })
        .await
        .unwrap();
    let wait = Wait { offset: most, quiet_ms: most, waited_ms: most, ..pattern_in("it", "x") };
    let waiting = daemon.call(Wait { timeout_ms: Some(most), ..wait });
    daemon.call(Kill { command, grace_ms: Some(most) }).await.unwrap();
    assert_eq!(waiting.await.unwrap().reason(), WaitReason::Ended);
}

#[tokio::test]
async fn a_command_ends_with_its_process_and_what_it_left_can_be_killed() {
    let daemon = Daemon::start();
    let result = daemon.call_as("it", sh("setsid sleep 300 & echo up")).await.unwrap().result;
    assert_eq!((how(&result), text(&result, false)), (How::ExitCode(0), "up\n".into()));

    let listed = daemon.ps(Ps::default()).await.unwrap();
    assert_eq!((listed.running, listed.lingering), (0, 1));
    let [left] = &listed.commands[0].processes[..] else { panic!("{listed:?}") };
    assert!(is_alive(left.pid));
    assert_eq!(kill(&daemon, "it").await.process_count, 0);
    assert!(!is_alive(left.pid));
    assert_eq!(daemon.ps(Ps::default()).await.unwrap(), PsResult::default());
}

#[tokio::test]
async fn what_a_command_left_running_can_still_write() {
    let daemon = Daemon::start();
    let line = "(until [ -e go ]; do sleep 0.01; done; head -c 3000000 /dev/zero; touch done) & echo early";
    let mut running = daemon.start("it", every_byte(sh(line)), None);
    assert_eq!(read_all(&mut running).await, b"early\n");
    running.finish().await.unwrap();
    daemon.tree.write("go", "");
    until("it has written", async || daemon.tree.has("done")).await;
    until("all is logged", async || status(&daemon, "it").await.output_bytes == 3_000_006).await;
}

#[tokio::test]
async fn a_timeout_ends_the_whole_tree_and_no_other_commands() {
    let daemon = Daemon::start();
    let bystander = stdout(&daemon, sh("setsid sleep 300 >/dev/null 2>&1 & echo $!")).await;
    let line =
        "setsid sleep 300 & echo $!; (env -i setsid sh -c 'sleep 300 & echo $!' &); echo $$; sleep 300";
    let result = daemon.call(Exec { timeout_ms: 1000, ..sh(line) }).await.unwrap();
    assert_eq!(how(&result), How::TimedOut(true));
    assert_eq!(text(&result, false).lines().map(is_alive).collect::<Vec<_>>(), [false; 3]);
    assert!(is_alive(bystander.trim()));
    stdout(&daemon, sh(&format!("kill {bystander}"))).await;
}

#[tokio::test]
async fn a_kill_asks_first_even_of_a_stopped_process_and_then_insists() {
    let daemon = Daemon::start();
    detach(&daemon, "polite", sh("trap 'echo bye; exit 7' TERM; echo $$; kill -STOP $$; sleep 300")).await;
    let pid = see(&daemon, "polite", r"\d+\n").await;
    let stat = format!("/proc/{}/stat", pid.trim());
    until("it stops", async || fs::read_to_string(&stat).unwrap().contains(") T ")).await;
    let ending = kill(&daemon, "polite").await.ending.unwrap();
    assert_eq!((ending.how, ending.killed), (Some(How::ExitCode(7)), true));
    see(&daemon, "polite", "bye").await;

    detach(&daemon, "deaf", sh("trap '' TERM; echo up; while :; do setsid sleep 300 & sleep 0.02; done"))
        .await;
    see(&daemon, "deaf", "up").await;
    let status =
        daemon.call(Kill { command: "deaf".into(), grace_ms: Some(100) }).await.unwrap().status.unwrap();
    assert_eq!((status.ending.unwrap().how, status.process_count), (Some(How::Signal(9)), 0));
}

#[tokio::test]
async fn a_kill_sent_right_behind_its_command_ends_it() {
    let daemon = Daemon::start();
    for id in 0..10 {
        let running = daemon.call_as(&id.to_string(), argv(&["sleep", "300"]));
        kill(&daemon, &id.to_string()).await;
        assert_eq!(how(&running.await.unwrap().result), How::Signal(15));
    }
}

#[tokio::test]
async fn a_signal_reaches_the_group_or_the_tree() {
    let daemon = Daemon::start();
    let child = "trap 'echo child' USR1; echo ready; while :; do sleep 0.01; done";
    let line = format!("trap 'echo parent' USR1; setsid sh -c \"{child}\" & while :; do sleep 0.01; done");
    detach(&daemon, "it", sh(&line)).await;
    see(&daemon, "it", "ready").await;
    let signal = |signal, tree| daemon.call(execd_proto::Signal { command: "it".into(), signal, tree });
    signal(10, false).await.unwrap();
    see(&daemon, "it", "parent").await;
    assert!(!log(&daemon, "it").await.contains("child"));
    signal(10, true).await.unwrap();
    see(&daemon, "it", "child").await;
    refused(signal(0, false).await, Code::InvalidRequest);
    refused(signal(65, false).await, Code::InvalidRequest);
    kill(&daemon, "it").await;
    refused(signal(2, false).await, Code::WrongPhase);
}

#[tokio::test]
async fn a_shell_line_given_as_a_program_is_told_how_to_run() {
    let result = Daemon::start().call(argv(&["echo hi"])).await.unwrap();
    assert!(matches!(how(&result), How::NotStarted(why) if why.not_found && why.message.contains("sh -c")));
}

#[tokio::test]
async fn the_ending_reports_time_and_memory() {
    let daemon = Daemon::start();
    let line = "sleep 0.1; dd if=/dev/zero of=/dev/null bs=300M count=1";
    let ending = daemon.call(sh(line)).await.unwrap().ending.unwrap();
    assert!(ending.wall_us >= 100_000 && ending.cpu_us > 0 && ending.cpu_us < ending.wall_us, "{ending:?}");
    assert!(ending.peak_memory_bytes >= 300 << 20, "{ending:?}");
}

#[tokio::test]
async fn the_ending_of_a_killed_command_counts_the_children_that_died_with_it() {
    let daemon = Daemon::start();
    // Once dd has written a byte it has filled its buffer, and it then blocks on the pipe.
    let line = "dd if=/dev/zero bs=300M count=1 | { head -c 1; echo filled; sleep 300; }";
    detach(&daemon, "it", sh(line)).await;
    see(&daemon, "it", "filled").await;
    let ending = kill(&daemon, "it").await.ending.unwrap();
    assert!(ending.peak_memory_bytes >= 300 << 20 && ending.cpu_us >= 10_000, "{ending:?}");
}

/// A runtime retires an idle thread after ten seconds, and a child can be tied to the thread that started it.
#[tokio::test]
async fn a_long_command_outlives_an_idle_daemons_threads() {
    assert_eq!(stdout(&Daemon::start(), argv(&["sleep", "12"])).await, "");
}

#[tokio::test]
async fn a_forgotten_id_keeps_its_command_and_its_log() {
    let daemon = detached(sh("echo up; sleep 300")).await;
    daemon.call(Forget { ids: vec!["it".into()], all: false }).await.unwrap();
    see(&daemon, "it", "up").await;
    refused(daemon.call_as("it", sh("true")).await, Code::IdConflict);
    kill(&daemon, "it").await;
}

#[tokio::test]
async fn a_server_started_by_one_command_is_used_and_ended_by_others() {
    skip_unless!(installed("python3"));
    let daemon = Daemon::with_files(&[("page", "served")]);
    detach(&daemon, "server", argv(&["python3", "-u", "-m", "http.server", "--bind", "127.0.0.1", "0"]))
        .await;
    let url = see(&daemon, "server", r"http://127.0.0.1:\d+/").await;
    let fetch = format!("import urllib.request as r; print(r.urlopen('{url}page').read().decode())");
    assert_eq!(stdout(&daemon, argv(&["python3", "-c", &fetch])).await, "served\n");
    stdout(&daemon, sh(&format!("kill {}", status(&daemon, "server").await.pid))).await;
    assert_eq!(end_of(&daemon, "server").await.how, Some(How::Signal(15)));
}

#[test]
fn commands_end_even_if_serving_is_cancelled() {
    let runtime = runtime();
    let (_daemon, left) = runtime.block_on(async {
        let daemon = Daemon::start();
        let left = stdout(&daemon, sh("setsid sleep 300 >&- 2>&- & echo $!")).await;
        (daemon, left)
    });
    assert!(is_alive(left.trim()));
    drop(runtime);
    eventually("it has ended", || !is_alive(left.trim()));
}
