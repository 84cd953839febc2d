//! Putting a request for access to the person.
//!
//! An operator's connection exists only for that and to carry their answer. Nothing that it learns reaches the model.

use std::collections::HashMap;
use std::io::Write;
use std::sync::Mutex;

use execd_client::Route;
use execd_proto::text::{show_line, show_path};
use execd_proto::{Error, Policy, Result, ShowGrant, fresh_id};
use rmcp::model::{ElicitRequest, ElicitResult, ElicitationAction};
use serde_json::json;

use crate::lock;

/// The key of the question in `input_requests`, and of the form's one field.
pub const ALLOW: &str = "allow";
/// A host lets fewer requests than this be pending.
const MAX_OPEN_QUESTIONS: usize = 256;

/// The person behind the MCP client, who is the workspace's operator.
pub struct Operator {
    route: Route,
    workspace: String,
    /// The requests that the client is putting to them, by a token that only the client was given.
    questions: Mutex<HashMap<String, String>>,
}

impl Operator {
    pub fn new(route: Route, workspace: String) -> Self {
        Self { route, workspace, questions: Mutex::default() }
    }

    /// The request that [`Self::remember`] gave this token for. A token works once.
    pub fn redeem(&self, token: &str) -> Option<String> {
        lock(&self.questions).remove(token)
    }

    pub fn remember(&self, request: String) -> String {
        let (token, mut questions) = (fresh_id(), lock(&self.questions));
        if questions.len() == MAX_OPEN_QUESTIONS {
            questions.clear();
        }
        questions.insert(token.clone(), request);
        token
    }

    /// The form for a request. It names what a yes would give, with symlinks resolved, and not what was typed.
    pub async fn question(&self, request: &str) -> Result<ElicitRequest> {
        let operator = self.route.connect().await?.in_workspace(&self.workspace, "");
        let grant = operator.call(ShowGrant { request: request.into(), wait: false }).await?;
        let message = format!(
            "The agent asks that its commands may:\n{}\n\nIts reason, unchecked: {}",
            listed(&grant.resolved.unwrap_or_default()),
            show_line(&grant.why)
        );
        // Some clients accept a form without fields by themselves.
        let field = json!({ "type": "boolean", "title": "Allow this", "default": false });
        let form = json!({ "type": "object", "properties": { ALLOW: field }, "required": [ALLOW] });
        let params = json!({ "mode": "form", "message": message, "requestedSchema": form });
        Ok(ElicitRequest::new(serde_json::from_value(params).map_err(Error::internal)?))
    }

    /// Gives the host the person's answer. If there is none, or it cannot be given, the request stays pending.
    pub async fn submit(&self, request: &str, answer: &ElicitResult, declines_unasked: bool) {
        let allows = match answer.action {
            ElicitationAction::Accept => answer.content.as_ref().and_then(|form| form.get(ALLOW)?.as_bool()),
            ElicitationAction::Decline if !declines_unasked => Some(false),
            _ => None,
        };
        let Some(allows) = allows else { return };
        let submitted =
            async { self.route.connect().await?.answer_grant(&self.workspace, request, allows).await };
        if let Err(error) = submitted.await {
            let _ = writeln!(std::io::stderr(), "{}", show_line(&error.to_string()));
        }
    }
}

/// One line for each thing in a grant.
pub fn listed(policy: &Policy) -> String {
    let paths = [
        ("read", &policy.allow_read),
        ("read and write", &policy.allow_write),
        ("connect to", &policy.allow_net),
        ("use the socket", &policy.allow_socket),
        ("use the secret", &policy.secrets),
    ];
    let paths =
        paths.iter().flat_map(|(what, all)| all.iter().map(move |it| format!("- {what} {}", show_path(it))));
    let ports = policy.allow_port.iter().map(|port| format!("- connect to port {port} of this machine"));
    paths.chain(ports).collect::<Vec<_>>().join("\n")
}
