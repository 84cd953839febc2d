//! What the host admits.

use super::*;

#[test]
fn what_the_workspace_has_already_succeeds_at_once() {
    each_host(|host| {
        let (wire, data) = (host.with_workspace(), beside(host, "data"));
        wire.grant("r", reading(&data));
        let revision = wire.describe().policy_revision;
        for wanted in [reading(data.path("file")), writing(&host.tree), reading("/usr/bin")] {
            assert_eq!(wire.call(waiting(wanted)).unwrap().state(), GrantState::Covered);
        }
        assert_eq!(wire.describe().policy_revision, revision);
        // Only what is lacking goes to the operator.
        let both = Policy { allow_write: vec![path_str(data.path("file"))], ..reading(&data) };
        assert_eq!(wire.ask("more", both).resolved, Some(writing(data.path("file"))));
    });
}

#[test]
fn what_nobody_could_allow_is_refused_for_good_and_an_agent_is_not_told_why() {
    let host = Served::new();
    host.tree.commit_all();
    host.tree.write_each(&[".env", "sealed"], "");
    host.tree.symlink("link", host.state());
    let policy = Policy { hide: vec![".env".into()], read_only: vec!["sealed".into()], ..Policy::default() };
    let (operator, agent) =
        (host.workspace(Create { policy: Some(policy), ..create("w", &host.tree) }), agent(&host));
    let ruled_out = [
        reading(host.outside.path("missing")),
        reading(host.state()),
        reading(host.tree.path("link")),
        writing(&host.outside),
        reading("/"),
        Policy { allow_socket: vec![path_str(&host.socket)], ..Policy::default() },
        reading(host.tree.path(".env")),
        writing(host.tree.path("sealed")),
        writing(host.tree.path(".git/hooks")),
    ];
    let errors = ruled_out.map(|wanted| refused(agent.call(asking(wanted)), Code::Denied));
    assert!(errors.iter().all(|error| *error == errors[0] && error.retry() == Retry::Never), "{errors:?}");
    assert!(refused(operator.call(asking(reading(host.state()))), Code::Denied).message.contains("state"));
    assert_eq!(operator.call(ListGrants { all: true, ..ListGrants::default() }).unwrap().grants, []);
}

#[test]
fn a_root_host_grants_no_more_than_the_owner_could_reach() {
    skip_unless!(has_root());
    let host = Served::new();
    let (work, roots) =
        (Tree { owner: Some(ALICE), ..host.outside.clone() }.mkdir("hers"), beside(&host, "roots"));
    let alice = host.connect_as(ALICE).to("w");
    alice.call(create("w", &work)).unwrap();
    refused(alice.call(asking(writing(&roots))), Code::Denied);
    alice.ask("r", reading(&roots));

    let bob = host.connect_as(BOB);
    assert_eq!(bob.call(ListGrants::default()).unwrap().grants, []);
    refused(bob.call(allow("r")), Code::NotFound);
    assert_eq!(host.connect().call(allow("r")).unwrap().owner, ALICE);
    assert_eq!(alice.sh("cat ../roots/file"), "roots");
    roots.chmod("file", 0o600);
    assert!(!alice.succeeds("cat ../roots/file"));
}

#[test]
fn a_ceiling_rules_out_what_is_above_it() {
    let mut host = Served::new();
    let (data, other) = (beside(&host, "data"), beside(&host, "other"));
    data.symlink("link", &other.root);
    host.with_workspace().ask("early", reading(&other));
    host.terminate();
    host.outside.write("ceiling.toml", "allow_read = ['data']\nallow_net = ['*.example.test']\n");
    host.start_with(host.serve().arg("--ceiling").arg(host.outside.path("ceiling.toml")));

    let wire = agent(&host);
    for wanted in [writing(&data), reading(&other), reading(data.path("link")), hosts("all"), hosts("b.test")]
    {
        assert_eq!(refused(wire.call(asking(wanted)), Code::Denied).retry(), Retry::Never);
    }
    wire.ask("path", reading(data.path("file")));
    wire.ask("host", hosts("a.example.test"));
    refused(host.connect().call(allow("early")), Code::Denied);
}

#[test]
fn a_request_is_bounded_in_size() {
    let (_host, wire) = Served::ready();
    let ports = |count: usize| Policy { allow_port: (2000..).take(count).collect(), ..Policy::default() };
    let (entries, text) = (wire.limit("grant_entries"), wire.limit("grant_text_bytes"));
    let timeout_ms = wire.limit("grant_timeout_ms") as u32;
    let most = RequestGrant { why: "y".repeat(text), timeout_ms, ..asking(ports(entries)) };
    let long = |bytes: usize| {
        // Each path also takes a tag and two bytes of length.
        let paths = [3000, 3000, bytes - 6000].map(|size| "/usr".to_owned() + &"/".repeat(size - 7));
        asking(Policy { allow_read: paths.into(), ..Policy::default() })
    };
    for request in [most.clone(), long(wire.limit("grant_bytes"))] {
        wire.call(request).unwrap();
    }
    for request in [
        asking(ports(entries + 1)),
        long(wire.limit("grant_bytes") + 1),
        RequestGrant { why: "y".repeat(text + 1), ..most.clone() },
        RequestGrant { timeout_ms: timeout_ms + 1, ..most.clone() },
    ] {
        refused(wire.call(request), Code::TooLarge);
    }
    for request in [
        asking(Policy::default()),
        asking(reading("relative")),
        asking(Policy { writable_git_config: true, ..ports(1) }),
        RequestGrant { why: " ".into(), ..most },
    ] {
        refused(wire.call(request), Code::InvalidRequest);
    }
}

#[test]
fn requests_are_bounded_in_number() {
    let host = Served::new();
    let (wire, data) = (host.with_workspace(), beside(&host, "data"));
    (0..wire.limit("pending_grants")).for_each(|n| drop(wire.ask(&n.to_string(), reading(&data))));
    refused(wire.call_as("more", asking(reading(&data))), Code::Busy);
    wire.call(deny("0")).unwrap();
    wire.ask("more", reading(&data));

    // Closed ones make way, and their ids stay taken.
    let covered = || drop(wire.call(waiting(reading(&host.tree))).unwrap());
    (1..wire.limit("closed_grants")).for_each(|_| covered());
    assert_eq!(wire.state_of("0"), GrantState::Denied);
    covered();
    assert!(wire.call_as("0", asking(reading(&data))).unwrap_err().is(Code::IdExpired));
    let listed = host.ctl("grant list --all").ok();
    assert_eq!(listed.lines().count(), wire.limit("pending_grants") + wire.limit("closed_grants"));
}

#[test]
fn a_workspace_holds_a_bounded_number_of_granted_paths() {
    let (host, wire) = Served::ready();
    let (most, each) = (wire.limit("policy_paths"), wire.limit("grant_entries"));
    let paths: Vec<_> = (0..=most).map(|n| path_str(host.outside.mkdir(n.to_string()).root)).collect();
    for (n, paths) in paths[..most].chunks(each).enumerate() {
        wire.grant(&n.to_string(), Policy { allow_read: paths.into(), ..Policy::default() });
    }
    wire.ask("more", reading(&paths[most]));
    refused(wire.call(allow("more")), Code::TooLarge);
    wire.call(revoke("0")).unwrap();
    wire.call(allow("more")).unwrap();
}

#[test]
fn an_id_names_one_request() {
    let host = Served::new();
    let (wire, data) = (host.with_workspace(), beside(&host, "data"));
    wire.ask("r", reading(&data));
    assert!(wire.call_as("r", asking(reading(&data))).unwrap().replayed);
    refused(wire.call_as("r", asking(writing(&data))), Code::IdConflict);
    refused(wire.call_as("r", sh("true")), Code::IdConflict);
    assert_eq!(wire.call(ListGrants::default()).unwrap().grants.len(), 1);

    let other = host.neighbour("other");
    other.ask("r", writing(&data));
    refused(wire.call(allow("r")), Code::Ambiguous);
    wire.call(AllowGrant { name: "w".into(), ..allow("r") }).unwrap();
    assert_eq!((wire.state_of("r"), other.state_of("r")), (GrantState::Allowed, GrantState::Pending));
    assert!(!other.succeeds("cat ../data/file"));
}
