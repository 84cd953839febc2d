//! Keeping git from seeing a placeholder in a work tree, by a rule in the repository's `info/exclude`.
//!
//! Git neither adds an ignored file nor minds overwriting it. An empty directory would need no rule, but git dies on
//! one that is included, and `sh` runs one with success, so that a filter would store nothing.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use execd_policy::HostPath;
use rustix::fs::{FileType, Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::path;

const MAX_RULES: u64 = 1 << 20;

/// The rule for one placeholder. Use it with the owner's rights.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Exclusion {
    pub(crate) placeholder: HostPath,
    pub(crate) work_tree: HostPath,
    pub(crate) repository: HostPath,
}

impl Exclusion {
    pub(crate) fn exists(&self) -> bool {
        self.read(OFlags::RDONLY).is_ok_and(|(_, rules)| self.position_in(&rules).is_some())
    }

    pub(crate) fn add(&self) -> io::Result<()> {
        let repository = path::open(&self.repository)?;
        // Both usually exist. Any other failure shows when they are opened.
        let _ = rustix::fs::mkdirat(&repository, "info", Mode::from_raw_mode(0o755));
        let info = path::open_at(repository, "info", OFlags::PATH)?;
        let _ = rustix::fs::mknodat(info, "exclude", FileType::RegularFile, Mode::from_raw_mode(0o644), 0);
        let (mut file, rules) = self.read(OFlags::RDWR | OFlags::APPEND)?;
        if self.position_in(&rules).is_none() { file.write_all(&self.rule()) } else { Ok(()) }
    }

    pub(crate) fn remove(&self) -> io::Result<()> {
        let (file, rules) = self.read(OFlags::RDWR)?;
        let Some(at) = self.position_in(&rules) else { return Ok(()) };
        let rest = &rules[at + self.rule().len()..];
        file.write_all_at(rest, at as u64)?;
        file.set_len((at + rest.len()) as u64)
    }

    /// Worktrees share the file, so the comment says whose rule it is.
    fn rule(&self) -> Vec<u8> {
        let whole: &Path = &self.placeholder;
        let mut rule = format!("\n# While a cell of execd's has a placeholder at {whole:?}\n/").into_bytes();
        for &byte in whole.strip_prefix(&self.work_tree).unwrap_or(whole).as_os_str().as_encoded_bytes() {
            match byte {
                b'\n' | b'\r' => rule.push(b'?'),
                b'*' | b'?' | b'[' | b'\\' | b' ' => rule.extend([b'\\', byte]),
                _ => rule.push(byte),
            }
        }
        rule.push(b'\n');
        rule
    }

    fn position_in(&self, rules: &[u8]) -> Option<usize> {
        let rule = self.rule();
        rules.windows(rule.len()).position(|it| it == rule)
    }

    fn read(&self, access: OFlags) -> io::Result<(File, Vec<u8>)> {
        let how = access | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = File::from(path::open_at(path::open(&self.repository)?, "info/exclude", how)?);
        let (found, mut rules) = (file.metadata()?, Vec::new());
        if !found.is_file() || found.len() > MAX_RULES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        (&file).take(MAX_RULES).read_to_end(&mut rules)?;
        Ok((file, rules))
    }
}
