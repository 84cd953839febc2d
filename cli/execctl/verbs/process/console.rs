//! What passes from the caller to a command while its output is shown: keys, signals and the terminal's size.

use std::future::pending;

use execd_client::Client;
use execd_proto::{Error, Resize, Result, fresh_id};
use futures_util::future::select_all;
use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryFutureExt};
use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::Notify;

use super::stdio;

/// INT and QUIT go to the command, TERM and HUP end this process, and WINCH resizes the command's terminal.
const CAUGHT: [Signal; 5] = [Signal::INT, Signal::QUIT, Signal::TERM, Signal::HUP, Signal::WINCH];

pub struct Console<'a> {
    pub client: &'a Client,
    pub command: &'a str,
    /// Stdin is sent to the command.
    pub sends_stdin: bool,
    /// The end of stdin closes the command's.
    pub closes_stdin: bool,
    /// The caller's terminal is raw, so an escape is the only way out.
    pub raw: bool,
    /// The command's terminal keeps the size of the caller's.
    pub follows_size: bool,
    /// Notified when Esc or Ctrl-C is typed at a raw terminal.
    pub cancelled: Option<&'a Notify>,
}

/// Why the caller stopped following a command that had not ended.
pub enum Interruption {
    Signalled(Signal),
    /// Enter `~` `.` was typed.
    Escaped,
    /// Nothing reads the output any more.
    PipeClosed,
    Failed(Error),
}

/// Signals that no longer end this process, and wait to be acted on.
pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    pub fn catch() -> Result<Self> {
        // Under `nohup`, a hang-up stays ignored.
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let ignored =
            status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:\t")?, 16).ok());
        let heeded = |signal: &Signal| *signal != Signal::HUP || ignored.unwrap_or(0) & 1 == 0;
        let catch = |signal: Signal| Ok((signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?));
        let caught: std::io::Result<_> = CAUGHT.into_iter().filter(heeded).map(catch).collect();
        caught.map(Self).map_err(Error::internal)
    }

    pub async fn next(&mut self) -> Signal {
        let at = select_all(self.0.iter_mut().map(|(_, stream)| Box::pin(stream.recv()))).await.1;
        self.0[at].0
    }

    /// The next that is not a change of the terminal's size.
    pub async fn interruption(&mut self) -> Signal {
        loop {
            match self.next().await {
                Signal::WINCH => {}
                signal => return signal,
            }
        }
    }
}

impl Console<'_> {
    /// Serves the caller until it leaves. Stdin is first read when `exists` is notified.
    pub async fn serve(&self, signals: &mut Signals, exists: &Notify) -> Interruption {
        let typing = async {
            exists.notified().await;
            match self.send_stdin().await {
                Some(interruption) => interruption,
                None => pending().await,
            }
        };
        tokio::select! {
            interruption = typing => interruption,
            interruption = self.pass_signals(signals) => interruption,
        }
    }

    async fn pass_signals(&self, signals: &mut Signals) -> Interruption {
        let mut passed = FuturesUnordered::new();
        loop {
            let signal = tokio::select! {
                signal = signals.next() => signal,
                // The command has ended, so the signal ends this process, which may be blocked writing its output.
                Some(Err(signal)) = passed.next() => return Interruption::Signalled(signal),
            };
            let command = self.command.into();
            match signal {
                Signal::TERM | Signal::HUP => return Interruption::Signalled(signal),
                // A request is sent at once, and this one fails only if the command has ended.
                Signal::WINCH if self.follows_size => {
                    drop(self.client.call(Resize { command, size: stdio::terminal_size() }));
                }
                Signal::WINCH => {}
                _ => {
                    let request =
                        execd_proto::Signal { command, signal: signal.as_raw().unsigned_abs(), tree: false };
                    passed.push(self.client.call(request).map_err(move |_| signal));
                }
            }
        }
    }

    async fn send_stdin(&self) -> Option<Interruption> {
        if !self.sends_stdin {
            return None;
        }
        // A retry feeds a file or pipe from its start again, and that part is skipped. Typing is always new.
        let writer =
            if self.closes_stdin && !stdio::stdin_is_terminal() { String::new() } else { fresh_id() };
        let (mut theirs, mut ours) = (self.client.stdin(self.command, &writer), stdio::read_stdin());
        let (mut escape, mut open) = (Escape::default(), true);
        while let Some(read) = ours.recv().await {
            let data = match read {
                Ok(data) => data,
                // `nohup` leaves a stdin that cannot be read.
                Err(error) if error.raw_os_error() == Some(rustix::io::Errno::BADF.raw_os_error()) => break,
                // Do not close the command's stdin, or it would take the truncated input for all of it.
                Err(error) => return Some(Interruption::Failed(stdio::unreadable_stdin(error))),
            };
            let (data, escaped) = if self.raw { escape.filter(&data) } else { (data, false) };
            if let Some(cancelled) = self.cancelled.filter(|_| self.raw && is_cancel(&data)) {
                cancelled.notify_one();
            }
            open = open && theirs.write(data).await.is_ok();
            if escaped {
                return Some(Interruption::Escaped);
            }
            if !open && !self.raw {
                return None;
            }
        }
        if self.closes_stdin {
            let _ = theirs.close().await;
        }
        None
    }
}

/// Whether these keys are Esc or Ctrl-C: plain, in kitty's protocol with any lock keys, or in xterm's modifyOtherKeys.
fn is_cancel(keys: &[u8]) -> bool {
    let is_encoded = |sequence: &[u8]| {
        let is_kittys = sequence.ends_with(b"u")
            && [&b"[27u"[..], b"[27;", b"[99;"].iter().any(|it| sequence.starts_with(it));
        is_kittys || sequence == b"[27;5;99~"
    };
    keys.ends_with(b"\x1b") || keys.contains(&3) || keys.split(|byte| *byte == 0x1b).skip(1).any(is_encoded)
}

/// Watches typed keys for `~` `.` at the start of a line, as ssh does. `~` `~` there types one `~`.
#[derive(Clone, Copy, Default)]
enum Escape {
    #[default]
    LineStart,
    Tilde,
    MidLine,
}

impl Escape {
    /// The keys to pass on, and whether the escape followed them.
    fn filter(&mut self, keys: &[u8]) -> (bytes::Bytes, bool) {
        let mut passed = Vec::with_capacity(keys.len() + 1);
        for &key in keys {
            match (*self, key) {
                (Self::LineStart, b'~') => {
                    *self = Self::Tilde;
                    continue;
                }
                (Self::Tilde, b'.') => return (passed.into(), true),
                (Self::Tilde, key) if key != b'~' => passed.extend([b'~', key]),
                _ => passed.push(key),
            }
            *self = if matches!(key, b'\r' | b'\n') { Self::LineStart } else { Self::MidLine };
        }
        (passed.into(), false)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn esc_and_ctrl_c_are_known_however_the_terminal_sends_them() {
        for keys in ["\x1b", "a\x03", "\x1b[27u", "\x1b[27;129u", "\x1b[99;5u", "\x1b[27;5;99~"] {
            assert!(super::is_cancel(keys.as_bytes()), "{keys:?}");
        }
        for keys in ["[27u", "\x1b[A", "\x1bb", "\x1b[13u", "\x1b[27;1R"] {
            assert!(!super::is_cancel(keys.as_bytes()), "{keys:?}");
        }
    }

    #[test]
    fn only_tilde_dot_at_the_start_of_a_line_escapes() {
        for (typed, passed, escaped) in [
            ("~.", "", true),
            ("a\r~.b", "a\r", true),
            ("a~.", "a~.", false),
            ("~~.", "~.", false),
            ("~/x", "~/x", false),
        ] {
            let filtered = super::Escape::default().filter(typed.as_bytes());
            assert_eq!(filtered, (passed.into(), escaped), "{typed:?}");
        }
    }
}
