//! The verbs that look at a command or act on it, and return.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::process::ExitCode;

use execd_client::Answer;
use execd_proto::text::{show_line, show_text};
use execd_proto::*;

use super::{elsewhere, stdio, values};
use crate::report::{self, Print};
use crate::session::Session;

/// Prints a result that took several requests as the answer to one.
fn show<C: Call>(session: &Session, result: C::Result, plain: impl Print<C>) -> Result<ExitCode> {
    session.show::<C>(Answer::new(session.id.clone(), result), plain)
}

fn state(status: &CommandStatus) -> String {
    match &status.ending {
        None if status.held => "held".into(),
        None => "running".into(),
        Some(ending) => ending.to_string(),
    }
}

#[derive(clap::Args)]
pub struct PsArgs {
    /// Include commands that have ended
    #[arg(long, short)]
    all: bool,
}

impl PsArgs {
    pub async fn run(self, session: &Session) -> Result<ExitCode> {
        let listed = session.client.ps(Ps { all: self.all, ..Ps::default() }).await?;
        let shown = show::<Ps>(session, listed, |listed| {
            let width =
                listed.commands.iter().map(|it| show_line(&it.command).chars().count()).fold(2, usize::max);
            let row = |[id, state, pid, age, line]: [&str; 5]| {
                say!("{id:width$}  {state:12} {pid:>7} {age:>6}  {line}")
            };
            if !listed.commands.is_empty() {
                row(["ID", "STATE", "PID", "AGE", "COMMAND"])?;
            }
            for status in &listed.commands {
                let (id, line) = (show_line(&status.command), show_line(&status.line));
                row([&id, &state(status), &status.pid.to_string(), &age(status.age_ms / 1000), &line])?;
                if status.ending.is_none() {
                    continue;
                }
                for process in &status.processes {
                    row(["", "left running", &process.pid.to_string(), "", &show_line(&process.name)])?;
                }
                let more = (status.process_count as usize).saturating_sub(status.processes.len());
                if more > 0 {
                    row(["", "", "", "", &format!("and {more} more")])?;
                }
            }
            Ok(())
        });
        elsewhere::note_running(session, "ps").await;
        shown
    }
}

fn age(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        _ => format!("{}h", seconds / 3600),
    }
}

#[derive(clap::Args)]
pub struct KillArgs {
    /// The command's id
    #[arg(value_name = "ID")]
    pub(super) command: String,
    /// The time between SIGTERM and SIGKILL [default: 2]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    grace: Option<u64>,
    /// Only send this signal, to the command's process group or foreground job
    #[arg(long, short, value_parser = values::signal, conflicts_with = "grace")]
    signal: Option<u32>,
    /// Send that signal to every process that the command started
    #[arg(long, requires = "signal")]
    tree: bool,
}

impl KillArgs {
    pub async fn run(self, session: &Session) -> Result<ExitCode> {
        let Self { command, grace, signal, tree } = self;
        if let Some(signal) = signal {
            return session.perform(Signal { command, signal, tree }, |_| Ok(())).await;
        }
        let answer = session.client.call_as(&session.id, Kill { command, grace_ms: grace }).await?;
        let survivors = answer.result.status.as_ref().map_or(0, |status| status.process_count);
        session.show::<Kill>(answer, |_| Ok(()))?;
        if survivors > 0 {
            note!("error[busy]: {survivors} processes have not ended yet; `ps` lists them");
        }
        Ok(u8::from(survivors > 0).into())
    }
}

#[derive(clap::Args)]
pub struct WaitArgs {
    /// The command's id
    #[arg(value_name = "ID")]
    pub(super) command: String,
    /// Stop when this regular expression matches its output, and print the match
    #[arg(long = "for", visible_alias = "pattern", value_name = "PATTERN", allow_hyphen_values = true)]
    pattern: Option<String>,
    /// Look from this byte of its output
    #[arg(long, default_value_t = 0, requires = "pattern")]
    offset: u64,
    /// Stop when it has written nothing for this long
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    quiet: Option<u64>,
    /// Give up after this long, and leave it running
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    timeout: Option<u64>,
}

impl WaitArgs {
    pub async fn run(self, session: &Session) -> Result<ExitCode> {
        let Self { command, pattern, offset, quiet, timeout } = self;
        let (pattern, quiet_ms) = (pattern.unwrap_or_default(), quiet.unwrap_or(0));
        let wants_match = !pattern.is_empty();
        let wait = Wait { command, timeout_ms: timeout, pattern, offset, quiet_ms, waited_ms: 0 };
        let result = session.client.wait(wait).await?;
        let (reason, status) = (result.reason(), result.status.clone().unwrap_or_default());
        show::<Wait>(session, result, |result| {
            super::denied::report(session, &result.denied, status.ending.as_ref());
            super::exit::note_paths(status.ending.as_ref());
            super::exit::note_walls(status.ending.as_ref());
            if result.gap_bytes > 0 {
                note!("{} bytes were dropped before they were searched", result.gap_bytes);
            }
            match reason {
                WaitReason::Matched => report::line(show_text(&result.matched)),
                WaitReason::Ended if wants_match => {
                    let message = format_args!("the command ended ({}) without that output", state(&status));
                    Err(Error::new(Code::NoMatch, message, "See what it wrote with `output`."))
                }
                WaitReason::Deadline => {
                    let next = "Wait again, or end it with `kill`.";
                    Err(Error::new(Code::Busy, "the time ran out, and the command is still running", next))
                }
                _ => report::line(state(&status)),
            }
        })?;
        let succeeded = status.ending.is_some_and(|ending| ending.succeeded());
        let satisfied = match reason {
            WaitReason::Ended => succeeded && !wants_match,
            reason => reason != WaitReason::Deadline,
        };
        Ok(u8::from(!satisfied).into())
    }
}

#[derive(clap::Args)]
pub struct OutputArgs {
    /// The command's id
    #[arg(value_name = "ID")]
    pub(super) command: String,
    /// Start at this byte
    #[arg(long, default_value_t = 0)]
    offset: u64,
}

impl OutputArgs {
    pub async fn run(self, session: &Session) -> Result<ExitCode> {
        let mut request = Output { command: self.command, offset: self.offset, ..Output::default() };
        if session.json {
            return session.perform(request, |_| Ok(())).await;
        }
        let mut length = None;
        while length.is_none_or(|length| request.offset < length) {
            let part = session.client.call(request.clone()).await?;
            (request.offset, length) = (part.next_offset, length.or(Some(part.output_bytes)));
            if part.chunks.is_empty() || !stdio::write_output(part.gap_bytes, part.chunks).await? {
                break;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
pub struct InputArgs {
    /// The command's id
    #[arg(value_name = "ID")]
    pub(super) command: String,
    /// What to send [default: stdin, unless it is a terminal and --line or --close is given]
    text: Option<OsString>,
    /// Send a newline after it
    #[arg(long, short)]
    line: bool,
    /// Close the command's stdin after it
    #[arg(long)]
    close: bool,
}

impl InputArgs {
    pub async fn run(self, session: &Session) -> Result<ExitCode> {
        let Self { command, text, line, close } = self;
        let reads_stdin = text.is_none() && !((line || close) && stdio::stdin_is_terminal());
        let (mut data, mut stream) = (text.unwrap_or_default().into_vec(), None);
        let mut stdin = reads_stdin.then(stdio::read_stdin);
        loop {
            if data.len() >= MAX_PAYLOAD {
                // Too much for one request. Counted under this call's id, it is still sent only once.
                let stream = stream.get_or_insert_with(|| session.client.stdin(&command, &session.id));
                let written = stream.write(std::mem::take(&mut data).into()).await;
                written.map_err(|error| error.with_effect(Effect::Unknown))?;
            }
            let Some(stdin) = &mut stdin else { break };
            let Some(read) = stdin.recv().await else { break };
            data.extend(read.map_err(stdio::unreadable_stdin)?);
        }
        data.extend(line.then_some(b'\n'));
        let Some(mut stream) = stream else {
            let input = Input { command, data: data.into(), close, ..Input::default() };
            return session.perform(input, |_| Ok(())).await;
        };
        stream.write(data.into()).await.map_err(|error| error.with_effect(Effect::Unknown))?;
        if close {
            stream.close().await?;
        }
        show::<Input>(session, Default::default(), |_| Ok(()))
    }
}

#[derive(clap::Args)]
pub struct ScreenArgs {
    /// The command's id
    #[arg(value_name = "ID")]
    pub(super) command: String,
}

impl ScreenArgs {
    pub async fn run(self, session: &Session) -> Result<ExitCode> {
        let print = |screen: ScreenResult| {
            if screen.partial {
                report::note("a real terminal may show more than this");
            }
            report::line(show_text(&screen.text))
        };
        session.perform(Screen { command: self.command }, print).await
    }
}

#[derive(clap::Args)]
pub struct ResizeArgs {
    /// The command's id
    #[arg(value_name = "ID")]
    pub(super) command: String,
    /// The new size
    #[arg(value_name = "COLUMNSxROWS", value_parser = values::size)]
    size: TerminalSize,
}

impl ResizeArgs {
    pub async fn run(self, session: &Session) -> Result<ExitCode> {
        session.perform(Resize { command: self.command, size: Some(self.size) }, |_| Ok(())).await
    }
}
