//! What a request tells the host of this process's environment.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;

use execd_proto::{Action, Caller, Kind, ProcessLimits, Request, text};

/// For `open`, `create` and `rebuild`: the home, and the variables that may say where a toolchain is. The host
/// keeps only those that it knows.
pub fn for_workspace() -> Caller {
    let endings = ["HOME", "PATH", "ROOT", "_DIR", "_PREFIX", "_INSTALL", "ENV_VERSION", "TOOLCHAIN"];
    let mut env = variables(|name| {
        endings.iter().any(|it| name.ends_with(it)) || ["VIRTUAL_ENV", "GIT_CONFIG_GLOBAL"].contains(&name)
    });
    let home = std::env::home_dir().and_then(|home| std::path::absolute(home).ok());
    env.extend(home.map(|home| ("HOME".into(), text::encode_path(home.as_os_str().as_encoded_bytes()))));
    Caller { env, ..Caller::default() }
}

/// For `exec` and `git`: the PATH, the kind of terminal, the locale, the time zone and git's identity.
pub fn for_command() -> Caller {
    let names = ["PATH", "TERM", "COLORTERM", "TZ", "LANG", "LANGUAGE", "EMAIL"];
    let starts = ["LC_", "GIT_AUTHOR_", "GIT_COMMITTER_"];
    let env = variables(|name| names.contains(&name) || starts.iter().any(|start| name.starts_with(start)));
    Caller { env, ..Caller::default() }
}

/// Adds what a child would inherit from this process, unless the request names its own: the umask, and for a
/// command the priority and resource limits.
#[doc(hidden)]
pub fn complete(request: &mut Request) {
    let Some(action) = request.action.as_mut().filter(|action| makes_files(action)) else { return };
    request.umask = request.umask.or_else(umask);
    if let Some(caller) = action.command_caller() {
        caller.get_or_insert_default().process_limits.get_or_insert_with(ProcessLimits::own);
    }
}

/// Whether the umask matters to an action.
#[doc(hidden)]
pub fn makes_files(action: &Action) -> bool {
    action.kind() == Kind::Change || matches!(action, Action::Exec(_) | Action::Git(_) | Action::RunHeld(_))
}

/// umask(2) reads the mask only by setting it, which other threads would see.
fn umask() -> Option<u32> {
    let mut status = [0; 256];
    let length = File::open("/proc/self/status").ok()?.read(&mut status).ok()?;
    let line =
        status[..length].split(|byte| *byte == b'\n').find_map(|line| line.strip_prefix(b"Umask:\t"))?;
    u32::from_str_radix(str::from_utf8(line).ok()?, 8).ok()
}

fn variables(wanted: impl Fn(&str) -> bool) -> BTreeMap<String, String> {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, _)| wanted(name))
        .collect()
}
