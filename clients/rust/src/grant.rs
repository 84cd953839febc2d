//! Asking for more than the policy gives, and following what others ask.

use std::collections::VecDeque;

use execd_proto::text::show_line;
use execd_proto::*;

use crate::Client;

/// How long each long poll waits.
const FOLLOW_MS: u32 = 60_000;

impl Client {
    /// Asks for `wanted` and waits for the answer. Anything but a yes, to all or to a part, is an error.
    pub async fn request_grant(&self, wanted: Policy, why: &str) -> Result<Grant> {
        let request = RequestGrant { wanted: Some(wanted), why: why.into(), ..RequestGrant::default() };
        not_refused(self.call(request).await?)
    }

    /// Allows all of a pending request of the workspace `name`, or denies it.
    pub async fn answer_grant(&self, name: &str, request: &str, allow: bool) -> Result<Grant> {
        let (name, request) = (name.into(), request.into());
        match allow {
            true => self.call(AllowGrant { name, request, ..AllowGrant::default() }).await,
            false => self.call(DenyGrant { name, request, ..DenyGrant::default() }).await,
        }
    }

    /// The requests that are pending or in force, or with `all` the closed ones too. An empty `name` stands for all
    /// of the caller's workspaces.
    pub async fn grants(&self, name: &str, all: bool) -> Result<Vec<Grant>> {
        let mut request = ListGrants { name: name.into(), all, ..ListGrants::default() };
        let mut grants: Vec<Grant> = Vec::new();
        loop {
            let page = self.call(request.clone()).await?;
            grants.extend(page.grants);
            request.after = page.cursor;
            if !page.more {
                return Ok(grants);
            }
        }
    }

    /// The requests that are pending or in force, and then each request as it is made, answered or closed.
    pub fn follow_grants(&self, name: &str) -> Follower {
        let request = ListGrants { name: name.into(), all: true, ..ListGrants::default() };
        Follower { client: self.clone(), request, ready: VecDeque::new() }
    }
}

/// See [`Client::follow_grants`].
pub struct Follower {
    client: Client,
    request: ListGrants,
    ready: VecDeque<Grant>,
}

impl Follower {
    /// Waits for the next request that is new or has changed. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Result<Grant> {
        loop {
            if let Some(grant) = self.ready.pop_front() {
                return Ok(grant);
            }
            let page = self.client.call(self.request.clone()).await?;
            let caught_up = self.request.wait_ms > 0;
            let open = |grant: &Grant| matches!(grant.state(), GrantState::Pending | GrantState::Allowed);
            self.ready.extend(page.grants.into_iter().filter(|grant| caught_up || open(grant)));
            self.request.after = page.cursor;
            if !page.more {
                self.request.wait_ms = FOLLOW_MS;
            }
        }
    }
}

/// The request if it is pending, allowed or covered, and otherwise an error that says what became of it.
pub fn not_refused(grant: Grant) -> Result<Grant> {
    let (code, retry, what) = match grant.state() {
        GrantState::Pending | GrantState::Allowed | GrantState::Covered => return Ok(grant),
        GrantState::Denied | GrantState::Unspecified => (Code::Denied, Retry::Never, "was denied"),
        GrantState::Revoked => (Code::Denied, Retry::Never, "was allowed, and has been revoked"),
        GrantState::Expired => (Code::Denied, Retry::AfterChange, "expired before anyone answered"),
        GrantState::Stopped => {
            (Code::WrongPhase, Retry::AfterChange, "closed when the workspace was stopped")
        }
        GrantState::Destroyed => (Code::Destroyed, Retry::Never, "closed when the workspace was destroyed"),
    };
    let note = if grant.note.is_empty() { String::new() } else { format!(": {}", show_line(&grant.note)) };
    let error = Error::new(code, format_args!("the request {what}{note}"), &grant.next);
    // The request was made, so its id is taken.
    let error = error.with_effect(Effect::Applied).with_retry(retry);
    Err(error.with_detail("request", &grant.request).with_detail("state", grant.state().name()))
}
