//! A standalone execd's record of commands and other effects, which survives a crash. Under a host, the host's store
//! does this job.
//!
//! Before an action starts, it gets a receipt that says `outcome_unknown`, which its reply later replaces. The
//! receipts have a journal of their own, so that no command waits for a change to files.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use execd_proto::{Digest, Error, Outcome, Reply, Result};
use execd_tree::parallel::lock;
use execd_tree::{Journal, Receipt, Root};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

const DIRECTORY: &str = "effects";

pub(crate) struct Effects(Mutex<Journal>);

impl Effects {
    /// Opens the record in a state directory, and gives what it says of actions not yet forgotten.
    pub fn open(state: &OwnedFd, root: &Root) -> io::Result<(Self, Vec<Receipt>)> {
        match fs::mkdirat(state, DIRECTORY, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let (journal, receipts) = Journal::open(fs::openat(state, DIRECTORY, flags, Mode::empty())?, root)?;
        Ok((Self(journal.into()), receipts))
    }

    /// Records that an action is about to start.
    pub fn begin(&self, id: &str, digest: Digest, action: &str) -> Result<()> {
        let unknown = Error::outcome_unknown("execd ended before it recorded the reply");
        self.record(digest, Reply::new(id.into(), action, Outcome::Error(unknown)))
    }

    /// Records the reply. An `ephemeral` one is not written, so its receipt stays `outcome_unknown`.
    pub fn end(&self, digest: Digest, reply: &Reply, ephemeral: bool) {
        if reply.result.as_ref().is_some_and(Outcome::is_refusal) {
            self.forget(&reply.id);
        } else if !ephemeral && let Err(error) = self.record(digest, reply.clone()) {
            tracing::warn!("{}", error.message);
        }
    }

    pub fn forget(&self, id: &str) {
        lock(&self.0).forget(id);
    }

    fn record(&self, digest: Digest, reply: Reply) -> Result<()> {
        let mut journal = lock(&self.0);
        if journal.wants_compaction() {
            journal.compact();
        }
        journal.keep(Receipt { id: reply.id.clone(), digest, reply: Some(reply) })
    }
}
