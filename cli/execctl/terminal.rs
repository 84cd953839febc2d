//! What is only for a person at a terminal: questions, colour and progress.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::BorrowedFd;
use std::pin::pin;
use std::time::Duration;

use execd_client::Client;
use execd_proto::{BranchState, Progress, ShowBranch};
use rustix::stdio::{dup2_stdin, stderr, stdin};
use rustix::termios::{QueueSelector, isatty, tcflush};

/// Work that ends sooner shows no progress.
const PROGRESS_AFTER: Duration = Duration::from_millis(500);
const PROGRESS_EVERY: Duration = Duration::from_millis(100);

pub fn has_colour(stream: BorrowedFd) -> bool {
    let variable = |name| std::env::var_os(name).unwrap_or_default();
    isatty(stream) && variable("NO_COLOR").is_empty() && variable("TERM") != "dumb"
}

/// Writes to stderr as it is.
pub fn write(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}

/// The keyboard of someone who sees stderr.
pub struct Terminal(File);

impl Terminal {
    /// Takes the terminal, if stdin and stderr are one. Stdin becomes /dev/null, so that a thread that still
    /// forwards it to a command cannot swallow the answer.
    pub fn take() -> Option<Self> {
        let keyboard = (isatty(stdin()) && isatty(stderr())).then(|| stdin().try_clone_to_owned())?.ok()?;
        dup2_stdin(File::open("/dev/null").ok()?).ok()?;
        Some(Self(keyboard.into()))
    }

    /// Forgets what was typed so far, or what a command made the terminal send.
    pub fn discard_input(&self) {
        let _ = tcflush(&self.0, QueueSelector::IFlush);
    }

    /// Asks for yes or no. Any other answer is `None`.
    pub async fn ask(self, question: &str) -> Option<bool> {
        write(question);
        let typed = tokio::task::spawn_blocking(|| BufReader::new(self.0).lines().next()?.ok());
        let Some(typed) = typed.await.ok().flatten() else {
            write("\n");
            return None;
        };
        match &*typed.trim().to_lowercase() {
            "y" | "yes" => Some(true),
            "n" | "no" => Some(false),
            _ => None,
        }
    }
}

/// A line on stderr that is written over. It is erased when dropped.
#[derive(Default)]
pub struct StatusLine {
    is_shown: bool,
}

impl StatusLine {
    pub fn show(&mut self, text: &str) {
        write(&format!("\r{text}\x1b[K"));
        self.is_shown = true;
    }

    pub fn erase(&mut self) {
        if std::mem::take(&mut self.is_shown) {
            write("\r\x1b[K");
        }
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.erase();
    }
}

/// Waits for `work`, and runs `showing` until then.
pub async fn while_showing<T>(showing: impl Future<Output = ()>, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    tokio::select! {
        done = &mut work => done,
        () = showing => work.await,
    }
}

/// Waits for `work`, showing on a terminal how far the branch's creation, commit, undo or update has come.
pub async fn with_progress<T>(client: &Client, name: &str, work: impl Future<Output = T>) -> T {
    while_showing(show_progress(client, name, |_| true), work).await
}

/// The same, for work that goes on to use the terminal once it has made the branch.
pub async fn with_creation_progress<T>(client: &Client, name: &str, work: impl Future<Output = T>) -> T {
    while_showing(show_progress(client, name, |state| state == BranchState::Creating), work).await
}

async fn show_progress(client: &Client, name: &str, lasts: fn(BranchState) -> bool) {
    if !isatty(stderr()) {
        return;
    }
    let mut line = StatusLine::default();
    tokio::time::sleep(PROGRESS_AFTER).await;
    while let Ok(branch) = client.call(ShowBranch { name: name.into() }).await
        && lasts(branch.state())
    {
        match branch.progress {
            Some(Progress { done, total }) => {
                let count = if total == 0 { String::new() } else { format!(": {done} of {total} paths") };
                let is_open = branch.state() == BranchState::Open;
                let doing = if is_open { "updating".into() } else { branch.state().name() };
                line.show(&format!("{doing} {name}{count}"));
            }
            None => line.erase(),
        }
        tokio::time::sleep(PROGRESS_EVERY).await;
    }
}
