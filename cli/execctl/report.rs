//! What execctl prints. Results go to stdout and its own words to stderr.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use execd_client::{Answer, Client, branch};
use execd_proto::text::{show_line, show_text};
use execd_proto::{Call, Code, Effect, Error, Outcome, Reply, Result};

use crate::args::Global;

/// [`line`], with the arguments of `format!`.
macro_rules! say {
    ($($words:tt)*) => { $crate::report::line(format_args!($($words)*)) };
}

/// [`note`], with the arguments of `format!`.
macro_rules! note {
    ($($words:tt)*) => { $crate::report::note(format_args!($($words)*)) };
}

/// Prints the result of the action `C` as plain text.
pub trait Print<C: Call>: FnOnce(C::Result) -> Result<()> {}
impl<C: Call, F: FnOnce(C::Result) -> Result<()>> Print<C> for F {}

/// Writes to stdout. If the reader has gone, the program ends quietly.
pub fn out(bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(0),
        written => written.map_err(unwritable),
    }
}

pub fn unwritable(why: impl Display) -> Error {
    let next = "Send the output somewhere that takes it.";
    Error::new(Code::Io, format_args!("cannot write the output: {why}"), next).with_effect(Effect::Unknown)
}

/// Writes one line to stdout. Text from a workspace must have been through `execd_proto::text`.
pub fn line(text: impl Display) -> Result<()> {
    out(format!("{text}\n"))
}

/// Writes a reply to stdout as one line of JSON.
pub fn json(reply: &Reply) -> Result<()> {
    line(serde_json::to_string(reply).map_err(Error::internal)?)
}

/// Prints an answer: as JSON, or else through `plain`.
pub fn answer<C: Call>(as_json: bool, answer: Answer<C::Result>, plain: impl Print<C>) -> Result<ExitCode> {
    let printed = if as_json { json(&answer.into_reply::<C>()) } else { plain(answer.result) };
    printed.map(|()| ExitCode::SUCCESS)
}

/// Says that a result is an earlier call's. Only a caller who chose the id has made one.
pub fn note_replay<T>(answer: &Answer<T>, id_given: bool, as_json: bool) {
    if answer.replayed && id_given && !as_json {
        note("note: this id was used before, so this is the earlier answer, and nothing new was done");
    }
}

/// Says something on stderr, with control characters escaped.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", show_text(&text.to_string()));
}

/// Says an error on stderr, with its next move.
pub fn refusal(error: &Error) {
    note(format_args!("{error}\n{}next: {}", branch::sides(error), show_line(&error.next)));
}

/// Says on stderr if the client's branch lacked some of the workspace's changes.
pub fn behind(client: &Client) {
    if let Some(why) = client.was_behind() {
        let (name, why) = (client.branch(), show_line(why));
        note!("execctl: the branch {name} is behind: {why} (`execctl branch update {name}` merges)");
    }
}

/// Reports the error that ends this call.
pub fn error(global: &Global, mut error: Error) {
    // The error's advice is to send the same id, so the caller must learn one that was made up.
    let made =
        global.made_id.get().filter(|_| error.is(Code::Disconnected) && error.effect() == Effect::Unknown);
    if let Some(id) = made {
        error.message = format!("{} (the call's --id is {id})", error.message);
    }
    refusal(&error);
    if global.json {
        let id = global.id.as_ref().or(made).cloned().unwrap_or_default();
        let _ = json(&Reply { id, result: Some(Outcome::Error(error)), ..Reply::default() });
    }
}
