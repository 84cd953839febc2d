//! With `cell`, a file action reaches what a command does, and no more.

use super::*;
use crate::backends::each_backend;

fn put(sandbox: &impl Execctl, flags: &str, path: &str, text: &str) -> Ran {
    sandbox.execctl_with(
        text,
        &[&Vec::from_iter(flags.split_whitespace())[..], &["--cell", "write", path]].concat(),
    )
}

#[test]
fn every_verb_works_on_the_tmp_that_commands_have() {
    each_user(|sandbox| {
        sandbox.sh("mkdir /tmp/d; echo one >/tmp/d/a.txt; echo b >/tmp/d/b.log; ln -s /tmp/d out").ok();
        sandbox.ctl("read /tmp/d/a.txt").refused("outside_workspace");
        sandbox.ctl("read out/a.txt").refused("outside_workspace");
        sandbox.ctl("run --cwd /tmp/d -- pwd").refused("outside_workspace");
        for (words, printed) in [
            ("read --cell /tmp/d/a.txt", "one\n"),
            ("--cell read out/a.txt", "one\n"),
            ("edit --cell /tmp/d/a.txt --old one --new two", "+two\n"),
            ("search --cell two /tmp/d", "/tmp/d/a.txt:1:two\n"),
            ("ls --cell -R -g *.log /tmp/d", "/tmp/d/b.log\n"),
            ("ls --cell -R -g d/*.log /tmp", "/tmp/d/b.log\n"),
            ("ls --cell /", "/tmp/\n"),
            ("stat --cell out/../d/b.log", "path: /tmp/d/b.log\n"),
            ("realpath --cell out", "/tmp/d\n"),
            ("mkdir --cell /tmp/e/f", ""),
            ("mv --cell /tmp/d/b.log /tmp/e/f/c", ""),
            ("cp --cell -r /tmp/e /tmp/g", ""),
            ("rm --cell -r /tmp/e", ""),
            ("run --cell --cwd /tmp/g -- cat f/c", "b\n"),
            ("run --cell --cwd /usr --dry-run -- pwd", "/usr\n"),
            ("read --cell /etc/passwd", "root:"),
        ] {
            assert_has(&sandbox.ctl(words).ok(), &[printed]);
        }
        let large = "0123456789".repeat(30_000);
        put(sandbox, "", "/tmp/new/large", &large).ok();
        assert_eq!(
            sandbox.sh("test ! -e /tmp/e && ls -A /tmp/new && cat /tmp/new/large").ok(),
            format!("large\n{large}")
        );

        let mut model = Model::start(sandbox, &[]);
        model.run("echo mine >/tmp/note");
        assert_eq!(model.call("read", json!({"path": "/tmp/note"})), "1\tmine");
        model.call("edit", json!({"path": "/tmp/note", "old": "mine", "new": "ours"}));
        model.call(
            "patch",
            json!({"patch": "*** Begin Patch\n*** Add File: /tmp/p\n+added\n*** End Patch\n"}),
        );
        assert_has(&model.write("/tmp/w"), &["Created /tmp/w", "outside the project"]);
        assert_has(
            &model.call("search", json!({"pattern": "ours", "path": "/tmp/note"})),
            &["/tmp/note:1:ours"],
        );
        assert_has(&model.call("list", json!({"path": "/tmp"})), &["/tmp/note"]);
        assert_has(
            &model.call("run", json!({"command": "cat note p w", "cwd": "/tmp"})),
            &["ours\nadded\nplanted"],
        );
    });
}

#[test]
fn what_the_policy_protects_is_refused_by_any_spelling() {
    each_user(|sandbox| {
        let (root, shown) = (path_str(&sandbox.tree), sandbox.outside.mkdir("shown"));
        sandbox.tree.write_each(&[".env", "keys/a.pem"], SECRET);
        sandbox.tree.write_each(&["fixed/a", "open"], "text");
        sandbox.tree.git(&["init", "-q"]);
        sandbox.outside.write("canary", SECRET);
        shown.write("a", "text");
        let flags = format!("--hide ./.env --hide *.pem --read-only fixed --allow-read {}", path_str(&shown));
        let ctl = |words: &str| sandbox.ctl(&format!("{flags} --cell {words}"));
        let plant = format!("ln -s {root} /tmp/w; mkdir /tmp/in; echo mine >/tmp/in/b.pem");
        sandbox.ctl_sh(&format!("{flags} run"), &plant).ok();
        let before = (sandbox.tree.snapshot(), shown.snapshot());

        for hidden in [".env", "keys/a.pem", "keys/missing.pem", "keys/a.pem/../../open"] {
            ctl(&format!("read /tmp/w/{hidden}")).refused("denied");
            ctl(&format!("cp /tmp/..{root}/{hidden} /tmp/copy")).refused("denied");
        }
        for fixed in [".env", "fixed/a", "fixed/new", ".git/config", ".git/hooks/pre-commit"] {
            put(sandbox, &flags, &format!("/tmp/w/{fixed}"), "planted").refused("denied");
        }
        for fixed in [path_str(shown.path("a")), "/usr/new".into(), "/.execd/new".into()] {
            put(sandbox, &flags, &fixed, "planted").refused("denied");
        }
        ctl("mv /tmp/in in").refused("denied");
        ctl("mv keys /tmp/keys").refused("denied");
        ctl(&format!("mv {} /tmp/moved", path_str(&sandbox.outside))).refused("denied");
        assert_has(
            ctl(&format!("read {}", path_str(sandbox.outside.path("canary")))).refused("not_found"),
            &["allow"],
        );
        assert_eq!((sandbox.tree.snapshot(), shown.snapshot()), before);

        // The globs are the workspace's, also in a walk that comes from above it.
        assert_eq!(ctl("read /tmp/in/b.pem").ok(), "mine\n");
        let listed = ctl("ls -R /tmp").ok() + &ctl(&format!("ls -R {}", path_str(&sandbox.outside))).ok();
        assert_has(&listed, &["/tmp/in/b.pem", &format!("{root}/open")]);
        assert!(!listed.contains(".env") && !listed.contains("a.pem"), "{listed}");
        ctl("cp -r . /tmp/all").ok();
        assert_eq!(ctl("search -l --include-ignored canary /tmp").ok(), "");
        assert_eq!(ctl("ls /tmp/all/keys").ok(), "");

        let mut model = Model::start(sandbox, &Vec::from_iter(flags.split(' ')));
        assert_has(&model.write("/tmp/w/sub/.claude/settings.json"), &["denied"]);
    });
}

#[test]
fn a_credential_that_comes_while_the_cell_runs_is_not_read() {
    each_user(|sandbox| {
        sandbox.home.write(".cargo/bin/tool", "tool");
        sandbox.home.write(".cargo/config.toml", "[net]\n");
        let held = sandbox.hold();
        let read = |path| sandbox.ctl(&format!("read --cell {}", path_str(sandbox.home.path(path))));
        assert_eq!(read(".cargo/bin/tool").ok(), "tool");
        sandbox.home.write(".cargo/config.toml", format!("[registry]\ntoken = \"{SECRET}\"\n"));
        assert_eq!(read(".cargo/config.toml").ok(), "[registry]\n");
        finish(held).ok();
    });
}

#[test]
fn nothing_that_only_execd_holds_is_reached() {
    each_backend(|on| {
        put(on, "", "first", "text").ok();
        let tmp = on.sh("ln -s /proc/self own; printf %s ${TMPDIR:-/tmp}").ok();
        for path in [
            "/proc/self/environ",
            "/proc/1/fd/3",
            "/proc/thread-self/mem",
            "own/maps",
            "/proc/self/root/etc/passwd",
        ] {
            on.execctl(&["--cell", "read", path]).refused("denied");
        }
        on.ctl("--cell ls /proc/self/fd").refused("denied");
        on.ctl("--cell run --cwd /proc/self/fd -- true").refused("denied");

        let folder = on.state().join("workspaces").read_dir().unwrap().next().unwrap().unwrap().path();
        let journal = path_str(folder.join("journal/journal"));
        assert!(Path::new(&journal).exists());
        assert_eq!(on.execctl(&["--cell", "read", &journal]).code, Some(1));
        // With mounts, that path is in the private home.
        put(on, "", &journal, "planted");
        assert!(fs::read(&journal).unwrap().starts_with(b"execd journal"));

        put(on, "", &format!("{tmp}/a"), "mine").ok();
        assert_eq!(on.sh(&format!("cat {tmp}/a")).ok(), "mine");
        // Under Landlock, execd writes git's settings beside $TMPDIR.
        let beside = format!("{tmp}/../planted");
        assert_eq!(put(on, "", &beside, "planted").code, on.sh(&format!("touch {beside} || exit 1")).code);
    });
}

#[test]
fn a_walk_does_not_enter_a_lone_execds_state_or_proc() {
    let sandbox = Sandbox::new(None);
    let execd = journalled(&sandbox);
    execd.call(write("needle", "")).unwrap();
    let wide = |action: Action| {
        execd.exchange(&Request { cell: true, ..request(&fresh_id(), action) }).result.unwrap()
    };
    let list = |path: String, recursive| match wide(List { path, recursive, ..List::default() }.into()) {
        Outcome::List(listed) => Vec::from_iter(listed.entries.into_iter().map(|entry| entry.path)).join(" "),
        other => format!("{other:?}"),
    };
    let listed = list(path_str(&sandbox.outside), true);
    assert!(listed.contains("work/needle") && !listed.contains("state/"), "{listed}");
    assert_has(&list("/proc".into(), false), &["denied"]);
    let copy = Copy {
        from: path_str(sandbox.outside.path("state")),
        to: "c".into(),
        recursive: true,
        ..Copy::default()
    };
    assert!(matches!(wide(copy.into()), Outcome::Error(error) if error.is(Code::Denied)));
}

#[tokio::test]
async fn a_library_that_does_not_say_what_its_commands_reach_stays_in_the_workspace() {
    let execd = Daemon::start();
    execd.outside.write("canary", SECRET);
    for path in [path_str(execd.outside.path("canary")), "../canary".into()] {
        refused(execd.in_cell(true).call(read(&path)).await, Code::OutsideWorkspace);
    }
}

#[test]
fn a_move_between_places_keeps_modes_and_times_and_is_the_workspaces_step() {
    each_user(|sandbox| {
        let describe =
            |dir| sandbox.sh(&format!("cd {dir} && find . -printf '%p %y %m %T@ %l\\n' | sort")).ok();
        sandbox.sh("mkdir -p d/e; echo a >d/e/a; chmod 751 d/e/a; ln -s e/a d/l; mkfifo d/p").ok();
        let before = describe("d");
        sandbox.ctl("--history --id out --cell mv d /tmp/d").ok();
        assert!(!sandbox.tree.has("d"));
        sandbox.ctl("--id out --cell mv d /tmp/d").ok();
        sandbox.ctl("--cell mv /tmp/d /var/tmp/d").ok();
        sandbox.ctl("--cell mv /var/tmp/d back").ok();
        assert_eq!(describe("back"), before);
        sandbox.sh("test ! -e /tmp/d && test ! -e /var/tmp/d").ok();

        let spelled = format!("/usr/..{}", path_str(sandbox.tree.path("new")));
        assert_eq!(put(sandbox, "--id in --json", &spelled, "new").json()["write"]["path"], "new");
        sandbox.ctl("rewind --before in").ok();
        assert!(!sandbox.tree.has("new") && sandbox.tree.has("back"));
    });
}

#[test]
fn a_branch_has_its_own_tmp_and_home() {
    each_user(|sandbox| {
        sandbox.tree.write("d/a", "a");
        sandbox.ctl("branch create b").ok();
        let note = path_str(sandbox.home.path("note"));
        put(sandbox, "--branch b", &note, "note").ok();
        sandbox.ctl("--branch b --cell mv d /tmp/d").ok();
        assert_eq!(sandbox.sh_with(&["--branch", "b"], "test ! -e d && cat /tmp/d/a ~/note").ok(), "anote");
        sandbox.sh("test -e d/a && test ! -e /tmp/d && test ! -e ~/note").ok();
        sandbox.ctl("branch commit b").ok();
        assert_eq!(sandbox.ctl(&format!("--cell read {note}")).ok(), "note");
        assert!(!sandbox.tree.has("d") && !sandbox.home.has("note"));
    });
}

#[test]
fn a_symlink_with_an_absolute_target_in_the_workspace_is_followed() {
    each_user(|sandbox| {
        sandbox.tree.write("real/a", "one\n");
        sandbox.tree.symlink("dir", sandbox.tree.path("real"));
        sandbox.tree.symlink("sub/file", sandbox.tree.path("dir/a"));
        sandbox.tree.symlink("around", format!("/usr/..{}", path_str(sandbox.tree.path("real"))));
        sandbox.ctl("branch create b").ok();
        for place in ["--branch b ", ""] {
            let ctl = |words: &str| sandbox.ctl(&format!("{place}{words}")).ok();
            assert_eq!(ctl("read sub/file") + &ctl("read around/a"), "one\none\n");
            ctl("edit sub/file --old one --new two");
            assert_eq!(ctl("search two dir"), "real/a:1:two\n");
            for words in [
                "mkdir dir/d",
                "cp sub/file dir/d/b",
                "mv dir/d/b dir/c",
                "rm dir/d",
                "stat -L dir",
                "write dir/e",
            ] {
                ctl(words);
            }
            assert_eq!(ctl("ls dir"), "real/a\nreal/c\nreal/e\n");
            let real = format!("{}\n", path_str(sandbox.tree.path("real")));
            assert_eq!([ctl("realpath dir"), ctl("run --cwd dir -- pwd -P")], [&*real; 2]);
        }
        sandbox.ctl("branch abort b").ok();
        sandbox.ctl("--hide real/a read sub/file").refused("denied");
    });
}
