//! What works on this machine, found by trying it. All that is made for that is deleted again.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use execd_policy::{Backend, HostPath};
use execd_proto::ending::How;
use execd_proto::{Call, Code, Error, Exec, Hello, HelloResult, Open, Request, Result};
use execd_sandbox::{PROBE_ARG, user};
use serde::Serialize;

use crate::cell::cgroup;
use crate::context::Config;
use crate::host::Host;
use crate::peer::Peer;
use crate::store;

/// What came of trying one thing.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What was tried, such as `overlay` or `backend_landlock`.
    pub name: String,
    /// Whether it works.
    pub works: bool,
    /// What was seen.
    pub detail: String,
    /// What to do, if it does not work.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub fix: String,
    /// Where it falls short, though it works.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl Finding {
    fn new(name: impl Into<String>, result: Result<String>) -> Self {
        let works = result.is_ok();
        let (detail, fix) =
            result.map_or_else(|error| (error.message, error.next), |seen| (seen, String::new()));
        Self { name: name.into(), works, detail, fix, notes: Vec::new() }
    }

    fn of_cell(name: impl Into<String>, hello: Result<HelloResult>) -> Self {
        let notes = hello.as_ref().map(|hello| hello.notes.clone()).unwrap_or_default();
        let seen = hello.map(|hello| format!("ran a command under {}", hello.protections.join(", ")));
        Self { notes, ..Self::new(name, seen) }
    }
}

/// Tries each mechanism and each backend as a host with `config` would use them on `workspace`. Neither
/// directory is changed.
pub async fn doctor(config: &Config, workspace: &Path) -> Result<Vec<Finding>> {
    let scratch = make_scratch(&config.state)?;
    let probe = |name: &str, dir: &Path| Finding::new(name, probe(&config.launcher, name, dir));
    let mut findings = vec![probe("user_namespaces", &scratch), probe("proc_mount", &scratch)];
    // Only root's cells use them.
    findings.extend(user::privileged().then(|| probe("idmapped_mounts", workspace)));
    findings.extend(["overlay", "landlock", "seccomp", "openat2"].map(|name| probe(name, &scratch)));
    findings.push(Finding::new("cgroup_v2", cgroup()));
    findings.push(Finding::new("git", version("git", "Install git, which the `git` and `repo` verbs run.")));
    let runsc = Backend::runsc().unwrap_or(Backend::RUNSC_PATHS[0]);
    findings.push(Finding::new("runsc", version(runsc, "Only `--backend runsc` needs it: install gVisor.")));
    let cells = try_cells(config, &scratch).await;
    store::discard(scratch).await;
    findings.extend(cells?);
    Ok(findings)
}

/// A new directory on the state directory's filesystem, or failing that among the temporary files.
fn make_scratch(state: &Path) -> Result<PathBuf> {
    let nearest = state.ancestors().find(|dir| dir.is_dir()).map(Path::to_path_buf);
    let make = |dir: PathBuf| {
        let scratch = dir.canonicalize().ok()?.join(format!(".execd-doctor-{}", execd_proto::fresh_id()));
        std::fs::DirBuilder::new().mode(0o700).create(&scratch).ok().map(|()| scratch)
    };
    nearest.into_iter().chain([std::env::temp_dir()]).find_map(make).ok_or_else(|| {
        let next = "Set EXECD_STATE_DIR or TMPDIR to a directory that you can write.";
        Error::new(Code::Io, "cannot make a directory to try things in", next)
    })
}

fn probe(program: &Path, name: &str, dir: &Path) -> Result<String> {
    let output = Command::new(program).args([PROBE_ARG, name]).arg(dir).stdin(Stdio::null()).output();
    let output = output.map_err(Error::internal)?;
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| {
        let next = "Look for a sandbox around execctl that kills a process for this.";
        Err(Error::new(Code::Unsupported, format_args!("the attempt ended with {}", output.status), next))
    })
}

/// Whether the cgroup that this process is in could hold workspaces' limits.
fn cgroup() -> Result<String> {
    let lacks = |why: String| {
        let delegate = "Run the host as the shipped service, or with \
                        `systemd-run --user --scope -p Delegate=yes execctl serve`.";
        let fix = match (cgroup::is_v2(), user::privileged()) {
            (false, _) => "Boot with `systemd.unified_cgroup_hierarchy=1`.".into(),
            (true, true) => delegate.replace("--user ", ""),
            (true, false) => delegate.into(),
        };
        Error::new(Code::Unsupported, why, format_args!("Limits on memory and CPU need it. {fix}"))
    };
    let own = cgroup::own().map_err(lacks)?;
    for name in ["memory", "pids", "cpu"] {
        cgroup::require_controller(&own, name).map_err(lacks)?;
    }
    let child = own.join(format!("doctor-{}", execd_proto::fresh_id()));
    let made = std::fs::create_dir(&child).and_then(|()| std::fs::remove_dir(&child));
    made.map_err(|error| lacks(format!("cannot make a cgroup in {}: {error}", own.display())))?;
    Ok(format!("made one in {}, which serves a host that is alone there", own.display()))
}

fn version(program: &str, fix: &str) -> Result<String> {
    let lacks = |why: String| Error::new(Code::Unsupported, format_args!("cannot run {program}: {why}"), fix);
    match Command::new(program).arg("--version").stdin(Stdio::null()).output() {
        Ok(ran) if ran.status.success() => Ok(String::from_utf8_lossy(&ran.stdout).lines().take(1).collect()),
        Ok(ran) => Err(lacks(ran.status.to_string())),
        Err(error) => Err(lacks(error.to_string())),
    }
}

/// Runs a command on each backend, through a host of its own.
async fn try_cells(config: &Config, scratch: &Path) -> Result<Vec<Finding>> {
    let Config { launcher, experimental, .. } = config.clone();
    let host = Host::open(Config { launcher, experimental, ..Config::new(scratch.join("state")) })?;
    let client = Peer::new(host.channel()?);
    let mut findings = Vec::new();
    for backend in Backend::ALL {
        let ran = run(&client, &scratch.join(backend.name()), backend).await;
        findings.push(Finding::of_cell(format!("backend_{backend}"), ran));
    }
    host.shutdown().await;
    Ok(findings)
}

async fn run(host: &Peer, dir: &Path, backend: Backend) -> Result<HelloResult> {
    std::fs::create_dir(dir).map_err(Error::internal)?;
    let directory = HostPath::from(dir.to_path_buf()).to_string();
    let opened = host.call(Open { directory, backend: backend.to_string(), ..Open::default() }).await?;
    let ask = |action| {
        let (id, workspace) = (execd_proto::fresh_id(), opened.name.clone());
        host.send(Request { id, workspace, action: Some(action), ..Request::default() })
    };
    // The `landlock` backend needs all of its parts to change a mode.
    let command =
        Exec { shell: "echo > made && chmod +x made".into(), timeout_ms: 30_000, ..Exec::default() };
    let ran = Exec::unwrap(ask(command.into()).await?)?;
    match ran.ending.and_then(|ending| ending.how) {
        Some(How::ExitCode(0)) => Hello::unwrap(ask(Hello {}.into()).await?),
        how => {
            Err(Error::new(Code::Io, format_args!("a command ended with {how:?}"), "Use another backend."))
        }
    }
}
