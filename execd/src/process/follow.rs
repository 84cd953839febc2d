//! The actions that follow a command: `output`, `input` and `wait`.

use std::sync::Arc;
use std::time::Duration;

use execd_proto::*;
use regex::bytes::Regex;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::Commands;
use super::command::{Command, State};
use super::table::not_found;
use crate::context::blocking;

/// The longest that any request waits, so that one whose caller has gone does not hold its slot for long.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(60);
/// How long an `every_byte` reader that has stopped reading may keep other readers waiting.
pub(super) const STALL: Duration = Duration::from_secs(5);
/// The longest match that is sure to be found, however the output was split.
pub(super) const MATCH_BYTES: usize = 4096;

pub(super) fn bounded(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds).min(MAX_WAIT)
}

pub(crate) async fn output(commands: Arc<Commands>, output: Output) -> Result<OutputResult> {
    let Output { command: handle, offset, wait_ms, taken } = output;
    let command = commands.find(&handle)?;
    let length = command.state.borrow().log.len();
    if offset > length {
        let message = format_args!("offset {offset} is past the output's {length} bytes");
        return Err(Error::invalid(message, format_args!("Read from offset {length} or before.")));
    }
    if let Some(taken) = taken {
        command.update(|state| {
            state.last_read = state.last_read.map(|_| Instant::now());
            state.release(taken);
        });
    }
    let is_ready = |state: &State| state.log.len() > offset || state.is_over();
    if wait_ms > 0 && !is_ready(&command.state.borrow()) {
        tokio::select! {
            _ = timeout(bounded(wait_ms), command.until(is_ready)) => {}
            () = overtake(&command, offset), if taken.is_none() => {}
        }
    }

    let state = command.state.borrow();
    if state.is_refused() {
        return Err(not_found(&handle));
    }
    let chunks =
        state.log.read(offset, MAX_PAYLOAD.saturating_sub(state.ending().map_or(0, Message::encoded_len)));
    Ok(OutputResult {
        gap_bytes: chunks.first().map_or(0, |first| first.offset - offset),
        next_offset: chunks.last().map_or(offset, Chunk::end),
        chunks,
        output_bytes: state.log.len(),
        ending: state.ending().cloned(),
    })
}

/// Once the log is full and the `every_byte` reader has stalled, releases the output before `offset`, so that this
/// reader can go on. Never returns.
async fn overtake(command: &Command, offset: u64) {
    command.until(|state| state.log.is_full()).await;
    loop {
        let seen = command.state.borrow().last_read;
        match seen.map(|seen| seen + STALL).filter(|stalled| *stalled > Instant::now()) {
            Some(stalled) => sleep_until(stalled).await,
            None => break,
        }
    }
    command.update(|state| state.release(offset));
    std::future::pending().await
}

pub(crate) async fn input(commands: Arc<Commands>, input: Input) -> Result<InputResult> {
    let command = commands.find(&input.command)?;
    let mut taken = command.update(|state| state.stdin.take(&input))?;
    if input.offset.is_some_and(|offset| taken < offset + input.data.len() as u64) {
        let _ = timeout(MAX_WAIT, command.until(|state| state.stdin.has_room())).await;
        taken = command.update(|state| state.stdin.take(&input))?;
    }
    Ok(InputResult { taken })
}

pub(crate) async fn wait(commands: Arc<Commands>, wait: Wait) -> Result<WaitResult> {
    let command = commands.find(&wait.command)?;
    let asked = Instant::now();
    let deadline = asked + wait.timeout_ms.map_or(MAX_WAIT, bounded);
    let quiet = (wait.quiet_ms > 0).then(|| Duration::from_millis(wait.quiet_ms));
    let mut search = Search::new(&commands, wait.pattern, wait.offset).await?;
    command.started().await.map_err(|_| not_found(&wait.command))?;
    let reason = loop {
        let (length, over, last_output) = {
            let state = command.state.borrow();
            (state.log.len(), state.is_over(), state.last_output)
        };
        if search.advance(&command, length).await? {
            break WaitReason::Matched;
        }
        if over {
            break WaitReason::Ended;
        }
        let now = Instant::now();
        let silent = (now - last_output).min(now - asked + Duration::from_millis(wait.waited_ms));
        let quiet_at = quiet
            .and_then(|quiet| now.checked_add(quiet.saturating_sub(silent)))
            .filter(|at| *at <= deadline);
        let watches_output = quiet.is_some() || search.pattern.is_some();
        let changed = command.until(|state| state.is_over() || watches_output && state.log.len() > length);
        if now >= deadline || timeout_at(quiet_at.unwrap_or(deadline), changed).await.is_err() {
            break if quiet_at.is_some() { WaitReason::Quiet } else { WaitReason::Deadline };
        }
    };
    Ok(WaitResult {
        reason: reason.into(),
        status: Some(command.status(&[])),
        next_offset: search.offset,
        matched: search.matched,
        gap_bytes: search.gap_bytes,
        ..WaitResult::default()
    })
}

/// Looks for a pattern in output as it comes.
struct Search {
    pattern: Option<Arc<Regex>>,
    /// No match starts before this.
    offset: u64,
    /// No match ends before this.
    searched: u64,
    matched: String,
    gap_bytes: u64,
}

impl Search {
    async fn new(commands: &Arc<Commands>, pattern: String, offset: u64) -> Result<Self> {
        let mut search =
            Self { pattern: None, offset, searched: offset, matched: String::new(), gap_bytes: 0 };
        if !pattern.is_empty() {
            let _turn = commands.compiling.lock().await;
            search.pattern = Some(blocking(move || Wait::regex(&pattern)).await?.into());
        }
        Ok(search)
    }

    /// Searches the output up to at least `length`, and says whether it found a match.
    async fn advance(&mut self, command: &Command, length: u64) -> Result<bool> {
        let Some(pattern) = &self.pattern else { return Ok(false) };
        while self.searched < length {
            // With the byte before, `^` and `\b` mean what they do in the whole output.
            let chunks = {
                let log = &command.state.borrow().log;
                let with_context = log.read(self.offset.saturating_sub(1), usize::MAX);
                let is_new = with_context.last().is_some_and(|last| last.end() > self.searched);
                if is_new { with_context } else { log.read(self.searched, usize::MAX) }
            };
            let (Some(first), Some(last)) = (chunks.first(), chunks.last()) else { break };
            let (start, end, pattern) = (first.offset, last.end(), pattern.clone());
            let skip = self.offset.saturating_sub(start) as usize;
            self.gap_bytes += start.saturating_sub(self.searched);
            let found = blocking(move || {
                let text = execd_proto::command::join(&chunks);
                Ok(pattern.find_at(&text, skip).map(|found| {
                    let shown = &found.as_bytes()[..found.len().min(MATCH_BYTES)];
                    (String::from_utf8_lossy(shown).into_owned(), start + found.end() as u64)
                }))
            });
            if let Some(found) = found.await? {
                (self.matched, self.offset) = found;
                return Ok(true);
            }
            (self.offset, self.searched) = (self.offset.max(end.saturating_sub(MATCH_BYTES as u64)), end);
        }
        Ok(false)
    }
}
