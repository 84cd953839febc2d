//! The actions on images. Each user has their own, and root does not see the others'.

use execd_proto::{Call, Code, Error, Image, PullImage, RemoveImage, Reply, Result};

use super::route::Client;
use crate::store::Operation;

impl Client {
    /// Does `work` unless the connection closes first, so that a pull ends with its last caller.
    pub async fn while_connected<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            done = work => done,
            () = self.responder.outbox.until_closed() => {
                Err(Error::new(Code::Disconnected, "the caller left during a pull", "Send it again."))
            }
        }
    }
}

pub(super) async fn pull(
    client: &Client,
    PullImage { name, caller, if_missing }: &PullImage,
) -> Result<Image> {
    let caller = caller.clone().unwrap_or_default();
    client.while_connected(client.host.images.pull(&client.user, name, &caller, *if_missing)).await
}

pub(super) async fn remove(client: &Client, request: &RemoveImage, operation: Operation) -> Result<Reply> {
    let removed = client.host.images.remove(client.user.uid, &request.name).await?;
    let reply = operation.reply(RemoveImage::wrap(removed));
    // On a full disk this can fail, and the space is freed all the same.
    let _ = client.host.store.write(|change| operation.settle(change, None, &reply)).await;
    Ok(reply)
}
