//! Paths that are relative to a workspace.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use execd_proto::text;

pub const STAGED_PREFIX: &str = ".execd-";
pub const STAGED_DIGITS: usize = 24;

/// A path as it travels. The root is `.`.
pub fn encode(path: &Path) -> String {
    match path.as_os_str().as_bytes() {
        [] => ".".into(),
        // An image's root, by its `root_name`.
        [0, 0, rest @ ..] => {
            text::encode_path(rest.iter().position(|it| *it == b'/').map_or(b"/", |at| &rest[at..]))
        }
        bytes if is_outside(path) => text::encode_path(&replace(bytes, 0, b'/')),
        bytes => text::encode_path(bytes),
    }
}

/// The one name that stands for an absolute path among a workspace's paths. It has NUL for each `/`, so no file has
/// it and no request can spell it. [`encode`] gives the absolute path back.
pub fn outside_name(absolute: &Path) -> PathBuf {
    as_path(&replace(absolute.as_os_str().as_bytes(), b'/', 0)).into()
}

/// Whether a path starts with an [`outside_name`].
pub fn is_outside(path: &Path) -> bool {
    path.as_os_str().as_bytes().starts_with(&[0])
}

/// Whether a path starts with the outside name of an image's root.
pub fn is_in_image(path: &Path) -> bool {
    path.as_os_str().as_bytes().starts_with(&[0, 0])
}

fn replace(bytes: &[u8], old: u8, new: u8) -> Vec<u8> {
    bytes.iter().map(|&byte| if byte == old { new } else { byte }).collect()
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
