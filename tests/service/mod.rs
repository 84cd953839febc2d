//! The host as systemd runs it, with the test in systemd's place. tests/vm/run does the same with the real one.

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags};

use crate::harness::*;

fn listen(address: &SocketAddrUnix, kind: SocketType) -> OwnedFd {
    let socket = rustix::net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None).unwrap();
    rustix::net::bind(&socket, address).unwrap();
    rustix::net::listen(&socket, 8).unwrap();
    socket
}

/// Starts `execctl serve` with `socket` as descriptor 3.
fn activate(sandbox: &Sandbox, socket: &OwnedFd) -> Child {
    let line = r#"WATCHDOG_PID=$$ LISTEN_PID=$$ LISTEN_FDS=1 exec "$0" serve 3<&0 </dev/null"#;
    let mut shell = sandbox.command("sh");
    shell
        .args(["-c", line])
        .arg(sandbox.path_of("execctl"))
        .env("NOTIFY_SOCKET", sandbox.outside.path("notify"));
    shell.env("WATCHDOG_USEC", "300000").stdin(socket.try_clone().unwrap());
    shell.stderr(Stdio::piped()).spawn().unwrap()
}

fn heard(manager: &UnixDatagram) -> String {
    let mut message = [0; 256];
    let length = manager.recv(&mut message).unwrap();
    String::from_utf8_lossy(&message[..length]).trim().into()
}

#[test]
fn a_passed_socket_is_served_and_outlasts_the_host() {
    for path in ["passed.sock", "home/.local/state/execd/host.sock"] {
        each_user(|sandbox| {
            sandbox.home.mkdir(".local").mkdir("state").mkdir("execd");
            let socket =
                listen(&SocketAddrUnix::new(sandbox.outside.path(path)).unwrap(), SocketType::SEQPACKET);
            let manager = UnixDatagram::bind(sandbox.outside.path("notify")).unwrap();
            manager.set_read_timeout(Some(PATIENCE)).unwrap();
            [path, "notify"].iter().for_each(|path| sandbox.outside.chmod(path, 0o666));

            for _ in 0..2 {
                let mut execctl = sandbox.client();
                execctl.arg("--socket").arg(sandbox.outside.path(path));
                let early =
                    execctl.args(["run", "sh", "-c", "ls /proc/$$/fd; echo $NOTIFY_SOCKET"]).spawn().unwrap();
                let mut host = activate(sandbox, &socket);
                assert_eq!([(); 3].map(|()| heard(&manager)), ["READY=1", "WATCHDOG=1", "WATCHDOG=1"]);
                std::thread::scope(|scope| {
                    scope.spawn(|| while heard(&manager) != "STOPPING=1" {});
                    let ran = finish(early);
                    signal(host.id(), Signal::TERM);
                    assert_eq!(ran.ok(), "0\n1\n2\n\n");
                });
                manager.set_nonblocking(true).unwrap();
                eventually("the host has ended", || {
                    let ended = host.try_wait().unwrap();
                    while manager.recv(&mut [0; 256]).is_ok() {}
                    ended.is_some_and(|status| status.success())
                });
                manager.set_nonblocking(false).unwrap();
            }
        });
    }
}

#[test]
fn a_passed_socket_of_the_wrong_kind_is_refused() {
    let sandbox = Sandbox::new(None);
    let stream = SocketAddrUnix::new(sandbox.outside.path("stream")).unwrap();
    let nameless = SocketAddrUnix::new_abstract_name(execd_proto::fresh_id().as_bytes()).unwrap();
    for socket in [listen(&stream, SocketType::STREAM), listen(&nameless, SocketType::SEQPACKET)] {
        let ran = finish(activate(&sandbox, &socket));
        assert!(ran.refused("invalid_request").contains("ListenSequentialPacket"));
    }
}

#[test]
fn serve_does_not_ignore_a_limit() {
    let sandbox = Sandbox::new(None);
    // With no directory for its socket it would fail in another way, and not go on serving.
    sandbox.ctl("serve --memory 1G --socket missing/socket").refused("invalid_request");
}

#[test]
fn systemd_finds_no_fault_in_the_units() {
    let sandbox = Sandbox::new(None);
    for scope in ["system", "user"] {
        let copies = ["execd.socket", "execd.service"].map(|name| {
            let unit = fs::read_to_string(source("systemd").join(scope).join(name)).unwrap();
            sandbox.tree.write(name, unit.replace("/usr/bin/execctl", env!("CARGO_BIN_EXE_execctl")));
            sandbox.tree.path(name)
        });
        let mut verify = Command::new("systemd-analyze");
        verify.args(["verify", "--man=no", &format!("--{scope}")]).args(copies);
        let Ok(output) = verify.env("XDG_RUNTIME_DIR", &sandbox.home.root).output() else {
            return skip("systemd-analyze is not installed");
        };
        let ran = Ran::from(output);
        // It also speaks of the machine's own units.
        assert!(!(ran.ok() + &ran.stderr).contains("execd"), "{ran:?}");
    }
}

#[test]
fn the_system_unit_leaves_the_capabilities_that_cells_need() {
    skip_unless!(is_root(), "only root has them");
    let sandbox = Sandbox::new(None);
    let (zero, number) = (sandbox.outside.path("zero"), makedev(1, 5));
    mknodat(CWD, &zero, FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, number).unwrap();
    if File::open(&zero).is_err() {
        return skip("the temporary directory allows no devices");
    }
    let unit = source("systemd/system/execd.service");
    let unit = fs::read_to_string(unit).unwrap();
    let lines: Vec<_> = unit.lines().filter_map(|it| it.strip_prefix("CapabilityBoundingSet=")).collect();
    let kept = lines.join(",").replace(' ', ",").replace("CAP_", "+").to_lowercase();

    // The host that it starts inherits the set.
    let mut execctl = sandbox.command("setpriv");
    execctl.arg(format!("--bounding-set=-all,{kept}")).arg(sandbox.path_of("execctl"));
    execctl.arg("--allow-device").arg(&zero);
    execctl.words("--allow-net example.com --hide .env run -- head -c1").arg(&zero);
    assert_eq!(execctl.run().ok(), "\0");
}

#[test]
fn completions_and_man_pages_know_every_verb() {
    let sandbox = Sandbox::new(None);
    sandbox.tree.write("script", sandbox.ctl("completions bash").ok());
    let complete = r#". ./script; COMP_WORDS=(execctl workspace reb); COMP_CWORD=2
        _execctl execctl reb workspace; echo "${COMPREPLY[@]}""#;
    assert_eq!(sandbox.tree.command("bash").args(["-c", complete]).run().ok(), "rebuild\n");
    for shell in ["fish", "zsh"] {
        assert!(sandbox.execctl(&["completions", shell]).ok().contains("fresh-home"));
    }

    sandbox.ctl("man-pages .").ok();
    let page = sandbox.tree.read("execctl-workspace-rebuild.1");
    assert_has(&page, &[r"fresh\-home"]);
    let page = sandbox.program("execd").arg("--man-page").run().ok();
    assert_has(&page, &[".TH execd 1", "workspace"]);
    assert!(!sandbox.state().exists());
}

#[test]
fn the_programs_need_no_library_but_glibc() {
    for name in ["execctl", "execd"] {
        let listed = Command::new("ldd").arg(Sandbox::new(None).path_of(name)).run().ok();
        let needed: Vec<_> =
            listed.lines().filter_map(|line| Some(line.split_once(".so")?.0.trim())).collect();
        let is_glibc = |it: &&str| ["libc", "libm", "libdl", "libpthread", "librt", "libutil"].contains(it);
        let is_loader = |it: &&str| it.contains("ld-linux") || it.contains("vdso");
        assert!(
            needed.contains(&"libc") && needed.iter().all(|it| is_glibc(it) || is_loader(it)),
            "{listed}"
        );
    }
}
