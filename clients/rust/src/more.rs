//! Arguments and edits of any size: what does not fit a frame goes ahead of its request, as an upload.

use bytes::Bytes;
use execd_proto::{Action, Code, Effect, MAX_PAYLOAD, Reply, Request, Result, Upload, fresh_id, more};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::Client;

/// How often the upload is sent, if it goes with a host or a cell before the action can take it.
const TRIES: usize = 3;

impl Client {
    /// Sends a request from which `rest` was split off.
    pub(crate) fn send_in_parts(
        &self,
        mut request: Request,
        rest: Bytes,
    ) -> BoxFuture<'static, Result<Reply>> {
        if rest.len() as u64 > more::MAX_BYTES {
            return std::future::ready(Err(more::too_large())).boxed();
        }
        request.needs.push(more::FEATURE.into());
        let (client, mut reply) = (self.clone(), self.try_parts(request.clone(), &rest));
        Box::pin(async move {
            for _ in 1..TRIES {
                match reply.await? {
                    lost if is_lost(&lost) => reply = client.try_parts(request.clone(), &rest),
                    answered => return Ok(answered),
                }
            }
            reply.await
        })
    }

    /// Queues every chunk and then the request at once, which keeps its place among this client's calls.
    fn try_parts(&self, mut request: Request, rest: &Bytes) -> BoxFuture<'static, Result<Reply>> {
        let handle = fresh_id();
        request.action.iter_mut().flat_map(Action::more).for_each(|more| more.handle = handle.clone());
        let client = self
            .in_cell(false)
            .in_workspace(&request.workspace, "")
            .in_branch(&request.branch, &request.incarnation);
        let chunk = |at: usize| {
            let data = rest.slice(at..rest.len().min(at + MAX_PAYLOAD));
            client.call(Upload { handle: handle.clone(), offset: at as u64, data, discard: false })
        };
        let chunks = Vec::from_iter((0..rest.len()).step_by(MAX_PAYLOAD).map(chunk));
        let reply = self.transmit(request);
        Box::pin(async move {
            let reply = reply.await;
            // An action that is replayed, refused or held does not use it up.
            drop(client.call(Upload { handle, discard: true, ..Upload::default() }));
            if reply.as_ref().is_ok_and(is_lost) {
                // A chunk's own refusal says more, as on a full disk.
                for chunk in chunks {
                    match chunk.await {
                        Err(error) if !error.is(Code::NotFound) => {
                            return Err(error.with_effect(Effect::None));
                        }
                        _ => {}
                    }
                }
            }
            reply
        })
    }
}

fn is_lost(reply: &Reply) -> bool {
    reply
        .error()
        .is_some_and(|error| error.effect() == Effect::None && error.details.contains_key(more::DETAIL))
}
