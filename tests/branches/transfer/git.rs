//! Git's state crosses by value.

use super::*;

const COMMIT: &str = "sed -i s/1/one/ lines && git commit -qam held";

#[track_caller]
fn land(sandbox: &Sandbox) -> String {
    sandbox.ctl("branch commit b").ok();
    sandbox.as_owner(
        "git fsck --strict --no-dangling 2>&1; git log --reverse --format=%s | xargs; git status -sb",
    )
}

#[test]
fn commits_refs_and_what_is_staged_cross_and_nothing_of_the_owners() {
    each_pair(|here, there| {
        here.as_owner(
            "git config remote.up.url https://me:hunter2@example.com/x; git switch -qc hunter2; git switch -q main; \
             echo hunter2 >.git/hooks/mine; echo hunter2 >a; git stash -qm hunter2",
        );
        there.as_owner("git pack-refs --all; git branch --unset-upstream");
        here.stage(&format!(
            "{COMMIT}; git tag -am v1 v1; git branch side HEAD^; echo x >>a; git stash -q; echo new >new; git add new; \
             echo y >>new; git update-ref refs/remotes/up/main HEAD; git gc -q"
        ));
        let exported = export(here, "");
        assert!(!has(&exported.stdout, "hunter2"));
        assert_has(
            &exported.stderr,
            &[".git/refs/stash", ".git/refs/remotes/up/main", "2 paths and 1 git commit"],
        );
        assert_eq!(import(there, &exported.stdout).ok(), "imported b: 2 paths and 1 git commit\n");
        assert_eq!(there.as_owner("git log --format=%s"), "all\n");
        assert_eq!(land(there), "all held\n## main\nAM new\n");
        let refs = "git rev-parse main v1 side; git show :new";
        assert_eq!(there.as_owner(refs), in_b(here, refs));
        assert!(!there.as_owner("git cat-file --batch-all-objects --batch").contains("hunter2"));
    });
}

#[test]
fn commits_are_replayed_on_the_other_sides() {
    each_pair(|here, there| {
        here.stage(COMMIT);
        there.as_owner(
            "sed -i s/7/seven/ lines; git commit -qam theirs; echo staged >a; git add a; git gc -q",
        );
        assert_has(&carry(here, there).stderr, &["replayed: 1 git commit"]);
        assert_eq!(land(there), "all theirs held\n## main...origin/main [ahead 2]\nM  a\n");
        assert_eq!(there.tree.sh("xargs <lines"), "one 2 3 4 5 6 seven\n");
    });
}

#[test]
fn commits_go_where_the_other_side_is_checked_out() {
    let (here, there) = pair();
    here.stage(COMMIT);
    let stream = export(&here, "").stdout;
    for (switch, status) in [("-c dev", "## dev\n"), ("--detach", "## HEAD (no branch)\n")] {
        there.as_owner(&format!("git switch -q {switch} main"));
        there.execctl_with(&stream, &["branch", "import", "b", "--pinned"]).ok();
        assert_eq!(land(&there), format!("all held\n{status}"));
        assert_eq!(there.as_owner("git log --format=%s main"), "all\n");
    }

    here.ctl("branch abort b").ok();
    here.stage(&format!("git switch -qc feature; {COMMIT}"));
    there.as_owner("git switch -qc other main; git branch -qD main; echo x >>a; git commit -qam theirs");
    carry(&here, &there).ok();
    assert_eq!(land(&there), "all theirs held\n## feature\n");
    assert_eq!(there.as_owner("git branch --format='%(refname:short)' | xargs"), "dev feature other\n");
}

#[test]
fn a_missing_commit_is_named_and_files_alone_need_none() {
    let (here, there) = pair();
    here.as_owner("echo x >>gone; git commit -qam unpushed");
    here.stage("echo x >>a");
    carry(&here, &there).ok();
    there.ctl("branch abort b").ok();
    there.ctl("gc").ok();

    in_b(&here, COMMIT);
    let id = here.as_owner("git rev-parse HEAD");
    assert_has(carry(&here, &there).refused("conflict"), &[id.trim(), "fetch"]);
    assert_nothing_is_left(&there);
    there.as_owner("git fetch -q");
    carry(&here, &there).ok();
    assert_eq!(land(&there), "all held\n## main...origin/main [ahead 1, behind 1]\n");
}

#[test]
fn a_ref_that_both_sides_have_set_is_a_conflict_also_if_it_is_packed() {
    let (here, there) = pair();
    here.stage(&format!("{COMMIT}; git tag v1"));
    there.as_owner("git tag v1; git pack-refs --all");
    assert_has(carry(&here, &there).refused("conflict"), &["refs/tags/v1"]);
}

#[test]
fn linked_worktrees_export_and_import() {
    each_user(|here| {
        let there = Sandbox::new(here.tree.owner);
        let main = here.outside.mkdir("main");
        main.commit_file("lines", LINES);
        main.git(&["worktree", "add", "-q", "-b", "ours", "../work"]);
        there.outside.git(&["clone", "-q", &path_str(&main), "main"]);
        there.outside.git(&["-C", "main", "worktree", "add", "-q", "-b", "theirs", "../work"]);
        here.stage(&format!("{COMMIT}; echo new >new; git add new"));
        carry(here, &there).ok();
        assert_eq!(land(&there), "all held\n## theirs\nA  new\n");
        assert_eq!(there.as_owner("cd ../main; git log --format=%s; git status -s"), "all\n");
    });
}

#[test]
fn a_nested_repository_crosses_by_value_and_a_new_one_without_its_config() {
    let (here, there) = pair();
    here.as_owner("git init -q sub; cd sub; echo 1 >lines; git add .; git commit -qm first");
    there.tree.git(&["clone", "-q", &path_str(here.tree.path("sub")), "sub"]);
    here.stage(&format!(
        "(cd sub; {COMMIT}); git init -q --template= new; cd new; git commit -q --allow-empty -m own; \
         git remote add origin https://me:hunter2@example.com/x"
    ));
    let exported = export(&here, "");
    assert!(!has(&exported.stdout, "hunter2"));
    assert_has(&exported.stderr, &["left out: M new/.git/config"]);
    import(&there, &exported.stdout).ok();
    assert_has(there.ctl("branch commit b").refused("sensitive"), &["new/.git"]);
    there.ctl("branch commit b --allow-sensitive").ok();
    assert_eq!(
        there.as_owner("for r in sub new; do git -C $r log --format=%s; done | xargs"),
        "held first own\n"
    );
}

#[test]
fn a_submodules_commits_cross_and_so_do_large_files() {
    let (here, there) = pair();
    let module = here.outside.mkdir("module");
    module.commit_file("lines", LINES);
    let git = "git -c protocol.file.allow=always";
    here.as_owner(&format!("{git} submodule -q add {} m; git commit -qm module", path_str(&module)));
    there.as_owner(&format!("git pull -q; {git} submodule -q update --init"));
    here.stage(&format!(
        "(cd m; {COMMIT}); git commit -qam bump; for r in .git .git/modules/m; do \
         mkdir -p $r/lfs/objects/ab; echo large >$r/lfs/objects/ab/cd; done"
    ));
    assert_has(&carry(&here, &there).ok(), &["2 git commits"]);
    assert_eq!(land(&there), "all module bump\n## main...origin/main [ahead 1]\n");
    assert_eq!(there.as_owner("cat .git/lfs/objects/*/* .git/modules/m/lfs/objects/*/*"), "large\nlarge\n");
}

#[test]
fn a_repository_that_the_branch_deleted_stays_on_the_other_side() {
    let (here, there) = pair();
    for side in [&here, &there] {
        side.tree.mkdir("sub").commit_file("file", "");
    }
    here.stage("rm -rf sub .git/HEAD");
    let imported = carry(&here, &there);
    assert_eq!((imported.ok(), there.changes()), ("imported b: 1 path\n".into(), "D sub/file\n".into()));
    assert_has(&imported.stderr, &["left out: M .git: ", "left out: M sub/.git: "]);
}

#[test]
fn a_hook_that_the_branch_wrote_needs_the_other_sides_leave() {
    let (here, there) = pair();
    here.ctl("--allow-git-config branch create b").ok();
    let line = "echo true >.git/hooks/pre-push; git config remote.up.url https://me:hunter2@example.com/x";
    here.ctl_sh("--allow-git-config --branch b run", line).ok();
    let exported = export(&here, "");
    assert!(!has(&exported.stdout, "hunter2") && exported.stderr.contains("left out: M .git/config"));
    assert_has(import(&there, &exported.stdout).refused("denied"), &["--allow-git-config"]);
    there.execctl_with(&exported.stdout, &["--allow-git-config", "branch", "import", "b"]).ok();
    assert_has(there.ctl("branch commit b").refused("sensitive"), &[".git/hooks/pre-push"]);
}

#[test]
fn an_unfinished_merge_on_either_side_refuses() {
    let (here, there) = pair();
    let merge = "git switch -qc side; git commit -q --allow-empty -m side; git switch -q main; \
                 git merge -q --no-ff --no-commit side";
    here.stage(merge);
    assert_has(
        here.ctl("branch export b").refused("wrong_phase"),
        &["the branch is in the middle of a merge"],
    );
    in_b(&here, "git commit -qm merged");
    there.as_owner(merge);
    assert_has(carry(&here, &there).refused("wrong_phase"), &["the workspace is in the middle of a merge"]);
}

#[test]
fn a_commit_that_holds_a_hidden_path_does_not_go() {
    let (here, _) = pair();
    here.stage(
        "echo key >key.pem; git add key.pem; git commit -qm key; git rm -q key.pem; git commit -qm gone",
    );
    assert_has(here.ctl("--hide *.pem branch export b").refused("denied"), &["key.pem"]);
}
