//! The reference MCP filesystem server.

use serde_json::json;

use super::json_rpc::JsonRpc;
use super::{Server, command};
use crate::harness::Tree;
use crate::measure::installed;
use crate::setup::SMALL;

pub struct Filesystem(JsonRpc, Tree);

impl Filesystem {
    pub fn start(tree: &Tree, home: &Tree) -> Option<Self> {
        let mut server =
            JsonRpc::start(command(installed("mcp-server-filesystem")?, tree, home).arg(&tree.root));
        let client = json!({"name": "bench", "version": "0"});
        server.call(
            "initialize",
            json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}),
        );
        server.send(json!({"method": "notifications/initialized"}));
        Some(Self(server, tree.clone()))
    }
}

impl Server for Filesystem {
    fn read(&mut self, file: &str) {
        self.0
            .call("tools/call", json!({"name": "read_text_file", "arguments": {"path": self.1.path(file)}}));
    }

    fn write(&mut self, file: &str) {
        let arguments = json!({"path": self.1.path(file), "content": str::from_utf8(&SMALL).unwrap()});
        self.0.call("tools/call", json!({"name": "write_file", "arguments": arguments}));
    }

    fn run_true(&mut self) -> bool {
        false
    }
}
