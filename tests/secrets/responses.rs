//! What comes back from a secret's destination.

use std::sync::Mutex;
use std::sync::mpsc::channel;

use super::*;

/// Runs a shell line, and gives its stdout with `P` for the placeholder.
fn shown(server: &Https, line: &str) -> String {
    let said = run_with(&Sandbox::new(None), server, &format!("set -e; echo $TOKEN; {line}")).ok();
    let (placeholder, said) = said.split_once('\n').unwrap();
    said.replace(placeholder, "P")
}

#[test]
fn an_echo_shows_the_placeholder() {
    let server = Https::at("127.0.0.2:0", |heard, client| {
        let key = heard.header("x-key");
        let spelled =
            [key.replace('/', r"\/"), key.replace('/', "%2F").replace('+', "%2B"), key.to_lowercase()];
        let body = format!("{key} {} {}", spelled.join(" "), heard.header("authorization"));
        respond(client, &format!("200 {key}"), &format!("X-Echo: <{key}>\r\n"), body)
    });
    let said = shown(
        &server,
        &format!("{CURL} --compressed -i -u me:$TOKEN $URL; echo; printf me:$TOKEN | base64 -w0"),
    );
    let (response, token) = said.rsplit_once('\n').unwrap();
    assert_has(response, &["200 P\r\n", "X-Echo: <P>\r\n", "Content-Length: "]);
    assert!(response.ends_with(&format!("\r\n\r\nP P P P Basic {token}")), "{response}");
    assert_eq!(server.take_header("accept-encoding"), ["identity"]);
}

#[test]
fn what_the_server_kept_of_an_earlier_request_shows_the_placeholder_too() {
    let kept = Mutex::new(String::new());
    let server = Https::at("127.0.0.2:0", move |heard, client| {
        let mut kept = kept.lock().unwrap();
        let body = if heard.path() == "/log" { kept.clone() } else { String::new() };
        *kept += &format!("{} {}\n", heard.header("x-key"), heard.header("authorization"));
        respond(client, "200 OK", "", body)
    });
    let said =
        shown(&server, &format!("for me in a ab abc; do {CURL} -u $me:$TOKEN $URL; done; curl -sS $URL/log"));
    assert_eq!(said, "P Basic YTpPk=\nP Basic YWI6P\nP Basic YWJjOmPQ==\n");
}

#[test]
fn a_large_body_is_whole_and_head_keeps_its_length() {
    let filler = "x".repeat(100_003);
    let body = [&*filler; 12].join(VALUE);
    let length = format!("Content-Length: {}\r\n", body.len());
    let head = format!("HTTP/1.1 200 OK\r\n{length}\r\n");
    let server = Https::at("127.0.0.2:0", move |heard, client| {
        client.write_all(head.as_bytes())?;
        match heard.path() {
            "/head" => Ok(()),
            "/cut" => {
                client.write_all(&body.as_bytes()[1..]).and(client.flush()).and(Err(Errno::PIPE.into()))
            }
            _ => client.write_all(body.as_bytes()),
        }
    });
    assert!(shown(&server, &format!("{CURL} $URL")) == [&*filler; 12].join("P"));
    assert_has(
        &shown(&server, &format!("{CURL} -I $URL/head; {CURL} -o /dev/null $URL/cut || echo cut")),
        &[&length, "cut"],
    );
}

#[test]
fn a_stream_is_not_delayed_and_a_value_is_found_across_its_chunks() {
    let (go_on, waiting) = channel();
    let waiting = Mutex::new(waiting);
    let server = Https::at("127.0.0.2:0", move |_, client| {
        client.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")?;
        let (start, end) = VALUE.split_at(9);
        for chunk in ["data: 1\n".into(), format!("data: 2\n{start}"), format!("{end}\n{start}")] {
            write!(client, "{:x}\r\n{chunk}\r\n", chunk.len()).and(client.flush())?;
            waiting.lock().unwrap().recv().unwrap();
        }
        client.write_all(b"0\r\n\r\n")
    });
    let sandbox = Sandbox::new(None);
    let mut execctl = holder(&sandbox);
    execctl.words(&format!("--secret TOKEN@{} run -- sh -c", server.address));
    let mut child = execctl.arg(format!("{CURL} -N {}", server.url())).converse();
    for ending in ["data: 1", "data: 2", PLACEHOLDER] {
        assert!(child.line().ends_with(ending));
        go_on.send(()).unwrap();
    }
    assert_eq!(finish(child).ok(), VALUE[..9]);
}

#[test]
fn the_chunks_of_a_stream_do_not_tell_a_good_guess_from_a_bad_one() {
    let server = Https::at("127.0.0.2:0", |heard, client| {
        let chunk = format!("guess {}", heard.header("x-guess"));
        write!(
            client,
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{:x}\r\n{chunk}\r\n0\r\n\r\n",
            chunk.len()
        )
    });
    let chunks =
        |guess| shown(&server, &format!("curl -sS --raw -H 'X-Guess: {guess}' $URL")).replace(guess, "G");
    assert_eq!(chunks("made-up"), chunks("made-ux"));
}

#[test]
fn a_server_may_close_after_each_response_or_to_end_one() {
    let server = Https::at("127.0.0.2:0", |heard, client| {
        write!(client, "HTTP/1.0 200 OK\r\n\r\n{} made", heard.header("x-key"))?;
        client.flush().and(Err(Errno::PIPE.into()))
    });
    assert_eq!(shown(&server, &format!("{CURL} $URL/[1-2]")), "P madeP made");
}

#[test]
fn a_compressed_response_to_the_secret_is_withheld() {
    let server = Https::at("127.0.0.2:0", |heard, client| match heard.path() {
        "/content" => respond(client, "200 OK", "Content-Encoding: gzip\r\n", "packed"),
        _ => client.write_all(
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n6\r\npacked\r\n0\r\n\r\n",
        ),
    });
    let said = shown(&server, &format!("{CURL} -i $URL/content $URL/transfer"));
    assert_eq!(
        [said.matches("502 Bad Gateway").count(), said.matches("it is compressed").count()],
        [2, 2],
        "{said}"
    );
    assert_eq!(shown(&server, "curl -sS $URL/content"), "packed");
}

#[test]
fn a_websocket_passes_through_and_its_echo_shows_the_placeholder() {
    const CLIENT: &str = r#"
import os, socket, ssl
host, port = os.environ["URL"][8:].split(":")
server = ssl.create_default_context().wrap_socket(socket.create_connection((host, port)), server_hostname=host)
server.sendall(f"""GET / HTTP/1.1\r\nHost: {host}:{port}\r\nConnection: Upgrade\r\nUpgrade: websocket\r
Sec-WebSocket-Extensions: permessage-deflate\r\nX-Key: {os.environ["TOKEN"]}\r\n\r\n""".encode())
frames = server.makefile("rb")
head = b"".join(iter(frames.readline, b"\r\n")).lower()
assert b" 101 " in head and b"upgrade: websocket" in head and b"connection: upgrade" in head, head
server.sendall(b"\x81\x82\0\0\0\0hi")
message = b""
while start := frames.read(2):
    first, length = start
    if length > 125:
        length = int.from_bytes(frames.read(2 if length == 126 else 8), "big")
    if first == 0x89:
        print("ping", frames.read(length).decode())
        continue
    assert (first & 15 == 0) == bool(message), first
    message += frames.read(length)
    if first & 128:
        print(message.count(b"!"), message.replace(b"!", b"").decode())
        if len(message) > 9999:
            server.sendall(b"\x81\x80\0\0\0\0")
        message = b""
"#;
    skip_unless!(installed("python3"));
    let server = Https::at("127.0.0.2:0", |_, client| {
        client.write_all(b"HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")?;
        let mut got = [0; 8];
        client.flush().and_then(|()| client.read_exact(&mut got))?;
        let (large, (start, end)) = ("!".repeat((256 << 10) - 5) + VALUE, VALUE.split_at(9));
        let got = str::from_utf8(&got[6..]).unwrap();
        let medium = "!".repeat(100) + VALUE;
        // The last is compressed, which ends the connection.
        for (first, payload) in [
            (0x81, got),
            (1, &format!("<{start}")),
            (0x89, VALUE),
            (0x80, end),
            (0x81, &medium),
            (0x82, &large),
            (0xc1, "zip"),
        ] {
            let length = match payload.len() as u64 {
                short @ ..126 => vec![short as u8],
                long => [&[127][..], &long.to_be_bytes()].concat(),
            };
            client.write_all(&[&[first][..], &length, payload.as_bytes()].concat())?;
            if first == 0x82 {
                client.flush().and_then(|()| client.read_exact(&mut [0; 6]))?;
            }
        }
        client.flush().and(Err(Errno::PIPE.into()))
    });
    assert_eq!(shown(&server, &format!("python3 -c '{CLIENT}'")), "0 hi\nping P\n0 <P\n100 P\n262139 P\n");
    let heard = server.take().remove(0);
    assert_eq!(
        [heard.header("x-key"), heard.header("upgrade"), heard.header("sec-websocket-extensions")],
        [VALUE, "websocket", ""]
    );
}
