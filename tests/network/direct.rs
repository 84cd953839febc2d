//! Programs that ignore the proxy variables.

use super::machine::*;
use super::*;

#[track_caller]
fn expect(sandbox: &Sandbox, flags: &str, line: &str, said: &str, lacked: &str) {
    assert_eq!(outcome(&mut sandbox.client(), flags, line), (said.into(), lacked.into()));
}

#[test]
fn an_allowed_server_is_reached_by_name_and_by_address_and_no_other_is() {
    on_own_machine(|| {
        let (_allowed, other) = (Server::at("[::]:22", None), Server::at("[::]:23", None));
        let rules = "public.test:22 six.test 11.0.0.2:22 [2a00::2]:22 127.0.0.2:22 private.test none.test";
        let flags: String = rules.split(' ').map(|rule| format!("--allow-net {rule} ")).collect();
        each_user(|sandbox| {
            sandbox.ctl(&format!("{flags} branch create b")).ok();
            for flags in [flags.clone(), format!("{flags} --branch b")] {
                let line = dial("public.test:22 six.test:22 11.0.0.2:22 2a00::2:22 127.0.0.2:22");
                expect(sandbox, &flags, &line, "hello hello hello hello hello", "");
                let line = dial("public.test:23 11.0.0.1:22 2a00::3:23 private.test:23 other.test:23");
                let lacked = "public.test:23 11.0.0.1:22 [2a00::3]:23 10.0.0.1:23 other.test";
                expect(sandbox, &flags, &line, "refused refused refused refused unknown", lacked);
                // Down, nowhere, and the cell's own.
                let line = dial("six.test:24 none.test:22 127.0.0.2:23");
                expect(sandbox, &flags, &line, "refused refused refused", "");
            }
            let line = dial("public.test:22 11.0.0.2:22 10.0.0.1:23");
            expect(sandbox, "--allow-net all", &line, "hello hello refused", "10.0.0.1:23");
        });
        assert_eq!(other.heads(), [""; 0]);
    });
}

#[test]
fn a_cells_own_servers_answer_at_its_own_addresses_and_hide_no_other() {
    on_own_machine(|| {
        let _outside = Server::at("11.0.0.1:3000", None);
        each_user(|sandbox| {
            let own =
                "localhost:3000 app.test:3000 a.localhost:3000 $(uname -n):3000 127.0.0.9:3000 ::1:3000";
            let line = format!(
                "mkdir -p site; printf owned >site/index.html; mkfifo /tmp/up
                python3 -um http.server -d site -b :: 3000 >/tmp/up & read -r _ </tmp/up
                {}; kill $!",
                dial(&format!("{own} public.test:3000 11.0.0.5:3000"))
            );
            let said = "owned owned owned owned owned owned hello refused";
            expect(sandbox, "--allow-net public.test", &line, said, "11.0.0.5:3000");
        });
    });
}

#[test]
fn the_machines_resolver_settings_do_not_matter_inside() {
    on_own_machine(|| {
        let _server = Server::at("11.0.0.1:22", None);
        let change = "echo 'search corp.test' >/run/resolv.conf; ln -sf /run/resolv.conf /etc/resolv.conf
            echo 'hosts: files' >/etc/nsswitch.conf; echo 11.0.0.1 short >>/etc/hosts";
        Command::new("sh").args(["-ec", change]).run().ok();
        each_user(|sandbox| {
            expect(
                sandbox,
                "--allow-net short",
                &dial("short:22 other:22 npm:22"),
                "hello unknown unknown",
                "other",
            );
        });
        // This takes the cell's own file off.
        let sandbox = Sandbox::new(None);
        sandbox.ctl("workspace create w . --allow-net short").ok();
        fs::write("/etc/new", "nameserver 10.0.0.53\n").unwrap();
        fs::rename("/etc/new", "/etc/resolv.conf").unwrap();
        expect(&sandbox, "-w w", &dial("short:22"), "hello", "");
    });
}

#[test]
fn only_queries_get_answers_and_no_other_datagram_leaves() {
    const SCRIPT: &str = r#"
import socket
own = socket.socket(type=socket.SOCK_DGRAM)
def ask(question):
    own.sendto(bytes([0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0]) + question, ("127.0.0.1", 53))
    answer = own.recv(512)
    return f"{answer[3] & 15}/{answer[7]}"
for junk in b"", b"short", b"\xff" * 2000:
    own.sendto(junk, ("127.0.0.1", 53))
name = b"\1A\4test\0"
print(*map(ask, [name + b"\0\1\0\1", name + b"\0\x1c\0\1", name + b"\0\x10\0\1", name, b"\xc0\x0c\0\1\0\1", b"\3a b\0\0\1\0\1"]))
first = socket.gethostbyname("a.test")
others = {socket.gethostbyname(f"n{n}.test") for n in range(4095)}
kept = socket.gethostbyname("a.test") == first
socket.gethostbyname("more.test")
print(first, len(others), kept, socket.gethostbyname("a.test") in others | {first})
try:
    own.sendto(b"x", ("11.0.0.1", 123))
except PermissionError:
    print("stopped")"#;
    on_own_machine(|| {
        let (sandbox, line) = (Sandbox::new(None), format!("python3 -Sc '{SCRIPT}'"));
        let said = "0/1 0/0 0/0 1/0 1/0 3/0\n198.19.0.1 4095 True False\nstopped";
        expect(&sandbox, "--allow-net *.test", &line, said, "");
    });
}

#[test]
fn a_denial_goes_to_its_own_command_until_it_is_granted() {
    on_own_machine(|| {
        let _server = Server::at("11.0.0.1:22", None);
        each_user(|sandbox| {
            sandbox.ctl("workspace create w .").ok();
            let until = |file| format!("until [ -e {file} ]; do sleep 0.01; done");
            let back = format!("{}; {}; touch done", until("started"), dial("public.test:22 11.0.0.2:22"));
            sandbox.ctl_sh("-w w --id back run --detach", &back).ok();
            let front = format!("{}; touch started; {}", dial("front.test:22"), until("done"));
            expect(sandbox, "-w w", &front, "unknown", "front.test");
            let lacked = || wanted(&sandbox.ctl("-w w --json wait back").json()["wait"]).join(" ");
            assert_eq!(lacked(), "public.test 11.0.0.2:22");

            sandbox.ctl("-w w --id it grant request --allow-net public.test:22 --why test --detach").ok();
            sandbox.ctl("-w w grant allow it").ok();
            assert_eq!(lacked(), "11.0.0.2:22");
            expect(sandbox, "-w w", &dial("public.test:22"), "hello", "");
            assert_has(&sandbox.ctl("-w w run curl -s a.test").ok(), &["`execctl -w w grant request"]);
        });
    });
}

#[test]
fn connections_count_against_the_cells_limit_until_they_close() {
    const SCRIPT: &str = r#"
import socket, sys
held = [socket.create_connection(("11.0.0.1", 80)) for _ in range(int(sys.argv[1]))]
one_more = lambda: socket.socket().connect_ex(("11.0.0.1", 80))
print(one_more())
held.clear()
while one_more():
    pass
print("again")"#;
    on_own_machine(|| {
        let (sandbox, _server) = (Sandbox::new(None), Server::at("11.0.0.1:80", None));
        let line = format!("python3 -Sc '{SCRIPT}' {}", sandbox.limit("network_connections"));
        expect(&sandbox, "--allow-net 11.0.0.1", &line, &format!("{}\nagain", libc::ECONNREFUSED), "");
    });
}

#[test]
fn a_connection_waits_while_a_person_is_asked_about_its_port() {
    on_own_machine(|| {
        let (sandbox, _server) = (Sandbox::new(None), Server::at("11.0.0.1:22", None));
        let mut person =
            Person::runs(&sandbox, "run --ask", &["sh", "-c", &dial("public.test:22 11.0.0.1:22")]);
        for (target, answer) in [("public.test:22", "y\r"), ("11.0.0.1:22", "n\r")] {
            person.sees(&format!("reach {target}? [y/N] "));
            person.types(answer);
        }
        person.sees("hello refused");
        assert_eq!(person.waits(), Some(0));
    });
}

#[test]
fn git_over_ssh_java_and_nodes_http_reach_an_allowed_name() {
    on_own_machine(|| {
        skip_unless!(installed("ssh") && installed("java") && installed("node"));
        let (sandbox, _server) = (Sandbox::new(None), Server::at("11.0.0.1:80", None));
        let (origin, at) = (sandbox.outside.mkdir("origin"), sandbox.outside.root.display());
        origin.git(&["init", "-q"]);
        origin.commit_file("f", "cloned\n");
        sandbox.outside.sh("for key in host work/key; do ssh-keygen -q -t ed25519 -N '' -f $key; done");
        let sshd = format!(
            "exec /usr/sbin/sshd -i -f /dev/null -h {at}/host -o AuthorizedKeysFile={at}/work/key.pub \
             -o StrictModes=no -o PermitUserRC=no -o SetEnv=HOME={at} -E {at}/log"
        );
        let listener = TcpListener::bind("11.0.0.1:22").unwrap();
        std::thread::spawn(move || {
            let (socket, _) = listener.accept().unwrap();
            let end = || OwnedFd::from(socket.try_clone().unwrap());
            Command::new("sh").args(["-c", &sshd]).stdin(end()).stdout(end()).status().unwrap();
        });
        let java = r#"class Get { public static void main(String[] args) throws Exception {
            java.net.URI.create(args[0]).toURL().openStream().transferTo(System.out); } }"#;
        sandbox.tree.write("Get.java", java);
        let line = format!(
            "ssh='ssh -F none -i key -o StrictHostKeyChecking=no'
            GIT_SSH_COMMAND=$ssh git clone -q root@public.test:{at}/origin it; cat it/f
            java Get.java http://public.test/
            node -e 'http.get(\"http://public.test/\", it => it.pipe(process.stdout))'"
        );
        expect(&sandbox, "--allow-net public.test", &line, "cloned\nhellohello", "");
    });
}

#[test]
fn without_nftables_there_is_only_the_proxy_and_hello_says_so() {
    use seccompiler::{SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, SeccompCondition, SeccompRule};
    on_own_machine(|| {
        let is = |arg, value: i32| SeccompCondition::new(arg, Dword, Eq, value as u64).unwrap();
        let netfilter = SeccompRule::new(vec![is(0, libc::AF_NETLINK), is(2, libc::NETLINK_NETFILTER)]);
        fail_system_call(libc::SYS_socket, vec![netfilter.unwrap()], libc::EPROTONOSUPPORT);
        let _server = Server::at("11.0.0.1:80", None);
        each_user(|sandbox| {
            assert_has(&sandbox.hello()["notes"].to_string(), &["follow the proxy variables", "nftables"]);
            let line =
                format!("curl -s public.test; curl -s --noproxy '*' 11.0.0.1; {}", dial("public.test:80"));
            expect(sandbox, "--allow-net public.test", &line, "hellounknown", "");
        });
    });
}
