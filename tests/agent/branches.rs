//! Where an agent works, and what becomes of that.

use super::*;

#[test]
fn headless_work_is_kept_and_listed_and_the_next_run_goes_on_with_it() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("src/old", "old\n");
        let ran = sandbox.ctl_sh("agent", "echo new > new; echo answer; exit 3");
        assert_eq!((ran.code, &*ran.text()), (Some(3), "answer\n"), "{}", ran.stderr);
        assert_has(&ran.stderr, &["A new\n", "execctl branch commit sh"]);
        assert!(!sandbox.tree.has("new"));

        let mut below = sandbox.client();
        let ran =
            below.current_dir(sandbox.tree.path("src")).words("agent -- sh -c").arg("cat old ../new").run();
        assert_eq!(ran.ok(), "old\nnew\n");
        assert_has(&ran.stderr, &["going on with the branch sh"]);
        sandbox.ctl("branch commit sh").ok();
        assert_eq!(sandbox.tree.read("new"), "new\n");

        // A run that changes nothing leaves nothing, not even in the way of an undo.
        assert_eq!(sandbox.ctl_sh("agent", "true").stderr, "execctl: sh changed nothing\n");
        assert_eq!(kept(sandbox), "");
        sandbox.ctl("branch undo sh").ok();
        assert!(!sandbox.tree.has("new"));

        // What it writes in the home is work, unless that is only a cache.
        assert_has(&sandbox.ctl_sh("--branch a agent", "mkdir -p ~/.cache/x").stderr, &["changed nothing"]);
        assert_has(&sandbox.ctl_sh("--branch b agent", "touch ~/tool").stderr, &["kept in the branch b"]);
    });
}

#[test]
fn at_a_terminal_the_work_is_committed_kept_or_aborted() {
    each_user(|sandbox| {
        for (answer, branches, lands) in [("n", "", false), ("", "sh", false), ("y", "", true)] {
            let line = "test -t 0 && echo hello > new; sleep 999 > /dev/null 2>&1 &";
            let mut person = Person::runs(sandbox, "agent -- sh -c", &[line]);
            person.sees("Commit 1 path?");
            assert_has(&person.seen, &["+hello"]);
            person.types(&format!("{answer}\r"));
            assert_eq!(person.waits(), Some(0), "{}", person.seen);
            assert_eq!((&*kept(sandbox), sandbox.tree.has("new")), (branches, lands));
        }
    });
}

#[test]
fn two_agents_and_the_person_work_side_by_side() {
    each_user(|sandbox| {
        let server = Server::start();
        let mut first = Puppet::start(sandbox, &server.allowed());
        let mut second = Puppet::start(sandbox, "");
        first.does("echo 1 > one");
        second.does("echo 2 > two");
        let fetch = format!("curl -fs http://{}/ || echo refused", server.address);
        assert_eq!([first.does(&fetch), second.does(&fetch)], ["hello", "refused"]);

        // The person's own policy reaches neither.
        assert_eq!(
            sandbox.ctl_sh(&format!("{} run", server.allowed()), &format!("touch mine; {fetch}")).ok(),
            "hello"
        );
        assert_eq!(second.does(&fetch), "refused");
        assert_eq!([first.does("tool Bash ls"), second.does("tool Bash ls")], ["mine one", "mine two"]);
        sandbox.ctl("--branch puppet agent puppet").refused("busy");

        assert_has(&first.ends(), &["A one\n", "branch commit puppet`"]);
        assert_has(&second.ends(), &["A two\n", "branch commit puppet-2`"]);
        // A kept branch comes before a free name.
        sandbox.ctl("branch abort puppet").ok();
        assert_has(&Puppet::start(sandbox, "").ends(), &["going on with the branch puppet-2"]);
    });
}

#[test]
fn a_branch_under_review_is_not_given_to_the_next_agent() {
    let sandbox = Sandbox::new(None);
    let mut person = Person::runs(&sandbox, "agent -- sh -c", &["touch first"]);
    person.sees("Commit 1 path?");
    assert_has(&sandbox.ctl_sh("agent", "touch second").stderr, &["kept in the branch sh-2"]);
    person.types("n\r");
    person.waits();
    assert_eq!(kept(&sandbox), "sh-2");
}

#[test]
fn the_users_own_branch_stays_and_the_flags_hold_in_it() {
    let sandbox = Sandbox::new(None);
    sandbox.tree.write(".env", SECRET);
    sandbox.ctl("branch create mine").ok();
    let ran = sandbox.ctl_sh("--branch mine --hide .env --set-env A=b agent", "cat .env || echo $A");
    assert_eq!((&*ran.ok(), &*kept(&sandbox)), ("b\n", "mine"));
}

#[test]
fn an_agent_that_is_cut_off_keeps_its_work_and_leaves_nothing_running() {
    let sandbox = Sandbox::new(None);
    for how in [Signal::TERM, Signal::KILL] {
        let mut agent = Puppet::start(&sandbox, "");
        agent.does(&format!("touch made-{}", how.as_raw()));
        let socket = agent.does("echo ${EXECD_AGENT_SOCKET#/.execd/sockets}");
        signal(agent.0.id(), how);
        let ran = finish(agent.0);
        if how == Signal::TERM {
            assert!(ran.code == Some(143) && !Path::new(&socket).exists());
            assert_has(&ran.stderr, &["kept in the branch puppet"]);
        }
        let _ = fs::remove_dir_all(Path::new(&socket).parent().unwrap());
        eventually("the branch is free", || sandbox.ctl("--branch puppet ps").ok().is_empty());
    }
    assert_eq!(sandbox.ctl("branch changes puppet").ok(), "A made-15\nA made-9\n");
}

#[test]
fn in_place_an_agent_changes_the_workspace_but_not_its_settings_and_joins_no_wider_cell() {
    each_user(|sandbox| {
        let ran = sandbox.ctl_sh(
            "agent --in-place",
            "touch new; touch .claude/settings.json; sleep 999 > /dev/null 2>&1 &",
        );
        ran.ok();
        assert!(sandbox.tree.has("new") && !sandbox.tree.has(".claude"));
        assert_eq!([kept(sandbox), sandbox.ctl("ps").ok()], ["", ""]);
        assert_has(&sandbox.ctl("history").ok(), &["A new"]);

        let wider = sandbox.begin("--allow-net example.com run --", "echo up; cat");
        sandbox.ctl("agent --in-place -- true").refused("busy");
        finish(wider).ok();
    });
}

#[test]
fn a_named_workspace_keeps_its_policy_for_an_agent() {
    let sandbox = Sandbox::new(None);
    sandbox.ctl("workspace create api . --set-env A=b").ok();
    for flags in ["", "-w api", "--in-place", "-w api --in-place"] {
        assert_eq!(sandbox.ctl_sh(&format!("agent {flags}"), "echo $A").ok(), "b\n", "{flags}");
    }
    sandbox.ctl("agent --set-env A=c -- true").refused("invalid_request");
    assert_eq!(kept(&sandbox), "");
}

#[test]
fn what_cannot_start_says_why_and_leaves_no_branch() {
    let sandbox = Sandbox::new(None);
    for flags in ["--via true", "--json", "--id x", "--in-place --branch b"] {
        assert_eq!(sandbox.ctl(&format!("agent {flags} -- true")).code, Some(125), "{flags}");
    }
    assert_eq!(sandbox.ctl("agent").code, Some(125));
    assert_has(sandbox.ctl("agent aider").refused("not_found"), &["execctl agent -- aider"]);
    sandbox.ctl("agent --secret UNSET@a.test -- true").refused("not_found");
    let ran = sandbox.ctl("agent -- no-such-program");
    assert_eq!((ran.code, &*kept(&sandbox)), (Some(127), ""));
    assert_has(&ran.stderr, &["error[not_found]: cannot run \"no-such-program\""]);
}

#[test]
fn an_agent_that_suspends_itself_goes_on_and_one_that_is_killed_leaves_a_plain_terminal() {
    let sandbox = Sandbox::new(None);
    let line = r"trap 'echo continued' CONT; kill -TSTP 0; printf '\033[?1000h'; kill -KILL $$";
    let mut person = Person::runs(&sandbox, "agent -- sh -c", &[line]);
    assert_eq!(person.waits(), Some(137));
    assert_has(&person.seen, &["continued", "\x1b[?1000;"]);
}

#[test]
fn an_agent_ends_with_its_host_or_with_a_decision_from_elsewhere() {
    let sandbox = Sandbox::new(None);
    for (end, said) in
        [("shutdown", "kept in the branch puppet"), ("branch commit puppet", "decided by another call")]
    {
        let mut agent = Puppet::start(&sandbox, "");
        agent.does("echo line >> new");
        let _open = agent.0.stdin.take();
        sandbox.ctl(end).ok();
        let ran = finish(agent.0);
        assert_ne!(ran.code, Some(0));
        assert_has(&ran.stderr, &[said]);
    }
    assert_eq!(sandbox.tree.read("new"), "line\nline\n");
}

#[test]
fn an_agent_that_goes_on_with_a_branch_that_is_behind_says_so() {
    let sandbox = Sandbox::new(None);
    sandbox.tree.commit_file("a", "a\n");
    sandbox.ctl_sh("agent", "touch work").ok();
    sandbox.as_owner("git switch -qc feature; touch f; git add f; git commit -qm f");
    assert_has(&sandbox.ctl_sh("agent", "true").stderr, &["is behind", "branch update sh"]);
}

#[test]
fn bytecode_that_both_sides_wrote_is_no_conflict_where_only_its_files_are_ignored() {
    let sandbox = Sandbox::new(None);
    sandbox.tree.commit_file(".gitignore", "*.pyc\n");
    let write =
        |text: &str| format!("mkdir -p __pycache__; printf '{text}\\0' | tee __pycache__/a.pyc > {text}.txt");
    sandbox.ctl_sh("agent", &write("theirs")).ok();
    sandbox.tree.sh(&write("mine"));
    sandbox.ctl("branch commit sh").ok();
    assert_eq!(
        [sandbox.tree.read("__pycache__/a.pyc"), sandbox.tree.read("theirs.txt")],
        ["mine\0", "theirs\0"]
    );
}
