//! The tool that shows what has changed.

use execd_client::find::Paged;
use execd_client::{Answer, show};
use execd_proto::{
    self as proto, BranchDiff, BranchDiffResult, BranchState, RepoDiff, RepoDiffResult, RepoStatus, Result,
    fresh_id,
};
use rmcp::model::CallToolResponse;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::budget::{self, Page};
use crate::tool::{Call, Impact, Tool};

const NARROW: &str = "Name paths";

/// Show what has changed: the work that is held for the person's review if there is a review branch, and otherwise
/// what git has not committed.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Changes {
    /// Show the diff instead of a list of paths.
    diff: bool,
    /// Count each file's added and removed lines instead.
    stat: bool,
    /// Limit the diff to these files and directories.
    paths: Vec<String>,
    /// Where to go on from, as an answer that was cut says.
    offset: Option<u64>,
}

impl Tool for Changes {
    const NAME: &str = "changes";
    const IMPACT: Impact = Impact::Reads;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        let text = match call.session.config.branch.clone() {
            Some(name) => self.held(call, name).await?,
            None => self.uncommitted(call).await?,
        };
        call.say(text)
    }
}

impl Changes {
    async fn held(self, call: &Call, name: String) -> Result<String> {
        if let Some(decided) = call.session.show(&name).await?.filter(|it| it.state() != BranchState::Open) {
            return Ok(format!("Nothing is held: the person has {} the branch.", decided.state().name()));
        }
        if self.diff || self.stat {
            let action =
                BranchDiff { name, paths: self.paths(call), stat_only: self.stat, ..BranchDiff::default() };
            return patch(call, action, self.offset, NARROW).await;
        }
        let changes = call.client.all(proto::Changes { name, summary: true, ..Default::default() }).await?;
        let mut page = Page::new(self.offset.unwrap_or(0), call.budget());
        show::changes(&changes).lines().for_each(|line| page.add(line));
        show::warning_lines(&changes).iter().for_each(|line| page.add(line));
        Ok(page.finish("No changes."))
    }

    async fn uncommitted(self, call: &Call) -> Result<String> {
        let status = call.client.all(RepoStatus::default()).await?;
        if !self.diff && !self.stat {
            let mut page = Page::new(self.offset.unwrap_or(0), call.budget());
            status.entries.iter().for_each(|entry| page.add(&show::status(entry)));
            return Ok(page.finish("Nothing has changed since the last commit."));
        }
        // Before the first commit there is no HEAD to compare with.
        let (staged, paths) = (status.head.is_empty(), self.paths(call));
        let from = if staged { "" } else { "HEAD" }.into();
        let action = RepoDiff { staged, from, paths, stat_only: self.stat, ..RepoDiff::default() };
        let mut text = Ends::new(self.offset, call.budget());
        if self.stat {
            text.push(show::stats(&call.client.all(action).await?.files).as_bytes());
        } else {
            let each = |page: Answer<RepoDiffResult>| {
                page.result.files.iter().for_each(|it| text.push(&it.patch));
                Ok(())
            };
            call.client.pages(&fresh_id(), action, each).await?;
        }
        Ok(text.finish("No tracked file has changed.", NARROW))
    }

    fn paths(&self, call: &Call) -> Vec<String> {
        self.paths.iter().map(|path| call.path(path)).collect()
    }
}

/// A branch's or a step's diff, and what that leaves out. `narrow` tells how to ask for less.
pub async fn patch(
    call: &Call,
    diff: impl Paged<Result = BranchDiffResult>,
    offset: Option<u64>,
    narrow: &str,
) -> Result<String> {
    let (mut text, mut files, mut left_out) = (Ends::new(offset, call.budget()), vec![], vec![]);
    let each = |page: Answer<BranchDiffResult>| {
        text.push(&page.result.patch);
        files.extend(page.result.files);
        left_out.extend(page.result.left_out);
        Ok(())
    };
    call.client.pages(&fresh_id(), diff, each).await?;
    text.push((show::stats(&files) + &show::left_out(&left_out)).as_bytes());
    Ok(text.finish("No changes.", narrow))
}

/// What is kept of a patch of any length: its head and tail, or with an offset what follows that.
struct Ends {
    offset: Option<u64>,
    budget: usize,
    head: Vec<u8>,
    tail: Vec<u8>,
    length: u64,
}

impl Ends {
    fn new(offset: Option<u64>, budget: usize) -> Self {
        Self { offset, budget, head: Vec::new(), tail: Vec::new(), length: 0 }
    }

    fn push(&mut self, bytes: &[u8]) {
        let skipped = self.offset.unwrap_or(0).saturating_sub(self.length) as usize;
        self.head.extend(bytes.iter().skip(skipped).take(self.budget - self.head.len()));
        self.length += bytes.len() as u64;
        self.tail.extend(bytes);
        self.tail.drain(..self.tail.len().saturating_sub(self.budget));
    }

    fn finish(self, nothing: &str, narrow: &str) -> String {
        let Self { offset, budget, head, tail, length } = self;
        let from = offset.unwrap_or(0);
        let (first, last) = budget::ends(from..length, budget);
        let (head, tail) = match offset {
            _ if length == 0 => return nothing.into(),
            _ if last.is_empty() => return String::from_utf8_lossy(&head).into(),
            Some(_) => (&head[..], &[][..]),
            None => (&head[..first.end as usize], budget::whole_tail(&tail[tail.len() - last.count()..])),
        };
        let head = budget::whole_head(head);
        let next = from + head.len() as u64;
        format!(
            "{}[{} bytes left out. {narrow}, or go on with offset {next}.]\n{}",
            budget::line(&String::from_utf8_lossy(head)),
            length - tail.len() as u64 - next,
            String::from_utf8_lossy(tail)
        )
    }
}
