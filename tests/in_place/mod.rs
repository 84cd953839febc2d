//! What is done in place, with no branch to review, and could count outside the cell.

mod hard_links;
mod left_behind;
mod sensitive;
mod settings;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use serde_json::{Value, json};

use crate::cell::{all_fail, as_owner, restart, sh_with, start, text};
use crate::harness::{Ran, Sandbox, assert_has, each_user, eventually, finish};

/// A client of `execctl mcp`.
pub(crate) struct Model {
    server: Child,
    answers: BufReader<ChildStdout>,
}

impl Model {
    fn start(sandbox: &Sandbox, flags: &[&str]) -> Self {
        Self::of(sandbox.program("execctl").args(flags))
    }

    pub fn of(execctl: &mut std::process::Command) -> Self {
        let mut server = execctl.arg("mcp").stdin(Stdio::piped()).spawn().unwrap();
        let mut model = Self { answers: BufReader::new(server.stdout.take().unwrap()), server };
        let client = json!({"name": "test", "version": "1"});
        model.ask(
            "initialize",
            json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}),
        );
        model.send(&json!({"jsonrpc": "2.0", "method": "notifications/initialized"}));
        model
    }

    fn send(&mut self, message: &Value) {
        writeln!(self.server.stdin.as_mut().unwrap(), "{message}").unwrap();
    }

    fn ask(&mut self, method: &str, params: Value) -> Value {
        self.send(&json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}));
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap()
    }

    pub fn call(&mut self, tool: &str, arguments: Value) -> String {
        let answer = self.ask("tools/call", json!({"name": tool, "arguments": arguments}));
        answer["result"]["content"][0]["text"].as_str().unwrap_or_else(|| panic!("{answer}")).into()
    }

    pub fn run(&mut self, command: &str) -> String {
        self.call("run", json!({"command": command}))
    }

    pub fn write(&mut self, path: &str) -> String {
        self.call("write", json!({"path": path, "content": "planted"}))
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        drop(self.server.stdin.take());
        let _ = self.server.wait();
    }
}

/// The paths in one list of a command's ending.
#[track_caller]
fn noted(sandbox: &Sandbox, flags: &[&str], list: &str, line: &str) -> String {
    let reply = sh_with(sandbox, &[flags, &["--json"]].concat(), line).json();
    assert!(reply["exec"]["ending"].is_object(), "{reply}");
    let paths = reply["exec"]["ending"][list].as_array().into_iter().flatten();
    paths.map(|it| it["path"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}
