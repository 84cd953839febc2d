//! The proxy's limits that are times, on a host whose clock moves only when the test moves it.

use super::times::make_clock;
use super::*;

/// After its first lines have set up `held`, it says whether that is open, and then waits for its end.
const WATCH: &str = r"
def turn():
    for _ in range(3):
        other = socket.create_connection(('127.0.0.1', 808))
        other.sendall(b'GET http://a.test/ HTTP/1.1\r\n\r\n')
        other.recv(12)
turn(); print('ready', flush=True); input()
turn(); print('ended' if select.select([held], [], [], 0)[0] else 'open', flush=True); input()
turn(); held.settimeout(30)
while held.recv(1000): pass
print('ended')";

/// Requires that the proxy ends a connection after this long, once `lines` have left it silent.
fn ends_after(milliseconds: i64, lines: impl Fn(&str) -> String) {
    skip_unless!(installed("python3"));
    let mut host = Served::unstarted(None);
    let (clock, [file, library]) =
        (make_clock(&host.outside), ["clock", "clock.so"].map(|it| host.outside.path(it)));
    host.start_with(host.serve().env("CLOCK", file).env("LD_PRELOAD", library));
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap().to_string();
    let connect = "import select, socket; held = socket.create_connection(('127.0.0.1', 808))";
    let script = format!("{connect}\n{}{WATCH}", lines(&address));
    let mut running =
        host.client().args(["--allow-net", &address, "run", "--", "python3", "-c", &script]).converse();

    let first = running.next_line();
    let later = [milliseconds - 1, milliseconds + 1].map(|now| {
        clock.write_all_at(&now.to_ne_bytes(), 0).unwrap();
        let _ = running.stdin.as_mut().unwrap().write_all(b"\n");
        running.next_line()
    });
    clock.write_all_at(&(-1i64).to_ne_bytes(), 0).unwrap();
    let ran = running.wait_with_output().unwrap();
    let all: Vec<_> = first.into_iter().chain(later.into_iter().flatten()).collect();
    assert_eq!(all, ["ready", "open", "ended"], "{ran:?}");
}

#[test]
fn a_request_has_a_minute_to_send_its_headers() {
    ends_after(60_000, |_| r"held.sendall(b'GET http://a.test/ HTTP/1.1\r\n')".into());
}

#[test]
fn a_half_closed_tunnel_may_be_silent_for_five_minutes() {
    ends_after(300_000, |server| {
        format!(
            r"held.sendall(b'CONNECT {server} HTTP/1.1\r\n\r\n'); held.recv(1000); held.shutdown(socket.SHUT_WR)"
        )
    });
}
