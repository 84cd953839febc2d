//! The owner, or another run, works while a commit lands.

use super::rig::*;
use super::*;

/// Runs a verb, and has the owner run a shell line just before its first rename.
fn meanwhile(sandbox: &Sandbox, words: &str, line: &str) -> Ran {
    sandbox.outside.write("hold", "");
    let mut verb = sandbox.spawn(words);
    // On a loaded machine, staging 10,000 files can outlast the usual patience.
    while sandbox.outside.read("hold") != "held" {
        assert_eq!(verb.try_wait().unwrap(), None, "no rename was held");
        std::thread::sleep(Duration::from_millis(2));
    }
    sandbox.tree.sh(line);
    fs::remove_file(sandbox.outside.path("hold")).unwrap();
    finish(verb)
}

#[test]
fn a_save_of_the_last_file_while_the_first_is_renamed_survives() {
    let count = if is_slow_run() { 10_000 } else { 100 };
    each_user(|sandbox| {
        let Some(_host) = Host::traced(sandbox) else { return };
        let holding = |text| sandbox.tree.sh(&format!("cat [0-9]* | grep -c {text}")).trim().parse();
        for save in ["echo own >t; mv t z", "echo own >z"] {
            sandbox.tree.sh(&format!("for f in $(seq {count}) z; do echo old >$f; done"));
            sandbox.stage("for f in *; do echo new >$f; done");
            assert_has(meanwhile(sandbox, "branch commit b", save).refused("conflict"), &["z"]);
            assert_eq!((holding("old"), &*sandbox.tree.read("z")), (Ok(count), "own\n"));

            sandbox.ctl("branch commit b --force").ok();
            assert_has(
                meanwhile(sandbox, "branch undo b", &save.replace("own", "mine")).refused("conflict"),
                &["z"],
            );
            assert_eq!((holding("new"), &*sandbox.tree.read("z")), (Ok(count), "mine\n"));
            assert_eq!(sandbox.tree.snapshot().len(), count + 1);
        }
    });
}

#[test]
fn a_file_that_is_added_to_a_directory_which_a_commit_removes_survives() {
    each_user(|sandbox| {
        let Some(_host) = Host::traced(sandbox) else { return };
        fill(&sandbox.tree, &["dir/a"]);
        sandbox.stage("rm -r dir");
        assert_has(meanwhile(sandbox, "branch commit b", "echo own >dir/b").refused("conflict"), &["dir/b"]);
        assert_eq!(sandbox.tree.sh("ls -A; cat dir/*"), "dir\ndir/a\nown\n");
    });
}

#[test]
fn the_owners_git_leaves_a_commits_working_files_alone() {
    each_user(|sandbox| {
        let Some(_host) = Host::traced(sandbox) else { return };
        fill(&sandbox.tree, &["a", "dir/b"]);
        sandbox.tree.commit_all();
        sandbox.stage("echo new | tee a dir/b dir/c");
        let git = "touch untracked; git -c user.name=a -c user.email=a@b stash -u; git clean -fd; git add -A";
        meanwhile(sandbox, "branch commit b", git).ok();
        assert_eq!(sandbox.tree.sh("git status --short"), " M a\n M dir/b\n?? dir/c\n");
    });
}

#[test]
fn two_runs_that_append_the_same_line_do_not_both_succeed_with_one() {
    each_user(|sandbox| {
        fill(&sandbox.tree, &["old"]);
        for (path, had) in [("old", "old\n"), ("new", "")] {
            let line = format!("mkdir -p same; echo x >>{path}; echo; cat");
            let runs = [(); 2].map(|()| sandbox.begin("run --atomic", &line));
            let [first, second] = runs.map(|mut run| {
                drop(run.stdin.take());
                finish(run)
            });
            first.ok();
            assert_has(&second.stderr, &["error[conflict]", &format!("workspace: {path}\n")]);
            assert_eq!((second.code, sandbox.tree.read(path)), (Some(125), format!("{had}x\n")));
        }
    });
}

#[test]
fn a_file_that_the_owner_deletes_while_a_run_writes_it_does_not_come_back() {
    each_user(|sandbox| {
        for (line, deletion) in [("echo more >>a", "rm a"), ("sed -i s/b/c/ src/b; git add src", "rm -r src")]
        {
            fill(&sandbox.tree, &["a", "src/b"]);
            sandbox.tree.commit_all();
            let run = sandbox.begin("run --atomic", &format!("{line}; echo new >new; echo up; cat"));
            sandbox.tree.sh(deletion);
            let ran = finish(run);
            assert!(ran.code == Some(125) && ran.stderr.contains("error[conflict]"), "{}", ran.stderr);
            assert_eq!(
                sandbox.tree.sh("git status -s | grep -v '^ D' | wc -l; git ls-files -d | wc -l"),
                "0\n1\n"
            );
        }
    });
}
