//! From a tar file, packed or not, to a stored layer. One thread reads, inflates and hashes while another writes.

use std::cell::Cell;
use std::io::{self, BufReader, Cursor, Read};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use execd_proto::{Code, Error, Result};
use ring::digest::{Context, SHA256};
use tar::EntryType;

use crate::error::{Step, flawed, too_large};
use crate::layer::{Entry, Kind, Writer};
use crate::source::Layer;

const CHUNK: usize = 256 << 10;
/// How far the reading may run ahead of the writing.
const CHUNKS_AHEAD: usize = 32;
/// What may come between two files, or after the last. The parser keeps an entry's long name and attributes in memory.
const MAX_HEADERS: u64 = 16 << 20;
const READ: &str = "read a layer";

/// Hashes all that is read through it.
pub struct Hashed<'a, R>(pub R, pub &'a mut Context);

impl<R: Read> Read for Hashed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|length| self.1.update(&buffer[..*length]))
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&SHA256, bytes))
}

pub fn verify(what: &str, expected: &str, found: &str) -> Result<()> {
    if expected == found {
        return Ok(());
    }
    Err(flawed(format_args!("{what} should have the digest sha256:{expected}, and has sha256:{found}")))
}

/// What `packed` holds, and whether that differs from `packed`. Its first bytes decide, since media types often lie.
pub fn decode<'a>(mut packed: impl Read + 'a) -> Result<(Box<dyn Read + 'a>, bool)> {
    let mut head = Vec::new();
    packed.by_ref().take(6).read_to_end(&mut head).step(READ)?;
    let whole = BufReader::with_capacity(CHUNK, Cursor::new(head.clone()).chain(packed));
    Ok(match head[..] {
        [0x1f, 0x8b, ..] => (Box::new(flate2::bufread::MultiGzDecoder::new(whole)), true),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            (Box::new(zstd::Decoder::with_buffer(whole).step(READ)?), true)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0] | [b'B', b'Z', b'h', _, 0x31, 0x41] => {
            return Err(Error::new(
                Code::Unsupported,
                "it is packed by xz or bzip2",
                "Pack it with gzip or zstd.",
            ));
        }
        _ => (Box::new(whole), false),
    })
}

/// Gives `writer` all that `packed` holds. It succeeds only if both of the layer's digests are right.
pub fn unpack(layer: &Layer, packed: impl Read + Send, writer: &mut Writer) -> Result<()> {
    let (sender, chunks) = sync_channel(CHUNKS_AHEAD);
    std::thread::scope(|scope| {
        let reading = std::thread::Builder::new().spawn_scoped(scope, || inflate(layer, packed, sender));
        let reading = reading.step("start a thread")?;
        let written = extract(chunks, writer);
        // A failure to read also fails the writer, which knows less of why.
        reading.join().map_err(|_| Error::internal("a layer's reader panicked"))?.and(written)
    })
}

/// It ends without complaint when nobody takes its chunks.
fn inflate(layer: &Layer, packed: impl Read, chunks: SyncSender<Vec<u8>>) -> Result<()> {
    let (mut outer, mut inner) = (Context::new(&SHA256), Context::new(&SHA256));
    let (mut plain, is_packed) = decode(Hashed(packed, &mut outer))?;
    loop {
        let (mut chunk, mut filled) = (vec![0; CHUNK], 0);
        while filled < CHUNK
            && let length @ 1.. = plain.read(&mut chunk[filled..]).step(READ)?
        {
            filled += length;
        }
        chunk.truncate(filled);
        if is_packed {
            inner.update(&chunk);
        }
        if chunks.send(chunk).is_err() {
            return Ok(());
        } else if filled < CHUNK {
            break;
        }
    }
    drop(plain);
    let outer = hex::encode(outer.finish());
    layer.blob.digest.iter().try_for_each(|digest| verify("a layer", digest, &outer))?;
    verify("a layer's content", &layer.diff_id, &if is_packed { hex::encode(inner.finish()) } else { outer })
}

/// The chunks as one stream.
struct Feed<'a> {
    chunks: Receiver<Vec<u8>>,
    chunk: Cursor<Vec<u8>>,
    /// How much more may be read. It is `None` within a file.
    allowance: &'a Cell<Option<u64>>,
}

impl Read for Feed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut length = self.chunk.read(buffer)?;
        if length == 0 && !buffer.is_empty() {
            self.chunk = Cursor::new(self.chunks.recv().unwrap_or_default());
            length = self.chunk.read(buffer)?;
        }
        let Some(allowance) = self.allowance.get() else { return Ok(length) };
        if length == 0 {
            // Some tools write no padding after the last file.
            buffer.fill(0);
            length = buffer.len();
        }
        self.allowance
            .set(Some(allowance.checked_sub(length as u64).ok_or_else(|| io::Error::other(padded()))?));
        Ok(length)
    }
}

fn padded() -> Error {
    too_large(format_args!("a layer has more than {} MiB that belongs to no file", MAX_HEADERS >> 20))
}

fn extract(chunks: Receiver<Vec<u8>>, writer: &mut Writer) -> Result<()> {
    let allowance = &Cell::new(Some(MAX_HEADERS));
    let mut archive = tar::Archive::new(Feed { chunks, chunk: Cursor::default(), allowance });
    for found in archive.entries().step(READ)? {
        let mut found = found.step(READ)?;
        if found.header().entry_type() != EntryType::XGlobalHeader {
            let entry = describe(&mut found)?;
            allowance.set(None);
            writer.add(&entry, found)?;
            allowance.set(Some(MAX_HEADERS));
        }
    }
    // The digests cover what follows the end.
    let within = |left: u64, chunk: Vec<u8>| left.checked_sub(chunk.len() as u64);
    archive.into_inner().chunks.into_iter().try_fold(MAX_HEADERS, within).map(drop).ok_or_else(padded)
}

fn describe(found: &mut tar::Entry<impl Read>) -> Result<Entry> {
    let (header, path) = (found.header(), found.path_bytes().into_owned());
    let kind = match header.entry_type() {
        EntryType::Regular if path.ends_with(b"/") => Kind::Directory,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => Kind::File,
        EntryType::Directory => Kind::Directory,
        EntryType::Symlink => Kind::Symlink,
        EntryType::Link => Kind::HardLink,
        _ => Kind::Special,
    };
    let mut entry = Entry {
        path,
        kind: kind.into(),
        mode: header.mode().unwrap_or(0),
        seconds: header.mtime().unwrap_or(0) as i64,
        nanos: 0,
        size: if kind == Kind::File { found.size() } else { 0 },
        target: found.link_name_bytes().unwrap_or_default().into(),
    };
    // The parser cannot read a value with a newline in it, which only attributes that are dropped anyway have.
    for attribute in found.pax_extensions().step(READ)?.into_iter().flatten().flatten() {
        if attribute.key_bytes().starts_with(b"GNU.sparse.") {
            let next = "Make the layer without tar's `--sparse`.";
            return Err(Error::new(Code::Unsupported, "a layer has a sparse file in the pax format", next));
        }
        if let (b"mtime", Ok(time)) = (attribute.key_bytes(), attribute.value()) {
            let (seconds, fraction) = time.split_once('.').unwrap_or((time, ""));
            entry.seconds = seconds.parse().unwrap_or(entry.seconds);
            entry.nanos = format!("{fraction:0<9.9}").parse().unwrap_or(0);
        }
    }
    Ok(entry)
}
