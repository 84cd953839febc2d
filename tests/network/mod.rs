//! The proxy, and ports and sockets to and from a cell. Every server is the test's own, on loopback. A name under
//! `.test` is used only where it is refused before any lookup.

mod forward;
mod grants;
mod listeners;
mod lookups;
mod process;
mod proxy;
mod results;
mod rules;
mod server;
mod tools;

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use self::server::Server;
use crate::harness::{Ran, Sandbox, assert_has, each_user, eventually, skip};

/// Runs execctl with `words`, and then a shell line as its command.
fn sh(sandbox: &Sandbox, words: &str, line: &str) -> Ran {
    sandbox.execctl(&[&words.split_whitespace().collect::<Vec<_>>()[..], &["--", "sh", "-c", line]].concat())
}

fn ctl(sandbox: &Sandbox, words: &str) -> Ran {
    sandbox.execctl(&words.split_whitespace().collect::<Vec<_>>())
}

fn limit(sandbox: &Sandbox, name: &str) -> usize {
    let hello = sandbox.execctl_with(r#"{"hello": {}}"#, &["call"]).json();
    hello["hello"]["limits"][name].as_str().unwrap().parse().unwrap()
}

/// Sends bytes to the proxy as they are, and gives all that comes back.
fn raw(sandbox: &Sandbox, flags: &str, request: &str) -> String {
    const SEND: &str = "
import socket, sys
proxy = socket.create_connection(('127.0.0.1', 808))
proxy.sendall(sys.stdin.buffer.read())
try:
    while part := proxy.recv(65536):
        sys.stdout.buffer.write(part)
except ConnectionResetError:
    pass";
    let flags: Vec<_> = flags.split_whitespace().collect();
    sandbox.execctl_with(request, &[&flags[..], &["run", "--", "python3", "-c", SEND]].concat()).ok()
}

/// The rules that a result says to ask for.
fn wanted(result: &Value) -> Vec<&str> {
    let denied = result["denied"].as_array().into_iter().flatten();
    denied.map(|denial| denial["grant"]["allow_net"][0].as_str().unwrap()).collect()
}

/// execctl in the background, until this is dropped.
struct Background(Child);

impl Background {
    fn start<'a>(sandbox: &Sandbox, args: impl IntoIterator<Item = &'a str>) -> Self {
        Self(
            sandbox
                .program("execctl")
                .args(args)
                .stdin(Stdio::piped())
                .stderr(Stdio::inherit())
                .spawn()
                .unwrap(),
        )
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        BufReader::with_capacity(1, self.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    fn tell(&mut self, line: &str) {
        writeln!(self.0.stdin.as_mut().unwrap(), "{line}").unwrap();
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
