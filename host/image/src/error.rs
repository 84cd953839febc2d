//! The errors of a pull. The host puts the image's name before each message.

use std::fmt::Display;
use std::io;

use execd_proto::{Code, Error, Result};

use crate::limits::MAX_DEPTH;

/// The image breaks the rules of its format.
pub fn flawed(why: impl Display) -> Error {
    Error::invalid(why, "Build or fetch the image again, or use another.")
}

pub fn too_large(what: impl Display) -> Error {
    Error::new(Code::TooLarge, what, "Use a smaller image.")
}

pub fn too_deep() -> Error {
    too_large(format_args!("its directories go more than {MAX_DEPTH} deep"))
}

/// Names the step that failed.
pub trait Step<T> {
    fn step(self, what: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Step<T> for std::result::Result<T, E> {
    fn step(self, what: impl Display) -> Result<T> {
        self.map_err(|error| {
            // A reader may have a whole error of its own to pass on.
            let error = match error.into().downcast::<Error>() {
                Ok(whole) => return whole,
                Err(error) => error,
            };
            let message = format!("cannot {what}: {error}");
            let (code, next) = match error.raw_os_error() {
                // From a decoder.
                None | Some(libc::ENAMETOOLONG | libc::EMLINK) => return flawed(message),
                Some(libc::ENOENT) => (Code::NotFound, "Check the image's path."),
                Some(libc::ENOTDIR | libc::EISDIR) => (Code::WrongType, "Check the image's kind and path."),
                Some(libc::EACCES) => {
                    (Code::Denied, "Use an image that you can read, with no symlink out of it.")
                }
                Some(libc::ENOSPC | libc::EDQUOT) => {
                    (Code::Io, "Free some disk space, as with `execctl image rm`.")
                }
                _ => (Code::Io, "Try again; if it lasts, show this to the operator."),
            };
            Error::new(code, message, next)
        })
    }
}
