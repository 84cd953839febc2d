//! What is only for a person at a terminal: questions, colour and progress.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::BorrowedFd;
use std::pin::pin;
use std::time::Duration;

use execd_client::Client;
use execd_proto::{Progress, ShowBranch};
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

/// Waits for `work`, showing on a terminal how far a commit or undo of the branch has come.
pub async fn with_progress<T>(client: &Client, name: &str, work: impl Future<Output = T>) -> T {
    let (mut work, mut shown) = (pin!(work), false);
    let showing = async {
        tokio::time::sleep(PROGRESS_AFTER).await;
        while let Ok(branch) = client.call(ShowBranch { name: name.into() }).await {
            if let Some(Progress { done, total }) = branch.progress {
                let count = if total == 0 { String::new() } else { format!(": {done} of {total} paths") };
                write(&format!("\r{} {name}{count}\x1b[K", branch.state().name()));
                shown = true;
            }
            tokio::time::sleep(PROGRESS_EVERY).await;
        }
    };
    let done = tokio::select! {
        done = &mut work => done,
        () = showing, if isatty(stderr()) => work.await,
    };
    if shown {
        write("\r\x1b[K");
    }
    done
}
