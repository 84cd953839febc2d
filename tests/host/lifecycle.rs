//! Create, start, stop, destroy, list and show: their ids, dry runs and refusals.

use super::*;

#[test]
fn a_workspace_goes_through_its_life_by_the_verbs() {
    each_host(|host| {
        host.tree.write("file", "kept");
        let before = host.tree.snapshot();
        assert_eq!(host.ctl("workspace create w . --no-start").ok(), "w is stopped\n");
        assert!(host.ctl("-w w read file").refused("wrong_phase").contains("workspace start w"));
        for _ in 0..2 {
            assert_eq!(host.ctl("workspace start w").ok(), "w is running\n");
        }
        assert_eq!(host.ctl("-w w read file").ok(), "kept");
        let listed = host.ctl("workspace list").ok();
        assert!(listed.starts_with("w  running ") && listed.contains(&path_str(&host.tree)), "{listed}");
        let shown = host.ctl("--json workspace show w").json();
        let pid = shown["show"]["pid"].as_u64().unwrap() as u32;
        assert!(is_alive(pid));
        for _ in 0..2 {
            assert_eq!(host.ctl("workspace stop w").ok(), "w is stopped\n");
        }
        assert!(!is_alive(pid));
        assert_eq!(host.ctl("workspace destroy w").ok(), "w is destroyed\n");
        assert_eq!((host.tree.snapshot(), host.folders()), (before, vec![]));
        assert_eq!(host.ctl("workspace list").ok(), "");
    });
}

#[test]
fn an_unknown_name_and_a_destroyed_one_have_their_own_codes() {
    let mut host = Served::new();
    host.with_workspace().call(destroy("w")).unwrap();
    host.kill_and_start();
    for (name, code) in [("w", "destroyed"), ("never", "not_found")] {
        for verb in ["show", "start", "stop", "rebuild", "repair", "destroy"] {
            assert!(host.execctl(&["workspace", verb, name]).refused(code).contains("workspace create"));
        }
        host.execctl(&["-w", name, "run", "--", "true"]).refused(code);
    }
    refused(host.connect().call(read("file")), Code::InvalidRequest);
}

#[test]
fn create_refuses_bad_input_alike_in_a_dry_run() {
    let host = Served::new();
    let (wire, free) = (host.with_workspace(), host.outside.mkdir("free"));
    free.write("file", "");
    let at = |path| Tree { root: free.path(path), owner: None };
    let paths = |count| Some(Policy { allow_read: vec!["/usr".into(); count], ..Policy::default() });
    let (long, most) = ("n".repeat(65), wire.limit("policy_paths"));
    let bad_names = ["", "-x", ".x", "a/b", "a+b", "a\nb", &long];
    let mut cases = vec![
        (create("w", &free), Code::Exists),
        (create("x", &host.tree), Code::Exists),
        (create("x", &at("missing")), Code::NotFound),
        (create("x", &at("file")), Code::WrongType),
        (Create { directory: "relative".into(), ..create("x", &free) }, Code::InvalidRequest),
        (Create { backend: "unheard-of".into(), ..create("x", &free) }, Code::Unsupported),
        (Create { policy: Some(reading(at("missing"))), ..create("x", &free) }, Code::NotFound),
        (Create { policy: paths(most + 1), ..create("x", &free) }, Code::TooLarge),
    ];
    cases.extend(bad_names.map(|name| (create(name, &free), Code::InvalidRequest)));
    for (request, code) in cases {
        for dry_run in [true, false] {
            refused(wire.call_as("it", Create { dry_run, ..request.clone() }), code);
        }
    }
    assert_eq!((wire.names(), host.folders().len()), (vec!["w".into()], 1));
    assert!(
        !wire.call_as("it", Create { policy: paths(most), ..create(&long[1..], &free) }).unwrap().replayed
    );
}

#[test]
fn a_dry_run_changes_nothing_and_leaves_its_id_free() {
    let host = Served::new();
    host.tree.commit_all();
    fs::remove_dir_all(host.tree.path(".git/hooks")).unwrap();
    let (wire, files) = (host.connect().to("w"), host.tree.snapshot());
    let said = host.ctl("--id it workspace create w . --dry-run").ok();
    assert_eq!(said, "w would be running\n");
    assert_eq!((host.tree.snapshot(), host.folders(), wire.log()), (files, vec![], vec![]));
    refused(wire.call(show("w")), Code::NotFound);

    host.ctl("--id it workspace create w .").ok();
    let unchanged = |verb, phase| {
        let before = (wire.describe(), wire.log());
        assert_eq!(
            host.execctl(&["workspace", verb, "w", "--dry-run"]).ok(),
            format!("w would be {phase}\n")
        );
        assert_eq!((wire.describe(), wire.log()), before);
    };
    unchanged("stop", "stopped");
    unchanged("destroy", "destroyed");
    unchanged("rebuild", "running");
    wire.call(stop("w")).unwrap();
    unchanged("start", "running");
    fs::rename(&host.tree.root, host.outside.path("moved")).unwrap();
    refused(wire.call(Start { dry_run: true, ..start("w") }), Code::NotFound);
}

#[test]
fn a_repeated_id_gets_its_first_reply_and_changes_nothing() {
    let mut host = Served::new();
    let actions: [Action; 6] = [
        create("w", &host.tree).into(),
        stop("w").into(),
        start("w").into(),
        rebuild("w").into(),
        Gc::default().into(),
        destroy("w").into(),
    ];
    let ask = |wire: &Wire, action: &Action| {
        wire.send(action.name(), action.clone());
        wire.recv().unwrap()
    };
    let wire = host.connect();
    let first = actions.clone().map(|action| ask(&wire, &action));
    wire.call(create("w", &host.tree)).unwrap();
    host.kill_and_start();
    let wire = host.connect().to("w");
    let remade = wire.await_phase(Phase::Running);
    for (action, first) in actions.iter().zip(first) {
        assert!(first.error().is_none() && !first.replayed, "{first:?}");
        assert_eq!(ask(&wire, action), Reply { replayed: true, ..first });
    }
    refused(wire.call_as("stop", destroy("w")), Code::IdConflict);
    assert_eq!(wire.describe(), remade);
}

#[test]
fn racing_creates_make_one_workspace() {
    let host = Served::new();
    let wire = host.connect();
    let race = |requests: Vec<(String, Create)>| {
        requests.iter().for_each(|(id, request)| wire.send(id, request.clone()));
        let replies: Vec<_> = requests.iter().map(|_| wire.recv().unwrap()).collect();
        let count = |is: fn(&Reply) -> bool| replies.iter().filter(|reply| is(reply)).count();
        (count(|it| it.error().is_none() && !it.replayed), count(|it| it.replayed))
    };
    let dir = |name: &str| host.outside.mkdir(name);
    assert_eq!(race(vec![("one id".into(), create("a", &dir("a"))); 4]), (1, 3));
    assert_eq!(race((0..4).map(|n| (fresh_id(), create("b", &dir(&format!("b{n}"))))).collect()), (1, 0));
    assert_eq!(race((0..4).map(|n| (fresh_id(), create(&format!("c{n}"), &dir("c")))).collect()), (1, 0));
    assert_eq!((wire.names().len(), host.folders().len()), (3, 3));
}

#[test]
fn a_lost_reply_orphans_no_workspace() {
    let host = Served::new();
    host.connect().send("it", create("w", &host.tree));
    let wire = host.connect().to("w");
    eventually("it is made", || wire.names() == ["w"]);
    let again = wire.call_as("it", create("w", &host.tree)).unwrap();
    assert_eq!((again.replayed, again.result), (true, wire.describe()));
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "only a debug build dies at a named step")]
fn a_create_or_destroy_that_is_killed_happens_whole_or_not_at_all() {
    for (step, recorded) in [("start:launched", false), ("start:recorded", true)] {
        let mut host = Served::unstarted(None);
        host.start_doomed(step);
        host.connect().send("make", create("w", &host.tree));
        host.ended();
        host.start_doomed("destroy:recorded");
        let wire = host.connect().to("w");
        assert_eq!(wire.names().len(), usize::from(recorded));
        assert_eq!(wire.call_as("make", create("w", &host.tree)).unwrap().replayed, recorded);
        wire.call(write("file", "kept")).unwrap();

        wire.send("unmake", destroy("w"));
        host.ended();
        host.start();
        let wire = host.connect();
        assert!(wire.call_as("unmake", destroy("w")).unwrap().replayed);
        assert_ne!(wire.call(Gc::default()).unwrap().count, 0);
        assert_eq!((wire.names(), host.folders(), host.tree.read("file")), (vec![], vec![], "kept".into()));
    }
}

#[test]
fn stop_gives_a_running_command_its_true_result() {
    let (host, wire) = Served::ready();
    start_counted(&wire, &host.tree);
    host.ctl("workspace stop w").ok();
    let result = wire.answer::<Exec>("it").unwrap().result;
    assert!(result.ending.as_ref().unwrap().killed);
    // The record answers even while nothing runs.
    assert_eq!(wire.call_as("it", counted()).unwrap().result, result);
}

#[test]
fn create_takes_over_a_directorys_workspace_with_its_ids() {
    let host = Served::new();
    let run = |target: &[&str]| {
        host.execctl(&[target, &["--id", "it", "run", "--", "sh", "-c", "echo >> runs"]].concat())
    };
    run(&[]).ok();
    let holder = host.connect();
    holder.call(open(&host.tree)).unwrap();
    host.ctl("workspace create w .").refused("busy");
    drop(holder);
    host.ctl("workspace create w .").ok();
    run(&["-w", "w"]).ok();
    assert_eq!((host.tree.read("runs"), host.connect().names()), ("\n".into(), vec!["w".into()]));
}

#[test]
fn a_request_for_an_earlier_incarnation_is_stale() {
    let host = Served::new();
    let (operator, mut pinned) = (host.with_workspace(), host.connect().to("w"));
    pinned.incarnation = operator.describe().incarnation;
    pinned.call_as("it", sh("echo >> runs")).unwrap();
    for action in [Action::from(stop("w")), start("w").into(), rebuild("w").into()] {
        operator.send(action.name(), action);
        assert_eq!(operator.recv().unwrap().error(), None);
    }
    assert!(pinned.call_as("it", sh("echo >> runs")).unwrap().replayed);

    operator.call(destroy("w")).unwrap();
    operator.call(create("w", &host.tree)).unwrap();
    refused(pinned.call_as("it", sh("echo >> runs")), Code::StaleWorkspace);
    assert_eq!(host.tree.read("runs"), "\n");
    assert!(!operator.call_as("it", sh("echo >> runs")).unwrap().replayed);
}

#[test]
fn a_late_destroy_spares_a_later_incarnation() {
    let host = Served::new();
    let (operator, mut pinned) = (host.with_workspace(), host.connect().to("w"));
    pinned.incarnation = operator.call(destroy("w")).unwrap().incarnation;
    operator.call(create("w", &host.tree)).unwrap();
    refused(pinned.call(destroy("w")), Code::StaleWorkspace);
}

#[test]
fn an_undecided_branch_outlasts_rebuild_gc_and_an_unforced_destroy() {
    let (host, wire) = Served::ready();
    wire.call(CreateBranch { name: "b".into(), ..CreateBranch::default() }).unwrap();
    host.ctl_sh("-w w --branch b run", "echo held > file").ok();
    wire.call(Rebuild { fresh_home: true, ..rebuild("w") }).unwrap();
    assert_eq!(wire.call(Gc::default()).unwrap().count, 0);
    for dry_run in [true, false] {
        refused(wire.call(Destroy { dry_run, ..destroy("w") }), Code::WrongPhase);
    }
    assert_eq!(host.ctl("-w w --branch b read file").ok(), "held\n");
    host.ctl("workspace destroy w --force").ok();
    assert!(host.folders().is_empty() && host.tree.snapshot().is_empty());
}
