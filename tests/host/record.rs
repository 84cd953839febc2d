//! The audit record, and `gc`.

use super::*;

#[test]
fn the_record_tells_who_did_what_and_outlives_the_workspace() {
    let (mut host, wire) = Served::ready();
    wire.call(write("file", "SECRET")).unwrap();
    wire.call(read("file")).unwrap();
    let argv = ["sh", "-c", "cat file; exit 3 # SECRET"].map(String::from).into();
    wire.call(Exec { argv, env: [("TOKEN".into(), "SECRET".into())].into(), ..Exec::default() }).unwrap();
    wire.call(Rebuild { policy: Some(reading(host.outside.mkdir("data"))), ..rebuild("w") }).unwrap();
    wire.sh("echo SECRET");
    refused(wire.call(rename("missing", "to")), Code::NotFound);
    wire.call(destroy("w")).unwrap();
    host.kill_and_start();

    let (entries, dir) = (host.connect().log(), path_str(&host.tree));
    let told: Vec<_> = entries
        .iter()
        .map(|it| (it.sequence, it.policy_revision, &*it.action, &*it.subject, &*it.ending))
        .collect();
    let wanted = [
        (1, 1, "create", &*dir, "ok"),
        (2, 1, "write", "file", "ok"),
        (3, 1, "exec", "sh -c cat", "exit 3"),
        (4, 2, "rebuild", "", "ok"),
        (5, 2, "exec", "sh -c echo", "exit 0"),
        (6, 2, "rename", "missing", "error not_found"),
        (7, 2, "destroy", "", "ok"),
    ];
    assert_eq!(told, wanted);
    let uid = rustix::process::geteuid().as_raw();
    assert!(entries.iter().all(|it| (it.uid, &*it.role, &*it.workspace) == (uid, "operator", "w")));
    let printed = host.ctl("-w w log --after 1").ok();
    assert!(printed.lines().count() == 6 && !printed.contains("SECRET"), "{printed}");
    assert_eq!(host.ctl("-w other log").ok(), "");
}

#[test]
fn what_an_agent_was_denied_is_on_record() {
    let (host, agent) = Served::ready();
    agent.call(Narrow { name: "w".into() }).unwrap();
    refused(agent.call(destroy("w")), Code::Denied);
    let entry = host.connect().log().pop().unwrap();
    assert_eq!((&*entry.role, &*entry.action, &*entry.ending), ("agent", "destroy", "error denied"));
}

#[test]
fn root_reads_the_record_of_one_users_workspace() {
    skip_unless!(has_root());
    let (host, alice) = (Served::new(), Sandbox::new(Some(ALICE)));
    host.with_workspace();
    host.connect_as(ALICE).call(create("w", &alice.tree)).unwrap();
    let printed = host.execctl(&["-w", &format!("{ALICE}/w"), "log"]).ok();
    assert!(printed.lines().count() == 1 && printed.contains(&format!("uid={ALICE} ")), "{printed}");
}

#[test]
fn log_follows_through_pages_and_keeps_each_entry_to_one_plain_line() {
    let (host, wire) = Served::ready();
    (0..200).for_each(|_| drop(wire.call(write("file", "")).unwrap()));
    let mut follower = host.spawn("log --follow");
    (1..=201).for_each(|n| assert!(follower.line().starts_with(&format!("{n} "))));
    wire.call_as("an\nid", write("a\nb\x1b[2J", "")).unwrap();
    let line = follower.line();
    assert!(line.starts_with("202 ") && line.ends_with(": ok") && !line.contains('\x1b'), "{line}");
    follower.end();
}

#[test]
fn gc_drops_entries_past_their_retention_and_no_id() {
    let (mut host, wire) = Served::ready();
    let hours = wire.limit("audit_days") * 24;
    ["old", "young", "new"].iter().for_each(|id| drop(wire.call_as(id, write("file", "")).unwrap()));
    host.terminate();
    for (id, age) in [("old", hours + 1), ("young", hours - 1)] {
        host.tamper(&format!("UPDATE audit SET time_ms = time_ms - {age} * 3600000 WHERE id = '{id}'"));
    }
    host.start();
    let wire = host.connect().to("w");
    let writes =
        || wire.log().into_iter().filter(|it| it.action == "write").map(|it| it.id).collect::<Vec<_>>();
    assert!(host.ctl("gc --dry-run").ok().starts_with("would free 1 audit entr"));
    assert_eq!(writes(), ["old", "young", "new"]);
    assert!(host.ctl("gc").ok().starts_with("freed 1 audit entr"));
    assert_eq!(writes(), ["young", "new"]);
    assert!(wire.call_as("old", write("file", "")).unwrap().replayed);
}

#[test]
fn gc_frees_only_unnamed_unused_workspaces_whose_directory_is_gone() {
    each_host(|host| {
        let [gone, held, named, there] = ["gone", "held", "named", "there"].map(|it| host.outside.mkdir(it));
        let (wire, passing) = (host.connect(), host.connect());
        let doomed = passing.call(open(&gone)).unwrap().name;
        passing.call(open(&there)).unwrap();
        drop(passing);
        wire.call(open(&held)).unwrap();
        wire.call(Create { no_start: true, ..create("named", &named) }).unwrap();
        [gone, held, named].iter().for_each(|tree| fs::remove_dir(&tree.root).unwrap());

        let (mut names, folders) = (wire.names(), host.folders().len());
        let said = format!("the workspace {doomed}, whose directory is gone\n");
        assert_eq!(host.ctl("gc --dry-run").ok(), format!("would free {said}"));
        assert_eq!(wire.names(), names);
        assert_eq!(host.ctl("gc").ok(), format!("freed {said}"));
        names.retain(|name| *name != doomed);
        assert_eq!((wire.names(), host.folders().len()), (names, folders - 1));
        assert_eq!(host.ctl("gc").stderr, "nothing to free\n");
    });
}

#[test]
fn a_users_gc_leaves_what_is_anothers() {
    skip_unless!(has_root());
    let (host, alice) = (Served::new(), Sandbox::new(Some(ALICE)));
    host.connect_as(ALICE).call(open(&alice.tree)).unwrap();
    fs::remove_dir(&alice.tree.root).unwrap();
    fs::create_dir(host.state().join("workspaces/0000000000000001")).unwrap();
    assert_eq!(host.connect_as(BOB).call(Gc::default()).unwrap().count, 0);
    assert_eq!(host.connect().call(Gc::default()).unwrap().count, 2);
    assert_eq!(host.folders().len(), 0);
}
