//! A server in a cell, on the machine's loopback.

use super::*;

fn serve(sandbox: &Sandbox, flags: &str, id: &str, bind: &str) {
    sandbox.ctl(&format!("{flags} --id {id} run --detach -- python3 -um http.server -b {bind} 3000")).ok();
    sandbox.ctl(&format!("{flags} wait {id} --for Serving")).ok();
}

fn fetch(address: &str) -> String {
    let (mut server, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    let _ = server.write_all(b"GET /page HTTP/1.0\r\n\r\n").and_then(|()| server.read_to_string(&mut answer));
    answer.split("\r\n\r\n").nth(1).unwrap_or_default().into()
}

#[test]
fn a_server_is_shown_for_as_long_as_forward_runs() {
    each_user(|sandbox| {
        sandbox.tree.write("page", "inside");
        let mut forward = Background::start(sandbox, ["forward", "3000:0"]);
        let address = forward.0.line();
        assert!(address.starts_with("127.0.0.1:"), "{address}");
        assert_eq!(fetch(&address), "");

        serve(sandbox, "", "first", "127.0.0.1");
        (0..20).for_each(|_| assert_eq!(fetch(&address), "inside"));
        sandbox.ctl("kill first").ok();
        if TcpListener::bind("[::1]:0").is_ok() {
            serve(sandbox, "", "second", "::1");
            assert_eq!(fetch(&address), "inside");
        } else {
            skip("this machine has no IPv6");
        }
        // It holds the cell, which a call with another policy would otherwise replace.
        sandbox.ctl("kill second");
        sandbox.ctl("--allow-net a.test run true").refused("busy");
        drop(forward);
        eventually("the port is free", || TcpListener::bind(&address).is_ok());
    });
}

#[test]
fn a_branch_has_its_own_ports() {
    let sandbox = Sandbox::new(None);
    sandbox.ctl("branch create b").ok();
    sandbox.ctl_sh("--branch b run", "printf branch > page").ok();
    serve(&sandbox, "--branch b", "server", "127.0.0.1");
    let mut forwards = [&["--branch", "b"][..], &[]]
        .map(|flags| Background::start(&sandbox, [flags, &["forward", "3000:0"]].concat()));
    assert_eq!(forwards.each_mut().map(|forward| fetch(&forward.0.line())), ["branch", ""]);
}

#[test]
fn a_forward_outlasts_a_restart_and_starts_nothing_itself() {
    let sandbox = Sandbox::new(None);
    sandbox.tree.write("page", "inside");
    sandbox.ctl("workspace create w .").ok();
    let mut forward = Background::start(&sandbox, ["-w", "w", "forward", "3000:0"]);
    let address = forward.0.line();
    sandbox.ctl("workspace stop w").ok();
    assert_eq!(fetch(&address), "");
    sandbox.ctl("workspace start w").ok();
    serve(&sandbox, "-w w", "server", "0.0.0.0");
    assert_eq!(fetch(&address), "inside");
}

#[test]
fn a_taken_port_the_proxys_and_an_agent_are_refused() {
    let host = Served::new();
    let (wire, taken) = (host.with_workspace(), TcpListener::bind("127.0.0.1:0").unwrap());
    let refusal =
        |port, host_port| wire.call(Forward { port, host_port, ..Forward::default() }).unwrap_err().code;
    assert_eq!(refusal(3000, taken.local_addr().unwrap().port().into()), "busy");
    for (port, host_port) in [(808, 0), (0, 0), (65_536 + 3000, 0), (3000, 65_536)] {
        assert_eq!(refusal(port, host_port), "invalid_request");
    }
    wire.call(Narrow { name: "w".into() }).unwrap();
    assert_eq!(refusal(3000, 0), "denied");
}
