//! The one place that decides whether an entry is shown.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use execd_policy::globs::{Globs, Malformed};
use execd_policy::path_rules::ignore_line;
use execd_proto::{Error, Result, SkipReason};
use execd_tree::{Root, dir};
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Errno;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::brackets;
use super::dir::{join, name_of, open_dir, open_file};
use super::skipped::SkipCounts;
pub(super) use crate::git::rules::{MAX_IGNORE_FILE, MAX_RULE_BYTES};

pub(super) type Rules = crate::git::rules::Rules<OwnedSemaphorePermit>;

pub(super) const MAX_GLOBS: usize = 256;

/// A directory's own ignore files. The later overrides the earlier.
pub(super) const IGNORE_FILES: [&[u8]; 2] = [b".gitignore", b".ignore"];

/// What a request wants left out, beside what its globs exclude.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Omit {
    Nothing,
    Git,
    GitAndIgnored,
}

impl Omit {
    pub fn unless(include_ignored: bool) -> Self {
        if include_ignored { Self::Git } else { Self::GitAndIgnored }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Shown,
    /// A directory that no glob selects, though something in it may be.
    Passed,
    /// Left out, and counted as skipped.
    Ignored,
    /// Left out, and not counted.
    Absent,
}

pub(super) struct Filter {
    globs: Globs,
    /// Some glob selects, so what none matches is left out.
    selects: bool,
    omit: Omit,
    /// The resolved path that the request names.
    pub top: Vec<u8>,
    pub root: Arc<Root>,
    /// What is left of [`MAX_RULE_BYTES`].
    room: Arc<Semaphore>,
}

impl Filter {
    pub fn new(globs: &[String], omit: Omit, root: &Arc<Root>) -> Result<Self> {
        if globs.len() > MAX_GLOBS {
            let next = "Use fewer globs.";
            return Err(Error::invalid(format_args!("at most {MAX_GLOBS} globs are taken"), next));
        }
        let bad = |error| Error::invalid(error, "Write the glob as in .gitignore, such as `src/**/*.rs`.");
        let lines: Vec<_> = globs.iter().map(|glob| brackets::also_as_text(&ignore_line(glob).0)).collect();
        let selects =
            lines.iter().any(|line| !line.starts_with('!') && !line.trim_matches([' ', '/']).is_empty());
        let globs = Globs::new(lines.iter().map(String::as_str), Malformed::StrictlyRefused).map_err(bad)?;
        let room = Arc::new(Semaphore::new(MAX_RULE_BYTES));
        Ok(Self { globs, selects, omit, top: Vec::new(), root: root.clone(), room })
    }

    /// Classifies an entry of a directory that has these rules.
    pub fn classify(&self, rules: &Rules, path: &[u8], is_dir: bool) -> Verdict {
        // Outside the workspace, a glob counts from the directory that the request names.
        let inner = path.strip_prefix(&self.top[..]).filter(|_| self.top.starts_with(b"/")).unwrap_or(path);
        let selected = self.globs.decide(inner.strip_prefix(b"/").unwrap_or(inner), is_dir);
        let is_passed = selected.is_none() && self.selects;
        let is_excluded = selected == Some(false) || is_passed && !is_dir;
        let is_omitted = self.omit != Omit::Nothing && name_of(path) == b".git";
        if is_omitted || is_excluded || !self.root.path_rules.shows(path) {
            Verdict::Absent
        } else if rules.ignore(path, is_dir) {
            Verdict::Ignored
        } else if is_passed {
            Verdict::Passed
        } else {
            Verdict::Shown
        }
    }

    /// The rules inside the directory `dir`, whose parent has the rules `outer`.
    pub fn rules(&self, outer: &Rules, dir: BorrowedFd, path: &[u8], skips: &mut SkipCounts) -> Rules {
        if self.omit != Omit::GitAndIgnored {
            return Rules::default();
        }
        let git = open_dir(dir, b".git");
        // The outer ignore rules do not apply in a nested repository, or in a submodule with a `.git` file.
        let outer = if matches!(git, Ok(_) | Err(Errno::NOTDIR)) { Rules::default() } else { outer.clone() };
        let exclude = git.and_then(|git| open_file(open_dir(git.as_fd(), b"info")?.as_fd(), b"exclude"));
        let own = IGNORE_FILES.map(|name| (name, open_file(dir, name)));
        let files = [(&b".git/info/exclude"[..], exclude)].into_iter().chain(own);
        let rules = files.fold(outer, |outer, (name, file)| {
            let Ok(Some((file, size))) = file else { return outer };
            self.compile(&outer, path, file, size).unwrap_or_else(|| {
                skips.note(SkipReason::IgnoreFile, &join(path, name));
                outer
            })
        });
        // Whoever names a directory such as `.venv`, which ignores all that it holds, wants what it holds.
        if path == self.top && ignores_all(&rules, dir, path) { Rules::default() } else { rules }
    }

    fn compile(&self, outer: &Rules, dir: &[u8], file: File, size: u64) -> Option<Rules> {
        let mut bytes = Vec::new();
        (size <= MAX_IGNORE_FILE).then(|| file.take(size).read_to_end(&mut bytes))?.ok()?;
        outer.with(dir, &bytes, |cost| self.room.clone().try_acquire_many_owned(cost as u32).ok())
    }
}

/// Whether a directory's rules ignore any name at all, and make no exception for one that is there. Dotfiles such as
/// `.gitkeep` do not count.
fn ignores_all(rules: &Rules, dir: BorrowedFd, path: &[u8]) -> bool {
    // No rule spells this name, so only a wildcard matches it.
    let any = join(path, b"\x01\x02\x03");
    if !rules.ignore(&any, false) || !rules.ignore(&any, true) {
        return false;
    }
    let Ok(listable) = openat(dir, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()) else {
        return false;
    };
    let mut all = true;
    let read = dir::for_each(listable, |name, kind| {
        let bytes = name.as_encoded_bytes();
        all &= bytes.starts_with(b".") || rules.ignore(&join(path, bytes), dir::is_dir(dir, name, kind));
        Ok(())
    });
    read.is_ok() && all
}
