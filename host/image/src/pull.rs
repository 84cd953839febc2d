//! One pull: the layers that the store lacks, and then the tree.

use std::collections::HashSet;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use execd_proto::{Error, Result};
use execd_sandbox::path::open_at;
use prost::Message;
use ring::digest::{Context, SHA256};
use rustix::fs::{AtFlags, FlockOperation, Mode, OFlags, flock, openat, statat, unlinkat};

use crate::error::Step;
use crate::layer::{self, Budget, Writer};
use crate::source::{self, Blobs, Layer, Source};
use crate::tree::Tree;
use crate::unpack::{Hashed, sha256, unpack};
use crate::walk::walk;
use crate::{Progress, Report, Unpacked};

/// How many layers are fetched and unpacked at once.
const AT_ONCE: usize = 3;
const REPORT_EVERY: Duration = Duration::from_millis(100);
const TRY_LOCK_EVERY: Duration = Duration::from_millis(10);

/// The owner's part of the store. Whatever is in `layers` or `trees` under a hash is whole.
pub struct Store {
    pub layers: OwnedFd,
    pub trees: OwnedFd,
    /// This pull's own. The host deletes it afterwards.
    pub scratch: OwnedFd,
}

struct Pull<'a> {
    store: &'a Store,
    tell: &'a (dyn Fn(Report) + Sync),
    budget: Budget,
    /// With when the host was last told of it.
    progress: Mutex<(Progress, Option<Instant>)>,
}

/// `tell` takes the reports that the host should have before the pull returns.
pub fn pull(source: Source, store: &Store, tell: &(dyn Fn(Report) + Sync)) -> Result<Unpacked> {
    let pull = Pull { store, tell, budget: Budget::default(), progress: Mutex::default() };
    if let Source::Directory(dir) = &source {
        return pull.assemble(pull.copy_in(dir)?, false);
    }
    let (blobs, image, layers) = source::read(source, &store.scratch)?;
    pull.fetch_all(&*blobs, &layers)?;
    pull.assemble(image, true)
}

fn has(dir: &OwnedFd, name: &str) -> bool {
    statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).is_ok()
}

impl Pull<'_> {
    fn advance(&self, change: impl FnOnce(&mut Progress)) {
        let (progress, told) = &mut *self.progress.lock().unwrap_or_else(PoisonError::into_inner);
        let before = *progress;
        change(progress);
        if before.layers != progress.layers || told.is_none_or(|it| it.elapsed() > REPORT_EVERY) {
            (self.tell)(Report::Progress(*progress));
            *told = Some(Instant::now());
        }
    }

    fn fetch_all(&self, blobs: &dyn Blobs, layers: &[Layer]) -> Result<()> {
        let mut seen = HashSet::new();
        let lacks = |it: &&Layer| seen.insert(it.diff_id.clone()) && !has(&self.store.layers, &it.diff_id);
        let missing = Vec::from_iter(layers.iter().filter(lacks));
        self.advance(|it| {
            it.total_bytes = missing.iter().fold(0, |sum, it| it.blob.size.saturating_add(sum));
            (it.layers, it.total_layers) = ((layers.len() - missing.len()) as u32, layers.len() as u32);
        });
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(layer) = missing.get(next.fetch_add(1, Relaxed)) {
                // The host hears of a failure at once, and kills the rest.
                self.fetch(blobs, layer).inspect_err(|error| (self.tell)(Report::Failed(error.clone())))?;
                self.advance(|it| it.layers += 1);
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let others = (1..AT_ONCE.min(missing.len()))
                .map(|_| std::thread::Builder::new().spawn_scoped(scope, work));
            let others = Vec::from_iter(others.flatten());
            work()?;
            others
                .into_iter()
                .try_for_each(|it| it.join().map_err(|_| Error::internal("a thread panicked"))?)
        })
    }

    fn fetch(&self, blobs: &dyn Blobs, layer: &Layer) -> Result<()> {
        let (Store { layers, scratch, .. }, key) = (self.store, &layer.diff_id);
        // Another pull may be at this layer. The lock only saves work, so a race for its name does no harm.
        let (name, flags) = (format!("{key}.lock"), OFlags::CREATE | OFlags::RDWR | OFlags::CLOEXEC);
        let lock = openat(layers, &name, flags, Mode::RUSR | Mode::WUSR).step("lock a layer")?;
        // Asleep in the lock for as long as the other pull takes, this one would look to the host as if it hung.
        while flock(&lock, FlockOperation::NonBlockingLockExclusive) == Err(rustix::io::Errno::WOULDBLOCK) {
            std::thread::sleep(TRY_LOCK_EVERY);
        }
        if has(layers, key) {
            self.advance(|it| it.bytes = it.bytes.saturating_add(layer.blob.size));
        } else {
            let mut writer = Writer::new(scratch, key, &self.budget)?;
            unpack(layer, Counted(blobs.open(&layer.blob)?, self), &mut writer)?;
            writer.finish(layers, key)?;
        }
        let _ = unlinkat(layers, &name, AtFlags::empty());
        Ok(())
    }

    /// Stores a directory as an image's only layer.
    fn copy_in(&self, dir: &OwnedFd) -> Result<Unpacked> {
        let mut writer = Writer::new(&self.store.scratch, "directory", &self.budget)?;
        let mut hash = Context::new(&SHA256);
        self.advance(|it| it.total_layers = 1);
        walk(dir, &mut |entry, file| {
            hash.update(&entry.encode_length_delimited_to_vec());
            match file {
                Some(file) => writer.add(entry, Hashed(Counted(file, self), &mut hash)),
                None => writer.add(entry, io::empty()),
            }
        })?;
        // This is neither a tar file nor a config, so no other kind of image can have the same hash.
        let id = sha256(format!("dir:{}", hex::encode(hash.finish())).as_bytes());
        writer.finish(&self.store.layers, &id)?;
        Ok(Unpacked { layers: vec![id.clone()], id, ..Unpacked::default() })
    }

    /// Makes the image's tree, unless it is there.
    fn assemble(&self, image: Unpacked, has_whiteouts: bool) -> Result<Unpacked> {
        let Store { layers, trees, scratch } = self.store;
        let open = |key| open_at(layers, key, OFlags::DIRECTORY).step("open a layer");
        let opened: Vec<_> = image.layers.iter().map(open).collect::<Result<_>>()?;
        // The layers that were stored before count too.
        let (mut tree, budget) = (Tree::new(), Budget::default());
        for key in &image.layers {
            let first = image.layers.iter().take_while(|it| *it != key).count();
            let entries = layer::read(&opened[first])?;
            entries.iter().try_for_each(|entry| budget.spend(entry))?;
            tree.apply(first, entries, has_whiteouts)?;
        }
        tree.complete()?;
        if !has(trees, &image.id) {
            let made = layer::make_dir(scratch, b"tree").and_then(|top| tree.make(&top, &opened));
            made.and_then(|()| layer::publish(scratch, "tree", trees, &image.id)).step("make the tree")?;
        }
        Ok(Unpacked { bytes: tree.bytes(), ..image })
    }
}

/// Counts all that is read through it as progress.
struct Counted<'a, R>(R, &'a Pull<'a>);

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0
            .read(buffer)
            .inspect(|length| self.1.advance(|it| it.bytes = it.bytes.saturating_add(*length as u64)))
    }
}
