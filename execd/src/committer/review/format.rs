//! One file's patch, in git's format.

use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use execd_proto::RepoFileDiff;
use execd_proto::text::quote;

use crate::git::format::{BASE85, NO_NEWLINE, blob_id, hunks};

/// A file of more lines is given as binary, which takes far less memory.
const MAX_LINES: usize = 1 << 20;
/// After this long the diff algorithm settles for a correct patch that may not be the shortest.
const TIMEOUT: Duration = Duration::from_secs(1);
const SYMLINK: u32 = 0o120000;

/// One side of a change, as git sees it.
#[derive(PartialEq)]
pub(super) struct Blob {
    mode: u32,
    /// `None` if it is too large, or cannot be read.
    pub bytes: Option<Vec<u8>>,
}

impl Blob {
    pub fn file(mode: u32, bytes: Option<Vec<u8>>) -> Self {
        Self { mode: if mode & 0o100 == 0 { 0o100644 } else { 0o100755 }, bytes }
    }

    pub fn symlink(target: Vec<u8>) -> Self {
        Self { mode: SYMLINK, bytes: Some(target) }
    }
}

/// Writes the patch, if git would see a difference, and gives its counts of lines.
pub(super) fn write(out: &mut Vec<u8>, path: &Path, old: Option<&Blob>, new: Option<&Blob>) -> RepoFileDiff {
    let (path, mut stat) = (path.as_os_str().as_encoded_bytes(), RepoFileDiff::default());
    match (old, new) {
        (Some(old), Some(new)) if (old.mode == SYMLINK) != (new.mode == SYMLINK) => {
            file(out, &mut stat, path, Some(old), None);
            file(out, &mut stat, path, None, Some(new));
        }
        _ if old == new && old.is_none_or(|it| it.bytes.is_some()) => {}
        _ => file(out, &mut stat, path, old, new),
    }
    stat
}

fn file(out: &mut Vec<u8>, stat: &mut RepoFileDiff, path: &[u8], old: Option<&Blob>, new: Option<&Blob>) {
    let (a, b) = (name("a/", path), name("b/", path));
    let modes = match (old.map(|it| it.mode), new.map(|it| it.mode)) {
        (None, Some(new)) => format!("new file mode {new:o}\n"),
        (Some(old), None) => format!("deleted file mode {old:o}\n"),
        (Some(old), Some(new)) if old != new => format!("old mode {old:o}\nnew mode {new:o}\n"),
        _ => String::new(),
    };
    out.extend(format!("diff --git {a} {b}\n{modes}").bytes());
    let label = |name: String, side: Option<&Blob>| if side.is_some() { name } else { "/dev/null".into() };
    let (a, b) = (label(a, old), label(b, new));
    let [Some(before), Some(after)] = [old, new].map(|it| it.map_or(Some(&[][..]), |it| it.bytes.as_deref()))
    else {
        stat.binary = true;
        // Without an `index` line, `git apply` would not take this for a part of the patch, which it must refuse.
        return out.extend(format!("index 0000000..0000000\nBinary files {a} and {b} differ\n").bytes());
    };
    if before == after && old.is_some() == new.is_some() {
        return;
    }
    let is_binary = |it: &[u8]| it.contains(&0) || memchr::memchr_iter(b'\n', it).count() > MAX_LINES;
    let is_binary = is_binary(before) || is_binary(after);
    // Git checks a binary patch against the whole ids.
    let id = |side: Option<&Blob>, bytes| {
        let id = side.map_or_else(|| "0".repeat(40), |_| blob_id(bytes));
        id[..if is_binary { 40 } else { 7 }].to_owned()
    };
    let mode = new.filter(|_| modes.is_empty()).map(|it| format!(" {:o}", it.mode)).unwrap_or_default();
    out.extend(format!("index {}..{}{mode}\n", id(old, before), id(new, after)).bytes());
    if is_binary {
        stat.binary = true;
        out.extend(b"GIT binary patch\n");
        [after, before].into_iter().for_each(|bytes| literal(out, bytes));
    } else if before != after {
        let tab = |name: &str| if name.contains(' ') { "\t" } else { "" };
        out.extend(format!("--- {a}{}\n+++ {b}{}\n", tab(&a), tab(&b)).bytes());
        hunks(before, after, Instant::now() + TIMEOUT, true, |sign, line| {
            stat.added += u64::from(sign == "+");
            stat.removed += u64::from(sign == "-");
            out.extend(sign.as_bytes().iter().chain(line));
            out.extend(NO_NEWLINE.bytes().filter(|_| !line.ends_with(b"\n")));
        });
    }
}

fn name(prefix: &str, path: &[u8]) -> String {
    let (plain, quoted) = ([prefix.as_bytes(), path].concat(), quote(&[prefix.as_bytes(), path].concat()));
    if quoted.len() == plain.len() + 2 { String::from_utf8_lossy(&plain).into() } else { quoted }
}

/// A binary hunk: zlib, in lines of base 85 that each start with a letter for their length.
fn literal(out: &mut Vec<u8>, bytes: &[u8]) {
    let mut zlib = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    // Writing to memory cannot fail.
    let deflated = zlib.write_all(bytes).and_then(|()| zlib.finish()).unwrap_or_default();
    out.extend(format!("literal {}\n", bytes.len()).bytes());
    for line in deflated.chunks(52) {
        out.push(BASE85[9 + line.len()]);
        for group in line.chunks(4) {
            let word = u32::from_be_bytes(std::array::from_fn(|i| group.get(i).copied().unwrap_or(0)));
            out.extend((0..5).rev().map(|power| BASE85[(word / 85u32.pow(power) % 85) as usize]));
        }
        out.push(b'\n');
    }
    out.push(b'\n');
}
