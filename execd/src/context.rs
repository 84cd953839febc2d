//! What a handler knows about its own request.

use std::sync::Arc;

use execd_proto::{Call, Digest, Effect, Error, Reply, Result};
use execd_tree::{Receipt, Root};

/// One request being handled.
pub(crate) struct Context<S> {
    /// The state that the handler's module keeps between requests.
    pub shared: Arc<S>,
    /// What its paths are resolved in: the workspace, or with `cell` all that commands see.
    pub root: Arc<Root>,
    pub id: String,
    /// Absent for an action whose id is not remembered.
    pub digest: Option<Digest>,
    /// The caller's, 0 to 0o777. If absent, this process's own applies.
    pub umask: Option<u32>,
    /// The client generated the id and will not retry it after a restart, so file content in the reply is not stored.
    pub ephemeral: bool,
}

impl<S> Clone for Context<S> {
    fn clone(&self) -> Self {
        self.with(&self.shared)
    }
}

impl<S> Context<S> {
    /// The same request, for a handler with other state.
    pub fn with<T>(&self, shared: &Arc<T>) -> Context<T> {
        let Self { digest, umask, ephemeral, .. } = *self;
        Context {
            shared: shared.clone(),
            root: self.root.clone(),
            id: self.id.clone(),
            digest,
            umask,
            ephemeral,
        }
    }

    /// What the journal keeps if this request's transaction lands.
    pub fn receipt<C: Call<Result: Clone>>(&self, result: &C::Result) -> Result<Receipt> {
        // Without a digest, a retry could not be told from another request under the same id.
        let digest =
            self.digest.ok_or_else(|| Error::internal("an action that changes files has no digest"))?;
        let outcome = C::wrap(result.clone());
        let reply = Reply::new(self.id.clone(), outcome.answers().unwrap_or_default(), outcome);
        let bare = self.ephemeral.then(|| reply.without_content()).flatten();
        Ok(Receipt { id: self.id.clone(), digest, reply: bare.or(Some(reply)) })
    }
}

/// Runs slow work on another thread, so that it delays no other action.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| Err(crashed()))
}

/// The answer to a request whose handler panicked.
pub(crate) fn crashed() -> Error {
    Error::internal("the action crashed").with_effect(Effect::Unknown)
}
