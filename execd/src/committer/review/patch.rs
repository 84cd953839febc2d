//! A branch's changes as a patch in git's format, made one file at a time.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use execd_proto::text::quote;
use execd_proto::{BranchDiffResult, MAX_PAYLOAD, Result};
use execd_tree::data::hash64;

use super::listing::stale_cursor;
use super::{Files, Look};
use crate::committer::content::FileState;
use crate::committer::scan::Change;
use crate::git::format::{BASE85, NO_NEWLINE, blob_id, hunks};

/// A larger file gets only a `Binary files differ` line.
pub const MAX_FILE: u64 = 32 << 20;
/// A file of more lines is given as binary, which takes far less memory.
const MAX_LINES: usize = 1 << 20;
/// After this long the diff algorithm settles for a correct patch that may not be the shortest.
const TIMEOUT: Duration = Duration::from_secs(1);
const SYMLINK: u32 = 0o120000;

pub(super) struct Patch {
    /// Goes in cursors, and differs between patches of different changes.
    pub token: String,
    base: Arc<dyn Files>,
    branch: Arc<dyn Files>,
    changes: Vec<Change>,
    /// The file's patch in which the last page ended, with its index in `changes` and its checksum.
    current: Option<([usize; 2], Vec<u8>)>,
}

impl Patch {
    pub fn new(look: &Look, changes: Vec<Change>) -> Self {
        let (base, branch) = (look.base.clone(), look.branch.clone());
        Self { token: format!("{}-{}", look.digest, changes.len()), base, branch, changes, current: None }
    }

    /// The page that starts `offset` bytes into the patch of the change at `index`.
    pub fn page(&mut self, [mut index, mut offset, sum]: [usize; 3]) -> Result<BranchDiffResult> {
        let mut page = Vec::new();
        while let Some(change) = self.changes.get(index) {
            let (sum_now, part) = match self.current.take() {
                Some(([current, sum], part)) if current == index => (sum, part),
                _ => {
                    let part = part(&*self.base, &*self.branch, change);
                    (hash64(&[&part]) as usize, part)
                }
            };
            // The file may have changed since the previous page, which the checksum detects.
            let rest =
                part.get(offset..).filter(|_| offset == 0 || sum_now == sum).ok_or_else(stale_cursor)?;
            let room = MAX_PAYLOAD - page.len();
            if rest.len() > room {
                // A part that would fit a page of its own is not split.
                let taken = if rest.len() > MAX_PAYLOAD { room } else { 0 };
                page.extend(&rest[..taken]);
                self.current = Some(([index, sum_now], part));
                let cursor = format!("{}:{index}:{}:{sum_now}", self.token, offset + taken);
                return Ok(BranchDiffResult { patch: page.into(), cursor });
            }
            page.extend(rest);
            (index, offset) = (index + 1, 0);
        }
        Ok(BranchDiffResult { patch: page.into(), cursor: String::new() })
    }
}

/// One side of a change, as git sees it.
#[derive(PartialEq)]
struct Blob {
    mode: u32,
    /// `None` if it is too large, or cannot be read.
    bytes: Option<Vec<u8>>,
}

/// `None` for a directory or a FIFO, which git's patches cannot express.
fn blob(side: &dyn Files, path: &Path, state: Option<&FileState>) -> Option<Blob> {
    let state = state.filter(|it| it.has_content())?;
    if !state.is_file() {
        return Some(Blob { mode: SYMLINK, bytes: Some(state.content.clone()) });
    }
    Some(Blob {
        mode: if state.mode & 0o100 == 0 { 0o100644 } else { 0o100755 },
        bytes: side.read(path, MAX_FILE),
    })
}

fn part(base: &dyn Files, branch: &dyn Files, change: &Change) -> Vec<u8> {
    let old = blob(base, &change.path, change.old.as_ref());
    let new = blob(branch, &change.path, change.new.as_ref());
    let (path, mut out) = (change.path.as_os_str().as_encoded_bytes(), Vec::new());
    match (&old, &new) {
        (Some(old), Some(new)) if (old.mode == SYMLINK) != (new.mode == SYMLINK) => {
            file(&mut out, path, Some(old), None);
            file(&mut out, path, None, Some(new));
        }
        _ if old == new && old.as_ref().is_none_or(|it| it.bytes.is_some()) => {}
        _ => file(&mut out, path, old.as_ref(), new.as_ref()),
    }
    out
}

fn file(out: &mut Vec<u8>, path: &[u8], old: Option<&Blob>, new: Option<&Blob>) {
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
        return out.extend(format!("Binary files {a} and {b} differ\n").bytes());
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
        out.extend(b"GIT binary patch\n");
        [after, before].into_iter().for_each(|bytes| literal(out, bytes));
    } else if before != after {
        let tab = |name: &str| if name.contains(' ') { "\t" } else { "" };
        out.extend(format!("--- {a}{}\n+++ {b}{}\n", tab(&a), tab(&b)).bytes());
        hunks(before, after, Instant::now() + TIMEOUT, true, |sign, line| {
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
