//! Who may answer, which answer counts, and who hears it.

use super::*;

#[test]
fn each_answer_goes_to_the_request_that_waits_for_it() {
    let (host, operator) = Served::ready();
    let (agent, data) = (agent(&host), beside(&host, "data"));
    for id in ["first", "second"] {
        agent.send(id, waiting(reading(&data)));
        operator.await_request(id);
    }
    operator.call(DenyGrant { note: "not now".into(), ..deny("second") }).unwrap();
    let denied = agent.answer::<RequestGrant>("second").unwrap().result;
    assert_eq!((denied.state(), &*denied.note, &denied.granted), (GrantState::Denied, "not now", &None));
    assert!(!agent.succeeds("cat ../data/file"));

    operator.call(allow("first")).unwrap();
    let allowed = agent.answer::<RequestGrant>("first").unwrap().result;
    assert_eq!((allowed.granted, allowed.resolved), (Some(reading(&data)), None));
    assert_eq!(agent.sh("cat ../data/file"), "data");
}

#[test]
fn an_agent_cannot_list_or_answer() {
    let (host, operator) = Served::ready();
    let (agent, data) = (agent(&host), beside(&host, "data"));
    assert_eq!(agent.ask("r", reading(&data)).resolved, None);
    refused(agent.call(allow("r")), Code::Denied);
    refused(agent.call(deny("r")), Code::Denied);
    refused(agent.call(revoke("r")), Code::Denied);
    refused(agent.call(ListGrants::default()), Code::Denied);
    assert_eq!(operator.state_of("r"), GrantState::Pending);
}

#[test]
fn the_first_answer_wins() {
    let host = Served::new();
    let (wire, data) = (host.with_workspace(), beside(&host, "data"));
    ["yes", "no"].into_iter().for_each(|id| drop(wire.ask(id, writing(&data))));
    refused(wire.call(revoke("yes")), Code::WrongPhase);
    let (yes, no) = (wire.call(allow("yes")).unwrap(), wire.call(deny("no")).unwrap());
    assert_eq!((wire.call(allow("yes")).unwrap(), wire.call(deny("no")).unwrap()), (yes.clone(), no));
    refused(wire.call(deny("yes")), Code::AlreadySettled);
    refused(wire.call(allow_part("yes", reading(&data))), Code::AlreadySettled);
    refused(wire.call(allow("no")), Code::AlreadySettled);
    refused(wire.call(revoke("no")), Code::AlreadySettled);
    assert_eq!(wire.describe().policy_revision, yes.policy_revision);
    wire.call(revoke("yes")).unwrap();
    refused(wire.call(allow("yes")), Code::AlreadySettled);

    let log: Vec<_> = wire.log().into_iter().filter(|it| it.action == "grant" && it.id == "yes").collect();
    let endings: Vec<_> = log.iter().map(|it| (&*it.ending, it.policy_revision)).collect();
    assert_eq!(endings, [("pending", 1), ("allowed", 2), ("revoked", 3)]);
    assert!(log.iter().all(|it| it.subject.contains(&path_str(&data)) && it.role == "operator"));
}

#[test]
fn of_two_answers_at_once_exactly_one_counts() {
    let host = Served::new();
    let (wire, other, data) = (host.with_workspace(), host.connect(), beside(&host, "data"));
    for id in ["a", "b", "c", "d"] {
        wire.ask(id, reading(data.mkdir(id).root));
        let (yes, no) = (fresh_id(), fresh_id());
        wire.send(&yes, allow(id));
        other.send(&no, deny(id));
        let (allowed, denied) =
            (wire.answer::<AllowGrant>(&yes).is_ok(), other.answer::<DenyGrant>(&no).is_ok());
        assert_ne!(allowed, denied);
        assert_eq!(wire.succeeds(&format!("ls ../data/{id}")), allowed);
    }
}

#[test]
fn an_operator_can_allow_a_part_and_no_more() {
    each_host(|host| {
        let (wire, data, other) = (host.with_workspace(), beside(host, "data"), beside(host, "other"));
        let small = beside(host, "data/small");
        data.symlink("link", beside(host, "private").root);
        wire.ask("r", Policy { allow_write: vec![path_str(&data)], ..reading(&other) });
        for more in [writing(&other), reading(data.path("link")), reading(host.outside.path("private"))] {
            refused(wire.call(allow_part("r", more)), Code::InvalidRequest);
        }
        for _ in 0..2 {
            let allowed = wire.call(allow_part("r", reading(&small))).unwrap();
            assert_eq!(allowed.granted, Some(reading(&small)));
        }
        refused(wire.call(allow("r")), Code::AlreadySettled);
        assert_eq!(
            wire.sh("cat ../data/small/file ../data/file ../other/file; ! touch ../data/small/x"),
            "data/small"
        );
    });
}

#[test]
fn stop_destroy_and_expiry_each_close_a_pending_request() {
    let (host, operator) = Served::ready();
    let (agent, data) = (agent(&host), beside(&host, "data"));
    let brief = RequestGrant { timeout_ms: 1, ..waiting(reading(&data)) };
    assert_eq!(agent.call_as("brief", brief).unwrap().result.state(), GrantState::Expired);
    refused(operator.call(allow("brief")), Code::AlreadySettled);

    for (verb, state) in [("stop", GrantState::Stopped), ("destroy", GrantState::Destroyed)] {
        host.ctl("workspace start w").ok();
        agent.send(verb, waiting(reading(&data)));
        operator.await_request(verb);
        host.execctl(&["workspace", verb, "w"]).ok();
        assert_eq!(agent.answer::<RequestGrant>(verb).unwrap().result.state(), state);
        refused(operator.call(allow(verb)), Code::AlreadySettled);
        assert!(agent.call(asking(reading(&data))).is_err());
    }
}
