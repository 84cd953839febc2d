//! All that execctl in an agent's cell may ask of the execctl that started the agent.
//!
//! A connection carries one [`Message`] as a line of JSON, and then one line with the result or an error.

use std::collections::BTreeMap;
use std::path::PathBuf;

use execd_proto::RequestGrant;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Set in the cell, to the path of the socket.
pub const SOCKET_VARIABLE: &str = "EXECD_AGENT_SOCKET";
/// The first argument of the execctl that prepares the agent's directory, and then becomes the agent.
pub const LAUNCH: &str = "launch";
/// Where the agent's directory has execctl.
pub const EXECCTL: &str = ".bin/execctl";

#[derive(Deserialize, Serialize)]
pub enum Message {
    /// Gives a [`Setup`], and after that line the contents of its instructions. Only the first gets an answer.
    Setup,
    /// A tool is about to run.
    Before(Tool),
    After {
        tool: Tool,
        failed: bool,
    },
    /// No tool runs.
    Idle,
    /// Gives the `Grant` at once.
    Request(Box<RequestGrant>),
    /// Gives one of the agent's own requests, once it is answered.
    Wait(String),
}

#[derive(Deserialize, Serialize)]
pub struct Tool {
    /// The agent's id for this call of it.
    pub call: String,
    pub name: String,
    pub subject: String,
}

/// What to put in the agent's directory.
#[derive(Deserialize, Serialize)]
pub struct Setup {
    pub directory: PathBuf,
    pub files: BTreeMap<String, Map<String, Value>>,
    pub instructions: Vec<Instruction>,
}

#[derive(Deserialize, Serialize)]
pub struct Instruction {
    pub path: PathBuf,
    pub executable: bool,
    pub length: usize,
}
