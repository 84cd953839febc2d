//! What a command makes beside or above the workspace.

use super::*;

const PRIVATE: &str =
    "is private to the cell, and nothing was written there outside; create it outside, and pass";

#[test]
fn what_is_made_beside_the_workspace_is_said_to_be_private() {
    skip_unless!(installed("cmake"));
    each_user(|sandbox| {
        let project = sandbox.home.mkdir("src/project");
        project.write("script", "mkdir ../silent\n");
        project.commit_file("CMakeLists.txt", "cmake_minimum_required(VERSION 3.10)\nproject(a NONE)\n");
        sandbox.ctl("-C ../home/src/project branch create b").ok();
        let cases = [
            ("git worktree add ../wt", &*format!("OUT/home/src/wt {PRIVATE} --allow-write OUT/home/src/wt.")),
            ("cmake -B ../build", "--allow-write OUT/home/src/build."),
            ("sh script", "--allow-write OUT/home/src/silent."),
            ("mkdir -p ../../deep/a; echo >../../deep/a/b", "--allow-write OUT/home/deep."),
            ("ls ../build ../wt; cat ../../deep/a/b", ""),
            ("echo >../../deep/c", "--allow-write OUT/home/deep/c."),
            ("mkdir ../gone; rmdir ../gone", ""),
        ];
        each_says(sandbox, "-C OUT/home/src/project --branch b run", &cases);
        sandbox.ctl("-C ../home/src/project branch abort b").ok();
        each_says(sandbox, "-C OUT/home/src/project run", &cases);
        assert!(!sandbox.home.has("src/wt") && !sandbox.home.has("src/build"));
        sandbox.home.mkdir("src/real");
        each_says(
            sandbox,
            "-C OUT/home/src/project --allow-write OUT/home/src/real run",
            &[("cmake -B ../real", "")],
        );
        assert!(sandbox.home.has("src/real/CMakeCache.txt"));
    });
}

#[test]
fn where_nothing_can_be_made_beside_the_workspace_the_failure_has_the_same_flag() {
    skip_unless!(installed("cmake"));
    each_user(|sandbox| {
        sandbox.tree.commit_file("CMakeLists.txt", "cmake_minimum_required(VERSION 3.10)\nproject(a NONE)\n");
        let cases = [
            ("git worktree add ../wt", "create it outside, and pass --allow-write OUT/wt."),
            ("cmake -B ../build", "create it outside, and pass --allow-write OUT/build."),
            ("mktemp; mktemp -d; echo >/tmp/out; mkdir -p ~/.cache/a; echo >~/note", ""),
        ];
        each_says(sandbox, "run", &cases);
    });
}

#[test]
fn so_it_is_in_the_home_and_in_tmp_where_caches_are_not_named() {
    each_user(|sandbox| {
        sandbox.home.write("project/script", "mkdir ../out\n");
        let cases = [
            ("mkdir ../build", "--allow-write OUT/home/build."),
            ("sh script", "--allow-write OUT/home/out."),
            ("mkdir -p ~/.cache/a ~/.npm ~/go/pkg; touch ~/.lesshst; mktemp", ""),
        ];
        each_says(sandbox, "-C OUT/home/project run", &cases);

        let project = tempfile::tempdir_in("/tmp").unwrap();
        chown(&project, sandbox.tree.owner, sandbox.tree.owner).unwrap();
        let cases = [
            ("mkdir ../walls-test-1", "--allow-write /tmp/walls-test-1."),
            ("mkdir $(dirname $PWD)/wallstest", "--allow-write /tmp/wallstest."),
            ("mktemp; echo >/tmp/log; cd /tmp; mkdir pytest-of-me node-compile-cache go-build12", ""),
        ];
        each_says(sandbox, &format!("-C {} run", path_str(&project)), &cases);
    });
}
