//! Trying one mechanism for real, in a process that is then thrown away.

use std::io;
use std::path::Path;
use std::process::ExitCode;

use execd_proto::{Code, Error, Result};
use landlock::{Access, AccessFs, Ruleset, RulesetAttr};
use rustix::process::WaitOptions;
use rustix::thread::UnshareFlags;

use crate::error::Step;
use crate::restrict::seccomp::Filter;
use crate::restrict::userns::Privilege;
use crate::restrict::{self, diagnose};
use crate::sys::{self, Alone};
use crate::user::{self, User};
use crate::{mount, path};

/// The argument that makes a program a probe. The mechanism's name and a directory follow.
pub const PROBE_ARG: &str = "--probe";

/// If this process was started as a probe, prints its result as JSON.
pub fn probe() -> Option<ExitCode> {
    let [_, flag, name, dir] = <[_; 4]>::try_from(std::env::args_os().take(5).collect::<Vec<_>>()).ok()?;
    (flag == PROBE_ARG).then_some(())?;
    let dir = Path::new(&dir);
    let result = Alone::at_start().step("close descriptors").and_then(|alone| match name.to_str() {
        Some("user_namespaces") => namespaces(&alone),
        Some("proc_mount") => proc(&alone),
        Some("idmapped_mounts") => idmap(&alone, dir),
        Some("overlay") => overlay(&alone, dir),
        Some("landlock") => landlock(),
        Some("seccomp") => seccomp(),
        Some("openat2") => openat2(),
        _ => Err(Error::internal("there is no such probe")),
    });
    Some(serde_json::to_writer(io::stdout(), &result).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}

fn lacks(what: impl std::fmt::Display, fix: &str) -> Error {
    Error::new(Code::Unsupported, what, fix)
}

fn privilege(alone: &Alone) -> Result<Privilege<'_>> {
    Privilege::take(alone, &User::current().step("read the ids")?, Vec::new())
}

/// Some systems let a namespace be made, and then deny what it is for.
fn namespaces(alone: &Alone) -> Result<String> {
    privilege(alone)?;
    let others = UnshareFlags::NEWNET | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS | UnshareFlags::NEWPID;
    let used = alone.unshare(others).and_then(|()| sys::raise_loopback());
    used.and_then(|()| mount::new("tmpfs", &[], mount::WRITABLE)).map_err(diagnose::no_namespaces)?;
    Ok("made, with the power to mount and to raise loopback".into())
}

fn proc(alone: &Alone) -> Result<String> {
    privilege(alone)?;
    if let Some(child) = alone.fork(libc::CLONE_NEWPID | libc::SIGCHLD).map_err(diagnose::no_namespaces)? {
        // The child answers.
        let _ = rustix::process::waitpid(Some(child), WaitOptions::empty());
        sys::exit_now();
    }
    mount::new("proc", &[], mount::WRITABLE).map_err(diagnose::no_proc)?;
    Ok("mounted for a new pid namespace".into())
}

fn idmap(alone: &Alone, dir: &Path) -> Result<String> {
    privilege(alone)?.clone_path(&dir.into(), mount::READ_ONLY)?;
    Ok(format!("made of {}", dir.display()))
}

fn overlay(alone: &Alone, scratch: &Path) -> Result<String> {
    privilege(alone)?;
    let names = ["lowerdir", "upperdir", "workdir"];
    std::env::set_current_dir(scratch)
        .and_then(|()| names.iter().try_for_each(std::fs::create_dir))
        .step("make layers")?;
    let mut options = names.map(|name| (name, name)).to_vec();
    options.extend((!user::privileged()).then_some(("userxattr", "")));
    let fix = "Branches and writable toolchains need it. Set EXECD_STATE_DIR to a directory on ext4, XFS or Btrfs, \
               such as a container's volume, and have root run `modprobe overlay`.";
    mount::new("overlay", &options, mount::WRITABLE)
        .and_then(|overlay| Ok(rustix::fs::mkdirat(overlay, "written", rustix::fs::Mode::RWXU)?))
        .map_err(|error| lacks(format_args!("cannot use one beside the state directory: {error}"), fix))?;
    Ok("mounted and written beside the state directory".into())
}

fn landlock() -> Result<String> {
    let abi = restrict::landlock::version()?;
    let closed = Ruleset::default().handle_access(AccessFs::from_all(abi)).and_then(Ruleset::create);
    closed.and_then(|it| it.restrict_self()).map_err(io::Error::other).step("apply Landlock")?;
    if std::fs::read_dir("/").is_ok() {
        return Err(lacks("a domain was made, and does not hold", "Boot another kernel."));
    }
    let gives = restrict::landlock::protections(abi).join(", ");
    Ok(format!("version {}, which gives {gives}", sys::landlock_version()))
}

fn seccomp() -> Result<String> {
    let fix =
        "Boot a kernel with CONFIG_SECCOMP_FILTER, and let any sandbox around execctl allow seccomp(2).";
    Filter::all(&[libc::SYS_chdir]).refuse(libc::EDOM).map_err(|error| lacks(error, fix))?;
    match rustix::process::chdir("/") {
        Err(rustix::io::Errno::DOM) => Ok("a filter holds".into()),
        _ => Err(lacks("a filter was installed, and does not hold", fix)),
    }
}

fn openat2() -> Result<String> {
    let fix = "Boot Linux 5.19 or later, and let any seccomp profile around execctl allow openat2.";
    path::open(Path::new("/")).map_err(|error| lacks(error, fix))?;
    match path::open(Path::new("/proc/self")) {
        Err(error) if error.raw_os_error() == Some(libc::ELOOP) => {
            Ok("refuses symlinks when asked to".into())
        }
        _ => Err(lacks("it follows a symlink that it was asked to refuse", fix)),
    }
}
