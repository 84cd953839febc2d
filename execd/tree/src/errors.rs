//! What the kernel's refusals mean to a caller, and what the caller can do about each.

use std::fmt::Display;
use std::io;
use std::path::Path;

use execd_proto::text::{encode_path, show_path};
use execd_proto::{Code, Error, FileKind, Retry};
use rustix::io::Errno;

use crate::path::{encode, show};

/// The next move for an absolute path that is missing. It is the same whether or not the machine has one.
pub const NOT_SHOWN: &str =
    "List its directory; the machine's other files are there only if the owner allows them (--allow-read).";

/// Gives an error the errno that a system call would have, so that a client can raise what its language does.
pub trait WithErrno {
    /// Adds the detail `errno`, by name, since the numbers differ between machines.
    fn with_errno(self, errno: Errno) -> Self;
}

impl WithErrno for Error {
    fn with_errno(self, errno: Errno) -> Self {
        self.with_detail("errno", errno_name(errno))
    }
}

/// Such as `ENOENT`.
pub fn errno_name(errno: Errno) -> String {
    format!("{:?}", nix::errno::Errno::from_raw(errno.raw_os_error()))
}

/// An error whose details name `path`, and the errno that its code stands for, if it stands for one.
pub fn path_error(code: Code, path: &Path, message: impl Display, next: &str) -> Error {
    let error = Error::new(code, message, next).with_detail("path", encode(path));
    match code {
        Code::NotFound => error.with_errno(Errno::NOENT),
        Code::Exists => error.with_errno(Errno::EXIST),
        Code::Denied => error.with_errno(Errno::ACCESS),
        _ => error,
    }
}

/// Says which file an error is about, unless it already does.
pub fn about(path: &[u8], error: Error) -> Error {
    if error.details.contains_key("path") {
        return error;
    }
    let path = encode_path(path);
    Error { message: format!("{}: {}", show_path(&path), error.message), ..error }.with_detail("path", path)
}

/// Turns the errors that mean "nothing is there" into `None`. ELOOP is one, since resolved paths follow no symlink.
pub fn if_exists<T>(found: rustix::io::Result<T>) -> rustix::io::Result<Option<T>> {
    match found {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        found => found.map(Some),
    }
}

/// The error for a system call that failed while trying to `verb` a path, as in "cannot read a.txt".
///
/// EXDEV is taken to come from resolving the path. A rename must look for its own EXDEV first.
pub fn os_error(verb: &str, path: &Path, error: impl Into<io::Error>) -> Error {
    let error = error.into();
    let errno = Errno::from_io_error(&error).unwrap_or(Errno::IO);
    let other;
    let (code, why, next) = match errno {
        Errno::XDEV => (
            Code::OutsideWorkspace,
            "it leads out of the workspace",
            "Use a path that stays inside the workspace, or the absolute path with `cell` (--cell).",
        ),
        Errno::NOENT if path.is_absolute() => (Code::NotFound, "it does not exist", NOT_SHOWN),
        Errno::NOENT => (Code::NotFound, "it does not exist", "List its directory to see what is there."),
        Errno::EXIST => (Code::Exists, "it already exists", "Choose another path, or remove it first."),
        Errno::NOTEMPTY => {
            (Code::Exists, "the directory is not empty", "Remove it recursively, or move its contents first.")
        }
        Errno::NOTDIR => (
            Code::WrongType,
            "part of the path is not a directory",
            "Use `stat` on each part of the path to find which.",
        ),
        Errno::ISDIR => (Code::WrongType, "it is a directory", "Name a file in it; `list` shows them."),
        Errno::NXIO => (Code::WrongType, "it is not a regular file", "Name a regular file."),
        Errno::LOOP => (
            Code::WrongType,
            "its symlinks form a loop, or one has just appeared in it",
            "Use `stat` on each part of the path to see where it leads.",
        ),
        Errno::NAMETOOLONG => (Code::TooLarge, "the name is too long", "Use a shorter name."),
        Errno::FBIG => (Code::TooLarge, "the file would be larger than is allowed here", "Write less."),
        Errno::ACCESS if path.starts_with("/proc") => {
            (Code::Denied, "file actions do not reach /proc", "Read it with a command, such as `cat`.")
        }
        Errno::ACCESS | Errno::PERM => (
            Code::Denied,
            "permission denied",
            "Check its mode and its directory's with `stat`, and change them with chmod if they are yours.",
        ),
        Errno::ROFS if path.is_absolute() => (
            Code::Denied,
            "it is read-only for commands",
            "Use a path in the workspace, /tmp or the home, or ask for --allow-write.",
        ),
        Errno::ROFS => (
            Code::Denied,
            "that part of the workspace is read-only",
            "Use another path, or ask the workspace's owner to make this change.",
        ),
        Errno::BUSY => (
            Code::Denied,
            "it is a mount point such as .git, or holds a hidden or read-only path, and so is fixed in place",
            "Leave it where it is, or ask the workspace's owner to make this change.",
        ),
        Errno::OVERFLOW => (
            Code::Unsupported,
            "a branch without root cannot change what belongs to another user or group",
            "Work without a branch, or have the owner give these files their own group.",
        ),
        Errno::NOSPC | Errno::DQUOT => {
            (Code::Io, "the disk is full", "Free some space, then send this again.")
        }
        Errno::TXTBSY => (
            Code::Busy,
            "another process has it open for writing, or is running it",
            "Let that program finish or stop it, then send this again.",
        ),
        Errno::AGAIN => (Code::Busy, "something else is changing it right now", "Send this again."),
        Errno::MFILE | Errno::NFILE | Errno::NOMEM => {
            (Code::Busy, "too many files are open, or memory is short", "Send this again in a moment.")
        }
        _ => {
            other = error.to_string();
            (Code::Io, &*other, "Send this again, and tell the operator if it keeps failing.")
        }
    };
    let error = path_error(code, path, format_args!("cannot {verb} {}: {why}", show(path)), next);
    let error = error.with_errno(errno);
    if errno == Errno::ACCESS { error.with_retry(Retry::AfterChange) } else { error }
}

/// The error for something that should have been a regular file.
pub fn not_a_file(path: &Path, kind: FileKind) -> Error {
    let (what, next) = match kind {
        FileKind::Directory => ("a directory", "Name a file in it; `list` shows them."),
        FileKind::Symlink => ("a symlink", "Name the file that it leads to; `stat` shows which."),
        FileKind::Fifo => ("a named pipe", "Name a regular file, or use the pipe from a command."),
        FileKind::Socket => ("a socket", "Name a regular file."),
        _ => ("a device", "Name a regular file."),
    };
    path_error(Code::WrongType, path, format_args!("{} is {what}, not a regular file", show(path)), next)
        .with_errno(if kind == FileKind::Directory { Errno::ISDIR } else { Errno::INVAL })
}

/// The error for a path whose `..` components lead out of the root.
pub fn leads_outside(path: &Path) -> Error {
    let message = format_args!("{} leads out of the workspace", show(path));
    Error::new(Code::OutsideWorkspace, message, "Use a path inside the workspace.")
}

/// The error for a path that something else changed while an action was using it.
pub fn changed_meanwhile(path: &Path) -> Error {
    let message = format_args!("something else changed {} while this action ran", show(path));
    path_error(Code::Conflict, path, message, "Look at it again, then send the request again.")
        .with_retry(Retry::Later)
}

/// The error for a file that is too large for an action that must read all of it.
pub fn too_large(path: &Path, size: u64, limit: u64) -> Error {
    let message = format_args!("{} has {size} bytes, and the limit for this is {limit}", show(path));
    path_error(Code::TooLarge, path, message, "Read it by byte ranges, or work on it with a command.")
        .with_errno(Errno::FBIG)
}
