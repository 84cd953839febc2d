//! Hosts, ports and sockets that are granted to a live cell, taken away again, and asked for at a terminal.

use super::listeners::{hear, uid_of, uid_teller};
use super::*;

const QUESTION: &str = "? [y/N] ";

fn grant(sandbox: &Sandbox, id: &str, flags: &str) -> Ran {
    sandbox.ctl(&format!("--id {id} grant request {flags} --why test --detach")).ok();
    sandbox.ctl(&format!("grant allow {id}"))
}

/// One command that stays up, and runs each line that it is told.
fn shell(sandbox: &Sandbox, flags: &str) -> impl FnMut(&str) -> String + use<> {
    let script = r#"while read -r line; do echo "$(eval "$line" 2>/dev/null)"; done"#;
    let mut shell = Background::start(sandbox, flags.split_whitespace().chain(["run", "sh", "-c", script]));
    move |line| {
        shell.0.tell(line);
        shell.0.line()
    }
}

#[test]
fn a_grant_and_its_revoke_reach_running_commands_in_branches_too() {
    let (server, database) = (Server::start(), Server::at("127.0.0.1:0", None));
    let port = database.address.port();
    each_user(|sandbox| {
        let socket = uid_teller(sandbox, "agent");
        sandbox.ctl("branch create b").ok();
        let mut shells = ["", "--branch b"].map(|flags| shell(sandbox, flags));
        let line =
            format!("curl -fs http://{}/; curl -s localhost:{port}; {}", server.address, hear(&socket));
        let mut all_say = |said: &str| shells.iter_mut().for_each(|shell| assert_eq!(shell(&line), said));
        all_say("");
        for id in ["first", "again"] {
            let flags =
                format!("{} --allow-port {port} --allow-socket {}", server.allowed(), socket.display());
            grant(sandbox, id, &flags).ok();
            all_say(&format!("hellohello{}", uid_of(sandbox)));
            sandbox.ctl(&format!("grant revoke {id}")).ok();
            all_say("");
        }
    });
}

#[test]
fn a_revoke_says_which_connections_stay_open() {
    let (sandbox, server) = (Sandbox::new(None), Server::start());
    grant(&sandbox, "it", &server.allowed()).ok();
    let script = "
import socket, sys
proxy = socket.create_connection(('127.0.0.1', 808))
proxy.sendall(b'CONNECT %s HTTP/1.1\\r\\n\\r\\n' % sys.argv[1].encode())
print(proxy.recv(999)[9:12].decode(), flush=True)
input()
proxy.sendall(b'GET / HTTP/1.0\\r\\n\\r\\n')
print(proxy.makefile().read()[-5:])";
    let mut holder =
        Background::start(&sandbox, ["run", "python3", "-c", script, &server.address.to_string()]);
    assert_eq!(holder.0.line(), "200");
    let held = format!("1 connection to {} stays open until either end closes it.", server.address);
    assert_eq!(sandbox.ctl("--json grant revoke it").json()["revoke_grant"]["still_held"], json!([held]));
    holder.0.tell("");
    assert_eq!(holder.0.line(), "hello");
}

#[test]
fn a_port_that_a_command_has_taken_holds_up_no_other_grant() {
    let sandbox = Sandbox::new(None);
    let [taken, free] = [(); 2].map(|()| Server::at("127.0.0.1:0", None).address.port());
    sandbox.ctl_sh("--id server run --detach", &format!("python3 -um http.server -b 127.0.0.1 {taken}")).ok();
    sandbox.ctl("wait server --for Serving").ok();
    grant(&sandbox, "free", &format!("--allow-port {free}")).ok();
    assert_has(&grant(&sandbox, "taken", &format!("--allow-port {taken}")).stderr, &["listens on port"]);
    assert_eq!(sandbox.sh(&format!("curl -sS 127.0.0.1:{free}")).ok(), "hello");
}

#[test]
fn a_yes_lets_the_waiting_connections_go_on_and_lasts() {
    let server = Server::start();
    let fetch = format!("curl -fsS http://{}/", server.address);
    for words in ["run --ask", "run --ask --tty", "run --ask --dry-run"] {
        let sandbox = Sandbox::new(None);
        let line = format!("{fetch} > a & {fetch} > b; wait; cat a b; read -r typed; echo \"<$typed>\"");
        let mut person = Person::runs(&sandbox, words, &["sh", "-c", &line]);
        person.sees(&format!("reach {}{QUESTION}", server.address));
        person.types("y\r");
        person.sees("hellohello");
        person.types("later\r");
        assert_eq!((person.waits(), person.seen.matches(QUESTION).count()), (Some(0), 1), "{}", person.seen);
        assert_has(&person.seen, &["<later>", "grant revoke"]);
        assert_eq!(sandbox.sh(&fetch).ok(), "hello");
    }
}

#[test]
fn a_no_is_a_denial_and_is_not_asked_again() {
    let sandbox = Sandbox::new(None);
    let mut person = Person::runs(&sandbox, "run --ask", &["curl", "-sf", "http://a.test/[1-2]"]);
    person.sees(QUESTION);
    person.types("\r");
    assert_eq!((person.waits(), person.seen.matches(QUESTION).count()), (Some(22), 1), "{}", person.seen);
    assert_has(
        &person.seen,
        &["error[needs_grant]: the workspace's policy does not allow a.test:80", "and run it again"],
    );
}

#[test]
fn a_question_ends_with_its_command_and_none_is_put_without_a_terminal() {
    let sandbox = Sandbox::new(None);
    let line = "curl -s http://a.test & until [ -e go ]; do sleep 0.01; done; echo last words";
    let mut person = Person::runs(&sandbox, "run --ask", &["sh", "-c", line]);
    person.sees(QUESTION);
    sandbox.tree.write("go", "");
    assert_eq!(person.waits(), Some(0));
    assert_has(&person.seen, &["last words"]);
    assert_eq!(
        wanted(&sandbox.ctl_sh("--json run --ask", "curl -s http://b.test").json()["exec"]),
        ["b.test:80"]
    );
    eventually("the request is closed", || sandbox.ctl("grant list").ok().is_empty());
}

#[test]
fn a_question_does_not_outlast_a_caller_that_is_killed() {
    let sandbox = Sandbox::new(None);
    let mut person = Person::runs(&sandbox, "run --ask", &["curl", "-s", "http://a.test"]);
    person.sees(QUESTION);
    assert_has(&sandbox.ctl("grant list").ok(), &["a.test:80"]);
    person.execctl.kill().unwrap();
    person.waits();
    eventually("the request is closed", || sandbox.ctl("grant list").ok().is_empty());
}

#[test]
fn servers_that_are_wanted_at_once_are_each_asked_about_up_to_the_limit() {
    let sandbox = Sandbox::new(None);
    let most = sandbox.limit("questions");
    let line = format!(
        "curl -sZ --parallel-immediate --parallel-max 99 'http://a.test:[1-{}]' > out 2>&1",
        most + 1
    );
    let mut person = Person::runs(&sandbox, "run --ask", &["sh", "-c", &line]);
    for _ in 0..most {
        person.sees(QUESTION);
        person.seen.clear();
        person.types("n\r");
    }
    assert_eq!(person.waits(), Some(0));
    assert!(!person.seen.contains(QUESTION), "{}", person.seen);
}
