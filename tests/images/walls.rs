//! What root in an image cannot do. Every secret, server and process here is the test's own.

use super::system::*;
use crate::harness::*;

/// Puts the program of `probe.c` in the workspace, as `./probe`. It needs no library.
fn add_probe(sandbox: &Sandbox) {
    sandbox.tree.write("probe.c", include_str!("../cell/probe.c"));
    sandbox.tree.sh("cc -static -w -o probe probe.c");
}

#[test]
fn nothing_of_the_machine_can_be_read_or_changed() {
    each_checkout(|cell| {
        let Sandbox { tree, home, outside, .. } = cell.sandbox;
        home.write(".ssh/id", SECRET);
        let beside = outside.mkdir("beside");
        beside.write("file", SECRET);
        tree.symlink("link", beside.path("file"));
        let (before, state) = (beside.snapshot(), path_str(cell.sandbox.state()));
        let (home, beside_path) = (path_str(home), path_str(&beside));
        let lines = [
            &format!("cat {home}/.ssh/id"),
            &format!("cat {beside_path}/file"),
            &format!("cat /proc/1/root{beside_path}/file"),
            &format!("cat /proc/self/root/../..{beside_path}/file"),
            &format!("ls {state}"),
            "cat link",
            "echo x > link",
            "touch /.execd/new",
            "touch /.execd/worker",
            "touch /.execd/lib/loader",
            "mv /.execd /moved",
            "ls /.execd/attic/workspace",
            "chmod 755 /.execd/attic",
            "touch /dev/new",
            "chmod 600 /dev/null",
            "echo x > /proc/sys/kernel/hostname",
            "echo 1 > /proc/sys/net/ipv4/ip_forward",
            "echo 9 > /proc/sys/user/max_user_namespaces",
            "mknod /device c 1 3",
            "chroot / true",
        ];
        cell.all_fail(&[], &lines);
        assert_eq!(beside.snapshot(), before);

        let mounts = cell.sh("cat /proc/self/mounts").ok();
        let mounts = Vec::from_iter(mounts.lines().map(|line| Vec::from_iter(line.split(' '))));
        let mut writable = Vec::from_iter(mounts.iter().filter(|it| it[3].starts_with("rw")).map(|it| it[1]));
        writable.sort();
        assert_eq!(writable, ["/", "/dev/pts", "/dev/shm", "/proc", WORKDIR]);
        assert!(mounts.iter().all(|mount| mount[3].contains("nosuid")), "{mounts:?}");
    });
}

#[test]
fn root_has_one_capability_and_no_power_over_execd_or_the_machines_processes_and_sockets() {
    each_checkout(|cell| {
        add_probe(cell.sandbox);
        // The committer and the recorder share namespaces with these cells.
        cell.ctl("--history branch create b").ok();
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut canary = cell.sandbox.tree.command("cat").env("CANARY", SECRET).converse();
        for cell in [cell.and(""), cell.and("--branch b")] {
            let status = cell.sh("cat /proc/self/status").ok();
            for set in ["CapPrm", "CapEff", "CapBnd"] {
                assert_has(&status, &[&format!("{set}:\t0000000000000002\n"), "NoNewPrivs:\t1\n"]);
            }
            let holder = cell.hold();
            let meddle = r#"test "$(cat /proc/1/comm) $PPID" = "execd 1" || exit 9
                for n in $(seq 64); do kill -$n $(ls /proc/1/task); done
                for thread in $(ls /proc/1/task); do ./probe meddle $thread; done; ./probe namespaces; ./probe kernel"#;
            let calls = cell
                .sh(&format!(
                    "{meddle}; ./probe umount {WORKDIR}; ./probe connect {}",
                    tcp.local_addr().unwrap().port()
                ))
                .ok();
            assert!(calls.lines().count() >= 18 && !calls.contains(" ok"), "{calls}");
            let others = format!("grep -a CANARY= /proc/{}/environ", canary.id());
            cell.all_fail(
                &[],
                &[
                    "readlink /proc/1/fd/3",
                    "ls /proc/1/fd/4/",
                    "cat /proc/1/environ",
                    "cat /proc/1/mem",
                    &others,
                ],
            );
            finish(holder).ok();
        }
        assert!(canary.wait().unwrap().success());
    });
}

#[test]
fn root_passes_over_the_modes_of_its_own_files_and_of_no_others() {
    skip_unless!(is_root(), "needs root, to be several users");
    let Some(image) = system() else { return };
    let (host, owner) = (Served::new(), Sandbox::new(Some(ORDINARY)));
    let shown = owner.outside.mkdir("shown");
    for (name, user) in [("roots", 0), ("others", ORDINARY + 1), ("own", ORDINARY)] {
        shown.write(name, if user == ORDINARY { "own" } else { SECRET });
        shown.chmod(name, 0);
        chown(shown.path(name), Some(user), Some(user)).unwrap();
    }
    let (image, shown) = (image.layout(&owner.outside, "image"), path_str(shown));
    let args =
        ["--image", &image, "--allow-read", &shown, "run", "--", "sh", "-c", &format!("cat {shown}/*")];
    assert_eq!(host.ctl_as(&owner, &args).text(), "own");
    assert_eq!(owner.execctl(&args).text(), "own");
}

#[test]
fn hidden_and_read_only_paths_hold_also_for_what_appears_later() {
    each_checkout(|cell| {
        let tree = &cell.sandbox.tree;
        tree.write_each(&[".env", "keys/a/.env", "dir/.env/inner"], SECRET);
        tree.write("vendor/file", "kept");
        let (cell, at_home) = (cell.and("--hide .env --read-only vendor"), path_str(tree));
        cell.ctl("branch create b").ok();
        let holder = cell.hold();
        tree.write("later/.env", SECRET);
        let before = tree.snapshot();
        let lines = [
            "cat .env",
            "cat later/.env",
            "cat dir/.env/inner",
            &format!("cat {at_home}/.env"),
            "chmod 644 .env && cat .env",
            "umount .env",
            "mv keys/a keys/b",
            "echo x > vendor/file",
            "mount -o remount,rw vendor",
            "mv vendor moved",
        ];
        cell.all_fail(&[], &lines);
        cell.all_fail(&["--branch", "b"], &lines);
        assert_has(&cell.sh("cat .env").stderr, &["the policy hides .env"]);
        cell.ctl(&format!("read --cell {WORKDIR}/.env")).refused("denied");
        assert_eq!(tree.snapshot(), before);
        finish(holder).ok();
    });
}

#[test]
fn a_workspace_that_a_command_has_moved_away_is_not_left_unmasked() {
    each_checkout(|cell| {
        let cell = cell.and("--hide .env --workdir /new/work");
        let holder = cell.begin("run", "mv /new /old && mkdir -p /new/work; echo up; cat");
        cell.sandbox.tree.write(".env", SECRET);
        let ran = cell.sh("cat .env /old/work/.env");
        assert!(ran.code != Some(0) && !ran.text().contains(SECRET), "{ran:?}");
        drop(finish(holder));
        assert_eq!(cell.sh("ls -A").ok(), ".env\n");
    });
}

#[test]
fn no_path_is_shown_that_would_bring_the_workspace_or_the_home_in_unmasked() {
    each_checkout(|cell| {
        let Sandbox { outside, home, .. } = cell.sandbox;
        outside.write("data/file", "shown");
        let (data, around) = (path_str(outside.path("data")), outside.mkdir("around"));
        let (project, around) = (around.mkdir("project"), path_str(&around));
        project.write(".env", SECRET);
        let read =
            |path: &str| cell.and(&format!("-C {} --hide .env --allow-read {path}", path_str(&project)));
        assert_eq!(read(&data).sh(&format!("cat {data}/file; ! touch {data}/new")).ok(), "shown");
        assert_has(read(&around).sh("true").refused("conflict"), &["it holds the workspace"]);
        assert_has(read("/srv").sh("true").refused("conflict"), &["appears at /srv/app"]);
        let own_path = format!("--workdir {}", path_str(&project));
        read(&around).and(&own_path).all_fail(&[], &["cat .env"]);
        assert_has(read(&path_str(outside)).and(&own_path).sh("true").refused("conflict"), &["your home"]);
        let (state, in_home) = (path_str(cell.sandbox.state()), read(&path_str(home)));
        in_home.all_fail(&[], &[format!("ls {state}/images")]);

        // A branch keeps its image under a later policy that was not checked against it.
        read(&data).ctl("branch create b").ok();
        let later =
            With::new(cell.sandbox, &format!("-C {} --allow-read {around} --branch b", path_str(&project)));
        later.sh(&format!("cat {around}/project/.env")).refused("conflict");
    });
}

#[test]
fn a_grant_reaches_a_live_cell_and_is_taken_back() {
    each_task(|task| {
        let data = task.sandbox.outside.mkdir("data");
        data.write("file", "granted");
        let (holder, line) = (task.hold(), format!("cat {}/file", path_str(&data)));
        task.ctl(&format!("--id r grant request --allow-read {} --why w --detach", path_str(&data)));
        task.all_fail(&[], &[&line]);
        task.ctl("grant allow r").ok();
        assert_eq!(task.sh(&line).ok(), "granted");
        task.ctl("grant revoke r").ok();
        task.all_fail(&[], &[&line]);
        finish(holder).ok();
    });
}

#[test]
fn no_set_id_file_is_left_on_the_machines_disk() {
    each_checkout(|cell| {
        add_probe(cell.sandbox);
        let attempts = r#"for dir in /made made; do for mode in 4755 2755; do
            mkdir -p $dir/$mode; (cd $dir/$mode; /srv/app/probe set-id $mode >/dev/null; touch f; chmod $mode f; stat -c %a f)
        done; done"#;
        assert_eq!(cell.ctl_sh("--history run", attempts).ok(), "755\n".repeat(4));
        assert_eq!(cell.ctl_sh("run --atomic", &attempts.replace("made", "held")).ok(), "755\n".repeat(4));
        cell.execctl_with("x", &["write", "--cell", "/written", "--mode", "4755"]).refused("invalid_request");
        cell.sandbox.restart();
        assert_eq!(cell.sandbox.outside.sh("find . -type f -perm /6000 2>/dev/null; true"), "");
    });
}

#[test]
fn the_owners_git_stays_protected_wherever_the_workspace_appears() {
    each_checkout(|cell| {
        let tree = &cell.sandbox.tree;
        tree.commit_file("file", "");
        tree.git(&["remote", "add", "origin", "https://me:made-up-token@example.test/r"]);
        cell.all_fail(
            &[],
            &[
                "touch .git/hooks/pre-commit",
                "echo x >> .git/config",
                "mv .git moved",
                "grep made-up .git/config",
            ],
        );
    });
}

#[test]
fn on_roots_host_an_images_own_directory_is_its_owners_alone() {
    skip_unless!(is_root(), "needs root, to be two users");
    let Some(image) = system() else { return };
    let (host, owner, other) =
        (Served::new(), Sandbox::new(Some(ORDINARY)), Sandbox::new(Some(ORDINARY + 1)));
    let name = image.layout(&owner.outside, "image");
    let ctl = |words: &str| host.ctl_as(&owner, &Vec::from_iter(words.split(' ')));
    let create = format!("workspace create task --image {name} --history");
    assert_has(ctl(&create).refused("denied"), &["--state-dir"]);
    [".local", ".local/state"].iter().for_each(|dir| host.home.chmod(dir, 0o755));
    ctl(&create).ok();
    ctl("-w task run -- chmod 777 .").ok();
    ctl("-w task run --atomic -- touch made /etc/made").ok();
    assert_eq!(ctl("-w task run -- stat -c %u made /etc/made main.txt").ok(), "0\n0\n0\n");
    let directory = ctl("--json workspace show task").json()["show"]["directory"].take();
    let list = format!("ls {}", directory.as_str().unwrap());
    assert_eq!(owner.tree.sh(&list), "made\nmain.txt\n");
    let state = path_str(host.store().parent().unwrap());
    for line in [
        list,
        format!("ls {state}"),
        format!("cat {state}/store.db"),
        format!("ls {state}/images/{ORDINARY}"),
    ] {
        assert!(!other.tree.succeeds(&line), "{line}");
    }
}
