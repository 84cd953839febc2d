//! Counts of the entries that were skipped, so that an incomplete answer never looks like a complete one.

use execd_proto::{SkipReason, Skipped, text};
use rustix::io::Errno;

/// Every reason's example must fit beside a full page.
const MAX_EXAMPLE: usize = 200;

#[derive(Default)]
pub(super) struct SkipCounts(Vec<Skipped>);

impl SkipCounts {
    pub fn note(&mut self, reason: SkipReason, path: &[u8]) {
        let skipped = self.entry(reason);
        skipped.count += 1;
        if skipped.example.is_empty() {
            skipped.example =
                Some(text::encode_path(path)).filter(|it| it.len() <= MAX_EXAMPLE).unwrap_or_default();
        }
    }

    /// Why a path could not be reached. `None` if it has merely gone or been replaced since it was listed.
    pub fn reason(errno: Errno) -> Option<SkipReason> {
        match errno {
            Errno::NOENT | Errno::NOTDIR | Errno::LOOP => None,
            Errno::NAMETOOLONG => Some(SkipReason::TooDeep),
            _ => Some(SkipReason::Unreadable),
        }
    }

    /// Notes a failure to reach `path`.
    pub fn check<T>(&mut self, result: Result<T, Errno>, path: &[u8]) -> Option<T> {
        if let Some(reason) = result.as_ref().err().copied().and_then(Self::reason) {
            self.note(reason, path);
        }
        result.ok()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn without(mut self, reason: SkipReason) -> Self {
        self.0.retain(|skipped| skipped.reason() != reason);
        self
    }

    pub fn absorb(&mut self, later: Self) {
        for later in later.0 {
            let skipped = self.entry(later.reason());
            skipped.count += later.count;
            if skipped.example.is_empty() {
                skipped.example = later.example;
            }
        }
    }

    fn entry(&mut self, reason: SkipReason) -> &mut Skipped {
        let at = self.0.binary_search_by_key(&reason, Skipped::reason).unwrap_or_else(|at| {
            self.0.insert(at, Skipped { reason: reason.into(), ..Skipped::default() });
            at
        });
        &mut self.0[at]
    }

    pub fn report(mut self) -> Vec<Skipped> {
        self.0.iter_mut().for_each(|skipped| skipped.next = next(skipped.reason()).into());
        self.0
    }
}

fn next(reason: SkipReason) -> &'static str {
    match reason {
        SkipReason::Ignored => "Ask again with ignored paths included, or name one as the path.",
        SkipReason::Binary | SkipReason::LongLine => "Read the file, or run `grep -a` on it.",
        SkipReason::Symlink => "Name a link as the path to follow it within the workspace.",
        SkipReason::Special => "Run a command to read from one.",
        SkipReason::Unreadable => "Check its permissions, and ask again.",
        SkipReason::TooDeep => "Run `find` to look inside.",
        SkipReason::IgnoreFile | SkipReason::Unspecified => "Shorten the file, or exclude paths with globs.",
    }
}
