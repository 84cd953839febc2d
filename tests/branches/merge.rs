//! Merging what both sides have changed, and decisions that keep the work.

use super::*;

/// A shell line that replaces line `n` of the file `a`.
fn edit(n: u32, text: &str) -> String {
    format!("sed -i '{n}s/[a-z0-9]*/{text}/' a")
}

fn words(tree: &Tree) -> String {
    tree.sh("grep -h '[a-z]' a | xargs")
}

#[test]
fn the_branch_can_append_after_the_owner() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["a"]);
        sandbox.stage("cat a");
        sandbox.tree.sh("echo owner >>a");
        sandbox.ctl_sh("--branch b run", "echo branch >>a").ok();
        sandbox.ctl("branch commit b").ok();
        assert_eq!(sandbox.tree.read("a"), "a\nowner\nbranch\n");
    });
}

#[test]
fn edits_to_different_lines_merge_as_in_git_however_the_file_is_saved() {
    each_user(|sandbox| {
        for make in
            ["seq 20", r"seq 20 | sed 's/$/\r/'", r"printf '\357\273\277'; seq 20", "seq 20 | head -c -1"]
        {
            sandbox.tree.sh(&format!("({make}) >a; chmod 644 a; cp a ../old"));
            sandbox.stage(&format!("{}; chmod 755 a", edit(20, "branch")));
            sandbox.tree.sh(&edit(2, "owner"));
            let theirs = sandbox.ctl("--branch b read a").ok();
            sandbox.outside.write("theirs", theirs);
            let wanted = sandbox.tree.sh("git merge-file -p a ../old ../theirs");

            let diff = sandbox.ctl("branch diff b").ok();
            assert!(diff.contains("+branch") && !diff.contains("owner"), "{diff}");
            assert_eq!(
                sandbox.ctl("--json branch changes b").json()["changes"]["changes"][0]["merged"],
                true
            );
            let committed = sandbox.ctl("--json branch commit b").json();
            assert_eq!(committed["commit"]["merged"]["paths"], json!(["a"]));
            assert_eq!((sandbox.tree.read("a"), sandbox.tree.mode("a")), (wanted, 0o755));
        }
    });
}

#[test]
fn a_conflict_shows_both_sides_and_its_markers_stay_in_the_branch() {
    each_user(|sandbox| {
        sandbox.tree.sh("seq 20 >a; printf '\\0' >binary");
        sandbox.stage(&format!("{}; echo 1 >>binary", edit(5, "branch")));
        sandbox.tree.sh(&format!("{}; {}; echo 2 >>binary", edit(5, "owner"), edit(15, "more")));
        let before = sandbox.tree.snapshot();
        assert_eq!(sandbox.ctl("--json branch changes b").json()["changes"]["conflicts"], "2");
        for verb in ["commit", "update"] {
            let refused = sandbox.ctl(&format!("branch {verb} b"));
            refused.refused("conflict");
            assert_has(&refused.stderr, &["owner\n", "branch\n", "=======", "binary: "]);
        }
        assert_eq!(sandbox.ctl_sh("--branch b run", "grep '[a-z]' a").ok(), "branch\n");

        let updated = sandbox.ctl("--json branch update b --markers").json()["update_branch"].clone();
        assert_eq!([&updated["marked"], &updated["unresolved"]], [&json!(["a"]), &json!(["binary"])]);
        let marked =
            sandbox.ctl_sh("--branch b run", "grep '[a-z=]' a; printf '\\0002\\n' >binary; cp a copy").ok();
        assert_eq!(marked, "<<<<<<< branch\nbranch\n=======\nowner\n>>>>>>> workspace\nmore\n");
        sandbox.restart();
        for words in ["branch commit b a", "branch commit b copy"] {
            assert_has(
                &sandbox.ctl(words).stderr,
                &["error[conflict]", "conflict markers", "next: Edit the markers out"],
            );
        }
        assert!(sandbox.tree.snapshot() == before);
        sandbox.ctl_sh("--branch b run", "rm copy; sed -i '/^[<=>]/d' a").ok();
        assert_eq!(sandbox.ctl("branch commit b").ok(), "committed b: 1 path\n");
        assert_eq!(words(&sandbox.tree), "branch owner more\n");
    });
}

#[test]
fn a_file_that_the_owner_moved_does_not_come_back() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("a", "a\n");
        sandbox.ctl("branch create b").ok();
        let mut running = sandbox.begin("--branch b run", "cat a; read go; echo x >>a");
        sandbox.tree.sh("git mv a a2");
        running.tell("go");
        finish(running).ok();
        assert_has(sandbox.ctl("branch commit b").refused("conflict"), &["a"]);
        assert!(!sandbox.tree.has("a"));
    });
}

#[test]
fn caches_never_conflict_and_other_ignored_trees_do() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["pkg/m.py", "old/m.py", "target/CACHEDIR.TAG", "node_modules/x"]);
        sandbox.tree.commit_file(".gitignore", "__pycache__\ntarget\nnode_modules\n");
        let build = |who| {
            format!(
                "mkdir -p pkg/__pycache__; echo {who} | tee pkg/__pycache__/m.pyc target/out target/{who}"
            )
        };
        sandbox.stage(&format!("{}; echo x >>pkg/m.py; rm -r old; echo x >node_modules/x", build("branch")));
        sandbox.tree.sh(&format!("{}; mkdir old/__pycache__; echo y >node_modules/x", build("owner")));
        let refused = sandbox.ctl("--json branch commit b").json();
        assert_eq!(refused["error"]["details"]["paths"], "node_modules/x");
        sandbox.tree.sh("echo node_modules/x >node_modules/x");
        let committed = sandbox.ctl("--json branch commit b").json();
        assert_eq!(committed["commit"]["left_out"], json!(["pkg/__pycache__", "target"]));
        let look = "cat pkg/__pycache__/* target/out pkg/m.py; ls old target | xargs";
        let wanted = "owner\nowner\npkg/m.py\nx\nold: __pycache__ target: CACHEDIR.TAG out owner\n";
        assert_eq!(sandbox.tree.sh(look), wanted);
    });
}

#[test]
fn a_partial_commit_leaves_the_rest_and_each_can_be_undone() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["b", "gone"]);
        sandbox.tree.sh("seq 20 >a");
        sandbox.stage(&format!(
            "{}; echo x >b; rm gone; mkdir -p new/in; touch new/in/c new/d",
            edit(20, "branch")
        ));
        let all = sandbox.changes();
        sandbox.tree.sh(&edit(1, "owner"));
        let before = sandbox.tree.snapshot();
        sandbox.ctl("branch commit b a typo").refused("not_found");
        sandbox.ctl("branch commit b a new/in").ok();
        assert_eq!([words(&sandbox.tree), sandbox.tree.read("b")], ["owner branch\n", "b\n"]);
        assert!(sandbox.tree.has("new/in/c") && !sandbox.tree.has("new/d"));
        assert_eq!(sandbox.changes(), "M b\nD gone\nA new/d\n");
        assert_eq!(sandbox.ctl_sh("--branch b run", "head -n1 a").ok(), "owner\n");
        sandbox.ctl("branch commit b gone").ok();

        sandbox.restart();
        sandbox.ctl("branch undo b").ok();
        assert_eq!(sandbox.changes(), "M b\nD gone\nA new/d\n");
        sandbox.ctl("branch undo b").ok();
        assert!(sandbox.tree.snapshot() == before);
        sandbox.ctl_sh("--branch b run", "true").ok();
        assert_eq!(sandbox.changes(), all);
        sandbox.ctl("branch commit b").ok();
        assert_eq!([words(&sandbox.tree), sandbox.tree.read("b")], ["owner branch\n", "x\n"]);
    });
}

#[test]
fn an_undo_keeps_the_owners_later_edit_and_gives_the_work_back() {
    each_user(|sandbox| {
        for (flag, later) in [("--defer b", edit(1, "owner")), ("--atomic", "true".into())] {
            sandbox.tree.sh("seq 20 >a; echo gone >gone");
            let ran = sandbox
                .ctl_sh(&format!("--json run {flag}"), &format!("{}; rm gone", edit(20, "branch")))
                .json();
            let name = ran["exec"]["branch"]["name"].as_str().unwrap();
            sandbox.ctl(&format!("branch commit {name}"));
            sandbox.tree.sh(&later);
            let kept = words(&sandbox.tree);
            sandbox.ctl(&format!("branch undo {name}")).ok();
            assert_eq!(words(&sandbox.tree).trim(), kept.replace("branch", "").trim());
            assert_eq!(sandbox.ctl(&format!("branch changes {name}")).ok(), "M a\nD gone\n");
            sandbox.ctl(&format!("branch commit {name}")).ok();
            assert_eq!((words(&sandbox.tree), sandbox.tree.has("gone")), (kept, false));
        }
    });
}

#[test]
fn a_partial_commit_of_gits_state_leaves_a_sound_index() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["a", "dir/b"]);
        sandbox.tree.commit_all();
        sandbox.stage("echo x >>a; git commit -qam held");
        sandbox.ctl("branch commit b .git").ok();
        let sound = "git fsck --no-dangling 2>&1; git status -s";
        assert_eq!([sandbox.tree.sh(sound), sandbox.ctl_sh("--branch b run", sound).ok()], [" M a\n", ""]);
        sandbox.ctl("branch undo b").ok();
        assert_eq!([sandbox.tree.sh(sound), sandbox.ctl_sh("--branch b run", sound).ok()], ["", ""]);
    });
}

#[test]
fn a_refused_commit_leaves_the_branchs_server_running() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["dir/a"]);
        sandbox.stage("rm -r dir");
        sandbox.ctl("--branch b run --detach -- sleep 999").ok();
        sandbox.tree.write("dir/owners", "");
        sandbox.ctl("branch commit b typo").refused("not_found");
        sandbox.ctl("branch commit b").refused("conflict");
        assert_has(&sandbox.ctl("--branch b ps").ok(), &["sleep 999"]);

        let listed = sandbox.ctl("branch changes b");
        assert_eq!(listed.ok(), "D dir/\nD dir/a\n");
        assert_has(&listed.stderr, &["conflict: dir/: the workspace has added dir/owners"]);
    });
}
