//! The tool that asks for more than the policy gives. The request is made in the agent role.

use std::path::Path;
use std::time::Duration;

use execd_client::Client;
use execd_client::grant::not_refused;
use execd_proto::text::show_line;
use execd_proto::{Error, Grant, GrantState, GrantTerm, Policy, RequestGrant, Result, ShowGrant, fresh_id};
use rmcp::model::{CallToolResponse, ClientResult};
use rmcp::model::{InputRequest, InputRequiredResult, ProtocolVersion, ServerRequest};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tokio::time::{sleep, timeout_at};

use crate::operator::{ALLOW, listed};
use crate::tool::{Call, Impact, LONGEST_WAIT, Tool};

const PROGRESS_EVERY: Duration = Duration::from_secs(5);

/// Ask the person to let commands reach something outside the sandbox. Ask for the least that will do, and for all
/// of it at once. If they say no, do not ask again or look for a way around.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RequestAccess {
    /// Why you need it, in one sentence for the person.
    why: String,
    /// Absolute paths to read.
    read: Vec<String>,
    /// Absolute paths to read and write, also the project's own settings for agents and editors.
    write: Vec<String>,
    /// Servers to connect to, as `host` or `host:port`.
    net: Vec<String>,
    /// TCP ports of the machine's own localhost.
    ports: Vec<u16>,
    /// Absolute paths of Unix sockets.
    sockets: Vec<String>,
    /// Names of variables that hold a token, such as GITHUB_TOKEN. Say in `why` which server it is for. Commands get a
    /// placeholder, which works there.
    secrets: Vec<String>,
    /// Instead of asking anew, wait for the answer to this earlier request.
    request: String,
}

impl Tool for RequestAccess {
    const NAME: &str = "request_access";
    const IMPACT: Impact = Impact::Asks;

    async fn run(self, call: &Call) -> Result<CallToolResponse> {
        let (agent, operator) = (&call.session.config.client, &call.session.operator);
        // Codex declines each form by itself when it is told never to ask, and that is not the person's no.
        let declines_unasked = call.request.client_info().is_some_and(|it| it.name.starts_with("codex"));
        if let Some(token) = &call.params.request_state {
            let unknown = || Error::invalid("that question is not open", "Call request_access again.");
            let request = operator.redeem(token).ok_or_else(unknown)?;
            let answer = call.params.input_responses.as_ref().and_then(|answers| answers.get(ALLOW));
            if let Some(answer) = answer.and_then(|answer| serde_json::from_value(answer.clone()).ok()) {
                operator.submit(&request, &answer, declines_unasked).await;
            }
            return report(call, &request, Duration::ZERO).await;
        }
        if !self.request.is_empty() {
            return report(call, &self.request, LONGEST_WAIT).await;
        }
        let grant = self.make(agent).await?;
        let request = grant.request.clone();
        let forms = call.request.client_capabilities().and_then(|it| it.elicitation);
        let has_forms = forms.is_some_and(|modes| modes.form.is_some() || modes.url.is_none());
        // A secret's destination and value come from the person's own terminal.
        let has_secrets = grant.asked.as_ref().is_some_and(|it| !it.secrets.is_empty());
        if grant.state() != GrantState::Pending || !has_forms || has_secrets {
            return report(call, &request, Duration::ZERO).await;
        }
        let Ok(question) = operator.question(&request).await else {
            return report(call, &request, Duration::ZERO).await;
        };
        // From this version on a server sends no requests: the client asks, and calls the tool again.
        let version = call.request.protocol_version();
        if version.is_some_and(|it| it.as_str() >= ProtocolVersion::V_2026_07_28.as_str()) {
            let questions = [(ALLOW.into(), InputRequest::Elicitation(question))].into();
            return Ok(InputRequiredResult::new(Some(questions), Some(operator.remember(request))).into());
        }
        // In a task of its own, since the person may answer after this call has timed out.
        let (session, peer, asked) = (call.session.clone(), call.request.peer.clone(), request.clone());
        let asking = tokio::spawn(async move {
            let answer = peer.send_request(ServerRequest::ElicitRequest(question)).await;
            if let Ok(ClientResult::ElicitResult(answer)) = answer {
                session.operator.submit(&asked, &answer, declines_unasked).await;
            }
        });
        tokio::select! {
            _ = asking => report(call, &request, Duration::ZERO).await,
            concluded = report(call, &request, LONGEST_WAIT) => concluded,
        }
    }
}

impl RequestAccess {
    async fn make(self, agent: &Client) -> Result<Grant> {
        let Self { why, read: allow_read, write: allow_write, net: allow_net, .. } = self;
        if why.trim().is_empty() {
            return Err(Error::invalid("the request gives no reason", "Say in `why` what you need it for."));
        }
        let (allow_port, allow_socket) = (self.ports.into_iter().map(u32::from).collect(), self.sockets);
        let mut wanted =
            Policy { allow_read, allow_write, allow_net, secrets: self.secrets, ..Policy::default() };
        (wanted.allow_port, wanted.allow_socket) = (allow_port, allow_socket);
        let request = RequestGrant { wanted: Some(wanted), why, detach: true, ..RequestGrant::default() };
        // The id is short, since a person may have to type it.
        Ok(agent.call_as(&format!("ask-{}", &fresh_id()[..10]), request).await?.result)
    }
}

/// Tells the model how a request stands, after waiting until the call is `timeout` old for it to be answered.
async fn report(call: &Call, request: &str, timeout: Duration) -> Result<CallToolResponse> {
    let config = &call.session.config;
    let show = |wait| config.client.call(ShowGrant { request: request.into(), wait });
    let mut grant = show(false).await?;
    if grant.state() == GrantState::Pending && !timeout.is_zero() {
        let reporting = async {
            loop {
                call.progress(format!("waiting for `{} grant allow {request}`", config.invocation)).await;
                sleep(PROGRESS_EVERY).await;
            }
        };
        tokio::select! {
            answered = timeout_at(call.started + timeout, show(true)) => grant = answered.unwrap_or(Ok(grant))?,
            () = reporting => {}
        }
    }
    let grant = not_refused(grant)?;
    let note =
        if grant.note.is_empty() { String::new() } else { format!("\nThey say: {}", show_line(&grant.note)) };
    let binding = grant.asked.as_ref().map(Policy::binding_flags).unwrap_or_default();
    let term = if grant.term() == GrantTerm::Command { "your next command" } else { "commands" };
    call.say(match grant.state() {
        GrantState::Pending => format!(
            "Not answered yet. Tell the person to run `{0} grant allow {request}{binding}` or `{0} grant deny {request}`. \
             Then wait for the answer with request_access {1}.",
            config.invocation,
            json!({ "request": request })
        ),
        GrantState::Covered => "Commands have all of that already.".into(),
        _ => format!("The person allowed {term} to:\n{}{note}", listed(&grant.granted.unwrap_or_default())),
    })
}

/// The call that asks for `wanted`.
pub fn how_to_ask(wanted: &Policy) -> String {
    let mut arguments = serde_json::Map::new();
    let Policy { allow_read, allow_write, allow_net, allow_port, allow_socket, .. } = wanted;
    let lists =
        [json!(allow_read), json!(allow_write), json!(allow_net), json!(allow_port), json!(allow_socket)];
    for (name, list) in ["read", "write", "net", "ports", "sockets"].into_iter().zip(lists) {
        arguments.extend((list != json!([])).then(|| (name.into(), list)));
    }
    format!("If you need it, call request_access with {} and a `why`.", json!(arguments))
}

/// If an error refuses a change to a project setting, its `next` becomes the request_access call for that.
pub fn of_setting(error: Error, root: &Path) -> Error {
    let Some(setting) = error.details.get("setting") else { return error };
    let allow_write = vec![execd_proto::path::to_wire(root.join(setting))];
    Error { next: how_to_ask(&Policy { allow_write, ..Policy::default() }), ..error }
}
