//! Requests and grants outlast connections, cells and hosts.

use super::*;

const ASK: &[&str] = &["--id", "r", "grant", "request", "--allow-read", "../data", "--why", "x", "--detach"];

#[test]
fn a_killed_host_neither_loses_nor_approves_a_request() {
    each_host(|host| {
        let (wire, data, other) = (host.with_workspace(), beside(host, "data"), beside(host, "other"));
        wire.grant("given", reading(&other));
        wire.send("r", waiting(reading(&data)));
        host.connect().to("w").await_request("r");
        host.kill();
        // As when newer replies have pushed its first one out.
        host.tamper("UPDATE actions SET reply = NULL WHERE id = 'given'");
        host.start();

        let (operator, agent) = (host.connect().to("w"), agent(host));
        agent.send("r", waiting(reading(&data)));
        assert_eq!(operator.sh("cat ../other/file; ! cat ../data/file"), "other");
        assert_eq!(operator.state_of("r"), GrantState::Pending);
        let given = agent.call_as("given", waiting(reading(&other))).unwrap();
        assert_eq!((given.replayed, given.result.state()), (true, GrantState::Allowed));
        operator.call(allow("r")).unwrap();
        let answer = agent.answer::<RequestGrant>("r").unwrap();
        assert_eq!((answer.replayed, answer.result.state()), (true, GrantState::Allowed));
    });
}

#[test]
fn a_request_expires_under_the_next_host() {
    let mut host = Served::new();
    host.with_workspace().ask("r", reading(beside(&host, "data").root));
    host.terminate();
    host.tamper("UPDATE grants SET expires_ms = 1");
    host.start();
    let closed = host.connect().to("w").call(ShowGrant { request: "r".into(), wait: true }).unwrap();
    assert_eq!(closed.state(), GrantState::Expired);
}

#[test]
fn a_decision_and_its_policy_are_recorded_together() {
    for (step, state, revision) in
        [("grant:deciding", GrantState::Pending, 1), ("grant:decided", GrantState::Allowed, 2)]
    {
        let mut host = Served::unstarted(None);
        host.start_doomed(step);
        let wire = host.with_workspace();
        wire.ask("r", reading(beside(&host, "data").root));
        wire.send("yes", allow("r"));
        host.ended();
        host.start();
        let wire = host.connect().to("w");
        assert_eq!((wire.state_of("r"), wire.describe().policy_revision), (state, revision));
        assert_eq!(wire.succeeds("cat ../data/file"), revision == 2);
        assert_eq!(wire.call_as("yes", allow("r")).unwrap().replayed, revision == 2);
    }
}

#[test]
fn a_grant_outlasts_stop_and_rebuild_but_not_the_workspace() {
    let host = Served::new();
    let (wire, data, other) = (host.with_workspace(), beside(&host, "data"), beside(&host, "other"));
    wire.grant("r", reading(&data));
    host.ctl("workspace stop w").ok();
    host.ctl("workspace start w").ok();
    for policy in [None, Some(reading(&other)), None] {
        wire.call(Rebuild { name: "w".into(), policy, ..Rebuild::default() }).unwrap();
        assert_eq!(wire.sh("cat ../data/file"), "data");
    }
    // Rebuilding has not made it a part of the policy.
    wire.call(revoke("r")).unwrap();
    assert_eq!(wire.describe().policy, Some(reading(&other)));
    wire.grant("again", reading(&data));
    host.ctl("workspace destroy w").ok();
    assert!(!host.with_workspace().succeeds("cat ../data/file"));
}

#[test]
fn a_directorys_grant_holds_whatever_policy_the_next_call_names() {
    each_user(|sandbox| {
        sandbox.outside.write("data/file", "data");
        sandbox.outside.mkdir("other");
        let with_flags = || sandbox.ctl("--allow-read ../other run -- cat ../data/file");
        sandbox.execctl(ASK).ok();
        sandbox.ctl("--allow-read ../other run --detach -- sleep 600").ok();
        sandbox.ctl("-C . grant allow r").ok();
        // The same flags as before still join the cell that is in use, and so do none.
        assert_eq!(with_flags().ok(), "data");
        assert_eq!(sandbox.sh("cat ../data/file").ok(), "data");
        sandbox.restart();
        assert_eq!(sandbox.sh("cat ../data/file; ! ls ../other").ok(), "data");
        assert_eq!(with_flags().ok(), "data");
    });
}

#[test]
fn an_on_demand_host_stays_while_a_request_is_pending() {
    // The host beside it, which is used for longer and has nothing pending, shows when it would have left.
    let [asking, idle] = [None, None].map(Sandbox::new);
    asking.outside.write("data/file", "data");
    asking.execctl(ASK).ok();
    idle.sh("sleep 1").ok();
    eventually("the idle host has left", || !idle.own_socket().exists());
    assert!(asking.own_socket().exists());
    asking.ctl("grant allow r").ok();
    eventually("its host has left too", || !asking.own_socket().exists());
    assert_eq!(asking.sh("cat ../data/file").ok(), "data");
}
