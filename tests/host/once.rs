//! The host's own actions and execd's share one ledger.

use super::*;

fn held(exec: Exec, on_success: Disposition) -> RunHeld {
    let on_failure = Disposition::Abort.into();
    RunHeld { exec: Some(exec), on_success: on_success.into(), on_failure, ..RunHeld::default() }
}

#[test]
fn the_id_of_a_running_command_is_refused_to_the_hosts_own_actions_and_stays_taken_after_a_kill() {
    each_host(|host| {
        let (wire, other) = (host.with_workspace(), host.connect().to("w"));
        start_counted(&wire, &host.tree);
        refused(other.call_as("it", held(counted(), Disposition::Commit)), Code::IdConflict);
        refused(
            other.call_as("it", CreateBranch { name: "b".into(), ..CreateBranch::default() }),
            Code::IdConflict,
        );
        refused(other.call_as("it", commit("nosuch")), Code::IdConflict);
        host.kill_and_start();
        in_doubt(host.connect().to("w").call_as("it", counted()), Code::OutcomeUnknown);
        assert_eq!(host.tree.read("runs"), "run\n");
    });
}

#[test]
fn the_id_of_a_held_run_is_refused_to_execds_actions() {
    each_host(|host| {
        let (wire, other) = (host.with_workspace(), host.connect().to("w"));
        wire.send("it", held(Exec { keep_stdin: true, ..sh("echo run >> runs; cat") }, Disposition::Commit));
        eventually("it runs", || other.call(Output { command: "it".into(), ..Output::default() }).is_ok());
        refused(other.call_as("it", sh("echo run >> runs")), Code::IdConflict);
        other.call(Input { command: "it".into(), close: true, ..Input::default() }).unwrap();
        assert_eq!(
            wire.answer::<RunHeld>("it").unwrap().result.branch.unwrap().state(),
            BranchState::Committed
        );
        assert_eq!(host.tree.read("runs"), "run\n");
    });
}

#[test]
fn a_held_run_is_finished_by_the_next_host_whichever_step_it_was_cut_off_at() {
    skip_unless!(cfg!(debug_assertions), "only a debug build dies at a step");
    let steps =
        ["run:intended", "run:ended", "commit:intended", "commit:applied", "commit:recorded", "run:decided"];
    each_host(|host| {
        let traces = host.outside.mkdir("traces");
        let policy = Some(writing(&traces));
        host.workspace(Create { policy, ..create("w", &host.tree) });
        for step in steps {
            let line = format!("echo run >> ../traces/{step}; echo once >> {step}; echo out");
            let run = held(sh(&line), Disposition::Commit);
            host.terminate();
            host.start_doomed(step);
            host.connect().to("w").send(step, run.clone());
            host.ended();
            host.start();
            let wire = host.connect().to("w");
            eventually("nothing is undecided", || {
                wire.call(ListBranches::default()).unwrap().branches.is_empty()
            });
            let result = wire.call_as(step, run).unwrap().result;
            assert_eq!(
                (text(&result, false), &*result.changes.unwrap().changes[0].path),
                ("out\n".into(), step)
            );
            assert_eq!([traces.read(step), host.tree.read(step)], ["run\n", "once\n"]);
        }
    });
}

#[test]
fn a_run_in_a_branch_commits_nothing_to_the_workspace() {
    let (_host, wire) = Served::ready();
    wire.call(CreateBranch { name: "b".into(), ..CreateBranch::default() }).unwrap();
    let run = held(sh("true"), Disposition::Commit);
    let reply = wire.exchange(&Request { branch: "b".into(), ..wire.request("it", run.clone()) });
    assert!(reply.error().unwrap().is(Code::InvalidRequest));
    refused(wire.call(RunHeld { from: "b".into(), ..run }), Code::InvalidRequest);
    assert_eq!(wire.call(ListBranches { all: true, ..ListBranches::default() }).unwrap().branches.len(), 1);
}

#[test]
fn an_agent_may_hold_a_run_and_may_not_commit_it() {
    let (host, agent) = Served::ready();
    agent.call(Narrow { name: "w".into() }).unwrap();
    assert_eq!(agent.call(held(sh("touch a"), Disposition::Abort)).unwrap().changes.unwrap().total, 1);
    refused(agent.call(held(sh("touch a"), Disposition::Commit)), Code::Denied);
    let on_failure = Disposition::Commit.into();
    refused(
        agent.call(RunHeld { on_failure, ..held(sh("touch a; false"), Disposition::Keep) }),
        Code::Denied,
    );
    assert!(!host.tree.has("a"));
}

#[test]
fn a_reply_that_cannot_be_sent_closes_its_connection() {
    let host = Served::new();
    let (wire, other) = (host.with_workspace(), host.connect().to("w"));
    wire.send_request(&Request { cancel_on_disconnect: true, ..wire.request("it", counted()) });
    await_run(&host.tree);
    wire.stop_reading();
    wire.send("hello", Hello {});
    let waited = other.call(Wait { command: "it".into(), ..Wait::default() }).unwrap();
    assert!(waited.status.unwrap().ending.unwrap().killed);
}
