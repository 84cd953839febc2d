//! Asking for more than the policy gives, and an operator's answer.
//!
//! A request is a row in the store, and whoever waits for it only watches that row, so no answer depends on a
//! connection or on one host process. The workspace's supervisor makes each decision, and carries it to the cells.

mod answer;
mod ask;
mod show;

use execd_policy::check_grantable;
use execd_proto::{Code, Error, Message, Policy, Result};

pub(crate) use answer::{allow, deny, revoke};
pub(crate) use ask::{outcome, request, serve_questions};
pub(crate) use show::{list, show};

/// Paths, hosts, ports, sockets and secrets in one request.
pub(crate) const MAX_ENTRIES: usize = 16;
/// Their size together, as asked for.
pub(crate) const MAX_BYTES: usize = 8 << 10;
/// A reason, or an operator's note.
pub(crate) const MAX_TEXT: usize = 1024;
pub(crate) const MAX_TIMEOUT_MS: u32 = 86_400_000;
const DEFAULT_TIMEOUT_MS: u32 = 3_600_000;

/// Checks what is asked for or allowed, and its reason.
fn check_size(policy: &Policy, text: &str) -> Result<()> {
    check_text(text)?;
    check_grantable(policy)?;
    let lists =
        [&policy.allow_read, &policy.allow_write, &policy.allow_net, &policy.allow_socket, &policy.secrets];
    let entries = lists.iter().map(|list| list.len()).sum::<usize>() + policy.allow_port.len();
    if entries == 0 {
        return Err(Error::invalid(
            "this names nothing to grant",
            "Name a path, host, port, socket or secret.",
        ));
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
