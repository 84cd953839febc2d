//! Starting a launcher, and receiving its reports.

use std::io::{self, PipeReader, Read};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use execd_policy::Backend;
use execd_proto::{Error, Result};
use execd_sandbox::order::{Built, LAUNCHER_ARG, Order, Report};
use execd_sandbox::user::User;
use execd_sandbox::{failed, handshake, sys};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::process::Process;

/// How long a launcher may take. It opens the owner's paths, which may be on a filesystem that hangs.
const LAUNCH_TIME: Duration = Duration::from_secs(30);

/// Expects one kind of [`Report`], and takes out what it carries.
macro_rules! report {
    ($kind:ident) => {
        |report| matches!(report, execd_sandbox::order::Report::$kind).then_some(())
    };
    ($kind:ident(_)) => {
        |report| if let execd_sandbox::order::Report::$kind(carried) = report { Some(carried) } else { None }
    };
}
pub(super) use report;

pub struct Launcher {
    pub process: Process,
    /// The cell inherits it. Neither is trusted with the host's log or terminal.
    pub stderr: PipeReader,
}

/// The host's end of a socket on which reports come, and which then becomes a channel.
pub type Socket = AsyncFd<OwnedFd>;

/// The host's end, and the launcher's.
pub fn socketpair() -> io::Result<(Socket, OwnedFd)> {
    let (near, far) = handshake::pair()?;
    rustix::io::ioctl_fionbio(&near, true)?;
    Ok((sys::register(near)?, far))
}

impl Launcher {
    pub async fn start(program: &Path, order: &Order, fds: &[BorrowedFd<'_>]) -> Result<(Self, Socket)> {
        Self::spawn(program, order, fds).await.map_err(failed)
    }

    async fn spawn(program: &Path, order: &Order, fds: &[BorrowedFd<'_>]) -> io::Result<(Self, Socket)> {
        let (near, far) = socketpair()?;
        handshake::send(&near, order, fds)?;
        let (stderr, far_stderr) = io::pipe()?;
        rustix::io::ioctl_fionbio(&stderr, true)?;
        rustix::io::ioctl_fionbio(&far_stderr, true)?;

        let mut command = Command::new(program);
        command.arg0("execd").arg(LAUNCHER_ARG).env_clear().current_dir("/");
        command.envs(execd_sandbox::pretended_landlock());
        if matches!(order, Order::Build(spec) if spec.backend == Backend::Landlock) {
            // With no /tmp of its own, the cell makes its directories where the host would.
            command.env("TMPDIR", std::path::absolute(std::env::temp_dir()).unwrap_or("/tmp".into()));
        }
        command.stdin(far).stdout(Stdio::null()).stderr(far_stderr);
        Ok((Self { process: Process::spawn(command).await?, stderr }, near))
    }

    /// The next report, which must be `expected` and come with `N` descriptors.
    pub async fn report<T, const N: usize>(
        &mut self,
        socket: &Socket,
        expected: fn(Report) -> Option<T>,
    ) -> Result<(T, [OwnedFd; N])> {
        let (report, fds) = self.report_with_any(socket, expected).await?;
        Ok((report, handshake::exactly(fds).map_err(failed)?))
    }

    /// The same, for a report that says how many descriptors it comes with.
    pub async fn report_with_any<T>(
        &mut self,
        socket: &Socket,
        expected: fn(Report) -> Option<T>,
    ) -> Result<(T, Vec<OwnedFd>)> {
        match socket.async_io(Interest::READABLE, |socket| handshake::recv(socket)).await {
            Ok((Report::Failed(error), _)) => Err(error),
            Ok((report, fds)) => {
                let report = expected(report)
                    .ok_or_else(|| Error::internal("the launcher sent an unexpected report"))?;
                Ok((report, fds))
            }
            Err(_) => {
                let ended = self.process.wait().await + &last_words(&self.stderr);
                Err(failed(io::Error::other(format!("the launcher {ended}"))))
            }
        }
    }

    /// Waits for a cell's first process to be built. It comes with its mount namespace, mount table and attic.
    pub async fn built(&mut self, socket: &Socket) -> Result<(Process, Built, [OwnedFd; 3])> {
        let ((), [pidfd]) = self.report(socket, report!(Started)).await?;
        let process = Process::adopt(pidfd).map_err(failed)?;
        self.report(socket, report!(Built(_))).await.map(|(built, fds)| (process, built, fds))
    }
}

/// Has a launcher carry out an order that takes one report.
pub async fn carry_out<T, const N: usize>(
    program: &Path,
    order: &Order,
    fds: &[BorrowedFd<'_>],
    expected: fn(Report) -> Option<T>,
) -> Result<(T, [OwnedFd; N])> {
    in_time(async {
        let (mut launcher, socket) = Launcher::start(program, order, fds).await?;
        launcher.report(&socket, expected).await
    })
    .await
}

/// The start of what was written, as a clause for an error message.
pub fn last_words(mut stderr: &PipeReader) -> String {
    let mut said = [0; 512];
    let length = stderr.read(&mut said).unwrap_or(0);
    match String::from_utf8_lossy(&said[..length]).trim() {
        "" => String::new(),
        said => format!(", saying {said:?}"),
    }
}

pub async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(LAUNCH_TIME, work)
        .await
        .unwrap_or_else(|_| Err(failed(io::ErrorKind::TimedOut.into())))
}

/// Does `work` with the owner's rights, on a thread that may block.
pub async fn as_owner<T: Send + 'static>(
    owner: &User,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    in_time(async { owner.acting_async(work).await.map_err(failed) }).await
}
