//! `--hide`.

use super::*;

fn secrets(sandbox: &Sandbox) {
    sandbox.tree.write_each(&[".env", "app/.env", "conf/prod/key.pem", "vault/token"], SECRET);
    sandbox.tree.write_each(&["app/main.c", "conf/prod/notes", ".env.example", "key.pem"], "song\n");
    sandbox.tree.symlink("link", ".env");
    sandbox.tree.symlink("door", "vault");
    govern(sandbox, "--hide .env* --hide !.env.example --hide conf/*/*.pem --hide vault/");
}

#[test]
fn file_actions_refuse_a_hidden_path_by_any_name_and_listings_leave_it_out() {
    here_and_in_a_branch(secrets, |sandbox, place| {
        let before = sandbox.tree.snapshot();
        let calls = [
            "read .env",
            "read link",
            "read door/token",
            "read app/../.env",
            "read .env.absent",
            "stat app/.env",
            "stat app/../.env",
            "stat door/token",
            "ls vault",
            "ls door",
            "search song .env",
            "search song link",
            "watch --once vault",
            "edit .env --old song --new x",
            "edit link --old song --new x",
            "write .env",
            "write app/.env.new",
            "mkdir vault/new",
            "rm .env",
            "rm -r app",
            "mv .env shown",
            "mv key.pem .env.new",
            "mv conf other",
            "mv conf/prod prod",
            "run --cwd vault -- true",
        ];
        all_denied(sandbox, place, &calls);
        let run = |words: &[&str]| sandbox.execctl(&[place, words].concat()).ok();
        let patch = "diff --git a/.env b/copy\ncopy from .env\ncopy to copy\n";
        sandbox.execctl_with(patch, &[place, &["patch"]].concat()).refused("denied");

        assert_eq!(run(&["search", "-l", "song"]), ".env.example\napp/main.c\nconf/prod/notes\nkey.pem\n");
        assert_eq!(run(&["ls", "app"]), "app/main.c\n");
        assert!(!run(&["ls"]).contains("vault"));
        assert_eq!(run(&["read", "key.pem"]), "song\n");
        assert_eq!(sandbox.tree.snapshot(), before);
    });
}

#[test]
fn commands_can_neither_read_nor_move_nor_link_it() {
    here_and_in_a_branch(secrets, |sandbox, place| {
        let before = sandbox.tree.snapshot();
        let rename = |from, to| format!("perl -e 'rename(q({from}), q({to})) or exit 1'");
        let lines = [
            "cat .env",
            "cat link",
            "cat app/.env",
            "cat conf/prod/key.pem",
            "cat vault/token",
            "ls vault",
            "chmod 700 vault",
            "echo x > .env",
            "rm .env",
            "ln .env /tmp/hard",
            "ln app/.env app/hard",
            "ln -s $PWD/.env /tmp/soft; cat /tmp/soft",
            "grep -r canary . /.execd/attic",
            "chmod 700 /.execd/attic",
            "cat /.execd/attic/workspace/.env",
            &rename("conf", "other"),
            &rename("conf/prod", "conf/other"),
            &rename("vault", "other"),
        ];
        sandbox.all_fail(place, &lines);
        assert_eq!(sandbox.tree.snapshot(), before);
        // The directories around it are as usable as any.
        let line = format!("{} && cat app/notes .env.example", rename("conf/prod/notes", "app/notes"));
        assert_eq!(sandbox.sh_with(place, &line).ok(), "song\nsong\n");
    });
}

/// Root passes every mode, as a command with CAP_DAC_OVERRIDE would.
#[test]
fn root_in_the_cells_mount_namespace_finds_nothing_hidden_or_revoked() {
    skip_unless!(has_root() && installed("nsenter"));
    each_user(|sandbox| {
        secrets(sandbox);
        sandbox.outside.write("data/file", SECRET);
        sandbox.ctl("--id r grant request --allow-read ../data --why x --detach").ok();
        sandbox.ctl("grant allow r").ok();
        // Its directory goes where revoked grants are kept, and `..` must not lead on from there.
        let holder = sandbox.begin("run", "cd ../data; echo up; cat");
        sandbox.ctl("grant revoke r").ok();
        let (pid, top) = (sandbox.execd_pid().unwrap().to_string(), path_str(&sandbox.outside));
        let search = format!("grep -rIls song /.execd {top} /proc/[0-9]*/cwd/../*/.env | sort");
        let found = Command::new("nsenter").args(["-m", "-t", &pid, "sh", "-c", &search]).output().unwrap();
        let shown = [".env.example", "app/main.c", "conf/prod/notes", "key.pem"];
        assert_eq!(Ran::from(found).ok(), shown.map(|it| format!("{top}/work/{it}\n")).concat());
        finish(holder).ok();
    });
}

#[test]
fn what_the_owner_replaces_or_adds_is_hidden_from_the_next_command() {
    here_and_in_a_branch(secrets, |sandbox, place| {
        // It stays up throughout, and has looked for a file that is yet to come.
        let server =
            sandbox.begin(&format!("{} run", place.join(" ")), "test -e app/.env.local; echo up; cat");
        sandbox.outside.write("secret", SECRET);
        for (change, path) in [
            ("cp ../secret new && mv new .env", ".env"),
            ("mv app/.env ../old && cp ../secret app/.env", "app/.env"),
            ("cp ../secret app/.env.local", "app/.env.local"),
            ("mkdir -p a/b/c && cp ../secret a/b/c/.env", "a/b/c/.env"),
            ("cp ../secret a/b/.env", "a/b/.env"),
            ("mkdir ../stage && cp ../secret ../stage/key.pem && mv ../stage conf/test", "conf/test/key.pem"),
            ("mkdir plain", ".env"),
            ("mv plain conf/moved", ".env"),
            ("cp ../secret conf/moved/key.pem", "conf/moved/key.pem"),
        ] {
            sandbox.as_owner(change);
            let ran = sandbox.sh_with(place, &format!("cat {path}; test -c {path}"));
            assert_eq!((ran.text(), ran.code), (String::new(), Some(0)), "{change}");
            assert_eq!(sandbox.tree.read(path), SECRET);
        }
        finish(server).ok();
    });
}

#[test]
fn it_is_found_after_more_changes_than_the_kernel_reports() {
    each_user(|sandbox| {
        secrets(sandbox);
        sandbox.sh("true").ok();
        for _ in 0..10_000 {
            fs::rename(sandbox.tree.path("key.pem"), sandbox.tree.path("other")).unwrap();
            fs::rename(sandbox.tree.path("other"), sandbox.tree.path("key.pem")).unwrap();
        }
        sandbox.tree.write("app/.env.late", SECRET);
        sandbox.all_fail(&[], &["cat app/.env.late"]);
    });
}

#[test]
fn locking_its_directory_does_not_keep_it_from_being_found() {
    each_user(|sandbox| {
        secrets(sandbox);
        sandbox.sh("chmod 300 app && chmod 400 conf").ok();
        sandbox.restart();
        sandbox.all_fail(&[], &["chmod 700 app; cat app/.env", "chmod 700 conf; cat conf/prod/key.pem"]);
    });
}

#[test]
fn a_watch_says_nothing_of_it() {
    each_user(|sandbox| {
        secrets(sandbox);
        let mut watch = sandbox.spawn("watch --once");
        BufReader::new(watch.stderr.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
        sandbox.as_owner("touch .env.new vault/new; echo more >> app/.env; mkdir shown");
        assert_eq!(finish(watch).ok(), "A shown/\n");
    });
}

#[test]
fn views_of_the_repository_leave_it_out() {
    each_user(|sandbox| {
        sandbox.tree.write_each(&["a", ".env", "vault/token"], SECRET);
        sandbox.tree.commit_file("a", "old\n");
        sandbox.as_owner(
            "echo new > a; echo canary >> .env; echo canary >> vault/token; echo canary > .env.local",
        );
        govern(sandbox, "--hide .env* --hide vault");
        assert_eq!(sandbox.ctl("repo status").ok(), "## main\n M a\n");
        let only_a = sandbox.tree.git_text(&["diff", "--full-index", "a"]);
        assert_eq!(sandbox.ctl("repo diff").ok(), only_a);
        assert_eq!(sandbox.ctl("repo diff --from HEAD").ok(), only_a);
        sandbox.tree.commit_all();
        assert_eq!(sandbox.ctl("repo diff --from HEAD~ --to HEAD").ok(), only_a);
        all_denied(sandbox, &[], &["repo log -- .env", "repo diff vault/token", "repo status .env"]);
    });
}

#[test]
fn git_in_the_cell_never_takes_the_mask_for_the_file() {
    each_user(|sandbox| {
        sandbox.tree.write_each(&["a", "tracked.pem", "vault/token"], SECRET);
        sandbox.tree.commit_all();
        sandbox.tree.write(".env", SECRET);
        govern(sandbox, "--hide .env --hide *.pem --hide vault");
        let is_intact = || {
            for path in ["tracked.pem", "vault/token"] {
                assert_eq!(sandbox.tree.git(&["show", &format!("HEAD:{path}")]), SECRET.as_bytes());
                assert_eq!(sandbox.tree.git(&["show", &format!(":{path}")]), SECRET.as_bytes());
                assert_eq!(sandbox.tree.read(path), SECRET);
            }
            assert_eq!(sandbox.tree.read(".env"), SECRET);
        };
        for line in [
            "git commit -am x",
            "git add -A; git commit -m x",
            "git stash -a",
            "git reset --hard",
            "git clean -fdx",
        ] {
            sandbox.sh(&format!("echo more >> a; {line}"));
            is_intact();
        }
        // The way out that the manual gives for a tracked file. An untracked one needs none.
        sandbox.tree.git(&["update-index", "--skip-worktree", "tracked.pem"]);
        sandbox.sh("echo last > a && git add -A && git commit -qam last").ok();
        assert_eq!(sandbox.tree.git(&["show", "--format=", "--name-only"]), b"a\n");
        is_intact();
    });
}

#[test]
fn history_can_be_hidden_too() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("a", "");
        govern(sandbox, "--hide .git");
        sandbox.all_fail(&[], &["git log", "cat .git/HEAD"]);
        all_denied(sandbox, &[], &["repo status", "repo log"]);
    });
}

#[test]
fn a_linked_worktrees_history_is_hidden_with_its_git_file() {
    here_and_in_a_branch(
        |sandbox| linked_worktree(sandbox, "--hide .git --allow-read ../main"),
        |sandbox, place| {
            assert_eq!(sandbox.sh_with(place, "cat a ../main/a").ok(), "old\nold\n");
            sandbox.all_fail(place, &["git log", "git -C ../main log", "cat ../main/.git/HEAD"]);
        },
    );
}

#[test]
fn a_worktree_inside_its_hidden_repository_stays_usable() {
    let sandbox = Sandbox::new(None);
    sandbox.tree.commit_file("a", "old\n");
    sandbox.as_owner("git clone -q --bare . ../all.git && git -C ../all.git worktree add -q main");
    let flags = ["-C", "../all.git/main", "--hide", ".git"];
    assert_eq!(sandbox.sh_with(&flags, "cat a; ls ..").ok(), "old\nmain\n");
}

#[test]
fn a_glob_that_would_hide_nothing_is_refused() {
    let sandbox = Sandbox::new(None);
    sandbox.tree.write("a/.env", SECRET);
    let outside = path_str(sandbox.outside.path("secret"));
    for glob in ["", ".", "../.env", "~/.ssh", &outside, "{a", "a\nb", ".env "] {
        sandbox.sh_with(&["--hide", glob], "true").refused("invalid_request");
    }
    for glob in ["/a/.env", "./a//.env/", &path_str(sandbox.tree.path("a/.env"))] {
        sandbox.all_fail(&["--hide", glob], &["cat a/.env"]);
    }
    // From there a command could rename the workspace's parent.
    sandbox.outside.mkdir("top/middle/project");
    let flags = ["-C", "../top/middle/project", "--hide", ".env", "--allow-write", "../top"];
    sandbox.sh_with(&flags, "true").refused("denied");
}

#[test]
fn globs_and_their_matches_are_bounded() {
    let sandbox = Sandbox::new(None);
    let globs = |count| ["--hide", "*.pem"].repeat(count);
    sandbox.sh_with(&globs(65), "true").refused("too_large");
    (0..=4096).for_each(|n| sandbox.tree.write(format!("keys/{n}.pem"), ""));
    sandbox.sh_with(&globs(1), "true").refused("too_large");
    fs::remove_file(sandbox.tree.path("keys/0.pem")).unwrap();
    assert_eq!(
        sandbox.sh_with(&globs(64), "stat -c %F keys/* | uniq -c").ok().trim(),
        "4096 character special file"
    );
}

#[test]
fn the_names_that_a_walk_keeps_are_bounded() {
    let sandbox = Sandbox::new(None);
    let limit = sandbox.limit("walked_name_bytes");
    let name = |n: usize| format!("{}{n:0255}", ("d".repeat(255) + "/").repeat(13));
    let cost = |path: &Path| path.as_os_str().len() + 64;
    let first = PathBuf::from(name(0));
    let fitting = (limit - first.ancestors().skip(1).map(cost).sum::<usize>()) / cost(&first);
    (0..=fitting).for_each(|n| fs::create_dir_all(sandbox.tree.path(name(n))).unwrap());
    sandbox.sh_with(&["--hide", ".env"], "true").refused("too_large");
    fs::remove_dir(sandbox.tree.path(first)).unwrap();
    sandbox.sh_with(&["--hide", ".env"], "true").ok();
}
