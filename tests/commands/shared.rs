//! One command seen from several `execctl` calls.

use super::cli::{signalled, started};
use super::*;

#[test]
fn a_detached_command_is_listed_typed_into_waited_for_and_read() {
    each_user(|sandbox| {
        let line = "echo ready; read word; echo got $word; cat; exit 3 #\x1b[2J";
        for again in [false, true] {
            let ran = sandbox.execctl(&["run", "--detach", "--keep-stdin", "--id", "it", "sh", "-c", line]);
            assert_eq!((&*ran.ok(), ran.stderr.contains("nothing new was done")), ("it\n", again));
        }
        assert_eq!(sandbox.ctl("wait it --for rea.y").ok(), "ready\n");
        let listed = sandbox.ctl("ps").ok();
        assert!(listed.contains("\nit  running ") && listed.ends_with("#\\u{1b}[2J'\n"), "{listed}");
        sandbox.ctl("wait it --timeout 0.01").refused("busy");
        for _ in 0..2 {
            sandbox.ctl("input it --id once --line word").ok();
        }
        sandbox.execctl_with(seq(100_000), &["input", "it", "--close"]).ok();

        let waited = sandbox.ctl("wait it");
        assert_eq!((waited.code, &*waited.text()), (Some(1), "exit 3\n"));
        sandbox.ctl("wait it --for never").refused("no_match");
        let attached = sandbox.ctl("attach it");
        assert_eq!(attached.code, Some(3));
        assert!(attached.stdout == [b"ready\ngot word\n", &seq(100_000)[..]].concat());
        assert!(sandbox.ctl("output it --offset 15").stdout == seq(100_000));
        assert_eq!(sandbox.ctl("ps").ok(), "");
        sandbox.ctl("kill other").refused("not_found");
    });
}

#[test]
fn what_a_command_left_running_is_listed_and_killed() {
    each_user(|sandbox| {
        assert_eq!(
            sandbox.execctl(&["run", "--id", "it", "sh", "-c", "setsid sleep 300 & echo up"]).ok(),
            "up\n"
        );
        assert!(sandbox.ctl("ps").ok().contains("left running"));
        sandbox.ctl("kill it --signal STOP").ok();
        sandbox.ctl("kill it").ok();
        assert_eq!(sandbox.ctl("ps").ok(), "");
    });
}

#[test]
fn a_killed_run_takes_its_command_down() {
    let sandbox = Sandbox::new(None);
    signalled(started(&sandbox, &[], "setsid sleep 300 & echo up; sleep 300"), Signal::KILL);
    eventually("nothing runs", || sandbox.ctl("ps").ok().is_empty());
}

#[test]
fn a_run_with_an_id_is_picked_up_where_its_killed_caller_left_it() {
    let sandbox = Sandbox::new(None);
    let line = "echo ran >> runs; seq 600000; exit 3";
    let mut first = started(&sandbox, &["--id", "it"], line);
    eventually("it waits for its reader", || sandbox.ctl("ps").ok().contains("held"));
    first.kill().unwrap();
    first.wait().unwrap();
    let second = sandbox.execctl(&["run", "--id", "it", "sh", "-c", line]);
    assert_eq!((second.code, &*second.stderr), (Some(3), ""));
    assert!(second.stdout == seq(600_000));
    assert_eq!(sandbox.tree.read("runs"), "ran\n");
}

#[test]
fn two_callers_with_one_id_share_one_run() {
    let sandbox = Sandbox::new(None);
    let line = "echo ran >> runs; echo up; until [ -e go ]; do sleep 0.01; done; echo done; exit 3";
    let callers = [(); 2].map(|()| started(&sandbox, &["--id", "it"], line));
    sandbox.tree.write("go", "");
    for mut caller in callers {
        let mut rest = String::new();
        caller.stdout.take().unwrap().read_to_string(&mut rest).unwrap();
        assert_eq!((caller.wait().unwrap().code(), &*rest), (Some(3), "done\n"));
    }
    assert_eq!(sandbox.tree.read("runs"), "ran\n");
}

#[test]
fn after_a_restart_a_run_is_replayed_from_its_record() {
    let sandbox = Sandbox::new(None);
    let run = || sandbox.execctl(&["run", "--id", "it", "sh", "-c", "echo ran >> runs; seq 100000; exit 3"]);
    assert!(run().stdout == seq(100_000));
    sandbox.restart();
    let replayed = run();
    assert_eq!(replayed.code, Some(3));
    assert!(replayed.stdout.starts_with(b"1\n2\n") && replayed.stdout.ends_with(b"\n100000\n"));
    let gap = seq(100_000).len() - replayed.stdout.len();
    assert!(replayed.stderr.contains(&format!(" {gap} bytes")), "{}", replayed.stderr);
    assert_eq!(sandbox.tree.read("runs"), "ran\n");
}

#[test]
fn attach_takes_over_a_terminal_and_can_leave_it_running() {
    each_user(|sandbox| {
        let line = "stty size; while read go; do stty size; done";
        sandbox
            .execctl(&["run", "--detach", "--tty", "--size", "50x10", "--id", "it", "sh", "-c", line])
            .ok();
        sandbox.execctl(&["wait", "it", "--for", "10 50"]).ok();
        let mut person = Person::runs(sandbox, "attach", &["it"]);
        person.sees("10 50");
        person.types("\r");
        person.sees("40 120");
        person.types("~.");
        assert_eq!(person.waits(), Some(0));

        sandbox.ctl("resize it 100x30").ok();
        sandbox.ctl("input it --line x").ok();
        sandbox.execctl(&["wait", "it", "--for", "30 100"]).ok();
        assert_eq!(sandbox.ctl("screen it").ok(), "10 50\n\n40 120\nx\n30 100\n");
        sandbox.ctl("kill it").ok();
    });
}
