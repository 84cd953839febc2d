//! execctl in an agent's cell, where it has no host: the agent's hooks, and its requests for access.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::time::Duration;

use execd_client::Answer;
use execd_client::grant::not_refused;
use execd_proto::{Code, Error, Grant, GrantState, RequestGrant, Result, ShowGrant};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::launch::launch;
use super::message::{LAUNCH, Message, SOCKET_VARIABLE, Tool};
use crate::args::{self, Args, Global};
use crate::report;
use crate::verbs::{Verb, grant};

/// After this long a hook lets the agent go on.
const HOOK_TIME: Duration = Duration::from_secs(60);
/// How much of a hook's input is read.
const MAX_EVENT: u64 = 64 << 20;
/// How many characters of a tool's id, name and subject are sent.
const MAX_TEXT: usize = 256;

/// If this process is in an agent's cell, does what it was asked and gives its exit code.
pub fn inside() -> Option<ExitCode> {
    std::env::var_os(SOCKET_VARIABLE)?;
    let words: Vec<OsString> = std::env::args_os().skip(1).collect();
    Some(match words.split_first() {
        Some((verb, command)) if verb == LAUNCH => launch(command),
        Some((verb, moment)) if verb == "hook" => {
            // An agent takes a hook's failure as an order to stop.
            hook(moment).unwrap_or_else(|error| report::refusal(&error));
            ExitCode::SUCCESS
        }
        _ => {
            let Args { verb, global } = args::parse();
            let failure = verb.failure_code();
            ask_for_access(verb, &global).unwrap_or_else(|error| {
                report::error(&global, error);
                failure
            })
        }
    })
}

/// Sends a message, and gives the answer with the stream that it came on.
pub fn send<T: DeserializeOwned>(
    message: &Message,
    patience: Option<Duration>,
) -> Result<(T, impl Read + use<T>)> {
    let exchange = || -> io::Result<_> {
        let mut stream = UnixStream::connect(std::env::var_os(SOCKET_VARIABLE).unwrap_or_default())?;
        stream.set_read_timeout(patience)?;
        stream.write_all(&[serde_json::to_vec(message)?, b"\n".into()].concat())?;
        let (mut stream, mut line) = (BufReader::new(stream), String::new());
        stream.read_line(&mut line)?;
        Ok((serde_json::from_str::<Result<T>>(&line)?, stream))
    };
    let (answer, stream) = exchange().map_err(|error| {
        let message = format_args!("the execctl that started this agent does not answer: {error}");
        Error::new(Code::Disconnected, message, "Have the user start the agent again.")
    })?;
    Ok((answer?, stream))
}

/// What Claude Code and Codex write to a hook's stdin.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    tool_use_id: String,
    tool_name: String,
    tool_input: Value,
    cwd: String,
}

fn hook(moment: &[OsString]) -> Result<()> {
    let tool = || {
        let event: Event = serde_json::from_reader(io::stdin().lock().take(MAX_EVENT)).unwrap_or_default();
        let name = if event.tool_name.is_empty() { "tool" } else { &event.tool_name };
        let [call, name, subject] =
            [&event.tool_use_id, name, &event.subject()].map(|it| it.chars().take(MAX_TEXT).collect());
        Tool { call, name, subject }
    };
    let message = match moment.first().and_then(|it| it.to_str()) {
        Some("before") => Message::Before(tool()),
        Some(moment @ ("after" | "failed")) => Message::After { tool: tool(), failed: moment == "failed" },
        Some("idle") => Message::Idle,
        _ => return Err(Error::invalid("that is no hook", "Name one of before, after, failed and idle.")),
    };
    send::<()>(&message, Some(HOOK_TIME)).map(drop)
}

impl Event {
    /// The tool's command line or path. Of a patch it is the paths.
    fn subject(&self) -> String {
        let keys = ["command", "file_path", "notebook_path", "path", "url", "pattern"];
        let text = keys.iter().find_map(|key| self.tool_input[key].as_str()).unwrap_or_default();
        if text.starts_with("*** Begin Patch") {
            let paths =
                text.lines().filter_map(|line| Some(line.strip_prefix("*** ")?.split_once(" File: ")?.1));
            return Vec::from_iter(paths.map(|it| self.shorten(it))).join(" ");
        }
        self.shorten(text).into()
    }

    fn shorten<'a>(&self, path: &'a str) -> &'a str {
        path.strip_prefix(&self.cwd)
            .filter(|_| !self.cwd.is_empty())
            .and_then(|it| it.strip_prefix('/'))
            .unwrap_or(path)
    }
}

fn ask_for_access(verb: Verb, global: &Global) -> Result<ExitCode> {
    let call =
        |message| send::<Grant>(&message, None).map(|(grant, _)| Answer::new(grant.request.clone(), grant));
    match verb {
        Verb::Grant(grant::Verb::Request { why, detach, timeout }) => {
            let request =
                RequestGrant { wanted: global.policy()?, why, detach, timeout_ms: timeout.unwrap_or(0) };
            let mut answer = call(Message::Request(request.into()))?;
            if detach && not_refused(answer.result.clone()).is_ok() {
                return report::answer::<RequestGrant>(global.json, answer, |grant| {
                    report::line(grant.request)
                });
            }
            if answer.result.state() == GrantState::Pending {
                answer = call(Message::Wait(answer.id))?;
            }
            grant::tell_asker::<RequestGrant>(global.json, answer)
        }
        Verb::Grant(grant::Verb::Wait { request }) => {
            grant::tell_asker::<ShowGrant>(global.json, call(Message::Wait(request))?)
        }
        _ => {
            let message = "in an agent's cell, execctl has only `grant request` and `grant wait`";
            Err(Error::new(
                Code::Unsupported,
                message,
                "Do it without execctl, or have the user run this outside.",
            ))
        }
    }
}
