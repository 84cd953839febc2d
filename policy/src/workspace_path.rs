//! Paths that are relative to a workspace.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use execd_proto::text;

pub const STAGED_PREFIX: &str = ".execd-";
pub const STAGED_DIGITS: usize = 24;

/// A path as it travels. The root is `.`.
pub fn encode(path: &Path) -> String {
    if path.as_os_str().is_empty() { ".".into() } else { text::encode_path(path.as_os_str().as_bytes()) }
}

/// A path for a message, on one line.
pub fn show(path: &Path) -> String {
    text::show_path(&encode(path)).into()
}

/// Whether a file name is one that a transaction uses while it runs. Listings, searches and watches skip these.
pub fn is_staged(name: &[u8]) -> bool {
    name.strip_prefix(STAGED_PREFIX.as_bytes())
        .is_some_and(|rest| rest.len() == STAGED_DIGITS && rest.iter().all(u8::is_ascii_hexdigit))
}

pub fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}
