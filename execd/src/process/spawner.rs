//! The one thread that starts every command.
//!
//! Seccomp filters, capabilities and the parent-death signal all follow a thread. So restrictions are put on this
//! one once, rather than on each child, and it lives as long as the workspace is served.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{OnceLock, mpsc};

use tokio::sync::oneshot;

use crate::sys::{Image, Launcher, Spawned};

/// Restricts the calling thread. It runs once, on the thread that starts every command, so commands inherit
/// the restriction and the rest of execd does not.
pub type Confine = Box<dyn FnOnce() -> io::Result<()> + Send>;

/// Makes the Landlock ruleset for a command, given its terminal if it has one.
pub type Ruleset = Box<dyn Fn(Option<BorrowedFd>) -> io::Result<OwnedFd> + Send + Sync>;

/// Puts each command in a Landlock domain of its own. A shared domain would have to include the thread that starts
/// them, and so would let them signal execd.
pub struct Domains {
    /// What each is made from.
    pub ruleset: Ruleset,
    /// The walls in force, for `hello`.
    pub protections: Vec<String>,
    /// Where they fall short, for `hello`.
    pub notes: Vec<String>,
}

pub(crate) static DOMAINS: OnceLock<Domains> = OnceLock::new();

type Job = (Image, oneshot::Sender<io::Result<Spawned>>);

pub(super) struct Spawner(mpsc::Sender<Job>);

impl Spawner {
    /// Starts the thread, and fails if `confine` does.
    pub fn new(confine: Option<Confine>) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let (report, confined) = mpsc::sync_channel(1);
        std::thread::Builder::new().name("spawner".into()).spawn(move || {
            if let Err(error) = confine.map_or(Ok(()), |confine| confine()) {
                return drop(report.send(Err(error)));
            }
            let mut launcher = Launcher::new();
            let _ = report.send(Ok(()));
            for (image, answer) in queue {
                let terminal = image.terminal.then(|| image.stdio[0].as_fd());
                let ruleset = DOMAINS.get().map(|domains| (domains.ruleset)(terminal)).transpose();
                let spawned = ruleset.and_then(|it| launcher.spawn(&image, it.as_ref().map(AsFd::as_fd)));
                // The command's pipes reach their end only once these copies are closed.
                drop(image);
                let _ = answer.send(spawned);
            }
        })?;
        confined.recv().map_err(io::Error::other)??;
        Ok(Self(jobs))
    }

    /// Queues the image now, so that commands start in the order asked for.
    pub fn spawn(&self, image: Image) -> impl Future<Output = io::Result<Spawned>> + use<> {
        let (answer, answered) = oneshot::channel();
        let _ = self.0.send((image, answer));
        async { answered.await.map_err(io::Error::other)? }
    }
}
