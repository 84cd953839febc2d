//! The tool that shows what has changed.

use execd_client::find::Paged;
use execd_client::show;
use execd_proto::{self as proto, BranchDiff, BranchState, RepoDiff, RepoStatus, Result, fresh_id};
use rmcp::model::CallToolResponse;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::budget::{self, Page};
use crate::tool::{Call, Impact, Tool};

/// Show what has changed: the work that is held for the person's review if there is a review branch, and otherwise
/// what git has not committed.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Changes {
    /// Show the diff instead of a list of paths.
    diff: bool,
    /// Limit the diff to these files and directories.
    paths: Vec<String>,
    /// Where to go on from, as an answer that was cut says.
    offset: Option<u64>,
}

impl Tool for Changes {
    const NAME: &str = "changes";
    const IMPACT: Impact = Impact::Reads;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        let (session, mut page) = (&call.session, Page::new(self.offset.unwrap_or(0), call.budget()));
        let paths = self.paths.iter().map(|path| call.path(path)).collect();
        let Some(name) = session.config.branch.clone() else {
            let status = call.client.all(RepoStatus::default()).await?;
            if self.diff {
                let from = if status.head.is_empty() { String::new() } else { "HEAD".into() };
                let action = RepoDiff { staged: from.is_empty(), from, paths, ..RepoDiff::default() };
                let patches = |page: proto::RepoDiffResult| {
                    page.files.iter().flat_map(|it| it.patch.to_vec()).collect()
                };
                return diff(call, action, self.offset, "No tracked file has changed.", patches).await;
            }
            status.entries.iter().for_each(|entry| page.add(&show::status(entry)));
            return call.say(page.finish("Nothing has changed since the last commit."));
        };
        if let Some(decided) = session.show(&name).await?.filter(|branch| branch.state() != BranchState::Open)
        {
            return call
                .say(format!("Nothing is held: the person has {} the branch.", decided.state().name()));
        }
        if self.diff {
            let action = BranchDiff { name, paths, ..BranchDiff::default() };
            return diff(call, action, self.offset, "No changes.", |page| page.patch.into()).await;
        }
        let changes = call.client.all(proto::Changes { name, summary: true, ..Default::default() }).await?;
        show::changes(&changes).lines().for_each(|line| page.add(line));
        show::warning_lines(&changes).iter().for_each(|line| page.add(line));
        call.say(page.finish("No changes."))
    }
}

/// A patch of any length: its head and tail, or with an offset what follows that.
async fn diff<C: Paged>(
    call: &Call,
    action: C,
    offset: Option<u64>,
    nothing: &str,
    bytes: impl Fn(C::Result) -> Vec<u8>,
) -> Result<CallToolResponse> {
    let (budget, from) = (call.budget(), offset.unwrap_or(0));
    let (mut head, mut tail, mut length) = (Vec::new(), Vec::new(), 0);
    let keep_ends = |page: execd_client::Answer<C::Result>| {
        let page = bytes(page.result);
        let wanted = page.get(from.saturating_sub(length) as usize..).unwrap_or_default();
        head.extend(wanted.iter().take(budget - head.len()));
        length += page.len() as u64;
        tail.extend(page);
        tail.drain(..tail.len().saturating_sub(budget));
        Ok(())
    };
    call.client.pages(&fresh_id(), action, keep_ends).await?;
    let (first, last) = budget::ends(from..length, budget);
    let (head, tail) = match offset {
        _ if length == 0 => return call.say(nothing),
        _ if last.is_empty() => return call.say(String::from_utf8_lossy(&head)),
        Some(_) => (&head[..], &[][..]),
        None => (&head[..first.end as usize], budget::whole_tail(&tail[tail.len() - last.count()..])),
    };
    let head = budget::whole_head(head);
    let next = from + head.len() as u64;
    call.say(format!(
        "{}[{} bytes left out. Name paths, or go on with offset {next}.]\n{}",
        budget::line(&String::from_utf8_lossy(head)),
        length - tail.len() as u64 - next,
        String::from_utf8_lossy(tail)
    ))
}
