//! `rebuild.json`, the journal of a rebuild under way.

use std::path::Path;
use std::{fs, io};

use execd_policy::DirectoryId;

use super::rows::Stored;
use super::{Operation, Record, Setup};

/// A rebuild under way. "Source" is the workspace as it was, and "replacement" as it is to be.
#[derive(Clone, Debug)]
pub(crate) struct Journal {
    pub step: Step,
    pub source: Fingerprint,
    pub directory: Option<DirectoryId>,
    pub replacement: Setup,
    pub operation: Operation,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    /// The replacement is being tried on scratch state. The source has not been touched.
    Proving,
    /// It worked there. The source may have been stopped.
    Proved,
    /// It did not start in the source's place, and never took an action.
    Failed,
}

/// Which workspace this is, and which build of it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Fingerprint {
    pub version: u32,
    pub hash: String,
}

impl Fingerprint {
    const VERSION: u32 = 1;

    pub fn of(record: &Record) -> Self {
        Self::in_version(Self::VERSION, record).expect("the current version is known")
    }

    /// Each released version keeps its arm, so that an upgrade strands no journal. What stop, start, a grant or
    /// a power loss changes is in none of them.
    pub fn in_version(version: u32, record: &Record) -> Option<Self> {
        let Setup { backend, policy, build, home, .. } = &record.setup;
        let fields = match version {
            1 => format!(
                "{:?}",
                (record.key, record.owner.uid, policy.root.to_string(), backend.name(), build, home)
            ),
            _ => return None,
        };
        Some(Self { version, hash: blake3::hash(fields.as_bytes()).to_hex()[..32].into() })
    }
}

impl Journal {
    /// `None` if it is missing or cannot be read.
    pub fn read(path: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(path).ok()?).ok().map(Self::from_row)
    }

    pub fn write(&self, path: &Path) -> io::Result<()> {
        let draft = path.with_extension("new");
        path.parent().map(fs::create_dir_all).transpose()?;
        fs::write(&draft, serde_json::to_vec(&self.to_row())?)?;
        fs::rename(draft, path)
    }
}
