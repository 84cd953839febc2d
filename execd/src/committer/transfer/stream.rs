//! The stream's format. What [`Stream::read`] returns is well formed, and has not yet been held against any tree.
//!
//! A stream is [`MAGIC`], then [`Record`]s, then the BLAKE3 hash of all that. A record is its length and its message, and
//! is followed by the contents that it announces. A content is its size, each block that is not all zeros after its
//! offset, and its size again. Each of those numbers has 8 bytes, little-endian.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Take, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use execd_proto::{Code, Error, FileKind, LeftOut, Result};
use execd_tree::MODE_BITS;
use execd_tree::data::{BLOCK, fingerprint_with, read_range, scan};
use execd_tree::path::{as_path, from_bytes, is_staged, show, to_bytes};
use execd_tree::snapshot::{FileState, Origin, Store};
use prost::Message;

use crate::committer::base::cannot_use;
use crate::committer::content;
use crate::committer::repository::Bundle;
use crate::committer::view::Budget;

/// The most bytes in a stream, and in one of its files with its holes.
pub const MAX_STREAM: u64 = 64 << 30;
const MAX_RECORD: u64 = 1 << 20;
const MAGIC: &[u8] = b"execd branch 1\n";
const CHECKSUM: u64 = blake3::OUT_LEN as u64;

/// Has one of its fields.
#[derive(prost::Message)]
struct Record {
    /// Followed by the new file, if it has one, and then by the old one, if `has_old_content`.
    #[prost(message, optional, tag = "1")]
    entry: Option<Entry>,
    /// Followed by the old index, the new index and the pack. Each may be empty.
    #[prost(message, optional, tag = "2")]
    bundle: Option<Bundle>,
    #[prost(message, optional, tag = "3")]
    end: Option<End>,
}

#[derive(prost::Message)]
struct Entry {
    #[prost(bytes, tag = "1")]
    path: Vec<u8>,
    #[prost(bool, tag = "2")]
    in_home: bool,
    /// With no kind if it is unknown.
    #[prost(message, optional, tag = "3")]
    old: Option<FileState>,
    #[prost(message, optional, tag = "4")]
    new: Option<FileState>,
    #[prost(bool, tag = "5")]
    has_old_content: bool,
}

/// The last record.
#[derive(prost::Message)]
pub(super) struct End {
    #[prost(message, repeated, tag = "1")]
    pub left_out: Vec<LeftOut>,
    #[prost(uint64, tag = "2")]
    pub unnamed: u64,
    /// An update has left conflict markers in the branch.
    #[prost(bool, tag = "3")]
    pub marked: bool,
    /// The id of the image whose root stands for the home, if there is one.
    #[prost(string, tag = "4")]
    pub image: String,
}

/// A delta, with nothing that holds on one machine only. A directory that is the same on both sides is only there for
/// what it holds.
pub(super) struct Carried {
    /// Relative to the workspace, or to the home.
    pub path: PathBuf,
    pub in_home: bool,
    pub base: Origin,
    pub new: Option<FileState>,
}

pub(super) struct Writer {
    out: BufWriter<File>,
    hasher: blake3::Hasher,
}

impl Writer {
    /// `file` is empty.
    pub fn new(file: File) -> io::Result<Self> {
        let mut writer = Self { out: BufWriter::new(file), hasher: blake3::Hasher::new() };
        writer.put(MAGIC).map(|()| writer)
    }

    /// `content` is the new file, and `old_content` the base's.
    pub fn entry(
        &mut self,
        it: Carried,
        content: Option<&File>,
        old_content: Option<&[u8]>,
    ) -> io::Result<()> {
        let old = match it.base {
            Origin::Was(was) if !was.has_content() || !was.content.is_empty() => Some(portable(was)),
            Origin::Absent => None,
            _ => Some(FileState::default()),
        };
        let (path, size) = (to_bytes(&it.path), it.new.as_ref().map_or(0, |it| it.size));
        let (new, has_old_content) = (it.new.map(portable), old_content.is_some());
        let entry = Entry { path, in_home: it.in_home, old, new, has_old_content };
        self.record(Record { entry: Some(entry), ..Record::default() })?;
        content.map_or(Ok(()), |file| self.file(file, size))?;
        old_content.map_or(Ok(()), |bytes| self.bytes(bytes))
    }

    pub fn bundle(&mut self, bundle: Bundle, indexes: &[Vec<u8>; 2], pack: &File) -> io::Result<()> {
        self.record(Record { bundle: Some(bundle), ..Record::default() })?;
        indexes.iter().try_for_each(|it| self.bytes(it))?;
        self.file(pack, pack.metadata()?.len())
    }

    pub fn finish(mut self, end: End) -> io::Result<File> {
        self.record(Record { end: Some(end), ..Record::default() })?;
        self.out.write_all(self.hasher.finalize().as_bytes())?;
        Ok(self.out.into_inner()?)
    }

    fn record(&mut self, record: Record) -> io::Result<()> {
        self.length(record.encoded_len() as u64, MAX_RECORD)?;
        self.put(&record.encode_to_vec())
    }

    fn file(&mut self, file: &File, size: u64) -> io::Result<()> {
        self.length(size, MAX_STREAM)?;
        fingerprint_with(file, size, |offset, block| self.block(offset, block))?;
        self.put(&size.to_le_bytes())
    }

    fn bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.length(bytes.len() as u64, MAX_STREAM)?;
        let mut blocks = (0..).step_by(BLOCK as usize).zip(bytes.chunks(BLOCK as usize));
        blocks.try_for_each(|(offset, block)| self.block(offset, block))?;
        self.put(&(bytes.len() as u64).to_le_bytes())
    }

    fn block(&mut self, offset: u64, block: &[u8]) -> io::Result<()> {
        self.put(&offset.to_le_bytes()).and_then(|()| self.put(block))
    }

    fn length(&mut self, length: u64, limit: u64) -> io::Result<()> {
        if length > limit { Err(io::ErrorKind::FileTooLarge.into()) } else { self.put(&length.to_le_bytes()) }
    }

    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.hasher.update(bytes).count() + CHECKSUM > MAX_STREAM {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.out.write_all(bytes)
    }
}

fn portable(state: FileState) -> FileState {
    let is_file = state.is_file();
    let content = if state.has_content() { state.content } else { Vec::new() };
    let FileState { kind, mode, size, modified_ns, .. } = state;
    FileState {
        kind,
        mode,
        size: if is_file { size } else { 0 },
        modified_ns,
        content,
        ..FileState::default()
    }
}

/// All of a stream. Its contents are in a store.
pub(super) struct Stream {
    pub entries: Vec<Carried>,
    /// Each with the old index, the new index and the pack.
    pub bundles: Vec<(Bundle, [FileState; 3])>,
    pub end: End,
}

impl Stream {
    /// Nothing is parsed or kept unless the stream has the checksum that it ends with, and that is `checksum`.
    pub fn read(mut file: &File, checksum: &[u8], store: &Store) -> Result<Self> {
        let length = verify(file, checksum)?;
        file.seek(io::SeekFrom::Start(MAGIC.len() as u64)).map_err(unreadable)?;
        let mut reader = Reader { input: BufReader::new(file).take(length), store };
        let (mut entries, mut bundles, mut budget) = (Vec::new(), Vec::new(), Budget::default());
        loop {
            let length = reader.number()?;
            require(length <= MAX_RECORD, "a record is too long")?;
            let bytes = reader.bytes(length)?;
            match Record::decode(&bytes[..]).map_err(|_| malformed("a record cannot be decoded"))? {
                Record { entry: Some(entry), bundle: None, end: None } => {
                    let entry = reader.entry(entry)?;
                    // A symlink's target takes memory as a path does.
                    let states = entry.base.state().into_iter().chain(&entry.new);
                    let targets = states.filter(|it| !it.is_file()).map(|it| it.content.len());
                    budget.spend_bytes(entry.path.as_os_str().len() + targets.sum::<usize>())?;
                    entries.push(entry);
                }
                Record { entry: None, bundle: Some(bundle), end: None } => {
                    bundle.refs.iter().try_for_each(|it| budget.spend_bytes(it.encoded_len()))?;
                    let common = checked_path(&bundle.common)?;
                    budget.spend(&common)?;
                    require(bundle.is_well_formed(), "it has a ref that git forbids, or that never crosses")?;
                    let mut next = |name| reader.file(&common.join(name), FileState::default());
                    bundles.push((bundle, [next("index")?, next("index")?, next("pack")?]));
                }
                Record { entry: None, bundle: None, end: Some(end) } => {
                    require(reader.input.limit() == 0, "it goes on after its last record")?;
                    return Ok(Self { entries, bundles, end });
                }
                _ => return Err(malformed("a record is of no known kind")),
            }
        }
    }
}

/// Reads a stream as an import does first, with its contents going to `store`. Gives the paths that it changes.
pub fn check_stream(file: &File, checksum: &[u8], store: &Store) -> Result<Vec<PathBuf>> {
    Ok(Stream::read(file, checksum, store)?.entries.into_iter().map(|it| it.path).collect())
}

/// Returns how many bytes lie between the magic and the checksum.
fn verify(file: &File, checksum: &[u8]) -> Result<u64> {
    let start = read_range(file, 0, MAGIC.len() as u64).map_err(unreadable)?;
    if !MAGIC.starts_with(&start) {
        return Err(match start.starts_with(&MAGIC[..MAGIC.len() - 2]) {
            true => Error::new(
                Code::Unsupported,
                "the stream is of another version",
                "Use one version on both sides.",
            ),
            false => Error::invalid(
                "this is no stream of a branch",
                "Import what `branch export` wrote, and no more.",
            ),
        });
    }
    let end = file.metadata().map_err(unreadable)?.len().saturating_sub(CHECKSUM);
    let mut hasher = blake3::Hasher::new();
    scan(file, end, |_, block| _ = hasher.update(block)).map_err(unreadable)?;
    let stated = read_range(file, end, CHECKSUM).map_err(unreadable)?;
    let length =
        end.checked_sub(MAGIC.len() as u64).filter(|_| hasher.finalize() == *stated && stated == checksum);
    length.ok_or_else(|| Error::invalid("the stream is damaged or cut short", "Export the branch again."))
}

struct Reader<'a> {
    input: Take<BufReader<&'a File>>,
    store: &'a Store,
}

impl Reader<'_> {
    fn entry(&mut self, Entry { path, in_home, old, new, has_old_content }: Entry) -> Result<Carried> {
        let path = checked_path(&path)?;
        let base = match old {
            Some(old) if old.kind == 0 => Origin::Unknown,
            old => old.map(|it| checked_state(&path, it)).transpose()?.into(),
        };
        let new = match new.map(|it| checked_state(&path, it)).transpose()? {
            Some(new) if new.is_file() => Some(self.file(&path, new)?),
            new => new,
        };
        let fingerprint = base.state().filter(|it| it.is_file()).map(|it| &it.content);
        require(fingerprint.is_none_or(|it| it.len() == blake3::OUT_LEN), "a file has no hash")?;
        if has_old_content && fingerprint != Some(&self.file(&path, FileState::default())?.content) {
            return Err(malformed(format_args!("the old content of {} has the wrong hash", show(&path))));
        }
        Ok(Carried { path, in_home, base, new })
    }

    /// Keeps the next content, and gives `state` as a file that holds it.
    fn file(&mut self, path: &Path, state: FileState) -> Result<FileState> {
        let size = self.number()?;
        require(size <= MAX_STREAM, "a file is too large")?;
        let (store, mut filled) = (self.store, Ok(0));
        let kept = store.add(size, |copy| {
            filled = self.fill(copy, size);
            // An index is read whole for its fingerprint, which must not be had for the price of a hole.
            let name = |&written| if written == size { path } else { Path::new("") };
            let key = filled.as_ref().ok().and_then(|it| content::of_file(copy, name(it), size));
            key.ok_or_else(|| io::Error::other("it cannot be read back"))
        });
        let content = filled.and_then(|_| kept.map_err(cannot_use("keep the stream's files")))?;
        Ok(FileState { kind: FileKind::File.into(), size, content, ..state })
    }

    /// Returns how much it wrote. Only whole blocks are taken, so no later copy fills more than the stream did.
    fn fill(&mut self, copy: &File, size: u64) -> Result<u64> {
        let (mut next, mut written, failed) = (0, 0, cannot_use("keep the stream's files"));
        loop {
            let offset = self.number()?;
            if offset == size {
                return copy.set_len(size).map(|()| written).map_err(failed);
            }
            require((next..size).contains(&offset) && offset % BLOCK == 0, "a block is out of place")?;
            let length = BLOCK.min(size - offset);
            copy.write_all_at(&self.bytes(length)?, offset).map_err(&failed)?;
            (next, written) = (offset + length, written + length);
        }
    }

    fn number(&mut self) -> Result<u64> {
        Ok(self.bytes(8)?.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    fn bytes(&mut self, length: u64) -> Result<Vec<u8>> {
        require(length <= self.input.limit(), "it ends before its last record")?;
        let mut bytes = vec![0; length as usize];
        self.input.read_exact(&mut bytes).map(|()| bytes).map_err(unreadable)
    }
}

/// A path that has one spelling, and leads beneath its root by that.
fn checked_path(bytes: &[u8]) -> Result<PathBuf> {
    let is_name = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !is_staged(name);
    let path = from_bytes(bytes).ok().filter(|_| bytes.split(|byte| *byte == b'/').all(is_name));
    path.ok_or_else(|| {
        let start = &bytes[..bytes.len().min(200)];
        malformed(format_args!("{} is not a plain path inside the workspace", show(as_path(start))))
    })
}

fn checked_state(path: &Path, state: FileState) -> Result<FileState> {
    let is_target = |it: &[u8]| (1..libc::PATH_MAX as usize).contains(&it.len()) && !it.contains(&0);
    let why = match state.kind() {
        _ if state.mode & !MODE_BITS != 0 => "has a set-id bit, or a mode that no file has",
        FileKind::Symlink if !is_target(&state.content) => "is a symlink with no valid target",
        FileKind::File | FileKind::Directory | FileKind::Symlink | FileKind::Fifo => {
            return Ok(portable(state));
        }
        _ => "is a device or a socket",
    };
    Err(malformed(format_args!("{} {why}", show(path))))
}

fn require(holds: bool, why: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(malformed(why)) }
}

/// The refusal of a stream that has its checksum, and that no export writes.
pub(super) fn malformed(why: impl Display) -> Error {
    let next = "Import only what `branch export` wrote, and find out who changed this.";
    Error::invalid(format_args!("the stream is malformed: {why}"), next)
}

fn unreadable(error: io::Error) -> Error {
    cannot_use("read the stream")(error)
}
