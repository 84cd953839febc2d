//! Messages on stdin and stdout, one to a line.
//!
//! rmcp's own reader drops a line that is not valid JSON, and its client then waits for ever. Clients do send such
//! lines: JavaScript writes `\ud83d` for an emoji that was cut in half. Here a request is always answered under its id.

use std::io;

use rmcp::model::RequestId;
use rmcp::service::{RxJsonRpcMessage, TxJsonRpcMessage};
use rmcp::transport::Transport;
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::{ErrorData, RoleServer};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Empty, Stdin, Stdout};
use tokio::task::JoinHandle;

use crate::budget;

const MAX_LINE: usize = 16 << 20;
/// The most that is kept of a message's outline, and of the reason for refusing it.
const MAX_KEPT: usize = 4096;

type Received = RxJsonRpcMessage<RoleServer>;

/// All of its state is in its fields, since rmcp drops `receive` whenever it has something else to do.
pub struct Stdio {
    input: BufReader<Stdin>,
    output: AsyncRwTransport<RoleServer, Empty, Stdout>,
    line: Vec<u8>,
    /// Of the parts of a line that were dropped because it is too long.
    overflow: Option<Outline>,
    /// A refusal that is being written.
    refusing: Option<JoinHandle<io::Result<()>>>,
}

impl Stdio {
    pub fn new() -> Self {
        let output = AsyncRwTransport::new(tokio::io::empty(), tokio::io::stdout());
        Self {
            input: BufReader::new(tokio::io::stdin()),
            output,
            line: Vec::new(),
            overflow: None,
            refusing: None,
        }
    }

    /// The next line, or the last part of one that is too long. `None` at the end of the input.
    async fn read_line(&mut self) -> Option<Vec<u8>> {
        loop {
            let room = (MAX_LINE - self.line.len()) as u64;
            (&mut self.input).take(room).read_until(b'\n', &mut self.line).await.ok()?;
            let line = std::mem::take(&mut self.line);
            if line.ends_with(b"\n") || line.len() < MAX_LINE {
                return line.ends_with(b"\n").then_some(line);
            }
            self.overflow.get_or_insert_default().add(&line);
        }
    }
}

impl Transport<RoleServer> for Stdio {
    type Error = io::Error;

    fn send(
        &mut self,
        item: TxJsonRpcMessage<RoleServer>,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        self.output.send(item)
    }

    async fn receive(&mut self) -> Option<Received> {
        loop {
            if let Some(refusing) = &mut self.refusing {
                let _ = refusing.await;
                self.refusing = None;
            }
            let line = self.read_line().await?;
            let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
            let (mut outline, error) = match self.overflow.take() {
                Some(outline) => {
                    let message = format!("the message has more than {MAX_LINE} bytes. Send less at once.");
                    (outline, ErrorData::invalid_request(message, None))
                }
                None => match parse(line) {
                    Ok(message) => return Some(message),
                    Err(error) => (Outline::default(), error),
                },
            };
            outline.add(line);
            match outline.finish() {
                Some(Head { id, method: Some(_) }) => {
                    let refusal = TxJsonRpcMessage::<RoleServer>::error(error, Some(id));
                    self.refusing = Some(tokio::spawn(self.output.send(refusal)));
                }
                // It answers a request of this server's, which would otherwise wait.
                Some(Head { id, method: None }) => return Some(Received::error(error, Some(id))),
                None => {}
            }
        }
    }

    async fn close(&mut self) -> io::Result<()> {
        self.output.close().await
    }
}

fn parse(line: &[u8]) -> Result<Received, ErrorData> {
    let mut message: Value = serde_json::from_slice(line).map_err(|error| {
        // Only now is it worth tracking which field is being read.
        let tracked = serde_path_to_error::deserialize::<_, Value>(&mut serde_json::Deserializer::from_slice(line));
        let field = tracked.err().map(|it| format!(" at `{}`", it.path())).unwrap_or_default();
        let message = format!(
            "the message is not valid JSON{field}: {error}. Nothing was done. Send it again with whole characters: \
             UTF-8, and no half of a surrogate pair."
        );
        ErrorData::parse_error(budget::clamp(&message, MAX_KEPT), None)
    })?;
    // Some clients pass the arguments on as the text that the model wrote.
    if let Some(arguments) = message.pointer_mut("/params/arguments")
        && let Some(object) = arguments.as_str().and_then(|text| serde_json::from_str(text).ok())
    {
        *arguments = Value::Object(object);
    }
    serde_json::from_value(message).map_err(|_| ErrorData::invalid_request("this is no MCP message", None))
}

#[derive(Deserialize)]
struct Head {
    id: RequestId,
    method: Option<IgnoredAny>,
}

/// A message with a `0` in place of each nested value, so that its id can be read whatever those hold.
#[derive(Default)]
struct Outline {
    text: Vec<u8>,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Outline {
    fn add(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            let before = self.depth;
            match byte {
                _ if self.escaped => self.escaped = false,
                b'\\' if self.in_string => self.escaped = true,
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => {}
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            if before <= 1 && self.text.len() < MAX_KEPT {
                self.text.push(if self.depth > 1 { b'0' } else { byte });
            }
        }
    }

    fn finish(mut self) -> Option<Head> {
        // The line may have been cut off.
        self.text.extend((self.depth > 0).then_some(b'}'));
        serde_json::Deserializer::from_str(&String::from_utf8_lossy(&self.text)).into_iter().next()?.ok()
    }
}
