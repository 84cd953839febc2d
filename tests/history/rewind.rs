//! What a rewind brings back.

use super::place::*;
use crate::harness::*;

#[test]
fn each_kind_of_change_is_taken_back_and_so_is_the_rewind() {
    each_place("mkdir empty; ln -s a link", |place| {
        place.sandbox.tree.sh("echo mine >untracked; echo kept >x.log");
        for (n, line) in [
            "echo more >>a; rm src/b untracked x.log; echo new >src/new; chmod 755 src/c; chmod 700 src",
            "rmdir empty; mkdir -p new/empty; mkfifo new/pipe; ln -sfn src link",
            "chmod 0 src/b",
            "mv src lib; mv a src; mkdir a",
            "mkdir ro; echo x >ro/x; chmod 444 ro/x; chmod 555 ro",
            "echo more >>a; git commit -qam one; git switch -qc topic; git rm -q src/b; git tag v1",
            "echo more >>a; git stash -q; git commit -q --amend -m other; git reflog expire --expire=now --all; git gc -q --prune=now",
            "git init -q inner; cd inner; echo x >x; git add x; git commit -qm x",
        ]
        .iter()
        .enumerate()
        {
            let before = place.look();
            place.step(&format!("step{n}"), line);
            let after = place.look();
            place.ctl(&format!("--id back{n} rewind --before step{n}")).ok();
            assert_eq!(place.look(), before, "{line}");
            place.ctl(&format!("rewind --before back{n}")).ok();
            assert_eq!(place.look(), after, "{line}");
            place.ctl(&format!("rewind back{n}")).ok();
            assert_eq!(place.look(), before, "{line}");
        }
        if place.is_branch {
            assert_eq!(place.sandbox.ctl("branch diff b").ok(), "");
        }
    });
}

#[test]
fn everything_comes_back_after_it_is_all_deleted_and_the_host_restarted() {
    each_place("true", |place| {
        place.sandbox.as_owner("git gc -q; echo more >>a; git commit -qam loose; echo staged >>a; git add a");
        let before = place.look();
        place.ctl("checkpoint good").ok();
        place.sh("rm -rf ./* .git");
        assert_ne!(place.look(), before);
        place.sandbox.restart();
        place.ctl("rewind good").ok();
        assert_eq!(place.look(), before);
    });
}

#[test]
fn a_dry_run_lists_what_it_would_take_back_and_changes_nothing() {
    each_place("true", |place| {
        place.step("one", "echo more >>a; rm -r src; echo new >new");
        let (before, steps) = (place.look(), place.steps().len());
        let listed = "M a\nD new\nA src/b\nA src/c\n";
        assert!(place.ctl("rewind --dry-run --before one").ok().starts_with(listed));
        assert_eq!((place.steps().len(), place.look()), (steps, before));
        assert!(place.ctl("rewind --before one").ok().starts_with(listed));
    });
}

#[test]
fn a_branch_gets_its_ignored_trees_and_its_home_back() {
    each_user(|sandbox| {
        let place = Place::new(sandbox, "mkdir out; for n in $(seq 300); do echo $n >out/$n; done", true);
        let look = || place.sh(&format!("find ~/.local ~/.rc -printf '%p %y %s\\n' | sort; {LOOK}")).ok();
        place.step("setup", "mkdir ~/.local; echo kept >~/.local/tool; echo rc >~/.rc");
        let before = look();
        for line in [
            "echo more | tee -a out/1 out/new ~/.rc; rm out/2",
            "rm -r out ~/.local; mkdir out; echo x >out/1",
        ] {
            place.sh(line).ok();
            // The branch's own copies must not be needed.
            sandbox.restart();
            place.ctl("rewind setup").ok();
            assert_eq!(look(), before, "{line}");
        }
        assert_eq!(sandbox.ctl("branch changes b").ok(), "");
    });
}

#[test]
fn a_build_is_never_taken_for_up_to_date_after_a_rewind() {
    skip_unless!(installed("make"));
    // As with Cargo, the time that counts is that of a file whose content never changes.
    each_place("printf 'out/stamp: a\\n\\t@mkdir -p out; cp a out/a; echo >$@\\n' >Makefile", |place| {
        place.step("built", "make; touch -d '1 minute ago' out/stamp");
        place.step("edited", "echo edit >>a");
        place.sh("make").ok();
        for point in ["edited", "built"] {
            place.ctl(&format!("rewind {point}")).ok();
            place.sh("make -s; cmp a out/a").ok();
        }
    });
}

#[test]
fn a_server_goes_on_and_keeps_its_log() {
    each_place("true", |place| {
        place.ctl("checkpoint start").ok();
        let serve = "exec 3>>server.log; echo up; while read line; do echo $line >&3; head -1 a; done";
        place.ctl_sh("--id server run --detach --keep-stdin", serve).ok();
        place.ctl("wait server --pattern up").ok();
        place.step("edit", "echo edited >a; echo first >>server.log");
        let rewound = place.ctl("rewind start");
        assert_has(&rewound.stderr, &["not restored: server.log: a process has it open for writing"]);
        place.execctl_with("second\n", &["input", "server"]).ok();
        place.ctl("wait server --pattern (?m)^1$").ok();
        assert_eq!(place.sh("cat server.log").ok(), "first\nsecond\n");
    });
}

#[test]
fn a_write_through_one_hard_link_is_taken_back_under_every_name() {
    each_user(|sandbox| {
        let place = Place::new(sandbox, "ln a src/twin", false);
        let before = place.look();
        place.step("one", "echo more >>a");
        place.ctl("rewind --before one").ok();
        assert_eq!(place.look(), before);
    });
}

#[test]
fn a_steps_diff_is_its_own_whatever_came_later() {
    each_place("true", |place| {
        place.step("first-step", "sed -i 's/^5$/five/' a; echo new >new");
        let diff = place.ctl("history firs").ok();
        assert_has(&diff, &["-5\n+five\n", "+++ b/new"]);
        place.step("first-again", "rm a new");
        place.sandbox.restart();
        assert_eq!(place.ctl("history first-s").ok(), diff);
        place.ctl("history first").refused("invalid_request");
        place.ctl("history fir").refused("not_found");
    });
}
