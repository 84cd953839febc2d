//! The journal: one log that says how far the last commit got, and holds the receipts of those that landed.
//!
//! Records are appended, and afterwards only their state byte changes, in place. So a full disk can stop a commit from
//! starting, but not from ending. Nothing is fsynced: the journal survives a process's crash, but not the machine's.
//! docs/architecture.md has the format.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use execd_proto::{Code, Digest, Error, Message, Outcome, Reply, Result};
use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags};
use rustix::io::Errno;

use super::finish::Finish;
use super::step::Step;
use super::{apply, renumber};
use crate::data::hash64;
use crate::root::{Meta, Root};

/// How many of the newest receipts keep their reply. Older ones keep only their id and digest.
pub(crate) const KEPT_REPLIES: usize = 4096;
pub(crate) const KEPT_REPLY_BYTES: usize = 16 << 20;
/// The log is rewritten when it is this much larger than twice what it last had to keep.
const SLACK: u64 = 1 << 20;

const LOG: &str = "journal";
const NEXT_LOG: &str = "journal.new";
const MAGIC: &[u8; 16] = b"execd journal 2\n";
/// Version 2 only adds fields. The number changed so that a reader of version 1 refuses the log rather than ignore
/// them.
const MAGIC_1: &[u8; 16] = b"execd journal 1\n";

/// A record's state, kind, length and checksum.
const HEADER: usize = 1 + 1 + 4 + 8;

const NAMES: u8 = b'N';
const STEPS: u8 = b'S';
const RECEIPT: u8 = b'R';

const OPEN: u8 = b'o';
const LANDED: u8 = b'l';
const UNKNOWN: u8 = b'u';
const VOID: u8 = b'v';

/// What the journal keeps of an action that took effect, so that a retry gets its reply and does not run again.
#[derive(Debug, PartialEq)]
pub struct Receipt {
    /// The request's id.
    pub id: String,
    /// Tells a retry from a different request with the same id.
    pub digest: Digest,
    /// `None` if the journal no longer has it.
    pub reply: Option<Reply>,
}

/// Every temporary name that a commit may leave behind. It is logged before any of them is created.
#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Names {
    /// Where new entries are built. After an exchange, these names hold the entries that they replaced.
    #[prost(bytes, repeated, tag = "1")]
    pub staged: Vec<Vec<u8>>,
    /// Entries that are replaced without an exchange.
    #[prost(bytes, repeated, tag = "2")]
    pub backups: Vec<Vec<u8>>,
    /// Entries that are being deleted or moved.
    #[prost(bytes, repeated, tag = "3")]
    pub aside: Vec<Vec<u8>>,
    /// Directories to remove afterwards if they are empty.
    #[prost(bytes, repeated, tag = "4")]
    pub pruned: Vec<Vec<u8>>,
    /// Directories whose mode or time is set afterwards, outermost first.
    #[prost(message, repeated, tag = "5")]
    pub finishes: Vec<Finish>,
    /// The file system renumbers its inodes on a restart, so recovery must not trust the steps' numbers.
    #[prost(bool, tag = "6")]
    pub unstable_inodes: bool,
    /// The directories that hold the temporary names.
    #[prost(bytes, repeated, tag = "7")]
    pub workdirs: Vec<Vec<u8>>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Steps {
    #[prost(message, repeated, tag = "1")]
    steps: Vec<OneStep>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct OneStep {
    #[prost(oneof = "Step", tags = "1, 2, 3, 4, 5")]
    step: Option<Step>,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Stored {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(bytes, tag = "2")]
    digest: Vec<u8>,
    #[prost(message, optional, tag = "3")]
    reply: Option<Reply>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Landed,
    NoEffect,
    /// The commit could be neither completed nor rolled back.
    Unknown,
}

/// A commit that was cut off.
pub(super) struct Unfinished {
    pub names: Names,
    pub steps: Vec<Step>,
    pub verdict: Option<Verdict>,
}

/// The write-ahead log of [`super::Transaction`]s on one root, and their receipts. The default one keeps nothing.
#[derive(Default)]
pub struct Journal(Option<Log>);

struct Log {
    /// `None` if only the log was passed in. It can then be emptied, but not compacted.
    dir: Option<OwnedFd>,
    file: File,
    unstable_inodes: bool,
    length: u64,
    compact_at: u64,
    receipts: HashMap<Box<str>, Span>,
    /// The records of the commit that has not ended.
    names: Option<Span>,
    receipt: Option<(Box<str>, Span)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Span {
    offset: u64,
    length: usize,
}

impl Journal {
    /// Opens the journal, finishes or rolls back a commit that a crash interrupted, and returns the receipts, oldest
    /// first. `fd` is the journal's directory, or the log itself.
    pub fn open(fd: OwnedFd, root: &Root) -> io::Result<(Self, Vec<Receipt>)> {
        if fs::flock(&fd, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK) {
            let why = "another execd is using this state directory";
            return Err(io::Error::new(io::ErrorKind::ResourceBusy, why));
        }
        let (file, dir) =
            if Meta::of(&fd)?.is_dir() { (journal_file(&fd)?, Some(fd)) } else { (fd.into(), None) };
        let unstable_inodes = renumber::is_needed(root);
        let (length, compact_at, receipts, names, receipt) = Default::default();
        let mut log = Log { dir, file, unstable_inodes, length, compact_at, receipts, names, receipt };
        let unfinished = log.replay()?;
        let mut journal = Self(Some(log));
        if let Some(unfinished) = unfinished {
            apply::recover(unfinished, root, &mut journal);
        }
        let receipts = journal.0.as_mut().map_or(Ok(Vec::new()), Log::load_receipts)?;
        Ok((journal, receipts))
    }

    pub(super) fn has_unstable_inodes(&self) -> bool {
        self.0.as_ref().is_some_and(|log| log.unstable_inodes)
    }

    pub(super) fn begin(&mut self, names: &Names) -> Result<()> {
        let Some(log) = &mut self.0 else { return Ok(()) };
        if log.names.is_some() {
            let message = "an earlier change could not be finished, so no more can be made";
            return Err(Error::new(Code::Io, message, "Ask the operator to restart the workspace."));
        }
        let marked = log.unstable_inodes.then(|| Names { unstable_inodes: true, ..names.clone() });
        log.names =
            Some(log.append(&record(OPEN, NAMES, marked.as_ref().unwrap_or(names))).map_err(cannot_record)?);
        Ok(())
    }

    pub(super) fn prepare(&mut self, steps: &[Step], Receipt { id, digest, reply }: Receipt) -> Result<()> {
        let Some(log) = &mut self.0 else { return Ok(()) };
        let steps = Steps { steps: steps.iter().map(|step| OneStep { step: Some(step.clone()) }).collect() };
        let stored = Stored { id, digest: digest.0.into(), reply };
        let (steps, receipt) = (record(OPEN, STEPS, &steps), record(OPEN, RECEIPT, &stored));
        let both = log.append(&[&steps[..], &receipt].concat()).map_err(cannot_record)?;
        let span = Span { offset: both.offset + steps.len() as u64, length: receipt.len() };
        log.receipt = Some((stored.id.into(), span));
        Ok(())
    }

    pub(super) fn decide(&mut self, verdict: Verdict) -> io::Result<()> {
        let Some(log) = &mut self.0 else { return Ok(()) };
        let Some((id, span)) = log.receipt.take() else { return Ok(()) };
        let state = match verdict {
            Verdict::Landed => LANDED,
            Verdict::Unknown => UNKNOWN,
            Verdict::NoEffect => return log.mark(span, VOID),
        };
        log.receipts.insert(id, span);
        log.mark(span, state)
    }

    pub(super) fn end(&mut self) -> io::Result<()> {
        if let Some(log) = &mut self.0
            && let Some(names) = log.names
        {
            log.mark(names, VOID)?;
            log.names = None;
        }
        Ok(())
    }

    /// Stores the receipt of an action that has no transaction. It replaces any earlier one with the same id.
    pub fn keep(&mut self, Receipt { id, digest, reply }: Receipt) -> Result<()> {
        let Some(log) = &mut self.0 else { return Ok(()) };
        let stored = Stored { id, digest: digest.0.into(), reply };
        let span = log.append(&record(LANDED, RECEIPT, &stored)).map_err(cannot_record)?;
        let earlier = log.receipts.insert(stored.id.into(), span);
        earlier.map_or(Ok(()), |earlier| log.mark(earlier, VOID)).map_err(cannot_record)
    }

    /// Drops an action's receipt, if it has one.
    pub fn forget(&mut self, id: &str) {
        let Some(log) = self.0.as_mut().filter(|log| log.names.is_none()) else { return };
        if let Some(span) = log.receipts.remove(id)
            && let Err(error) = log.mark(span, VOID)
        {
            tracing::warn!("cannot drop a receipt from the journal: {error}");
        }
        let empty = MAGIC.len() as u64;
        let is_spent = log.dir.is_none() && log.receipts.is_empty() && log.length > empty;
        if is_spent && log.file.set_len(empty).is_ok() {
            log.length = empty;
        }
    }

    /// Whether the log has grown enough to be worth a [`Self::compact`].
    pub fn wants_compaction(&self) -> bool {
        self.0.as_ref().is_some_and(|log| log.length > log.compact_at && log.names.is_none())
    }

    /// Rewrites the log with only its live receipts. If that fails, the old log stays in use.
    pub fn compact(&mut self) {
        let Some(log) = &mut self.0 else { return };
        if let Err(error) = log.rewrite() {
            tracing::warn!("cannot compact the journal: {error}");
            log.dir.iter().for_each(|dir| _ = fs::unlinkat(dir, NEXT_LOG, AtFlags::empty()));
        }
        log.compact_at = 2 * log.length + SLACK;
    }
}

impl Log {
    /// Reads the log up to its first incomplete record, and cuts it there.
    fn replay(&mut self) -> io::Result<Option<Unfinished>> {
        let size = self.file.metadata()?.len();
        let mut reader = BufReader::with_capacity(64 << 10, &self.file);
        let mut magic = [0; MAGIC.len()];
        if size < MAGIC.len() as u64 || reader.read_exact(&mut magic).map(|()| magic == [0; MAGIC.len()])? {
            self.file.set_len(0)?;
            return self.append(MAGIC).map(|_| None);
        }
        if magic == *MAGIC_1 {
            self.file.write_all_at(MAGIC, 0)?;
        } else if magic != *MAGIC {
            return Err(io::Error::other(
                "the journal is not of version 1 or 2; use the execd that wrote it",
            ));
        }
        self.length = MAGIC.len() as u64;
        let mut unfinished = None;
        while let Some((state, kind, body)) = next_record(&mut reader, size - self.length)? {
            let span = Span { offset: self.length, length: HEADER + body.len() };
            self.length += span.length as u64;
            match (kind, &mut unfinished) {
                (NAMES, _) if state == OPEN => {
                    // No step is made before the receipt is written.
                    let (names, verdict) = (Names::decode(&body[..])?, Some(Verdict::NoEffect));
                    unfinished = Some(Unfinished { names, steps: Vec::new(), verdict });
                    self.names = Some(span);
                }
                (STEPS, Some(unfinished)) => {
                    unfinished.steps =
                        Steps::decode(&body[..])?.steps.into_iter().flat_map(|it| it.step).collect();
                }
                (RECEIPT, Some(unfinished)) => {
                    unfinished.verdict = match state {
                        OPEN => None,
                        LANDED => Some(Verdict::Landed),
                        VOID => Some(Verdict::NoEffect),
                        _ => Some(Verdict::Unknown),
                    };
                    self.receipt = Some((Stored::decode(&body[..])?.id.into(), span));
                }
                (RECEIPT, None) if state != VOID => {
                    self.receipts.insert(Stored::decode(&body[..])?.id.into(), span);
                }
                _ => {}
            }
        }
        if self.length < size {
            self.file.set_len(self.length)?;
        }
        Ok(unfinished)
    }

    fn load_receipts(&mut self) -> io::Result<Vec<Receipt>> {
        if self.names.is_some() {
            return Err(io::Error::other("cannot record the recovery in the journal"));
        }
        let (mut receipts, mut kept) = (Vec::with_capacity(self.receipts.len()), 0);
        self.each_receipt(|state, stored| {
            kept += (HEADER + stored.encoded_len()) as u64;
            let Stored { id, digest, mut reply } = stored;
            if state != LANDED {
                let action = reply.and_then(|reply| reply.result?.answers()).unwrap_or_default();
                let why = "it was cut off, and something else changed its files before it could be undone";
                reply = Some(Reply::new(id.clone(), action, Outcome::Error(Error::outcome_unknown(why))));
            }
            let digest = Digest(digest.try_into().map_err(|_| io::ErrorKind::InvalidData)?);
            receipts.push(Receipt { id, digest, reply });
            Ok(())
        })?;
        self.compact_at = 2 * kept + SLACK;
        Ok(receipts)
    }

    /// Visits the receipts oldest first, with replies only for the newest.
    fn each_receipt(&self, mut visit: impl FnMut(u8, Stored) -> io::Result<()>) -> io::Result<()> {
        let mut spans: Vec<_> = self.receipts.values().copied().collect();
        spans.sort_unstable();
        let mut bytes = 0;
        let newest = spans.iter().rev().take(KEPT_REPLIES).take_while(|span| {
            bytes += span.length;
            bytes <= KEPT_REPLY_BYTES
        });
        let without_reply = spans.len() - newest.count();
        for (age, span) in spans.into_iter().enumerate() {
            let mut record = vec![0; span.length];
            self.file.read_exact_at(&mut record, span.offset)?;
            let mut stored = Stored::decode(&record[HEADER..])?;
            stored.reply.take_if(|_| age < without_reply);
            visit(record[0], stored)?;
        }
        Ok(())
    }

    fn rewrite(&mut self) -> io::Result<()> {
        let Some(dir) = &self.dir else { return Ok(()) };
        let mut next = BufWriter::new(open_log(dir, NEXT_LOG, OFlags::TRUNC)?);
        next.write_all(MAGIC)?;
        let (mut receipts, mut length) = (HashMap::with_capacity(self.receipts.len()), MAGIC.len() as u64);
        self.each_receipt(|state, stored| {
            let record = record(state, RECEIPT, &stored);
            receipts.insert(stored.id.into(), Span { offset: length, length: record.len() });
            length += record.len() as u64;
            next.write_all(&record)
        })?;
        let file = next.into_inner()?;
        fs::renameat(dir, NEXT_LOG, dir, LOG)?;
        (self.file, self.length, self.receipts) = (file, length, receipts);
        Ok(())
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<Span> {
        let span = Span { offset: self.length, length: bytes.len() };
        self.file.write_all_at(bytes, span.offset).inspect_err(|_| drop(self.file.set_len(span.offset)))?;
        self.length += bytes.len() as u64;
        Ok(span)
    }

    fn mark(&self, span: Span, state: u8) -> io::Result<()> {
        self.file.write_all_at(&[state], span.offset)
    }
}

/// Opens the log in a journal's directory, for an execd that cannot be given the directory itself.
pub fn journal_file(dir: &OwnedFd) -> io::Result<File> {
    let _ = fs::unlinkat(dir, NEXT_LOG, AtFlags::empty());
    open_log(dir, LOG, OFlags::empty())
}

fn open_log(dir: &OwnedFd, name: &str, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(fs::openat(dir, name, flags, Mode::RUSR | Mode::WUSR)?.into())
}

fn record(state: u8, kind: u8, message: &impl Message) -> Vec<u8> {
    let body = message.encode_to_vec();
    [&[state, kind][..], &(body.len() as u32).to_le_bytes(), &checksum(&body), &body].concat()
}

/// The state, kind and body of the next record, if the `left` bytes of the log hold a whole one.
fn next_record(log: &mut impl Read, left: u64) -> io::Result<Option<(u8, u8, Vec<u8>)>> {
    let Some(left) = left.checked_sub(HEADER as u64) else { return Ok(None) };
    let mut header = [0; HEADER];
    log.read_exact(&mut header)?;
    let [state, kind, a, b, c, d, sum @ ..] = header;
    let length = u32::from_le_bytes([a, b, c, d]);
    if u64::from(length) > left {
        return Ok(None);
    }
    let mut body = vec![0; length as usize];
    log.read_exact(&mut body)?;
    Ok((checksum(&body) == sum).then_some((state, kind, body)))
}

fn checksum(body: &[u8]) -> [u8; 8] {
    hash64(&[body]).to_le_bytes()
}

fn cannot_record(error: io::Error) -> Error {
    let message = format_args!("cannot record the change in execd's state directory: {error}");
    Error::new(Code::Io, message, "Free some space on that disk or tell the operator, then send this again.")
}
