//! A rewind beside the owner, whose changes it leaves alone.

use super::place::*;
use crate::harness::*;

#[test]
fn the_owners_edits_stay_also_in_the_same_file_and_directory() {
    each_place("true", |place| {
        place.step("one", "sed -i 's/^1$/agent/' a; echo agent >src/b; mkdir made; echo agent >made/x");
        place.owner("sed -i 's/^10$/owner/' a; echo owner >src/c; mkdir -p made; echo owner >made/y");
        place.step("two", "sed -i 's/^20$/agent/' a; rm src/c");
        assert_has(&place.ctl("history").ok(), &["by the owner"]);
        assert_has(&place.ctl("rewind --before one").stderr, &["merged", " a"]);
        let wanted = format!("{}b\nowner\nowner\n", place.sandbox.tree.sh("seq 20 | sed 's/^10$/owner/'"));
        assert_eq!(place.sh("cat a src/b src/c made/*").ok(), wanted);
        if place.is_branch {
            assert_eq!(place.sandbox.ctl("branch changes b").ok(), "");
        }
    });
}

#[test]
fn an_overlap_conflicts_and_what_is_forced_over_can_be_had_back() {
    each_user(|sandbox| {
        let place = Place::new(sandbox, "true", false);
        for (n, (agent, owner, why)) in [
            ("sed -i '1s/$/ agent/' a", "sed -i '1s/$/ owner/' a", "<<<<<<< now\n    1 agent owner"),
            ("echo agent >new", "echo owner >>new", "new: the owner has changed it since"),
            ("rm src/c", "echo owner >src/c", "src/c: the owner has made it anew"),
            ("rm src/c", "rm -r src", "src: the owner has removed this directory"),
        ]
        .iter()
        .enumerate()
        {
            place.step(&format!("step{n}"), &format!("echo {n} >other; {agent}"));
            place.owner(owner);
            let before = place.look();
            assert_has(place.ctl(&format!("rewind --before step{n}")).refused("conflict"), &[why]);
            assert_eq!(place.look(), before);
            place.ctl(&format!("--id force{n} rewind --force --before step{n}")).ok();
            assert_ne!(place.look(), before);
            place.ctl(&format!("rewind --before force{n}")).ok();
            assert_eq!(place.look(), before);
        }
    });
}

#[test]
fn a_save_during_a_command_is_listed_and_can_be_had_back() {
    each_user(|sandbox| {
        let place = Place::new(sandbox, "true", false);
        let command = place.begin("--id slow run", "echo agent >src/b; echo up; cat");
        sandbox.tree.write("src/c", "owner\n");
        finish(command).ok();
        assert!(place.ctl("--id back rewind --before slow").ok().starts_with("M src/b\nM src/c\n"));
        place.ctl("rewind --before back").ok();
        assert_eq!(sandbox.tree.read("src/c"), "owner\n");
    });
}

#[test]
fn the_agents_commits_go_while_what_the_owner_staged_tagged_and_packed_stays() {
    each_user(|sandbox| {
        let place = Place::new(sandbox, "true", false);
        let first =
            sandbox.as_owner("git branch old $(git commit-tree -m old HEAD^{tree}); git rev-parse HEAD old");
        place.step("one", "echo agent >>a; git commit -qam one; git branch -qD old");
        place.owner("git reflog expire --expire=now --all; git gc -q --prune=now; git tag mine HEAD~");
        place.step("two", "echo agent >>src/b; git commit -qam two");
        place.owner("echo owner >>src/c; git add src/c; git pack-refs --all");
        place.ctl("rewind --before one").ok();
        let state =
            sandbox.tree.sh("git rev-parse HEAD old; git status -s; git tag; git fsck --no-dangling 2>&1");
        assert_eq!(state, format!("{first}M  src/c\nmine\n"));
    });
}

#[test]
fn a_commit_of_the_owners_on_top_of_the_agents_is_never_dropped() {
    each_user(|sandbox| {
        let place = Place::new(sandbox, "true", false);
        place.step("one", "echo agent >>a; git commit -qam one");
        place.owner("echo owner >>src/c; git commit -qam owner");
        place.step("two", "echo agent >>src/b; git commit -qam two");
        assert_has(place.ctl("rewind --before one").refused("conflict"), &["refs/heads/"]);
        place.ctl("rewind --before two").ok();
        assert_eq!(sandbox.tree.sh("git log --format=%s; git status -s"), "owner\none\nall\n");
    });
}

#[test]
fn another_worktrees_commit_and_gits_config_stay_though_they_changed_during_a_command() {
    each_user(|sandbox| {
        let place = Place::new(sandbox, "true", false);
        sandbox.as_owner("git worktree add -q ../other");
        let command = place.begin("--id slow run", "echo agent >>a; git commit -qam agent; echo up; cat");
        sandbox.as_owner("git config made.up yes; cd ../other; echo owner >>a; git commit -qam owner");
        sandbox.as_owner(
            "cd ../other; git switch -qc aside; git commit -q --allow-empty -m aside; git switch -q other",
        );
        sandbox.as_owner("cd ../other; echo stashed >>a; git stash -q");
        finish(command).ok();
        assert_has(&place.ctl("rewind --before slow").stderr, &["not restored: .git/config"]);
        let state = "git log --format=%s; git status -s; git config made.up";
        assert_eq!(sandbox.tree.sh(&format!("{state}; cd ../other; {state}")), "all\nyes\nowner\nall\nyes\n");
        assert_eq!(sandbox.tree.sh("git log -1 --format=%s aside; git stash list | wc -l"), "aside\n1\n");
    });
}

#[test]
fn a_branch_that_has_followed_commits_none_of_the_owners_work_away() {
    each_user(|sandbox| {
        let place = Place::new(sandbox, "true", true);
        place.step("one", "echo agent >>a");
        sandbox.as_owner("echo owner >src/b; echo owner >top; rm src/c; git add -A; git commit -qm owner");
        place.step("two", "echo agent >>src/b; rm top");
        place.ctl("rewind --before one").ok();
        assert_eq!(place.look(), sandbox.tree.sh(LOOK));
        assert_eq!(sandbox.ctl("branch commit b").ok(), "committed b: 0 paths\n");
    });
}

#[test]
fn another_worktree_is_whole_again_after_a_command_has_packed_or_deleted_its_state() {
    for from_main in [true, false] {
        each_user(|sandbox| {
            let place = Place::new(sandbox, "true", false);
            sandbox.as_owner("git worktree add -q ../other; cd ../other; echo 1 >>a; git commit -qam 1; echo 2 >>a; git add a");
            let look = || sandbox.tree.sh(&format!("({LOOK}); cd ../other; {LOOK}"));
            let (before, flags) = (look(), if from_main { "-C ." } else { "-C ../other" });
            place.ctl(&format!("{flags} checkpoint good")).ok();
            for line in ["git gc -q", "rm -rf ./* $(git rev-parse --git-common-dir)"] {
                place.ctl_sh(&format!("{flags} run"), line);
                place.ctl(&format!("{flags} rewind good")).ok();
                assert_eq!(look(), before, "{flags}: {line}");
            }
        });
    }
}

#[test]
fn a_forced_rewind_of_a_branch_commits_none_of_the_owners_work_away() {
    each_user(|sandbox| {
        let place = Place::new(sandbox, "true", true);
        place.step("kept", "echo kept >src/c");
        place.step("one", "echo agent >>a; git commit -qm agent a; echo agent >src/b");
        sandbox.as_owner("echo owner >top; git add top; git commit -qm owner; echo owner >src/b");
        sandbox.ctl("branch update b --markers").ok();
        place.ctl("rewind kept").refused("conflict");
        place.ctl("rewind kept --force").ok();
        sandbox.restart();
        let state = "git log --format=%s; git status -s; cat src/b src/c top";
        let wanted = "owner\nall\n M src/b\n M src/c\nowner\nkept\nowner\n";
        assert_eq!(place.sh(state).ok(), wanted);
        sandbox.ctl("branch commit b").ok();
        assert_eq!(sandbox.tree.sh(state), wanted);
    });
}

#[test]
fn not_even_force_takes_a_git_branch_from_another_worktree() {
    for (agent, taken) in [("git branch feat", "feat"), ("git switch -qc agent", "main")] {
        each_user(|sandbox| {
            let place = Place::new(sandbox, "true", false);
            sandbox.as_owner("git branch -M main; git worktree add -q ../other");
            place.step("one", agent);
            sandbox.as_owner(&format!(
                "cd ../other; git switch -q {taken}; echo owner >>a; git commit -qam owner"
            ));
            let before = place.look();
            assert_has(place.ctl("rewind --force --before one").refused("conflict"), &["has it checked out"]);
            assert_eq!(place.look(), before);
        });
    }
}

#[test]
fn what_a_partial_commit_has_landed_stays_on_the_branch() {
    each_user(|sandbox| {
        let place = Place::new(sandbox, "true", true);
        place.step("one", "echo agent >>a; git commit -qam agent; echo agent >src/b");
        sandbox.ctl("branch commit b a .git").ok();
        sandbox.as_owner("git tag pushed");
        place.step("two", "echo later >>a; git commit -qam later");
        assert_has(
            &place.ctl("rewind --before one").stderr,
            &["not restored: a: the workspace has accepted"],
        );
        sandbox.ctl("branch commit b").ok();
        assert_eq!(sandbox.tree.sh("git log --format=%s; git status -s; tail -1 a"), "agent\nall\nagent\n");
    });
}

#[test]
fn what_the_owner_saves_after_the_reply_and_before_the_capture_is_theirs() {
    each_user(|sandbox| {
        sandbox.tree.write_each(&["theirs", "mine"], "old\n");
        sandbox.ctl("--history checkpoint start").ok();
        let command = sandbox.begin("run", "echo agent >theirs; echo up; cat");
        let recorder = super::backends::recorder_of(sandbox.host_pid().unwrap()).unwrap();
        freeze(recorder);
        finish(command).ok();
        // A file's time may be as coarse as a tick.
        let ended = std::time::SystemTime::now();
        eventually("the save has a later time", || {
            sandbox.tree.write("mine", "owner\n");
            fs::metadata(sandbox.tree.path("mine")).unwrap().modified().unwrap() > ended
        });
        signal(recorder, Signal::CONT);
        sandbox.ctl("rewind start").ok();
        assert_eq!(sandbox.tree.read("theirs") + &sandbox.tree.read("mine"), "old\nowner\n");
    });
}
