//! Files and patches of any size.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use execd_proto::content::Source;
use execd_proto::{Call, Code, Content, Effect, Error, MAX_PAYLOAD, Read, ReadResult, Result, Retry};
use execd_proto::{Upload, Uploaded, Write, WriteResult, fresh_id, text};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::{Answer, Client};

/// How many chunks or pages are in flight at once.
pub(crate) const WINDOW: usize = 8;
/// Content up to this size travels in its request, with room to spare for the longest path.
const INLINE: usize = 96 << 10;
/// How long a source may be silent before its upload is kept from expiring.
const KEEP_ALIVE: Duration = Duration::from_secs(30);

impl Client {
    /// Creates or replaces a file with all that `source` gives, which takes the place of `write.content`.
    pub async fn write_from(
        &self,
        id: &str,
        write: Write,
        source: impl AsyncRead + Unpin,
    ) -> Result<Answer<WriteResult>> {
        self.call_with_content(id, source, |content| Write { content: Some(content), ..write }).await
    }

    /// Performs an action that carries all that `source` gives, uploading that first if it is large.
    pub async fn call_with_content<C: Call>(
        &self,
        id: &str,
        mut source: impl AsyncRead + Unpin,
        action: impl FnOnce(Content) -> C,
    ) -> Result<Answer<C::Result>> {
        // Only the size decides, however the source splits it, so that a retry is the same request.
        let mut first = BytesMut::new();
        fill(&mut source, &mut first).await?;
        if first.len() <= INLINE {
            return self.call_as(id, action(Content { source: Some(Source::Data(first.freeze())) })).await;
        }
        let upload = OpenUpload { client: self, handle: fresh_id() };
        // An upload changes no file, so a failure here has no effect.
        let uploaded = upload.send(first, source).await.map_err(|error| error.with_effect(Effect::None))?;
        self.call_as(id, action(Content { source: Some(Source::Upload(uploaded)) })).await
    }

    /// Reads a range of any size, and hands it to `sink` in order. The answer is the first page's, without its
    /// data. If the file changes between pages, the error is `conflict`.
    pub async fn read_to(
        &self,
        id: &str,
        read: Read,
        mut sink: impl FnMut(Bytes) -> Result<()>,
    ) -> Result<Answer<ReadResult>> {
        let path = read.path.clone();
        let later =
            Read { path: path.clone(), text: read.text, encoding: read.encoding.clone(), ..Read::default() };
        let mut answer = self.call_as(id, read).await?;
        let first = &mut answer.result;
        let mut offsets = (first.offset + first.data.len() as u64..first.end).step_by(MAX_PAYLOAD);
        sink(std::mem::take(&mut first.data))?;
        let mut in_flight = VecDeque::new();
        loop {
            in_flight.extend(offsets.by_ref().take(WINDOW - in_flight.len()).map(|offset| {
                let length = (first.end - offset).min(MAX_PAYLOAD as u64);
                (length, self.call(Read { offset, length: Some(length), ..later.clone() }))
            }));
            let Some((length, page)) = in_flight.pop_front() else { return Ok(answer) };
            match page.await {
                Ok(page) if page.version == first.version && page.data.len() as u64 == length => {
                    sink(page.data)?
                }
                // The page is past the end only if the file has shrunk.
                Err(error) if !error.is(Code::InvalidRequest) => return Err(error),
                _ => {
                    let message = format_args!("{} changed while it was being read", text::show_path(&path));
                    let next = "Read it again under a new id, or read less of it at once.";
                    return Err(Error::new(Code::Conflict, message, next).with_retry(Retry::Later));
                }
            }
        }
    }

    /// Reads a range of any size into memory.
    pub async fn read_all(&self, id: &str, read: Read) -> Result<Answer<ReadResult>> {
        let mut data = Vec::new();
        let gather = |page: Bytes| {
            data.extend_from_slice(&page);
            Ok(())
        };
        let mut answer = self.read_to(id, read, gather).await?;
        answer.result.data = data.into();
        Ok(answer)
    }
}

/// Discards its upload when dropped, since an action that is replayed or never sent does not use it up.
struct OpenUpload<'a> {
    client: &'a Client,
    handle: String,
}

impl OpenUpload<'_> {
    async fn send(&self, mut chunk: BytesMut, mut source: impl AsyncRead + Unpin) -> Result<Uploaded> {
        let (mut hasher, mut in_flight) = (blake3::Hasher::new(), VecDeque::new());
        let mut ended = chunk.len() < MAX_PAYLOAD;
        loop {
            let (offset, data) = (hasher.count(), std::mem::take(&mut chunk).freeze());
            hasher.update(&data);
            let upload = Upload { handle: self.handle.clone(), offset, data, discard: false };
            in_flight.push_back(self.client.call(upload));
            while in_flight.len() > if ended { 0 } else { WINDOW }
                && let Some(sent) = in_flight.pop_front()
            {
                sent.await?;
            }
            if ended {
                return Ok(Uploaded { handle: self.handle.clone(), hash: hasher.finalize().to_string() });
            }
            if let Ok(filled) = tokio::time::timeout(KEEP_ALIVE, fill(&mut source, &mut chunk)).await {
                ended = filled.map(|()| chunk.len() < MAX_PAYLOAD)?;
            }
        }
    }
}

impl Drop for OpenUpload<'_> {
    fn drop(&mut self) {
        drop(self.client.call(Upload { handle: self.handle.clone(), discard: true, ..Upload::default() }));
    }
}

/// Reads until the chunk is full or the source ends. If it is cancelled, what was read stays in the chunk.
pub(crate) async fn fill(source: &mut (impl AsyncRead + Unpin), chunk: &mut BytesMut) -> Result<()> {
    let unreadable = |error| {
        let message = format_args!("cannot read the content to send: {error}");
        Error::new(Code::Io, message, "Give content that can be read.")
    };
    chunk.reserve(MAX_PAYLOAD);
    let mut source = source.take((MAX_PAYLOAD - chunk.len()) as u64);
    while source.limit() > 0 && source.read_buf(chunk).await.map_err(unreadable)? > 0 {}
    Ok(())
}
