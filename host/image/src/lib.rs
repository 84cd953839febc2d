//! The image process: it reads registries, manifests and tar files, so that the host does not.
//!
//! The host starts it with [`ARG`], and sends one [`Order`] on stdin, a SEQPACKET socket, with the directories to work
//! in. It becomes the image's owner, confines itself, answers with [`Report`]s, and ends.
//!
//! A `source` gives layers. `unpack` turns each into a stored `layer`, whose files have numbers for names. `tree` lays
//! those over one another in memory, and only then makes directories and links. So no path that an image holds is ever
//! given to the kernel, but one name at a time.

mod confine;
mod copy;
mod error;
mod layer;
pub mod limits;
mod message;
#[allow(missing_docs, reason = "public only for `fuzzing`")]
mod pull;
#[allow(missing_docs, reason = "public only for `fuzzing`")]
mod source;
mod tree;
mod unpack;
mod walk;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;

use execd_proto::Result;
use execd_sandbox::{handshake, sys};

use self::confine::Needs;
use self::error::Step;
use self::source::Source;

pub use self::message::{Order, Progress, Report, Task, Unpacked};

/// The internals of the parsers, for the targets in `fuzz/`. They are no part of the API.
#[doc(hidden)]
pub mod fuzzing {
    pub use crate::pull::{Store, pull};
    pub use crate::source::Source;
}

/// The argument that makes a program an image process.
pub const ARG: &str = "--image-process";

/// If a host started this process with [`ARG`], obeys it and gives the exit code. No thread may exist yet.
pub fn main() -> Option<ExitCode> {
    std::env::args_os().nth(1).filter(|arg| arg == ARG)?;
    Some(run().inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}

fn run() -> io::Result<()> {
    sys::Alone::at_start()?;
    rustix::thread::set_name(c"execd-image")?;
    rustix::process::umask(rustix::fs::Mode::empty());
    let (order, fds) = handshake::recv(io::stdin())?;
    let report = obey(order, fds).unwrap_or_else(Report::Failed);
    handshake::send(io::stdin(), &report, &[])
}

fn obey(Order { owner, task }: Order, fds: Vec<OwnedFd>) -> Result<Report> {
    match task {
        Task::Pull { name, logins, upstream } => {
            let [layers, trees, scratch] = handshake::exactly(fds).step("take the store")?;
            confine::drop_privilege(&owner, &scratch).step("give up privilege")?;
            let source = Source::open(&name, logins.as_deref(), &upstream)?;
            let writes = [layers.as_fd(), trees.as_fd(), scratch.as_fd()];
            confine::restrict(source.needs(), &writes).step("confine itself")?;
            let tell = |report| drop(handshake::send(io::stdin(), &report, &[]));
            pull::pull(source, &pull::Store { layers, trees, scratch }, &tell).map(Report::Pulled)
        }
        Task::CopyOut(path) => {
            let [tree, into] = handshake::exactly(fds).step("take the image")?;
            confine::drop_privilege(&owner, &tree).step("give up privilege")?;
            confine::restrict(Needs::Files(tree.as_fd()), &[into.as_fd()]).step("confine itself")?;
            copy::copy_out(&tree, &path, &into).map(|()| Report::Copied)
        }
    }
}
