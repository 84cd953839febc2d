//! `forward`: a server in the workspace, on this machine's loopback.

use std::process::ExitCode;

use execd_proto::{Code, Error, Forward, Result};

use super::process::elsewhere;
use crate::args::Global;
use crate::session::Session;

pub const EXAMPLES: &str = "\
Runs until it is interrupted. Every user of this machine can connect to the port.

Examples:
  execctl forward 3000
  execctl forward 3000:8080
  execctl forward 3000:0      # any free port";

#[derive(clap::Args)]
pub struct Verb {
    /// The port in the workspace, and the one on this machine [default: the same]
    #[arg(value_name = "PORT[:HOSTPORT]", value_parser = ports)]
    ports: (u16, u16),
}

fn ports(text: &str) -> std::result::Result<(u16, u16), &'static str> {
    let (inside, outside) = text.split_once(':').unwrap_or((text, text));
    match (inside.parse(), outside.parse()) {
        (Ok(inside @ 1..), Ok(outside)) => Ok((inside, outside)),
        _ => Err("a port is a number from 1 to 65535"),
    }
}

impl Verb {
    pub async fn run(self, session: Session, global: &Global) -> Result<ExitCode> {
        let (port, host_port) = (self.ports.0.into(), self.ports.1.into());
        let forward = Forward { port, host_port, branch: global.branch.clone().unwrap_or_default() };
        session.perform(forward, |it| say!("127.0.0.1:{}", it.host_port)).await?;
        elsewhere::note_running(&session, &format!("forward {port}")).await;
        session.client.closed().await;
        Err(Error::new(Code::Disconnected, "the host has stopped", "Run `forward` again."))
    }
}
