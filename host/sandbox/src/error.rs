//! The errors of a launch.

use std::fmt::Display;
use std::io;
use std::path::Path;

use execd_proto::{Code, Error, Result, Retry};

/// A launch failed for want of some resource, and may work later.
pub fn failed(error: io::Error) -> Error {
    let next =
        "Try again; if it lasts, have the operator check the machine's free memory, processes and files.";
    Error::new(Code::Io, format_args!("cannot start the workspace: {error}"), next).with_retry(Retry::Later)
}

/// Names the step that failed.
pub(crate) trait Step<T> {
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
                return failed(io::Error::other(format!("cannot {what}: its other end is gone")));
            }
            let (code, next) = match error.raw_os_error() {
                Some(libc::ENOENT) => (Code::NotFound, "Put the path back, or leave it out of the policy."),
                Some(libc::ELOOP) => (Code::Denied, "Put a real directory back in place of the symlink."),
                Some(libc::EACCES) => (Code::Denied, "Use only paths that the workspace's owner can reach."),
                Some(libc::ENOSPC) => (Code::Io, "Free some disk space, for instance with `execctl gc`."),
                _ => (Code::Io, "Show this to the operator; `execctl doctor` says what the machine lacks."),
            };
            Error::new(code, format_args!("cannot start the workspace: cannot {what}: {error}"), next)
                .with_retry(Retry::AfterChange)
        })
    }
}
