//! The one place that decides whether an entry is shown.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use execd_policy::PathRules;
use execd_policy::globs::{Globs, Malformed};
use execd_policy::path_rules::ignore_line;
use execd_proto::{Error, Result, SkipReason};
use rustix::io::Errno;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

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
    path_rules: PathRules,
    /// What is left of [`MAX_RULE_BYTES`].
    room: Arc<Semaphore>,
}

impl Filter {
    pub fn new(globs: &[String], omit: Omit, path_rules: &PathRules) -> Result<Self> {
        if globs.len() > MAX_GLOBS {
            let next = "Use fewer globs.";
            return Err(Error::invalid(format_args!("at most {MAX_GLOBS} globs are taken"), next));
        }
        let bad = |error| Error::invalid(error, "Write the glob as in .gitignore, such as `src/**/*.rs`.");
        let lines: Vec<_> = globs.iter().map(|glob| ignore_line(glob).0).collect();
        let selects =
            lines.iter().any(|line| !line.starts_with('!') && !line.trim_matches([' ', '/']).is_empty());
        let globs = Globs::new(lines.iter().map(String::as_str), Malformed::StrictlyRefused).map_err(bad)?;
        let room = Arc::new(Semaphore::new(MAX_RULE_BYTES));
        Ok(Self { globs, selects, omit, path_rules: path_rules.clone(), room })
    }

    /// Classifies an entry of a directory that has these rules.
    pub fn classify(&self, rules: &Rules, path: &[u8], is_dir: bool) -> Verdict {
        let selected = self.globs.decide(path, is_dir);
        let is_passed = selected.is_none() && self.selects;
        let is_excluded = selected == Some(false) || is_passed && !is_dir;
        let is_omitted = self.omit != Omit::Nothing && name_of(path) == b".git";
        if is_omitted || is_excluded || !self.path_rules.shows(path) {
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
        files.fold(outer, |outer, (name, file)| {
            let Ok(Some((file, size))) = file else { return outer };
            self.compile(&outer, path, file, size).unwrap_or_else(|| {
                skips.note(SkipReason::IgnoreFile, &join(path, name));
                outer
            })
        })
    }

    fn compile(&self, outer: &Rules, dir: &[u8], file: File, size: u64) -> Option<Rules> {
        let mut bytes = Vec::new();
        (size <= MAX_IGNORE_FILE).then(|| file.take(size).read_to_end(&mut bytes))?.ok()?;
        outer.with(dir, &bytes, |cost| self.room.clone().try_acquire_many_owned(cost as u32).ok())
    }
}
