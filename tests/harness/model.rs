//! A model that calls the tools of `execctl mcp`.

use super::*;

pub struct Model {
    pub server: Child,
}

impl Model {
    pub fn start(host: &impl Execctl, flags: &[&str]) -> Self {
        let mut model = Self { server: host.client().args(flags).arg("mcp").converse() };
        let client = json!({"name": "test", "version": "1"});
        let hello = json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client});
        model.ask("initialize", hello);
        model.server.tell(r#"{"jsonrpc": "2.0", "method": "notifications/initialized"}"#);
        model
    }

    fn ask(&mut self, method: &str, params: Value) -> Value {
        self.server.tell(&json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).to_string());
        serde_json::from_str(&self.server.line()).unwrap()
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
