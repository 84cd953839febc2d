//! Each way to a secret's destination, and the servers that are not it.

use std::sync::{Arc, Mutex};

use super::*;
use crate::network::machine::on_own_machine;

#[test]
fn the_destination_gets_the_value_by_every_way_in() {
    each_user(|sandbox| {
        let server = Https::start();
        let at = server.address;
        let line = format!(
            "set -e; {CURL} $URL; {CURL} --noproxy '*' $URL; {CURL} --request-target $URL/ {at}
            {CURL} {at}; {CURL} -p {at}; {CURL} --noproxy '*' {at}"
        );
        assert_eq!(run_with(sandbox, &server, &line).ok(), "hello".repeat(6));
        assert_eq!(keys(&server), ["value"; 6].join(" "));

        let server = Https::at("127.0.0.1:0", |_, client| respond(client, "200 OK", "", "hello"));
        let line = format!("set -e; {CURL} $URL; {CURL} {}", server.address);
        assert_eq!(run_with(sandbox, &server, &line).ok(), "hellohello");
        assert_eq!(keys(&server), "value value");

        let at = format!("localhost:{}", server.address.port());
        let line =
            format!("set -e; {CURL} https://{at}; {CURL} --noproxy '' https://{at}; {CURL} http://{at}");
        assert_eq!(
            run_under(sandbox, &format!("--secret TOKEN@{at}"), &server, &line).ok(),
            "hello".repeat(3)
        );
        assert_eq!(keys(&server), "value value placeholder");
    });
}

#[test]
fn requests_share_one_connection_to_the_server() {
    let (sandbox, server) = (Sandbox::new(None), Https::start());
    run_with(&sandbox, &server, &format!("{CURL} $URL/a $URL/b; {CURL} {}/[1-2]", server.address)).ok();
    let heard = Vec::from_iter(server.take().iter().map(|it| format!("{} {}", it.connection, it.path())));
    assert_eq!(heard, ["0 /a", "0 /b", "1 /1", "1 /2"]);
}

#[test]
fn another_server_keeps_its_own_certificate_and_gets_the_placeholder() {
    let (sandbox, server, other) = (Sandbox::new(None), Https::start(), Https::start());
    let (flags, ca) = (
        format!("--secret TOKEN@{} --allow-net {}", server.address, other.address),
        Https::ca_in(&sandbox.tree),
    );
    let line =
        format!("set -e; {CURL} --cacert {ca:?} {0}; {CURL} {0}; {CURL} {1}", other.url(), other.address);
    assert_eq!(run_under(&sandbox, &flags, &server, &line).ok(), "hello".repeat(3));
    assert_eq!(keys(&other), ["placeholder"; 3].join(" "));
}

#[test]
fn a_server_that_fails_verification_gets_nothing() {
    let (sandbox, server) = (Sandbox::new(None), Https::start());
    let (mut execctl, at) = (holder(&sandbox), server.address);
    let line = format!(
        "{CURL} -ki https://{at}; {CURL} -ki --noproxy '*' https://{at}; {CURL} -i --request-target https://{at}/ {at}"
    );
    let said = execctl
        .env_remove("SSL_CERT_FILE")
        .words(&format!("--secret TOKEN@{at} run -- sh -c"))
        .arg(line)
        .run()
        .ok();
    assert_eq!(
        [
            said.matches("502 Bad Gateway").count(),
            said.matches("UnknownIssuer").count(),
            said.matches("SSL_CERT_FILE").count()
        ],
        [3; 3],
        "{said}"
    );
    assert_eq!(keys(&server), "");
}

#[test]
fn a_name_gets_it_only_over_tls_with_a_certificate_for_that_name() {
    on_own_machine(|| {
        let hello = |_: &Heard, client: &mut dyn Peer| respond(client, "200 OK", "", "hello");
        let (sandbox, server) = (Sandbox::new(None), Https::at("0.0.0.0:443", hello));
        let ways = |url| format!("{CURL} {url}; {CURL} -p {url}; {CURL} --noproxy '*' {url}");
        for (flags, url, heard) in [
            ("--secret TOKEN@public.test", "https://public.test", "value value value"),
            ("--secret TOKEN@public.test", "http://public.test:443", "placeholder placeholder placeholder"),
            // Without the proxy, this name leads to the cell's own loopback.
            (
                "--secret TOKEN@app.test --allow-net 127.0.0.1",
                "http://app.test:443",
                "placeholder placeholder",
            ),
            ("--secret TOKEN@11.0.0.1", "http://11.0.0.1:443", "placeholder placeholder placeholder"),
            ("--secret TOKEN@mixed.test", "https://mixed.test", ""),
        ] {
            run_under(&sandbox, flags, &server, &ways(url));
            assert_eq!(keys(&server), heard, "{flags} {url}");
        }
    });
}

/// A company's proxy that opens tunnels. Gives its URL, and all that clients sent through it.
fn company() -> (String, Arc<Mutex<Vec<u8>>>) {
    let (listener, seen) = (TcpListener::bind("127.0.0.3:0").unwrap(), Arc::<Mutex<Vec<u8>>>::default());
    let company = (format!("http://{}", listener.local_addr().unwrap()), seen.clone());
    let tunnel = move |mut client: TcpStream| -> std::io::Result<()> {
        let mut part = [0; 4096];
        let length = client.read(&mut part)?;
        seen.lock().unwrap().extend(&part[..length]);
        let head = String::from_utf8_lossy(&part[..length]).into_owned();
        let mut server = TcpStream::connect(head.split(' ').nth(1).unwrap_or_default())?;
        client.write_all(b"HTTP/1.1 200 Open\r\n\r\n")?;
        let (mut from, mut to) = (server.try_clone()?, client.try_clone()?);
        std::thread::spawn(move || std::io::copy(&mut from, &mut to));
        while let length @ 1.. = client.read(&mut part)? {
            seen.lock().unwrap().extend(&part[..length]);
            server.write_all(&part[..length])?;
        }
        Ok(())
    };
    std::thread::spawn(move || listener.incoming().flatten().for_each(|client| drop(tunnel(client))));
    company
}

#[test]
fn a_companys_proxy_carries_the_connection_and_never_sees_the_value() {
    let (sandbox, server, (url, seen)) = (Sandbox::new(None), Https::start(), company());
    let at = server.address;
    let mut execctl = holder(&sandbox);
    execctl.env("all_proxy", url).words(&format!("--secret TOKEN@{at} run -- sh -ec"));
    assert_eq!(
        execctl.arg(format!("{CURL} https://{at}; {CURL} {at}; {CURL} -p {at}")).run().ok(),
        "hello".repeat(3)
    );
    assert_eq!(keys(&server), "value value value");
    let seen = String::from_utf8_lossy(&seen.lock().unwrap()).into_owned();
    assert!(seen.starts_with(&format!("CONNECT {at}")) && !seen.contains(VALUE), "{seen}");
}

#[test]
fn what_is_not_http_passes_untouched() {
    let (sandbox, listener) = (Sandbox::new(None), TcpListener::bind("127.0.0.1:0").unwrap());
    let at = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for (mut client, greeting) in listener.incoming().flatten().zip(["220 hello\n", ""]) {
            client.write_all(greeting.as_bytes()).unwrap();
            std::io::copy(&mut &client, &mut &client).unwrap();
        }
    });
    let line = format!(
        "exec 3<>/dev/tcp/127.0.0.1/{0}; head -1 <&3; exec 3>&-; exec 3<>/dev/tcp/127.0.0.1/{0}; echo PING $TOKEN >&3; head -1 <&3",
        at.port()
    );
    let said = holder(&sandbox).words(&format!("--secret TOKEN@{at} run -- bash -c")).arg(line).run().ok();
    assert_has(&said, &["220 hello\nPING execd-", PLACEHOLDER]);
}

#[test]
fn a_new_network_process_has_the_same_ca() {
    let (sandbox, server) = (Sandbox::new(None), Https::start());
    let line = format!("{CURL} $0; echo; read _; {CURL} --retry 5 --retry-all-errors $0");
    let mut execctl = holder(&sandbox);
    execctl.words(&format!("--secret TOKEN@{} run -- sh -c", server.address)).args([line, server.url()]);
    let (child, _) = first_line(execctl.stdin(Stdio::piped()));
    let is_net =
        |pid: &u32| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| it == "execd-net\n");
    let pid = family(sandbox.host_pid().unwrap()).into_iter().find(is_net).unwrap();
    signal(pid, Signal::KILL);
    eventually("it has ended", || !is_alive(pid));
    assert_eq!((finish(child).ok(), keys(&server)), ("hello".into(), "value value".into()));
}
