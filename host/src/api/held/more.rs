//! A held run's `more`. Its client has uploaded that where it sent the run, since the run's own cell did not exist yet.

use execd_proto::{Call, Error, ReadUpload, Result, Upload, Uploaded, more};

use crate::runner::{Job, RunnerHandle};

/// Copies an upload from one cell to another, which checks its hash. After a failure the command finds none or a part,
/// and is refused.
pub(super) async fn pass_on(upload: &Uploaded, from: &RunnerHandle, to: &RunnerHandle) -> Result<()> {
    let (handle, mut offset) = (&upload.handle, 0);
    while offset <= more::MAX_BYTES {
        let data = ask(from, ReadUpload { handle: handle.clone(), offset }).await?.data;
        let length = data.len();
        ask(to, Upload { handle: handle.clone(), offset, data, discard: false }).await?;
        // Only a full part has another after it, so a cell that was taken over cannot keep this going.
        if length < execd_proto::MAX_PAYLOAD {
            break;
        }
        offset += length as u64;
    }
    Ok(())
}

async fn ask<C: Call>(runner: &RunnerHandle, action: C) -> Result<C::Result> {
    let (job, reply) = Job::own(action);
    runner.submit(job);
    C::unwrap(
        reply.await.ok().and_then(|reply| reply.result).ok_or_else(|| Error::internal("no reply came"))?,
    )
}
