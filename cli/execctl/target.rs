//! What the flags and the environment name: a host, a directory and the caller's toolchains.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use execd_client::{Answer, Client, Endpoint, Route, Subdirectory, own_host};
use execd_proto::path::{from_wire, to_wire};
use execd_proto::{Call, Caller, Code, Error, Open, Policy, Result, fresh_id};

use crate::args::Global;
use crate::policy_flags::PolicyFlags;
use crate::report::{self, Print};
use crate::secrets;

/// `--via` was given, so the paths on the command line are another machine's.
pub static REMOTE: AtomicBool = AtomicBool::new(false);

pub fn is_remote() -> bool {
    REMOTE.load(Ordering::Relaxed)
}

impl Global {
    /// The id for this call's action.
    pub fn id(&self) -> String {
        self.id.as_ref().unwrap_or_else(|| self.made_id.get_or_init(fresh_id)).clone()
    }

    /// The socket of the host, if one is named.
    pub fn socket(&self) -> Option<PathBuf> {
        let from_variable = || std::env::var_os("EXECD_SOCKET").filter(|it| !it.is_empty());
        self.socket
            .clone()
            .or_else(|| from_variable().filter(|_| self.state_dir.is_none()).map(PathBuf::from))
    }

    /// Where the user's own host keeps its state.
    pub fn state_dir(&self) -> Result<PathBuf> {
        let Some(given) = &self.state_dir else { return own_host::state_dir() };
        std::path::absolute(given)
            .map_err(|error| Error::invalid(error, "Give --state-dir an absolute path."))
    }

    pub fn directory(&self) -> &Path {
        self.directory.as_deref().unwrap_or(Path::new("."))
    }

    /// The request that opens the workspace of `-C`, or else the project around the current directory.
    pub fn opening(&self) -> Result<Open> {
        let (project, mut caller) = (self.directory.is_none(), caller());
        if let Some((caller, here)) = caller.as_mut().zip(std::env::var_os("PWD")).filter(|_| project) {
            caller.env.insert("PWD".into(), to_wire(here));
        }
        let (directory, for_id) = (absolute(self.directory())?, self.id.clone().unwrap_or_default());
        Ok(Open { directory, caller, project, for_id, ..Open::default() })
    }

    /// The directory of that workspace, and where the caller stands in it. Nothing is opened.
    pub async fn locate(&self, host: &Client) -> Result<(PathBuf, Subdirectory)> {
        if self.directory.is_some() || self.workspace.is_some() {
            return Ok((self.directory().into(), Subdirectory::default()));
        }
        let found = host.call(Open { dry_run: true, ..self.opening()? }).await?;
        Ok((from_wire(&found.directory).unwrap_or_default(), Subdirectory::new(&found.subdirectory)))
    }

    /// The policy that `flags` name for that workspace.
    pub async fn policy_here(&self, host: &Client, flags: &PolicyFlags) -> Result<Option<Policy>> {
        if !flags.names_paths_inside() {
            return flags.policy();
        }
        let (top, here) = self.locate(host).await?;
        flags.counted_from(&here).policy_on(&top)
    }

    /// The caller for a request that brings `policy` to a workspace, with the secrets that files give sources for.
    pub async fn with_secrets(
        &self,
        host: &Client,
        caller: Option<Caller>,
        directory: Option<&Path>,
        policy: Option<&Policy>,
    ) -> Result<Option<Caller>> {
        let sourced = &self.policy.files()?.sourced;
        let Some(policy) = policy.filter(|_| !sourced.is_empty()) else { return Ok(caller) };
        let directory = match directory {
            Some(directory) => directory.into(),
            None => self.locate(host).await?.0,
        };
        let secrets = secrets::values(host, sourced, &directory, policy).await?;
        Ok(Some(Caller { secrets, ..caller.unwrap_or_default() }))
    }

    /// The named host, or else the user's own, which a verb does not start again after a shutdown.
    pub fn route(&self) -> Result<Route> {
        let endpoint = match (self.via.clone(), self.socket()) {
            (Some(command), _) => Endpoint::Via(command),
            (_, Some(socket)) => Endpoint::Socket(socket),
            _ => Endpoint::Own { state: self.state_dir()?, execctl: program() },
        };
        Ok(Route { endpoint, experimental: self.experimental, restarts: false })
    }

    pub async fn connect(&self) -> Result<Client> {
        let host = self.route()?.connect().await?;
        Ok(if self.id.is_some() { host } else { host.ephemeral() })
    }

    /// Performs this call's action on a host, and prints its answer.
    pub async fn perform<C: Call>(&self, host: &Client, action: C, plain: impl Print<C>) -> Result<ExitCode> {
        let answer = host.call_as(&self.id(), action).await?;
        report::note_replay(&answer, self.id.is_some(), self.json);
        report::answer::<C>(self.json, answer, plain)
    }

    /// Prints a result that did not come in one reply, as if it had.
    pub fn show<C: Call>(&self, result: C::Result, plain: impl Print<C>) -> Result<ExitCode> {
        report::answer::<C>(self.json, Answer::new(self.id(), result), plain)
    }

    /// The policy, if any flag names one.
    pub fn policy(&self) -> Result<Option<Policy>> {
        self.policy.policy()
    }

    pub fn backend(&self) -> String {
        self.backend.clone().unwrap_or_default()
    }
}

/// This program, by its real path if that still exists, so that `ps` shows the host as execctl and not as `exe`.
fn program() -> PathBuf {
    std::env::current_exe().ok().filter(|program| program.exists()).unwrap_or("/proc/self/exe".into())
}

/// The variables that say where the caller's home and toolchains are.
pub fn caller() -> Option<Caller> {
    let mut caller = execd_client::caller::for_workspace();
    caller.env.retain(|name, _| execd_policy::toolchains::shapes_cell(name));
    // For the logins of an image's registry.
    let logins = std::env::var_os("DOCKER_CONFIG").and_then(|it| std::path::absolute(it).ok());
    caller.env.extend(logins.map(|it| ("DOCKER_CONFIG".into(), to_wire(it))));
    Some(caller)
}

/// A path on the host's machine, as a host takes it. Another machine's `execctl stdio` resolves its own.
pub fn absolute(path: &Path) -> Result<String> {
    if is_remote() && !path.as_os_str().is_empty() {
        return Ok(to_wire(path));
    }
    let path = std::path::absolute(path).map_err(|error| {
        Error::new(Code::NotFound, format_args!("cannot use {path:?}: {error}"), "Name a path that exists.")
    })?;
    Ok(to_wire(path))
}
