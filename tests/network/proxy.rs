//! What the proxy passes on, and what it refuses.

use super::*;

fn get(url: &str) -> String {
    format!("GET {url} HTTP/1.1\r\nConnection: close\r\n\r\n")
}

#[test]
fn an_allowed_server_is_reached_plainly_and_by_tunnel_with_every_byte() {
    let server = Server::start();
    each_user(|sandbox| {
        let url = format!("http://{}/", server.address);
        let line = format!(
            "head -c 3000000 /dev/urandom > sent
            for how in --no-proxytunnel --proxytunnel; do
                curl -fsS $how -H Expect: --data-binary @sent {url} | cmp - sent && curl -fsS $how {url} || exit
            done"
        );
        let ran = sandbox.ctl_sh(&format!("{} run", server.allowed()), &line);
        assert_eq!((&*ran.ok(), &*ran.stderr), ("hellohello", ""));
    });
}

#[test]
fn with_no_policy_a_denial_names_the_host_and_the_next_move() {
    each_user(|sandbox| {
        let ran = sandbox.sh("curl -si http://Blocked.test/secret; curl -si https://blocked.test/");
        assert_has(
            &ran.text(),
            &[
                "HTTP/1.1 403 Forbidden",
                "error[needs_grant]: the workspace's policy does not allow blocked.test:80\n",
                "`execctl grant request --allow-net blocked.test:80 --why TEXT`",
                "403 Forbidden: needs_grant --allow-net blocked.test:443\r\n",
            ],
        );
        assert_has(
            &ran.stderr,
            &[
                "error[needs_grant]: the workspace's policy does not allow blocked.test:443\n",
                "next: Pass --allow-net blocked.test:80 --allow-net blocked.test:443, and run it again.\n",
            ],
        );
        sandbox.ctl("workspace create w .").ok();
        let named = sandbox.ctl("-w w run curl -s https://blocked.test/").stderr;
        assert_has(&named, &["`execctl -w w grant request --allow-net blocked.test:443 --why TEXT`"]);
    });
}

#[test]
fn loopback_is_reached_only_by_a_rule_that_names_its_address() {
    let (sandbox, server) = (Sandbox::new(None), Server::at("127.0.0.1:0", None));
    let port = server.address.port();
    let wide = format!("--allow-net all --allow-net localhost --allow-net 127.0.0.1:{}", port - 1);
    for host in
        ["127.0.0.1", "localhost", "LOCALHOST", "[::ffff:127.0.0.1]", "[::ffff:7f00:1]", "a@127.0.0.1"]
    {
        let answer = raw(&sandbox, &wide, &get(&format!("http://{host}:{port}/")));
        assert_has(&answer, &["HTTP/1.1 403", &format!("--allow-net 127.0.0.1:{port} ")]);
    }
    for host in ["127.1", "0x7f.0.0.1", "0177.0.0.1", "2130706433"] {
        assert_has(&raw(&sandbox, &wide, &get(&format!("http://{host}:{port}/"))), &["HTTP/1.1 400"]);
    }
    assert_has(
        &raw(&sandbox, &wide, &format!("CONNECT localhost:{port} HTTP/1.1\r\n\r\n")),
        &["HTTP/1.1 403"],
    );
    let by_name = get(&format!("http://localhost:{port}/"));
    assert_has(&raw(&sandbox, &server.allowed(), &by_name), &[&format!("--allow-net localhost:{port} ")]);
    assert_eq!(server.heads(), [""; 0]);

    let both = format!("{} --allow-net localhost", server.allowed());
    assert!(raw(&sandbox, &both, &by_name).ends_with("hello"));
}

#[test]
fn each_request_on_a_connection_is_checked_and_asks_for_the_site_that_was() {
    let (sandbox, allowed, other) = (Sandbox::new(None), Server::start(), Server::start());
    let first = format!(
        "GET http://user:word@{}?q=1 HTTP/1.1\r\nHost: other.test\r\nProxy-Authorization: x\r\nConnection: X-Hop\r\n\
        X-Hop: 1\r\nX-Kept: 1\r\n\r\n",
        allowed.address
    );
    let answers = raw(&sandbox, &allowed.allowed(), &(first + &get(&format!("http://{}/", other.address))));
    assert_has(&answers, &["HTTP/1.1 200 OK", "helloHTTP/1.1 403"]);
    let mut head: Vec<_> = allowed.heads().concat().lines().map(String::from).collect();
    head.sort();
    assert_eq!(head, ["", "GET /?q=1 HTTP/1.1", &format!("Host: {}", allowed.address), "X-Kept: 1"]);
    assert_eq!(other.heads(), [""; 0]);
}

#[test]
fn a_tunnel_keeps_bytes_that_came_with_its_request() {
    let (sandbox, server) = (Sandbox::new(None), Server::start());
    let request = format!("CONNECT {} HTTP/1.0\r\n\r\n{}", server.address, get("/"));
    assert!(raw(&sandbox, &server.allowed(), &request).ends_with("hello"));
}

#[test]
fn a_client_that_has_finished_sending_gets_its_answer() {
    let (sandbox, server) = (Sandbox::new(None), Server::start());
    let script = "
import socket, sys
proxy = socket.create_connection(('127.0.0.1', 808))
proxy.sendall(sys.argv[1].encode())
proxy.shutdown(socket.SHUT_WR)
print(proxy.makefile().read())";
    let address = server.address;
    for (request, answer) in [
        (format!("GET http://{address}/ HTTP/1.1\r\n\r\n"), "hello"),
        (format!("CONNECT {address} HTTP/1.1\r\n\r\n{}", get("/")), "hello"),
        (get("http://a.test/"), "needs_grant"),
    ] {
        let ran = sandbox
            .client()
            .words(&server.allowed())
            .args(["run", "--", "python3", "-c", script, &request])
            .run();
        assert_has(&ran.ok(), &[answer]);
    }
}

#[test]
fn what_is_no_proxy_request_and_a_server_that_is_down_are_explained() {
    let sandbox = Sandbox::new(None);
    for request in
        [&get("/"), &get("ftp://a.test/"), &get("http://a.test:0/"), "CONNECT a.test HTTP/1.1\r\n\r\n"]
    {
        assert_has(&raw(&sandbox, "", request), &["HTTP/1.1 400", "next: Send CONNECT"]);
    }
    assert_has(&raw(&sandbox, "", "\u{16}\u{3}\u{1}\r\n\r\n"), &["HTTP/1.1 400"]);
    // Bound, so that it is nobody else's, and not listening.
    let down = tokio::net::TcpSocket::new_v4().unwrap();
    down.bind(([127, 0, 0, 2], 0).into()).unwrap();
    let down = down.local_addr().unwrap();
    let answer = raw(&sandbox, &format!("--allow-net {down}"), &get(&format!("http://{down}/")));
    assert_has(&answer, &["HTTP/1.1 502", &format!("allows {down}"), "refused"]);
}

#[test]
fn headers_and_connections_are_bounded() {
    let sandbox = Sandbox::new(None);

    let head = |size: usize| {
        let start = "GET http://a.test/ HTTP/1.1\r\nX: ";
        format!("{start}{}\r\n\r\n", "x".repeat(size - start.len() - 4))
    };
    assert_has(&raw(&sandbox, "", &head(sandbox.limit("proxy_header_bytes"))), &["HTTP/1.1 403"]);
    assert_has(&raw(&sandbox, "", &head(sandbox.limit("proxy_header_bytes") + 1)), &["HTTP/1.1 431"]);

    let script = "
import socket, sys
def status(proxy):
    proxy.sendall(b'GET http://a.test/ HTTP/1.1\\r\\n\\r\\n')
    return proxy.recv(12)[9:].decode()
connect = lambda: socket.create_connection(('127.0.0.1', 808))
held = [connect() for _ in range(int(sys.argv[1]))]
print(connect().recv(12)[9:].decode(), status(held.pop()))
held.clear()
while status(connect()) != '403':
    pass";
    let most = sandbox.limit("network_connections").to_string();
    sandbox.restart();
    assert_eq!(sandbox.execctl(&["run", "--", "python3", "-c", script, &most]).ok(), "503 403\n");
}

#[test]
fn a_policy_is_checked_and_shown_as_it_is_in_force() {
    let sandbox = Sandbox::new(None);
    let run = |flags: &str| sandbox.ctl(&format!("{flags} run true"));
    assert_has(run("--allow-net https://a.test").refused("invalid_request"), &["no scheme"]);
    let many = |flag: &str, count| (1..=count).map(|n| format!("{flag}{n} ")).collect::<String>();
    for (flag, most) in [("--allow-net a.test:", 256), ("--allow-port ", 32)] {
        run(&many(flag, most)).ok();
        run(&many(flag, most + 1)).refused("too_large");
    }
    let other = Sandbox::new(None);
    let made =
        other.ctl("--json workspace create w . --no-start --allow-net Pip --allow-net *.A.test").json();
    let shown = json!(["*.a.test", "files.pythonhosted.org:443", "pypi.org:443"]);
    assert_eq!(made["create"]["policy"]["allow_net"], shown);
}

#[test]
fn a_branch_has_its_workspaces_rules() {
    let server = Server::start();
    each_user(|sandbox| {
        let line = format!("curl -fsS http://{}/; curl -s http://blocked.test/ >&2", server.address);
        let ran = sandbox.ctl_sh(&format!("{} run --dry-run", server.allowed()), &line);
        assert_eq!(ran.ok(), "hello");
        assert_has(
            &ran.stderr,
            &["error[needs_grant]: the workspace's policy does not allow blocked.test:80"],
        );
    });
}
