//! The files that ssh's config includes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use execd_policy::SYSTEM;

use super::filter::ssh_words;
use super::{Extra, Finder};
use crate::scan::Aspect;

const SYSTEM_CONFIG: &str = "/etc/ssh/ssh_config";
/// How many files one config may take in.
const MAX_INCLUDES: usize = 64;

impl Finder<'_> {
    /// ssh stops at an included file that is neither root's nor the user's, and an ordinary user's namespace shows
    /// root's as nobody's. So each gets a copy, which is the user's.
    pub(super) fn copy_ssh_includes(&mut self) {
        let (mut files, mut next) = (vec![PathBuf::from(SYSTEM_CONFIG)], 0);
        while let Some(file) = files.get(next).filter(|_| next <= MAX_INCLUDES).cloned() {
            next += 1;
            let Some((text, real)) = self.read_text(&file).zip(self.reader.resolve(&file)) else { continue };
            files.extend(text.lines().flat_map(|line| self.included(line, "/etc/ssh".as_ref())));
            let is_roots = real.metadata().is_ok_and(|it| it.uid() == 0);
            if next > 1 && is_roots && SYSTEM.iter().any(|dir| real.starts_with(dir)) {
                self.add(&file, &real, Extra::File(text.into()));
            }
        }
    }

    /// The owner's config, with the text of each included file in the place of its `Include`.
    pub(super) fn ssh_config(&mut self, path: &Path) -> Option<String> {
        self.with_includes(path, &mut { MAX_INCLUDES })
    }

    fn with_includes(&mut self, path: &Path, room: &mut usize) -> Option<String> {
        *room = room.checked_sub(1)?;
        let (text, dir) = (self.read_text(path)?, self.reader.policy.home.join(".ssh"));
        // A command could name any file in one that it can write.
        let is_owners = self.reader.resolve(path).is_some_and(|real| !self.reader.is_writable(&real));
        let (mut whole, mut block) = (String::new(), "Match all");
        for line in text.lines() {
            whole.extend([line, "\n"]);
            if ["host", "match"].contains(&&*ssh_words(line).0) {
                block = line;
            }
            for file in if is_owners { self.included(line, &dir) } else { Vec::new() } {
                // An included file's last block ends with it.
                whole.extend([&self.with_includes(&file, room).unwrap_or_default(), block, "\n"]);
            }
        }
        Some(whole)
    }

    /// The files that a line includes. A pattern may have one `*` in its last name.
    fn included(&mut self, line: &str, dir: &Path) -> Vec<PathBuf> {
        let ((key, patterns), mut files) = (ssh_words(line), Vec::new());
        for pattern in patterns.split_whitespace().filter(|_| key == "include").map(|it| it.trim_matches('"'))
        {
            let path =
                pattern.strip_prefix("~/").map_or(dir.join(pattern), |it| self.reader.policy.home.join(it));
            let Some((parent, name)) = path.parent().zip(path.file_name()) else { continue };
            if !pattern.contains('*') {
                files.push(path.clone());
                continue;
            }
            self.reader.stats.add(parent, Aspect::Content);
            let fits = |it: &fs::DirEntry| {
                execd_proto::env::matches(&name.to_string_lossy(), &it.file_name().to_string_lossy())
            };
            let start = files.len();
            files.extend(
                fs::read_dir(parent).into_iter().flatten().flatten().filter(fits).map(|it| it.path()),
            );
            files[start..].sort();
        }
        files
    }
}
