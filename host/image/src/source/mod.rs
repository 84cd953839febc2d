//! Where an image comes from. Each source but a plain directory gives a config and layers, as [`Blobs`].

mod local;
mod login;
mod manifest;
mod registry;

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use execd_policy::image_name::ImageName;
use execd_policy::spelling::show_size;
use execd_proto::{Code, Error, Result, Upstream};
use rustix::fs::{Mode, OFlags};

use self::local::Files;
use self::registry::Registry;
use crate::Unpacked;
use crate::confine::Needs;
use crate::error::{Step, too_large};
use crate::limits::MAX_DOCUMENT;
use crate::unpack::{sha256, verify};

/// A source that is open, and not yet read.
pub enum Source {
    Registry(Box<Registry>),
    Layout(OwnedFd, Option<String>),
    Archive(File),
    Directory(OwnedFd),
}

/// A manifest, a config or a layer.
pub struct Blob {
    /// Where a local source has it.
    pub path: String,
    /// In hex. A Docker archive gives none.
    pub digest: Option<String>,
    pub size: u64,
}

pub struct Layer {
    pub blob: Blob,
    /// The hash of its tar file, in hex, which is also its name in the store.
    pub diff_id: String,
}

pub trait Blobs: Sync {
    /// Reads at most the blob's size, and verifies nothing.
    fn open<'a>(&'a self, blob: &'a Blob) -> Result<Box<dyn Read + Send + 'a>>;

    /// An index or a manifest, verified.
    fn manifest(&self, blob: &Blob) -> Result<Vec<u8>> {
        self.document(blob)
    }

    /// A small blob, verified.
    fn document(&self, blob: &Blob) -> Result<Vec<u8>> {
        check_size(blob.size)?;
        let mut bytes = Vec::new();
        self.open(blob)?.read_to_end(&mut bytes).step(format_args!("read {:?}", blob.path))?;
        blob.digest.iter().try_for_each(|digest| verify("a manifest or config", digest, &sha256(&bytes)))?;
        Ok(bytes)
    }
}

fn check_size(document: u64) -> Result<()> {
    if document <= MAX_DOCUMENT {
        return Ok(());
    }
    Err(too_large(format_args!("it has a manifest or config of more than {}", show_size(MAX_DOCUMENT))))
}

impl Source {
    /// Opens all that the process will be unable to once it is confined.
    pub fn open(name: &ImageName, logins: Option<&Path>, upstream: &Upstream) -> Result<Self> {
        let open = |path: &Path, flags| {
            let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            rustix::fs::open(path, flags, Mode::empty()).step("open it")
        };
        Ok(match name {
            ImageName::Registry(reference) => {
                Self::Registry(Registry::new(reference, logins, upstream)?.into())
            }
            ImageName::Layout(dir, tag) => Self::Layout(open(dir, OFlags::DIRECTORY)?, tag.clone()),
            ImageName::Archive(file) => Self::Archive(open(file, OFlags::RDONLY)?.into()),
            // A command could have aimed it at any directory of the owner's.
            ImageName::Directory(dir) if dir.is_symlink() => {
                return Err(Error::new(
                    Code::Denied,
                    "it is a symlink",
                    "Name the directory by its real path.",
                ));
            }
            ImageName::Directory(dir) => Self::Directory(open(dir, OFlags::DIRECTORY | OFlags::NOFOLLOW)?),
        })
    }

    pub fn needs(&self) -> Needs<'_> {
        match self {
            Self::Registry(_) => Needs::Network,
            Self::Layout(dir, _) | Self::Directory(dir) => Needs::Files(dir.as_fd()),
            Self::Archive(file) => Needs::Files(file.as_fd()),
        }
    }
}

/// Finds the image for this machine, and reads its config.
pub fn read(source: Source, scratch: &OwnedFd) -> Result<(Box<dyn Blobs>, Unpacked, Vec<Layer>)> {
    let (blobs, parts): (Box<dyn Blobs>, _) = match source {
        Source::Registry(mut registry) => {
            let top = registry.top()?;
            let parts = manifest::follow(&*registry, top)?;
            (registry, parts)
        }
        Source::Layout(dir, tag) => {
            let files = Files::Directory(dir);
            let parts = manifest::of_layout(&files, tag.as_deref())?;
            (Box::new(files), parts)
        }
        Source::Archive(file) => {
            let files = Files::of_archive(file, scratch)?;
            let parts = manifest::of_archive(&files)?;
            (Box::new(files), parts)
        }
        Source::Directory(_) => return Err(Error::internal("a directory has no manifest")),
    };
    let (image, layers) = manifest::configure(&*blobs, parts)?;
    Ok((blobs, image, layers))
}
