//! Commands with streamed input and output.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use execd_proto::command::contiguous;
pub use execd_proto::command::{Part, text};
use execd_proto::{Action, Code, CommandStatus, Ending, Exec, ExecResult, Git, Input, MAX_PAYLOAD};
use execd_proto::{Error, Outcome, Output, OutputResult, Ps, PsResult, Reply, Request, Result};
use execd_proto::{RunHeld, Wait, WaitReason, WaitResult};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep, timeout};

use crate::client::Receipt;
use crate::{Answer, Client};

/// The pause before asking again of a peer that was not ready.
const PAUSE: Duration = Duration::from_millis(10);
/// How many requests are in flight for a reader that has fallen behind.
const WINDOW: usize = 4;
/// The distance between their offsets: a little less than a reply holds, so that they overlap and leave no gap.
const STRIDE: u64 = MAX_PAYLOAD as u64 - 1024;

/// An action that starts a command.
pub trait Start: Into<Action> {}
impl Start for Exec {}
impl Start for Git {}
impl Start for RunHeld {}

impl Client {
    /// Starts a command under `id`, or joins the one that has it, and reads its output from the start. To miss
    /// none of it, set `caller.every_byte`.
    ///
    /// With `cancel_after`, the command is ended once its caller has been disconnected for that long, which is at
    /// most a minute. Through a stream, zero stands for as long as the client tries to come back.
    pub fn start(&self, id: &str, action: impl Start, cancel_after: Option<Duration>) -> Running {
        let action = action.into();
        let is_held = matches!(action, Action::RunHeld(_));
        let request = Request {
            id: id.into(),
            cancel_on_disconnect: cancel_after.is_some(),
            cancel_after_ms: cancel_after.unwrap_or_default().as_millis().try_into().unwrap_or(u32::MAX),
            action: Some(action),
            ..Request::default()
        };
        let (reply, receipt) = self.send_with_receipt(request);
        let reply = reply.map(|reply| answer_of(reply?)).boxed();
        let reader = Reader::new(self, id, 0, true);
        Running { reply, receipt, answer: None, reader, log_is_gone: false, is_held }
    }

    /// Reads a command's output from `offset`. The command does not wait for this reader.
    pub fn follow(&self, command: &str, offset: u64) -> Reader {
        Reader::new(self, command, offset, false)
    }

    /// A way to send any amount to a command's stdin. What a `writer` of this name sent before is not sent twice.
    pub fn stdin(&self, command: &str, writer: &str) -> Stdin {
        Stdin { client: self.clone(), command: command.into(), writer: writer.into(), offset: 0 }
    }

    /// Performs `wait` for as long as it says, or with no limit if it names none.
    pub async fn wait(&self, mut wait: Wait) -> Result<WaitResult> {
        let (started, limit, mut gap_bytes) = (Instant::now(), wait.timeout_ms, 0);
        loop {
            let result = self.call(wait.clone()).await?;
            gap_bytes += result.gap_bytes;
            wait.waited_ms = started.elapsed().as_millis() as u64;
            wait.timeout_ms = limit.map(|limit| limit.saturating_sub(wait.waited_ms));
            wait.offset = result.next_offset;
            if result.reason() != WaitReason::Deadline || wait.timeout_ms == Some(0) {
                return Ok(WaitResult { gap_bytes, ..result });
            }
        }
    }

    /// Performs `ps`, and joins its pages.
    pub async fn ps(&self, mut ps: Ps) -> Result<PsResult> {
        let mut commands: Vec<CommandStatus> = Vec::new();
        loop {
            let mut page = self.call(ps.clone()).await?;
            commands.append(&mut page.commands);
            if page.cursor <= ps.cursor {
                return Ok(PsResult { commands, ..page });
            }
            ps.cursor = page.cursor;
        }
    }
}

fn answer_of(mut reply: Reply) -> Result<Answer<ExecResult>> {
    if let Some(Outcome::Git(result) | Outcome::RunHeld(result)) = reply.result {
        reply.result = Some(Outcome::Exec(result));
    }
    Answer::of::<Exec>(reply)
}

/// Reads one command's output in order, with the next request always on its way.
pub struct Reader {
    client: Client,
    command: String,
    offset: u64,
    /// The command waits for this reader, if it waits for any.
    paces: bool,
    /// The requests in flight, by the offset at which each starts.
    asked: VecDeque<(u64, BoxFuture<'static, Result<OutputResult>>)>,
    /// How the command ended, and the output's length when that was first seen.
    end: Option<(Ending, u64)>,
}

impl Reader {
    fn new(client: &Client, command: &str, offset: u64, paces: bool) -> Self {
        let (client, command) = (client.clone(), command.into());
        let mut reader = Self { client, command, offset, paces, asked: VecDeque::new(), end: None };
        reader.ask_for_next(0, offset);
        reader
    }

    /// The next part, or `None` once the command has ended and all is read. A part may be empty: the first
    /// comes at once, and shows that the command exists. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Option<OutputResult>> {
        while !self.is_finished() {
            self.ask_for_next(0, self.offset);
            let answered = (&mut self.asked[0].1).await;
            self.asked.pop_front();
            let mut part = match answered {
                Err(error) if error.is(Code::Busy) => {
                    sleep(PAUSE).await;
                    continue;
                }
                answered => unread(answered?, self.offset),
            };
            // `taken` lags by one part: the command is held back until the caller has used this one and asks again.
            let taken = std::mem::replace(&mut self.offset, part.next_offset);
            self.end = self.end.take().or(part.ending.clone().map(|ending| (ending, part.output_bytes)));
            // A read-ahead reply may date from before the command ended.
            if let (Some((ending, length)), None) = (&self.end, &part.ending) {
                (part.ending, part.output_bytes) = (Some(ending.clone()), *length);
            }
            if !self.is_finished() {
                self.ask_for_next(u64::MAX, taken);
                self.ask_ahead(part.output_bytes, taken);
            }
            return Ok(Some(part));
        }
        Ok(None)
    }

    /// How the command ended, if that has been seen.
    pub fn ending(&self) -> Option<&Ending> {
        self.end.as_ref().map(|(ending, _)| ending)
    }

    fn is_finished(&self) -> bool {
        self.end.as_ref().is_some_and(|(_, length)| self.offset >= *length)
    }

    /// Ensures that the first request in flight covers the next unread byte.
    fn ask_for_next(&mut self, wait_ms: u64, taken: u64) {
        while self.asked.get(1).is_some_and(|(start, _)| *start <= self.offset) {
            self.asked.pop_front();
        }
        if self.asked.front().is_none_or(|(start, _)| *start > self.offset) {
            self.asked.push_front((self.offset, self.ask(self.offset, wait_ms, taken)));
        }
    }

    /// Asks for more of an output that is known to have `length` bytes.
    fn ask_ahead(&mut self, length: u64, taken: u64) {
        while let Some(start) = self.asked.back().map(|(last, _)| last.saturating_add(STRIDE))
            && start < length
            && self.asked.len() < WINDOW
        {
            self.asked.push_back((start, self.ask(start, 0, taken)));
        }
    }

    fn ask(&self, offset: u64, wait_ms: u64, taken: u64) -> BoxFuture<'static, Result<OutputResult>> {
        let (command, taken) = (self.command.clone(), self.paces.then_some(taken));
        self.client.call(Output { command, offset, wait_ms, taken }).boxed()
    }
}

/// What a reply has for a reader at `offset`. It may have been asked for from before that.
fn unread(reply: OutputResult, offset: u64) -> OutputResult {
    let (Part { gap_bytes, chunks }, next_offset) = contiguous(&reply.chunks, offset..reply.next_offset);
    OutputResult { chunks, gap_bytes, next_offset, ..reply }
}

/// A command that was asked for, and the output not yet read.
pub struct Running {
    reply: BoxFuture<'static, Result<Answer<ExecResult>>>,
    /// Confirmed last, since a caller that loses output may send the id again.
    receipt: Receipt,
    answer: Option<Result<Answer<ExecResult>>>,
    reader: Reader,
    log_is_gone: bool,
    /// Its reply comes only after its output has been taken, and its branch decided.
    is_held: bool,
}

impl Running {
    /// The next part of the output, or `None` after the last. Once a part has come, the id is known to be this
    /// request's, so it is safe to send stdin. If the log is gone, the output is what the reply recorded.
    pub async fn next(&mut self) -> Result<Option<Part>> {
        loop {
            let Some(answer) = &self.answer else {
                if self.is_held && self.reader.is_finished() {
                    return Ok(None);
                }
                match self.next_while_running().await? {
                    Some(part) => return Ok(Some(part)),
                    None => continue,
                }
            };
            let result = &answer.as_ref().map_err(Error::clone)?.result;
            let (offset, length) =
                (self.reader.offset, result.ending.as_ref().map_or(0, |it| it.output_bytes));
            if offset >= length {
                return Ok(None);
            }
            let (recorded, end) = contiguous(&result.output, offset..length);
            if self.log_is_gone || recorded.gap_bytes == 0 {
                (self.reader.offset, self.reader.asked) = (end, VecDeque::new());
                return Ok(Some(recorded));
            }
            match self.reader.next().await {
                Ok(Some(part)) if part.chunks.is_empty() => {}
                Ok(Some(part)) => return Ok(Some(contiguous(&part.chunks, offset..length).0)),
                Err(error) if error.is(Code::Disconnected) => return Err(error),
                Ok(None) | Err(_) => self.log_is_gone = true,
            }
        }
    }

    async fn next_while_running(&mut self) -> Result<Option<Part>> {
        let read = tokio::select! {
            // The reply is checked first: if it is `id_conflict`, the output under this id is another command's.
            biased;
            answer = &mut self.reply => {
                self.answer = Some(answer);
                return Ok(None);
            }
            read = self.reader.next() => read,
        };
        match read {
            Ok(Some(part)) => return Ok(Some(Part { gap_bytes: part.gap_bytes, chunks: part.chunks })),
            Ok(None) => self.answer = Some((&mut self.reply).await),
            // No log: the reply is a replay, or an earlier request with this id has yet to start the command.
            Err(error) if error.is(Code::NotFound) => {
                self.answer = timeout(PAUSE, &mut self.reply).await.ok()
            }
            // Another caller of this run finished first, so the branch and its log are gone.
            Err(error) if self.is_held && !error.is(Code::Disconnected) => {
                self.answer = Some((&mut self.reply).await)
            }
            // Whatever broke this has likely broken the command too, and its reply says more.
            Err(error) => self.answer = Some(timeout(100 * PAUSE, &mut self.reply).await.map_err(|_| error)?),
        }
        Ok(None)
    }

    /// Gives up on unread output, so that the command no longer waits for this caller.
    pub fn release(&self) -> impl Future<Output = ()> + use<> {
        self.reader.ask(self.reader.offset, 0, u64::MAX).map(drop)
    }

    /// How the command ended, if that has been seen.
    pub fn ending(&self) -> Option<&Ending> {
        self.answer.iter().flatten().find_map(|answer| answer.result.ending.as_ref()).or(self.reader.ending())
    }

    /// Waits for the reply. Unless the output has been read or released, a command that keeps every byte may
    /// never end.
    pub async fn finish(mut self) -> Result<Answer<ExecResult>> {
        if self.is_held && self.answer.is_none() && self.reader.is_finished() {
            drop(self.release());
        }
        let mut answer = match self.answer.take() {
            Some(answer) => answer?,
            None => (&mut self.reply).await?,
        };
        self.reader.client.join_changes(&mut answer.result).await;
        if answer.result.omitted_bytes > 0 && !self.log_is_gone {
            self.release().await;
        }
        self.receipt.confirm();
        Ok(answer)
    }
}

/// One writer to a command's stdin.
pub struct Stdin {
    client: Client,
    command: String,
    writer: String,
    offset: u64,
}

impl Stdin {
    /// Sends all of `data`, waiting for as long as the command takes to read it.
    pub async fn write(&mut self, mut data: Bytes) -> Result<()> {
        while !data.is_empty() {
            self.send(data.split_to(data.len().min(MAX_PAYLOAD)), false).await?;
        }
        Ok(())
    }

    /// Closes stdin, or on a terminal types the end-of-file character.
    pub async fn close(mut self) -> Result<()> {
        self.send(Bytes::new(), true).await
    }

    async fn send(&mut self, data: Bytes, close: bool) -> Result<()> {
        let end = self.offset + data.len() as u64;
        let (command, writer) = (self.command.clone(), self.writer.clone());
        let input = Input { command, offset: Some(self.offset), data, close, writer };
        loop {
            match self.client.call(input.clone()).await {
                Ok(result) if result.taken >= end => break,
                Ok(_) => {}
                Err(error) if error.is(Code::Busy) => sleep(PAUSE).await,
                Err(error) => return Err(error),
            }
        }
        self.offset = end;
        Ok(())
    }
}
