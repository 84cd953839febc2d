//! SWE-ReX's server, on a Unix socket so that it opens no port.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Killed, Server, command};
use crate::harness::Tree;
use crate::measure::installed;
use crate::setup::SMALL;

pub struct SweRex {
    connection: BufReader<UnixStream>,
    tree: Tree,
    _process: Killed,
}

impl SweRex {
    pub fn start(tree: &Tree, home: &Tree) -> Option<Self> {
        let uvicorn = installed("swerex-remote")?.canonicalize().ok()?.with_file_name("uvicorn");
        let (mut command, socket) = (command(uvicorn, tree, home), home.path("swe-rex.sock"));
        command.args(["swerex.server:app", "--timeout-keep-alive", "600", "--uds"]).arg(&socket);
        let mut process = Killed(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        loop {
            if let Ok(connection) = UnixStream::connect(&socket) {
                return Some(Self {
                    connection: BufReader::new(connection),
                    tree: tree.clone(),
                    _process: process,
                });
            }
            assert_eq!(process.0.try_wait().unwrap(), None, "SWE-ReX does not start");
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    fn post(&mut self, route: &str, body: Value) -> Value {
        let body = body.to_string();
        let headers =
            format!("Host: bench\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
        let request = format!("POST /{route} HTTP/1.1\r\n{headers}\r\n\r\n{body}");
        self.connection.get_mut().write_all(request.as_bytes()).unwrap();
        let lines = self.connection.by_ref().lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        assert_eq!(head[0], "HTTP/1.1 200 OK");
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut reply = vec![0; length.unwrap()];
        self.connection.read_exact(&mut reply).unwrap();
        serde_json::from_slice(&reply).unwrap()
    }
}

impl Server for SweRex {
    fn read(&mut self, file: &str) {
        self.post("read_file", json!({"path": self.tree.path(file)}));
    }

    fn write(&mut self, file: &str) {
        self.post(
            "write_file",
            json!({"path": self.tree.path(file), "content": str::from_utf8(&SMALL).unwrap()}),
        );
    }

    fn run_true(&mut self) -> bool {
        self.post("execute", json!({"command": ["/bin/true"]}))["exit_code"] == 0
    }
}
