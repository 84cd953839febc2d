//! Paths in their wire and raw forms, and the temporary names that transactions use.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use execd_policy::workspace_path::{STAGED_DIGITS, STAGED_PREFIX};
pub use execd_policy::workspace_path::{
    as_path, encode, is_in_image, is_outside, is_staged, outside_name, show,
};
use execd_proto::{Code, Error, Result, text};

use crate::errors::path_error;

/// The most bytes in a path.
pub const MAX_PATH: usize = 4095;

/// The path in the workspace that a request names. An empty one is the root.
pub fn decode(wire: &str) -> Result<PathBuf> {
    decode_any(wire).and_then(relative)
}

/// The same from its raw bytes, as a patch gives it.
pub fn from_bytes(bytes: &[u8]) -> Result<PathBuf> {
    any_from_bytes(bytes).and_then(relative)
}

/// As [`decode`], for a path that goes to [`Root::resolve`](crate::Root::resolve), which decides about an absolute one.
pub fn decode_any(wire: &str) -> Result<PathBuf> {
    let bytes = text::decode_path(wire).ok_or_else(|| {
        let next = "Write a name that starts with a double quote in git's quoted form, as listings show it.";
        Error::invalid(format_args!("the quoting of the path {wire:?} is broken"), next)
    })?;
    any_from_bytes(&bytes)
}

/// The same from its raw bytes.
pub fn any_from_bytes(bytes: &[u8]) -> Result<PathBuf> {
    let path = as_path(if bytes.is_empty() { b"." } else { bytes });
    if bytes.len() > MAX_PATH {
        let message = format_args!("the path is longer than {MAX_PATH} bytes");
        return Err(Error::new(Code::TooLarge, message, "Use a shorter path."));
    }
    if bytes.contains(&0) {
        return Err(Error::invalid(format_args!("{} has a NUL byte", show(path)), "Leave the NUL byte out."));
    }
    Ok(path.into())
}

fn relative(path: PathBuf) -> Result<PathBuf> {
    if path.is_absolute() {
        Err(is_absolute(&path, "Give a path relative to the workspace."))
    } else {
        Ok(path)
    }
}

pub(crate) fn is_absolute(path: &Path, next: &str) -> Error {
    path_error(Code::OutsideWorkspace, path, format_args!("{} is an absolute path", show(path)), next)
}

/// Resolves `path` against the absolute directory `top` by its spelling alone, and makes it relative to `top`. `None`
/// if it leads outside.
pub fn locate(top: &Path, path: &Path) -> Option<PathBuf> {
    let mut absolute = PathBuf::new();
    for part in top.join(path).components() {
        if part == Component::ParentDir { _ = absolute.pop() } else { absolute.push(part) }
    }
    absolute.strip_prefix(top).ok().map(PathBuf::from)
}

/// A random temporary name, for which [`is_staged`] holds.
pub fn staged_name() -> String {
    format!("{STAGED_PREFIX}{:0STAGED_DIGITS$x}", rand::random::<u128>() >> (128 - 4 * STAGED_DIGITS))
}

/// The directory and the name of a resolved path. The root is `.` in itself.
pub fn split(path: &Path) -> (&Path, &OsStr) {
    (path.parent().unwrap_or(path), path.file_name().unwrap_or(".".as_ref()))
}

/// The visible name for a temporary entry that must be kept. It is outside the work directory, and listings show it.
pub(crate) fn rescued_name(working: &Path) -> PathBuf {
    let (parent, name) = split(working);
    let (home, name) = match split(parent) {
        (home, dir) if is_staged(dir.as_bytes()) => (home, format!("{}-{}", dir.display(), name.display())),
        _ => (parent, name.display().to_string()),
    };
    home.join(name.replace(STAGED_PREFIX, "execd-rescued-"))
}

/// A copy of a path's raw bytes.
pub fn to_bytes(path: &Path) -> Vec<u8> {
    path.as_os_str().as_bytes().into()
}

/// Whether a path ends in `/` or `/.`, and so can only name a directory.
pub fn names_a_directory(path: &Path) -> bool {
    let bytes = path.as_os_str().as_bytes();
    bytes.ends_with(b"/") || bytes.ends_with(b"/.")
}
