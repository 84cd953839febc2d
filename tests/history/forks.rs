//! Forks: what they start with, what they keep apart, and how long their layers last.

use crate::harness::*;

/// Prints all that a branch shows of its files, git's state, its home and a toolchain.
const SURVEY: &str = "find . ~/kept ~/.cargo/bin -name .git -prune -o -printf '%p %y %m %l\n' | sort
    find . ~/kept ~/.cargo/bin -name .git -prune -o -type f -print | sort | xargs cksum
    git for-each-ref; git symbolic-ref HEAD; git log --oneline; git status --short; git fsck --no-dangling";

/// A change of each kind.
const WORK: &str =
    "set -e; echo branch >> src/a; rm src/b; chmod 751 top; mkdir -p empty/inner; ln -s src link
    rm -r old; mkdir old; echo new > old/new; mv dir moved; echo built > target/new; rm target/old
    git add src; git commit -qm branch; git tag work; git add top
    echo branch >> ~/kept/note; rm ~/kept/gone ~/.cargo/bin/rg; echo tool > ~/.cargo/bin/tool";

/// Gives the workspace a repository with an ignored tree, a home and a toolchain.
fn furnish(sandbox: &Sandbox) {
    sandbox
        .tree
        .write_each(&["src/a", "src/b", "top", "old/file", "dir/file", "mine", "target/old"], "first\n");
    sandbox.tree.commit_file(".gitignore", "/target\n");
    sandbox.home.write(".cargo/bin/rg", "rg\n");
    sandbox.sh("mkdir ~/kept; echo own | tee ~/kept/note > ~/kept/gone").ok();
}

#[track_caller]
fn run(sandbox: &impl Execctl, branch: &str, line: &str) -> String {
    sandbox.sh_with(&["--branch", branch], line).ok()
}

#[track_caller]
fn stage(sandbox: &impl Execctl, line: &str) {
    sandbox.ctl("branch create b").ok();
    run(sandbox, "b", line);
}

#[track_caller]
fn fork(sandbox: &impl Execctl, name: &str, from: &str) {
    assert_eq!(sandbox.ctl(&format!("branch create {name} --from {from}")).ok(), format!("created {name}\n"));
}

fn layers(sandbox: &Sandbox) -> usize {
    sandbox.home.sh("ls .local/state/execd/workspaces/*/frozen 2>/dev/null; true").lines().count()
}

fn call_in<C: Call>(wire: &Wire, branch: &str, id: &str, action: C) -> Result<Answer<C::Result>> {
    wire.send_request(&Request { branch: branch.into(), ..wire.request(id, action) });
    wire.answer::<C>(id)
}

fn named(name: &str) -> CreateBranch {
    CreateBranch { name: name.into(), ..CreateBranch::default() }
}

#[test]
fn a_fork_has_exactly_what_its_parent_had_at_the_point() {
    each_user(|sandbox| {
        furnish(sandbox);
        sandbox.ctl("branch create b").ok();
        let untouched = sandbox.ctl_sh("--branch b --id looked run", SURVEY).ok();
        run(sandbox, "b", WORK);
        sandbox.ctl("--branch b checkpoint worked").ok();
        let worked = run(sandbox, "b", SURVEY);
        run(
            sandbox,
            "b",
            "rm -r src target/new ~/kept/note; git commit -qam later; touch ~/.cargo/bin/later",
        );

        fork(sandbox, "early", "b@looked");
        fork(sandbox, "middle", "b@worked");
        fork(sandbox, "late", "b");
        assert_eq!(run(sandbox, "early", SURVEY), untouched);
        assert_eq!(run(sandbox, "middle", SURVEY), worked);
        assert_eq!(run(sandbox, "late", SURVEY), run(sandbox, "b", SURVEY));
        let listed = sandbox.ctl("branch list").ok();
        assert_has(&listed, &["  from b@looked\n", "  from b@worked\n", "  from b\n"]);
    });
}

#[test]
fn what_the_owner_did_after_the_point_is_not_in_a_fork_and_its_commit_reverts_none_of_that() {
    each_user(|sandbox| {
        furnish(sandbox);
        stage(sandbox, "echo parent >> src/a; echo parent >> ~/kept/note");
        sandbox.ctl("--branch b checkpoint c").ok();
        let then = run(sandbox, "b", SURVEY);
        sandbox.tree.sh("rm src/b; echo owner > added");
        sandbox.tree.commit_file("mine", "owner\n");
        assert_eq!(run(sandbox, "b", "echo later > top; cat mine"), "owner\n");
        // A fork of the present follows first.
        sandbox.tree.write("unsaved", "owner\n");
        fork(sandbox, "now", "b");
        assert_eq!(run(sandbox, "now", "cat unsaved top"), "owner\nlater\n");

        fork(sandbox, "f", "b@c");
        assert_eq!(run(sandbox, "f", SURVEY), then);
        run(sandbox, "f", "echo fork > made");
        assert_eq!(
            sandbox.ctl("branch changes f").ok().lines().take(2).collect::<Vec<_>>(),
            ["A made", "M src/a"]
        );
        let before = sandbox.tree.sh("git rev-parse HEAD; git status --short; cat src/a");
        sandbox.ctl("branch commit f").ok();
        assert_eq!(sandbox.tree.sh("git status --short"), " M src/a\n?? made\n?? unsaved\n");
        assert_eq!(
            sandbox.tree.sh("cat src/a mine added top; ls src"),
            "first\nparent\nowner\nowner\nfirst\na\n"
        );
        assert_eq!(sandbox.sh("cat ~/kept/note").ok(), "own\nparent\n");

        sandbox.ctl("branch undo f").ok();
        assert_eq!(sandbox.tree.sh("git rev-parse HEAD; git status --short; cat src/a"), before);
        sandbox.ctl("branch update f").ok();
        assert_eq!(run(sandbox, "f", "cat mine made src/a"), "owner\nfork\nfirst\nparent\n");
    });
}

#[test]
fn siblings_share_their_layers_and_nothing_that_they_write() {
    each_user(|sandbox| {
        furnish(sandbox);
        stage(sandbox, "echo parent | tee -a src/a target/old ~/kept/note >> ~/.cargo/bin/rg");
        sandbox.ctl("--branch b checkpoint c").ok();
        let then = run(sandbox, "b", SURVEY);
        let creating =
            ["one", "two", "three"].map(|it| sandbox.spawn(&format!("branch create {it} --from b@c")));
        creating.into_iter().for_each(|child| _ = finish(child).ok());
        assert_eq!(layers(sandbox), 3);

        let workspace = sandbox.sh(SURVEY).ok();
        run(sandbox, "one", WORK);
        assert_eq!([run(sandbox, "two", SURVEY), run(sandbox, "b", SURVEY)], [&*then; 2]);
        assert_eq!(sandbox.sh(SURVEY).ok(), workspace);
        run(sandbox, "b", WORK);
        sandbox.tree.write_each(&["mine", "target/later"], "owner\n");
        assert_eq!(run(sandbox, "three", SURVEY), then);
    });
}

#[test]
fn a_chain_of_forks_outlives_its_parents_and_the_host() {
    each_user(|sandbox| {
        sandbox.tree.write_each(&["log", "gone/0", "gone/1", "gone/2", "gone/3", "gone/4"], "");
        sandbox.ctl("branch create --pinned f0").ok();
        for depth in 0..4 {
            run(
                sandbox,
                &format!("f{depth}"),
                &format!("echo {depth} | tee -a log >> ~/log; rm gone/{depth}"),
            );
            fork(sandbox, &format!("f{}", depth + 1), &format!("f{depth}"));
        }
        for decision in ["abort f0", "commit f1", "abort f2", "abort f3"] {
            sandbox.ctl(&format!("branch {decision}")).ok();
        }
        sandbox.ctl("branch undo f1").ok();
        sandbox.ctl("branch abort f1").ok();
        sandbox.ctl("gc").ok();
        assert_eq!(layers(sandbox), 2);
        sandbox.restart();
        assert_eq!(run(sandbox, "f4", "cat log ~/log; ls gone"), "0\n1\n2\n3\n0\n1\n2\n3\n4\n");

        // An undo needs the layers too.
        sandbox.ctl("branch abort f4").ok();
        sandbox.restart();
        sandbox.ctl("branch undo f4").ok();
        sandbox.ctl("branch commit f4").ok();
        assert_eq!(sandbox.tree.sh("cat log; ls gone"), "0\n1\n2\n3\n4\n");
        sandbox.ctl("gc").ok();
        assert_eq!(layers(sandbox), 0);
    });
}

#[test]
fn a_fork_keeps_its_parents_restrictions_and_takes_those_in_force() {
    each_user(|sandbox| {
        sandbox.tree.write_each(&["old.key", "new.key"], SECRET);
        sandbox.tree.write("fixed", "");
        // This layer has copies of both.
        sandbox.ctl("branch create --pinned open").ok();
        sandbox.ctl("--hide old.key --read-only fixed branch create b").ok();
        sandbox.ctl_sh("--branch b run", "mkdir made; cp new.key made").ok();
        sandbox.ctl("--hide new.key branch create f --from b").ok();
        fork(sandbox, "g", "f");
        let lines = ["cat old.key", "cat new.key", "cat made/new.key", "echo > fixed"];
        ["f", "g"].iter().for_each(|name| sandbox.all_fail(&["--branch", name], &lines));
        assert_eq!(run(sandbox, "b", "cat made/new.key"), SECRET);
    });
}

#[test]
fn a_fork_protects_gits_config_and_shows_no_login_whatever_its_parent_did() {
    for linked in [false, true] {
        each_user(|sandbox| {
            let main = if linked { sandbox.outside.mkdir("main") } else { sandbox.tree.clone() };
            main.commit_file("a", "");
            if linked {
                main.git(&["worktree", "add", "-q", "../work"]);
            }
            // The newest pinned layer is older than the logins.
            sandbox.ctl("branch create --pinned older").ok();
            main.git(&["config", "remote.origin.url", "https://me:canary@example.com/it"]);
            main.sh("git init -q --bare .git/modules/m; cp .git/config .git/modules/m");
            stage(sandbox, "echo parent > a; git commit -qam parent");
            let git = main.path(".git");
            let check = |name| {
                let lines = ["grep -rs canary .", "echo >> config", "touch hooks/pre-commit"];
                sandbox
                    .all_fail(&["--branch", name], &lines.map(|it| format!("cd {} && {it}", git.display())));
                run(
                    sandbox,
                    name,
                    &format!("cd {}; grep example.com/it config modules/m/config", git.display()),
                )
            };

            fork(sandbox, "f", "b");
            assert_eq!(check("f").lines().count(), 2);
            run(sandbox, "b", &format!("cd {}; rm -r modules/m/objects HEAD", git.display()));
            fork(sandbox, "wrecked", "b");
            assert_eq!(check("wrecked").lines().count(), 2);

            run(sandbox, "f", "git commit -q --allow-empty -m fork");
            assert_eq!(sandbox.tree.sh("git log --format=%s"), "all\n");
            sandbox.ctl("branch commit f").ok();
            assert_eq!(sandbox.tree.sh("git log --format=%s; git status --short"), "fork\nparent\nall\n");
            assert_has(&main.read(".git/config"), &["canary"]);
        });
    }
}

#[test]
fn each_new_fork_is_reviewed_by_the_owners_present_git_settings() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("a", "");
        stage(sandbox, "echo noise > new.log");
        sandbox.ctl("--branch b checkpoint c").ok();
        let shows_log = |name| {
            fork(sandbox, name, "b@c");
            sandbox.ctl(&format!("branch diff {name}")).ok().contains("+noise")
        };
        assert!(shows_log("one") && shows_log("two"));
        sandbox.home.write(".config/git/ignore", "*.log\n");
        assert!(!shows_log("three"));
    });
}

#[test]
fn committers_share_a_network_namespace_that_is_neither_the_machines_nor_a_cells() {
    skip_unless!(is_root(), "only root can see a committer's namespaces");
    each_host(|host| {
        let wire = host.with_workspace();
        let cells = ["b", "c"].map(|name| wire.call(named(name)).unwrap().pid);
        let _held =
            ["b", "c"].map(|name| wire.call(Changes { name: name.into(), ..Changes::default() }).unwrap());
        let network = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/net")).unwrap();
        let others = [host.pid(), wire.describe().pid, cells[0], cells[1]];
        let committers =
            Vec::from_iter(family(host.pid()).into_iter().filter(|it| !others.contains(it)).map(network));
        assert!(committers.len() == 2 && committers[0] == committers[1], "{committers:?}");
        assert!(!others.map(network).contains(&committers[0]));
    });
}

#[test]
fn a_branchs_own_limits_lower_the_workspaces_and_disturb_nothing() {
    each_user(|sandbox| {
        let limits = |name| {
            let hello = sandbox.execctl_with(r#"{"hello": {}}"#, &["--branch", name, "call"]).json();
            ["pids", "tmp_bytes"]
                .map(|it| hello["hello"]["limits"][it].as_str().unwrap().parse::<usize>().unwrap())
        };
        let (usual, in_use) = (["default_pids", "tmp_bytes"].map(|it| sandbox.limit(it)), sandbox.hold());
        sandbox.ctl("branch create b --pids 4194304 --tmp-size 1048576T").ok();
        sandbox.ctl("branch create f --from b --pids 60 --tmp-size 2M").ok();
        sandbox.ctl("branch create g --from f --pids 90 --tmp-size 1M").ok();
        assert_has(sandbox.ctl("branch create h --from b --memory 64M").refused("unsupported"), &["cgroup"]);
        sandbox.ctl("branch create h --from b --pids 4194305").refused("invalid_request");
        assert_eq!(sandbox.limit("tmp_bytes"), usual[1]);
        finish(in_use).ok();

        sandbox.restart();
        let [b, f, g] = ["b", "f", "g"].map(limits);
        assert!(b[0] <= usual[0] && b[1] == usual[1], "{b:?}");
        assert_eq!([f, g], [[60, 2 << 20], [60, 1 << 20]]);
        let forker =
            "perl -e 'my $n = 0; while ($n < 80) { (fork // last) or sleep(1), exit; $n++ } exit($n < 80)'";
        sandbox.all_fail(&["--branch", "g"], &["head -c 1025K /dev/zero > /tmp/large"]);
        assert_ne!(sandbox.sh_with(&["--branch", "g"], forker).code, Some(0));
        run(sandbox, "b", &format!("head -c 3M /dev/zero > /tmp/large && {forker}"));
    });
}

#[test]
fn a_branch_can_be_made_with_the_very_flags_that_the_workspace_is_in_use_with() {
    let (sandbox, flags) = (Sandbox::new(None), "--hide key --pids 200");
    let in_use = sandbox.begin(&format!("{flags} run"), "echo up; cat");
    sandbox.ctl(&format!("{flags} branch create b")).ok();
    finish(in_use).ok();
}

#[test]
fn a_dry_run_in_a_branch_lists_only_its_own_changes_and_leaves_nothing() {
    each_user(|sandbox| {
        sandbox.tree.write_each(&["a", "b", "c"], "first\n");
        stage(sandbox, "echo parent | tee a b made > ~/parents");
        let dry = || {
            let line = "cat - a; echo dry | tee a new > ~/dry; rm made; mkdir p; touch p/q; exit 3";
            sandbox.execctl_with(
                "typed\n",
                &["--branch", "b", "--id", "dry", "run", "--dry-run", "sh", "-c", line],
            )
        };
        let ran = dry();
        assert_eq!((ran.code, &*ran.text()), (Some(3), "typed\nparent\n"), "{}", ran.stderr);
        assert!(ran.stderr.starts_with("M a\nD made\nA new\nA p/q\n"), "{}", ran.stderr);
        assert!(!ran.stderr.contains("leaves out") && !ran.stderr.contains("parents"), "{}", ran.stderr);
        assert_eq!(dry().stderr, ran.stderr);
        sandbox.ctl_sh("--id dry run --dry-run", "true").refused("id_conflict");

        assert_eq!(sandbox.ctl("--branch b run --dry-run true").stderr, "");
        sandbox.ctl("--branch b run --dry-run --cwd nowhere true").refused("not_found");
        assert_eq!(run(sandbox, "b", "cat a; ls . ~ | grep -v :"), "parent\na\nb\nc\nmade\n\nparents\n");
        assert_eq!(sandbox.ctl("branch list").ok().lines().count(), 1);
        let folders = || sandbox.state().join("workspaces").read_dir().unwrap().count();
        eventually("only the two newest layers are left", || (layers(sandbox), folders()) == (2, 2));
    });
}

#[test]
fn a_deferred_run_in_a_branch_is_a_fork_and_no_other_disposition_is_taken() {
    let sandbox = Sandbox::new(None);
    stage(&sandbox, "touch parents");
    for flag in ["--atomic", "--review"] {
        assert_has(
            sandbox.ctl(&format!("--branch b run {flag} touch no")).refused("invalid_request"),
            &["--defer"],
        );
    }
    sandbox.ctl("--branch b run --defer f touch forks").ok();
    assert_has(&sandbox.ctl("branch list").ok(), &["  from b\n"]);
    assert_eq!([run(&sandbox, "b", "ls"), run(&sandbox, "f", "ls")], ["parents\n", "forks\nparents\n"]);
}

#[test]
fn a_host_killed_while_it_forks_leaves_nothing_that_lasts() {
    skip_unless!(cfg!(debug_assertions), "only a debug build dies on request");
    let mut host = Served::new();
    stage(&host, "touch parents");
    for (step, words) in [
        ("create:frozen", "branch create f --from b"),
        ("run:intended", "--branch b run --dry-run touch dry"),
        ("run:ended", "--branch b run --dry-run touch dry"),
    ] {
        host.terminate();
        host.start_doomed(step);
        let mut asking = host.spawn(words);
        host.ended();
        let _ = asking.kill();
        finish(asking);
        host.start();
        eventually("only the parent is left", || host.ctl("branch list").ok().lines().count() == 1);
    }
    fork(&host, "f", "b");
    host.ctl("branch abort f").ok();
    host.ctl("gc").ok();
    assert_eq!((layers(&host), host.folders().len()), (1, 2));
}

#[test]
fn a_bad_origin_is_refused_and_makes_nothing() {
    let sandbox = Sandbox::new(None);
    stage(&sandbox, "true");
    sandbox.ctl("branch create done").ok();
    sandbox.ctl("branch abort done").ok();
    sandbox.ctl("run --review touch new").ok();
    let listed = sandbox.ctl("branch list").ok();
    let kept = listed.split_whitespace().find(|it| it.starts_with("run-")).unwrap();
    for (from, code) in [
        ("nobody", "not_found"),
        ("f", "not_found"),
        ("../b", "invalid_request"),
        ("b@nowhere", "not_found"),
        ("b@../../x", "not_found"),
        (&format!("b@{}", "x".repeat(129)), "invalid_request"),
        ("done", "already_settled"),
        (kept, "unsupported"),
    ] {
        sandbox.ctl(&format!("branch create f --from {from}")).refused(code);
    }
    sandbox.ctl("branch create b --from b").refused("exists");
    sandbox.ctl("branch create .f --from b").refused("invalid_request");
    for from in ["", "b@", "@c"] {
        assert_eq!(sandbox.execctl(&["branch", "create", "f", "--from", from]).code, Some(2));
    }
    assert_eq!((sandbox.ctl("branch list").ok().lines().count(), layers(&sandbox)), (2, 1));
}

#[test]
fn a_request_that_names_a_branch_forks_it_once_also_for_an_agent() {
    let (_host, wire) = Served::ready();
    let [b, _] = ["b", "c"].map(|name| wire.call(named(name)).unwrap());
    wire.call(Narrow { name: "w".into() }).unwrap();
    let made = call_in(&wire, "b", "it", named("f")).unwrap().result;
    assert_eq!((&*made.forked_from, made.pinned), ("b", true));
    assert!(wire.call_as("it", CreateBranch { from: b.name, ..named("f") }).unwrap().replayed);
    refused(call_in(&wire, "c", "it", named("f")), Code::IdConflict);
    refused(
        call_in(&wire, "c", "other", CreateBranch { from: "b".into(), ..named("g") }),
        Code::InvalidRequest,
    );
    refused(wire.call(CreateBranch { point: "it".into(), ..named("g") }), Code::InvalidRequest);
    let stale =
        Request { branch: "b".into(), incarnation: made.incarnation, ..wire.request("stale", named("g")) };
    assert!(wire.exchange(&stale).error().unwrap().is(Code::StaleWorkspace));
}

#[test]
fn as_many_branches_as_a_workspace_may_have_are_listed_in_pages() {
    let (mut host, wire) = Served::ready();
    let most = wire.limit("branches");
    assert!(most > 1000);
    wire.call(named("b")).unwrap();
    host.terminate();
    // All have one time, and some are so large that fewer fit a page.
    host.tamper(&format!(
        "WITH RECURSIVE copies(n) AS (SELECT 3 UNION ALL SELECT n + 1 FROM copies WHERE n < {most})
         INSERT INTO branches SELECT n, base, printf('f%063d', n), n, created_ms, state, deciding, not_held,
             restrictions, frozen, printf('%.*c', n / 4, '.'), has_work, has_commit, decision, bytes, 'b', own_limits
         FROM copies, branches"
    ));
    host.start();
    fork(&host, "last", "b");
    host.ctl("branch create more").refused("busy");
    host.ctl("run --atomic touch a").refused("busy");
    let listed = host.ctl("branch list").ok();
    let names = Vec::from_iter(listed.lines().map(|line| line.split(' ').next().unwrap()));
    assert!(names.len() == most && names.is_sorted_by(|a, b| a < b), "{}", names.len());
    assert_has(host.ctl("workspace destroy w").refused("wrong_phase"), &[" more\n"]);
    refused(
        host.connect().to("w").call(ListBranches { all: false, cursor: "?".into() }),
        Code::InvalidRequest,
    );
    host.ctl("branch abort last").ok();
    host.ctl("run --atomic touch a").ok();
}

#[test]
fn the_placeholders_of_a_cell_in_place_are_no_change_of_a_fork() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "text\n");
        sandbox.ctl("workspace create w .").ok();
        sandbox.ctl("branch create b").ok();
        sandbox.sh("true").ok();
        assert!(sandbox.tree.has(".git/commondir"));
        run(sandbox, "b", "echo new > new");
        sandbox.ctl("--branch b checkpoint good").ok();
        fork(sandbox, "f", "b@good");
        assert_eq!(sandbox.ctl("branch changes f").ok(), "A new\n");
        let commit = || sandbox.ctl("--id land branch commit f");
        assert_eq!(
            [commit(), commit()].map(|it| (it.code, it.stderr.contains("used before"))),
            [(Some(0), false), (Some(0), true)]
        );
    });
}
