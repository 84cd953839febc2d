//! The options of a served workspace, and the state that lasts from one action to the next.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use execd_policy::PathRules;
use execd_tree::{Cell, CopyUp, Root};

use crate::files::{Files, Tmp};
use crate::find::Finder;
use crate::ledger::Ledger;
use crate::ledger::effects::Effects;
use crate::monitor::{Monitor, Monitoring};
use crate::process::{Bounds, Commands, Confine};
use crate::repo::Repo;

/// What to serve.
#[derive(Default)]
pub struct Options {
    /// The workspace's directory.
    pub root: PathBuf,
    /// The directory for transaction journals, open for reading, or else its [`crate::journal_file`]. Without it a
    /// crash can leave a change half made.
    pub journal: Option<OwnedFd>,
    /// Whether a host records which commands have run. If not, they are recorded in `journal`, which must be a
    /// directory.
    pub hosted: bool,
    /// The environment of every command, before the request's own variables.
    pub env: BTreeMap<String, String>,
    /// The names in `env` that only an action's own `env` replaces, and not its caller's.
    pub fixed_env: Vec<String>,
    /// What actions must not show or change. The sandbox, not execd, keeps commands from it.
    pub path_rules: PathRules,
    /// How far a request with `cell` reaches.
    pub beyond: Beyond,
    /// Directories that are this cell's alone and go with it, for a host to have saved in `journal`. Each has a name
    /// by which the next cell knows it.
    pub tmp: Vec<(&'static str, PathBuf)>,
    /// How what commands change is found.
    pub monitoring: Monitoring,
    /// Lets `rename` move a directory that an overlay would not.
    pub copy_up: Option<Arc<CopyUp>>,
    /// Restrictions that apply to commands, and not to execd.
    pub confine: Option<Confine>,
    /// Limits for commands only.
    pub bounds: Option<Bounds>,
    /// A program that calls [`crate::program::worker`] first. libgit2 runs there, away from execd's descriptors.
    /// Without it, real git answers every question about the repository.
    pub worker: Option<PathBuf>,
    /// What comes before it on its command line, where the system's libraries are not its own.
    pub loader: Vec<OsString>,
}

/// What commands can reach outside the workspace, as far as the kernel does not hold execd to the same. Its journal and
/// /proc are left out in any case.
#[derive(Default)]
pub enum Beyond {
    /// That is not known, so no action leaves the workspace.
    #[default]
    Unknown,
    /// What execd can.
    Same,
    /// They read what execd can, and write only in these trees.
    Writing(Vec<PathBuf>),
}

/// Everything that lasts from one action to the next.
pub(crate) struct Workspace {
    pub ledger: Ledger,
    /// Absent under a host, or without a journal.
    pub effects: Option<Effects>,
    pub files: Arc<Files>,
    /// The root for a request with `cell`.
    pub cell: Arc<Root>,
    pub tmp: Arc<Tmp>,
    pub finder: Arc<Finder>,
    pub commands: Arc<Commands>,
    pub repo: Arc<Repo>,
}

impl Workspace {
    /// Opens the workspace. Recovery finishes here, before any command can run.
    pub fn open(options: Options) -> io::Result<Self> {
        let Options { root, journal, env, fixed_env, confine, bounds, .. } = options;
        let path = root.canonicalize()?;
        let mut root = Root::open(&path)?;
        root.path_rules = options.path_rules;
        let leaves = !matches!(options.beyond, Beyond::Unknown);
        let writable = if let Beyond::Writing(trees) = options.beyond { Some(trees) } else { None };
        let root = Arc::new(root.within(Cell::open(path.clone(), journal.as_ref(), writable)?));
        let cell = if leaves { root.widened()?.into() } else { root.clone() };
        let tmp = Tmp::restore(&options.tmp, journal.as_ref())?.into();
        let monitor = Arc::new(Monitor::new(root, path, options.monitoring));
        let state = journal.as_ref().filter(|_| !options.hosted).map(OwnedFd::try_clone).transpose()?;
        let (files, mut receipts) = Files::open(monitor.clone(), &cell, journal, options.copy_up)?;
        let (effects, more) = state.map(|state| Effects::open(&state, &files.root)).transpose()?.unzip();
        receipts.extend(more.into_iter().flatten());
        let commands = Arc::new(Commands::new(env, fixed_env, confine, bounds, monitor, options.hosted)?);
        let worker = options.worker.map(|program| [options.loader, vec![program.into()]].concat());
        let (finder, repo) =
            (Finder::new(files.root.clone()).into(), Repo::new(commands.clone(), worker).into());
        Ok(Self {
            ledger: Ledger::new(receipts),
            effects,
            files: files.into(),
            cell,
            tmp,
            finder,
            commands,
            repo,
        })
    }

    /// Drops the replies and receipts of these actions, if they have finished.
    pub fn forget(&self, mut ids: Vec<String>) {
        ids.retain(|id| self.ledger.forget(id));
        self.files.forget(&ids);
        if let Some(effects) = &self.effects {
            ids.iter().for_each(|id| effects.forget(id));
        }
    }
}

#[cfg(test)]
mod tests {
    use execd_proto::{Code, Effect, Write};

    use super::*;
    use crate::context::Context;

    #[tokio::test]
    async fn a_change_without_a_digest_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let workspace = Workspace::open(Options { root: dir.path().into(), ..Options::default() }).unwrap();
        let cx = Context {
            shared: workspace.files,
            root: workspace.cell,
            id: "id".into(),
            digest: None,
            umask: None,
            ephemeral: false,
        };
        let error =
            crate::files::write(cx, Write { path: "f".into(), ..Write::default() }).await.unwrap_err();
        assert!(error.is(Code::Internal) && error.effect() == Effect::None, "{error:?}");
        assert_eq!(dir.path().read_dir().unwrap().count(), 0);
    }
}
