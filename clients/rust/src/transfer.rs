//! Carrying a branch to another checkout, as a stream of any size.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};
use execd_proto::*;
use tokio::io::AsyncRead;

use crate::files::{WINDOW, fill};
use crate::{Answer, Client};

/// A stream ends with its checksum.
const CHECKSUM: usize = 32;

impl Client {
    /// Hands a branch's stream to `sink` in order. The answer has the manifest, and no data.
    pub async fn export_branch(
        &self,
        id: &str,
        export: ExportBranch,
        mut sink: impl FnMut(Bytes) -> Result<()>,
    ) -> Result<Answer<ExportResult>> {
        let mut first = None;
        let take = |mut page: Answer<ExportResult>| {
            let data = std::mem::take(&mut page.result.data);
            first.get_or_insert(page);
            sink(data)
        };
        self.pages(id, export, take).await?;
        Ok(first.expect("an answer has a first page"))
    }

    /// Makes a branch of the stream that `source` gives, which takes the place of `import.checksum`.
    pub async fn import_branch(
        &self,
        id: &str,
        import: ImportBranch,
        source: impl AsyncRead + Unpin,
    ) -> Result<Answer<ImportResult>> {
        let stream = OpenStream { client: self, name: import.name.clone() };
        // A chunk makes no branch, so a failure here has no effect.
        let checksum = stream.send(source).await.map_err(|error| error.with_effect(Effect::None))?;
        self.call_as(id, ImportBranch { checksum, ..import }).await
    }
}

/// Has the host drop its stream when this is dropped, since an import that is never sent does not use it up.
struct OpenStream<'a> {
    client: &'a Client,
    name: String,
}

impl OpenStream<'_> {
    /// Returns the stream's last bytes.
    async fn send(&self, mut source: impl AsyncRead + Unpin) -> Result<Bytes> {
        let (mut offset, mut last, mut in_flight) = (0, Vec::new(), VecDeque::new());
        loop {
            let mut chunk = BytesMut::new();
            fill(&mut source, &mut chunk).await?;
            if offset == 0 && chunk.is_empty() {
                return Err(Error::invalid("the stream is empty", "See why `branch export` wrote nothing."));
            }
            let (length, ended) = (chunk.len(), chunk.len() < MAX_PAYLOAD);
            last.extend(&chunk[length.saturating_sub(CHECKSUM)..]);
            last.drain(..last.len().saturating_sub(CHECKSUM));
            in_flight.push_back(self.client.call(ImportChunk {
                name: self.name.clone(),
                offset,
                data: chunk.freeze(),
            }));
            offset += length as u64;
            while in_flight.len() > if ended { 0 } else { WINDOW }
                && let Some(sent) = in_flight.pop_front()
            {
                sent.await?;
            }
            if ended {
                return Ok(last.into());
            }
        }
    }
}

impl Drop for OpenStream<'_> {
    fn drop(&mut self) {
        drop(self.client.call(ImportChunk { name: self.name.clone(), ..ImportChunk::default() }));
    }
}
