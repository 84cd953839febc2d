//! Granted hosts, ports and sockets, against servers that the test starts on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixListener;

use super::*;

/// Answers each HTTP request with `served`.
fn serve<S: Read + Write + Send + 'static>(accept: impl Fn() -> S + Send + 'static) {
    std::thread::spawn(move || {
        loop {
            let mut stream = accept();
            std::thread::spawn(move || {
                BufReader::new(&mut stream).lines().map_while(std::io::Result::ok).find(String::is_empty);
                let _ = stream.write_all(b"HTTP/1.0 200 OK\r\nContent-Length: 6\r\n\r\nserved");
            });
        }
    });
}

fn server() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    serve(move || listener.accept().unwrap().0);
    port
}

fn ports(port: u16) -> Policy {
    Policy { allow_port: vec![port.into()], ..Policy::default() }
}

#[test]
fn a_denied_host_is_asked_for_as_the_denial_says_and_then_reached() {
    each_host(|host| {
        let (operator, agent) = (host.with_workspace(), agent(host));
        let fetch = format!("curl -fsS --noproxy '' http://127.0.0.1:{}/", server());
        let (pid, denied) = (operator.describe().pid, agent.call(sh(&fetch)).unwrap());
        assert_eq!(denied.denied[0].code, "needs_grant");
        agent.ask("r", denied.denied[0].grant.clone().unwrap());
        assert!(!agent.succeeds(&fetch));
        operator.call(allow("r")).unwrap();
        assert_eq!((agent.sh(&fetch), operator.describe().pid), ("served".into(), pid));

        operator.call(Rebuild { name: "w".into(), ..Rebuild::default() }).unwrap();
        assert_eq!(agent.sh(&fetch), "served");
        operator.call(revoke("r")).unwrap();
        assert!(!agent.succeeds(&fetch));
    });
}

#[test]
fn a_denial_carries_no_request_that_is_ruled_out_or_wider_than_its_host() {
    let mut host = Served::unstarted(None);
    host.outside.write("ceiling.toml", "allow_net = ['*.example.test']\n");
    let mut serve = host.serve();
    serve.arg("--ceiling").arg(host.outside.path("ceiling.toml"));
    host.start_with(serve);
    let ran =
        host.with_workspace().call(sh("curl -s http://a.example.test http://b.test http://all")).unwrap();
    let denied: Vec<_> = ran.denied.iter().map(|it| (&*it.code, it.grant.clone())).collect();
    assert_eq!(denied, [("needs_grant", Some(hosts("a.example.test:80"))), ("denied", None)]);
}

#[test]
fn a_port_and_a_socket_are_granted_and_revoked() {
    each_host(|host| {
        let (wire, port, socket) = (host.with_workspace(), server(), host.outside.path("agent"));
        let listener = UnixListener::bind(&socket).unwrap();
        host.outside.chmod("agent", 0o666);
        serve(move || listener.accept().unwrap().0);
        let fetches = [
            format!("curl -fsS http://127.0.0.1:{port}/"),
            "curl -fsS --noproxy '*' --unix-socket ../agent http://localhost/".into(),
        ];
        let works = || fetches.each_ref().map(|fetch| wire.succeeds(fetch));
        assert_eq!(works(), [false; 2]);
        wire.grant("r", Policy { allow_socket: vec![spelled(&socket)], ..ports(port) });
        wire.start_held(&format!("exec 5<> /dev/tcp/127.0.0.1/{port}"), r"printf '\r\n' >&5; tail -c 6 <&5");
        assert_eq!(works(), [true; 2]);

        let held = wire.call(revoke("r")).unwrap().still_held;
        assert!(held.iter().any(|it| it.contains(&port.to_string())), "{held:?}");
        assert_eq!((works(), wire.finish_held()), ([false; 2], "served".into()));
    });
}

#[test]
fn a_port_that_a_command_has_taken_holds_up_no_other_grant() {
    let host = Served::new();
    let (wire, taken, free) = (host.with_workspace(), server(), server());
    let listen = format!(
        "import socket, time; s = socket.create_server(('127.0.0.1', {taken})); open('up', 'w'); time.sleep(600)"
    );
    wire.call(Exec { detach: true, ..sh(&format!("python3 -c \"{listen}\"")) }).unwrap();
    eventually("it listens", || host.tree.has("up"));
    wire.ask("taken", ports(taken));
    let lacking = wire.call_as("yes", allow("taken")).unwrap_err();
    assert_eq!(lacking.effect(), Effect::Applied);
    assert_eq!(wire.call_as("yes", allow("taken")), Err(lacking));

    let fetch = |port| wire.succeeds(&format!("curl -fsS http://127.0.0.1:{port}/"));
    wire.grant("free", ports(free));
    assert!(fetch(free));
    wire.call(revoke("free")).unwrap();
    assert!(!fetch(free));
    wire.call(Rebuild { name: "w".into(), ..Rebuild::default() }).unwrap();
    assert!(fetch(taken));
}

#[test]
fn an_operator_can_allow_one_host_of_a_pattern() {
    let host = Served::new();
    let wire = host.with_workspace();
    wire.ask("r", hosts("*.example.test"));
    refused(wire.call(allow_part("r", hosts("other.test"))), Code::InvalidRequest);
    wire.call(allow_part("r", hosts("a.example.test:443"))).unwrap();
    assert_eq!(wire.describe().policy, Some(hosts("a.example.test:443")));
    assert_eq!(wire.call(waiting(hosts("a.example.test:443"))).unwrap().state(), GrantState::Covered);
}
