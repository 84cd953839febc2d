//! Ids that a client made up. Nobody sends one again once its reply has come, so the peer may drop that reply.

use std::collections::VecDeque;

use execd_proto::{
    Action, Effect, Exec, Hello, MAX_FRAME, MAX_ID, MAX_RECEIVED, Message, Reply, Request, fresh_id,
};

/// The most that an id adds to a request.
const ENCODED_ID: usize = MAX_ID + 3;

/// Whether an action's id may be ephemeral. That of a detached command or a grant request is a handle, and must last.
pub(crate) fn may_be(action: &Action) -> bool {
    !matches!(action, Action::Exec(Exec { detach: true, .. }) | Action::RequestGrant(_))
}

/// Whether a reply leaves no reason to send its id again. A refused id is free already.
pub(crate) fn is_final(reply: &Reply) -> bool {
    reply.error().is_none_or(|error| error.effect() == Effect::Applied)
}

/// The ids whose replies the caller has, and of which the peer has not been told.
#[derive(Default)]
pub(crate) struct Received(VecDeque<String>);

impl Received {
    pub fn add(&mut self, id: String) {
        self.0.push_back(id);
    }

    /// Moves as many into `request.received` as fit the frame.
    pub fn name_in(&mut self, request: &mut Request) {
        let room = MAX_FRAME.saturating_sub(request.encoded_len()) / ENCODED_ID;
        let count = room.min(MAX_RECEIVED.saturating_sub(request.received.len())).min(self.0.len());
        request.received.extend(self.0.drain(..count));
    }

    /// A `hello` that only acknowledges ids, for just before closing. `None` once none are left.
    pub fn final_request(&mut self) -> Option<Vec<u8>> {
        let mut hello = Request { id: fresh_id(), action: Some(Hello {}.into()), ..Request::default() };
        self.name_in(&mut hello);
        (!hello.received.is_empty()).then(|| hello.encode_to_vec())
    }
}
