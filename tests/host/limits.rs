//! What one client or user can take of the host, at the edges.

use super::*;

/// Requires that Bob is served, where the test can be Bob.
fn another_user_is_served(host: &Served) {
    skip_unless!(is_root(), "its check of a second user needs root");
    host.ctl_as(&Sandbox::new(Some(BOB)), &["run", "--", "true"]).ok();
}

#[test]
fn a_users_connections_are_limited() {
    let maximum = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    let raised = rustix::process::Rlimit { current: maximum, maximum };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();
    let host = Served::new();
    let mut wires = vec![host.connect()];
    wires.resize_with(wires[0].limit("user_connections"), || host.connect());
    wires.last().unwrap().call(Hello {}).unwrap();
    host.ctl("workspace list").refused("busy");
    another_user_is_served(&host);
    wires.pop();
    eventually("there is room again", || host.ctl("workspace list").code == Some(0));
}

#[test]
fn closed_connections_keep_no_descriptor_of_the_host() {
    let (host, _wire) = Served::ready();
    let before = host.descriptors();
    for _ in 0..10 {
        let passing = host.connect().to("w");
        passing.send(&fresh_id(), sh("exec sleep 600"));
        passing.handed_on();
    }
    eventually("they are closed", || host.descriptors() <= before);
}

#[test]
fn a_users_workspaces_are_limited_even_when_made_all_at_once() {
    let mut host = Served::new();
    let wire = host.connect();
    let most = wire.limit("user_workspaces");
    let unstarted = |name: &str, tree: &Tree| Create { no_start: true, ..create(name, tree) };
    wire.call(unstarted("w", &host.tree)).unwrap();
    host.terminate();
    host.tamper(&format!(
        "WITH RECURSIVE n (i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < {most} - 2)
         INSERT INTO workspaces (key, uid, name, incarnation, directory, named, running, owner, setup)
         SELECT i, uid, 'w' || i, i, directory || i, 0, 0, owner, setup FROM n, workspaces"
    ));
    host.start();
    let wire = host.connect();
    let racers: Vec<_> =
        (0..16).map(|n| format!("racer{n}")).map(|it| create(&it, &host.outside.mkdir(&it))).collect();
    racers.iter().for_each(|racer| wire.send(&racer.name, racer.clone()));
    assert_eq!(racers.iter().filter(|_| wire.recv().unwrap().error().is_none()).count(), 1);
    assert_eq!(host.ctl("workspace list").ok().lines().count(), most);

    let last = host.outside.mkdir("last");
    refused(wire.call(open(&last)), Code::Busy);
    refused(wire.call(Create { dry_run: true, ..create("last", &last) }), Code::Busy);
    another_user_is_served(&host);
    wire.call(destroy("w")).unwrap();
    wire.call(unstarted("last", &last)).unwrap();
}

#[test]
fn a_connection_at_its_limit_of_requests_can_still_kill() {
    let (host, wire) = Served::ready();
    let most = wire.limit("connection_requests_in_flight");
    (0..most).for_each(|_| wire.send("it", counted()));
    refused(wire.call(read("runs")), Code::Busy);
    await_run(&host.tree);
    wire.send("kill", kill("it"));
    (0..=most).for_each(|_| assert_eq!(wire.recv().unwrap().error(), None));
    assert_eq!(wire.call(read("runs")).unwrap().data, "run\n");
}

#[test]
fn a_users_waiting_requests_are_limited_in_bytes() {
    let (host, operator) = Served::ready();
    let (bytes, each) = (operator.limit("user_buffered_bytes"), 100_000);
    let large = Exec { stdin: vec![0; each].into(), ..counted() };
    let wires: Vec<_> = (0..4).map(|_| host.connect().to("w")).collect();
    let mut taken = 0;
    // All join one command, and so stay in the host. The dry run is answered first unless one is refused.
    while taken <= bytes / each {
        let wire = &wires[taken % wires.len()];
        wire.send("it", large.clone());
        wire.send("after", Stop { dry_run: true, ..stop("w") });
        let reply = wire.recv().unwrap();
        if reply.id == "it" {
            refused(Answer::of::<Exec>(reply), Code::Busy);
            break;
        }
        taken += 1;
    }
    assert!((bytes / (each + 2048)..=bytes / each).contains(&taken), "{taken}");
    another_user_is_served(&host);
    operator.call(kill("it")).unwrap();
    assert_eq!(host.tree.read("runs"), "run\n");
}

#[test]
fn a_client_that_never_reads_stalls_nobody_and_loses_nothing() {
    let host = Served::new();
    host.tree.write("large", vec![b'x'; 60_000]);
    let (deaf, other) = (host.with_workspace(), host.connect().to("w"));
    let (mut sent, mut blocked) = (0, 0);
    // Its socket stays full, though the host has had time to take from it.
    while blocked < 3 {
        let request = deaf.request(&sent.to_string(), read("large"));
        match deaf.send_packet(&request.encode_to_vec(), SendFlags::DONTWAIT) {
            Ok(()) => (sent, blocked) = (sent + 1, 0),
            Err(errno) => {
                assert_eq!(errno, Errno::AGAIN);
                assert_eq!(other.sh("echo well"), "well\n");
                blocked += 1;
            }
        }
        assert!(sent < 10_000, "the host takes requests without end");
    }
    let answered: std::collections::HashSet<_> = (0..sent).map(|_| deaf.recv().unwrap().id).collect();
    assert_eq!(answered.len(), sent);
}

#[test]
fn a_client_that_never_reads_does_not_keep_the_host_from_stopping() {
    let mut host = Served::new();
    host.tree.write("large", vec![b'x'; 60_000]);
    let (deaf, other) = (host.with_workspace(), host.connect().to("w"));
    (0..40).for_each(|n| deaf.send(&n.to_string(), read("large")));
    other.sh("true");
    host.terminate();
}

#[test]
fn a_packet_that_is_no_request_gets_an_error_and_the_connection_goes_on() {
    let host = Served::new();
    let wire = host.connect();
    let no_action = Request { id: "it".into(), ..Request::default() }.encode_to_vec();
    for packet in [vec![], vec![0xff], no_action, vec![0; MAX_FRAME + 1]] {
        wire.send_packet(&packet, SendFlags::empty()).unwrap();
        assert_eq!(wire.recv().unwrap().error().unwrap().effect(), Effect::None);
    }
    refused(wire.call(show(&"n".repeat(120_000))), Code::NotFound);
    refused(wire.call(ListWorkspaces { cursor: "nonsense".into() }), Code::InvalidRequest);
}

#[test]
fn a_users_waits_on_the_log_are_limited_and_end_with_their_connection() {
    let host = Served::new();
    let (follower, wire) = (host.connect(), host.connect());
    let wait = Log { wait_ms: u32::MAX, ..Log::default() };
    (0..wire.limit("user_log_followers")).for_each(|n| follower.send(&n.to_string(), wait.clone()));
    refused(follower.call(wait), Code::Busy);
    drop(follower);
    eventually("there is room again", || wire.call(Log::default()).is_ok());
}
