//! What a request tells the host of this process's environment.

use std::fs::File;
use std::io::Read;

use execd_proto::{Action, Caller, ProcessLimits, Request, Upstream, env, path, secret_name};

/// For `open`, `create` and `rebuild`: the home, and the variables that may say where a toolchain is. The host
/// keeps only those that it knows.
pub fn for_workspace() -> Caller {
    let mut env = env::own(&[env::FOR_WORKSPACE, env::CERTIFICATES]);
    env.extend(env::registries().filter(|(name, _)| env::JAVA_OPTIONS.contains(name)));
    let home = std::env::home_dir().and_then(|home| std::path::absolute(home).ok());
    env.extend(home.map(|home| ("HOME".into(), path::to_wire(home))));
    Caller { env, upstream: Some(upstream()), ..Caller::default() }
}

/// For `exec` and `git`: the PATH, the kind of terminal, the locale, the time zone, git's identity, and which
/// registries and CA certificates to use.
///
/// Of other variables it has only the names.
pub fn for_command() -> Caller {
    let mut env = env::own(&[env::FOR_COMMAND, env::LOCALE, env::GIT_IDENTITY, env::CERTIFICATES]);
    env.extend(env::registries());
    Caller { withheld: env::withheld(&env), env, ..Caller::default() }
}

/// Adds what a child would inherit from this process, unless the request names its own: the umask, and for a
/// command the priority, the resource limits and the proxy settings. A secret that it names and has no value for gets
/// that of the variable of its name.
///
/// [`Client`](crate::Client) does this to every request. A program that relays requests calls it itself.
pub fn complete(request: &mut Request) {
    if let Some((rules, caller)) = request.action.as_mut().and_then(Action::secrets) {
        for name in rules.iter().map(|rule| secret_name(rule)) {
            if let Some(value) = variable(name) {
                caller.get_or_insert_default().secrets.entry(name.into()).or_insert(value);
            }
        }
    }
    let Some(action) = request.action.as_mut().filter(|action| action.makes_files()) else { return };
    request.umask = request.umask.or_else(umask);
    if let Some(caller) = action.command_caller() {
        let caller = caller.get_or_insert_default();
        caller.process_limits.get_or_insert_with(ProcessLimits::own);
        caller.upstream.get_or_insert_with(upstream);
    }
}

/// The value of one of this process's variables, unless it is empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into())
}

/// This process's proxy settings. As in curl, a variable in lower case comes first.
fn upstream() -> Upstream {
    let either = |name: &str| variable(name).or_else(|| variable(&name.to_uppercase())).unwrap_or_default();
    let mut named = env::own(&[env::CERTIFICATES]);
    // It may be `true` or `false`.
    named.remove("CONDA_SSL_VERIFY");
    let paths = named.iter().flat_map(|(name, it)| it.split(|char| char == ':' && name.ends_with("_DIR")));
    let absolute = |path| std::path::absolute(path).ok()?.into_os_string().into_string().ok();
    Upstream {
        http_proxy: either("http_proxy"),
        https_proxy: either("https_proxy"),
        all_proxy: either("all_proxy"),
        no_proxy: either("no_proxy"),
        ca_files: paths.filter_map(absolute).collect(),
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
