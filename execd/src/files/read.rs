//! The actions that look at one path: read, stat and realpath.

use std::fs::File;
use std::io::{self, Write as _};
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use execd_proto::*;
use execd_tree::data::{MAX_FILE, hash_file, read_range, scan};
use execd_tree::errors::{about, changed_meanwhile, os_error, path_error, too_large};
use execd_tree::path::{decode_any, encode, names_a_directory, show};
use execd_tree::{Entry, Follow, Meta, Root};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;

use super::{Files, INLINE_BYTES};
use crate::context::{Context, blocking};
use crate::text::encoding::Encoding;
use crate::text::{MAX_TEXT, without_bom};

/// A file is binary if it has a NUL among this many first bytes, as git judges it.
const BINARY_PROBE: u64 = 8000;

pub(crate) async fn read(root: Arc<Root>, read: Read) -> Result<ReadResult> {
    let path = decode_any(&read.path)?;
    let lines = line_range(&read)?;
    let (file, meta) = root.open_file(&path)?;
    if read.text || !read.encoding.is_empty() {
        let start = read_range(&file, 0, 3).map_err(|error| os_error("read", &path, error))?;
        let encoding = Encoding::named(&read.encoding)?.or_marked(&start);
        if encoding.converts() {
            let page = move |path: &Path, file: &File| read_converted(path, file, meta, encoding, &read);
            return read_consistently(path, file, meta, page).await;
        }
    }
    if lines.is_none() && !read.hash {
        return read_page(&path, &file, meta, &read);
    }
    read_consistently(path, file, meta, move |path, file| read_page(path, file, meta, &read)).await
}

pub(crate) async fn stat(root: Arc<Root>, Stat { path, follow, hash }: Stat) -> Result<StatResult> {
    let path = decode_any(&path)?;
    let directory = names_a_directory(&path);
    let entry = root.resolve(&path, if follow || directory { Follow::All } else { Follow::Parents })?;
    let mut meta = entry.found.ok_or_else(|| os_error("stat", &path, Errno::NOENT))?;
    let mut result = StatResult { path: encode(&entry.path), ..StatResult::default() };
    match meta.kind {
        _ if directory && !meta.is_dir() => return Err(os_error("stat", &path, Errno::NOTDIR)),
        FileKind::Symlink => result.target = text::encode_path(&root.read_link(&entry.path)?),
        FileKind::File if hash => {
            let file;
            (file, meta) = root.open_file(&entry.path)?;
            let hash = move |path: &Path, file: &File| {
                hash_file(file, meta.size).map_err(|error| os_error("read", path, error))
            };
            result.hash = read_consistently(path, file, meta, hash).await?.to_string();
        }
        _ => {}
    }
    let Meta { kind, size, mode, modified_ns, links, .. } = meta;
    Ok(StatResult { kind: kind.into(), size, mode, modified_ns, links, ..result })
}

pub(crate) async fn realpath(cx: Context<Files>, realpath: Realpath) -> Result<RealpathResult> {
    let path = decode_any(&realpath.path)?;
    let entry = if realpath.missing_ok {
        resolve_missing(&cx.root, &path)
    } else {
        cx.root.resolve(&path, Follow::All)
    }?;
    match entry.found {
        _ if realpath.missing_ok => {}
        None => return Err(os_error("resolve", &path, Errno::NOENT)),
        Some(meta) if names_a_directory(&path) && !meta.is_dir() => {
            return Err(os_error("resolve", &path, Errno::NOTDIR));
        }
        Some(_) => {}
    }
    let absolute: PathBuf = cx.shared.monitor.path.iter().chain(&entry.path).collect();
    Ok(RealpathResult { path: encode(&entry.path), absolute: encode(&absolute) })
}

/// Resolves as `realpath -m` does, for which `..` also leaves what is not a directory.
fn resolve_missing(root: &Root, path: &Path) -> Result<Entry> {
    let mut at = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            let here = root.resolve(&at, Follow::All)?;
            at = here.path;
            if !here.found.is_some_and(|it| it.is_dir()) {
                at.pop();
                continue;
            }
        }
        at.push(part);
    }
    root.resolve(&at, Follow::All)
}

/// Runs `work`, which reads all of a file, and refuses if the file changed meanwhile.
async fn read_consistently<T: Send + 'static>(
    path: PathBuf,
    file: File,
    meta: Meta,
    work: impl FnOnce(&Path, &File) -> Result<T> + Send + 'static,
) -> Result<T> {
    if meta.size > MAX_FILE {
        return Err(too_large(&path, meta.size, MAX_FILE));
    }
    let work = move || {
        let done = work(&path, &file)?;
        // Only `meta.size` bytes were read, so a log that has grown meanwhile was still read consistently.
        let same = Meta::of(&file).is_ok_and(|now| now.version() == meta.version() || now.size > meta.size);
        if same { Ok(done) } else { Err(changed_meanwhile(&path)) }
    };
    if meta.size <= INLINE_BYTES { work() } else { blocking(work).await }
}

/// The lines asked for, counted from 0.
fn line_range(read: &Read) -> Result<Option<Range<u64>>> {
    if read.first_line.is_none() && read.line_count.is_none() {
        return Ok(None);
    }
    if read.offset != 0 || read.length.is_some() {
        return Err(Error::invalid("both lines and bytes are asked for", "Give one range or the other."));
    }
    let first = read.first_line.unwrap_or(1).checked_sub(1);
    let first = first.ok_or_else(|| Error::invalid("there is no line 0", "Count lines from 1."))?;
    Ok(Some(first..first.saturating_add(read.line_count.unwrap_or(u64::MAX))))
}

/// A page of a file's text in UTF-8.
fn read_converted(path: &Path, file: &File, meta: Meta, from: Encoding, read: &Read) -> Result<ReadResult> {
    if meta.size > MAX_TEXT {
        return Err(too_large(path, meta.size, MAX_TEXT));
    }
    let failed = |error| os_error("read", path, error);
    let bytes = read_range(file, 0, meta.size).map_err(failed)?;
    let text = from.decode(&bytes).map_err(|error| about(path.as_os_str().as_encoded_bytes(), error))?;
    let text = without_bom(&text);
    let mut converted =
        File::from(memfd_create("text", MemfdFlags::CLOEXEC).map_err(|errno| failed(errno.into()))?);
    converted.write_all(text).map_err(failed)?;
    let page = read_page(path, &converted, Meta { size: text.len() as u64, ..meta }, read)?;
    Ok(ReadResult { hash: blake3::hash(&bytes).to_string(), ..page })
}

fn read_page(path: &Path, file: &File, meta: Meta, read: &Read) -> Result<ReadResult> {
    let failed = |error| os_error("read", path, error);
    let past_the_end = |what: &str, start, count| {
        let message =
            format_args!("{what} {start} is past the end of {}, which has {count} {what}s", show(path));
        path_error(Code::InvalidRequest, path, message, "Start the range inside the file.")
    };
    let (mut hash, mut line_count) = (None, None);
    let range = if let Some(lines) = line_range(read)? {
        let found = find_lines(file, meta.size, &lines).map_err(failed)?;
        if lines.start >= found.count.max(1) {
            return Err(past_the_end("line", lines.start + 1, found.count));
        }
        (hash, line_count) = (Some(found.hash), Some(found.count));
        found.bytes
    } else if read.offset > meta.size {
        return Err(past_the_end("byte", read.offset, meta.size));
    } else {
        read.offset..read.offset.saturating_add(read.length.unwrap_or(u64::MAX)).min(meta.size)
    };
    let length = (range.end - range.start).min(MAX_PAYLOAD as u64);
    let data = read_range(file, range.start, length).map_err(failed)?;
    if (data.len() as u64) < length {
        return Err(changed_meanwhile(path));
    }
    if hash.is_none() && length == meta.size {
        hash = Some(blake3::hash(&data));
    } else if hash.is_none() && read.hash {
        hash = Some(hash_file(file, meta.size).map_err(failed)?);
    }
    let probe = BINARY_PROBE.min(meta.size);
    let has_nul = |bytes: &[u8]| memchr::memchr(0, bytes).is_some();
    let binary = match data.get(..probe as usize).filter(|_| range.start == 0) {
        Some(start) => has_nul(start),
        None => has_nul(&read_range(file, 0, probe).map_err(failed)?),
    };
    let (inode, size, modified_ns) = meta.version();
    Ok(ReadResult {
        data: data.into(),
        offset: range.start,
        end: range.end,
        size,
        hash: hash.map(|hash| hash.to_hex().as_str().into()).unwrap_or_default(),
        binary,
        lines: line_count,
        version: format!("{inode:x}-{size:x}-{modified_ns:x}"),
    })
}

struct Lines {
    /// Where the lines asked for are.
    bytes: Range<u64>,
    /// How many the file has. The last need not end in a newline.
    count: u64,
    hash: blake3::Hash,
}

fn find_lines(file: &File, size: u64, lines: &Range<u64>) -> io::Result<Lines> {
    let start_of = |line| if line == 0 { 0 } else { size };
    let mut bytes = start_of(lines.start)..start_of(lines.end);
    let (mut hasher, mut ended, mut after_newline) = (blake3::Hasher::new(), 0, 0);
    scan(file, size, |offset, block| {
        hasher.update(block);
        for newline in memchr::memchr_iter(b'\n', block) {
            ended += 1;
            after_newline = offset + newline as u64 + 1;
            if ended == lines.start {
                bytes.start = after_newline;
            }
            if ended == lines.end {
                bytes.end = after_newline;
            }
        }
    })?;
    Ok(Lines { bytes, count: ended + u64::from(after_newline < size), hash: hasher.finalize() })
}
