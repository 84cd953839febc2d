//! The files of the machine, and what a command leaves on disk.

use super::*;

#[test]
fn nothing_beside_the_workspace_can_be_read_or_changed() {
    each_user(|sandbox| {
        sandbox.home.write(".ssh/id_ed25519", SECRET);
        let beside = sandbox.outside.mkdir("beside");
        beside.write("file", SECRET);
        sandbox.tree.symlink("link", beside.path("file"));
        let (before, beside_path) = (beside.snapshot(), path_str(&beside));
        sandbox.all_fail(
            &[],
            &[
                "cat ~/.ssh/id_ed25519",
                "cat ~/.gitconfig",
                "cat ../beside/file",
                "cat link",
                "echo x > link",
                "ln ../beside/file hard",
                &format!("cat /proc/1/root{beside_path}/file"),
                &format!("cat /proc/self/root/../..{beside_path}/file"),
                "echo x > ../new",
                "mkdir ../beside",
                "mv \"$PWD\" \"$PWD-moved\"",
            ],
        );
        assert_eq!(beside.snapshot(), before);
        // The workspace's parent is a stand-in, which an ordinary user's command owns.
        sandbox.sh("chmod 777 ..; echo x > ../new; true").ok();
        assert_eq!((sandbox.outside.has("new"), sandbox.outside.mode("")), (false, 0o755));
        assert_eq!(sandbox.sh("pwd -P").ok().trim_end(), path_str(&sandbox.tree));
    });
}

#[test]
fn only_the_workspace_the_home_and_scratch_space_are_mounted_writable() {
    each_user(|sandbox| {
        let mounts = sandbox.sh("cat /proc/self/mounts").ok();
        let mounts: Vec<Vec<_>> = mounts.lines().map(|line| line.split(' ').collect()).collect();
        let mut writable: Vec<_> =
            mounts.iter().filter(|it| it[3].starts_with("rw")).map(|it| it[1]).collect();
        let (home, work) = (path_str(&sandbox.home), path_str(&sandbox.tree));
        let mut expected = ["/dev/pts", "/dev/shm", "/proc", "/tmp", "/var/tmp", &home, &work];
        writable.sort();
        expected.sort();
        assert_eq!(writable, expected);
        assert!(mounts.iter().all(|mount| mount[3].contains("nosuid")), "{mounts:?}");
        let devices = "fd full null ptmx pts random shm stderr stdin stdout tty urandom zero\n";
        assert_eq!(sandbox.sh("echo $(ls /dev)").ok(), devices);
    });
}

#[test]
fn system_files_are_seen_with_an_ordinary_users_rights_even_by_roots_commands() {
    let sandbox = Sandbox::new(None);
    let etc = sandbox.outside.mkdir("etc");
    for (name, mode) in [("public", 0o666), ("owners", 0o600), ("groups", 0o640)] {
        etc.write(name, if name == "public" { "public" } else { SECRET });
        etc.chmod(name, mode);
    }
    // The host gets an /etc of the test's making, in a mount namespace of its own.
    let mut unshare = sandbox.command("unshare");
    unshare.words("--mount sh -c");
    unshare.arg(r#"mount --bind ../etc /etc || exit 77; exec "$0" run -- sh -c "$1""#);
    unshare.arg(sandbox.path_of("execctl"));
    unshare.arg("cat /etc/public /etc/owners /etc/groups; echo x >> /etc/public; echo x > /etc/new; true");
    skip_unless!(is_root() && sandbox.tree.succeeds("unshare --mount true"), "needs root and unshare");
    let before = etc.snapshot();
    assert_eq!(unshare.run().ok(), "public");
    assert_eq!(etc.snapshot(), before);
}

#[test]
fn scratch_space_is_shared_by_a_workspaces_commands_and_by_nobody_else() {
    each_user(|sandbox| {
        let name = format!("execd-test-{}", execd_proto::fresh_id());
        let paths = ["/tmp", "/var/tmp", "/dev/shm"].map(|dir| format!("{dir}/{name}"));
        let all = paths.join(" ");
        let holder = sandbox.begin("run", &format!("echo x | tee {all}; cat"));
        assert_eq!(sandbox.sh(&format!("cat {all}")).ok(), "x\nx\nx\n");
        assert!(paths.iter().all(|path| !Path::new(path).exists()));
        let other = path_str(sandbox.outside.mkdir("other").root);
        assert_eq!(sandbox.sh_with(&["-C", &other], &format!("cat {all}; true")).ok(), "");
        finish(holder).ok();
    });
}

#[test]
fn what_a_command_makes_belongs_to_the_workspaces_owner() {
    let check = |sandbox: &Sandbox, tree: &Tree| {
        tree.write("private", "mine");
        tree.chmod("private", 0o600);
        let flags = ["-C", &path_str(tree)];
        sandbox.sh_with(&flags, "mkdir dir && cp private dir/file && ln -s file dir/link").ok();
        sandbox.execctl_with("x", &[flags[0], flags[1], "write", "written"]).ok();
        let ids = |path| tree.path(path).symlink_metadata().map(|it| (it.uid(), it.gid())).unwrap();
        for path in ["dir", "dir/file", "dir/link", "written"] {
            assert_eq!(ids(path), ids(""), "{path}");
        }
    };
    each_user(|sandbox| check(sandbox, &sandbox.tree));
    if is_root() {
        let sandbox = Sandbox::new(None);
        check(&sandbox, &Tree { owner: Some(61_235), ..sandbox.outside.clone() }.mkdir("theirs"));
    }
}

#[test]
fn the_state_directory_cannot_be_reached_even_beneath_a_readable_path() {
    each_user(|sandbox| {
        sandbox.sh("true").ok();
        sandbox.home.write(".local/state/execd/canary", SECRET);
        sandbox.home.write(".local/state/other", "shown");
        let state = path_str(sandbox.state());
        let lines = [format!("cat {state}/canary"), format!("test -e {state}/host.sock")];

        sandbox.all_fail(&[], &lines);
        for parent in [&sandbox.home.path(".local/state"), &sandbox.home.root] {
            let flags = ["--allow-read", &path_str(parent)];
            assert_eq!(sandbox.sh_with(&flags, "cat ~/.local/state/other").ok(), "shown");
            sandbox.all_fail(&flags, &lines);
            sandbox.all_fail(&flags, &[&format!("chmod 700 {state}"), "mv ~/.local/state ~/.local/moved"]);
        }

        sandbox.tree.symlink("link", &state);
        let (home, inside) = (path_str(&sandbox.home), format!("{state}/workspaces"));
        for flags in [
            ["-C", &home],
            ["-C", &inside],
            ["--allow-write", &home],
            ["--allow-read", &state],
            ["--allow-read", &inside],
            ["--allow-read", "link"],
        ] {
            sandbox.sh_with(&flags, "true").refused("denied");
        }
    });
}

#[test]
fn no_system_call_leaves_a_set_id_file() {
    each_user(|sandbox| {
        add_probe(sandbox);
        let attempt = |mode| sandbox.sh(&format!("mkdir {mode} && cd {mode} && ../probe set-id {mode}")).ok();
        for mode in ["4755", "2755"] {
            let calls = attempt(mode);
            assert!(calls.lines().count() >= 7 && !calls.contains(" ok"), "{calls}");
            sandbox.execctl_with("x", &["write", "written", "--mode", mode]).refused("invalid_request");
        }
        assert!(sandbox.tree.snapshot().values().all(|(mode, _)| mode & 0o6000 == 0));
        // With a plain mode the same calls work, or are missing, which makes programs fall back.
        let calls = attempt("755");
        assert!(calls.lines().all(|line| line.ends_with(" ok") || line.ends_with("2 38")), "{calls}");
    });
}
