//! From what a request asks for to what a new process is given.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use bytes::Bytes;
use execd_proto::{Code, Error, Result, TerminalSize, text};
use rustix::fs::{Mode, OFlags};
use rustix::pipe::{PipeFlags, pipe_with};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::terminal;
use crate::sys::{self, Attributes, Image};

pub(super) const LISTED_LINE_BYTES: usize = 256;
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Variables by name.
pub(crate) type Env = BTreeMap<String, String>;

/// A command to start.
pub(super) struct Launch {
    pub argv: Vec<Vec<u8>>,
    pub env: Env,
    /// The names of the caller's variables that are not passed.
    pub withheld: Vec<String>,
    pub cwd: OwnedFd,
    pub stdin: Bytes,
    pub keep_stdin: bool,
    pub terminal: Option<TerminalSize>,
    pub timeout: Option<Duration>,
    pub every_byte: bool,
    pub one_stream: bool,
    pub attributes: Attributes,
}

/// Our ends of a command's standard descriptors.
pub(super) enum Ends {
    Pipes { stdin: Option<AsyncFd<OwnedFd>>, stdout: AsyncFd<OwnedFd>, stderr: Option<AsyncFd<OwnedFd>> },
    Terminal(terminal::Pty),
}

impl Launch {
    /// Checks the arguments and the environment, and opens the standard descriptors.
    pub fn prepare(mut self) -> Result<(Image, Ends)> {
        let Some(program) = self.argv.first().filter(|program| !program.is_empty()) else {
            let next = "Give a program in `argv`, or a `shell` line.";
            return Err(Error::invalid("no program is named", next));
        };
        if let Some(name) = self.env.keys().find(|name| name.is_empty() || name.contains('=')) {
            let next = "Use a name that is not empty and has no `=`.";
            return Err(Error::invalid(format_args!("{name:?} cannot name a variable"), next));
        }
        if self.terminal.is_some() {
            self.env.entry("TERM".into()).or_insert(execd_proto::env::DEFAULT_TERM.into());
        }
        let paths =
            c_strings(candidates(program, self.env.entry("PATH".into()).or_insert(DEFAULT_PATH.into())))?;
        let env = c_strings(self.env.iter().map(|(name, value)| format!("{name}={value}").into()))?;
        let (stdio, ends) = self.open_stdio().map_err(|error| cannot_start(&error))?;
        let (argv, terminal) = (c_strings(self.argv)?, self.terminal.is_some());
        let Self { cwd, attributes, .. } = self;
        let (limits, cgroup) = (Vec::new(), None);
        Ok((Image { paths, argv, env, cwd, stdio, terminal, attributes, limits, cgroup }, ends))
    }

    fn open_stdio(&self) -> io::Result<([OwnedFd; 3], Ends)> {
        if let Some(size) = self.terminal {
            let pty = terminal::Pty::open(size)?;
            let stdio = [pty.slave.try_clone()?, pty.slave.try_clone()?, pty.slave.try_clone()?];
            return Ok((stdio, Ends::Terminal(pty)));
        }
        // Not an empty pipe: programs such as ripgrep take a pipe to mean that there is input to work on.
        let (their_stdin, stdin) = if self.stdin.is_empty() && !self.keep_stdin {
            (rustix::fs::open("/dev/null", OFlags::CLOEXEC, Mode::empty())?, None)
        } else {
            let (theirs, ours) = pipe_with(PipeFlags::CLOEXEC)?;
            (theirs, Some(watched(ours, Interest::WRITABLE)?))
        };
        let (stdout, their_stdout) = pipe_with(PipeFlags::CLOEXEC)?;
        let (stderr, their_stderr) = if self.one_stream {
            (None, their_stdout.try_clone()?)
        } else {
            let (ours, theirs) = pipe_with(PipeFlags::CLOEXEC)?;
            (Some(watched(ours, Interest::READABLE)?), theirs)
        };
        let stdout = watched(stdout, Interest::READABLE)?;
        Ok(([their_stdin, their_stdout, their_stderr], Ends::Pipes { stdin, stdout, stderr }))
    }

    /// The command line as listings show it.
    pub fn line(&self) -> String {
        let plain = |c: char| c.is_alphanumeric() || "%+,-./:=@_".contains(c);
        let words = self.argv.iter().map(|word| match String::from_utf8_lossy(word) {
            word if !word.is_empty() && word.chars().all(plain) => word.into(),
            word => format!("'{}'", word.replace('\'', r"'\''")),
        });
        let line = words.collect::<Vec<_>>().join(" ");
        if line.len() <= LISTED_LINE_BYTES {
            return line;
        }
        format!("{}…", &line[..line.floor_char_boundary(LISTED_LINE_BYTES)])
    }
}

pub(super) fn watched(fd: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    sys::register(fd, interest)
}

/// The arguments of a request as bytes.
pub(super) fn arguments(words: Vec<String>, quoted: bool) -> Result<Vec<Vec<u8>>> {
    let decode = |word: String| match quoted {
        false => Ok(word.into_bytes()),
        true => text::decode_path(&word).map(Vec::from).ok_or_else(|| {
            Error::invalid(format_args!("the quoting of {word} is broken"), "Quote it as git quotes a path.")
        }),
    };
    words.into_iter().map(decode).collect()
}

/// Where a program may be.
fn candidates(program: &[u8], path: &str) -> Vec<Vec<u8>> {
    // No file has so long a name, and a copy for each directory would be large.
    if program.contains(&b'/') || program.len() > libc::NAME_MAX as usize {
        return vec![program.into()];
    }
    path.split(':')
        .map(|dir| [if dir.is_empty() { "." } else { dir }.as_bytes(), b"/", program].concat())
        .collect()
}

fn c_strings(strings: impl IntoIterator<Item = Vec<u8>>) -> Result<Vec<CString>> {
    let nul = |_| Error::invalid("an argument or variable holds a NUL byte", "Send such data on stdin.");
    strings.into_iter().map(|string| CString::new(string).map_err(nul)).collect()
}

/// The refusal of a command for which no process could be made.
pub(super) fn cannot_start(error: &io::Error) -> Error {
    let message = format_args!("cannot start the command: {error}");
    match error.raw_os_error() {
        Some(libc::EAGAIN | libc::ENOMEM | libc::EMFILE | libc::ENFILE | libc::ENOSPC) => {
            Error::new(Code::Busy, message, "Kill a command that `ps` lists, then send this again.")
        }
        Some(libc::EACCES) => Error::new(Code::Io, message, "Start it in a directory that can be entered."),
        _ => Error::internal(message),
    }
}
