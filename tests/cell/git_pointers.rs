//! What a command does to the repository in place does not run outside, and the owner's other worktrees are safe.

use super::git_settings::{configure, git, script};
use super::*;

/// Makes `.x` a repository whose config has git make the file `../ran`.
const TRAP: &str = "git init -q --bare .x && cp -R $(git rev-parse --git-common-dir)/objects .x && \
    git -C .x config core.bare false && git -C .x config core.fsmonitor \"touch $PWD/../ran; false\"";

fn add_submodule(sandbox: &Sandbox, path: &str) {
    sandbox.outside.mkdir("library").commit_all();
    sandbox.as_owner(&format!(
        "git -c protocol.file.allow=always submodule -q add ../library {path}; git commit -qm sub"
    ));
}

/// Requires that a write to `file` does not reach the real one, and that its caller is told.
#[track_caller]
fn assert_dropped(sandbox: &Sandbox, first: &str, file: &str) {
    let ran =
        sandbox.sh(&format!("{first}; echo planted > new; mv new {file}; rm -f new; echo planted > {file}"));
    assert!(ran.code != Some(0) || ran.stderr.contains("was dropped"), "{file}: {}", ran.stderr);
    sandbox.as_owner(&format!("{first}; test -s {file}; ! grep planted {file}"));
}

#[test]
fn a_commondir_needs_the_owners_yes() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        sandbox.sh(TRAP).ok();
        let plant = "echo ../.x > .git/commondir";
        sandbox.all_fail(&[], &[plant, "rm .git/commondir", "echo ../.x > new && mv new .git/commondir"]);
        sandbox.execctl_with("../.x", &["write", ".git/commondir"]).refused("denied");
        sandbox.as_owner("git status");
        assert!(!sandbox.outside.has("ran"));

        sandbox.sh_with(&["--allow-git-config"], plant).ok();
        sandbox.as_owner("git status");
        assert!(sandbox.outside.has("ran"));
    });
}

#[test]
fn a_placeholder_has_no_draft_that_a_killed_launcher_could_leave() {
    use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let version: Vec<u32> = release.split('.').map_while(|it| it.parse().ok()).collect();
    skip_unless!(version >= vec![6, 10], "linking an unnamed file needs Linux 6.10");
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        let watch = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).unwrap();
        inotify::add_watch(&watch, sandbox.tree.path(".git"), WatchFlags::CREATE).unwrap();
        assert_eq!(sandbox.sh("cat .git/commondir").ok(), "./\n");
        let mut buffer = [std::mem::MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(&watch, &mut buffer);
        let next = || Some(events.next().ok()?.file_name()?.to_string_lossy().into_owned());
        let made: Vec<_> = std::iter::from_fn(next).collect();
        assert!(
            made.contains(&"commondir".into()) && !made.iter().any(|it| it.ends_with(".lock")),
            "{made:?}"
        );
    });
}

#[test]
fn placeholders_leave_the_owners_git_working_and_go_with_the_last_cell() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        add_submodule(sandbox, "sub");
        sandbox.as_owner("git worktree add -q ../side; git config core.hooksPath missing/hooks");
        let names = || sandbox.tree.snapshot().into_keys().collect::<Vec<_>>();
        let before = names();
        sandbox.execctl(&["workspace", "create", "side", &path_str(sandbox.outside.path("side"))]).ok();
        let holder = sandbox.begin("run", "echo up; read go; echo x > .git/commondir");
        sandbox.ctl("workspace stop side").ok();
        assert_ne!(finish(holder).code, Some(0));
        sandbox.restart();
        assert_eq!(names(), before);

        sandbox.sh("true").ok();
        let line = "git commit -q --allow-empty -m a; git -C sub commit -q --allow-empty -m b; git submodule -q update
            git gc -q; git fsck --no-dangling; git status --short; git config extensions.worktreeConfig true
            git config --worktree owners.key kept";
        assert_eq!(sandbox.as_owner(line), "");
        sandbox.restart();
        assert_eq!(sandbox.as_owner("git config owners.key"), "kept\n");
    });
}

#[test]
fn worktrees_and_submodules_have_their_pointers_hooks_and_config_sealed() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        sandbox.as_owner("git worktree add -q trees/inner");
        // The rest comes while the cell lives.
        let holder = sandbox.hold();
        add_submodule(sandbox, "libs/sub");
        sandbox.as_owner("git worktree add -q ../side");
        let mut files = vec![".git/config.worktree".to_owned(), "trees/inner/.git".into()];
        for name in ["commondir", "gitdir", "config.worktree"] {
            files.extend(["side", "inner"].map(|dir| format!(".git/worktrees/{dir}/{name}")));
        }
        files.extend(
            ["config.worktree", "commondir", "hooks/pre-commit"]
                .map(|it| format!(".git/modules/libs/sub/{it}")),
        );
        let dirs = ".git/worktrees .git/worktrees/side .git/modules .git/modules/libs/sub .git/objects .git/refs libs libs/sub";
        let lines = files
            .iter()
            .map(|file| format!("echo x > {file}"))
            .chain(dirs.split(' ').map(|dir| format!("mv {dir} {dir}2")));
        sandbox.all_fail(&[], &lines.collect::<Vec<_>>());
        assert_dropped(sandbox, "true", "libs/sub/.git");
        assert_dropped(sandbox, "true", ".git/modules/libs/sub/config");
        sandbox
            .sh("git mv file libs && git commit -qm moved && git -C libs/sub commit -q --allow-empty -m it")
            .ok();
        sandbox.sh("git worktree add -q trees/own").ok();
        sandbox.sh("git worktree remove trees/own").ok();
        finish(holder).ok();
    });
}

#[test]
fn a_submodule_is_sealed_in_the_next_cell_whatever_a_command_did_to_hide_it() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        add_submodule(sandbox, "libs/sub");
        sandbox.sh("rm .gitmodules; chmod 0 libs").ok();
        sandbox.restart();
        assert_dropped(sandbox, "chmod 755 libs", "libs/sub/.git");
        sandbox.sh("chmod 0 .git/modules").ok();
        sandbox.restart();
        assert_dropped(sandbox, "chmod 755 .git/modules", ".git/modules/libs/sub/config");
    });
}

#[test]
fn a_repository_that_a_command_breaks_or_redirects_is_put_right_when_it_ends() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        sandbox.sh(&format!("{TRAP} && git -C .x config core.worktree \"$PWD\" && cp -R .x/* .")).ok();
        let ran = |line: &str| {
            let said = sandbox.sh(line).stderr;
            assert_eq!(sandbox.as_owner("git status >&2; git log --format=%s"), "all\n", "{line}");
            assert!(!sandbox.outside.has("ran") && said.contains("it was put back"), "{line}: {said}");
        };
        for line in
            ["echo x > .git/HEAD", "rm .git/HEAD; mkdir -p .git/HEAD/x", "chmod 0 .git/refs", "chmod 0 .git"]
        {
            ran(line);
        }
        // No placeholder can stand here.
        sandbox.restart();
        sandbox.as_owner("git config core.worktree \"$PWD\"");
        ran("echo ../.x > .git/commondir");
    });
}

#[test]
fn what_the_config_names_in_the_work_tree_is_sealed_also_if_it_is_missing() {
    each_user(|sandbox| {
        for path in [".husky/_/pre-commit", ".husky/pre-commit", "tools/check", "tools/clean", "tools/other"]
        {
            script(&sandbox.tree, path, "cat");
        }
        sandbox.tree.write(
            "shared.conf",
            "[include]\npath = deep/local.conf\n[filter \"it\"]\nclean = sh tools/clean\n",
        );
        sandbox.tree.write("dotfile", "");
        sandbox.tree.commit_file("file", "old\n");
        sandbox.tree.symlink(".git/hooks/pre-push", "../../tools/check");
        configure(
            sandbox,
            &format!(
                "[include]\npath = {}\n[core]\nhooksPath = .githooks\n",
                path_str(sandbox.tree.path("dotfile"))
            ),
        );
        sandbox.as_owner("git config include.path ../shared.conf; git config core.hooksPath .husky/_");
        let files = ".husky/_/pre-commit .husky/_/post-merge .husky/pre-commit .husky/post-merge shared.conf dotfile \
            deep/local.conf .githooks/pre-commit tools/check tools/clean";
        let lines: Vec<_> = files
            .split_whitespace()
            .map(|it| format!("mkdir -p $(dirname {it}); echo '#' >> {it}"))
            .collect();
        let lines: Vec<_> = lines.iter().map(String::as_str).collect();
        sandbox
            .all_fail(&[], &[&lines[..], &["mv tools moved", "mv .husky moved", "mv deep moved"]].concat());
        sandbox.sh("echo >> tools/other && git commit -qam it").ok();
        sandbox.sh_with(&["--allow-git-config"], &lines.join(" && ")).ok();
        sandbox.as_owner("git commit -qanm changed");
        let said = sandbox.sh("git switch --detach HEAD~").stderr;
        assert_has(&said, &[".husky/pre-commit was left behind", "--allow-git-config"]);
    });
}

#[test]
fn a_repository_that_the_owner_makes_or_swaps_in_is_sealed_by_the_next_action() {
    each_user(|sandbox| {
        let holder = sandbox.hold();
        for line in ["git init -q", "mv .git/hooks .git/old; mkdir .git/hooks", "mv .git old; git init -q"] {
            sandbox.as_owner(line);
            sandbox.execctl_with("x", &["write", ".git/hooks/pre-commit"]).refused("denied");
            sandbox.all_fail(&[], &["git config a.b c", "echo x > .git/commondir"]);
        }
        finish(holder).ok();
    });
}

/// Adds a worktree at `path` that has long been idle, and whose index and HEAD alone reach some objects.
pub(crate) fn idle_worktree(sandbox: &Sandbox, path: &str) {
    sandbox.as_owner(&format!(
        "git worktree add -q --detach {path}; cd {path}; git commit -q --allow-empty -m \"only in $PWD\"
        pwd > staged; git add staged; find $(git rev-parse --git-common-dir) -exec touch -d '5 months ago' {{}} +"
    ));
}

pub(crate) const CLEAN_UP: &str =
    "git worktree prune && git gc -q --prune=now && ! git worktree list --porcelain | grep prunable";

#[track_caller]
pub(crate) fn assert_whole(sandbox: &Sandbox, path: &str) {
    let line =
        format!("cd {path}; git status --short -uno; git show :staged HEAD >&2; git fsck --no-dangling");
    assert_eq!(sandbox.as_owner(&line), "A  staged\n", "{path}");
}

#[test]
fn other_worktrees_are_not_pruned_from_the_main_one_a_linked_one_or_a_branch() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        idle_worktree(sandbox, "../early");
        let holder = sandbox.hold();
        idle_worktree(sandbox, "~/trees/late");
        sandbox.as_owner("pwd > staged; git add staged");
        assert_eq!(sandbox.sh("git worktree list").ok(), sandbox.as_owner("git worktree list"));
        sandbox.sh(&format!("rm -rf ../early ~/trees; git worktree remove -f ../early; {CLEAN_UP}")).ok();
        finish(holder).ok();
        sandbox.sh_with(&["-C", "../early"], CLEAN_UP).ok();
        sandbox.sh_with(&["--allow-git-config"], CLEAN_UP).ok();
        sandbox.ctl_sh("run --atomic", CLEAN_UP).ok();
        [".", "../early", "~/trees/late"].iter().for_each(|path| assert_whole(sandbox, path));
        assert!(!sandbox.as_owner("git worktree list").contains("locked"));

        // One that is gone outside too is pruned, as is one that was only ever in the cell.
        sandbox.as_owner("rm -r ../early");
        sandbox.restart();
        sandbox.sh("git worktree add -q /tmp/own").ok();
        assert_eq!(sandbox.sh("rm -r /tmp/own; git worktree prune; ls .git/worktrees").ok(), "late\n");
    });
}

#[test]
fn a_hidden_worktree_is_not_pruned() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        idle_worktree(sandbox, "trees/inner");
        sandbox.sh_with(&["--hide", "trees"], "git worktree prune; git gc --prune=now; true").ok();
        assert_whole(sandbox, "trees/inner");
    });
}

#[test]
fn a_missing_script_that_git_would_run_cannot_be_planted() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        sandbox.as_owner(r#"git config filter.a.clean tools/clean.sh; git config --global filter.b.smudge './tools/smudge %f'
            git config merge.d.driver 'python3 merge.py %A'
            git config diff.e.textconv 'sh "tools/a b.sh"'; git config core.fsmonitor 'tools/monitor --quick'
            git config filter.f.clean 'sed s/a/b/g'; mkdir -p .git/hooks; ln -s ../../scripts/check .git/hooks/pre-commit"#);
        let scripts =
            ["tools/clean.sh", "tools/smudge", "merge.py", "tools/a b.sh", "tools/monitor", "scripts/check"];
        let lines = scripts.map(|it| format!("mkdir -p tools scripts; rm -f '{it}'; echo true > '{it}'"));
        for line in &lines {
            let said = sandbox.ctl_sh("run --atomic", line).stderr;
            assert!(said.contains("error[sensitive]"), "{line}: {said}");
        }
        sandbox.all_fail(&[], &lines);
        sandbox.sh("test ! -e s; echo > tools/other; rm tools/other").ok();
        // What stands in is no hook, and as a filter it does not pass for one that gave nothing.
        sandbox.as_owner("git commit -q --allow-empty -m it; ! sh tools/clean.sh");
        assert_eq!(sandbox.as_owner("git status --short"), "");
        sandbox.restart();
        assert_eq!(sandbox.as_owner("ls"), "file\n");
    });
}

#[test]
fn git_does_not_see_a_placeholder_in_the_work_tree() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        sandbox.as_owner(
            "git switch -qc other; mkdir tools; echo '#' | tee .gitconfig > tools/clean; git add -A
            git commit -qm other; git switch -q -; git config include.path ../.gitconfig
            git config filter.x.clean tools/clean; mkdir -p .git/info; printf mine > .git/info/exclude",
        );
        let plant = ["echo '#' >> .gitconfig", "echo '#' >> tools/clean"];
        let holder = sandbox.hold();
        sandbox.all_fail(&[], &plant);
        assert_eq!(sandbox.sh("git add -A; git status --short").ok(), "");
        assert_eq!(sandbox.as_owner("git add -A; git status --short; git switch -q other"), "");
        sandbox.all_fail(&[], &plant);
        sandbox.as_owner("git switch -q -");
        sandbox.all_fail(&[], &plant);
        sandbox.as_owner("echo '#' > .gitconfig");
        assert_eq!(sandbox.sh("git status --short").ok(), "?? .gitconfig\n");
        finish(holder).ok();
        sandbox.restart();
        assert_eq!(sandbox.as_owner("cat .gitconfig .git/info/exclude; ls"), "#\nminefile\n");
    });
}

#[test]
fn everyday_git_works_with_a_submodule_and_a_change_to_its_config_is_refused_and_named() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        add_submodule(sandbox, "sub");
        sandbox.as_owner("git config submodule.recurse true; git -C sub remote add it https://me:hush@example.invalid/it
            git switch -qc other; cd sub; echo new > new; git add new; git commit -qm new; cd ..; git commit -qam moved");
        let config = sandbox.tree.read(".git/modules/sub/config");
        for words in ["submodule update", "reset --hard", "checkout .", "switch -", "switch -f other"] {
            let ran = git(sandbox, words);
            assert!(ran.code == Some(0) && !ran.stderr.contains("sub/"), "{words}: {}", ran.stderr);
        }
        assert_eq!(sandbox.as_owner("git status --short; cat sub/new"), "new\n");

        let said = sandbox.sh("git -C sub config core.fsmonitor planted").stderr;
        assert_has(&said, &[".git/modules/sub/config", "--allow-git-config"]);
        assert_eq!(sandbox.tree.read(".git/modules/sub/config"), config);
        let seen = sandbox.sh("git -C sub config --local -l").ok();
        assert!(
            seen.contains("example.invalid") && !seen.contains("planted") && !seen.contains("hush"),
            "{seen}"
        );
        sandbox.as_owner("git -C sub config owners.key new");
        assert_eq!(sandbox.sh("git -C sub config owners.key").ok(), "new\n");
        sandbox.sh("git -C sub config branch.main.remote it").ok();
        assert_eq!(sandbox.as_owner("git -C sub config branch.main.remote"), "it\n");
    });
}

#[test]
fn a_result_names_the_flag_when_git_meets_a_protected_path() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "old\n");
        add_submodule(sandbox, "sub");
        sandbox.as_owner("git worktree add -q .worktrees/a");
        for words in
            ["remote add a b", "config core.hooksPath x", "worktree remove --force .worktrees/a", "rm sub"]
        {
            let said = git(sandbox, words).stderr;
            assert!(said.contains("--allow-git-config"), "{words}: {said}");
        }
        let said = sandbox.sh("echo 'umount: /mnt: Device or resource busy' >&2").stderr;
        assert!(!said.contains("--allow-git-config"), "{said}");
    });
}
