//! The user's own host, which nobody starts or stops by hand.

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, socket_with};

use super::*;

#[test]
fn concurrent_first_calls_share_one_host_and_one_cell() {
    each_user(|sandbox| {
        // Each waits until all are there, which they see only if they share /tmp.
        let line = "touch /tmp/met.$$; until [ $(ls /tmp/met.* | wc -l) = 8 ]; do sleep 0.02; done";
        let call = |_| sandbox.client().args(["run", "--timeout=60", "sh", "-c", line]).spawn();
        for call in (0..8).map(call).collect::<Vec<_>>() {
            finish(call.unwrap()).ok();
        }
        let mode = |path: &Path| sandbox.home.mode(path);
        assert_eq!((mode(&sandbox.state()), mode(&sandbox.own_socket())), (0o700, 0o600));
    });
}

#[test]
fn a_dead_hosts_socket_is_replaced_and_its_ids_are_kept() {
    each_user(|sandbox| {
        let once = || sandbox.sh_with(&["--id", "once"], "echo ran | tee -a log").ok();
        once();
        let host = host_pid(sandbox);
        signal(host, Signal::KILL);
        eventually("the host has died", || !is_alive(host));
        assert!(sandbox.own_socket().exists());
        assert_eq!((&*once(), &*sandbox.tree.read("log")), ("ran\n", "ran\n"));
    });
}

#[test]
fn a_host_of_another_build_is_replaced_once_it_is_unused() {
    each_user(|sandbox| {
        let program = sandbox.path_of("execctl");
        sandbox.outside.command("cp").arg(program).arg("other").run().ok();
        // Gives the host that served the other build.
        let other = || {
            let mut other = sandbox.command("../other").arg("call").converse();
            other.tell(r#"{"hello": {}}"#);
            other.line();
            // While it is connected, asking replaces nothing.
            let host = host_pid(sandbox);
            finish(other).ok();
            host
        };
        let holder = sandbox.hold();
        let first = host_pid(sandbox);
        assert_eq!(other(), first);
        finish(holder).ok();
        assert_ne!(other(), first);
        eventually("the first host has gone", || !is_alive(first));
    });
}

#[test]
fn the_state_directory_follows_the_environment_however_long_its_path() {
    each_user(|sandbox| {
        let long = format!("{0}/{0}, with: odd\\ name", "x".repeat(200));
        for (variable, dir, state) in
            [("EXECD_STATE_DIR", &*long, &*long), ("XDG_STATE_HOME", "xdg", "xdg/execd")]
        {
            sandbox.home.write(".cargo/env", "x");
            let dir = path_str(sandbox.outside.path(dir));
            let ran = sh_in(sandbox, &[(variable, &dir)], "echo y >> ~/.cargo/env; cat ~/.cargo/env");
            let socket = sandbox.outside.path(state).join("host.sock");
            let listened = socket.exists();
            sandbox.client().env(variable, dir).arg("shutdown").run().ok();
            assert_eq!((&*ran.ok(), listened, socket.exists()), ("xy\n", true, false));
        }
        assert!(!sandbox.state().exists());
    });
}

#[test]
fn a_state_directory_that_others_can_change_is_refused() {
    each_user(|sandbox| {
        sandbox.home.mkdir(".local/state/execd").chmod("", 0o777);
        assert!(sandbox.sh("true").refused("io").contains("EXECD_STATE_DIR"));
    });
}

#[test]
fn an_unused_cell_stops_and_its_host_exits_but_one_with_a_command_stays() {
    // All users wait at once, as this takes seconds.
    let users = if is_root() { vec![None, Some(ORDINARY)] } else { vec![None] };
    let started = users.into_iter().map(|user| {
        let (busy, idle) = (Sandbox::new(user), Sandbox::new(user));
        busy.sh("sleep 120 >&- 2>&- &").ok();
        idle.sh("true").ok();
        (busy.execd_pid(), idle.execd_pid().unwrap(), host_pid(&idle), busy, idle)
    });
    for (busy_execd, idle_execd, idle_host, busy, idle) in started.collect::<Vec<_>>() {
        eventually("the cell and its host have gone", || !is_alive(idle_execd) && !is_alive(idle_host));
        assert!(!idle.own_socket().exists());
        assert_eq!(busy.execd_pid(), busy_execd);
        idle.sh("true").ok();
    }
}

#[test]
fn an_unused_cell_follows_each_calls_policy_and_one_in_use_keeps_its_own() {
    each_user(|sandbox| {
        ["a", "b"].iter().for_each(|name| sandbox.outside.write(name, name));
        let seen = |flags: &[&str]| sandbox.sh_with(flags, "cat ../a ../b; true");
        let (a, b) = (["--allow-read", "../a"], ["--allow-read", "../b"]);
        assert_eq!([seen(&a).ok(), seen(&b).ok(), seen(&[]).ok()], ["a", "b", ""]);

        let holder = sandbox.begin(&format!("{} run", &a.join(" ")), "echo up; cat");
        assert_eq!([seen(&a).ok(), seen(&[]).ok()], ["a", "a"]);
        seen(&b).refused("busy");
        finish(holder).ok();
        assert_eq!(seen(&b).ok(), "b");

        sandbox.sh_with(&b, "sleep 120 >&- 2>&- &").ok();
        seen(&a).refused("busy");
    });
}

#[test]
fn a_directory_that_is_made_again_is_served_as_it_now_is() {
    fn make_again(tree: &Tree, content: &str) {
        fs::remove_dir_all(&tree.root).unwrap();
        tree.write("file", content);
    }
    each_user(|sandbox| {
        for content in ["first", "second", "third"] {
            make_again(&sandbox.tree, content);
            assert_eq!(sandbox.sh("cat file").ok(), content);
        }
        let holder = sandbox.hold();
        make_again(&sandbox.tree, "fourth");
        sandbox.sh("cat file").refused("busy");
        finish(holder).ok();
        assert_eq!(sandbox.ctl("read file").ok(), "fourth");
    });
}

#[test]
fn shutdown_succeeds_if_the_host_leaves_without_an_answer() {
    let sandbox = Sandbox::new(None);
    execd_proto::rendezvous::prepare(&sandbox.state()).unwrap();
    let socket = socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
    rustix::net::bind(&socket, &SocketAddrUnix::new(sandbox.own_socket()).unwrap()).unwrap();
    rustix::net::listen(&socket, 1).unwrap();
    let shutdown = sandbox.client().arg("shutdown").spawn().unwrap();
    let connection = rustix::net::accept_with(&socket, SocketFlags::CLOEXEC).unwrap();
    std::fs::remove_file(sandbox.own_socket()).unwrap();
    drop((socket, connection));
    assert_eq!(finish(shutdown).ok(), "");
}

#[test]
fn shutdown_ends_the_host_and_its_commands_and_starts_none() {
    each_user(|sandbox| {
        assert_eq!(sandbox.ctl("shutdown").ok(), "");
        assert!(!sandbox.state().exists());
        let mut holder = sandbox.hold();
        let (execd, host) = (sandbox.execd_pid().unwrap(), host_pid(sandbox));
        let _stdin = holder.stdin.take();
        assert!(sandbox.ctl("shutdown --json").json()["shutdown"].is_object());
        assert!(!is_alive(execd));
        assert_ne!(finish(holder).code, Some(0));
        eventually("the host has gone", || !is_alive(host));
    });
}
