//! What a request tells the host of this process's environment.

use std::fs::File;
use std::io::Read;

use execd_proto::{Caller, ProcessLimits, Request, env, path};

/// For `open`, `create` and `rebuild`: the home, and the variables that may say where a toolchain is. The host
/// keeps only those that it knows.
pub fn for_workspace() -> Caller {
    let mut env = env::own(&[env::FOR_WORKSPACE, env::CERTIFICATES]);
    let home = std::env::home_dir().and_then(|home| std::path::absolute(home).ok());
    env.extend(home.map(|home| ("HOME".into(), path::to_wire(home))));
    Caller { env, ..Caller::default() }
}

/// For `exec` and `git`: the PATH, the kind of terminal, the locale, the time zone, git's identity, and which
/// registries and CA certificates to use.
pub fn for_command() -> Caller {
    let mut env = env::own(&[env::FOR_COMMAND, env::LOCALE, env::GIT_IDENTITY, env::CERTIFICATES]);
    env.extend(env::registries());
    Caller { env, ..Caller::default() }
}

/// Adds what a child would inherit from this process, unless the request names its own: the umask, and for a
/// command the priority and resource limits.
///
/// [`Client`](crate::Client) does this to every request. A program that relays requests calls it itself.
pub fn complete(request: &mut Request) {
    let Some(action) = request.action.as_mut().filter(|action| action.makes_files()) else { return };
    request.umask = request.umask.or_else(umask);
    if let Some(caller) = action.command_caller() {
        caller.get_or_insert_default().process_limits.get_or_insert_with(ProcessLimits::own);
    }
}

/// umask(2) reads the mask only by setting it, which other threads would see.
fn umask() -> Option<u32> {
    let mut status = [0; 256];
    let length = File::open("/proc/self/status").ok()?.read(&mut status).ok()?;
    let line =
        status[..length].split(|byte| *byte == b'\n').find_map(|line| line.strip_prefix(b"Umask:\t"))?;
    u32::from_str_radix(str::from_utf8(line).ok()?, 8).ok()
}
