//! What is at a path, in a form that can be compared and stored.

use execd_proto::FileKind;

use crate::{MODE_BITS, Meta};

/// The metadata and content of one entry. It is stored, so its tags are fixed.
#[derive(Clone, PartialEq, prost::Message)]
pub struct FileState {
    /// The file type.
    #[prost(enumeration = "FileKind", tag = "1")]
    pub kind: i32,
    /// Without set-id bits, which are never copied.
    #[prost(uint32, tag = "2")]
    pub mode: u32,
    /// The length in bytes.
    #[prost(uint64, tag = "3")]
    pub size: u64,
    /// The mtime.
    #[prost(int64, tag = "4")]
    pub modified_ns: i64,
    /// The ctime, or zero if a write may have come too soon after it to change it.
    #[prost(int64, tag = "5")]
    pub changed_ns: i64,
    /// The inode number.
    #[prost(uint64, tag = "6")]
    pub inode: u64,
    /// A file's fingerprint or a symlink's target. Empty if it was not read.
    #[prost(bytes, tag = "7")]
    pub content: Vec<u8>,
    /// The group that a copy must have. `None` leaves it to the kernel.
    #[prost(uint32, optional, tag = "8")]
    pub group: Option<u32>,
    /// The mtime of its copy in another tree, if that differs.
    #[prost(int64, optional, tag = "9")]
    pub copy_modified_ns: Option<i64>,
}

/// The inode, size, mtime and ctime. Any change to an entry changes one of them.
pub type Stamp = (u64, u64, i64, i64);

impl From<Meta> for FileState {
    fn from(Meta { kind, mode, size, modified_ns, changed_ns, inode, gid, .. }: Meta) -> Self {
        let (kind, mode) = (kind.into(), mode & MODE_BITS);
        Self { kind, mode, size, modified_ns, changed_ns, inode, group: Some(gid), ..Self::default() }
    }
}

impl FileState {
    /// Whether it is a directory.
    pub fn is_dir(&self) -> bool {
        self.kind() == FileKind::Directory
    }

    /// Whether it is a regular file.
    pub fn is_file(&self) -> bool {
        self.kind() == FileKind::File
    }

    /// Whether it is a regular file or a symlink.
    pub fn has_content(&self) -> bool {
        matches!(self.kind(), FileKind::File | FileKind::Symlink)
    }

    /// What tells, without reading it, that the entry is still the same.
    pub fn stamp(&self) -> Stamp {
        (self.inode, self.size, self.modified_ns, self.changed_ns)
    }

    /// As [`Meta::version`].
    pub fn version(&self) -> (u64, u64, i64) {
        (self.inode, self.size, self.modified_ns)
    }

    /// Whether the two are known to have the same type, mode and content.
    pub fn is_like(&self, other: &Self) -> bool {
        self.mode == other.mode && self.has_content_of(other)
    }

    /// Whether the two are known to have the same type and content. Unless both were read, they must be one file
    /// that nobody has written to. Its ctime is not compared, because link(2) changes it.
    pub fn has_content_of(&self, other: &Self) -> bool {
        let same = match self.content.is_empty() || other.content.is_empty() {
            true => !self.has_content() || self.version() == other.version(),
            false => self.content == other.content,
        };
        self.kind == other.kind && same
    }
}
