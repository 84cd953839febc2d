//! A host at the other end of a byte stream, such as `ssh box execctl stdio`.

use std::io;
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use execd_proto::{Action, Create, Open, Rebuild, env};
use execd_proto::{Channel, Code, Error, Hello, Message, Request, Result, fresh_id, stream, text};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, BufReader};
use tokio::net::unix::pipe;
use tokio::time::timeout;

use crate::{Client, Endpoint, Route};

/// How long a client tries to reach another machine again.
pub(crate) const RECONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the command may take to connect, which may include typing a password.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(120);
/// How much a login may print before the first reply.
const MAX_BANNER: usize = 1 << 20;
/// How many of the last bytes of the command's stderr an error quotes.
const STDERR_TAIL: usize = 1024;
/// How long the command may take to end by itself.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

impl Client {
    /// Reaches a host by running `COMMAND execctl stdio` in `/bin/sh`, and runs that again if the connection is
    /// lost. `command` is such as `ssh box` or `docker exec -i NAME`.
    ///
    /// This machine's home, PATH, toolchain variables and limits are left out of each `caller`. The far side fills in its
    /// own, and resolves relative directories and policy paths from where it starts.
    ///
    /// If no host answers, the error quotes what the command said:
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// let error = execd_client::Client::via("echo box is down >&2; false").await.unwrap_err();
    /// assert!(error.code == "disconnected" && error.message.ends_with("box is down"));
    /// # }
    /// ```
    pub async fn via(command: &str) -> Result<Self> {
        Route::new(Endpoint::Via(command.into())).connect().await
    }

    /// A client on a byte stream that leads to `execctl stdio`. It ends with the stream.
    pub fn over(
        reader: impl AsyncRead + Send + Unpin + 'static,
        writer: impl AsyncWrite + Send + Unpin + 'static,
    ) -> io::Result<Self> {
        bridge(BufReader::new(reader), writer, ()).map(|channel| Self::on(channel, None, true))
    }
}

/// Takes out of a request what is true only of this machine.
pub(crate) fn adapt(request: &mut Request) {
    // To the host a dropped link looks like a caller that exited, so it must wait while we reconnect.
    if request.cancel_on_disconnect && request.cancel_after_ms == 0 {
        request.cancel_after_ms = RECONNECT_TIMEOUT.as_millis() as u32;
    }
    match &mut request.action {
        Some(Action::Open(Open { caller: Some(caller), .. }))
        | Some(Action::Create(Create { caller: Some(caller), .. }))
        | Some(Action::PullImage(execd_proto::PullImage { caller: Some(caller), .. }))
        | Some(Action::Rebuild(Rebuild { caller: Some(caller), .. })) => {
            caller.env.clear();
            caller.upstream = None;
        }
        Some(action) => {
            if let Some(Some(caller)) = action.command_caller() {
                let local = [env::CERTIFICATES, env::REGISTRIES, env::JAVA_OPTIONS];
                caller.env.retain(|name, _| name != "PATH" && !local.iter().any(|it| it.contains(name)));
                caller.process_limits = None;
                caller.upstream = None;
            }
        }
        None => {}
    }
}

/// A channel whose packets travel over a stream. `kept` is dropped when either ends.
fn bridge(
    mut reader: impl AsyncRead + Send + Unpin + 'static,
    mut writer: impl AsyncWrite + Send + Unpin + 'static,
    kept: impl Send + 'static,
) -> io::Result<Channel> {
    let (near, far) = Channel::pair()?;
    tokio::spawn(async move {
        let _kept = kept;
        let outward = async {
            while let Ok(Some(packet)) = far.recv().await {
                if stream::write(&mut writer, &packet.bytes).await.is_err() {
                    // There may still be replies to read.
                    return tokio::time::sleep(EXIT_TIMEOUT).await;
                }
            }
        };
        let inward = async {
            while let Ok(Some(message)) = stream::read(&mut reader).await {
                if far.send_packet(&message).await.is_err() {
                    // The client has closed, and its last requests are still to be passed on.
                    return tokio::time::sleep(EXIT_TIMEOUT).await;
                }
            }
        };
        tokio::select! {
            () = outward => {}
            () = inward => {}
        }
    });
    Ok(near)
}

/// Runs the command, and exchanges `hello` through it.
pub(crate) async fn dial(command: &str) -> Result<Channel> {
    // A bare `execctl stdio` would reach this machine's host.
    if command.trim().is_empty() {
        let next = "Name a command such as `ssh box`.";
        return Err(Error::invalid("the way to the other machine is empty", next));
    }
    let line = format!("{} execctl stdio", command.trim_end());
    let failed = |why: &dyn std::fmt::Display| {
        let next =
            "Run that by hand: it must reach the machine, pass stdin on, and find execctl on the PATH there.";
        Error::new(Code::Disconnected, format_args!("no host answers through `{line}`: {why}"), next)
    };
    let (transport, mut stdin, stdout, stderr) = Transport::start(&line).map_err(|error| failed(&error))?;
    let (mut stdout, said) = (BufReader::new(stdout), tokio::spawn(stderr_tail(stderr)));
    match timeout(CONNECT_TIMEOUT, greet(&mut stdin, &mut stdout)).await {
        Ok(Ok(())) => bridge(stdout, stdin, transport).map_err(|error| failed(&error)),
        failure => {
            drop((stdin, stdout, transport));
            let said =
                timeout(2 * EXIT_TIMEOUT, said).await.ok().and_then(|said| said.ok()).unwrap_or_default();
            Err(match failure {
                Ok(Err(error)) if error.kind() != io::ErrorKind::UnexpectedEof => failed(&error),
                _ if !said.is_empty() => failed(&text::show_text(&said)),
                Ok(_) => failed(&"it ended without a word"),
                Err(_) => failed(&format_args!("it said nothing for {} s", CONNECT_TIMEOUT.as_secs())),
            })
        }
    }
}

/// Says `hello`, and reads to the end of the reply. A login may print anything first, so the reply is found by
/// its id, which is its first field.
async fn greet(stdin: &mut pipe::Sender, stdout: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
    let marked = Request { id: fresh_id(), ..Request::default() };
    let mark = marked.encode_to_vec();
    let hello = Request { action: Some(Hello {}.into()), ..marked }.encode_to_vec();
    // If the command has exited, the read below reports that.
    let _ = stream::write(stdin, &hello).await;
    let mut seen = Vec::new();
    let length = loop {
        if let Some(length) = seen.strip_suffix(&mark[..]).and_then(<[u8]>::last_chunk) {
            break u32::from_be_bytes(*length) as usize;
        }
        if seen.len() > MAX_BANNER {
            return Err(io::Error::other("it prints something else"));
        }
        seen.push(stdout.read_u8().await?);
    };
    if length <= hello.len() || length > execd_proto::MAX_FRAME {
        return Err(io::Error::other("it echoes or alters what is sent, as a terminal does; leave out -t"));
    }
    stdout.read_exact(&mut vec![0; length - mark.len()]).await.map(drop)
}

/// Reads stderr to its end, so that it neither fills up nor mixes with a command's.
async fn stderr_tail(mut stderr: pipe::Receiver) -> String {
    let mut said = Vec::with_capacity(2 * STDERR_TAIL);
    while stderr.read_buf(&mut said).await.is_ok_and(|count| count > 0) {
        said.drain(..said.len().saturating_sub(STDERR_TAIL));
    }
    String::from_utf8_lossy(&said).trim().into()
}

/// The command that carries the stream. It is ended and collected when this is dropped.
struct Transport(Option<Child>);

impl Transport {
    fn start(line: &str) -> io::Result<(Self, pipe::Sender, pipe::Receiver, pipe::Receiver)> {
        // Ctrl-C signals the whole process group, and the transport must survive to carry it to the command.
        let script = format!("trap '' INT QUIT; {line}");
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &script]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = shell.spawn()?;
        let piped = |end: Option<OwnedFd>| end.ok_or(io::ErrorKind::BrokenPipe);
        let (stdin, stdout, stderr) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        Ok((
            Self(Some(child)),
            pipe::Sender::from_owned_fd(piped(stdin.map(Into::into))?)?,
            pipe::Receiver::from_owned_fd(piped(stdout.map(Into::into))?)?,
            pipe::Receiver::from_owned_fd(piped(stderr.map(Into::into))?)?,
        ))
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        let Some(mut child) = self.0.take() else { return };
        let _ = std::thread::Builder::new().spawn(move || {
            if let Ok(None) = child.try_wait() {
                std::thread::sleep(EXIT_TIMEOUT);
                let _ = child.kill();
            }
            child.wait()
        });
    }
}

/// Lets the last packets of closed clients reach their streams. Await it before the runtime ends.
pub async fn flush() {
    // In the first turn the runtime sees the packets, and in the second it passes them on.
    tokio::task::yield_now().await;
    tokio::task::yield_now().await;
}
