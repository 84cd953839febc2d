//! Limits. Those in this file are a policy's, on a host with no delegated cgroup. Each load here ends by itself, even
//! if its limit fails. The limits that need a cgroup are checked by tests/vm/run.

mod edges;
mod floods;
mod hangs;
mod proxy_times;
mod times;

use crate::harness::*;

/// Forks sleepers until one is refused, or there are 100. Prints how many it got, and with `hold` then waits.
const FORKER: &str = r#"$| = 1; my $n = 0;
    while ($n < 100) { my $pid = fork // last; $pid or sleep(100), exit; $n++ }
    print "$n\n"; sleep 50 if @ARGV; exit($n < 100)"#;

fn run(sandbox: &Sandbox, flags: &[&str], command: &[&str]) -> Ran {
    sandbox.execctl(&[flags, &["run", "--"], command].concat())
}

fn forked(ran: &Ran) -> u32 {
    ran.text().trim().parse().unwrap_or_else(|_| panic!("{ran:?}"))
}

#[test]
fn a_limit_that_needs_a_cgroup_is_refused_without_one() {
    each_user(|sandbox| {
        for flags in [["--memory", "64M"], ["--cpus", "0.5"]] {
            assert!(run(sandbox, &flags, &["touch", "ran"]).refused("unsupported").contains("cgroup"));
            let create = ["workspace", "create", "w", ".", "--no-start"];
            sandbox.execctl(&[&create[..], &flags].concat()).refused("unsupported");
        }
        assert!(!sandbox.tree.path("ran").exists());
    });
}

#[test]
fn limits_are_checked_at_their_edges() {
    let sandbox = Sandbox::new(None);
    let with = |flag, value| run(&sandbox, &[flag, value], &["true"]);
    with("--memory", "4194303").refused("invalid_request");
    with("--memory", "4194304").refused("unsupported");
    for (within, past) in [("0.01", "0.009"), ("4096", "4096.001")] {
        with("--cpus", within).refused("unsupported");
        assert!(with("--cpus", past).stderr.contains("from 0.01 to 4096"));
    }
    with("--pids", "4194305").refused("invalid_request");
    with("--tmp-size", "4095").refused("invalid_request");
    with("--tmp-size", "1048577T").refused("invalid_request");
    for (flag, value) in [("--pids", "4194304"), ("--tmp-size", "4096"), ("--tmp-size", "1048576T")] {
        with(flag, value).ok();
    }
}

#[test]
fn the_means_of_a_limit_are_named() {
    each_user(|sandbox| {
        sandbox.ctl("workspace create w . --pids 20").ok();
        let hello = sandbox.execctl_with(r#"{"hello": {}}"#, &["-w", "w", "call"]).json()["hello"].take();
        assert_eq!(hello["limits"]["pids"], "20");
        assert!(hello["protections"].as_array().unwrap().contains(&"rlimit_nproc".into()), "{hello}");
        let shown = sandbox.ctl("workspace show w").ok();
        assert_has(&shown, &["pids:            20\nlimited by:      rlimit_nproc\n"]);
    });
}

#[test]
fn a_command_that_takes_every_process_is_ended_and_the_next_works() {
    each_user(|sandbox| {
        sandbox.ctl("workspace create w . --pids 20").ok();
        sandbox.ctl("-w w --id bystander run --detach sleep 100").ok();
        for (hold, code) in [(&["hold"][..], 137), (&[], 1)] {
            let ran = run(sandbox, &["-w", "w"], &[&["perl", "-e", FORKER], hold].concat());
            assert!(ran.stderr.contains("out of processes"), "{ran:?}");
            // On a slow machine either may be killed before it has said a word.
            assert!(ran.code == Some(137) || ran.code == Some(code), "{ran:?}");
            assert!(ran.stdout.is_empty() || (11..=18).contains(&forked(&ran)), "{ran:?}");
            assert_eq!(run(sandbox, &["-w", "w"], &["sh", "-c", "echo next | cat | cat"]).ok(), "next\n");
        }
        let listed = sandbox.ctl("-w w ps").ok();
        assert!(listed.contains("bystander") && !listed.contains("perl"), "{listed}");
        assert!(sandbox.ctl("-w w log").ok().contains("out of processes"));
    });
}

#[test]
fn a_bomb_that_outlives_its_command_is_ended() {
    each_user(|sandbox| {
        // It doubles seven times, and only once its command has ended.
        let bomb = "exit if fork; sleep 1 until -e 'go'; for (1..7) { fork } sleep 100";
        sandbox.ctl("workspace create w . --pids 20").ok();
        run(sandbox, &["-w", "w"], &["perl", "-e", bomb]).ok();
        sandbox.tree.write("go", "");
        eventually("it is ended", || sandbox.ctl("-w w ps -a").ok().contains("out of processes"));
        eventually("none is left", || !sandbox.ctl("-w w ps").ok().contains("perl"));
    });
}

#[test]
fn a_command_within_its_limit_or_failing_by_itself_is_left_alone() {
    each_user(|sandbox| {
        let ran = run(sandbox, &["--pids", "120"], &["perl", "-e", FORKER]);
        assert_eq!((ran.ok().as_str(), ran.stderr.as_str()), ("100\n", ""));
        let ran = run(sandbox, &["--pids", "120"], &["false"]);
        assert_eq!((ran.code, ran.stderr.as_str()), (Some(1), ""));
    });
}

#[test]
fn branches_share_their_workspaces_processes_and_other_workspaces_do_not() {
    each_user(|sandbox| {
        sandbox.outside.mkdir("other");
        for (name, dir) in [("w", "."), ("other", "../other")] {
            sandbox.execctl(&["workspace", "create", name, dir, "--pids", "150"]).ok();
            assert_eq!(run(sandbox, &["-w", name], &["perl", "-e", FORKER]).ok(), "100\n");
        }
        sandbox.ctl("-w w branch create b").ok();
        assert!(forked(&run(sandbox, &["-w", "w", "--branch", "b"], &["perl", "-e", FORKER])) < 50);
    });
}

#[test]
fn temporary_directories_have_a_size() {
    each_user(|sandbox| {
        let sizes = "for dir in /tmp /var/tmp /dev/shm; do echo $(($(stat -f -c '%b * %S' $dir))); done";
        let usual = sandbox.limit("tmp_bytes");
        assert!(usual <= 4 << 30);
        assert_eq!(sandbox.sh(sizes).ok(), format!("{usual}\n").repeat(3));

        let fill = "for dir in /tmp /var/tmp /dev/shm; do
            head -c 1M /dev/zero >$dir/a || exit; echo >$dir/b && exit 9; rm $dir/*
            seq -f $dir/%g 300 | xargs touch 2>/dev/null && exit 8; done; true";
        run(sandbox, &["--tmp-size", "1M"], &["sh", "-c", fill]).ok();
    });
}
