//! What an action works on, and what it knows about its own request.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use execd_proto::{Call, Digest, Effect, Error, Reply, Result};

use crate::PathRules;
use crate::effects::Effects;
use crate::files::Files;
use crate::find::Finder;
use crate::ledger::{Ledger, Receipt};
use crate::monitor::{Monitor, Monitoring};
use crate::process::{Bounds, Commands};
use crate::repo::Repo;

/// Restricts the calling thread. It runs once, on the thread that starts every command, so commands inherit
/// the restriction and the rest of execd does not.
pub type Confine = Box<dyn FnOnce() -> io::Result<()> + Send>;

/// What to serve.
#[derive(Default)]
pub struct Options {
    /// The workspace's directory.
    pub root: PathBuf,
    /// The directory for transaction journals, open for reading, or else its [`crate::journal_file`]. Without it a
    /// crash can leave a change half made.
    pub journal: Option<OwnedFd>,
    /// A host records which commands have run. Otherwise they are recorded in `journal`, which must be a directory.
    pub hosted: bool,
    /// The environment of every command, before the request's own variables.
    pub env: BTreeMap<String, String>,
    /// The names in `env` that only an action's own `env` replaces, and not its caller's.
    pub fixed_env: Vec<String>,
    /// What actions must not show or change. Keeping commands from it is the work of the walls.
    pub path_rules: PathRules,
    /// How what commands change is found.
    pub monitoring: Monitoring,
    /// Walls for commands only.
    pub confine: Option<Confine>,
    /// Limits for commands only.
    pub bounds: Option<Bounds>,
    /// A program that calls [`crate::program::worker`] first. libgit2 runs there, away from execd's descriptors.
    /// Without it, real git answers every question about the repository.
    pub worker: Option<PathBuf>,
}

/// Everything that lasts from one action to the next.
pub(crate) struct Workspace {
    /// The real, absolute path of the root.
    pub path: PathBuf,
    pub ledger: Ledger,
    /// Absent under a host, or without a journal.
    pub effects: Option<Effects>,
    pub files: Files,
    pub finder: Finder,
    pub commands: Commands,
    pub repo: Repo,
    pub fixed_env: Vec<String>,
}

impl Workspace {
    /// Opens the workspace. Recovery finishes here, before any command can run.
    pub fn open(options: Options) -> io::Result<Self> {
        let path = options.root.canonicalize()?;
        let state =
            options.journal.as_ref().filter(|_| !options.hosted).map(OwnedFd::try_clone).transpose()?;
        let (mut files, mut receipts) = Files::open(&path, options.journal)?;
        let (effects, more) = state.map(|state| Effects::open(&state, &files.root)).transpose()?.unzip();
        receipts.extend(more.into_iter().flatten());
        files.root.path_rules = options.path_rules;
        let monitor = Monitor::new(&files.root, &path, options.monitoring)?;
        Ok(Self {
            ledger: Ledger::new(receipts),
            effects,
            files,
            finder: Finder::default(),
            commands: Commands::new(options.env, options.confine, options.bounds, monitor)?,
            repo: Repo::new(options.worker),
            fixed_env: options.fixed_env,
            path,
        })
    }

    /// Drops all that is known of those of these actions that have finished.
    pub fn forget(&self, mut ids: Vec<String>) {
        ids.retain(|id| self.ledger.forget(id));
        self.files.forget(&ids);
        if let Some(effects) = &self.effects {
            ids.iter().for_each(|id| effects.forget(id));
        }
    }

    /// Those of a caller's variables that commands get.
    pub fn inherited(&self, mut callers: BTreeMap<String, String>) -> BTreeMap<String, String> {
        callers.retain(|name, _| !self.fixed_env.contains(name));
        callers
    }
}

/// One request being handled.
#[derive(Clone)]
pub(crate) struct Context {
    pub workspace: Arc<Workspace>,
    pub id: String,
    /// Absent for an action whose id is not remembered.
    pub digest: Option<Digest>,
    /// The caller's, 0 to 0o777. If absent, this process's own applies.
    pub umask: Option<u32>,
    /// The id was made up, so what the reply quotes stays off the disk.
    pub ephemeral: bool,
}

impl Context {
    /// What the journal keeps if this request's transaction lands.
    pub fn receipt<C: Call<Result: Clone>>(&self, result: &C::Result) -> Result<Receipt> {
        // Without a digest, a retry could not be told from another request under the same id.
        let digest =
            self.digest.ok_or_else(|| Error::internal("an action that changes files has no digest"))?;
        let outcome = C::wrap(result.clone());
        let reply = Reply::new(self.id.clone(), outcome.answers().unwrap_or_default(), outcome);
        let bare = self.ephemeral.then(|| reply.without_content()).flatten();
        Ok(Receipt { id: self.id.clone(), digest, reply: bare.or(Some(reply)) })
    }
}

/// Runs slow work on another thread, so that it delays no other action.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| Err(crashed()))
}

/// The answer to a request whose handler panicked.
pub(crate) fn crashed() -> Error {
    Error::internal("the action crashed").with_effect(Effect::Unknown)
}

#[cfg(test)]
mod tests {
    use execd_proto::{Code, Write};

    use super::*;

    #[tokio::test]
    async fn a_change_without_a_digest_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let workspace = Workspace::open(Options { root: dir.path().into(), ..Options::default() }).unwrap();
        let cx = Context {
            workspace: workspace.into(),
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
