//! Merges the lines of a file, with the code that `git merge-file` runs.

use git2::{IndexEntry, IndexTime, MergeFileOptions, ObjectType, Odb, Repository};

/// A larger file is not merged.
pub(crate) const MAX_MERGED: u64 = 16 << 20;
/// Git takes a file for binary if this much of its start has a NUL byte.
const SNIFFED: usize = 8000;

pub enum Lines {
    Clean(Vec<u8>),
    /// With conflict markers.
    Marked(Vec<u8>),
}

/// `None` if a side is binary. `labels` name the two sides in markers.
pub fn merge_file(base: &[u8], sides: [&[u8]; 2], labels: [&str; 2]) -> Option<Lines> {
    if [base, sides[0], sides[1]].iter().any(|it| it[..it.len().min(SNIFFED)].contains(&0)) {
        return None;
    }
    // Only these can merge to nothing, for which git2 would make a slice of a null pointer.
    if sides.contains(&base) || sides[0] == sides[1] {
        return Some(Lines::Clean(sides[usize::from(sides[0] == base)].into()));
    }
    // libgit2 merges blobs, so they go in a repository that exists only in memory.
    let objects = Odb::new().ok()?;
    objects.add_new_mempack_backend(1).ok()?;
    let entry = |bytes| {
        let (id, time) = (objects.write(ObjectType::Blob, bytes).ok()?, IndexTime::new(0, 0));
        let (dev, ino, uid, gid, file_size, flags, flags_extended) = Default::default();
        let (ctime, mtime, mode, path) = (time, time, 0o100644, b"file".into());
        Some(IndexEntry {
            ctime,
            mtime,
            dev,
            ino,
            mode,
            uid,
            gid,
            file_size,
            id,
            flags,
            flags_extended,
            path,
        })
    };
    let [base, ours, theirs] = [entry(base)?, entry(sides[0])?, entry(sides[1])?];
    let mut options = MergeFileOptions::new();
    options.our_label(labels[0]).their_label(labels[1]).simplify_alnum(true);
    let repository = Repository::from_odb(objects).ok()?;
    let merged = repository.merge_file_from_index(&base, &ours, &theirs, Some(&mut options)).ok()?;
    let lines = if merged.is_automergeable() { Lines::Clean } else { Lines::Marked };
    Some(lines(merged.content().into()))
}
