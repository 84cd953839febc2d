//! An id runs at most once, whatever dies.

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Victim {
    Execd,
    Host,
    Both,
}

const VICTIMS: [Victim; 3] = [Victim::Execd, Victim::Host, Victim::Both];

/// Sends kill -9, and gives a new connection to `w`.
fn crash(host: &mut Served, execd: u32, victim: Victim) -> Wire {
    println!("killing {victim:?}");
    if victim == Victim::Both {
        freeze(host.pid());
    }
    if victim != Victim::Host {
        signal(execd, Signal::KILL);
    }
    if victim != Victim::Execd {
        host.kill_and_start();
    }
    eventually("execd is dead", || !is_alive(execd));
    host.connect().to("w")
}

#[test]
fn a_finished_action_is_replayed_after_any_death() {
    each_host(|host| {
        let wire = host.with_workspace();
        let failing = sh("echo >> runs; echo out; exit 3");
        let ran = wire.call_as("run", failing.clone()).unwrap();
        let written = wire.call_as("write", write("file", "first")).unwrap();
        refused(wire.call_as("refused", rename("missing", "to")), Code::NotFound);
        host.tree.write("file", "later");
        let mut wire = wire;
        for victim in VICTIMS {
            wire.call(read("file")).unwrap();
            wire = crash(host, wire.describe().pid, victim);
            assert_eq!(wire.call_as("run", failing.clone()), Ok(Answer { replayed: true, ..ran.clone() }));
            let again = wire.call_as("write", write("file", "first"));
            assert_eq!(again, Ok(Answer { replayed: true, ..written.clone() }));
            refused(wire.call_as("write", write("file", "other")), Code::IdConflict);
            refused(wire.call_as("write", read("file")), Code::IdConflict);
        }
        assert_eq!([host.tree.read("runs"), host.tree.read("file")], ["\n", "later"]);
        assert!(!wire.call_as("refused", rename("file", "to")).unwrap().replayed);
    });
}

#[test]
fn a_command_that_was_cut_off_never_runs_again() {
    for victim in VICTIMS {
        let (mut host, first) = Served::ready();
        let execd = first.describe().pid;
        start_counted(&first, &host.tree);
        let wire = crash(&mut host, execd, victim);
        if victim == Victim::Execd {
            in_doubt(first.answer::<Exec>("it"), Code::OutcomeUnknown);
        }
        host.tree.write("go", "");
        in_doubt(wire.call_as("it", counted()), Code::OutcomeUnknown);
        refused(wire.call_as("it", sh("true")), Code::IdConflict);
        assert_eq!(host.tree.read("runs"), "run\n");
        let endings: Vec<_> = wire.log().into_iter().filter(|it| it.id == "it").map(|it| it.ending).collect();
        assert_eq!(endings, ["error outcome_unknown"]);
    }
}

#[test]
fn a_file_action_that_was_cut_off_before_it_landed_runs_once() {
    for victim in VICTIMS {
        let mut host = Served::new();
        host.tree.write("from", "moved");
        let first = host.with_workspace();
        let execd = first.describe().pid;
        freeze(execd);
        first.send("it", rename("from", "to"));
        first.handed_on();
        let wire = crash(&mut host, execd, victim);
        let answer = match victim {
            Victim::Execd => first.answer::<Rename>("it"),
            _ => wire.call_as("it", rename("from", "to")),
        };
        assert!(!answer.unwrap().replayed);
        assert!(wire.call_as("it", rename("from", "to")).unwrap().replayed);
        assert_eq!(host.tree.read("to"), "moved");
    }
}

#[test]
fn a_file_action_that_landed_unrecorded_gets_its_true_result() {
    each_host(|host| {
        host.tree.write("from", "moved");
        let first = host.with_workspace();
        let execd = first.describe().pid;
        freeze(execd);
        first.send("it", rename("from", "to"));
        first.handed_on();
        freeze(host.pid());
        signal(execd, Signal::CONT);
        eventually("it lands", || host.tree.has("to"));
        let wire = crash(host, execd, Victim::Both);
        // It is settled without being asked for.
        eventually("it is recorded", || wire.log().iter().any(|it| it.id == "it" && it.ending == "ok"));
        host.tree.write("from", "another");
        assert!(wire.call_as("it", rename("from", "to")).unwrap().replayed);
        assert_eq!([host.tree.read("from"), host.tree.read("to")], ["another", "moved"]);
    });
}

#[test]
fn requests_that_are_sent_again_keep_their_order() {
    let host = Served::new();
    host.tree.write("0", "moved");
    let wire = host.with_workspace();
    let execd = wire.describe().pid;
    freeze(execd);
    (0..12).for_each(|n| wire.send(&n.to_string(), rename(&n.to_string(), &(n + 1).to_string())));
    wire.handed_on();
    signal(execd, Signal::KILL);
    (0..12).for_each(|_| assert_eq!(wire.recv().unwrap().error(), None));
    assert_eq!(host.tree.read("12"), "moved");
}

#[test]
fn a_change_that_a_stopping_host_cuts_off_is_not_said_to_have_had_no_effect() {
    let (mut host, wire) = Served::ready();
    let execd = wire.describe().pid;
    freeze(execd);
    wire.send("it", write("file", ""));
    wire.handed_on();
    signal(host.pid(), Signal::TERM);
    eventually("the socket is gone", || !host.socket.exists());
    signal(execd, Signal::KILL);
    assert_eq!(wire.answer::<Write>("it").unwrap_err().effect(), Effect::Unknown);
    assert!(host.ended().success());
}

#[test]
fn edits_land_once_each_under_a_rain_of_kills() {
    let mut host = Served::new();
    host.tree.write("file", "end\n");
    let mut wire = host.with_workspace();
    let edit = |n: usize| edit("file", "end", &format!("{n}\nend"));
    let (rounds, batch) = (6, 20);
    for (round, victim) in (0..rounds).zip(VICTIMS.into_iter().cycle()) {
        wire.call(read("file")).unwrap();
        let (execd, ids) = (wire.describe().pid, round * batch..(round + 1) * batch);
        ids.clone().for_each(|n| wire.send(&n.to_string(), edit(n)));
        (0..round).for_each(|_| drop(wire.recv()));
        wire = crash(&mut host, execd, victim);
        ids.for_each(|n| drop(wire.call_as(&n.to_string(), edit(n)).unwrap()));
    }
    let mut landed: Vec<usize> = host.tree.read("file").lines().filter_map(|it| it.parse().ok()).collect();
    landed.sort();
    assert_eq!(landed, Vec::from_iter(0..rounds * batch));
    assert_eq!(host.tree.snapshot().len(), 1);
}

#[test]
fn a_running_id_is_joined_and_a_dropped_connection_cancels_only_on_request() {
    let (host, first) = Served::ready();
    first.send("it", counted());
    let fragile = Request { cancel_on_disconnect: true, ..first.request("fragile", sh("sleep 600")) };
    first.send_request(&fragile);
    await_run(&host.tree);
    drop(first);
    let second = host.connect().to("w");
    eventually("one is killed", || second.log().iter().any(|it| it.id == "fragile"));
    refused(second.call_as("it", sh("true")), Code::IdConflict);
    second.send("it", counted());
    second.handed_on();
    host.tree.write("go", "");
    let joined = second.answer::<Exec>("it").unwrap();
    assert_eq!((joined.replayed, text(&joined.result, false)), (true, "done\n".into()));
    assert_eq!(host.tree.read("runs"), "run\n");
}

#[test]
fn concurrent_calls_with_one_id_run_once_from_no_host_at_all() {
    each_user(|sandbox| {
        let dir = path_str(&sandbox.tree);
        let args = ["-C", &dir, "--id", "it", "run", "--", "sh", "-c", "echo run >> runs; echo out; exit 3"];
        let calls: Vec<_> = (0..6).map(|_| sandbox.client().args(args).spawn().unwrap()).collect();
        let mut ran: Vec<Ran> = calls.into_iter().map(finish).collect();
        sandbox.restart();
        ran.push(sandbox.execctl(&args));
        ran.iter().for_each(|ran| assert_eq!((ran.code, &*ran.text()), (Some(3), "out\n"), "{ran:?}"));
        assert_eq!(sandbox.tree.read("runs"), "run\n");
        sandbox.ctl("--id it run -- true").refused("id_conflict");
    });
}

#[test]
fn an_id_outlasts_execds_memory_of_it_and_its_own_reply() {
    let (mut host, wire) = Served::ready();
    let loud = sh("echo >> runs; head -c 1000000 /dev/zero");
    let loud = |n: usize| if n == 0 { loud.clone() } else { sh("head -c 140000 /dev/zero") };
    let run = |wire: &Wire, n: usize| wire.call_as(&n.to_string(), loud(n));
    // A reply's size depends on how the output was split, so each is counted.
    let (limit, mut next, mut kept) = (wire.limit("recorded_reply_bytes"), 0, 0);
    while kept <= limit {
        assert!(kept + MAX_FRAME <= limit || run(&wire, 0).unwrap().replayed);
        kept += run(&wire, next).unwrap().into_reply::<Exec>().encoded_len();
        next += 1;
    }
    host.kill_and_start();
    let wire = host.connect().to("w");
    in_doubt(run(&wire, 0), Code::IdExpired);
    refused(wire.call_as("0", sh("true")), Code::IdConflict);
    assert!(run(&wire, 5).unwrap().replayed);
    assert_eq!(host.tree.read("runs"), "\n");
}

#[test]
fn only_a_power_loss_under_a_running_host_changes_the_incarnation() {
    let mut host = Served::new();
    let reboot = "UPDATE host SET boot = 'an earlier boot' WHERE boot IS NOT NULL";
    let incarnation = host.with_workspace().describe().incarnation;
    let pinned = |host: &Served| {
        let mut wire = host.connect().to("w");
        wire.incarnation = incarnation.clone();
        wire
    };
    host.terminate();
    host.tamper(reboot);
    host.start();
    pinned(&host).call_as("it", sh("echo >> runs")).unwrap();
    assert_eq!(host.ctl("-w w sync").ok(), "");

    host.kill();
    host.tamper(reboot);
    host.start();
    refused(pinned(&host).call_as("it", sh("echo >> runs")), Code::StaleWorkspace);
    refused(pinned(&host).call(Sync {}), Code::StaleWorkspace);
    // What did reach the disk still counts.
    assert!(host.connect().to("w").call_as("it", sh("echo >> runs")).unwrap().replayed);
    assert_eq!(host.tree.read("runs"), "\n");
}

#[test]
fn sync_says_so_when_it_cannot_reach_the_files() {
    let (host, wire) = Served::ready();
    wire.call(Sync {}).unwrap();
    fs::remove_dir(&host.tree.root).unwrap();
    refused(wire.call(Sync {}), Code::Io);
}
