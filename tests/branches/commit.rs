//! Commit, conflicts and undo.

use super::rig::*;
use super::*;

#[test]
fn a_moved_directory_and_an_empty_one_are_committed() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["dir/a", "dir/sub/b"]);
        sandbox.stage("mv dir other; mkdir empty");
        assert_eq!(sandbox.ctl("branch commit b").ok(), "committed b: 9 paths\n");
        assert_eq!(
            [sandbox.tree.read("other/a"), sandbox.tree.read("other/sub/b")],
            ["dir/a\n", "dir/sub/b\n"]
        );
        assert!(sandbox.tree.path("empty").is_dir() && !sandbox.tree.has("dir"));
    });
}

#[test]
fn an_archive_is_committed_as_it_was_unpacked() {
    each_user(|sandbox| {
        let source = sandbox.outside.mkdir("source");
        fill(&source, &["top/bin/tool", "top/sealed/file"]);
        source.sh("mkdir top/empty; mkfifo top/fifo; ln -s bin/tool top/link; ln -s /nowhere top/dangling
            ln top/bin/tool top/hard; chmod 750 top/bin/tool; chmod 400 top/sealed/file; chmod 555 top/sealed
            find top -exec touch -hd @1000000000 {} +; tar cf ../work/it.tar top");
        sandbox.ctl_sh("run --atomic", "tar xpf it.tar --no-same-owner && rm it.tar").ok();
        assert_eq!(sandbox.tree.snapshot(), source.snapshot());
        let owner = source.root.metadata().unwrap().uid();
        for path in source.snapshot().keys() {
            let landed = sandbox.tree.path(path).symlink_metadata().unwrap();
            assert_eq!((landed.mtime(), landed.uid()), (1_000_000_000, owner), "{path:?}");
        }
    });
}

#[test]
fn what_was_built_in_a_branch_is_up_to_date_after_its_commit() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["source", "touched"]);
        // As make does it, and as cargo does: by the order of times, and by the times themselves.
        let times = "stat -c %y source touched out/built";
        sandbox.stage(&format!(
            "echo x >> source; touch touched; mkdir out; cat source > out/built; {times} > out/stamp"
        ));
        sandbox.ctl("branch commit b").ok();
        sandbox.sh(&format!("! [ source -nt out/built ] && {times} | cmp - out/stamp")).ok();
    });
}

#[test]
fn a_commit_that_is_bound_to_a_digest_takes_only_what_was_reviewed() {
    each_user(|sandbox| {
        let commit_as_now = || {
            let said = sandbox.ctl("branch changes b").stderr;
            format!("branch commit b --digest {}", said.strip_prefix("digest: ").unwrap().trim())
        };
        sandbox.stage("echo good > a");
        let reviewed = commit_as_now();
        sandbox.ctl_sh("--branch b run", "echo evil > a").ok();
        sandbox.ctl(&reviewed).refused("conflict");
        sandbox.ctl(&format!("{reviewed} --force")).refused("conflict");
        // An unset variable in a script must not unbind it.
        assert_eq!(sandbox.execctl(&["branch", "commit", "b", "--digest", ""]).code, Some(2));
        assert!(!sandbox.tree.has("a"));
        sandbox.ctl(&commit_as_now()).ok();
        assert_eq!(sandbox.tree.read("a"), "evil\n");
    });
}

#[test]
fn a_commit_stops_the_branchs_commands_first() {
    each_user(|sandbox| {
        sandbox.ctl("branch create b").ok();
        let mut running = sandbox.begin("--branch b run", "touch early; echo; cat; touch late");
        let _stdin = running.stdin.take();
        sandbox.ctl("branch commit b").ok();
        assert_ne!(finish(running).code, Some(0));
        assert!(sandbox.tree.has("early") && !sandbox.tree.has("late"));
    });
}

#[test]
fn a_path_that_both_sides_changed_is_a_conflict_and_nothing_is_applied_or_lost() {
    each_user(|sandbox| {
        for (in_branch, in_base, path) in [
            ("echo ours > file", "echo theirs > file", "file"),
            ("echo ours > new", "echo theirs > new", "new"),
            ("echo ours > file", "rm file", "file"),
            ("sed -i s/f/F/ file", "rm file", "file"),
            ("rm file", "echo theirs > file", "file"),
            ("rm -r dir", "touch dir/added", "dir/added"),
        ] {
            sandbox.tree.sh("rm -rf ./*");
            fill(&sandbox.tree, &["file", "dir/a"]);
            sandbox.stage(&format!("{in_branch}; touch unrelated"));
            sandbox.tree.sh(in_base);
            let before = sandbox.tree.snapshot();
            assert_has(sandbox.ctl("branch commit b").refused("conflict"), &[path]);
            assert_eq!(sandbox.tree.snapshot(), before, "{in_branch} and {in_base}");

            let look = "find . | sort; cat file new; true";
            let held = sandbox.ctl_sh("--branch b run", look).ok();
            assert_has(&held, &["unrelated"]);
            sandbox.ctl("branch commit b --force").ok();
            assert_eq!(sandbox.tree.sh(look), held, "{in_branch} and {in_base}");
        }
    });
}

#[test]
fn changes_to_other_paths_are_no_conflict() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["dir/ours", "dir/theirs", "dir/gone"]);
        sandbox.stage("echo ours > dir/ours");
        sandbox.tree.sh("echo theirs | tee dir/theirs dir/new; rm dir/gone");
        assert_eq!(sandbox.changes(), "M dir/ours\n");
        sandbox.ctl("branch commit b").ok();
        assert_eq!(sandbox.tree.sh("cat dir/*"), "theirs\nours\ntheirs\n");
    });
}

#[test]
fn a_branch_made_right_after_a_commit_does_not_conflict_with_it() {
    each_user(|sandbox| {
        for _ in 0..8 {
            sandbox.ctl_sh("run --atomic", "printf x >> tally").ok();
        }
        assert_eq!(sandbox.tree.read("tally"), "xxxxxxxx");
    });
}

#[test]
fn sensitive_changes_are_marked_and_need_consent() {
    each_user(|sandbox| {
        sandbox.tree.commit_all();
        sandbox
            .stage("echo x > .envrc; touch plain; git init -q inner; echo x > inner/.git/hooks/pre-commit");
        let listed = sandbox.ctl("branch changes b");
        assert_has(&listed.ok(), &["A .envrc\n", "A plain\n"]);
        let marks = [
            "sensitive: .envrc: ",
            "sensitive: inner/.git/hooks/pre-commit: ",
            "sensitive: inner/.git/config: ",
        ];
        assert_has(&listed.stderr, &marks);
        assert!(!listed.stderr.contains("plain"));
        assert_has(sandbox.ctl("branch commit b").refused("sensitive"), &[".envrc", "--allow-sensitive"]);
        sandbox.ctl("branch commit b --force").refused("sensitive");
        assert!(!sandbox.tree.has("plain"));
        sandbox.ctl("branch commit b --allow-sensitive").ok();
        assert!(sandbox.tree.has(".envrc") && sandbox.tree.has("plain"));
    });
}

#[test]
fn undo_takes_a_commit_back_once_with_the_same_conflict_check() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["edited", "dir/gone"]);
        let before = sandbox.tree.snapshot();
        sandbox.stage("echo x > edited; rm -r dir; touch new");
        sandbox.ctl("branch undo b").refused("wrong_phase");
        sandbox.ctl("branch commit b").ok();
        sandbox.tree.write("edited", "the owner's");
        let since = sandbox.tree.snapshot();
        assert_has(sandbox.ctl("branch undo b").refused("conflict"), &["edited"]);
        assert_eq!(sandbox.tree.snapshot(), since);
        sandbox.restart();
        assert_eq!(sandbox.ctl("branch undo b --force").ok(), "undid b: 4 paths\n");
        assert_eq!(sandbox.tree.snapshot(), before);
        sandbox.ctl("branch undo b").refused("wrong_phase");
    });
}

#[test]
fn each_decision_runs_once_for_its_id() {
    each_user(|sandbox| {
        let twice = |words: &str| {
            let [mut first, again] = [(); 2].map(|()| sandbox.ctl(&format!("--json {words}")).json());
            assert!(first["error"].is_null() && first["replayed"].is_null(), "{first}");
            first["replayed"] = true.into();
            assert_eq!(first, again);
        };
        twice("--id 1 branch create b");
        sandbox.ctl("--branch b mkdir new").ok();
        twice("--id 2 branch commit b");
        sandbox.ctl("branch commit b").refused("already_settled");
        twice("--id 3 branch undo b");
        sandbox.ctl("--id 2 branch commit b").ok();
        twice("--id 5 branch abort b");
        assert!(sandbox.tree.snapshot().is_empty());
    });
}

#[test]
fn a_slow_commit_shows_progress_and_makes_only_another_commit_wait() {
    let sandbox = &Sandbox::new(None);
    let Some(_host) = Host::traced(sandbox) else { return };
    sandbox.stage("touch first");
    sandbox.ctl_sh("run --defer next", "touch second").ok();
    sandbox.outside.write("hold", "");
    let mut person = Person::runs(sandbox, "branch commit b", &[]);
    person.sees("\rcommitting b: ");

    let started = Instant::now();
    let mut waiting = sandbox.spawn("branch commit next");
    assert_eq!(sandbox.sh("echo base").ok(), "base\n");
    assert_has(&sandbox.ctl("branch list").ok(), &["committing"]);
    assert_eq!(waiting.try_wait().unwrap(), None);
    finish(waiting).refused("busy");
    assert!(started.elapsed().as_secs() >= 5);

    let release = || fs::remove_file(sandbox.outside.path("hold")).unwrap();
    release();
    assert_eq!(person.waits(), Some(0));
    assert!(person.seen.ends_with("\r\x1b[Kcommitted b: 1 path\r\n"), "{:?}", person.seen);
    sandbox.ctl("branch commit next").ok();

    sandbox.outside.write("hold", "");
    let mut person = Person::runs(sandbox, "branch undo b", &[]);
    person.sees("\rundoing b");
    release();
    assert_eq!(person.waits(), Some(0));
    assert!(!sandbox.tree.has("first") && sandbox.tree.has("second"));
}
