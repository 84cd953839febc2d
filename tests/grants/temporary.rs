//! Grants for one command, and for as long as an agent runs.

use super::*;

const LOOK: &str = "cat ../data/file";

fn allow_for(request: &str, term: GrantTerm) -> AllowGrant {
    AllowGrant { term: term.into(), ..allow(request) }
}

impl Wire {
    #[track_caller]
    fn await_revoked(&self, id: &str) {
        eventually("it is revoked", || self.state_of(id) == GrantState::Revoked);
    }
}

#[test]
fn a_grant_for_one_command_reaches_the_next_and_no_later_one() {
    each_host(|host| {
        let (data, wire) = (beside(host, "data"), host.with_workspace());
        wire.ask("r", reading(&data.root));
        assert_has(&host.ctl("grant allow r --for command").ok(), &["allowed", "--for command"]);
        wire.call(write("note", "no command")).unwrap();
        assert_eq!([wire.succeeds(LOOK), wire.succeeds(LOOK)], [true, false]);
        wire.await_revoked("r");

        wire.ask("held", reading(&data.root));
        wire.call(allow_for("held", GrantTerm::Command)).unwrap();
        assert_eq!(host.ctl_sh("-w w run --dry-run", LOOK).ok(), "data");
        assert!(!wire.succeeds(LOOK));
        wire.await_revoked("held");
    });
}

#[test]
fn a_detached_command_keeps_it_until_it_ends_though_nobody_waits() {
    let host = Served::new();
    let (data, wire) = (beside(&host, "data"), host.with_workspace());
    wire.ask("r", reading(&data.root));
    wire.call(allow_for("r", GrantTerm::Command)).unwrap();
    wire.start_held(":", LOOK);
    assert_eq!((wire.state_of("r"), wire.finish_held()), (GrantState::Allowed, "data".into()));
    wire.await_revoked("r");
    assert!(!wire.succeeds(LOOK));
}

#[test]
fn a_grant_for_an_agent_ends_with_its_connection() {
    let host = Served::new();
    let (data, operator) = (beside(&host, "data"), host.with_workspace());
    operator.ask("own", reading(&data.root));
    refused(operator.call(allow_for("own", GrantTerm::Agent)), Code::WrongPhase);
    assert_eq!(operator.state_of("own"), GrantState::Pending);

    let agent = agent(&host);
    agent.ask("r", reading(&data.root));
    operator.call(allow_for("r", GrantTerm::Agent)).unwrap();
    refused(operator.call(allow("r")), Code::AlreadySettled);
    assert_eq!([agent.succeeds(LOOK), agent.succeeds(LOOK)], [true; 2]);
    drop(agent);
    operator.await_revoked("r");
    assert!(!operator.succeeds(LOOK));
}

#[test]
fn a_temporary_grant_ends_with_a_revoke_and_with_the_host() {
    let mut host = Served::new();
    let (data, wire) = (beside(&host, "data"), host.with_workspace());
    for id in ["revoked", "cut"] {
        wire.ask(id, reading(&data.root));
        wire.call(allow_for(id, GrantTerm::Command)).unwrap();
        if id == "revoked" {
            wire.call(revoke(id)).unwrap();
            assert!(!wire.succeeds(LOOK));
        }
    }
    host.kill_and_start();
    let wire = host.connect().to("w");
    assert_eq!((wire.state_of("cut"), wire.succeeds(LOOK)), (GrantState::Revoked, false));
}

#[test]
fn a_connection_that_waits_can_be_allowed_for_its_command_alone() {
    let (host, server) = (Served::new(), Server::start());
    let (runner, operator) = (host.with_workspace(), host.connect().to("w"));
    let fetch = format!("curl -fsS http://{}/", server.address);
    let caller = Some(Caller { ask: true, ..Caller::default() });
    runner.send("c", Exec { caller, ..sh(&format!("{fetch} && {fetch}")) });
    let asked =
        operator.call(ListGrants { wait_ms: 60_000, ..ListGrants::default() }).unwrap().grants.remove(0);
    operator.call(allow_for(&asked.request, GrantTerm::Command)).unwrap();
    assert_eq!(text(&runner.answer::<Exec>("c").unwrap().result, false), "hellohello");
    assert!(!runner.succeeds(&fetch));
    operator.await_revoked(&asked.request);
}
