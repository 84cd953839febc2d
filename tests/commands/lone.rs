//! The `execd` program on its own.

use rustix::net::{AddressFamily, SocketFlags};

use super::*;

/// `execd` on a sandbox's workspace, started by a shell that runs `before` first.
pub fn unconfined(sandbox: &Sandbox, before: &str) -> Lone {
    Lone::of(sandbox.execd(before).words("--workspace . --state ../home/state --unconfined"))
}

#[test]
fn without_its_socket_it_says_how_to_start_it() {
    let sandbox = Sandbox::new(None);
    let unconnected =
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None);
    let given = |channel: OwnedFd| sandbox.execd("").words("--workspace .").stdin(channel).run();
    for ran in [
        sandbox.program("execd").run(),
        sandbox.program("execd").words("--workspace .").run(),
        given(pair(SocketType::STREAM).0),
        given(unconnected.unwrap()),
        given(File::open("/dev/null").unwrap().into()),
    ] {
        assert!(ran.code == Some(2) && ran.stderr.contains("socketpair(AF_UNIX, SOCK_SEQPACKET"), "{ran:?}");
    }
}

#[tokio::test]
async fn a_workspace_or_state_directory_that_cannot_be_used_is_named() {
    let sandbox = Sandbox::new(None);
    let first = unconfined(&sandbox, "");
    first.client.call(Hello {}).await.unwrap();
    for (args, said) in [
        (&["--workspace", "missing"][..], "missing: No such file"),
        (&["--workspace", ".", "--state", "in/side"], "outside the workspace"),
        (&["--workspace", ".", "--state", "../home/state"], "another execd"),
    ] {
        let (channel, _) = pair(SocketType::SEQPACKET);
        let ran = sandbox.execd("").args(args).stdin(channel).run();
        assert!(ran.code == Some(1) && ran.stderr.contains(said), "{ran:?}");
    }
    assert!(!sandbox.tree.has("in"));
}

#[test]
fn no_command_holds_or_can_take_its_descriptors() {
    with_each_user(async |sandbox| {
        let lone = unconfined(sandbox, "exec 7</dev/null");
        // The one beyond the standard three is the listing's own.
        let list = "ls -1 /proc/self/fd";
        assert_eq!(stdout(&lone.client, sh(list)).await, "0\n1\n2\n3\n");
        assert_eq!(stdout(&lone.client, Exec { tty: true, ..sh(list) }).await, "0\r\n1\r\n2\r\n3\r\n");
        let alias =
            Git { args: vec!["-c".into(), format!("alias.fds=!{list}"), "fds".into()], ..Git::default() };
        assert_eq!(text(&lone.client.call(alias).await.unwrap(), false), "0\n1\n2\n3\n");

        // These take the same right as ptrace and pidfd_getfd do.
        let reach = "for at in /proc/$PPID /proc/$PPID/task/*; do
            readlink $at/fd/3; (: < $at/mem) 2>/dev/null && echo memory; echo tried
        done";
        let said = stdout(&lone.client, sh(reach)).await;
        assert!(said.lines().count() >= 3 && said.lines().all(|line| line == "tried"), "{said}");
    });
}

#[test]
fn commands_start_clean_whatever_execd_inherited() {
    with_each_user(async |sandbox| {
        let before = "trap '' INT HUP; ulimit -Sn 200; export SECRET=1 GIT_DIR=/ GIT_AUTHOR_NAME=Owner
            env --ignore-signal=CHLD true 2>/dev/null && WRAPPER='env --ignore-signal=CHLD --block-signal=USR1'";
        let lone = unconfined(sandbox, before);
        let signals = stdout(&lone.client, argv(&["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"])).await;
        assert_eq!(signals, "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n");
        let caller = Some(Caller { process_limits: Some(Default::default()), ..Caller::default() });
        let exec = Exec { caller, ..sh("ulimit -n; echo $SECRET$GIT_DIR$GIT_AUTHOR_NAME") };
        assert_eq!(stdout(&lone.client, exec).await, "200\nOwner\n");
    });
}

#[tokio::test]
async fn no_zombies_or_descriptors_pile_up() {
    let sandbox = Sandbox::new(None);
    // So low a limit that a leak of one descriptor for each command would reach it.
    let lone = unconfined(&sandbox, "ulimit -n 48");
    for round in 0..120 {
        let exec = Exec { tty: round % 2 == 0, keep_stdin: true, ..sh("true & exit 3") };
        let result = lone.client.call(exec).await.unwrap();
        assert_eq!(how(&result), How::ExitCode(3));
        lone.client.call(argv(&["no-such-tool"])).await.unwrap();
    }
    let is_child = |entry: fs::DirEntry| {
        fs::read_to_string(entry.path().join("status"))
            .is_ok_and(|it| it.contains(&format!("PPid:\t{}\n", lone.pid())))
    };
    eventually("all are reaped", || !fs::read_dir("/proc").unwrap().flatten().any(is_child));

    // Running out is a refusal, and passes.
    let mut ids = (0..48).map(|id| id.to_string());
    let refusal = loop {
        let started =
            lone.client.call_as(&ids.next().unwrap(), Exec { detach: true, ..argv(&["sleep", "300"]) }).await;
        if started.is_err() {
            break started;
        }
    };
    refused(refusal, Code::Busy);
    kill(&lone.client, "0").await;
    kill(&lone.client, "1").await;
    stdout(&lone.client, sh("true")).await;
}

#[tokio::test]
async fn a_flood_that_nobody_reads_takes_no_memory_and_its_gap_is_exact() {
    let sandbox = Sandbox::new(None);
    let lone = unconfined(&sandbox, "");
    let flood = sh("echo START; dd if=/dev/zero bs=1M count=2048 2>/dev/null; echo BROKEN; exit 1");
    let (result, total) = (lone.client.call_as("it", flood).await.unwrap().result, (2 << 30) + 13);
    assert_eq!((how(&result), result.ending.as_ref().unwrap().output_bytes), (How::ExitCode(1), total));
    let [head, tail] = &result.output[..] else { panic!("{} chunks", result.output.len()) };
    assert!(head.data.starts_with(b"START\n") && tail.data.ends_with(b"BROKEN\n"));
    assert_eq!(result.omitted_bytes, total - (head.data.len() + tail.data.len()) as u64);

    let (mut reader, mut kept, mut gap) = (lone.client.follow("it", 0), 0, 0);
    while let Some(part) = reader.next().await.unwrap() {
        kept += part.chunks.iter().map(|chunk| chunk.data.len() as u64).sum::<u64>();
        gap += part.gap_bytes;
    }
    assert_eq!(kept + gap, total);
    assert!(kept > 1 << 20 && kept < 2 << 20, "{kept}");
    let status = fs::read_to_string(format!("/proc/{}/status", lone.pid())).unwrap();
    let peak_kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    assert!(peak_kib.trim_end_matches("kB").trim().parse::<u32>().unwrap() < 64 << 10, "{peak_kib}");
}

#[test]
fn its_commands_end_with_its_peer_or_with_sigterm() {
    with_each_user(async |sandbox| {
        for by_signal in [false, true] {
            let Lone { client, mut process } = unconfined(sandbox, "");
            let left = stdout(&client, sh("setsid sleep 300 >&- 2>&- & echo $!")).await;
            let id = by_signal.to_string();
            detach(&client, &id, sh("sleep 300")).await;
            let running = status(&client, &id).await.pid;
            if by_signal {
                signal(process.0.id(), Signal::TERM);
            } else {
                drop(client);
            }
            assert!(process.0.wait().unwrap().success());
            assert!(!is_alive(left.trim()) && !is_alive(running));
        }
    });
}

#[tokio::test]
async fn as_pid_1_no_signal_from_a_command_ends_it() {
    let (sandbox, wrapper) = (Sandbox::new(None), "unshare -rpf --mount-proc");
    skip_unless!(sandbox.tree.succeeds(&format!("{wrapper} true")), "a pid namespace cannot be made");
    let lone = unconfined(&sandbox, &format!("WRAPPER='{wrapper}'"));
    let line = "[ $PPID = 1 ] && for signal in $(seq 64) $(seq 64); do kill -$signal 1; done";
    stdout(&lone.client, sh(line)).await;
    assert_eq!(stdout(&lone.client, sh("echo alive")).await, "alive\n");
}

#[tokio::test]
async fn an_execd_that_a_command_started_is_part_of_that_command() {
    let sandbox = Sandbox::new(None);
    skip_unless!(installed("prlimit"));
    // An outer execd's tag, unless these tests already run under one.
    let hard = "prlimit --locks -o HARD --noheadings --raw";
    let before = format!("[ $({hard}) = unlimited ] && WRAPPER='prlimit --locks={}'", 1u64 << 61);
    let lone = unconfined(&sandbox, &before);
    let seen =
        lone.client.call_as("it", sh(&format!("setsid sleep 300 >&- 2>&- & {hard}"))).await.unwrap().result;
    let limits = fs::read_to_string(format!("/proc/{}/limits", lone.pid())).unwrap();
    assert_has(&limits, &[&format!(" {} ", text(&seen, false).trim())]);
    assert_eq!(status(&lone.client, "it").await.process_count, 1);
}
