//! A machine of the test's own: a network that leads nowhere else, and an /etc that it may change.

use nix::sched::{CloneFlags, unshare};

use super::*;

/// The ranges count as public, and are on no interface. No name server listens.
const SET_UP: &str = "
PATH=$PATH:/usr/sbin
mount --make-rprivate /; mount -t tmpfs -o mode=755 run /run; mkdir /run/sshd /run/etc /run/work
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/work etc /etc
rm -f /etc/resolv.conf /etc/hosts /etc/nsswitch.conf
echo 'nameserver 127.0.0.1' >/etc/resolv.conf; echo 'hosts: files dns' >/etc/nsswitch.conf
printf '%s\n' '127.0.0.1 localhost app.test' '11.0.0.1 public.test' '10.0.0.1 private.test' '2a00::1 six.test' \
    '11.0.0.1 mixed.test' '10.0.0.1 mixed.test' >/etc/hosts
echo 'multi on' >/etc/host.conf
ip link set lo up
for range in 11.0.0.0/24 10.0.0.0/24 2a00::/64; do ip route add local $range dev lo; done";

/// Runs a test there, with every thread and program that it starts.
pub fn on_own_machine(test: impl FnOnce() + Send) {
    skip_unless!(has_root() && installed("python3"));
    let name = std::thread::current().name().unwrap_or_default().to_owned();
    let run = || {
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).unwrap();
        Command::new("sh").args(["-ec", SET_UP]).run().ok();
        test();
    };
    std::thread::scope(|scope| {
        drop(std::thread::Builder::new().name(name).spawn_scoped(scope, run).unwrap())
    });
}

/// A shell line that prints what each `HOST:PORT` says to a client that knows no proxy, or how that fails.
pub fn dial(targets: &str) -> String {
    const DIAL: &str = r#"
import socket, sys
def hear(host, port):
    try:
        server = socket.create_connection((host, port))
    except socket.gaierror:
        return "unknown"
    except ConnectionRefusedError:
        return "refused"
    server.sendall(b"GET / HTTP/1.0\r\n\r\n")
    return server.makefile().read()[-5:]
print(*(hear(*it.rsplit(":", 1)) for it in sys.argv[1:]))"#;
    format!("env -i /usr/bin/python3 -Sc '{DIAL}' {targets}")
}

/// Runs a shell line, and gives its stdout and the rules that it lacked.
pub fn outcome(execctl: &mut Command, flags: &str, line: &str) -> (String, String) {
    let reply = execctl.words(flags).args(["--json", "run", "--", "sh", "-c", line]).run().json();
    let result: ExecResult =
        serde_json::from_value(reply["exec"].clone()).unwrap_or_else(|_| panic!("{reply}"));
    println!("{}", text(&result, true));
    (text(&result, false).trim().into(), wanted(&reply["exec"]).join(" "))
}
