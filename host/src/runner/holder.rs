//! What keeps a cell in use, for the error of a call that needs it gone.

use execd_proto::text::{shell_word, show_line};
use execd_proto::{Code, Error};

use super::Runner;

/// How many characters of a command's line the error shows.
const LINE_CHARS: usize = 80;

pub(crate) enum Holder {
    /// A command that runs, or has left processes running.
    Command { id: String, line: String, branch: Option<String> },
    /// A connected program, such as an MCP server.
    Client { pid: i32 },
}

impl Runner {
    pub async fn holder(&mut self) -> Option<Holder> {
        if let Some(first) = self.commands().await.and_then(|ps| ps.commands.into_iter().next()) {
            let branch = self.record.branch.as_ref().map(|it| it.name.clone());
            let line = show_line(&first.line).chars().take(LINE_CHARS).collect();
            return Some(Holder::Command { id: first.command, line, branch });
        }
        self.holders.iter().find_map(|holder| holder.pid()).map(|pid| Holder::Client { pid })
    }
}

impl Holder {
    pub fn is_command(&self) -> bool {
        matches!(self, Self::Command { .. })
    }

    /// The refusal for the workspace `name`, which is in use `how`.
    pub fn error(holder: Option<&Self>, name: &str, how: &str) -> Error {
        let stop = format!("`execctl workspace stop {name}`");
        let busy = |by: &str, next: String| {
            Error::new(Code::Busy, format_args!("the workspace is in use {how}{by}"), next)
        };
        match holder {
            Some(Self::Command { id, line, branch }) => {
                let place = branch.as_ref().map(|it| format!(" in the branch {it}")).unwrap_or_default();
                let flag = branch.as_ref().map(|it| format!(" --branch {it}")).unwrap_or_default();
                let kill = format!("`execctl -w {name}{flag} kill {}`", shell_word(id));
                let next = format!("Wait for it, end it with {kill}, or end all commands with {stop}.");
                busy(&format!(", by the command {id:?}{place}: {line}"), next).with_detail("command", id)
            }
            Some(Self::Client { pid }) => {
                let next = format!("Wait for that program or end it, or stop the workspace with {stop}.");
                busy(&format!(", by the client with pid {pid}"), next).with_detail("pid", pid)
            }
            None => busy("", format!("Wait for its commands to end, or end them with {stop}.")),
        }
    }
}
