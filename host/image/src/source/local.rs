//! The files of an OCI layout or of an archive.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use execd_policy::spelling::show_size;
use execd_proto::{Code, Error, Result};
use rustix::fs::{Mode, OFlags, openat};
use tar::EntryType;

use super::{Blob, Blobs};
use crate::error::{Step, flawed, too_large};
use crate::layer::{create, names};
use crate::limits::MAX_BYTES;
use crate::unpack::decode;

/// Far more than the layers of any one image.
const MAX_MEMBERS: usize = 16_384;
const READ: &str = "read the archive";

pub enum Files {
    Directory(OwnedFd),
    /// With where each member starts, and its size.
    Archive(File, HashMap<Vec<u8>, (u64, u64)>),
}

/// A member's path, without `.` and `..`.
fn normal(path: &[u8]) -> Vec<u8> {
    let mut kept = Vec::new();
    names(path).for_each(|name| if name == b".." { _ = kept.pop() } else { kept.push(name) });
    kept.join(&b'/')
}

fn regular(file: File, what: &str) -> Result<File> {
    match file.metadata().step("read it")?.is_file() {
        true => Ok(file),
        false => Err(Error::new(
            Code::WrongType,
            format_args!("{what} is not a file"),
            "Check the image's kind and path.",
        )),
    }
}

impl Files {
    /// One that is packed as a whole is first inflated into `scratch`, since its manifest may come last.
    pub fn of_archive(file: File, scratch: &OwnedFd) -> Result<Self> {
        let file = regular(file, "it")?;
        let mut inflated = None;
        if let (plain, true) = decode(&file)? {
            let copy = inflated.insert(create(scratch, "archive", Mode::RUSR).step("inflate the archive")?);
            let mut plain = io::BufReader::with_capacity(1 << 20, plain.take(MAX_BYTES + 1));
            if io::copy(&mut plain, copy).step("inflate the archive")? > MAX_BYTES {
                return Err(too_large(format_args!("it holds more than {}", show_size(MAX_BYTES))));
            }
        }
        let mut file = inflated.unwrap_or(file);
        file.rewind().step(READ)?;
        let (mut members, mut links) = (HashMap::new(), Vec::new());
        for (count, member) in tar::Archive::new(&file).entries_with_seek().step(READ)?.enumerate() {
            let member = member.step(READ)?;
            let (path, target) = (normal(&member.path_bytes()), member.link_name_bytes().unwrap_or_default());
            match member.header().entry_type() {
                _ if count == MAX_MEMBERS => {
                    let message = format_args!("it has more than {MAX_MEMBERS} members");
                    return Err(Error::new(
                        Code::TooLarge,
                        message,
                        "Give what `docker save` writes for one image.",
                    ));
                }
                EntryType::Regular => drop(members.insert(path, (member.raw_file_position(), member.size()))),
                // Docker writes a layer that comes twice as a link to the first.
                EntryType::Symlink => links.push((normal(&[&path, &b"/../"[..], &target].concat()), path)),
                EntryType::Link => links.push((normal(&target), path)),
                _ => {}
            }
        }
        for (target, path) in links {
            members.extend(members.get(&target).map(|found| (path, *found)));
        }
        Ok(Self::Archive(file, members))
    }

    /// The blob at a path, if there is one.
    pub fn find(&self, path: &str) -> Result<Option<Blob>> {
        let size = match self {
            Self::Directory(dir) => match rustix::fs::statat(dir, path, rustix::fs::AtFlags::empty()) {
                Err(rustix::io::Errno::NOENT) => None,
                found => Some(found.step(format_args!("read {path}"))?.st_size as u64),
            },
            Self::Archive(_, members) => members.get(&normal(path.as_bytes())).map(|it| it.1),
        };
        Ok(size.map(|size| Blob { path: path.into(), digest: None, size }))
    }

    pub fn require(&self, path: &str) -> Result<Blob> {
        self.find(path)?.ok_or_else(|| lacks(path))
    }
}

fn lacks(path: &str) -> Error {
    flawed(format_args!("it lacks {path:?}"))
}

impl Blobs for Files {
    fn open<'a>(&'a self, Blob { path, size, .. }: &'a Blob) -> Result<Box<dyn Read + Send + 'a>> {
        match self {
            Self::Directory(dir) => {
                let flags = OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
                let file = openat(dir, path, flags, Mode::empty()).step(format_args!("read {path}"))?;
                Ok(Box::new(regular(file.into(), path)?.take(*size)))
            }
            Self::Archive(file, members) => {
                let (offset, length) = *members.get(&normal(path.as_bytes())).ok_or_else(|| lacks(path))?;
                Ok(Box::new(Member { file, offset }.take(length.min(*size))))
            }
        }
    }
}

/// Reads on from an offset of its own, so that several threads can share the file.
struct Member<'a> {
    file: &'a File,
    offset: u64,
}

impl Read for Member<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(buffer, self.offset).inspect(|length| self.offset += *length as u64)
    }
}
