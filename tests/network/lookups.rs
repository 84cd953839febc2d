//! What a name server hears. The host gets a network and an /etc of the test's making, so there is no other to ask.

use super::*;

/// Runs its arguments, and meanwhile prints the first label of each query and answers that there is no such name.
const NAME_SERVER: &str = "
import fcntl, socket, struct, subprocess, sys, threading
server = socket.socket(type=socket.SOCK_DGRAM)
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(server, SIOCSIFFLAGS, struct.pack('16sH22x', b'lo', IFF_UP))
server.bind(('127.0.0.1', 53))
def answer():
    while True:
        query, asker = server.recvfrom(512)
        print(query[13:13 + query[12]].decode(), flush=True)
        server.sendto(query[:2] + bytes([0x81, 0x83]) + query[4:], asker)
threading.Thread(target=answer, daemon=True).start()
sys.exit(subprocess.call(sys.argv[1:]))";

/// Runs a shell line in a cell, whose workspace has the host's /etc at `etc`. Gives what the name server heard.
fn heard(rule: &str, line: &str) -> Option<String> {
    has_root().then_some(())?;
    let sandbox = Sandbox::new(None);
    if !sandbox.tree.succeeds("unshare --mount --net python3 -V") {
        skip("needs unshare and python3");
        return None;
    }
    sandbox.tree.write("etc/nsswitch.conf", "hosts: files dns\n");
    sandbox.tree.write("etc/hosts", "");
    sandbox.tree.write("etc/resolv.conf", "nameserver 127.0.0.1\n");
    let mut run = sandbox.command("unshare");
    run.words("--mount --net sh -c");
    run.args([r#"mount --bind etc /etc && exec python3 -Sc "$@""#, "sh", NAME_SERVER]);
    run.arg(sandbox.path_of("execctl"));
    run.args(["--allow-net", rule, "run", "--", "sh", "-c", &format!("exec >&2; {line}")]);
    Some(run.run().ok())
}

#[test]
fn a_name_that_no_rule_allows_is_never_looked_up() {
    let line = "curl -s http://plain.test/ https://tunnel.test/ http://below.allowed.test/
        getent hosts direct.test; curl -s http://allowed.test/";
    let Some(heard) = heard("allowed.test:80", line) else { return };
    assert!(!heard.is_empty() && heard.lines().all(|label| label == "allowed"), "{heard}");
}

#[test]
fn a_resolvers_file_that_is_replaced_is_read() {
    let line = "curl -s http://before.test/; echo 127.0.0.2 after.test >etc/new; mv etc/new etc/hosts
        curl -s http://after.test/ | grep 'at 127.0.0.2:80, which is no public address'";
    let Some(heard) = heard("*.test", line) else { return };
    assert!(!heard.is_empty() && heard.lines().all(|label| label == "before"), "{heard}");
}
