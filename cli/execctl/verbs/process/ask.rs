//! `run --ask`: the host holds a connection that it would refuse, and makes a grant request. The person at the
//! terminal answers it here.

use std::fs::File;
use std::time::Duration;

use execd_proto::text::show_line;
use execd_proto::{Grant, GrantState, ListGrants, Result, ShowGrant, Wait};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::stdio::{stderr, stdin};
use rustix::termios::{self, InputModes, LocalModes, OptionalActions, OutputModes, QueueSelector, Termios};

use super::stdio;
use crate::session::Session;
use crate::{report, terminal};

/// The keyboard is polled, since a blocking read could not be cancelled.
const POLL_EVERY: Duration = Duration::from_millis(20);

pub struct Asker<'a> {
    session: &'a Session,
    keyboard: File,
}

impl<'a> Asker<'a> {
    /// Gives nothing if nobody is at a terminal.
    pub async fn find(session: &'a Session) -> Result<Option<Self>> {
        let keyboard = match termios::isatty(stdin()) {
            true => stdin().try_clone_to_owned().map(File::from),
            false => File::open("/dev/tty"),
        };
        let Some(keyboard) = keyboard.ok().filter(|_| termios::isatty(stderr())) else { return Ok(None) };
        // Fails now for a caller in the agent role, who could not answer a request later.
        session.client.call(ListGrants { name: session.name.clone(), ..ListGrants::default() }).await?;
        Ok(Some(Self { session, keyboard }))
    }

    /// Puts each of the command's requests to the person. Ends only with the command or the connection.
    pub async fn serve(&self) -> Result<()> {
        let Session { client, name, id, .. } = self.session;
        let mut requests = client.follow_grants(name);
        loop {
            let grant = requests.next().await?;
            if grant.command != *id || grant.state() != GrantState::Pending {
                continue;
            }
            let question = Question::put(&self.keyboard, &grant).await;
            let yes = tokio::select! {
                yes = question.answer() => yes,
                _ = client.call(ShowGrant { request: grant.request.clone(), wait: true }) => {
                    terminal::write("\nexecctl: that no longer waits for an answer\n");
                    continue;
                }
                Ok(_) = client.wait(Wait { command: id.clone(), ..Wait::default() }) => {
                    terminal::write("\n");
                    return Ok(());
                }
            };
            match client.answer_grant(name, &grant.request, yes).await {
                Ok(grant) if yes => {
                    let (execctl, request) = (&self.session.invocation, show_line(&grant.request));
                    note!("execctl: allowed until `{execctl} grant revoke {request}`");
                }
                Ok(_) => {}
                Err(error) => report::refusal(&error),
            }
        }
    }
}

/// The terminal, taken from the command: its output cannot redraw the question, and it does not get the answer.
struct Question<'a> {
    keyboard: &'a File,
    before: Option<Termios>,
    _paused: stdio::Paused,
}

impl<'a> Question<'a> {
    async fn put(keyboard: &'a File, grant: &Grant) -> Self {
        let (_paused, before) = (stdio::pause().await, termios::tcgetattr(keyboard).ok());
        if let Some(mut cooked) = before.clone() {
            cooked.local_modes |= LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
            cooked.input_modes |= InputModes::ICRNL;
            cooked.output_modes |= OutputModes::OPOST;
            let _ = termios::tcsetattr(keyboard, OptionalActions::Now, &cooked);
        }
        // Drop type-ahead: a command can make the terminal send input, which must not count as a yes.
        let _ = termios::tcflush(keyboard, QueueSelector::IFlush);
        let hosts = grant.resolved.as_ref().map(|it| it.allow_net.join(" ")).unwrap_or_default();
        terminal::write(&format!("\x1b[m\nexecctl: let this workspace reach {}? [y/N] ", show_line(&hosts)));
        Self { keyboard, before, _paused }
    }

    async fn answer(&self) -> bool {
        while poll(&mut [PollFd::new(self.keyboard, PollFlags::IN)], Some(&Timespec::default())) != Ok(1) {
            tokio::time::sleep(POLL_EVERY).await;
        }
        let mut line = [0; 4096];
        let length = rustix::io::read(self.keyboard, &mut line).unwrap_or(0);
        matches!(&line[..length].trim_ascii().to_ascii_lowercase()[..], b"y" | b"yes")
    }
}

impl Drop for Question<'_> {
    fn drop(&mut self) {
        if let Some(before) = &self.before {
            let _ = termios::tcsetattr(self.keyboard, OptionalActions::Now, before);
        }
    }
}
