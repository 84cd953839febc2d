//! Granted hosts, ports and sockets, against servers that the test starts on loopback.

use super::*;

fn server() -> u16 {
    Server::at("127.0.0.1:0", None).address.port()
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
        assert_eq!((agent.sh(&fetch), operator.describe().pid), ("hello".into(), pid));

        operator.call(rebuild("w")).unwrap();
        assert_eq!(agent.sh(&fetch), "hello");
        operator.call(revoke("r")).unwrap();
        assert!(!agent.succeeds(&fetch));
    });
}

#[test]
fn a_denial_carries_no_request_that_is_ruled_out_or_wider_than_its_host() {
    let mut host = Served::unstarted(None);
    host.outside.write("ceiling.toml", "allow_net = ['*.example.test']\n");
    host.start_with(host.serve().arg("--ceiling").arg(host.outside.path("ceiling.toml")));
    let ran =
        host.with_workspace().call(sh("curl -s http://a.example.test http://b.test http://all")).unwrap();
    let denied: Vec<_> = ran.denied.iter().map(|it| (&*it.code, it.grant.clone())).collect();
    assert_eq!(denied, [("needs_grant", Some(hosts("a.example.test:80"))), ("denied", None)]);
}

#[test]
fn a_port_and_a_socket_are_granted_and_revoked() {
    each_host(|host| {
        let (wire, port, socket) = (host.with_workspace(), server(), host.outside.path("agent"));
        Server::on_socket(&socket);
        host.outside.chmod("agent", 0o666);

        let fetches = [
            format!("curl -fsS http://127.0.0.1:{port}/"),
            "curl -fsS --noproxy '*' --unix-socket ../agent http://localhost/".into(),
        ];
        let works = || fetches.each_ref().map(|fetch| wire.succeeds(fetch));
        assert_eq!(works(), [false; 2]);
        wire.grant("r", Policy { allow_socket: vec![path_str(&socket)], ..ports(port) });
        wire.start_held(
            &format!("exec 5<> /dev/tcp/127.0.0.1/{port}"),
            r"printf '\r\n\r\n' >&5; tail -c 5 <&5",
        );
        assert_eq!(works(), [true; 2]);

        let held = wire.call(revoke("r")).unwrap().still_held;
        assert!(held.iter().any(|it| it.contains(&port.to_string())), "{held:?}");
        assert_eq!((works(), wire.finish_held()), ([false; 2], "hello".into()));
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
    wire.call(rebuild("w")).unwrap();
    assert!(fetch(taken));
}

#[test]
fn an_operator_can_allow_one_host_of_a_pattern() {
    let (_host, wire) = Served::ready();
    wire.ask("r", hosts("*.example.test"));
    refused(wire.call(allow_part("r", hosts("other.test"))), Code::InvalidRequest);
    wire.call(allow_part("r", hosts("a.example.test:443"))).unwrap();
    assert_eq!(wire.describe().policy, Some(hosts("a.example.test:443")));
    assert_eq!(wire.call(waiting(hosts("a.example.test:443"))).unwrap().state(), GrantState::Covered);
}
