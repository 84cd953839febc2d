//! The `import_chunk` and `import_branch` actions. The host never reads a stream: it keeps one in a file that has no
//! name, and gives that to the new branch's committer.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use execd::committer::MAX_STREAM;
use execd_proto::text::check_name;
use execd_proto::*;
use rustix::fs::{Mode, OFlags};

use super::route::Client;
use crate::account::Charge;
use crate::branch::Import;
use crate::lock;
use crate::store::{BranchRecord, Frozen, Operation};

/// The streams that a connection is sending, by workspace and branch. They end with it.
#[derive(Default)]
pub(crate) struct Streams(Mutex<HashMap<(i64, String), Stream>>);

struct Stream {
    file: Arc<File>,
    size: u64,
    _counted: Charge,
}

pub(crate) async fn chunk(client: &Client, ImportChunk { name, offset, data }: &ImportChunk) -> Result<Done> {
    check_name(name, "branch")?;
    let (key, offset, data) = ((client.workspace()?.key(), name.clone()), *offset, data.clone());
    // Nothing is awaited until the stream is back in its place, so chunks are counted in the order sent.
    let earlier = lock(&client.streams.0).remove(&key).filter(|_| offset > 0);
    let mut stream = match earlier {
        Some(stream) if stream.size == offset => stream,
        Some(_) => {
            return Err(Error::invalid(
                "the chunk is out of order",
                "Send the stream again, from its start.",
            ));
        }
        None if offset > 0 => return Err(no_stream()),
        None if data.is_empty() => return Ok(Done {}),
        None => start(client)?,
    };
    stream.size += data.len() as u64;
    if stream.size > MAX_STREAM {
        let message = format_args!("the stream has more than {MAX_STREAM} bytes");
        return Err(Error::new(Code::TooLarge, message, "Import only what `branch export` wrote."));
    }
    let file = stream.file.clone();
    lock(&client.streams.0).insert(key.clone(), stream);
    let written = tokio::task::spawn_blocking(move || file.write_all_at(&data, offset)).await;
    written.map_err(Error::internal)?.map(|()| Done {}).map_err(|error| {
        lock(&client.streams.0).remove(&key);
        cannot_keep(error)
    })
}

fn start(client: &Client) -> Result<Stream> {
    let _counted = client.responder.outbox.account.streams.charge(1, false).ok_or_else(|| {
        let message = "you have too many connections, forwarded ports and imports";
        Error::new(Code::Busy, message, "Close some, then try again.")
    })?;
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let file = rustix::fs::open(client.host.state.folders(), flags, Mode::empty());
    // The committer may have other ids. Nobody else can reach a directory in which the file gets a name.
    let file = file.and_then(|it| rustix::fs::fchmod(&it, Mode::from_raw_mode(0o444)).map(|()| it));
    Ok(Stream { file: Arc::new(file.map_err(|errno| cannot_keep(errno.into()))?.into()), size: 0, _counted })
}

pub(crate) async fn import(client: &Client, request: &ImportBranch, operation: Operation) -> Result<Reply> {
    let base = client.workspace()?;
    let stream = lock(&client.streams.0).remove(&(base.key(), request.name.clone()));
    let handler = async |operation| {
        check_name(&request.name, "branch")?;
        let import = Import { stream: stream.ok_or_else(no_stream)?.file, request: request.clone() };
        let frozen = Frozen { pinned: request.pinned, ..Frozen::default() };
        let branch = BranchRecord::new(base.key(), request.name.clone(), Some(frozen));
        client.host.workspaces.import_branch(base, branch, import, operation).await
    };
    client.host.once(operation, handler).await
}

fn no_stream() -> Error {
    let message = "the host does not have the stream: none was sent, or the connection was lost since";
    Error::new(Code::NotFound, message, "Send the stream again, from its start.")
}

fn cannot_keep(error: io::Error) -> Error {
    let message = format_args!("cannot keep the stream in execd's state directory: {error}");
    Error::new(Code::Io, message, "Free some space on that disk or tell the operator, then import again.")
}
