//! What a branch sees while its owner goes on working.

use super::*;

/// A repository with a source directory and two ignored trees, of which the nested one is small.
fn project(tree: &Tree) {
    fill(tree, &["a", "src/b", "src/deep/c", "node_modules/m/index.js", "src/__pycache__/b.pyc", ".env"]);
    tree.write(".gitignore", "node_modules\n__pycache__\n.env\n");
    tree.commit_all();
}

/// Every path but git's, with its type and mode, and every file's content.
const LOOK: &str =
    "find . -name .git -prune -o -printf '%p %y %m %l\\n' | sort; grep -r . . --exclude-dir=.git | sort";

#[test]
fn a_branch_shows_each_change_of_the_owners_also_while_a_server_runs() {
    each_user(|sandbox| {
        project(&sandbox.tree);
        sandbox.stage(LOOK);
        sandbox.ctl_sh("--branch b run --detach", "cd src; exec 3<b 4<../a; sleep 999").ok();
        for line in [
            "echo saved >t; mv t a; echo saved >t; mv t src/b",
            "echo more >>a; echo more >>src/deep/c; echo more >>.env",
            "echo new >top; echo new >src/new; mkdir -p pkg/in src/in; echo new | tee pkg/in/x src/in/x",
            "echo again >t; mv t top; echo again >>pkg/in/x",
            "rm -r pkg; mkdir -p pkg/in; echo remade >pkg/in/x",
            "rm -r src/deep; mkdir src/deep; echo remade >src/deep/d",
            "rm -r node_modules; mkdir -p node_modules/n; echo remade >node_modules/n/x",
            "rm -r node_modules",
            "mkdir -p node_modules/o; echo back >node_modules/o/x",
            "echo saved >t; mv t node_modules/o/x",
            "mkdir -p src/in/node_modules; for n in $(seq 300); do echo $n >src/in/node_modules/$n; done",
            "echo changed >src/in/node_modules/7",
            "chmod 755 a; chmod 700 src/deep; ln -s a link; ln -s ../a src/link",
            "mkdir -p web/node_modules; for n in $(seq 300); do echo $n >web/node_modules/$n; done",
            "mv web app",
            "mv app web",
            "git mv a a2; mv pkg src/pkg",
            "rm -r top src/in src/link; mkdir top; echo file >src/in",
        ] {
            sandbox.tree.sh(line);
            let seen = sandbox.ctl_sh("--branch b run", LOOK);
            assert_eq!((seen.ok(), &*seen.stderr), (sandbox.tree.sh(LOOK), ""), "{line}");
            assert_eq!(sandbox.changes(), "", "{line}");
        }
        sandbox.ctl("--branch b read a").refused("not_found");
        let before = sandbox.tree.sh("find . -name .git -prune -o -type f -printf '%p %T@\\n'");
        assert_eq!(sandbox.ctl("branch commit b").ok(), "committed b: 0 paths\n");
        assert_eq!(sandbox.tree.sh("find . -name .git -prune -o -type f -printf '%p %T@\\n'"), before);
    });
}

#[test]
fn a_live_tree_that_the_owner_moves_away_and_back_is_not_taken_for_deleted() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["web/a"]);
        sandbox.tree.sh("mkdir web/node_modules; for n in $(seq 300); do echo $n >web/node_modules/$n; done");
        sandbox.tree.commit_file(".gitignore", "node_modules\n");
        sandbox.stage("true");
        for line in ["mv web ../away", "mv ../away web"] {
            sandbox.tree.sh(line);
            assert_eq!(sandbox.ctl_sh("--branch b run", LOOK).ok(), sandbox.tree.sh(LOOK));
            sandbox.restart();
        }
        assert_eq!(sandbox.ctl("branch commit b").ok(), "committed b: 0 paths\n");
    });
}

#[test]
fn a_branch_follows_after_a_restart_and_keeps_what_it_deleted() {
    each_user(|sandbox| {
        project(&sandbox.tree);
        sandbox.stage("rm src/b");
        sandbox.tree.sh("echo new | tee src/one src/two a");
        sandbox.ctl_sh("--branch b run", "rm src/one").ok();
        sandbox.restart();
        sandbox.tree.sh("echo newer >src/two; rm -r src/deep");
        assert_eq!(
            sandbox.ctl_sh("--branch b run", "cat a src/two; ls src").ok(),
            "new\nnewer\n__pycache__\ntwo\n"
        );
        assert_eq!(sandbox.changes(), "D src/b\nD src/one\n");
    });
}

#[test]
fn a_command_sees_no_edit_while_it_runs() {
    each_user(|sandbox| {
        project(&sandbox.tree);
        sandbox.ctl("branch create b").ok();
        let mut running =
            sandbox.begin("--branch b run", "echo; read go; cat a src/b >/tmp/seen; ls src >>/tmp/seen");
        sandbox.tree.sh("echo saved >a; rm src/b; touch src/new");
        assert_eq!(sandbox.ctl("--branch b read a").ok(), "a\n");
        running.tell("go");
        finish(running).ok();
        let seen = sandbox.ctl_sh("--branch b run", "cat /tmp/seen a");
        assert_eq!(seen.ok(), "a\nsrc/b\n__pycache__\nb\ndeep\nsaved\n");
    });
}

#[test]
fn a_pinned_branch_sees_nothing_until_it_is_updated() {
    each_user(|sandbox| {
        project(&sandbox.tree);
        let look = format!("{LOOK}; git log --format=%s; git status -s; git fsck --no-dangling");
        sandbox.ctl("branch create b --pinned").ok();
        let before = sandbox.tree.sh(&look);
        sandbox
            .tree
            .sh("echo x | tee -a a top .env node_modules/m/index.js node_modules/new; rm -r src/deep");
        sandbox.tree.commit_all();
        sandbox.tree.git(&["gc", "-q", "--prune=now"]);
        assert_eq!(sandbox.ctl_sh("--branch b run", &look).ok(), before);
        sandbox.ctl("branch create later --pinned").ok();
        assert_eq!(sandbox.ctl_sh("--branch later run", &look).ok(), sandbox.tree.sh(&look));
        sandbox.restart();
        assert_eq!(sandbox.ctl_sh("--branch b run", &look).ok(), before);
        sandbox.ctl("branch update b").ok();
        assert_eq!(sandbox.ctl_sh("--branch b run", &look).ok(), sandbox.tree.sh(&look));
        assert_eq!(sandbox.changes(), "");
    });
}

#[test]
fn a_branch_that_holds_work_stays_behind_when_the_owner_switches_git_branch() {
    each_user(|sandbox| {
        project(&sandbox.tree);
        sandbox.tree.sh("git switch -qc other; mkdir pkg; echo x | tee a top pkg/x src/new");
        sandbox.tree.commit_all();
        sandbox.tree.git(&["switch", "-q", "main"]);
        sandbox.ctl("branch create idle").ok();
        sandbox.stage("echo work >>src/b");
        let look = format!("{LOOK}; git status -sb");
        let before = sandbox.ctl_sh("--branch b run", &look).ok();

        sandbox.tree.git(&["switch", "-q", "other"]);
        assert_eq!(sandbox.ctl_sh("--branch idle run", &look).ok(), sandbox.tree.sh(&look));
        let seen = sandbox.ctl_sh("--branch b run", &look);
        assert_eq!(seen.ok(), before);
        assert_has(&seen.stderr, &["behind", "switched"]);
        assert_eq!(sandbox.changes(), "M src/b\n");

        sandbox.ctl("branch update b").ok();
        let seen = sandbox.ctl_sh("--branch b run", "cat a top pkg/x src/new; git status -sb");
        assert_eq!((&*seen.ok(), &*seen.stderr), ("x\nx\nx\nx\n## other\n M src/b\n", ""));
    });
}

#[test]
fn a_follow_takes_no_commit_of_a_file_that_it_cannot_take() {
    each_user(|sandbox| {
        sandbox.tree.sh("seq 20 >a; seq 20 >b");
        sandbox.tree.commit_all();
        sandbox.stage("sed -i s/^20/branch/ a");
        sandbox.tree.sh("sed -i 's/^1$/owner/' a b");
        let seen = sandbox.ctl_sh("--branch b run", "head -qn1 a b");
        assert_eq!(seen.ok(), "1\nowner\n");
        assert_has(&seen.stderr, &["behind", "changed a"]);
        sandbox.tree.git(&["commit", "-qam", "owner"]);
        assert_eq!(sandbox.ctl_sh("--branch b run", "git log --format=%s").ok(), "all\n");

        // Once the branch's edit is gone, nothing is in the way.
        sandbox.ctl_sh("--branch b run", "git checkout -q a").ok();
        let seen = sandbox.ctl_sh("--branch b run", "git log -1 --format=%s; git status -s; head -n1 a");
        assert_eq!((&*seen.ok(), &*seen.stderr), ("owner\nowner\n", ""));
    });
}

#[test]
fn a_live_file_that_the_branch_only_opened_is_followed() {
    each_user(|sandbox| {
        project(&sandbox.tree);
        sandbox.stage(": >>node_modules/m/index.js");
        sandbox.tree.write("node_modules/m/index.js", "saved\n");
        assert_eq!(
            sandbox.ctl_sh("--branch b run", "cat node_modules/m/*; echo x >>node_modules/m/index.js").ok(),
            "saved\n"
        );
        sandbox.ctl("branch commit b").ok();
        assert_eq!(sandbox.tree.read("node_modules/m/index.js"), "saved\nx\n");
    });
}

#[test]
fn a_build_is_outdated_by_an_edit_that_the_other_side_made_before_it() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["ours.c", "theirs.c", "touched.c"]);
        sandbox.tree.commit_file(".gitignore", "*.o\n");
        sandbox.stage("echo x >ours.c");
        let mut building = sandbox.begin("--branch b run", "echo; read go; touch theirs.o");
        sandbox
            .tree
            .sh("echo x >theirs.c; touch touched.c; until [ ours.o -nt touched.c ]; do touch ours.o; done");
        building.tell("go");
        finish(building).ok();
        sandbox.ctl_sh("--branch b run", "[ theirs.c -nt theirs.o ] && [ touched.c -nt theirs.o ]").ok();
        sandbox.ctl("branch commit b").ok();
        sandbox.tree.sh("[ ours.c -nt ours.o ]");
    });
}

#[test]
fn the_owners_build_is_not_taken_for_one_of_the_branchs_edits() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["src/a.c", "out/old"]);
        sandbox.tree.commit_file(".gitignore", "*.o\nout\n");
        sandbox.stage("echo x >src/a.c");
        // One is live, and the other is followed.
        for built in ["out/a", "src/a.o"] {
            let edited = sandbox.ctl_sh("--branch b run", "stat -c %z src/a.c").ok();
            let later = format!("[ -n \"$(find {built} -newermt '{}')\" ]", edited.trim());
            sandbox.tree.sh(&format!("until rm -f {built}; touch {built}; {later}; do :; done"));
            sandbox.ctl_sh("--branch b run", &format!("[ src/a.c -nt {built} ]")).ok();
        }
    });
}

#[test]
fn a_frozen_layer_is_shared_and_leaves_out_what_is_large_or_hidden() {
    each_user(|sandbox| {
        project(&sandbox.tree);
        let large = sandbox.limit("branch_frozen_file_bytes") + 1;
        sandbox.tree.sh(&format!("truncate -s {large} src/large; echo canary-91 >src/key.pem"));
        let copies = |name: &str| {
            sandbox.as_owner(&format!("find {} -name {name} | wc -l", sandbox.state().display()))
        };
        for name in ["b", "c"] {
            sandbox.ctl(&format!("--hide *.pem branch create {name}")).ok();
        }
        let counts = ["b.pyc", "index.js", "large", "key.pem"].map(copies);
        assert_eq!(counts, ["1\n", "0\n", "0\n", "0\n"]);
        assert_eq!(
            sandbox.ctl_sh("--hide *.pem --branch b run", "stat -c %s src/large").ok(),
            format!("{large}\n")
        );
    });
}

#[test]
fn git_in_a_new_branch_finds_its_index_up_to_date() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["a", "src/b"]);
        sandbox.tree.sh("touch -d @1000000000 a src/b");
        sandbox.tree.commit_all();
        // Unlike `git status`, this goes by the index's stat data alone.
        sandbox.stage("git diff-files --quiet");
    });
}

#[test]
fn a_branch_that_holds_work_takes_no_half_of_the_owners_merge() {
    each_user(|sandbox| {
        let tree = &sandbox.tree;
        tree.commit_file("a", "a\n");
        tree.git(&["switch", "-qc", "other"]);
        tree.commit_file("a", "other\n");
        tree.git(&["switch", "-q", "main"]);
        tree.commit_file("a", "main\n");
        sandbox.stage("touch work");
        assert!(
            !tree.succeeds("git -c user.name=a -c user.email=a@example.com merge other")
                && tree.has(".git/MERGE_HEAD")
        );
        let seen = sandbox.ctl_sh("--branch b run", "git status -s");
        assert_eq!(seen.ok(), "?? work\n");
        assert_has(&seen.stderr, &["in the middle of"]);
        sandbox.ctl("branch update b").refused("busy");
        tree.commit_file("a", "both\n");
        assert_eq!(sandbox.ctl_sh("--branch b run", "cat a; git status -s").ok(), "both\n?? work\n");
    });
}

#[test]
fn a_pinned_branch_never_gets_a_login_that_the_owner_adds_later() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("a", "a\n");
        sandbox.ctl("branch create b --pinned").ok();
        sandbox.tree.git(&["remote", "add", "origin", "https://me:canary-17@example.com/r"]);
        sandbox.ctl("branch update b").ok();
        sandbox.ctl("branch create later --pinned").ok();
        let [old, new] =
            ["b", "later"].map(|it| sandbox.ctl_sh(&format!("--branch {it} run"), "cat .git/config").ok());
        assert!(
            !old.contains("canary") && !new.contains("canary") && new.contains("example.com/r"),
            "{old}{new}"
        );
    });
}

#[test]
fn a_branch_without_root_follows_what_has_a_shared_group() {
    skip_unless!(is_root(), "only root can give files away");
    let sandbox = &Sandbox::new(Some(ORDINARY));
    sandbox.stage("true");
    fill(&sandbox.tree, &["file", "dir/file", "plain"]);
    for path in ["file", "dir", "dir/file"] {
        chown(sandbox.tree.path(path), None, Some(ORDINARY + 1)).unwrap();
    }
    let seen = sandbox.ctl_sh("--branch b run", "echo x >>file; cat file dir/file plain");
    assert_eq!((&*seen.ok(), &*seen.stderr), ("file\nx\ndir/file\nplain\n", ""));
    assert_eq!(sandbox.changes(), "M file\n");
    sandbox.ctl_sh("run --defer later", "echo x >>dir/file").ok();
}
