//! The death of execd and of the host: what is left, and what comes back.

use super::*;

/// Kills execd, and waits for the next.
fn kill_execd(wire: &Wire) {
    let pid = wire.describe().pid;
    signal(pid, Signal::KILL);
    eventually("another execd runs", || ![0, pid].contains(&wire.describe().pid));
}

#[test]
fn a_dead_execd_comes_back_unasked_and_its_death_is_reported() {
    each_host(|host| {
        let wire = host.with_workspace();
        let first = wire.describe();
        kill_execd(&wire);
        let second = wire.describe();
        assert_eq!((second.restarts, &*second.last_failure), (1, "execd was killed by signal 9"));
        assert_eq!(second.incarnation, first.incarnation);
        let entry = wire.log().pop().unwrap();
        assert_eq!((&*entry.role, &*entry.action, &entry.ending), ("host", "died", &second.last_failure));
        assert!(host.ctl("workspace show w").ok().contains(&second.last_failure));
        assert!(host.outside.read("log").contains("a cell died"));
    });
}

#[test]
fn restarts_back_off() {
    let host = Served::new();
    let (wire, since) = (host.with_workspace(), Instant::now());
    for _ in 0..4 {
        kill_execd(&wire);
    }
    assert!(since.elapsed() >= Duration::from_millis(100 + 200 + 400));
}

#[test]
fn a_cell_that_cannot_start_says_why_and_is_tried_until_it_can() {
    let (host, wire) = Served::ready();
    fs::rename(&host.tree.root, host.outside.path("moved")).unwrap();
    signal(wire.describe().pid, Signal::KILL);
    eventually("a start fails", || wire.describe().last_failure.contains(&path_str(&host.tree)));
    assert_eq!(wire.describe().phase(), Phase::Restarting);
    refused(wire.call_as("it", write("file", "")), Code::NotFound);
    fs::rename(host.outside.path("moved"), &host.tree.root).unwrap();
    wire.await_phase(Phase::Running);
    assert!(!wire.call_as("it", write("file", "")).unwrap().replayed);
}

#[test]
fn an_execd_that_breaks_the_protocol_is_replaced() {
    let (_host, wire) = Served::ready();
    let unasked = Reply::new("unasked".into(), "read", Read::wrap(ReadResult::default())).encode_to_vec();
    let frames = [(vec![0xff], "no reply"), (unasked, "not asked"), (vec![0; MAX_FRAME + 1], "oversize")];
    for (restarts, (frame, why)) in (1..).zip(frames) {
        // The test stands in for a faulty execd, on a copy of its end of the channel.
        let Some(channel) = borrow_channel(wire.describe().pid) else { return };
        rustix::net::send(channel, &frame, SendFlags::empty()).unwrap();
        eventually("it is ended", || wire.describe().restarts == restarts);
        assert!(wire.describe().last_failure.contains(why), "{:?}", wire.describe());
        assert_eq!(wire.sh("echo well"), "well\n");
    }
}

#[test]
fn a_stuck_execd_holds_up_no_other_workspace_and_can_be_stopped() {
    let host = Served::new();
    let (stuck, other) = (host.with_workspace(), host.neighbour("other"));
    let pid = stuck.describe().pid;
    freeze(pid);
    // More than its socket holds.
    let count = 40;
    (0..count).for_each(|n| stuck.send(&n.to_string(), Stat { path: "n".repeat(60_000), ..Stat::default() }));
    assert_eq!(other.sh("echo well"), "well\n");
    assert_eq!(stuck.names(), ["other", "w"]);

    other.call(stop("w")).unwrap();
    assert!(!is_alive(pid));
    (0..count).for_each(|_| drop(refused(Answer::of::<Stat>(stuck.recv().unwrap()), Code::WrongPhase)));
}

#[test]
fn sigterm_lets_a_command_finish_and_takes_no_new_work() {
    each_host(|host| {
        let wire = host.with_workspace();
        let pid = wire.describe().pid;
        start_counted(&wire, &host.tree);
        signal(host.pid(), Signal::TERM);
        eventually("the socket is gone", || !host.socket.exists());
        refused(wire.call(create("late", &host.outside.mkdir("late"))), Code::Disconnected);
        host.tree.write("go", "");
        assert_eq!(text(&wire.answer::<Exec>("it").unwrap().result, false), "done\n");
        assert_eq!(wire.recv(), None);
        assert!(host.ended().success() && !is_alive(pid));

        host.start();
        let wire = host.connect().to("w");
        wire.await_phase(Phase::Running);
        assert!(wire.call_as("it", counted()).unwrap().replayed);
    });
}

#[test]
fn shutdown_kills_a_command_and_records_that() {
    let (mut host, wire) = Served::ready();
    start_counted(&wire, &host.tree);
    refused(host.connect().call(Shutdown { only_if_unused: true }), Code::Busy);
    host.ctl("shutdown").ok();
    assert!(host.ended().success());
    let result = wire.answer::<Exec>("it").unwrap().result;
    assert!(result.ending.as_ref().unwrap().killed);
    host.start();
    assert_eq!(host.connect().to("w").call_as("it", counted()).unwrap().result, result);
}

#[test]
fn a_killed_host_leaves_nothing_and_the_next_brings_back_what_ran() {
    each_host(|host| {
        let wire = host.with_workspace();
        wire.call(create("stopped", &host.outside.mkdir("stopped"))).unwrap();
        wire.call(stop("stopped")).unwrap();
        wire.send("it", sh("trap '' TERM HUP; setsid sleep 600 & echo >> runs; sleep 600"));
        await_run(&host.tree);
        let before = wire.describe();
        // Stopped, it cannot see its channel close. The kernel must end it.
        freeze(before.pid);
        let processes = family(host.pid());
        assert!(processes.len() >= 4, "{processes:?}");
        host.kill();
        eventually("no process is left", || !processes.iter().copied().any(is_alive));
        assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains(&path_str(&host.outside)));

        host.start();
        let wire = host.connect().to("w");
        assert_eq!(wire.await_phase(Phase::Running).incarnation, before.incarnation);
        assert_eq!(wire.call(show("stopped")).unwrap().phase(), Phase::Stopped);
    });
}

#[test]
fn a_second_host_is_refused_and_the_first_serves_on() {
    let (host, wire) = Served::ready();
    assert!(host.cannot_serve(&["serve"], "busy").contains(host.state().to_str().unwrap()));
    Served::unstarted(None).cannot_serve(&["serve", "--socket", host.socket.to_str().unwrap()], "exists");
    assert_eq!(host.connect().to("w").describe(), wire.describe());
}
