//! Codex's exec-server.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use serde_json::{Value, json};

use super::json_rpc::JsonRpc;
use super::{Server, command};
use crate::harness::Tree;
use crate::measure::installed;
use crate::setup::SMALL;

pub struct Codex {
    server: JsonRpc,
    root: String,
    sandbox: Value,
}

impl Codex {
    /// The real program, if `codex` is npm's wrapper around it.
    pub fn program() -> Option<PathBuf> {
        let found = installed("codex")?.canonicalize().ok()?;
        let real = found
            .ancestors()
            .nth(3)
            .map(|it| it.join("codex-linux-x64/vendor/x86_64-unknown-linux-musl/bin/codex"));
        real.filter(|it| it.exists()).or(Some(found))
    }

    pub fn start(tree: &Tree, home: &Tree, sandboxed: bool) -> Option<Self> {
        let mut server =
            JsonRpc::start(command(Self::program()?, tree, home).args(["exec-server", "--listen", "stdio"]));
        server.call("initialize", json!({"clientName": "bench"}));
        server.send(json!({"method": "initialized", "params": {}}));
        let root = format!("file://{}", tree.root.display());
        let entries = json!([
            {"path": {"type": "special", "value": {"kind": "root"}}, "access": "read"},
            {"path": {"type": "path", "path": root}, "access": "write"},
        ]);
        let file_system = json!({"type": "restricted", "entries": entries});
        let permissions = json!({"type": "managed", "file_system": file_system, "network": "restricted"});
        let sandbox = json!({"permissions": permissions, "cwd": root, "windowsSandboxLevel": "disabled"});
        Some(Self { server, root, sandbox: if sandboxed { sandbox } else { Value::Null } })
    }

    pub fn read_all(&mut self, file: &str) -> Vec<u8> {
        let params = json!({"path": format!("{}/{file}", self.root), "sandbox": self.sandbox});
        BASE64.decode(self.server.call("fs/readFile", params)["dataBase64"].as_str().unwrap()).unwrap()
    }

    pub fn write_all(&mut self, file: &str, content: &[u8]) {
        let mut params = json!({"path": format!("{}/{file}", self.root), "sandbox": self.sandbox});
        params["dataBase64"] = BASE64.encode(content).into();
        self.server.call("fs/writeFile", params);
    }

    /// Runs a command that must succeed, and counts its output.
    pub fn run(&mut self, argv: &[&str]) -> usize {
        let id = self.server.calls.to_string();
        let params = json!({"processId": id, "argv": argv, "cwd": self.root, "env": {}, "tty": false, "sandbox": self.sandbox});
        self.server.ask("process/start", params);
        let (mut output, mut awaited) = (0, 3);
        while awaited > 0 {
            let message = self.server.next();
            assert!(message["method"] != "process/exited" || message["params"]["exitCode"] == 0, "{message}");
            match message["params"]["chunk"].as_str() {
                Some(chunk) => output += BASE64.decode(chunk).unwrap().len(),
                // The reply, `process/exited` and `process/closed`.
                None => awaited -= 1,
            }
        }
        output
    }
}

impl Server for Codex {
    fn read(&mut self, file: &str) {
        assert_eq!(self.read_all(file).len(), SMALL.len());
    }

    fn write(&mut self, file: &str) {
        self.write_all(file, &SMALL);
    }

    fn run_true(&mut self) -> bool {
        self.run(&["/bin/true"]) == 0
    }
}
