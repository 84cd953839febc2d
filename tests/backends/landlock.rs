//! What is particular to the `landlock` backend.

use super::*;

const BOTH: &[Backend] = &[LANDLOCK, OLD_LANDLOCK];

#[test]
fn hello_lists_what_this_kernel_cannot_enforce() {
    each_of(BOTH, |on| {
        let hello = on.hello();
        let (has, notes) =
            (|wall| hello["protections"].to_string().contains(wall), hello["notes"].to_string());
        assert!(
            has("\"landlock\"") && has("seccomp") && !has("namespaces") && notes.contains("hooks"),
            "{hello}"
        );
        assert_eq!(notes.contains("cannot confine signals"), !has("landlock_scopes"));
        assert_eq!(notes.contains("cannot confine Unix sockets"), !has("landlock_sockets"));
        assert!(["/dev/shm", "extended attributes", "go through execd"].iter().all(|it| notes.contains(it)));
        assert_eq!(notes.matches("not even loopback").count(), 1);
        assert!(on.backend.abi.is_none() || !has("landlock_scopes"));
    });
}

#[test]
fn a_kernel_without_usable_landlock_is_refused() {
    each_of(&[Backend { abi: Some("1"), ..LANDLOCK }], |on| {
        assert!(on.sh("touch ran").refused("unsupported").contains("Linux 5.19"));
        assert!(!on.tree.has("ran"));
    });
}

#[test]
fn a_command_cannot_signal_the_reaper_and_nothing_outlives_it() {
    skip_unless!(installed("prlimit"));
    each_of(BOTH, |on| {
        let tether = Tether::new(on);
        on.sh(Tether::LINE).ok();
        let reaper = parent_of(on.execd_pid().unwrap()).unwrap();
        on.all_fail(&[], &[&format!("kill -9 {reaper}")]);
        let temporary = on.sh("echo $TMPDIR").ok();
        assert!(tether.is_held());
        signal(reaper, Signal::KILL);
        eventually("every process is gone", || !tether.is_held());
        on.sh("true").ok();
        let _ = fs::remove_dir_all(Path::new(temporary.trim()).parent().unwrap());
    });
}

#[test]
fn the_kernel_cannot_be_made_to_send_the_signal() {
    skip_unless!(installed("python3"));
    each_of(BOTH, |on| {
        let mut canary = on.tree.command("cat").converse();
        let script = "import fcntl, os, signal, struct, sys
pid = int(sys.argv[1])
def by_io(*owner):
    r, w = os.pipe(); fcntl.fcntl(r, *owner); fcntl.fcntl(r, fcntl.F_SETFL, os.O_ASYNC); os.write(w, b'x')
for way in [lambda: by_io(fcntl.F_SETOWN, pid), lambda: by_io(15, struct.pack('ii', 1, pid)),
            lambda: signal.pidfd_send_signal(os.pidfd_open(pid), 9)]:
    try: way()
    except OSError: pass";
        on.execctl(&["run", "--", "python3", "-c", script, &canary.id().to_string()]).ok();
        drop(canary.stdin.take());
        assert!(canary.wait().unwrap().success());
    });
}

#[test]
fn the_owners_other_terminals_are_closed() {
    use rustix::pty;
    each_of(BOTH, |on| {
        let master =
            pty::openpt(pty::OpenptFlags::RDWR | pty::OpenptFlags::NOCTTY | pty::OpenptFlags::CLOEXEC)
                .unwrap();
        pty::unlockpt(&master).unwrap();
        let name = pty::ptsname(&master, Vec::new()).unwrap().into_string().unwrap();
        chown(&name, on.tree.owner, None).unwrap();
        let line = format!(": < {name}");
        on.tree.command("sh").args(["-c", &line]).run().ok();
        on.all_fail(&[], &[&line]);
        assert_ne!(on.ctl_sh("run --tty", &line).code, Some(0));
    });
}

#[test]
fn a_locked_temporary_directory_goes_with_the_cell() {
    each_of(&[LANDLOCK], |on| {
        let temporary = on.sh("cd $TMPDIR && mkdir -p a/b && chmod 0 a/b a . && pwd").ok();
        on.restart();
        assert!(!Path::new(temporary.trim()).parent().unwrap().exists());
    });
}

#[test]
fn a_symlink_left_in_the_home_leads_the_next_cell_nowhere() {
    each_of(&[LANDLOCK], |on| {
        let target = on.outside.mkdir("target");
        on.sh(&format!("ln -s {} ~/.local", path_str(&target))).ok();
        on.restart();
        on.home.mkdir(".local/bin");
        on.sh("true").ok();
        assert!(target.snapshot().is_empty());
    });
}

#[test]
fn roots_commands_run_as_whoever_owns_the_workspace() {
    skip_unless!(is_root(), "only root can act for another");
    let sandbox = Sandbox::new(None);
    chown(&sandbox.tree.root, Some(61_235), Some(61_236)).unwrap();
    let on = On { sandbox: &sandbox, backend: &LANDLOCK };
    assert_eq!(on.sh("touch ~/mine made && id -u && id -G").ok(), "61235\n61236\n");
    on.execctl_with("", &["write", "written"]).ok();
    assert_eq!(["made", "written"].map(|path| on.tree.path(path).metadata().unwrap().uid()), [61_235; 2]);
    assert!(on.hello()["notes"].to_string().contains("The home lasts only"));
}

#[test]
fn uid_0_reads_of_etc_only_what_any_user_can() {
    each_user(|sandbox| {
        let script = r#"mount -t tmpfs -o mode=755 none /etc/default && cd /etc/default || exit 99
            echo public > public; mkdir -m 700 closed; echo "the canary" > closed/file; (umask 77; echo "the canary" > key)
            cd - > /dev/null
            "$0" --backend landlock run -- sh -c 'id -u; cd /etc/default; chmod 644 key; cat public key closed/file'
            "$0" shutdown"#;
        assert_eq!(doctor::in_own_namespace(sandbox, script).ok(), "0\npublic\n");
    });
}

#[test]
fn roots_host_runs_a_users_commands_as_that_user() {
    skip_unless!(is_root(), "only root can act for another");
    let (root, user) = (Served::new(), Sandbox::new(Some(61_235)));
    let line = format!("touch made ~/mine && id -u && id -G && ! cat {}/lock", path_str(root.state()));
    let ran = root.ctl_as(&user, &["--backend", "landlock", "run", "--", "sh", "-c", &line]);
    root.ctl("shutdown").ok();
    assert_eq!(ran.ok(), "61235\n61235\n");
}
