//! Reading the user's instructions for an agent from their real home. Nothing here writes.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use execd_client::caller::variable;
use execd_policy::spelling;
use execd_proto::path::{from_wire, to_wire};
use execd_proto::text::show_path;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use super::message::Instruction;
use super::profile::Directory;
use crate::writable::Writable;

const MAX_BYTES: u64 = 16 << 20;
/// Files and directories.
const MAX_ENTRIES: usize = 4096;

pub struct Instructions<'a> {
    writable: &'a Writable,
    entries: usize,
    pub files: Vec<Instruction>,
    /// The contents of all of them.
    pub bytes: Vec<u8>,
}

impl<'a> Instructions<'a> {
    pub fn read(directory: &Directory, writable: &'a Writable) -> Self {
        let mut all = Self { writable, entries: 0, files: Vec::new(), bytes: Vec::new() };
        let expand = |given: &str, base: &Path| from_wire(&spelling::path(given.as_ref(), base).ok()?);
        let outside = directory.variable.as_deref().and_then(variable).or(directory.outside.clone());
        let Some(outside) = expand(outside.as_deref().unwrap_or("~"), "".as_ref()) else { return all };
        for path in directory.instructions.iter().filter_map(|it| expand(it, &outside)) {
            all.add(&path, path.file_name().unwrap_or_default().as_ref());
        }
        if all.entries > MAX_ENTRIES {
            note!("execctl: only the first {MAX_ENTRIES} files of your instructions are copied");
        }
        all
    }

    fn add(&mut self, path: &Path, name: &Path) {
        self.entries += 1;
        if self.entries <= MAX_ENTRIES
            && path.exists()
            && let Err(why) = self.try_add(path, name)
        {
            note!("execctl: {} is not copied: {why}", show_path(&to_wire(path)));
        }
    }

    fn try_add(&mut self, path: &Path, name: &Path) -> std::io::Result<()> {
        // Instructions are often linked from a checkout, where a command could point a link at a credential. It could also
        // put one there between this check and the open.
        let planted = || std::io::Error::other("it is behind a symlink that a cell could have made");
        let real = self.writable.follow(path).ok_or_else(planted)?;
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(openat2(CWD, &real, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?);
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            let names = rustix::fs::Dir::new(file)?.flatten().take(MAX_ENTRIES);
            let names = names.filter_map(|it| Some(PathBuf::from(it.file_name().to_str().ok()?)));
            // A name with a dot is where a skill keeps its tokens, or its repository.
            let is_wanted = |it: &PathBuf| !it.to_string_lossy().starts_with('.') && it != "node_modules";
            Vec::from_iter(names.filter(is_wanted))
                .iter()
                .for_each(|it| self.add(&path.join(it), &name.join(it)));
        } else if metadata.is_file() {
            if metadata.len() > MAX_BYTES - self.bytes.len() as u64 {
                return Err(std::io::Error::other(format!("instructions may have {MAX_BYTES} bytes in all")));
            }
            let mut content = Vec::new();
            let length = file.take(metadata.len()).read_to_end(&mut content)?;
            self.bytes.append(&mut content);
            self.files.push(Instruction {
                path: name.into(),
                executable: metadata.mode() & 0o100 != 0,
                length,
            });
        }
        Ok(())
    }
}
