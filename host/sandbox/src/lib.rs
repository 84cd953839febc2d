//! The launcher: the program that a host starts to build a cell, or to mend one.
#![allow(missing_docs, reason = "only the host uses it")]

mod accounts;
mod branch;
mod build;
mod calls;
mod confined;
mod cover;
mod credentials;
mod device;
pub mod exclusions;
mod git;
mod grants;
mod gvisor;
pub mod handshake;
mod holders;
mod home;
mod landlock;
mod limits;
mod mend;
mod mount;
mod network;
mod node;
mod obstacle;
pub mod order;
mod overlay;
pub mod path;
pub mod pins;
pub mod placeholders;
mod points;
mod probe;
pub mod remove;
mod rights;
mod seccomp;
mod settings;
mod sockets;
pub mod stamps;
mod state;
mod survey;
pub mod sys;
mod toolchain;
mod tree;
pub mod user;

use std::fmt::Display;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::process::ExitCode;

use execd_policy::Backend;
use execd_proto::{Code, Error, Result};
use rustix::fs::Mode;

use self::build::{Part, build};
use crate::order::{LAUNCHER_ARG, Order, Report};
use crate::sys::Alone;

pub use self::confined::confine;
pub use self::landlock::pretended as pretended_landlock;
pub use self::limits::enter_cgroup;
pub use self::probe::PROBE_ARG;

/// Files that the launcher makes for the cell.
const GENERATED: &str = "/.execd";
const GIT_SETTINGS: &str = execd::committer::GIT_SETTINGS;
const WORKER: &str = "/.execd/worker";

/// If a host started this process as its launcher, does that work and gives the exit code. The program that a
/// host is told to launch must call this first in `main`, before any thread exists.
pub fn launcher() -> Option<ExitCode> {
    if let Some(code) = execd::program::worker().or_else(probe::probe) {
        return Some(code);
    }
    let done = match std::env::args_os().nth(1)?.to_str()? {
        LAUNCHER_ARG => obey(),
        gvisor::guest::ARG => gvisor::guest::run(),
        _ => return None,
    };
    Some(match done {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    })
}

fn obey() -> io::Result<()> {
    let alone = Alone::at_start()?;
    // These take descriptors 3 and 4, close-on-exec. The journal will replace the second.
    let mut channel = io::stdin().as_fd().try_clone_to_owned()?;
    let journal = io::stdout().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(io::stdout())?;
    rustix::process::umask(Mode::from_raw_mode(0o022));

    let part = match handshake::recv(&channel)? {
        (Order::Build(spec), _) if spec.backend == Backend::Landlock => {
            confined::build(&alone, &spec, &mut channel).map(Part::Confined)
        }
        (Order::Build(spec), fds) => build(&alone, &spec, fds, &mut channel, journal),
        (Order::TcpSockets { ipv6 }, fds) => sockets::tcp(ipv6, fds, &channel).map(|()| Part::Launcher),
        (Order::UnixListener { owner, path, links }, fds) => {
            sockets::unix(&alone, &owner, &path, &links, fds, &channel).map(|()| Part::Launcher)
        }
        (Order::Grant(order), fds) => grants::grant(&alone, &order, fds, &channel).map(|()| Part::Launcher),
        (Order::Revoke(order), fds) => grants::revoke(&order, fds, &channel).map(|()| Part::Launcher),
        (Order::Mend(order), fds) => mend::mend(&alone, &order, fds, &channel).map(|()| Part::Launcher),
        (Order::Pin { owner, root, pins }, fds) => {
            mend(fds, &channel, || pins::apply(&pins, &root, &rights::cell_user(&owner)))
        }
        (Order::Cover(order), fds) => mend(fds, &channel, || cover::apply(&order)),
        (Order::Settings(order), fds) => mend(fds, &channel, || settings::apply(&order)),
    };
    match part {
        Ok(Part::Launcher) => Ok(()),
        Ok(Part::Execd(options)) => execd::program::run(channel, options),
        Ok(Part::Confined(options)) => confined::serve(channel, options),
        Ok(Part::Committer(site, options, _locked)) => execd::committer::run(channel, site, options),
        Err(error) => handshake::send(&channel, &Report::Failed(error), &[]),
    }
}

/// Changes the mounts of a live cell.
fn mend(namespaces: Vec<OwnedFd>, channel: &OwnedFd, change: impl FnOnce() -> Result<()>) -> Result<Part> {
    rights::join(namespaces).step("enter the cell")?;
    change()?;
    report(channel, &Report::Mended, &[]).map(|()| Part::Launcher)
}

fn report(channel: &OwnedFd, report: &Report, fds: &[BorrowedFd]) -> Result<()> {
    handshake::send(channel, report, fds).step("reach the host")
}

/// Puts /dev/null in the place of stdin and stdout.
fn silence() -> io::Result<()> {
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    Ok(rustix::stdio::dup2_stdout(&null)?)
}

/// Names the step that failed.
trait Step<T> {
    fn step(self, what: impl Display) -> Result<T>;

    fn step_on(self, what: &str, path: &Path) -> Result<T>
    where
        Self: Sized,
    {
        self.step(format_args!("{what} {}", path.display()))
    }
}

impl<T, E: Into<io::Error>> Step<T> for std::result::Result<T, E> {
    fn step(self, what: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            // The process at the other end of a handover was killed.
            if matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe) {
                return order::failed(io::Error::other(format!("cannot {what}: its other end is gone")));
            }
            let (code, next) = match error.raw_os_error() {
                Some(libc::ENOENT) => (Code::NotFound, "Put the path back, or leave it out of the policy."),
                Some(libc::ELOOP) => (Code::Denied, "Put a real directory back in place of the symlink."),
                Some(libc::EACCES) => (Code::Denied, "Use only paths that the workspace's owner can reach."),
                Some(libc::ENOSPC) => (Code::Io, "Free some disk space, for instance with `execctl gc`."),
                _ => (Code::Io, "Show this to the operator; `execctl doctor` says what the machine lacks."),
            };
            Error::new(code, format_args!("cannot start the workspace: cannot {what}: {error}"), next)
                .with_retry(execd_proto::Retry::AfterChange)
        })
    }
}
