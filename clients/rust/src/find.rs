//! Listings, searches and views of the repository, of any length; and watches.

use bytes::Bytes;
use execd_proto::*;

use crate::{Answer, Client};

/// An action whose answer comes in pages.
pub trait Paged: Call + Clone {
    /// Asks for the page at `cursor`.
    fn set_cursor(&mut self, cursor: Bytes);

    /// Takes the cursor out of a page. It is empty on the last.
    fn take_cursor(page: &mut Self::Result) -> Bytes;

    /// Adds a page to those before it.
    fn append(whole: &mut Self::Result, page: Self::Result);
}

/// The schema has cursors of both types.
trait Cursor {
    fn from_bytes(bytes: Bytes) -> Self;
}

impl Cursor for Bytes {
    fn from_bytes(bytes: Bytes) -> Self {
        bytes
    }
}

impl Cursor for String {
    fn from_bytes(bytes: Bytes) -> Self {
        String::from_utf8_lossy(&bytes).into()
    }
}

macro_rules! paged {
    ($($action:ident, |$whole:ident, $page:ident| $append:block)*) => {$(
        impl Paged for $action {
            fn set_cursor(&mut self, cursor: Bytes) {
                self.cursor = Cursor::from_bytes(cursor);
            }

            fn take_cursor(page: &mut Self::Result) -> Bytes {
                std::mem::take(&mut page.cursor).into()
            }

            fn append($whole: &mut Self::Result, $page: Self::Result) $append
        }
    )*};
}

paged! {
    List, |whole, page| {
        whole.entries.extend(page.entries);
        add_skipped(&mut whole.skipped, page.skipped);
    }
    Search, |whole, page| {
        for file in page.files {
            match whole.files.last_mut() {
                Some(last) if last.path == file.path => last.lines.extend(file.lines),
                _ => whole.files.push(file),
            }
        }
        add_skipped(&mut whole.skipped, page.skipped);
    }
    RepoStatus, |whole, page| {
        whole.entries.extend(page.entries);
    }
    RepoDiff, |whole, page| {
        for file in page.files {
            match whole.files.last_mut() {
                Some(last) if file.continued => extend(&mut last.patch, &file.patch),
                _ => whole.files.push(file),
            }
        }
    }
    RepoLog, |whole, page| {
        whole.commits.extend(page.commits);
    }
    ListWorkspaces, |whole, page| {
        whole.workspaces.extend(page.workspaces);
    }
    ListImages, |whole, page| {
        whole.images.extend(page.images);
    }
    ListBranches, |whole, page| {
        whole.branches.extend(page.branches);
    }
    // The first page's digest stays, so a commit that is bound to it fails if the pages disagree.
    Changes, |whole, page| {
        whole.changes.extend(page.changes);
    }
    ExportBranch, |whole, page| {
        extend(&mut whole.data, &page.data);
    }
    BranchDiff, |whole, page| {
        append_diff(whole, page);
    }
    StepDiff, |whole, page| {
        append_diff(whole, page);
    }
}

fn append_diff(whole: &mut BranchDiffResult, page: BranchDiffResult) {
    extend(&mut whole.patch, &page.patch);
    whole.files.extend(page.files);
    whole.left_out.extend(page.left_out);
}

fn extend(bytes: &mut Bytes, more: &[u8]) {
    let mut all = Vec::from(std::mem::take(bytes));
    all.extend_from_slice(more);
    *bytes = all.into();
}

/// Adds one page's counts of skipped paths to a total, for a caller of [`Client::pages`].
pub fn add_skipped(total: &mut Vec<Skipped>, page: Vec<Skipped>) {
    for skipped in page {
        match total.binary_search_by_key(&skipped.reason, |it| it.reason) {
            Ok(at) => total[at].count = total[at].count.saturating_add(skipped.count),
            Err(at) => total.insert(at, skipped),
        }
    }
}

impl Client {
    /// Gives each page to `each` while the next is on its way. The first is asked for under `id`.
    pub async fn pages<C: Paged>(
        &self,
        id: &str,
        mut action: C,
        mut each: impl FnMut(Answer<C::Result>) -> Result<()>,
    ) -> Result<()> {
        let mut asked = Some(self.call_as(id, action.clone()));
        while let Some(answer) = asked.take() {
            let mut answer = answer.await?;
            let cursor = C::take_cursor(&mut answer.result);
            if !cursor.is_empty() {
                action.set_cursor(cursor);
                asked = Some(self.call_as(&fresh_id(), action.clone()));
            }
            each(answer)?;
        }
        Ok(())
    }

    /// All the pages of an answer as one.
    pub async fn all<C: Paged>(&self, action: C) -> Result<C::Result> {
        Ok(self.all_as(&fresh_id(), action).await?.result)
    }

    /// All the pages of an answer as one, the first asked for under `id`.
    pub async fn all_as<C: Paged>(&self, id: &str, action: C) -> Result<Answer<C::Result>> {
        let mut whole: Option<Answer<C::Result>> = None;
        let gather = |page: Answer<C::Result>| {
            match &mut whole {
                Some(whole) => C::append(&mut whole.result, page.result),
                None => whole = Some(page),
            }
            Ok(())
        };
        self.pages(id, action, gather).await?;
        Ok(whole.expect("an answer has a first page"))
    }

    /// Starts a watch. Every change made after this returns is reported, or reported as lost.
    pub async fn watch(&self, watch: Watch) -> Result<Watcher> {
        let started = self.call(Watch { wait_ms: 0, ..watch.clone() }).await?;
        let request = Watch { cursor: started.cursor.clone(), wait_ms: u32::MAX, ..watch };
        Ok(Watcher { client: self.clone(), request, started })
    }
}

/// A running watch. It ends by itself some time after it was last asked.
pub struct Watcher {
    client: Client,
    request: Watch,
    /// The first reply, which says what cannot be watched.
    pub started: WatchResult,
}

impl Watcher {
    /// Waits for news, however long that takes. Dropping the future loses none.
    pub async fn next(&mut self) -> Result<Answer<WatchResult>> {
        loop {
            let answer = self.client.call_as(&fresh_id(), self.request.clone()).await?;
            let news = &answer.result;
            self.request.cursor = news.cursor.clone();
            if news.lost || !news.changes.is_empty() || !news.skipped.is_empty() {
                return Ok(answer);
            }
        }
    }
}
