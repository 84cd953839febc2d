//! Starting an image process, and checking what it says.

use std::io::{self, PipeReader};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use execd_image::{Order, Report, Task};
use execd_proto::{Code, Error, Result, Retry};
use execd_sandbox::handshake;
use execd_sandbox::user::User;
use tokio::io::Interest;
use tokio_seqpacket::UnixSeqpacket;

use crate::cell::{Process, kill, last_words};
use crate::context::Context;

/// The resolver's variables.
const INHERITED: [&str; 2] = ["LOCALDOMAIN", "RES_OPTIONS"];
/// The errors that it may give.
const CODES: [Code; 9] = {
    use Code::*;
    [InvalidRequest, NotFound, WrongType, TooLarge, Ambiguous, Busy, Denied, Unsupported, Io]
};

/// Killed when dropped.
pub(super) struct ImageProcess {
    child: Process,
    reports: UnixSeqpacket,
    stderr: PipeReader,
}

pub(super) async fn start(
    host: &Context,
    owner: &User,
    task: Task,
    fds: &[BorrowedFd<'_>],
) -> Result<ImageProcess> {
    let started = async {
        let ((reports, far), (stderr, far_stderr)) = (UnixSeqpacket::pair()?, io::pipe()?);
        handshake::send(&reports, &Order { owner: owner.clone(), task }, fds)?;
        rustix::io::ioctl_fionbio(&far, false)?;
        rustix::io::ioctl_fionbio(&stderr, true)?;
        let mut command = Command::new(&host.config.launcher);
        command.arg0("execd").arg(execd_image::ARG).env_clear().current_dir("/");
        command.envs(INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
        command.stdin(OwnedFd::from(far)).stdout(Stdio::null()).stderr(far_stderr);
        io::Result::Ok(ImageProcess { child: Process::spawn(command).await?, reports, stderr })
    };
    started.await.map_err(|error| broke(format_args!("did not start: {error}")))
}

impl ImageProcess {
    /// The next report. A failure is an error.
    pub async fn report(&mut self) -> Result<Report> {
        let report = self.reports.as_async_fd().async_io(Interest::READABLE, |it| handshake::recv(it));
        let Some(report) = self.child.hang_watch().unless_hung(report).await else {
            tracing::warn!("an image process hung");
            self.end().await;
            return Err(broke("hung, and was killed"));
        };
        match report {
            Ok((Report::Failed(error), _)) => {
                let code = CODES.into_iter().find(|it| error.is(*it)).unwrap_or(Code::Internal);
                Err(Error::new(code, &error.message, &error.next).with_retry(error.retry()))
            }
            Ok((Report::Pulled(image), _)) if !image.is_sound() => Err(unsound()),
            Ok((report, _)) => Ok(report),
            Err(_) => Err(broke(self.end().await + &last_words(&self.stderr))),
        }
    }

    /// Kills it, and says how it ended. After this it writes nothing more.
    pub async fn end(&mut self) -> String {
        kill(&mut self.child).await
    }
}

pub(super) fn unsound() -> Error {
    Error::internal("the image process gave an unsound answer")
}

fn broke(how: impl std::fmt::Display) -> Error {
    let next = "Try again; if it lasts, show this to the operator.";
    Error::new(Code::Io, format_args!("the image process {how}"), next).with_retry(Retry::Later)
}
