//! Programs that execd runs for its own answers, such as git. They are confined as commands are, but `ps` does not list
//! them.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use execd_proto::ending::How;
use execd_proto::{MAX_PAYLOAD, Result};
use rustix::process::Signal;

use super::command::Command;
use super::exec::directory;
use super::launch::{Env, Launch};
use super::{Commands, inherit};

const KEPT_STDERR: usize = 16 << 10;

/// A running program. It waits while its output is not read, and is killed when this is dropped.
pub(crate) struct Helper {
    command: Arc<Command>,
    offset: u64,
    stderr: Vec<u8>,
}

impl Helper {
    /// Starts `argv` in the workspace's root, with exactly `env`. It is ended after `timeout`.
    pub fn start(
        commands: &Commands,
        argv: impl IntoIterator<Item = impl AsRef<OsStr>>,
        env: Env,
        stdin: Bytes,
        timeout: Duration,
    ) -> Result<Self> {
        let launch = Launch {
            argv: argv.into_iter().map(|arg| arg.as_ref().as_encoded_bytes().into()).collect(),
            env,
            withheld: Vec::new(),
            cwd: directory(&commands.root, "")?,
            stdin,
            keep_stdin: false,
            terminal: None,
            timeout: Some(timeout),
            every_byte: true,
            one_stream: false,
            attributes: inherit::attributes(None, None),
        };
        Ok(Self { command: commands.spawn("", launch, None)?, offset: 0, stderr: Vec::new() })
    }

    /// The next part of stdout, or `None` once the program has ended. Only [`Self::finish`] says whether it succeeded.
    pub async fn read(&mut self) -> Result<Option<Bytes>> {
        self.command.started().await?;
        loop {
            self.command.until(|state| state.log.len() > self.offset || state.is_over()).await;
            let chunk = self.command.update(|state| {
                state.log.release(self.offset);
                let ended = state.ending().is_some_and(|ending| self.offset >= ending.output_bytes);
                state.log.read(self.offset, MAX_PAYLOAD).into_iter().next().filter(|_| !ended)
            });
            let Some(chunk) = chunk else { return Ok(None) };
            self.offset = chunk.end();
            if !chunk.stderr {
                return Ok(Some(chunk.data));
            }
            self.stderr.extend(chunk.data.iter().take(KEPT_STDERR - self.stderr.len()));
        }
    }

    /// Discards unread stdout, and returns how it ended (`None` if that was lost) and the start of its stderr.
    pub async fn finish(mut self) -> Result<(Option<How>, String)> {
        while self.read().await?.is_some() {}
        let how = self.command.state.borrow().ending().and_then(|ending| ending.how.clone());
        Ok((how, String::from_utf8_lossy(&self.stderr).into()))
    }

    /// All of stdout, if the program exits with 0 and writes at most `limit` bytes.
    pub async fn output(mut self, limit: usize) -> Option<Vec<u8>> {
        let mut stdout = Vec::new();
        while let Some(part) = self.read().await.ok()? {
            if stdout.len() + part.len() > limit {
                return None;
            }
            stdout.extend_from_slice(&part);
        }
        (self.finish().await.ok()?.0 == Some(How::ExitCode(0))).then_some(stdout)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.command.update(|state| state.release(u64::MAX));
        if self.command.state.borrow().is_over() {
            return;
        }
        self.command.signal_group(Signal::KILL);
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let command = self.command.clone();
            runtime.spawn(async move { command.kill(Duration::ZERO).await });
        }
    }
}
