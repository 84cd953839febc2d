//! The launcher: a short-lived process that builds a cell or changes a live one, and then gives up its privilege.
//!
//! Namespaces need a process with one thread, so the host starts its own program again, which calls [`launcher`].
//! Stdin is a SEQPACKET socket. On it the host sends one [`order::Order`], and the launcher answers with
//! [`order::Report`]s, as JSON with descriptors attached ([`handshake`]). `Report::Failed` can take the place of any.
//!
//! | order | reports | then |
//! | --- | --- | --- |
//! | `Build` | `Home`, `Started`, `Built`, `Sockets` | the socket is execd's channel |
//! | the same, for a branch | `Overlaid` too, after `Home` | |
//! | the same, on a committer's socket | `Started`, `Built` | the socket is the committer's channel |
//! | `Build`, for the `landlock` backend | `Built` | the launcher stays as the reaper |
//! | `Record` | `Home` in an image, `Started`, `Built`; for the `landlock` backend, `Done` | the socket is the recorder's channel |
//! | `Refresh` | `Scanned` | it exits, as for all below |
//! | `Grant` | `Prepared`, `Done` | |
//! | `Revoke` | `Revoked` | |
//! | `GitConfig` | `Config` | |
//! | `Mask`, `Pin` | `Done` | |
//! | `TcpSockets`, `UnixListener` | `Sockets` | |
//!
//! To build, it has a child without privilege `scan` the owner's files, asks policy for a `MountPlan`, and carries
//! that out in `namespaces`, with the tools in `mount` and `restrict`. `landlock` is the backend without mounts.

mod environment;
mod error;
pub mod handshake;
mod home_settings;
mod landlock;
mod mount;
mod namespaces;
pub mod network;
pub mod order;
pub mod path;
pub mod placeholders;
mod probe;
pub mod remove;
mod restrict;
mod scan;
mod sockets;
mod state;
pub mod sys;
pub mod user;

use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;

use execd_policy::Backend;
use rustix::fs::Mode;

use self::namespaces::{Process, git_config, git_protect, grants, gvisor, masks, secrets};
use self::order::{LAUNCHER_ARG, Order, Report};
use self::sys::Alone;

pub use self::error::failed;
pub use self::landlock::confine;
pub use self::namespaces::limits::enter_cgroup;
pub use self::probe::PROBE_ARG;
pub use self::restrict::landlock::pretended as pretended_landlock;
pub use self::scan::StatCache;
pub use self::scan::credentials::is_secret_name;

/// The internals of the parsers, for the targets in `fuzz/`. They are no part of the API.
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::scan::credentials::{cargo_config, certificates};
    pub use crate::scan::toolchains::filter::Filter;
}

/// If a host started this process as its launcher, does that work and gives the exit code. The program that a
/// host is told to launch must call this first in `main`, before any thread exists.
pub fn launcher() -> Option<ExitCode> {
    if let Some(code) = execd::program::worker().or_else(probe::probe) {
        return Some(code);
    }
    let done = match std::env::args_os().nth(1)?.to_str()? {
        LAUNCHER_ARG => obey(),
        gvisor::guest::ARG => gvisor::guest::run(),
        _ => return None,
    };
    Some(done.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}

fn obey() -> io::Result<()> {
    let alone = &Alone::at_start()?;
    // These take descriptors 3 and 4, close-on-exec. The journal will replace the second.
    let mut channel = io::stdin().as_fd().try_clone_to_owned()?;
    let journal = io::stdout().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(io::stdout())?;
    rustix::process::umask(Mode::from_raw_mode(0o022));

    let (order, fds) = handshake::recv(&channel)?;
    let done = match order {
        Order::Build(spec) if spec.backend == Backend::Landlock => {
            match landlock::build(alone, &spec, &mut channel) {
                Ok(options) => return landlock::serve(channel, options),
                Err(error) => Err(error),
            }
        }
        Order::Build(spec) => match namespaces::build(alone, &spec, fds, &mut channel, journal) {
            Ok(Process::Execd(options)) => return execd::program::run(channel, options),
            Ok(Process::Committer(layers, options, _locked)) => {
                rustix::thread::set_name(c"committer")?;
                return execd::committer::run(channel, *layers, options);
            }
            built => built.map(drop),
        },
        Order::Record(spec) => {
            let built = match spec.backend {
                Backend::Landlock => landlock::build_recorder(alone, &spec, &channel).map(Some),
                _ => namespaces::build_recorder(alone, &spec, fds, &channel),
            };
            match built {
                Ok(Some((workspace, options))) => {
                    rustix::thread::set_name(c"recorder")?;
                    return execd::committer::record(channel, workspace, options);
                }
                built => built.map(drop),
            }
        }
        Order::Refresh(order) => match &order.git_settings {
            Some(dir) => landlock::refresh(alone, &order.spec, dir, &channel),
            None => namespaces::refresh(alone, &order, fds, &channel),
        },
        Order::Grant(order) => grants::grant(alone, &order, fds, &channel),
        Order::Revoke(order) => grants::revoke(alone, &order, fds, &channel),
        Order::Keep { owner, directory } => grants::keep(alone, &owner, &directory, fds, &channel),
        Order::Secrets { owner, git_config } => secrets::show(alone, &owner, git_config, fds, &channel),
        Order::Mask(order) => {
            namespaces::change(alone, &order.owner, fds, &channel, |cell| masks::apply(&order, cell))
        }
        Order::GitConfig { spec, config } => git_config::take(alone, &spec, &config, fds, &channel),
        Order::Pin { owner, workdir, pins } => {
            namespaces::change(alone, &owner, fds, &channel, |cell| git_protect::pin(&pins, &workdir, cell))
        }
        Order::TcpSockets { ipv6 } => sockets::tcp(ipv6, fds, &channel),
        Order::UnixListener { owner, path, links, real } => {
            sockets::unix(&owner, &path, &links, &real, fds, &channel)
        }
    };
    done.or_else(|error| handshake::send(&channel, &Report::Failed(error), &[]))
}
