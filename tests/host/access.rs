//! Who may reach what: two users on root's host, and the agent role.

use super::*;

/// Root's host and two users. Bob has a directory `private` that only he can enter.
fn shared() -> (Served, Sandbox, Sandbox, Tree) {
    let (alice, bob) = (Sandbox::new(Some(ALICE)), Sandbox::new(Some(BOB)));
    let private = bob.outside.mkdir("private");
    private.write("open/canary", "bob's");
    private.chmod("", 0o700);
    (Served::new(), alice, bob, private)
}

#[test]
fn a_user_sees_and_drives_only_their_own_workspaces() {
    skip_unless!(has_root());
    let (host, alice, bob, _) = shared();
    host.ctl_as(&alice, &["workspace", "create", "hers", "."]).ok();
    assert_eq!(host.ctl_as(&alice, &["-w", "hers", "run", "--", "id", "-u"]).ok(), format!("{ALICE}\n"));
    host.connect_as(ALICE).to("hers").call(write("made", "")).unwrap();
    assert_eq!(alice.tree.path("made").metadata().unwrap().uid(), ALICE);

    for name in ["hers", &format!("{ALICE}/hers")] {
        for verb in ["show", "start", "stop", "rebuild", "repair", "destroy"] {
            host.ctl_as(&bob, &["workspace", verb, name]).refused("not_found");
        }
        let wire = host.connect_as(BOB).to(name);
        refused(wire.call(read("made")), Code::NotFound);
        refused(wire.call(Sync {}), Code::NotFound);
        refused(wire.call(Narrow { name: name.into() }), Code::NotFound);
    }
    let wire = host.connect_as(BOB);
    assert!(wire.names().is_empty() && wire.log().iter().all(|entry| entry.uid == BOB));
    assert_eq!(wire.call(ListWorkspaces { cursor: "0/".into() }).unwrap().workspaces, []);
    host.ctl_as(&bob, &["shutdown"]).refused("denied");

    host.ctl_as(&alice, &["workspace", "destroy", "hers"]).ok();
    host.ctl_as(&bob, &["workspace", "show", "hers"]).refused("not_found");
}

#[test]
fn names_and_ids_are_each_users_own_and_root_reaches_all() {
    skip_unless!(has_root());
    let (host, alice, bob, _) = shared();
    for (user, sandbox) in [(ALICE, &alice), (BOB, &bob)] {
        let wire = host.connect_as(user).to("w");
        assert!(!wire.call_as("make", create("w", &sandbox.tree)).unwrap().replayed);
        assert!(!wire.call_as("it", write("file", "")).unwrap().replayed);
    }
    let root = host.connect().to(&format!("{BOB}/w"));
    assert_eq!(root.names(), ["w", "w"]);
    refused(root.call(show("w")), Code::Ambiguous);
    assert_eq!(root.sh("id -u"), format!("{BOB}\n"));
    let entry = host.connect_as(BOB).log().pop().unwrap();
    assert_eq!((entry.uid, entry.owner, &*entry.action), (0, BOB, "exec"));
}

#[test]
fn nobody_gains_a_path_that_their_uid_lacks() {
    skip_unless!(has_root());
    let (host, alice, bob, private) = shared();
    let (wire, inner) = (host.connect_as(ALICE), private.mkdir("open"));
    alice.outside.symlink("link", &inner.root);
    let link = Tree { root: alice.outside.path("link"), owner: None };
    for closed in [&private, &inner, &link] {
        refused(wire.call(create("w", closed)), Code::Denied);
        refused(wire.call(open(closed)), Code::Denied);
        refused(
            wire.call(Create { policy: Some(reading(closed)), ..create("w", &alice.tree) }),
            Code::Denied,
        );
    }
    let policy = Some(writing(&bob.tree));
    refused(wire.call(Create { policy, ..create("w", &alice.tree) }), Code::Denied);

    // She may read Bob's tree, and a workspace on it gives her no more than that.
    wire.call(create("w", &bob.tree)).unwrap();
    let wire = wire.to("w");
    refused(wire.call(write("new", "")), Code::Denied);
    assert_ne!(how(&wire.call(sh("touch new")).unwrap()), How::ExitCode(0));
    // Nor does root lend her its own rights.
    let widened = Rebuild { policy: Some(reading(&inner)), ..rebuild(&format!("{ALICE}/w")) };
    refused(host.connect().call(widened), Code::Denied);
}

#[test]
fn a_users_groups_count() {
    const TEAM: u32 = 61_399;
    skip_unless!(has_root());
    let (host, _, _bob, private) = shared();
    chown(&private.root, None, Some(TEAM)).unwrap();
    private.chmod("", 0o770);
    refused(host.connect_as(ALICE).call(create("w", &private)), Code::Denied);
    let member = Wire::connect(&host.socket, Some(ALICE), &[TEAM]).to("w");
    member.call(create("w", &private)).unwrap();
    assert_eq!(member.sh("touch new && cat open/canary"), "bob's");
    member.call(stop("w")).unwrap();
    // A start takes the groups that she has now.
    host.connect_as(ALICE).call(start("w")).unwrap();
    refused(member.call(read("open/canary")), Code::Denied);
}

#[test]
fn a_path_swapped_for_a_symlink_after_create_gains_nothing() {
    skip_unless!(has_root());
    let (host, alice, _bob, private) = shared();
    let (root, data) = (alice.outside.mkdir("a/open"), alice.outside.mkdir("b/open"));
    let wire = host.connect_as(ALICE).to("w");
    wire.call(Create { policy: Some(reading(&data)), ..create("w", &root) }).unwrap();
    for (swapped, target) in [("a/open", "open"), ("b/open", "open"), ("a", ""), ("b", "")] {
        fs::rename(alice.outside.path(swapped), alice.outside.path("aside")).unwrap();
        alice.outside.symlink(swapped, private.path(target));
        refused(wire.call(read("canary")), if swapped == "a/open" { Code::Denied } else { Code::NotFound });
        if swapped.starts_with('b') {
            assert_eq!(wire.sh(&format!("ls {}", path_str(&data))), "");
        }
        refused(wire.call(rebuild("w")), Code::Denied);
        wire.call(stop("w")).unwrap();
        refused(wire.call(start("w")), Code::Denied);

        fs::remove_file(alice.outside.path(swapped)).unwrap();
        fs::rename(alice.outside.path("aside"), alice.outside.path(swapped)).unwrap();
        wire.call(start("w")).unwrap();
    }
}

#[test]
fn a_start_follows_no_new_symlink_even_to_what_the_owner_may_read() {
    let host = Served::new();
    let (wire, data) = (host.connect(), host.outside.mkdir("data"));
    wire.call(Create { policy: Some(reading(&data)), no_start: true, ..create("w", &host.tree) }).unwrap();
    fs::remove_dir(&data.root).unwrap();
    host.outside.symlink("data", host.outside.mkdir("unnamed").root);
    refused(wire.call(start("w")), Code::Denied);
}

#[test]
fn a_rebuild_follows_no_new_symlink_in_a_policy_that_it_keeps() {
    let host = Served::new();
    let (wire, data) = (host.connect().to("w"), host.outside.mkdir("data"));
    wire.call(Create { policy: Some(reading(&data)), ..create("w", &host.tree) }).unwrap();
    fs::remove_dir(&data.root).unwrap();
    host.outside.symlink("data", host.outside.mkdir("unnamed").root);
    assert!(wire.call(rebuild("w")).is_err());
    assert_eq!(wire.describe().policy, Some(reading(&data)));
}

#[test]
fn a_path_swapped_for_a_symlink_during_create_gains_nothing() {
    skip_unless!(has_root());
    let (host, alice, _bob, private) = shared();
    let root = alice.outside.mkdir("root");
    root.write("canary", "alice's");
    alice.outside.symlink("other", private.path("open"));
    let wire = host.connect_as(ALICE).to("w");
    std::thread::scope(|scope| {
        let creating = scope.spawn(|| {
            let (mut made, mut denied) = (0, 0);
            eventually("both sides of the race are seen", || {
                if wire.call(create("w", &root)).is_ok() {
                    // While the symlink has the path, the workspace has no directory.
                    if let Ok(canary) = wire.call(read("canary")) {
                        assert_eq!(canary.data, "alice's");
                        made += 1;
                    }
                    wire.call(destroy("w")).unwrap();
                } else {
                    denied += 1;
                }
                made >= 3 && denied >= 10
            });
        });
        let (cwd, exchange) = (rustix::fs::CWD, rustix::fs::RenameFlags::EXCHANGE);
        while !creating.is_finished() {
            rustix::fs::renameat_with(cwd, &root.root, cwd, alice.outside.path("other"), exchange).unwrap();
            std::thread::sleep(Duration::from_micros(200));
        }
    });
}

#[test]
fn a_rootless_host_serves_no_other_user() {
    skip_unless!(has_root());
    let host = Served::by(Some(ALICE));
    assert_eq!(Wire::try_connect(&host.socket, Some(BOB), &[]).err(), Some(Errno::ACCESS));
    host.outside.chmod("socket", 0o666);
    let wire = host.connect_as(BOB);
    refused(wire.answer::<Hello>(""), Code::Denied);
    assert_eq!(wire.recv(), None);
}

#[test]
fn no_workspace_can_hold_the_hosts_own_files() {
    let host = Served::new();
    let state = Tree { root: host.state(), owner: None };
    for tree in [&host.outside, &host.home, &state, &state.mkdir("workspaces")] {
        refused(host.connect().call(create("w", tree)), Code::Denied);
    }
}

#[test]
fn an_agent_acts_in_its_workspace_and_does_nothing_else() {
    let (host, operator) = Served::ready();
    operator.call(create("other", &host.outside.mkdir("other"))).unwrap();
    let agent = host.connect();
    // The role holds from the very next request, without a wait for the reply.
    agent.send("narrow", Narrow { name: "w".into() });
    agent.send("early", destroy("w"));
    let mut replies = [agent.recv().unwrap(), agent.recv().unwrap()];
    replies.sort_by_key(|reply| reply.id.clone());
    assert!(replies[0].error().unwrap().is(Code::Denied) && replies[1].error().is_none());

    agent.call(write("file", "agent's")).unwrap();
    agent.call(Sync {}).unwrap();
    for (name, _) in Action::ALL.iter().filter(|(_, kind)| *kind == Kind::Host) {
        // An agent may make and look at branches of its workspace.
        if ["sync", "changes", "run_held", "request_grant", "show_grant"].contains(name)
            || name.contains("branch")
        {
            continue;
        }
        let request: Request = serde_json::from_str(&format!(r#"{{"id": "it", "{name}": {{}}}}"#)).unwrap();
        agent.send("it", request.action.unwrap());
        refused(agent.answer::<Hello>("it"), Code::Denied);
    }
    let agent = agent.to("other");
    refused(agent.call(write("file", "")), Code::Denied);
    let agent = agent.to("w");
    assert_eq!(agent.sh("cat file"), "agent's");
    assert!(operator.log().iter().any(|it| it.role == "agent" && it.action == "write" && it.ending == "ok"));

    operator.call(destroy("w")).unwrap();
    operator.call(create("w", &host.tree)).unwrap();
    refused(agent.call(read("file")), Code::Destroyed);
}

#[test]
fn a_failed_narrow_leaves_no_operator_behind() {
    let host = Served::new();
    let (operator, agent) = (host.with_workspace(), host.connect());
    refused(agent.call(Narrow { name: "misspelt".into() }), Code::NotFound);
    let request = agent.request("it", destroy("w")).encode_to_vec();
    let _ = agent.send_packet(&request, SendFlags::empty());
    assert!(agent.recv().is_none_or(|reply| reply.error().is_some()));
    assert_eq!(operator.names(), ["w"]);
}

#[test]
fn no_client_can_make_execd_forget_an_id() {
    let (_host, wire) = Served::ready();
    refused(wire.call(Forget { ids: vec![], all: true }), Code::Denied);
    refused(wire.call(Recall { id: "it".into() }), Code::Denied);
}

#[test]
fn no_client_can_ask_what_only_a_committer_is_asked() {
    let (_host, wire) = Served::ready();
    refused(wire.call(Freeze { layer: "mine".into(), pinned: false }), Code::Denied);
    refused(wire.call(Follow { dropped: true }), Code::Denied);
    let features = wire.call(Hello {}).unwrap().features;
    let has = |name| features.iter().any(|it| it == name);
    assert_eq!(["freeze", "follow", "update_branch"].map(has), [false, false, true]);
}
