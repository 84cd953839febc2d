//! Finding the owner's tools, and what they need: toolchains, what the PATH leads to, settings and CA certificates.

mod certificates;
#[allow(missing_docs, reason = "public only for `fuzzing`")]
pub mod filter;
mod links;
mod mask;
mod search_path;
mod settings;
mod ssh;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use execd_policy::toolchains::{self, MAX_FILES, Shows, Toolchain};
use execd_policy::{CellPath, HostPath, ResolvedPolicy, trace};
use serde::{Deserialize, Serialize};

use super::file_tree::Entries;
use super::{Aspect, Reader, StatCache};

/// The room for [`Tools::unshown`] in a launcher's report.
const MAX_UNSHOWN_BYTES: usize = 4 << 10;
/// How many single files are watched. Each costs every command a system call.
const MAX_WATCHED_FILES: usize = 48;

/// What a scan is for.
#[derive(Clone, Copy)]
pub struct Purpose<'a> {
    pub policy: &'a ResolvedPolicy,
    /// The trees that grants have made writable.
    pub granted: &'a [HostPath],
    /// The host's own files.
    pub host_paths: &'a [HostPath],
    /// As in [`Spec`](crate::order::Spec).
    pub wanted: &'a [(String, String)],
    /// In the cell, root's files belong to nobody.
    pub is_rootless: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Tools {
    /// Parents first.
    pub installed: Vec<Installed>,
    pub extras: BTreeMap<CellPath, Extra>,
    /// Each file of settings under the home, with what its copy holds if the owner has one.
    pub settings: Vec<(PathBuf, Option<String>)>,
    pub unshown: Vec<Unshown>,
    /// The files of CAs that `settings` name.
    pub ca_files: Vec<String>,
    pub stats: StatCache,
}

/// A directory that is shown in part.
#[derive(Serialize, Deserialize)]
pub struct Installed {
    /// Where commands see it.
    pub path: CellPath,
    pub real: HostPath,
    /// What to lay over the real directory, sorted. Empty if that is shown whole.
    pub mask: Entries,
    /// A file in `mask` differs from the real one.
    pub redacted: bool,
    /// As in [`Toolchain`].
    pub is_cache: bool,
}

/// A single file that is put in a cell.
#[derive(Serialize, Deserialize)]
pub enum Extra {
    /// The real one, read-only.
    Program,
    File(Vec<u8>),
    Link(OsString),
}

/// Something that the owner's tools use, and that a cell lacks in whole or in part.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unshown {
    /// As the owner's variables or settings name it.
    pub path: HostPath,
    /// What is the matter, as the rest of a sentence that starts with the path.
    pub why: String,
    /// What `--allow-read` would have to name, if that helps.
    pub open: Option<HostPath>,
}

impl fmt::Display for Unshown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}.", self.path, self.why)?;
        self.open.iter().try_for_each(|path| write!(f, " `--allow-read {path}` shows more."))
    }
}

impl Tools {
    /// Records what a cell lacks, once for each path. The last line counts those that find no room.
    pub fn lacks(&mut self, path: &Path, why: impl fmt::Display, open: Option<&Path>) {
        let mut new = Unshown { path: path.into(), why: why.to_string(), open: open.map(Into::into) };
        let bytes = |all: &[Unshown]| all.iter().map(|it| it.to_string().len()).sum::<usize>();
        if bytes(&self.unshown) > MAX_UNSHOWN_BYTES || self.unshown.iter().any(|it| it.path == new.path) {
            return;
        }
        if bytes(&self.unshown) + new.to_string().len() > MAX_UNSHOWN_BYTES {
            new.why += ", and later directories on the PATH may be too";
        }
        self.unshown.push(new);
    }
}

/// A scan under way. Each module here adds a part of the work.
struct Finder<'a> {
    reader: Reader<'a>,
    host_paths: &'a [HostPath],
    /// Where the table's toolchains would be.
    candidates: Vec<Toolchain>,
    tools: Tools,
    /// How many of the installed are not from the table.
    discovered: usize,
    watched_files: usize,
    /// The project that each directory lies in.
    projects: HashMap<PathBuf, Option<PathBuf>>,
    /// The paths that have been dealt with.
    visited: HashSet<PathBuf>,
}

/// Runs as the owner.
pub fn scan(Purpose { policy, granted, host_paths, wanted, is_rootless }: Purpose) -> Tools {
    let (candidates, tools, projects, visited) = Default::default();
    let reader = Reader::new(policy, granted.iter().cloned());
    let mut finder =
        Finder { reader, host_paths, candidates, tools, discovered: 0, watched_files: 0, projects, visited };

    let mut certificates = finder.copy_settings();
    finder.candidates = toolchains::candidates(&finder.with_go_settings());
    for candidate in finder.candidates.clone() {
        finder.add_known(candidate, &mut certificates);
    }
    finder.tools.ca_files = certificates.iter().filter_map(|path| finder.reader.ca_file(path)).collect();
    let wanted = wanted.iter().map(|(name, path)| (&**name, &**path));
    for (name, path) in toolchains::named_paths(&policy.env).chain(wanted) {
        match name {
            "PATH" => finder.search(path.as_ref()),
            _ => certificates.push(path.into()),
        }
    }
    certificates.iter().for_each(|path| finder.copy_certificates(path));
    if is_rootless {
        finder.copy_ssh_includes();
    }
    finder.tools.installed.sort_by(|a, b| a.path.cmp(&b.path));
    Tools { stats: finder.reader.stats, ..finder.tools }
}

impl Finder<'_> {
    /// Adds a toolchain of the table, if the owner has it. A usual one may be a symlink to another disk.
    fn add_known(&mut self, toolchain: Toolchain, certificates: &mut Vec<PathBuf>) -> Option<()> {
        let Toolchain { path, shows, moved, is_cache } = toolchain;
        // A variable may name a place, such as a project's `.venv`, that another workspace's commands can replace.
        if !self.exists(&path) || !path.is_dir() || (moved && path.is_symlink()) {
            return None;
        }
        let real = self.reader.resolve(&path).filter(|real| self.is_apart(real))?;
        let mask = mask::of(&mut self.reader.stats, &real, shows)?;
        if real != path && !self.sees(&real) {
            self.add(&path, &real, Extra::Link(path.clone().into()));
        }
        let mut found = Installed { path: path.into(), real: real.into(), mask, redacted: false, is_cache };
        self.copy_settings_of(&mut found, shows, certificates);
        self.tools.installed.push(found);
        Some(())
    }

    /// Adds a directory that the PATH leads to.
    fn add_discovered(&mut self, real: &Path, shows: Shows) {
        if let Some(mask) = mask::of(&mut self.reader.stats, real, shows) {
            let (path, real) = (real.into(), real.into());
            self.tools.installed.push(Installed { path, real, mask, redacted: false, is_cache: false });
            self.discovered += 1;
        }
    }

    /// Puts a file `at` a path, for the sake of what the owner has `named`.
    fn add(&mut self, named: &Path, at: &Path, extra: Extra) {
        if self.tools.extras.len() < MAX_FILES {
            self.tools.extras.insert(at.into(), extra);
        } else {
            self.tools.lacks(named, "is shown only in part, as it leads to too many files", Some(named));
        }
    }

    /// Whether a directory holds neither the home nor the host's own files. Those are masked by path, which would miss
    /// them under another name.
    fn is_apart(&self, real: &Path) -> bool {
        let overlaps_host = self.host_paths.iter().any(|it| it.starts_with(real) || real.starts_with(it));
        !overlaps_host && toolchains::is_narrow(real, self.reader.policy)
    }

    /// Whether commands will find something at this path.
    fn sees(&self, path: &Path) -> bool {
        let shows = |it: &Installed| {
            let mut inner = [&*it.path, &*it.real].into_iter().filter_map(|top| path.strip_prefix(top).ok());
            inner.any(|inner| mask::shows(&it.mask, inner))
        };
        self.reader.is_shown(path)
            || self.tools.installed.iter().any(shows)
            || self.tools.extras.contains_key(&path.into())
    }

    /// Whether a path exists. If not, the host is to watch for the first name that is missing, which many share.
    fn exists(&mut self, path: &Path) -> bool {
        if path.exists() {
            return true;
        }
        let missing = trace(path).find(|step| step.is_link.is_err());
        self.reader.stats.add(missing.as_ref().map_or(path, |step| &step.path), Aspect::Identity);
        // It may have come before that was recorded.
        path.exists()
    }

    fn watch_file(&mut self, path: &Path) {
        if self.watched_files < MAX_WATCHED_FILES {
            self.watched_files += 1;
            self.reader.stats.add(path, Aspect::Content);
        }
    }
}
