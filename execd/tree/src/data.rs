//! Reading and hashing the content of open files, which may be too large for memory.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use bytes::Bytes;
use execd_proto::{Code, Error, Result};
use rustix::fs::SeekFrom;
use rustix::io::Errno;

/// The largest file that is written, hashed or read by lines.
pub const MAX_FILE: u64 = 1 << 30;
/// Files are read in blocks of this size. Fingerprints depend on it, so it never changes.
pub const BLOCK: u64 = 128 << 10;

/// The content of a new file.
pub enum Data {
    /// In memory.
    Bytes(Bytes),
    /// On disk.
    Upload(Spooled),
}

/// A finished upload, in a file that has no name.
pub struct Spooled {
    /// The content. A transaction links it into place if it can, and otherwise copies it.
    pub file: File,
    /// Its length in bytes.
    pub size: u64,
    /// Its hash.
    pub hash: blake3::Hash,
}

impl Data {
    /// The length in bytes.
    pub fn size(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Upload(upload) => upload.size,
        }
    }

    /// The BLAKE3 hash.
    pub fn hash(&self) -> blake3::Hash {
        match self {
            Self::Bytes(bytes) => blake3::hash(bytes),
            Self::Upload(upload) => upload.hash,
        }
    }

    /// Brings the bytes into memory, which is slow for an upload, unless there are more than `limit`.
    pub fn into_bytes(self, limit: u64) -> Result<Bytes> {
        if self.size() > limit {
            let message = format_args!("the content has {} bytes, and the limit is {limit}", self.size());
            return Err(Error::new(Code::TooLarge, message, "Split it into smaller parts."));
        }
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            Self::Upload(upload) => read_range(&upload.file, 0, upload.size)
                .map(Bytes::from)
                .map_err(|error| Error::internal(format_args!("cannot read the upload back: {error}"))),
        }
    }
}

impl From<Vec<u8>> for Data {
    fn from(bytes: Vec<u8>) -> Self {
        Self::Bytes(bytes.into())
    }
}

/// Up to `length` bytes from `offset`; fewer only if the file ends first.
pub fn read_range(file: &File, offset: u64, length: u64) -> io::Result<Vec<u8>> {
    let (mut bytes, mut filled) = (vec![0; length as usize], 0);
    while filled < bytes.len() {
        match file.read_at(&mut bytes[filled..], offset + filled as u64) {
            Ok(0) => break,
            Ok(count) => filled += count,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    bytes.truncate(filled);
    Ok(bytes)
}

/// All of a regular file, unless it has more than `limit` bytes.
pub fn read_whole(file: &File, limit: u64) -> Option<Vec<u8>> {
    let meta = file.metadata().ok().filter(|meta| meta.is_file() && meta.len() <= limit)?;
    read_range(file, 0, meta.len()).ok()
}

/// Passes the first `size` bytes of a file to `visit`, a block at a time with its offset.
pub fn scan(file: &File, size: u64, mut visit: impl FnMut(u64, &[u8])) -> io::Result<()> {
    for offset in (0..size).step_by(BLOCK as usize) {
        visit(offset, &read_range(file, offset, BLOCK.min(size - offset))?);
    }
    Ok(())
}

/// The BLAKE3 hash of the first `size` bytes of a file. It fails if they are more than [`MAX_FILE`].
pub fn hash_file(file: &File, size: u64) -> io::Result<blake3::Hash> {
    if size > MAX_FILE {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let mut hasher = blake3::Hasher::new();
    scan(file, size, |_, block| _ = hasher.update(block))?;
    Ok(hasher.finalize())
}

/// Hashes the first `size` bytes of a file, and writes them to the empty file `copy`, if there is one. Blocks of zeros
/// are left out of both, so a sparse file is cheap and stays sparse. The result differs from [`hash_file`]'s.
pub fn fingerprint(file: &File, size: u64, copy: Option<&File>) -> io::Result<blake3::Hash> {
    let mut written = 0;
    let hash = fingerprint_with(file, size, |offset, block| {
        written = offset + block.len() as u64;
        copy.map_or(Ok(()), |copy| copy.write_all_at(block, offset))
    })?;
    copy.filter(|_| written < size).map_or(Ok(()), |copy| copy.set_len(size)).map(|()| hash)
}

/// The same hash. Each block that is not all zeros is passed to `visit`, with its offset.
pub fn fingerprint_with(
    file: &File,
    size: u64,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<blake3::Hash> {
    let (mut hasher, mut offset) = (blake3::Hasher::new(), 0);
    while offset < size {
        let length = BLOCK.min(size - offset);
        let block = read_range(file, offset, length)?;
        if block.len() as u64 != length {
            return Err(Errno::AGAIN.into());
        }
        if block.iter().any(|byte| *byte != 0) {
            hasher.update(&offset.to_le_bytes()).update(&block);
            visit(offset, &block)?;
            offset += length;
            continue;
        }
        offset += length;
        offset = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Ok(data) => offset.max(data - data % BLOCK),
            Err(Errno::NXIO) => size,
            Err(_) => offset,
        };
    }
    Ok(hasher.update(&size.to_le_bytes()).finalize())
}

/// The first 64 bits of the BLAKE3 hash of `parts`, joined. The journal stores such values.
pub fn hash64(parts: &[&[u8]]) -> u64 {
    let mut hasher = blake3::Hasher::new();
    parts.iter().for_each(|part| _ = hasher.update(part));
    let hash = hasher.finalize();
    u64::from_le_bytes(std::array::from_fn(|i| hash.as_bytes()[i]))
}
