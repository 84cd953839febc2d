//! A substitute for a pidfd on a kernel that has none: a pipe, closed by a thread that waits for the exit.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{LazyLock, mpsc};

use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions, getpid, pidfd_open, waitid};

/// Made before its process, so that nothing can fail once that runs.
pub(super) struct ExitWatch {
    exited: OwnedFd,
    pid: mpsc::Sender<Pid>,
}

impl ExitWatch {
    pub fn unless_pidfds() -> io::Result<Option<Self>> {
        static LACKING: LazyLock<bool> =
            LazyLock::new(|| matches!(pidfd_open(getpid(), PidfdFlags::empty()), Err(Errno::NOSYS)));
        LACKING.then(Self::new).transpose()
    }

    fn new() -> io::Result<Self> {
        let ((exited, running), (pid, told)) = (io::pipe()?, mpsc::channel());
        std::thread::Builder::new().name("exit".into()).spawn(move || {
            if let Ok(pid) = told.recv() {
                // The status is left for whoever reaps it.
                let _ =
                    retry_on_intr(|| waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
            }
            drop(running);
        })?;
        Ok(Self { exited: exited.into(), pid })
    }

    /// Gives a descriptor that becomes readable when this child has exited.
    pub fn on(self, child: Pid) -> OwnedFd {
        let _ = self.pid.send(child);
        self.exited
    }
}
