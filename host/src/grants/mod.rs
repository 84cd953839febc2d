//! Asking for more than the policy gives, and an operator's answer.
//!
//! A request is a row in the store, and whoever waits for it only watches that row, so no answer depends on a
//! connection or on one host process. The workspace's supervisor makes each decision, and carries it to the cells.

mod answer;
mod ask;
mod ceiling;
mod extra;
mod show;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use answer::{allow, deny, revoke};
pub(crate) use ask::{ask_for, outcome, request};
pub(crate) use ceiling::Ceiling;
use execd_proto::{Code, Error, GrantState, Message, Policy, Result};
pub(crate) use extra::{Extra, ExtraPath};
pub(crate) use show::{describe, list, show};

use crate::host::{Life, Shared};
use crate::store::{GrantRecord, now_ms};

/// Paths, hosts, ports and sockets in one request.
pub(crate) const MAX_ENTRIES: usize = 16;
/// Their size together, as asked for.
pub(crate) const MAX_BYTES: usize = 8 << 10;
/// A reason, or an operator's note.
pub(crate) const MAX_TEXT: usize = 1024;
/// In one workspace.
pub(crate) const MAX_PENDING: usize = 16;
/// Requests of one workspace that are neither pending nor in force.
pub(crate) const KEPT_CLOSED: usize = 256;
pub(crate) const MAX_TIMEOUT_MS: u32 = 86_400_000;
const DEFAULT_TIMEOUT_MS: u32 = 3_600_000;
/// All of a workspace's grants, resolved. With the policy they must fit a frame.
pub(crate) const MAX_GRANTED_BYTES: usize = 32 << 10;
/// The clock that timers use stands still while the machine sleeps.
const CHECK_CLOCK: Duration = Duration::from_secs(60);

/// Refuses a policy with a field that no grant can carry.
fn check_grantable(policy: &Policy) -> Result<()> {
    let Policy { allow_read, allow_write, allow_net, allow_port, allow_socket, .. } = policy.clone();
    if *policy
        == (Policy { allow_read, allow_write, allow_net, allow_port, allow_socket, ..Policy::default() })
    {
        return Ok(());
    }
    let next = "Leave the rest out; only the workspace's owner can change it, in the policy.";
    Err(Error::invalid("a grant holds only paths, hosts, ports and sockets", next))
}

/// Checks what is asked for or allowed, and the words that come with it.
fn check_size(policy: &Policy, text: &str) -> Result<()> {
    check_text(text)?;
    check_grantable(policy)?;
    let lists = [&policy.allow_read, &policy.allow_write, &policy.allow_net, &policy.allow_socket];
    let entries = lists.iter().map(|list| list.len()).sum::<usize>() + policy.allow_port.len();
    if entries == 0 {
        return Err(Error::invalid("this names nothing to grant", "Name a path, host, port or socket."));
    }
    if entries > MAX_ENTRIES || policy.encoded_len() > MAX_BYTES {
        let message = format_args!("a request can name {MAX_ENTRIES} things, in {MAX_BYTES} bytes");
        return Err(Error::new(Code::TooLarge, message, "Split it into several requests."));
    }
    Ok(())
}

fn check_text(text: &str) -> Result<()> {
    if text.len() > MAX_TEXT {
        let message = format_args!("a reason or note can take {MAX_TEXT} bytes");
        return Err(Error::new(Code::TooLarge, message, "Say it more briefly."));
    }
    Ok(())
}

/// Closes a pending request when its time is up. Until then an on-demand host stays.
pub(crate) fn watch(host: &Arc<Shared>, grant: &GrantRecord) {
    let (host, key, id, working) = (host.clone(), grant.workspace, grant.id.clone(), host.work.enter());
    tokio::spawn(async move {
        let _working = working;
        loop {
            let changed = host.store.grant_changed.notified();
            let left = match host.store.grant(key, &id).await {
                Ok(Some(grant)) if grant.state == GrantState::Pending => grant.expires_ms - now_ms(),
                _ => return,
            };
            if left <= 0 && host.store.write_to_relieve(|change| change.expire_grants(key)).await.is_ok() {
                continue;
            }
            let pause = u64::try_from(left).map_or(CHECK_CLOCK, Duration::from_millis);
            tokio::select! {
                () = changed => {}
                () = tokio::time::sleep(pause.min(CHECK_CLOCK)) => {}
                () = host.reaches(Life::Draining) => return,
            }
        }
    });
}
