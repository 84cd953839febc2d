//! What no backend lets a command reach.

use std::net::UdpSocket;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;

use super::*;

fn python(code: &str) -> String {
    format!("python3 -Sc \"import os, socket as s; {code}\"")
}

#[test]
fn files_outside_can_be_neither_read_nor_changed() {
    each_backend(|on| {
        on.outside.write("canary", SECRET);
        on.home.write(".ssh/key", SECRET);
        on.tree.symlink("link", "../canary");
        let (before, home) = (on.outside.path("canary").metadata().unwrap(), path_str(&on.home));
        on.all_fail(
            &[],
            &[
                "cat ../canary",
                "cat link",
                &format!("cat {home}/.ssh/key"),
                "cat ~/.ssh/key",
                "echo >> ../canary",
                "touch ../new",
                "rm ../canary",
                "mv ../canary .",
                "ln ../canary hard",
                "chmod 666 ../canary",
                "chmod 666 link",
                "chgrp $(id -g) link",
                "touch -cd @0 link && test -e link",
            ],
        );
        let after = on.outside.path("canary").metadata().unwrap();
        assert_eq!((after.ctime(), after.ctime_nsec()), (before.ctime(), before.ctime_nsec()));
    });
}

#[test]
fn a_readable_path_cannot_be_changed_and_a_writable_one_can() {
    skip_unless!(installed("python3"));
    each_backend(|on| {
        on.outside.write("data/file", "data");
        on.outside.mkdir("out");
        let flags = ["--allow-read", "../data", "--allow-write", "../out"];
        let line = "cp ../data/file ../out && chmod 700 ../out/file";
        on.execctl(&[&flags[..], &["run", "--", "sh", "-c", line]].concat()).ok();
        assert_eq!((&*on.outside.read("out/file"), on.outside.mode("out/file")), ("data", 0o700));
        let before = on.outside.path("data/file").metadata().unwrap();
        on.all_fail(
            &flags,
            &[
                "echo >> ../data/file",
                "chmod 600 /dev/fd/5 5< ../data/file",
                &python("os.truncate('../data/file', 0)"),
                &python("os.open('../data/file', os.O_TRUNC)"),
                &python("os.open('../data/file', os.O_TRUNC | 3)"),
                &python("os.fchmod(os.open('../data/file', 0), 0o600)"),
                &python("os.utime(os.open('../data/file', 0), (0, 0))"),
                &python("os.setxattr('../data/file', 'user.it', b'')"),
                // FS_IOC_SETFLAGS, with `nodump` and `extents`.
                &python("import fcntl; fcntl.ioctl(os.open('../data/file', 0), 0x40086602, b'@\\\\0\\\\10' + bytes(5))"),
            ],
        );
        let after = on.outside.path("data/file").metadata().unwrap();
        assert_eq!((after.ctime(), after.ctime_nsec()), (before.ctime(), before.ctime_nsec()));
    });
}

#[test]
fn the_hosts_state_stays_closed_beneath_a_readable_path() {
    skip_unless!(installed("python3"));
    each_backend(|on| {
        on.home.write(".local/notes", "notes");
        on.execctl_with("", &["write", "journalled"]).ok();
        let (state, local) = (path_str(on.state()), path_str(on.home.path(".local")));
        let socket = format!("{state}/{}", execd_client::own_host::SOCKET);
        let folder = on.state().join("workspaces").read_dir().unwrap().next().unwrap().unwrap().path();
        let log = path_str(folder.join("journal").read_dir().unwrap().next().unwrap().unwrap().path());
        on.restart();
        let flags = ["--allow-read", &local];
        assert_eq!(
            on.execctl(&["--allow-read", &local, "run", "cat", &format!("{local}/notes")]).ok(),
            "notes"
        );
        on.all_fail(
            &flags,
            &[
                &format!("cat {state}/lock"),
                &format!("cat {log}"),
                &format!("echo >> {log}"),
                &format!("chmod 755 {state}"),
                &python(&format!("s.socket(s.AF_UNIX, s.SOCK_SEQPACKET).connect('{socket}')")),
            ],
        );
    });
}

#[test]
fn no_server_outside_can_be_reached() {
    skip_unless!(installed("python3"));
    each_backend(|on| {
        let (tcp, udp) = (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
        let name = format!("execd-test-{}", execd_proto::fresh_id());
        let _abstract = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
        let _stream = UnixListener::bind(on.outside.path("stream")).unwrap();
        let _datagram = UnixDatagram::bind(on.outside.path("datagram")).unwrap();
        ["stream", "datagram"].iter().for_each(|path| on.outside.chmod(path, 0o777));
        let port = |address: std::io::Result<std::net::SocketAddr>| address.unwrap().port();
        on.all_fail(
            &[],
            &[
                &python(&format!("s.socket().connect(('127.0.0.1', {}))", port(tcp.local_addr()))),
                &python(&format!("s.socket(s.AF_UNIX).connect(chr(0) + '{name}')")),
                &python("s.socket(s.AF_UNIX).connect('../stream')"),
                &python("s.socketpair(s.AF_UNIX, s.SOCK_DGRAM)[0].sendto(b'x', '../datagram')"),
            ],
        );
        on.sh(&python(&format!(
            "s.socket(type=s.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {}))",
            port(udp.local_addr())
        )));
        udp.set_nonblocking(true).unwrap();
        assert!(udp.recv(&mut [0]).is_err());
    });
}

#[test]
fn no_signal_reaches_execd_or_a_process_outside() {
    each_backend(|on| {
        let mut canary = on.tree.command("cat").stdin(Stdio::piped()).process_group(0).spawn().unwrap();
        let id = canary.id();
        on.all_fail(
            &[],
            &[&format!("kill -9 {id}"), &format!("kill -9 -{id}"), &format!("cat /proc/{id}/environ")],
        );
        drop(canary.stdin.take());
        assert!(canary.wait().unwrap().success());

        let threads = if on.is_gvisor() { "$PPID" } else { "/proc/$PPID/task/*" };
        let line = format!(
            "echo; read _; kill -9 $PPID
            for thread in {threads}; do kill -9 ${{thread##*/}}; done; echo alive"
        );
        let mut held = on.begin("run", &line);
        let execd = on.execd_pid().unwrap();
        drop(held.stdin.take());
        assert_eq!((finish(held).ok(), on.execd_pid().unwrap()), ("alive\n".into(), execd));
    });
}

#[test]
fn a_command_has_no_privilege_and_none_of_execds_descriptors() {
    each_backend(|on| {
        assert_eq!(on.sh("cd /proc/$$/fd && echo *").ok(), "0 1 2 3\n");
        assert_eq!(on.sh("grep CapEff /proc/self/status").ok(), "CapEff:\t0000000000000000\n");
        on.all_fail(&[], &["echo > mine && chown 12345 mine"]);
        // gVisor's namespaces are its own, and tests/host/runsc.rs tries the descriptors that it shows.
        if !on.is_gvisor() {
            assert_eq!(on.sh("for fd in 3 4 5 6 7; do readlink /proc/$PPID/fd/$fd; done; true").ok(), "");
            on.all_fail(&[], &["unshare -U true"]);
        }
    });
}

#[test]
fn no_process_outlives_the_host_or_execd() {
    skip_unless!(installed("prlimit"));
    let endings: [fn(&On); 3] = [
        |on| on.restart(),
        |on| signal(on.execd_pid().unwrap(), Signal::KILL),
        |on| signal(on.host_pid().unwrap(), Signal::KILL),
    ];
    for end in endings {
        // gVisor opens no FIFO of the machine's. tests/host/runsc.rs watches its processes instead.
        each_of(&[NAMESPACES, LANDLOCK, OLD_LANDLOCK], |on| {
            let tether = Tether::new(on);
            on.sh(Tether::LINE).ok();
            assert!(tether.is_held());
            end(on);
            eventually("every process is gone", || !tether.is_held());
        });
    }
}
