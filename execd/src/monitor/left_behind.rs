//! The protected paths that a command's git could not change.
//!
//! `git switch` moves the index on and exits 0, which comparing the index with the earlier one shows. `reset`, `pull`
//! and `stash` give up and leave the index alone, so only their complaints tell.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::FileKind;
use memchr::memmem;
use rustix::fs::{Mode, OFlags, StatVfsMountFlags, fstatvfs};

use crate::committer::index::{self, MAX_INDEX};
use crate::files::path::as_path;
use crate::files::root::{Meta, Root};
use crate::workspace::blocking;

/// A larger file is taken to differ if git has not seen it match.
const MAX_HASHED: u64 = 16 << 20;
/// What stands before and after the path in git's complaints.
const COMPLAINTS: [(&str, &str); 6] = [
    (": unable to unlink old '", "': "),
    (": unable to unlink '", "': "),
    (": unable to rmdir '", "': "),
    (": unable to create file ", ": "),
    (": unable to create symlink ", ": "),
    (": cannot create directory at '", "': "),
];

/// Git's index as a command found it. Git replaces the file, so the open one stays as it was.
pub(super) struct Index {
    path: PathBuf,
    earlier: Option<File>,
}

/// A protected path's object, and the file's time and size when git last saw it match.
type Entries = BTreeMap<PathBuf, (Vec<u8>, (u32, u32))>;

impl Index {
    /// `None` if nothing is protected, or there is no repository.
    pub fn open(root: &Root, top: &Path) -> Option<Self> {
        if root.path_rules.is_empty() {
            return None;
        }
        let mut dir = top.join(".git");
        if !Meta::at(root, ".git".as_ref()).ok()?.is_dir()
            && let Some(pointer) = open(&dir).and_then(|file| read(&file, 4096))
        {
            dir = top.join(as_path(pointer.strip_prefix(b"gitdir: ")?.trim_ascii_end()));
        }
        let path = dir.join("index");
        Some(Self { earlier: open(&path), path })
    }

    pub async fn left_behind(
        self,
        root: &Arc<Root>,
        complaints: BTreeSet<PathBuf>,
    ) -> Vec<(PathBuf, &'static str)> {
        let mut paths = complaints;
        let inode = |file: &File| file.metadata().ok().map(|it| it.ino());
        if let Some(now) = open(&self.path).filter(|now| inode(now) != self.earlier.as_ref().and_then(inode))
        {
            let root = root.clone();
            paths.extend(
                blocking(move || Ok(passed_over(&root, self.earlier, &now))).await.unwrap_or_default(),
            );
        }
        paths.into_iter().filter_map(|path| root.path_rules.obstacle(&path).map(|why| (path, why))).collect()
    }
}

/// Those that no policy names, and that are read-only since git's own settings lead to them.
pub(super) fn pinned(root: &Root, complaints: &BTreeSet<PathBuf>) -> Vec<(PathBuf, &'static str)> {
    let is_read_only = |path: &Path| {
        let found =
            path.ancestors().find_map(|it| root.open_resolved(it, OFlags::PATH | OFlags::NOFOLLOW).ok());
        found.is_some_and(|it| fstatvfs(it).is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::RDONLY)))
    };
    complaints
        .iter()
        .filter(|path| path.is_relative() && root.path_rules.obstacle(path).is_none() && is_read_only(path))
        .map(|path| {
            (path.clone(), "git's settings lead to it, so it is read-only without --allow-git-config")
        })
        .collect()
}

/// Git's own protected files that the output complains of, and the worktrees and submodules that hold one.
pub(super) fn refused(root: &Root, top: &Path, text: &[u8]) -> Vec<(PathBuf, &'static str)> {
    const MOST: usize = 64;
    let ends = [": Device or resource busy", ": Read-only file system"].map(|it| memmem::find_iter(text, it));
    // `git rm` gives no reason.
    let removals = memmem::find_iter(text, "fatal: could not remove '")
        .filter_map(|at| Some(at + memchr::memchr(b'\n', &text[at..])?));
    let named = ends.into_iter().flatten().chain(removals).take(MOST).filter_map(|end| {
        let line = text[..end].rsplit(|byte| *byte == b'\n').next()?;
        let word = match line.contains(&b'\'') {
            true => line.rsplit(|byte| *byte == b'\'').nth(1)?,
            false => line.rsplit(|byte| *byte == b' ').next()?,
        };
        let path = as_path(word);
        Some(path.strip_prefix(top).unwrap_or(path).components().collect::<PathBuf>())
    });
    let is_gits = |path: &PathBuf| {
        let mut inside = path.iter().skip_while(|name| !name.as_encoded_bytes().ends_with(b".git")).skip(1);
        let is_checkout = path.is_relative()
            && path.file_name().is_some()
            && root.open_resolved(&path.join(".git"), OFlags::PATH).is_ok();
        is_checkout
            || (path.ends_with(".git") && path.parent().is_some_and(|it| it.file_name().is_some()))
            || inside.any(|name| {
                ["config", "config.worktree", "hooks", "worktrees", "modules"].iter().any(|it| name == *it)
            })
    };
    let paths = BTreeSet::from_iter(named.filter(is_gits)).into_iter();
    paths
        .filter(|path| path.is_absolute() || root.path_rules.obstacle(path).is_none())
        .map(|path| (path, "git's hooks, config and pointers are read-only without --allow-git-config"))
        .collect()
}

/// The paths that git says it could not change.
pub(super) fn complaints(text: &[u8]) -> BTreeSet<PathBuf> {
    let after = |(before, end): (&'static str, &'static str)| {
        memmem::find_iter(text, before).filter_map(move |at| {
            let line = text[at + before.len()..].split(|byte| *byte == b'\n').next()?;
            Some(as_path(&line[..memmem::rfind(line, end.as_bytes())?]).to_path_buf())
        })
    };
    COMPLAINTS.into_iter().flat_map(after).collect()
}

/// The protected paths whose entries changed, and whose files do not match them.
fn passed_over(root: &Root, earlier: Option<File>, now: &File) -> Vec<PathBuf> {
    let Some(now) = entries(root, now) else { return Vec::new() };
    let earlier = earlier.and_then(|file| entries(root, &file)).unwrap_or_default();
    let stat =
        |path: &Path| root.open_resolved(path, OFlags::PATH | OFlags::NOFOLLOW).and_then(Meta::of).ok();
    let changed = now.iter().filter(|(path, (id, _))| earlier.get(*path).is_none_or(|(old, _)| old != id));
    let stale = changed.filter(|(path, (id, seen))| {
        stat(path).is_none_or(|meta| {
            let is_seen = *seen == ((meta.modified_ns / 1_000_000_000) as u32, meta.size as u32);
            !is_seen && !has_content(root, path, meta, id)
        })
    });
    let kept = earlier.keys().filter(|path| !now.contains_key(*path) && stat(path).is_some());
    stale.map(|(path, _)| path).chain(kept).cloned().collect()
}

fn entries(root: &Root, file: &File) -> Option<Entries> {
    const MOST: usize = 1 << 16;
    let mut entries = Entries::new();
    index::entries(&read(file, MAX_INDEX)?, |entry| {
        let path = as_path(entry.path);
        if !entry.skip_worktree && entries.len() < MOST && root.path_rules.obstacle(path).is_some() {
            entries.insert(path.into(), (entry.id.into(), entry.seen));
        }
    })?;
    Some(entries)
}

fn has_content(root: &Root, path: &Path, meta: Meta, id: &[u8]) -> bool {
    let mut blob = format!("blob {}\0", meta.size).into_bytes();
    meta.kind == FileKind::File
        && root.open_file(path).is_ok_and(|(file, _)| file.take(MAX_HASHED).read_to_end(&mut blob).is_ok())
        && sha1_smol::Sha1::from(blob).digest().bytes() == id
}

/// A linked worktree's git directory is outside the root, so this goes by path. Only names that are protected in the
/// workspace are ever told of what is read.
fn open(path: &Path) -> Option<File> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty()).ok()?);
    file.metadata().ok()?.is_file().then_some(file)
}

fn read(file: &File, limit: u64) -> Option<Vec<u8>> {
    let mut content = vec![0; file.metadata().ok().filter(|it| it.len() <= limit)?.len() as usize];
    file.read_exact_at(&mut content, 0).ok().map(|()| content)
}
