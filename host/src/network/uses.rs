//! The audit record of a cell's uses of secrets. Commands decide how many there are, so past a point they are counted.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use execd_net::Use;
use execd_proto::Result;
use tokio_util::sync::CancellationToken;

use crate::context::Context;
use crate::lock;
use crate::store::{Entry, Record, Who};

/// The repeats of a use within this time share one more entry, at its end.
const PERIOD: Duration = Duration::from_secs(60);
/// How many uses may have an entry of their own. Others are recorded by their secret and host alone.
pub(super) const MAX_DETAILED: usize = 1024;
/// How many of those a cell gets back after each period.
const REGAINED: usize = 16;

pub(super) struct Uses {
    host: Arc<Context>,
    /// What all the entries have in common.
    blank: Entry,
    /// Cancelled when the cell ends.
    closed: CancellationToken,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// This period's entries by their id and subject, each with its repeats.
    entries: BTreeMap<(String, String), (Entry, u64)>,
    spent: usize,
    is_ticking: bool,
}

impl Uses {
    pub fn new(host: &Arc<Context>, record: &Record, closed: &CancellationToken) -> Arc<Self> {
        let blank = Entry::new(Who::host(), "", "secret", "").on(record);
        Arc::new(Self { host: host.clone(), blank, closed: closed.clone(), state: Mutex::default() })
    }

    /// `by` is the command's id, and who started it.
    pub async fn record(self: &Arc<Self>, by: Option<(String, Who)>, name: String, used: &Use) -> Result<()> {
        let entry = |(id, who): (String, Who), subject: String| {
            let Entry { id, subject, .. } = Entry::new(who, &id, "", &subject);
            Entry { who, id, subject, ..self.blank.clone() }
        };
        let (unknown, Use { target, methods, path, .. }) = (|| (String::new(), Who::host()), used);
        let detailed =
            entry(by.unwrap_or_else(unknown), format!("{name} {} {target}{path}", methods.join(",")));
        let Some(new) = self.count(detailed, entry(unknown(), format!("{name} * {target}"))) else {
            return Ok(());
        };
        let written = self.host.store.write(|change| change.audit(&new, "sent")).await;
        written.inspect_err(|_| drop(lock(&self.state).entries.remove(&key(&new))))
    }

    /// Gives the entry to write, unless this is a repeat.
    fn count(self: &Arc<Self>, detailed: Entry, brief: Entry) -> Option<Entry> {
        let mut state = lock(&self.state);
        if !std::mem::replace(&mut state.is_ticking, true) {
            tokio::spawn(self.clone().tick());
        }
        let is_detailed = state.spent < MAX_DETAILED || state.entries.contains_key(&key(&detailed));
        let entry = if is_detailed { detailed } else { brief };
        if let Some((_, repeats)) = state.entries.get_mut(&key(&entry)) {
            *repeats += 1;
            return None;
        }
        state.spent += usize::from(is_detailed);
        state.entries.insert(key(&entry), (entry.clone(), 0));
        Some(entry)
    }

    async fn tick(self: Arc<Self>) {
        loop {
            let has_ended = tokio::time::timeout(PERIOD, self.closed.cancelled()).await.is_ok();
            let (mut repeated, is_last) = {
                let mut state = lock(&self.state);
                state.spent = state.spent.saturating_sub(REGAINED);
                state.is_ticking = state.spent > 0 && !has_ended;
                (std::mem::take(&mut state.entries), !state.is_ticking)
            };
            repeated.retain(|_, (_, repeats)| *repeats > 0);
            if !repeated.is_empty() {
                let _ = self
                    .host
                    .store
                    .write(|change| {
                        repeated
                            .values()
                            .try_for_each(|(it, more)| change.audit(it, &format!("sent {more} more")))
                    })
                    .await;
            }
            if is_last {
                return;
            }
        }
    }
}

fn key(entry: &Entry) -> (String, String) {
    (entry.id.clone(), entry.subject.clone())
}
