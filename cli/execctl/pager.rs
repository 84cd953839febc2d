//! Long output for a person at a terminal, through the pager that git would use.

use std::ffi::OsString;
use std::io::Write;
use std::process::{Child, Command, Stdio};

use execd_proto::Result;
use rustix::stdio::{stderr, stdout};
use rustix::termios::isatty;
use tokio::signal::unix::{SignalKind, signal};

use crate::{report, terminal};

/// Writes to the pager, or else to stdout. Dropping it waits until the person has left the pager.
pub struct Pager {
    /// Started at the first output, so that an early error is not paged.
    command: Option<Command>,
    running: Option<Child>,
}

impl Pager {
    pub fn new(wanted: bool) -> Self {
        Self { command: wanted.then(command).flatten(), running: None }
    }

    /// If the person has left the pager, the program ends quietly.
    pub fn write(&mut self, text: &str) -> Result<()> {
        if let Some(mut command) = self.command.take_if(|_| !text.is_empty()) {
            self.running = command.stdin(Stdio::piped()).spawn().ok();
            // These keys are the pager's. Were execctl to die of one, the shell and the pager would both read the
            // terminal.
            for key in self.running.iter().flat_map(|_| [SignalKind::interrupt(), SignalKind::quit()]) {
                let _ = signal(key);
            }
        }
        let Some(pager) = &mut self.running else { return report::out(text) };
        if pager.stdin.as_mut().is_some_and(|input| input.write_all(text.as_bytes()).is_ok()) {
            return Ok(());
        }
        std::process::exit(if pager.wait().is_ok_and(|status| status.success()) { 0 } else { 1 })
    }

    /// Ends with text that is for stderr.
    pub fn finish(mut self, notes: &str) -> Result<()> {
        // A pager would draw over what goes to its terminal by another way.
        if isatty(stdout()) && isatty(stderr()) {
            return self.write(notes);
        }
        terminal::write(notes);
        Ok(())
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        // This closes its input first.
        self.running.iter_mut().for_each(|pager| _ = pager.wait());
    }
}

fn command() -> Option<Command> {
    let mut command = match ["GIT_PAGER", "PAGER"].into_iter().find_map(std::env::var_os) {
        Some(line) if line.is_empty() || line == "cat" => return None,
        Some(line) => {
            let mut shell = Command::new("/bin/sh");
            shell.arg("-c").arg(line);
            shell
        }
        // There `less` would only complain, and wait for a key.
        None if std::env::var_os("TERM").is_none_or(|it| it.is_empty() || it == "dumb") => return None,
        None => Command::new("less"),
    };
    // Quit if it fits one screen, show colours, and leave the text on the screen.
    command.env("LESS", std::env::var_os("LESS").unwrap_or(OsString::from("FRX")));
    Some(command)
}
