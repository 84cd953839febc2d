//! Runs that have a branch of their own.

use execd_client::branch::{Disposition, Plan};

use super::rig::*;
use super::*;

#[test]
fn a_dry_run_lists_its_changes_keeps_none_and_exits_as_its_command() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["edited", "gone"]);
        let before = sandbox.tree.snapshot();
        for code in [0, 3] {
            let line = format!("tee edited; rm gone; mkdir new; exit {code}");
            let ran = sandbox.execctl_with("in", &["run", "--dry-run", "--", "sh", "-c", &line]);
            assert_eq!(
                (ran.code, &*ran.text(), &*ran.stderr),
                (Some(code), "in", "M edited\nD gone\nA new/\n")
            );
        }
        assert_eq!(sandbox.tree.snapshot(), before);
        assert!(sandbox.undecided().is_empty());
    });
}

#[test]
fn an_atomic_run_commits_only_if_its_command_succeeds() {
    each_user(|sandbox| {
        for (flags, end, code) in [
            ("", "exit 3", 3),
            ("", "kill -9 $$", 137),
            (" --timeout 0.5", "sleep 100", 124),
            ("", "true", 0),
        ] {
            let ran = sandbox.ctl_sh(&format!("run --atomic{flags}"), &format!("touch new; {end}"));
            assert_eq!((ran.code, sandbox.tree.has("new")), (Some(code), code == 0), "{ran:?}");
            assert_has(
                &ran.stderr,
                &[if code == 0 { "A new\nexecctl: committed run-" } else { "execctl: aborted run-" }],
            );
        }
        assert_eq!(sandbox.ctl("run --atomic no-such-program").code, Some(127));
        assert!(sandbox.undecided().is_empty());
    });
}

#[test]
fn what_an_atomic_run_leaves_running_is_ended_before_its_changes_are_read() {
    each_user(|sandbox| {
        let line = "touch log; while :; do echo x >> log; done > /dev/null 2>&1 &";
        sandbox.ctl_sh("run --atomic", line).ok();
        assert!(sandbox.tree.has("log"));
    });
}

#[test]
fn a_deferred_run_keeps_its_branch_however_it_ends_and_says_how_to_go_on() {
    each_user(|sandbox| {
        sandbox.ctl("workspace create w .").ok();
        let ran = sandbox.ctl_sh("-w w run --defer b", "touch new; exit 3");
        assert_eq!(ran.code, Some(3));
        assert_has(&ran.stderr, &["A new\n", "`execctl -w w branch commit b`"]);
        sandbox.ctl_sh("run --defer b", "touch other").refused("exists");
        assert_eq!((sandbox.changes(), sandbox.tree.has("new")), ("A new\n".into(), false));
    });
}

#[test]
fn an_atomic_run_that_cannot_commit_keeps_its_branch() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["a"]);
        let running = sandbox.begin("run --atomic", "echo ours > a; echo; cat");
        sandbox.tree.write("a", "theirs");
        let conflict = finish(running);
        let sensitive = sandbox.ctl_sh("run --atomic", "touch .envrc");
        assert!(sandbox.tree.read("a") == "theirs" && !sandbox.tree.has(".envrc"));

        for (ran, said) in
            [(conflict, ["M a\n", "error[conflict]: "]), (sensitive, ["A .envrc\n", "error[sensitive]: "])]
        {
            assert_eq!(ran.code, Some(125));
            assert_has(&ran.stderr, &said);
            let way_on = ran.stderr.split('`').find(|it| it.starts_with("execctl branch commit")).unwrap();
            sandbox.ctl(way_on.strip_prefix("execctl ").unwrap()).ok();
        }
        assert!(sandbox.tree.read("a") == "ours\n" && sandbox.tree.has(".envrc"));
        sandbox.ctl_sh("run --atomic --allow-sensitive", "echo x > .envrc").ok();
        assert_eq!(sandbox.tree.read(".envrc"), "x\n");
    });
}

#[test]
fn an_atomic_run_whose_commit_cannot_be_undone_says_so() {
    let sandbox = Sandbox::new(None);
    let large = format!("truncate -s {} large", sandbox.limit("undo_bytes") + 1);
    sandbox.tree.sh(&large);
    let ran = sandbox.ctl("run --atomic rm large");
    assert_has(&ran.stderr, &["no undo: ", "committed run-"]);
    sandbox
        .ctl(&format!("branch undo {}", ran.stderr.split_whitespace().last().unwrap()))
        .refused("not_found");
}

#[test]
fn the_json_reply_has_the_output_the_changes_and_what_became_of_them() {
    let sandbox = Sandbox::new(None);
    for (flag, path, state, refusal) in [
        ("--dry-run", "a", "ABORTED", None),
        ("--atomic", "b", "COMMITTED", None),
        ("--review", "c", "OPEN", None),
        ("--atomic", ".envrc", "OPEN", Some("sensitive")),
    ] {
        let ran = sandbox.ctl_sh(&format!("--json run {flag}"), &format!("echo hi | tee {path}"));
        let result = &ran.json()["exec"];
        assert_eq!(result["output"][0]["data"], "aGkK");
        assert_eq!(result["changes"]["changes"][0]["path"], path);
        assert_eq!(result["branch"]["state"], format!("BRANCH_STATE_{state}"));
        assert_eq!(result["not_committed"]["code"].as_str(), refusal);
        assert_eq!(ran.code, Some(if refusal.is_some() { 125 } else { 0 }));
    }
}

#[test]
fn the_same_id_again_gives_the_same_answer_and_runs_nothing() {
    each_user(|sandbox| {
        let (dir, grant) = granted(sandbox);
        let line = "echo run >> ../granted/runs; echo x >> tally; echo out";
        for (id, flag) in ["--dry-run", "--atomic", "--defer b", "--review"].into_iter().enumerate() {
            let words = format!("{grant} --id {id:0>128} run {flag}");
            let first = sandbox.ctl_sh(&words, line);
            sandbox.restart();
            let again = sandbox.ctl_sh(&words, line);
            assert_eq!((again.ok(), &again.stderr), (first.ok(), &first.stderr));
            assert_eq!(dir.read("runs").lines().count(), id + 1);
        }
        assert_eq!(sandbox.tree.read("tally"), "x\n");
    });
}

#[test]
fn an_id_is_not_taken_for_another_command_or_disposition_and_never_runs_again() {
    let sandbox = Sandbox::new(None);
    sandbox.ctl("--id x run --dry-run touch a").ok();
    for words in ["--dry-run touch b", "--atomic touch a", "touch a"] {
        sandbox.ctl(&format!("--id x run {words}")).refused("id_conflict");
    }
    sandbox.ctl("gc").ok();
    assert_eq!(sandbox.ctl("--id x run --dry-run touch a").stderr, "A a\n");

    sandbox.ctl("--id y run --defer b touch a").ok();
    sandbox.ctl("--id y run --defer b touch b").refused("id_conflict");
    assert_eq!(sandbox.changes(), "A a\n");
    sandbox.ctl("branch abort b").ok();
    sandbox.ctl("branch create b").ok();
    sandbox.ctl("--id y run --defer b touch a").refused("id_expired");
    assert!(sandbox.changes().is_empty() && sandbox.tree.snapshot().is_empty());
}

#[test]
fn a_run_that_is_refused_leaves_no_branch_and_its_id_free() {
    each_user(|sandbox| {
        for (id, flag) in ["--atomic", "--defer b"].into_iter().enumerate() {
            let words = format!("--id {id} run {flag} --cwd {id} mkdir made");
            for _ in 0..2 {
                sandbox.ctl(&words).refused("not_found");
                assert!(sandbox.undecided().is_empty());
            }
            sandbox.tree.mkdir(id.to_string());
            for _ in 0..2 {
                let ran = sandbox.ctl(&words);
                ran.ok();
                assert_has(&ran.stderr, &[&format!("A {id}/made/\n")]);
            }
        }
    });
}

#[test]
fn flags_that_contradict_each_other_run_nothing() {
    let sandbox = Sandbox::new(None);
    for flags in ["--dry-run --atomic", "--review --defer b", "--atomic --detach", "--allow-sensitive"] {
        assert_eq!(sandbox.ctl(&format!("run {flags} touch a")).code, Some(125), "{flags}");
    }
    sandbox.execctl(&["run", "--defer", "", "touch", "a"]).refused("invalid_request");
    assert!(sandbox.undecided().is_empty() && !sandbox.tree.has("a"));
}

#[test]
fn a_run_that_is_killed_publishes_nothing_and_leaves_its_branch() {
    each_user(|sandbox| {
        for with in [Signal::KILL, Signal::TERM] {
            // The command takes its own end for a success.
            let mut running = sandbox.begin("run --atomic", "trap 'exit 0' TERM; touch new; echo; cat");
            let _stdin = running.stdin.take();
            signal(running.id(), with);
            let (ran, name) = (finish(running), sandbox.undecided().pop().unwrap());
            assert!(with == Signal::KILL || ran.stderr.contains(&name), "{ran:?}");
            eventually("the command is gone", || {
                !sandbox.ctl(&format!("--branch {name} ps")).ok().contains("cat")
            });
            assert_eq!(sandbox.ctl(&format!("branch changes {name}")).ok(), "A new\n");
            sandbox.ctl(&format!("branch abort {name}")).ok();
            assert!(!sandbox.tree.has("new"));
        }
    });
}

#[test]
fn a_dry_run_leaves_no_branch_whatever_ends_it() {
    each_user(|sandbox| {
        for (with, of_host) in
            [(Signal::HUP, false), (Signal::TERM, false), (Signal::KILL, false), (Signal::KILL, true)]
        {
            let mut host = Host::dying_at(sandbox, "no step");
            let mut running = sandbox.begin("run --dry-run", "touch new; echo; cat");
            let _stdin = running.stdin.take();
            signal(if of_host { host.process.id() } else { running.id() }, with);
            if of_host {
                host.process.wait().unwrap();
            }
            finish(running);
            assert!(with == Signal::KILL || sandbox.undecided().is_empty());
            eventually("no branch is left", || sandbox.undecided().is_empty());
            assert!(!sandbox.tree.has("new"));
        }
    });
}

#[test]
fn a_held_run_gives_all_of_its_output_and_all_of_its_changes() {
    each_user(|sandbox| {
        let line = "seq 150000; mkdir d; seq -f d/%060g 4000 | xargs touch";
        let numbers: String = (1..=150_000).map(|n| format!("{n}\n")).collect();
        let listed = sandbox.ctl_sh("--json run --dry-run", line).json();
        assert_eq!(listed["exec"]["changes"]["changes"].as_array().unwrap().len(), 4001);
        for flag in ["--dry-run", "--atomic"] {
            let ran = sandbox.ctl_sh(&format!("run {flag}"), line);
            assert!(ran.ok() == numbers);
            assert_eq!(ran.stderr.lines().filter(|line| line.starts_with("A d/")).count(), 4001);
        }
    });
}

#[test]
fn a_held_run_is_reached_by_its_id_and_a_kill_from_elsewhere_is_its_failure() {
    let sandbox = Sandbox::new(None);
    let mut running = sandbox.begin("--id x run --atomic", "touch half; echo out; cat");
    let _stdin = running.stdin.take();
    assert_eq!(sandbox.ctl("output x").ok(), "out\n");
    sandbox.ctl("kill x").ok();
    assert_has(&finish(running).stderr, &["execctl: aborted run-"]);
}

#[test]
fn a_killed_run_with_an_id_is_decided_by_its_retry() {
    each_user(|sandbox| {
        let line = "echo run >> runs; echo; cat";
        let mut running = sandbox.begin("--id x run --atomic", line);
        let _stdin = running.stdin.take();
        signal(running.id(), Signal::KILL);
        finish(running);
        assert!(!sandbox.tree.has("runs"));
        finish(sandbox.begin("--id x run --atomic", line)).ok();
        assert_eq!(sandbox.tree.read("runs"), "run\n");
    });
}

#[test]
fn a_review_without_a_terminal_defers_and_says_how_to_go_on() {
    each_user(|sandbox| {
        let ran = sandbox.execctl_with("y\n", &["run", "--review", "sh", "-c", "echo text > new"]);
        let name = sandbox.undecided().pop().unwrap();
        assert_eq!(ran.ok(), "");
        assert_has(&ran.stderr, &["A new\n", "\n+text\n", &format!("`execctl branch commit {name}`")]);
        assert!(!sandbox.tree.has("new") && !ran.stderr.contains('\x1b'));
        assert_has(&sandbox.ctl("run --review true").stderr, &["changed nothing"]);
        assert_eq!(sandbox.undecided(), [name]);
    });
}

#[tokio::test]
async fn the_library_takes_any_pair_of_dispositions() {
    let sandbox = Sandbox::new(None);
    let _host = Host::dying_at(&sandbox, "no step");
    let host = Client::connect(&sandbox.own_socket()).await.unwrap();
    let workspace = host.call(Open { caller: at_home(&sandbox.home), ..open(&sandbox.tree) }).await.unwrap();
    let client = host.in_workspace(&workspace.name, &workspace.incarnation);
    for (id, state) in [("true", BranchState::Committed), ("false", BranchState::Open)] {
        let exec = sh(&format!("touch {id}; {id}"));
        let plan = Plan::new(Disposition::Commit, Disposition::Keep);
        let result = client.run_held(id, exec, plan).await.unwrap().result;
        assert_eq!((result.branch.unwrap().state(), &*result.changes.unwrap().changes[0].path), (state, id));
    }
    assert!(sandbox.tree.has("true") && !sandbox.tree.has("false"));
}

#[test]
fn the_retry_of_an_atomic_run_whose_branch_was_aborted_is_no_success() {
    let sandbox = Sandbox::new(None);
    assert_eq!(sandbox.ctl("--id x run --atomic touch .envrc").code, Some(125));
    sandbox.ctl(&format!("branch abort {}", sandbox.undecided()[0])).ok();
    let again = sandbox.ctl("--id x run --atomic --allow-sensitive touch .envrc");
    assert_has(&again.stderr, &["error[already_settled]: "]);
    assert_eq!((again.code, sandbox.tree.has(".envrc")), (Some(125), false));
}

#[test]
fn a_command_that_was_killed_is_no_success_whatever_it_exits_with() {
    let sandbox = Sandbox::new(None);
    let line = "trap 'exit 0' TERM; touch half; echo; while :; do sleep 0.01; done";
    let running = sandbox.begin("--id x run --atomic", line);
    sandbox.ctl(&format!("--branch {} kill x", sandbox.undecided()[0])).ok();
    assert_has(&finish(running).stderr, &["A half\n", "execctl: aborted run-"]);
    assert!(!sandbox.tree.has("half"));
}

#[test]
fn callers_that_share_an_id_share_one_run_and_one_decision() {
    let sandbox = Sandbox::new(None);
    for (id, flag) in ["--atomic", "--dry-run", "--atomic"].into_iter().enumerate() {
        let words = format!("--id {id} run {flag}");
        let mut callers = [(); 3].map(|()| sandbox.begin(&words, "printf x >> tally; echo; cat"));
        callers.iter_mut().for_each(|caller| drop(caller.stdin.take()));
        for ran in callers.map(finish) {
            ran.ok();
            assert_has(&ran.stderr, &[" tally\n"]);
        }
    }
    assert_eq!(sandbox.tree.read("tally"), "xx");
}
