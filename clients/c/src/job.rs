//! A request in JSON, read and completed as `execctl` would complete it.

use std::path::PathBuf;

use execd_client::branch::{Disposition, Plan};
use execd_client::caller::{for_command, for_workspace};
use execd_client::Client;
use execd_proto::{fresh_id, path, Action, Create, Error, Exec, Open, Request, Result};
use serde::Deserialize;
use serde_json::Value;

/// What a handle knows of where it acts.
#[derive(Clone)]
pub struct Location {
    /// The host may be on another machine, which completes directories and toolchains itself.
    pub is_remote: bool,
    /// The spellings of the workspace's directory.
    pub roots: Vec<PathBuf>,
}

pub struct Job {
    /// The request, with an id and without its action.
    pub envelope: Request,
    pub id_given: bool,
    pub action: Action,
    /// It was written as an `exec` with `hold`.
    pub answers_as_exec: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Hold {
    on_success: Choice,
    on_failure: Choice,
    name: Option<String>,
    #[serde(default)]
    allow_sensitive: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Choice {
    Commit,
    Abort,
    Keep,
}

impl Job {
    pub fn parse(json: &str, location: &Location) -> Result<Self> {
        let next = "Give one execd.v1.Request in JSON, with one action and with bytes in base64.";
        let unreadable = |error| Error::invalid(format_args!("that is no request: {error}"), next);
        let mut fields: serde_json::Map<_, _> = serde_json::from_str(json).map_err(unreadable)?;
        let hold = fields.remove("hold").map(Hold::deserialize).transpose().map_err(unreadable)?;
        fields.values_mut().for_each(|action| make_relative(action, &location.roots));
        let mut envelope = Request::deserialize(Value::Object(fields)).map_err(unreadable)?;
        let mut action = envelope.action.take().ok_or_else(|| Error::invalid("there is no action", next))?;
        let answers_as_exec = hold.is_some();
        if let Some(hold) = hold {
            let Action::Exec(exec @ Exec { detach: false, .. }) = action else {
                return Err(Error::invalid(
                    "only an `exec` that is not detached takes `hold`",
                    "Leave it out.",
                ));
            };
            action = hold.into_plan().holding(exec).into();
        }
        complete(&mut action, location);
        let id_given = !envelope.id.is_empty();
        if !id_given {
            envelope.id = fresh_id();
        }
        Ok(Self { envelope, id_given, action, answers_as_exec })
    }

    /// A client for the workspace and branch that the request names, or else for the handle's.
    pub fn address(&self, client: &Client) -> Client {
        let mut to = self.envelope.clone();
        client.address(&mut to);
        client.in_workspace(&to.workspace, "").in_branch(&to.branch, &to.incarnation).in_cell(to.cell)
    }
}

impl Hold {
    fn into_plan(self) -> Plan {
        let [on_success, on_failure] = [self.on_success, self.on_failure].map(|choice| match choice {
            Choice::Commit => Disposition::Commit,
            Choice::Abort => Disposition::Abort,
            Choice::Keep => Disposition::Keep,
        });
        Plan { name: self.name, on_success, on_failure, allow_sensitive: self.allow_sensitive }
    }
}

/// Rewrites an action's absolute paths beneath the workspace as relative ones.
fn make_relative(action: &mut Value, roots: &[PathBuf]) {
    let rewrite = |path: &mut Value| {
        if let Some(absolute) = path.as_str().filter(|path| path.starts_with('/')) {
            *path = path::from_input(absolute.as_ref(), roots).into();
        }
    };
    for (name, value) in action.as_object_mut().into_iter().flatten() {
        match (name.as_str(), value) {
            ("path" | "from" | "to" | "cwd", path) => rewrite(path),
            ("paths", Value::Array(paths)) => paths.iter_mut().for_each(rewrite),
            ("exec", exec) => make_relative(exec, roots),
            ("edits", Value::Array(edits)) => edits.iter_mut().for_each(|edit| make_relative(edit, roots)),
            _ => {}
        }
    }
}

/// Fills in what only this process knows.
fn complete(action: &mut Action, location: &Location) {
    match action {
        Action::Open(Open { directory, caller, .. }) | Action::Create(Create { directory, caller, .. })
            if !location.is_remote =>
        {
            if let Some(absolute) = path::from_wire(directory).and_then(|it| std::path::absolute(it).ok()) {
                *directory = path::to_wire(absolute);
            }
            caller.get_or_insert_with(for_workspace);
        }
        action => {
            let caller = action.command_caller().map(Option::get_or_insert_default);
            if let Some(caller) = caller.filter(|caller| caller.env.is_empty()) {
                let own = for_command();
                (caller.env, caller.withheld) = (own.env, own.withheld);
            }
        }
    }
}
