//! Processes, sockets and the kernel: outside ones, and execd itself.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;

use super::*;

fn connects_outside(sandbox: &Sandbox, address: &str) -> bool {
    sandbox.tree.command("./probe").args(["connect", address]).run().stdout == b"connect ok\n"
}

#[test]
fn no_outside_socket_can_be_reached() {
    each_user(|sandbox| {
        add_probe(sandbox);
        let name = format!("execd-test-{}", execd_proto::fresh_id());
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let _abstract = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
        let _named = ["socket", "work/socket"].map(|path| {
            let listener = UnixListener::bind(sandbox.outside.path(path)).unwrap();
            sandbox.outside.chmod(path, 0o777);
            listener
        });
        let port = tcp.local_addr().unwrap().port().to_string();
        let mut addresses = vec![port, format!("@{name}"), "../socket".into()];
        if sandbox.hello()["protections"].to_string().contains("landlock_sockets") {
            addresses.push("socket".into());
        } else {
            skip("this kernel cannot close off a socket that lies in the workspace");
        }
        for address in addresses {
            assert!(connects_outside(sandbox, &address), "{address}");
            assert_ne!(sandbox.sh(&format!("./probe connect {address}")).ok(), "connect ok\n", "{address}");
        }
    });
}

#[test]
fn an_outside_process_of_the_same_user_cannot_be_seen_or_signalled() {
    each_user(|sandbox| {
        let mut canary = sandbox.tree.command("cat").env("CANARY", SECRET).converse();
        let pid = canary.id();
        sandbox.all_fail(&[], &[&format!("grep -a CANARY= /proc/{pid}/environ")]);
        // A number this low could be one of the cell's own.
        if pid > 100 {
            sandbox.all_fail(&[], &[&format!("kill -KILL {pid}"), &format!("test -e /proc/{pid}")]);
        }
        for kind in ["user", "mnt", "pid", "net", "ipc", "uts"] {
            let link = format!("/proc/self/ns/{kind}");
            let inside = sandbox.sh(&format!("readlink {link}")).ok();
            assert_ne!(inside.trim_end(), path_str(fs::read_link(link).unwrap()));
        }
        assert!(canary.wait().unwrap().success());
    });
}

/// Stops a line that would act on pid 1 unless that is the cell's own.
const ONLY_IN_A_CELL: &str = r#"test "$(cat /proc/1/comm) $PPID" = "execd 1" || exit 9"#;

#[test]
fn execd_cannot_be_killed_stopped_limited_or_traced() {
    each_user(|sandbox| {
        add_probe(sandbox);
        let holder = sandbox.hold();
        let signals = "for n in $(seq 64); do kill -$n $(ls /proc/1/task); done; ./probe signal-by-io 1";
        sandbox.sh(&format!("{ONLY_IN_A_CELL}; {signals}")).ok();
        let meddling = "for thread in $(ls /proc/1/task); do ./probe meddle $thread; done";
        let calls = sandbox.sh(&format!("{ONLY_IN_A_CELL}; {meddling}")).ok();
        assert!(calls.starts_with("prlimit 1\nptrace 1\nprocess_vm_readv 1\npidfd_getfd 1\n"), "{calls}");
        assert!(!calls.contains(" ok"), "{calls}");
        // A command's own limits are still its own to set.
        assert_eq!(sandbox.sh("ulimit -n 99; ulimit -n").ok(), "99\n");
        finish(holder).ok();
    });
}

#[test]
fn a_command_holds_no_descriptor_of_execds_and_can_take_none() {
    each_user(|sandbox| {
        assert_eq!(sandbox.sh(&format!("{ONLY_IN_A_CELL}; ls /proc/$$/fd; true")).ok(), "0\n1\n2\n");
        let lines = [
            "readlink /proc/1/fd/3",
            "ls /proc/1/fd/4/",
            "ls /proc/1/cwd/",
            "cat /proc/1/environ",
            "true < /proc/1/mem",
            "true >> /proc/1/oom_score_adj",
        ];
        sandbox.all_fail(&[], &lines);
    });
}

#[test]
fn a_command_has_no_privilege_and_no_way_to_get_any() {
    each_user(|sandbox| {
        add_probe(sandbox);
        let status = sandbox.sh("cat /proc/self/status").ok();
        for set in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"] {
            assert_has(&status, &[&format!("{set}:\t0000000000000000\n")]);
        }
        assert!(status.contains("NoNewPrivs:\t1\n") && !status.contains("Uid:\t0\t"), "{status}");
        let calls = sandbox.sh("./probe namespaces").ok();
        assert!(calls.lines().count() == 4 && !calls.contains(" ok"), "{calls}");
        let calls = sandbox.sh("./probe kernel").ok();
        assert!(calls.lines().count() == 8 && calls.lines().all(|line| line.ends_with(" 1")), "{calls}");
        sandbox.all_fail(&[], &["test -w /proc/sys/kernel/core_pattern", "mknod device c 1 3"]);
    });
}
