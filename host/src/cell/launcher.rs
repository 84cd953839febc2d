//! Starting a launcher, and hearing what it reports.

use std::io::{self, PipeReader, Read};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use execd_proto::{Error, Result};
use execd_sandbox::order::{Built, LAUNCHER_ARG, Order, Report, failed};
use execd_sandbox::{handshake, sys};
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
    /// Also that of the processes that it leaves. They are not trusted with the host's log or terminal.
    pub stderr: PipeReader,
}

/// The host's end of a socket on which reports come, and which then becomes a channel.
pub type Socket = AsyncFd<OwnedFd>;

/// A process that a launcher has left, walled in and ready.
pub struct Sealed {
    pub process: Process,
    pub built: Built,
    pub mount_namespace: OwnedFd,
    pub mount_table: OwnedFd,
}

/// The host's end, and the launcher's.
pub fn socketpair() -> io::Result<(Socket, OwnedFd)> {
    let (near, far) = handshake::pair()?;
    rustix::io::ioctl_fionbio(&near, true)?;
    Ok((sys::register(near)?, far))
}

impl Launcher {
    pub async fn start(program: &Path, order: &Order, fds: &[BorrowedFd<'_>]) -> Result<(Self, Socket)> {
        Self::start_with(program, &[], order, fds).await.map_err(failed)
    }

    /// The same, for a backend that has variables to add.
    pub async fn start_with(
        program: &Path,
        env: &[(&str, PathBuf)],
        order: &Order,
        fds: &[BorrowedFd<'_>],
    ) -> io::Result<(Self, Socket)> {
        let (near, far) = socketpair()?;
        handshake::send(&near, order, fds)?;
        let (stderr, far_stderr) = io::pipe()?;
        rustix::io::ioctl_fionbio(&stderr, true)?;
        rustix::io::ioctl_fionbio(&far_stderr, true)?;

        let mut command = Command::new(program);
        command.arg0("execd").arg(LAUNCHER_ARG).env_clear().envs(env.iter().cloned()).current_dir("/");
        command.envs(execd_sandbox::pretended_landlock());
        command.stdin(far).stdout(Stdio::null()).stderr(far_stderr);
        Ok((Self { process: Process::spawn(command).await?, stderr }, near))
    }

    /// The next report, which must be `expected` and come with `N` descriptors.
    pub async fn report<T, const N: usize>(
        &mut self,
        socket: &Socket,
        expected: fn(Report) -> Option<T>,
    ) -> Result<(T, [OwnedFd; N])> {
        match socket.async_io(Interest::READABLE, |socket| handshake::recv(socket)).await {
            Ok((Report::Failed(error), _)) => Err(error),
            Ok((report, fds)) => {
                let report =
                    expected(report).ok_or_else(|| Error::internal("the launcher spoke out of turn"))?;
                Ok((report, handshake::exactly(fds).map_err(failed)?))
            }
            Err(_) => {
                let ended = self.process.wait().await + &last_words(&self.stderr);
                Err(failed(io::Error::other(format!("the launcher {ended}"))))
            }
        }
    }

    pub async fn sealed(&mut self, socket: &Socket) -> Result<Sealed> {
        let ((), [pidfd]) = self.report(socket, report!(Born)).await?;
        let process = Process::adopt(pidfd).map_err(failed)?;
        let (built, [mount_namespace, mount_table]) = self.report(socket, report!(Built(_))).await?;
        Ok(Sealed { process, built, mount_namespace, mount_table })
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
