//! The tools that list the agent's steps, name a state and go back to one.

use std::collections::HashSet;
use std::time::Duration;

use execd_client::{Client, show};
use execd_proto::{self as proto, ChangeList, Code, Error, Result, StepDiff};
use rmcp::model::CallToolResponse;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};

use crate::budget::{self, Page};
use crate::changes::patch;
use crate::tool::{Call, Impact, Tool, advised};

/// How long a command's answer waits to learn what the command changed, if the call has that much time left.
const CAPTURE_WAIT: Duration = Duration::from_secs(20);
/// That wait ends this long into a call at the latest, which leaves time to answer.
const LATEST: Duration = Duration::from_secs(50);
/// How many of those changes it names.
const NAMED: usize = 8;
/// The most bytes for them, and for what a history does not cover.
const NOTE: usize = 1000;

/// List the steps that changed files, newest first, each with its id, or show one step's diff. Steps "by the owner"
/// are the person's own edits.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct History {
    /// Show this step's diff instead: a step's id or a checkpoint's name.
    point: String,
    /// With `point`, count each file's added and removed lines instead.
    stat: bool,
    /// Where to go on from, as an answer that was cut says.
    offset: Option<u64>,
}

impl Tool for History {
    const NAME: &str = "history";
    const IMPACT: Impact = Impact::Reads;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        if call.session.config.branch.is_some() && call.client.branch().is_empty() {
            return call
                .say("No steps: the person has decided the branch, and your next change starts another.");
        }
        if !self.point.is_empty() {
            let diff = StepDiff { point: self.point, stat_only: self.stat, ..StepDiff::default() };
            return call.say(patch(call, diff, self.offset, "Ask for `stat`").await.map_err(if_off)?);
        }
        let mut page = Page::new(self.offset.unwrap_or(0), call.budget());
        let (mut cursor, mut not_covered) = (String::new(), Vec::new());
        loop {
            let asked = call.client.call(proto::History { cursor, ..Default::default() });
            let history = asked.await.map_err(if_off)?;
            history.steps.iter().for_each(|step| page.add(&show::step(step)));
            not_covered.extend(show::not_covered_lines(&history));
            cursor = history.cursor;
            if page.is_full || cursor.is_empty() {
                return call
                    .say(page.finish("No steps yet.") + &budget::clamp(&not_covered.join("\n"), NOTE));
            }
        }
    }
}

/// Name the present state of the files, so that `rewind` can return to it however many steps follow.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Checkpoint {
    /// Letters, digits, `.`, `_` and `-`. By default, the next of c1, c2 and so on.
    name: String,
}

impl Tool for Checkpoint {
    const NAME: &str = "checkpoint";
    const IMPACT: Impact = Impact::Adds;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        let step = call.client.checkpoint(&self.name).await.map_err(if_off)?;
        call.say(format!("Made the checkpoint {}.", proto::text::show_line(&step.checkpoint)))
    }
}

/// Take back all that your edits and commands did to files since a point, git's state included, whole or not at all.
/// The person's own edits stay, commands go on running, and nothing that went over the network is taken back.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rewind {
    /// A checkpoint's name, or a step's id for the state after that step.
    point: String,
    /// Take that step back too.
    #[serde(default)]
    before: bool,
    /// Say what would be done, and change nothing.
    #[serde(default)]
    dry_run: bool,
}

impl Tool for Rewind {
    const NAME: &str = "rewind";
    const IMPACT: Impact = Impact::Alters;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        let Self { point, before, dry_run } = self;
        let (id, rewind) = (proto::fresh_id(), proto::Rewind { point, before, dry_run, force: false });
        let result =
            call.client.call_as(&id, rewind.clone()).await.map_err(if_off).map_err(if_conflict)?.result;
        let changes = result.changes.clone().unwrap_or_default();
        let lines = [show::change_lines(&changes), show::rewind_notes(&result)].concat().join("\n");
        let mut text = budget::line(&budget::clamp(&lines, call.budget())) + &show::rewound(&rewind, &result);
        if !dry_run && changes.total > 0 {
            text += &format!("\n[To take this back, call rewind {{\"point\": \"{id}\", \"before\": true}}.]");
        }
        call.say(text)
    }
}

/// Replaces the advice to turn history on, which a model cannot follow.
fn if_off(error: Error) -> Error {
    advised(error, Code::Unsupported, "Go on without history; only the person can turn it on.")
}

/// The same for the advice to force a rewind.
fn if_conflict(error: Error) -> Error {
    let next = "Take your changes back with `edit` instead, choose a later point, or ask the person.";
    advised(error, Code::Conflict, next)
}

/// A line that says what an ended command changed. There is none if it changed nothing, or history cannot tell.
pub async fn changed_by(call: &Call, client: &Client, id: &str) -> Option<String> {
    let asked = client.call(proto::History { point: id.into(), ..Default::default() });
    let deadline = (Instant::now() + CAPTURE_WAIT).min(call.started + LATEST);
    let steps = timeout_at(deadline, asked).await.ok()?.ok()?.steps;
    // A command that overlapped other actions has several steps.
    let (mut all, mut seen) = (ChangeList::default(), HashSet::new());
    for changes in steps.iter().filter_map(|step| step.changes.as_ref()) {
        all.entries.extend(changes.entries.iter().filter(|it| seen.insert(&it.path)).cloned());
        all.more = all.more.saturating_add(changes.more);
    }
    let changed = Some(show::briefly(&all, NAMED)).filter(|it| !it.is_empty())?;
    Some(format!("[Step {} changed: {}]\n", show::step_id(steps.first()?), budget::clamp(&changed, NOTE)))
}
