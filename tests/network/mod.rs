//! The proxy, and ports and sockets to and from a cell. Every server is the test's own, on loopback. A name under
//! `.test` is used only where it is refused before any lookup, or on a `machine` of the test's own.

mod direct;
mod forward;
mod grants;
mod listeners;
mod lookups;
pub mod machine;
mod process;
mod proxy;
mod results;
mod rules;
mod tools;
mod upstream;

use crate::harness::*;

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
        Self(sandbox.client().args(args).stderr(Stdio::inherit()).converse())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.end();
    }
}
