//! A request's identity, by which a retry is told from a different request under the same id.

use crate::{Action, Content, content::Source};

/// A versioned hash of what a request asks for.
///
/// Version 1 covers the action's own fields in canonical encoding, less `Uploaded.handle`, `Caller`,
/// `Commit.digest`, `allow_sensitive` and `RequestGrant.detach`, and nothing of the envelope.
/// Unset fields encode to nothing, so a field added later changes no stored digest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digest(pub [u8; 17]);

const VERSION: u8 = 1;

impl Digest {
    /// The digest of `action`.
    pub fn of(action: &Action) -> Self {
        let mut action = action.clone();
        action.command_caller().into_iter().for_each(|caller| *caller = None);
        action.more().into_iter().for_each(|more| more.handle.clear());
        match &mut action {
            Action::Write(write) => drop_handle(&mut write.content),
            Action::Patch(patch) => drop_handle(&mut patch.content),
            Action::Create(create) => create.caller = None,
            Action::Rebuild(rebuild) => rebuild.caller = None,
            Action::AllowGrant(allow) => allow.caller = None,
            // These fields only decide whether the action is refused, so a retry may change them.
            Action::Commit(commit) => (commit.digest, commit.allow_sensitive) = Default::default(),
            Action::RunHeld(run) => run.allow_sensitive = false,
            Action::RequestGrant(request) => request.detach = false,
            _ => {}
        }
        let mut encoded = Vec::with_capacity(action.encoded_len());
        action.encode(&mut encoded);
        let mut digest = [VERSION; 17];
        digest[1..].copy_from_slice(&blake3::hash(&encoded).as_bytes()[..16]);
        Self(digest)
    }
}

fn drop_handle(content: &mut Option<Content>) {
    if let Some(Content { source: Some(Source::Upload(upload)) }) = content {
        upload.handle.clear();
    }
}
