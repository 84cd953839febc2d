//! The same walls, built by an execd that no host started.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use execd_policy::HostPath;
use execd_proto::Error;

use super::{Setup, enclose, serve, user_for};
use crate::sys::Alone;
use crate::user::{self, User};

/// Serves `options.root` on `channel`, inside the walls of the `landlock` backend. Commands may also read and
/// write the paths given. `state` is an existing directory for the journal.
///
/// For a `main` that has started no thread, and whose only descriptor of its own is `channel`, number 3.
pub fn confine(
    mut channel: OwnedFd,
    options: execd::Options,
    state: Option<&Path>,
    readable: &[PathBuf],
    writable: &[PathBuf],
) -> io::Result<()> {
    let alone = Alone::with_channel(&channel)?;
    let text = |path: &PathBuf| Ok(HostPath::from(std::path::absolute(path)?).to_string());
    let policy = execd_proto::Policy {
        allow_read: readable.iter().map(text).collect::<io::Result<_>>()?,
        allow_write: writable.iter().map(text).collect::<io::Result<_>>()?,
        ..Default::default()
    };
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .collect();
    let host_paths: Vec<_> =
        state.map(Path::canonicalize).transpose()?.map(HostPath::from).into_iter().collect();
    let policy =
        execd_policy::resolve(&text(&options.root)?, &policy, &variables, &host_paths).map_err(into_io)?;

    let owner = User::current()?;
    let user = user_for(&owner, &policy).map_err(into_io)?;
    let journal = state.map(|state| open_state(state, &user)).transpose()?;
    let (policy, host_paths, owner) = (&policy, &host_paths[..], &owner);
    let setup = Setup { policy, host_paths, owner, user, journal, home: None, hosted: false };
    let (mut confined, _) = enclose(&alone, setup, &mut channel).map_err(into_io)?;
    let mut passed_on = options.env;
    passed_on.retain(|name, _| !["HOME", "TMPDIR"].contains(&name.as_str()));
    confined.env.extend(passed_on);
    serve(channel, confined)
}

/// Rewords an error for someone who runs execd without a host.
fn into_io(Error { message, next, .. }: Error) -> io::Error {
    let next = next.replace("EXECD_STATE_DIR", "--state");
    io::Error::other(format!("{message}. {next} Inside a sandbox of your own, pass --unconfined."))
}

fn open_state(state: &Path, user: &User) -> io::Result<OwnedFd> {
    // Root gives away only a directory that holds nothing.
    if user::privileged() && !user.is_root() && state.read_dir()?.next().is_none() {
        std::os::unix::fs::chown(state, Some(user.uid), Some(user.gid))?;
    }
    Ok(File::open(state)?.into())
}
