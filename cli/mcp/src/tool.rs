//! What all tools share: a schema made from their arguments, a time limit, cancellation, and errors for a model.

use std::sync::Arc;
use std::time::Duration;

use execd_client::{Client, branch};
use execd_proto::{Code, Effect, Error, Result, Retry, text};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rmcp::RoleServer;
use rmcp::model::{CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, JsonObject};
use rmcp::model::{ProgressNotificationParam, ToolAnnotations};
use rmcp::service::RequestContext;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, timeout, timeout_at};

use crate::session::Session;
use crate::{access, arguments, budget};

/// The longest that a tool waits for a command or a person. Clients usually give up on a call after 60 s.
pub const LONGEST_WAIT: Duration = Duration::from_secs(45);
/// When a call is answered, whatever holds it up.
const LIMIT: Duration = Duration::from_secs(55);
/// How long an answer waits to learn what has become of the branch. If that takes longer, the next answer tells.
const LAST_LOOK: Duration = Duration::from_secs(1);
/// Room beyond the budget for the lines that say what was cut and what to do next.
const NOTES: usize = 4096;

/// A tool's arguments. The type's comment and those of its fields are what the model reads.
pub trait Tool: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &str;
    const IMPACT: Impact;
    /// It needs an open branch to hold what it does.
    const STARTS_WORK: bool = !matches!(Self::IMPACT, Impact::Reads | Impact::Asks);

    fn run(self, call: &Call) -> impl Future<Output = Result<CallToolResponse>> + Send;
}

/// The most that a tool can do.
#[derive(Clone, Copy, PartialEq)]
pub enum Impact {
    Reads,
    /// It changes nothing unless a person agrees.
    Asks,
    /// It destroys nothing.
    Adds,
    /// It may destroy something, but no more if repeated.
    Replaces,
    Alters,
    /// It runs code, which reaches whatever servers were allowed.
    Runs,
}

/// One call of a tool.
pub struct Call {
    pub session: Arc<Session>,
    /// In the agent role, and in the branch if there is one.
    pub client: Client,
    pub params: CallToolRequestParams,
    pub request: RequestContext<RoleServer>,
    pub started: Instant,
}

impl Call {
    pub fn budget(&self) -> usize {
        self.session.config.budget
    }

    /// A model's path, for a request.
    pub fn path(&self, path: &str) -> String {
        self.client.typed_path(path.as_ref(), &self.session.config.roots)
    }

    /// The client for a path from [`Self::path`]. One that is still absolute means what it does to a command.
    pub fn client_for(&self, path: &str) -> Client {
        self.client.in_cell(is_absolute(path))
    }

    pub fn wants_progress(&self) -> bool {
        self.request.meta.get_progress_token().is_some()
    }

    /// Tells the client how the call is going, in seconds since it began.
    pub async fn progress(&self, message: String) {
        let Some(token) = self.request.meta.get_progress_token() else { return };
        let mut progress = ProgressNotificationParam::new(token, self.started.elapsed().as_secs_f64());
        progress.message = Some(message);
        let _ = self.request.peer.notify_progress(progress).await;
    }

    /// A successful answer. Tools keep to the budget themselves, since only they can say how to get the rest.
    pub fn say(&self, text: impl AsRef<str>) -> Result<CallToolResponse> {
        let text = budget::clamp(text.as_ref().trim_end_matches('\n'), self.budget() + NOTES);
        Ok(CallToolResult::success(vec![ContentBlock::text(format!("{text}{}", behind(&self.client)))])
            .into())
    }
}

pub fn is_absolute(path: &str) -> bool {
    execd_proto::path::from_wire(path).is_some_and(|path| path.is_absolute())
}

/// Gives an error with this code a next move that a model can make.
pub fn advised(error: Error, code: Code, next: &str) -> Error {
    if error.is(code) { Error { next: next.into(), ..error } } else { error }
}

/// A [`Tool`] without its type.
pub struct Entry {
    pub name: &'static str,
    impact: Impact,
    starts_work: bool,
    schema: fn(SchemaGenerator) -> Schema,
    run: for<'a> fn(JsonObject, &'a Call) -> BoxFuture<'a, Result<CallToolResponse>>,
}

pub const fn entry<T: Tool>() -> Entry {
    let (name, impact, starts_work) = (T::NAME, T::IMPACT, T::STARTS_WORK);
    Entry { name, impact, starts_work, schema: SchemaGenerator::into_root_schema_for::<T>, run: run::<T> }
}

fn run<T: Tool>(arguments: JsonObject, call: &Call) -> BoxFuture<'_, Result<CallToolResponse>> {
    let parsed = arguments::parse::<T>(arguments);
    async move { parsed?.run(call).await }.boxed()
}

impl Entry {
    pub fn describe(&self) -> rmcp::model::Tool {
        let settings =
            SchemaSettings::draft2020_12().with(|it| (it.inline_subschemas, it.meta_schema) = (true, None));
        let schema = (self.schema)(settings.with_transform(RecursiveTransform(plain)).into_generator());
        let mut schema = schema.as_object().cloned().unwrap_or_default();
        schema.remove("title");
        let description = schema.remove("description").and_then(|it| it.as_str().map(String::from));
        let hints = ToolAnnotations::new()
            .read_only(self.impact == Impact::Reads)
            .destructive(!matches!(self.impact, Impact::Reads | Impact::Asks | Impact::Adds))
            .idempotent(matches!(self.impact, Impact::Reads | Impact::Replaces))
            .open_world(self.impact == Impact::Runs);
        rmcp::model::Tool::new(self.name, description.unwrap_or_default(), schema).with_annotations(hints)
    }

    pub async fn answer(
        &self,
        session: Arc<Session>,
        mut params: CallToolRequestParams,
        request: RequestContext<RoleServer>,
    ) -> CallToolResponse {
        let (cancelled, started, room) = (request.ct.clone(), Instant::now(), session.config.budget + NOTES);
        let mut used = None;
        let work = async {
            let given = params.arguments.take().unwrap_or_default();
            let arguments = arguments::repaired(given, &self.describe().input_schema);
            let client = used.insert(session.client(self.starts_work).await?).clone();
            let call = Call { session: session.clone(), client, params, request, started };
            let result = (self.run)(arguments, &call).await;
            // The person may have decided while it ran.
            let _ = timeout(LAST_LOOK, session.look()).await;
            result.map_err(|error| match session.config.branch {
                Some(_) => of_branch(error),
                None => access::of_setting(error, session.root()),
            })
        };
        let ended = cancelled.run_until_cancelled(timeout_at(started + LIMIT, work)).await;
        let error = match ended {
            Some(Ok(Ok(response))) => return with_news(response, &session),
            Some(Ok(Err(error))) => error,
            Some(Err(_)) | None => {
                let next = "Look at what it did, if it changes anything, and ask for less at once.";
                let effect = if self.impact == Impact::Reads { Effect::None } else { Effect::Unknown };
                Error::new(Code::Busy, "the call did not finish in time", next).with_effect(effect)
            }
        };
        let text = budget::clamp(&explain(&error, &session.config.invocation), room)
            + &used.as_ref().map(behind).unwrap_or_default();
        let response = CallToolResult::error(vec![ContentBlock::text(text)]).into();
        // Nobody reads the answer to a cancelled call.
        if cancelled.is_cancelled() { response } else { with_news(response, &session) }
    }
}

/// Ends an answer with what the person has done with the branch since the last one.
fn with_news(mut response: CallToolResponse, session: &Session) -> CallToolResponse {
    if let CallToolResponse::Complete(result) = &mut response
        && let Some(news) = session.take_news()
    {
        match result.content.last_mut() {
            Some(ContentBlock::Text(last)) => last.text = budget::line(&last.text) + &news,
            _ => result.content.push(ContentBlock::text(news)),
        }
    }
    response
}

/// A last line for an answer, if the branch lacked some of the person's changes.
fn behind(client: &Client) -> String {
    let line =
        |why| format!("\n[Your branch is behind the project: {}. `update` merges.]", text::show_line(why));
    client.was_behind().map(line).unwrap_or_default()
}

/// Rewords the errors that mean the branch is gone. `stale_workspace` does too here, as `show_branch` just succeeded.
fn of_branch(error: Error) -> Error {
    if !error.is(Code::AlreadySettled) && !error.is(Code::StaleWorkspace) {
        return error;
    }
    let message = "the person has committed or aborted the branch, which ended its commands";
    let next = "See how the project stands now, and do again what is still needed.";
    Error::new(Code::AlreadySettled, message, next).with_effect(error.effect())
}

/// An error as text. A `next` that a model cannot follow, such as to send the same id, is replaced.
fn explain(error: &Error, invocation: &str) -> String {
    let effect = match error.effect() {
        Effect::None => "none",
        Effect::Applied => "applied",
        Effect::Unknown | Effect::Unspecified => "unknown",
    };
    let retry = match error.retry() {
        Retry::Later => "later",
        Retry::AfterChange => "after a change",
        Retry::Never | Retry::Unspecified => "never",
    };
    let is_any = |codes: &[Code]| codes.iter().any(|code| error.is(*code));
    let next = if is_any(&[Code::StaleWorkspace, Code::Destroyed]) {
        "Ask the person to restart this MCP server."
    } else if is_any(&[Code::Disconnected, Code::OutcomeUnknown, Code::IdExpired]) {
        "Look at what it did before you call it again; if nothing answers, tell the person."
    } else if error.is(Code::OutsideWorkspace) {
        &format!("{} Only `run` sees other paths, and request_access adds to those.", error.next)
    } else {
        // The model passes such a command on to the person. One with flags of its own names a workspace already.
        let named =
            |rest: &str| format!("`{} {rest}", if rest.starts_with('-') { "execctl" } else { invocation });
        let mut parts = error.next.split("`execctl ");
        &parts.next().map(String::from).into_iter().chain(parts.map(named)).collect::<String>()
    };
    let sides = branch::sides(error);
    text::show_text(&format!("{error}\n{sides}effect: {effect}\nretry: {retry}\nnext: {next}"))
}

/// Keeps to the part of JSON Schema that every model's provider takes.
fn plain(schema: &mut Schema) {
    schema.remove("format");
    schema.remove("default");
    if let Some(Value::Array(types)) = schema.get("type") {
        let first = types.first().cloned().unwrap_or_default();
        schema.insert("type".into(), first);
    }
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
}
