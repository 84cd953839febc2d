//! Starting a command, and staying with it until it ends or its caller leaves.

use std::process::ExitCode;
use std::time::Duration;

use execd_client::process::{Running, Start};
use execd_proto::{Call, Effect, Error, ExecResult, Kill, Result};
use rustix::process::Signal;
use tokio::sync::Notify;

use super::ask::Asker;
use super::console::{Console, Interruption, Signals};
use super::exit::{by_signal, exit_after, exit_as};
use super::stdio::{self, RawMode};
use crate::report;
use crate::session::Session;

/// How long a caller that is leaving waits for its command to be ended. The host ends it in any case.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// What of the caller's is connected to a command.
#[derive(Default)]
pub struct Attachment<'a> {
    pub sends_stdin: bool,
    pub tty: bool,
    pub follows_size: bool,
    pub asker: Option<Asker<'a>>,
    /// As in [`Console`].
    pub cancelled: Option<&'a Notify>,
}

/// Runs a command as if it were this process.
pub async fn run_attached<C: Start + Call<Result = ExecResult>>(
    session: &Session,
    action: C,
    attachment: Attachment<'_>,
) -> Result<ExitCode> {
    match follow(session, action, attachment, &mut Signals::catch()?).await? {
        Followed::Read(running) => {
            let answer = running.finish().await?;
            super::denied::report(session, &answer.result.denied, answer.result.ending.as_ref());
            let ending = answer.result.ending.clone();
            report::answer::<C>(session.json, answer, |_| Ok(()))?;
            exit_as(ending.as_ref())
        }
        Followed::Left(code) => Ok(code),
    }
}

/// How far a command was followed.
pub enum Followed {
    /// To the end of its output.
    Read(Box<Running>),
    /// The caller was interrupted first, and exits with this code.
    Left(ExitCode),
}

/// Starts a command, and passes its streams and the caller's signals through.
pub async fn follow(
    session: &Session,
    action: impl Start,
    attachment: Attachment<'_>,
    signals: &mut Signals,
) -> Result<Followed> {
    let running = session.client.start(&session.id, action, (!session.id_given).then_some(Duration::ZERO));
    pass_through(session, running, attachment, signals).await
}

async fn pass_through(
    session: &Session,
    mut running: Running,
    Attachment { sends_stdin, tty, follows_size, asker, cancelled }: Attachment<'_>,
    signals: &mut Signals,
) -> Result<Followed> {
    let Session { client, id, .. } = session;
    let mut raw = (tty && !session.json).then(RawMode::enter).flatten();
    if raw.is_some() && asker.is_some() {
        stdio::model_screen();
    }
    let console = Console {
        client,
        command: id,
        sends_stdin,
        closes_stdin: true,
        raw: raw.is_some(),
        follows_size,
        cancelled,
    };
    let exists = Notify::new();
    let showing = async {
        while let Some(part) = running.next().await? {
            exists.notify_one();
            if !session.json && !stdio::write_output(part.gap_bytes, part.chunks).await.map_err(Stop::left)? {
                return Err(Stop::Left(Interruption::PipeClosed));
            }
        }
        Ok(())
    };
    let shown = tokio::select! {
        shown = showing => shown,
        never = super::preparing::report(client, id) => match never {},
        interruption = console.serve(signals, &exists) => Err(Stop::Left(interruption)),
        Some(error) = async { asker.as_ref()?.serve().await.err() } => Err(Stop::left(error)),
    };
    match shown {
        Ok(()) => {
            stdio::restore(raw.take(), running.ending());
            Ok(Followed::Read(running.into()))
        }
        Err(Stop::Refused(error)) => {
            raw.iter_mut().for_each(|raw| raw.exited_cleanly = error.effect() == Effect::None);
            Err(error)
        }
        Err(Stop::Left(interruption)) => {
            drop(raw);
            // After a signal or a failure, a caller with an id may come back for the rest of the output.
            let leaving = async {
                // Kill before releasing the output: once that is released, a held run may finish and commit.
                let killed =
                    (!session.id_given).then(|| client.call(Kill { command: id.clone(), grace_ms: None }));
                if !session.id_given
                    || matches!(interruption, Interruption::PipeClosed | Interruption::Escaped)
                {
                    running.release().await;
                }
                if let Some(killed) = killed {
                    let _ = killed.await;
                    let _ = running.finish().await;
                }
            };
            tokio::select! {
                () = leaving => {}
                _ = signals.next() => {}
                () = tokio::time::sleep(KILL_TIMEOUT) => {}
            }
            match interruption {
                Interruption::Escaped if !session.id_given => Ok(by_signal(Signal::HUP)),
                interruption => exit_after(interruption),
            }
            .map(Followed::Left)
        }
    }
}

/// Why output stopped before its end.
enum Stop {
    /// The peer refused or failed, so there is no command of ours to end.
    Refused(Error),
    Left(Interruption),
}

impl Stop {
    fn left(error: Error) -> Self {
        Self::Left(Interruption::Failed(error))
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}
