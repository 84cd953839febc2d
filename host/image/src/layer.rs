//! A stored layer: a directory with a `list` of entries, and each regular file under its entry's number.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use execd_policy::spelling::show_size;
use execd_proto::text::quote;
use execd_proto::{Code, Error, Result};
use execd_sandbox::path::open_at;
use prost::Message;
use rustix::fs::{Mode, OFlags, RenameFlags, Timespec, Timestamps, futimens, mkdirat, openat, renameat_with};
use rustix::io::Errno;

use crate::error::{Step, flawed, too_large};
use crate::limits::{MAX_BYTES, MAX_ENTRIES, MAX_NAME_BYTES};

const LIST: &str = "list";
const HEADER: &[u8] = b"execd layer 1\n";
const MAX_PATH: usize = 4095;
const WRITE: &str = "write a layer";

#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    /// As the image has it. No name in it is `..`.
    #[prost(bytes, tag = 1)]
    pub path: Vec<u8>,
    #[prost(enumeration = "Kind", tag = 2)]
    pub kind: i32,
    #[prost(uint32, tag = 3)]
    pub mode: u32,
    #[prost(int64, tag = 4)]
    pub seconds: i64,
    #[prost(uint32, tag = 5)]
    pub nanos: u32,
    /// Of a regular file.
    #[prost(uint64, tag = 6)]
    pub size: u64,
    /// Of a link.
    #[prost(bytes, tag = 7)]
    pub target: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Kind {
    /// A device, a FIFO or a socket. It only hides what was at its path.
    Special = 0,
    File = 1,
    Directory = 2,
    Symlink = 3,
    HardLink = 4,
}

/// The names in a path.
pub fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

pub fn times(seconds: i64, nanos: u32) -> Timestamps {
    let time = Timespec { tv_sec: seconds, tv_nsec: nanos.into() };
    Timestamps { last_access: time, last_modification: time }
}

impl Entry {
    /// Committers have no capability, so the owner's bits must give what root could do anyway. No set-id bit stays.
    pub fn safe_mode(&self) -> Mode {
        let owners = match (self.kind(), self.mode & 0o700) {
            (Kind::Directory, _) => 0o700,
            (_, 0) => 0o600,
            _ => 0o400,
        };
        Mode::from_raw_mode(self.mode & 0o1777 | owners | if self.mode & 0o011 == 0 { 0 } else { 0o100 })
    }

    fn check(&self) -> Result<()> {
        let climbs = |path| names(path).any(|name| name == b"..");
        let flaw = if [&self.path, &self.target].iter().any(|it| it.len() > MAX_PATH || it.contains(&0)) {
            "is too long or holds a zero byte"
        } else if climbs(&self.path) || self.kind() == Kind::HardLink && climbs(&self.target) {
            "leads through `..`"
        } else if self.kind() == Kind::Symlink && self.target.is_empty() {
            "is a link to nothing"
        } else {
            return Ok(());
        };
        Err(flawed(format_args!("a layer's entry {} {flaw}", quote(&self.path[..self.path.len().min(256)]))))
    }
}

/// How much of the limits an image's layers have taken.
#[derive(Default)]
pub struct Budget([AtomicU64; 3]);

impl Budget {
    pub fn spend(&self, entry: &Entry) -> Result<()> {
        let passes = |used: &AtomicU64, amount: u64, most| {
            amount > most || used.fetch_add(amount, Relaxed) + amount > most
        };
        let [bytes, entries, names] = &self.0;
        let what = if passes(bytes, entry.size, MAX_BYTES) {
            format!("{} of files", show_size(MAX_BYTES))
        } else if passes(entries, 1, MAX_ENTRIES) {
            format!("{MAX_ENTRIES} entries")
        } else if passes(names, (entry.path.len() + entry.target.len()) as u64, MAX_NAME_BYTES) {
            format!("{} of paths", show_size(MAX_NAME_BYTES))
        } else {
            return Ok(());
        };
        Err(too_large(format_args!("its layers hold more than {what}")))
    }
}

/// A layer in the making, in a pull's own directory.
pub struct Writer<'a> {
    scratch: &'a OwnedFd,
    name: &'a str,
    dir: OwnedFd,
    list: BufWriter<File>,
    count: u32,
    budget: &'a Budget,
    buffer: Vec<u8>,
}

impl<'a> Writer<'a> {
    pub fn new(scratch: &'a OwnedFd, name: &'a str, budget: &'a Budget) -> Result<Self> {
        let dir = make_dir(scratch, name.as_bytes()).step(WRITE)?;
        let mut list = BufWriter::new(create(&dir, LIST, Mode::RUSR).step(WRITE)?);
        list.write_all(HEADER).step(WRITE)?;
        Ok(Self { scratch, name, dir, list, count: 0, budget, buffer: vec![0; 128 << 10] })
    }

    /// Only a regular file's `content` is read.
    pub fn add(&mut self, entry: &Entry, mut content: impl Read) -> Result<()> {
        entry.check()?;
        self.budget.spend(entry)?;
        if entry.kind() == Kind::File {
            let mut file = create(&self.dir, self.count.to_string(), entry.safe_mode()).step(WRITE)?;
            let mut left = entry.size;
            while left > 0 {
                let length = left.min(self.buffer.len() as u64);
                let part = &mut self.buffer[..length as usize];
                content
                    .read_exact(part)
                    .or_else(|it| Err(it).step(format_args!("read {}", quote(&entry.path))))?;
                file.write_all(part).step(WRITE)?;
                left -= length;
            }
            futimens(&file, &times(entry.seconds, entry.nanos)).step(WRITE)?;
        }
        self.count += 1;
        self.list.write_all(&entry.encode_length_delimited_to_vec()).step(WRITE)
    }

    /// Moves it among the stored `layers`.
    pub fn finish(mut self, layers: &OwnedFd, key: &str) -> Result<()> {
        self.list.flush().and_then(|()| publish(self.scratch, self.name, layers, key)).step(WRITE)
    }
}

/// A stored layer's entries, in order.
pub fn read(layer: &OwnedFd) -> Result<Vec<Entry>> {
    let mut list = Vec::new();
    open_at(layer, LIST, OFlags::RDONLY)
        .and_then(|it| File::from(it).read_to_end(&mut list))
        .step("read a layer")?;
    let damaged = || {
        let next = "Remove the images that have it, run `execctl gc`, and pull again.";
        Error::new(Code::Io, "a stored layer is damaged, or of a newer version", next)
    };
    let (mut rest, mut entries) = (list.strip_prefix(HEADER).ok_or_else(damaged)?, Vec::new());
    while !rest.is_empty() {
        entries.push(Entry::decode_length_delimited(&mut rest).map_err(|_| damaged())?);
    }
    Ok(entries)
}

pub fn create(dir: &OwnedFd, name: impl rustix::path::Arg, mode: Mode) -> io::Result<File> {
    Ok(openat(dir, name, OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC, mode)?.into())
}

pub fn make_dir(dir: &OwnedFd, name: &[u8]) -> io::Result<OwnedFd> {
    mkdirat(dir, name, Mode::RWXU)?;
    Ok(openat(dir, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
}

/// Makes a whole directory appear. If another pull was quicker, its copy stays, and this one goes with the scraps.
pub fn publish(from: &OwnedFd, name: &str, to: &OwnedFd, key: &str) -> io::Result<()> {
    // A layer or a tree is never empty, so none is replaced.
    match renameat_with(from, name, to, key, RenameFlags::empty()) {
        Ok(()) | Err(Errno::EXIST | Errno::NOTEMPTY) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
