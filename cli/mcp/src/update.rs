//! The tool that merges the person's changes into the branch.

use execd_client::branch::updated_lines;
use execd_client::show::count;
use execd_proto::{Result, UpdateBranch};
use rmcp::model::CallToolResponse;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::tool::{Call, Impact, Tool};

/// Merge the person's latest changes to the project into your review branch. Use it when an answer says that the branch
/// is behind. If you both changed the same lines, nothing is merged unless you ask for markers.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Update {
    /// Leave conflict markers in the files, for you to resolve.
    markers: bool,
}

impl Tool for Update {
    const NAME: &str = "update";
    const IMPACT: Impact = Impact::Alters;
    const STARTS_WORK: bool = false;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        let name = call.client.branch();
        if name.is_empty() {
            return call.say("Nothing is held on a branch, so you see the project as it is.");
        }
        let updated = call.client.call(UpdateBranch { name: name.into(), markers: self.markers }).await?;
        let lines = updated_lines(&updated).join("\n");
        call.say(format!("Updated {}.\n{lines}", count(updated.updated, "path")))
    }
}
