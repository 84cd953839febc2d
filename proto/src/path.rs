//! Paths in requests: relative to the workspace, and in the text form of [`encode_path`].

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use crate::text::{decode_path, encode_path};

/// `path` relative to the directory `root`, if both are absolute and it lies beneath that. The root itself is `.`.
///
/// Only names are compared: symlinks and `..` are left for the workspace to resolve or refuse. A trailing slash is
/// kept, since it asks for a directory.
pub fn relative<'a>(path: &'a [u8], root: &[u8]) -> Option<&'a [u8]> {
    let mut rest = path.starts_with(b"/").then_some(path)?;
    let names = root.strip_prefix(b"/")?.split(|byte| *byte == b'/');
    for name in names.filter(|name| !matches!(name, [] | [b'.'])) {
        rest = skip_separators(rest).strip_prefix(name).filter(|rest| matches!(rest, [] | [b'/', ..]))?;
    }
    Some(skip_separators(rest)).filter(|rest| !rest.is_empty()).or(Some(b"."))
}

/// Skips leading `/` and `./`.
fn skip_separators(mut path: &[u8]) -> &[u8] {
    while let [b'/', rest @ ..] | [b'.', b'/', rest @ ..] = path {
        path = rest;
    }
    path
}

/// A path that a person or a model typed, for a request. One beneath any of `roots` is made relative to the first
/// such. One that is already quoted, as listings show it, is not quoted again.
pub fn from_input(path: &Path, roots: &[PathBuf]) -> String {
    let inside =
        roots.iter().find_map(|root| relative(path.as_os_str().as_bytes(), root.as_os_str().as_bytes()));
    match (inside, path.to_str()) {
        (Some(inside), _) => encode_path(inside),
        (None, Some(text)) if decode_path(text).is_some() => text.into(),
        (None, _) => to_wire(path),
    }
}

/// [`encode_path`] of a path.
pub fn to_wire(path: impl AsRef<Path>) -> String {
    encode_path(path.as_ref().as_os_str().as_bytes())
}

/// [`decode_path`] to a path.
pub fn from_wire(path: &str) -> Option<PathBuf> {
    decode_path(path).map(|bytes| OsString::from_vec(bytes.into()).into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_path_beneath_the_root_is_made_relative() {
        for (path, root, wanted) in [
            ("/w/a/b", "/w", Some("a/b")),
            ("//w/.//a/", "/./w/", Some("a/")),
            ("/w/../a", "/w", Some("../a")),
            ("/w/.a", "/w", Some(".a")),
            ("/w/", "/w", Some(".")),
            ("/a", "/", Some("a")),
            ("/wa", "/w", None),
            ("/w", "/w/a", None),
            ("w/a", "/w", None),
            ("/w/a", "w", None),
            ("/a", "", None),
        ] {
            let found = super::relative(path.as_bytes(), root.as_bytes());
            assert_eq!(found, wanted.map(str::as_bytes), "{path}");
        }
    }
}
