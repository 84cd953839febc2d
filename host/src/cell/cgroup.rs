//! The host's cgroups, all beneath the one that it was started in.
//!
//! ```text
//! host/               the host, and the cells that have no limits
//! workspace-N/        a workspace with limits, and its branches
//!     execd/          their execds, which no limit touches
//!     commands/       carries the limits; each execd makes a cgroup in it for each command
//!         N-own/      carries the limits of a branch that has its own, and has its commands
//! ```

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, Weak};
use std::time::Duration;
use std::{fs, io};

use execd_policy::HostPath;
use execd_proto::Limits;
use execd_sandbox::order::{CgroupSpec, Spec};
use execd_sandbox::{enter_cgroup, failed, user};

const MOUNT: &str = "/sys/fs/cgroup";
const NO_V2: &str = "this machine does not use cgroup v2";
const WORKSPACE: &str = "workspace-";
const CPU_PERIOD_US: u64 = 100_000;
/// Bounds the kernel memory that an execd can take by making cgroups.
const MAX_COMMANDS: u32 = 4096;
/// How often, and how many times, removal is tried while killed processes are still dying.
const RETRY: (Duration, u32) = (Duration::from_millis(20), 500);

/// A process is in one cgroup, however many hosts it holds.
static DELEGATED: OnceLock<Result<PathBuf, String>> = OnceLock::new();

/// Takes charge of this process's cgroup, if that was delegated to it, so that workspaces can have limits. The
/// process moves into a child of it. [`Server::bind`](crate::Server::bind) does this; a program that embeds a host
/// may, before it has any child.
pub fn claim_cgroup() {
    match DELEGATED.get_or_init(claim) {
        Ok(cgroup) => tracing::info!(?cgroup, "limits use cgroups"),
        Err(why) => tracing::info!(why, "no cgroup for limits"),
    }
}

/// This process's cgroup, unless it is known not to be delegated.
pub(crate) fn own() -> Result<PathBuf, String> {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = membership.lines().find_map(|line| line.strip_prefix("0::/"));
    let own = own.filter(|own| !own.starts_with("..") && is_v2()).ok_or(NO_V2)?;
    let dir = Path::new(MOUNT).join(own);
    // Root can write any cgroup, but systemd takes the controllers back from one that it did not hand over.
    let marked = rustix::fs::getxattr(&dir, "trusted.delegate", &mut [0; 1]).is_ok();
    if user::privileged() && Path::new("/run/systemd/system").exists() && !marked {
        return Err(format!("the unit of {} lacks Delegate=yes", dir.display()));
    }
    Ok(dir)
}

fn claim() -> Result<PathBuf, String> {
    let dir = own()?;
    let unusable = |error: io::Error| format!("cannot use the cgroup {}: {error}", dir.display());
    let members = fs::read_to_string(dir.join("cgroup.procs")).map_err(unusable)?;
    if members.lines().any(|pid| pid != std::process::id().to_string()) {
        return Err("the host shares its cgroup with other processes".into());
    }
    remove_children(&dir, WORKSPACE);
    fs::create_dir_all(dir.join("host")).and_then(|()| enter_cgroup(&dir.join("host"))).map_err(unusable)?;
    Ok(dir)
}

/// Whether the machine keeps its controllers on cgroup v2.
pub(crate) fn is_v2() -> bool {
    Path::new(MOUNT).join("cgroup.controllers").exists()
}

/// The delegated cgroup if it has this controller, or else why not.
pub(crate) fn with_controller(name: &str) -> Result<&'static Path, String> {
    let unclaimed = || if is_v2() { "this host was not started in a cgroup of its own" } else { NO_V2 };
    let dir = DELEGATED.get().ok_or_else(unclaimed)?.as_ref()?;
    require_controller(dir, name).map(|()| &**dir)
}

pub(crate) fn require_controller(dir: &Path, name: &str) -> Result<(), String> {
    let controllers = fs::read_to_string(dir.join("cgroup.controllers")).unwrap_or_default();
    let has = controllers.split_whitespace().any(|it| it == name);
    has.then_some(()).ok_or_else(|| format!("{} was not given the {name} controller", dir.display()))
}

/// One cell's use of its workspace's cgroup. Dropping it removes what the cell left, and the last one the workspace's cgroup.
pub(super) struct Lease {
    spec: CgroupSpec,
    group: Arc<Group>,
}

struct Group(PathBuf);

impl Lease {
    /// Joins the other cells that have this private home and shared limits, and writes the cgroup into `spec`.
    /// `None` if no limit is a cgroup's.
    pub fn take(spec: &mut Spec) -> execd_proto::Result<Option<Self>> {
        // The host that admitted the limits may have had controllers that this one lacks.
        super::limits::means(&spec.policy.limits)?;
        let shared = spec.branch.as_ref().map_or(&spec.policy.limits, |branch| &branch.shared_limits);
        let lease = Self::join(&spec.private, shared, &spec.policy.limits).map_err(failed)?;
        spec.cgroup = lease.as_ref().map(|lease| lease.spec.clone());
        Ok(lease)
    }

    fn join(home: &HostPath, shared: &Limits, own: &Limits) -> io::Result<Option<Self>> {
        type Groups = HashMap<(HostPath, Limits), Weak<Group>>;
        static GROUPS: LazyLock<Mutex<Groups>> = LazyLock::new(Mutex::default);
        static NEXT: AtomicU64 = AtomicU64::new(1);

        let (own, mut of_all) = (settings(own), settings(shared));
        let Some((controller, ..)) = own.first() else { return Ok(None) };
        if of_all.is_empty() {
            of_all = settings(&Limits { pids: execd::Bounds::default_pids(), ..Limits::default() });
        }
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let dir = with_controller(controller).map_err(io::Error::other)?.join(format!("{WORKSPACE}{number}"));
        let mut groups = crate::lock(&GROUPS);
        let group = crate::shared_entry(&mut groups, (home.clone(), *shared), || Group(dir.clone()));
        if group.0 == dir {
            make(&dir, &of_all)?;
        }
        let (workspace, commands) = (group.0.clone().into(), group.0.join("commands").into());
        let mut lease =
            Self { spec: CgroupSpec { workspace, commands, prefix: format!("{number}-") }, group };
        if own != of_all {
            lease.spec.commands = lease.spec.commands.join(format!("{number}-own")).into();
            fs::create_dir(&lease.spec.commands).and_then(|()| limit(&lease.spec.commands, &own))?;
        }
        Ok(Some(lease))
    }
}

/// Each limit that a cgroup is to keep: its controller, and the value of that one's `.max` file.
fn settings(limits: &Limits) -> Vec<(&'static str, String)> {
    let quota = u64::from(limits.cpu_millis) * CPU_PERIOD_US / 1000;
    let all = [
        (limits.memory_bytes != 0).then(|| ("memory", limits.memory_bytes.to_string())),
        (limits.pids != 0 && with_controller("pids").is_ok()).then(|| ("pids", limits.pids.to_string())),
        (quota != 0).then(|| ("cpu", format!("{quota} {CPU_PERIOD_US}"))),
    ];
    let mut all: Vec<_> = all.into_iter().flatten().collect();
    // A cell in a cgroup has no RLIMIT_NPROC of ours.
    if !all.is_empty() && limits.pids == 0 && with_controller("pids").is_ok() {
        all.push(("pids", execd::Bounds::default_pids().to_string()));
    }
    all
}

fn make(workspace: &Path, settings: &[(&str, String)]) -> io::Result<()> {
    let commands = workspace.join("commands");
    for dir in [workspace, &workspace.join("execd"), &commands] {
        fs::create_dir(dir)?;
    }
    fs::write(commands.join("cgroup.max.descendants"), MAX_COMMANDS.to_string())?;
    limit(&commands, settings)
}

/// Puts limits on the cgroup that holds those of commands.
fn limit(commands: &Path, settings: &[(&str, String)]) -> io::Result<()> {
    for (controller, max) in settings {
        let top = with_controller(controller).map_err(io::Error::other)?;
        let parents = Vec::from_iter(commands.ancestors().take_while(|it| it.starts_with(top)));
        for parent in parents.into_iter().rev() {
            fs::write(parent.join("cgroup.subtree_control"), format!("+{controller}"))?;
        }
        fs::write(commands.join(format!("{controller}.max")), max)?;
    }
    // Otherwise a command would go on in swap.
    let swap = commands.join("memory.swap.max");
    if swap.exists() { fs::write(swap, "0") } else { Ok(()) }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (commands, prefix) = (self.group.0.join("commands"), self.spec.prefix.clone());
        retry(move || remove_children(&commands, &prefix));
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let dir = self.0.clone();
        retry(move || remove(&dir));
    }
}

/// Tries a removal, and again in the background if killed processes are still in the way.
fn retry(remove: impl Fn() -> bool + Send + 'static) {
    if !remove() {
        let again = move || (0..RETRY.1).inspect(|_| std::thread::sleep(RETRY.0)).any(|_| remove());
        let _ = std::thread::Builder::new().spawn(again);
    }
}

/// Removes a cgroup and those in it, unless they hold processes. Says whether it is gone.
fn remove(cgroup: &Path) -> bool {
    remove_children(cgroup, "") && (fs::remove_dir(cgroup).is_ok() || !cgroup.exists())
}

fn remove_children(cgroup: &Path, prefix: &str) -> bool {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    let children = entries.filter(|entry| {
        entry.file_type().is_ok_and(|kind| kind.is_dir())
            && entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes())
    });
    children.filter(|child| !remove(&child.path())).count() == 0
}
