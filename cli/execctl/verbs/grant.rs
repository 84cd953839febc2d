//! `grant`: asking for more than the policy gives, and answering.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use execd_client::grant::not_refused;
use execd_client::{Answer, Client};
use execd_proto::text::{shell_word, show_line};
use execd_proto::*;

use crate::args::Global;
use crate::session::Session;
use crate::{report, target};

pub const EXAMPLES: &str = "\
Examples:
  execctl grant request --allow-read /data --why 'the test fixtures'    ask, and wait for the answer
  execctl grant list --follow                                           in another terminal: see who asks
  execctl grant allow REQUEST                                           say yes
  execctl grant allow REQUEST --allow-read /data/small                  say yes to a part
  execctl grant allow REQUEST --for command                             say yes for one command
  execctl grant allow REQUEST --secret GITHUB_TOKEN@github.com          say where a secret may go
  execctl grant revoke REQUEST                                          take it away again";

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Ask for the paths, hosts, ports, sockets or secrets that the policy flags name, and wait for the answer
    Request {
        /// What it is needed for
        #[arg(long, value_name = "TEXT")]
        why: String,
        /// Print the request's id, and do not wait
        #[arg(long)]
        detach: bool,
        /// Let it expire after this long without an answer [default: 3600]
        #[arg(long, value_name = "SECONDS", value_parser = millis)]
        timeout: Option<u32>,
    },
    /// Wait for the answer to a request that was made before
    Wait { request: String },
    /// List the requests that are pending or in force, in all of your workspaces unless one is named
    List {
        /// Keep printing requests as they are made, answered and closed
        #[arg(short, long)]
        follow: bool,
        /// List the closed ones too
        #[arg(long, conflicts_with = "follow")]
        all: bool,
    },
    /// Allow a request, or the part of it that the policy flags name
    Allow {
        request: String,
        /// Only for one command, or for as long as the agent that asked runs [default: until it is revoked]
        #[arg(long = "for", value_name = "TERM", value_parser = ["command", "agent"])]
        term: Option<String>,
        /// Words for the asker
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        note: String,
    },
    /// Deny a request
    Deny {
        request: String,
        /// Words for the asker
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        note: String,
    },
    /// Take an allowed request away again
    Revoke { request: String },
}

impl Verb {
    pub async fn run(self, global: &Global) -> Result<ExitCode> {
        let named = global.policy()?;
        if named.is_some() && !matches!(self, Self::Request { .. } | Self::Allow { .. }) {
            let message = "this verb takes the request as a whole";
            return Err(Error::invalid(message, "Leave out the policy flags."));
        }
        let (host, id) = (global.connect().await?, global.id());
        let done = |grant: Grant| report::line(line(&grant));
        match self {
            Self::Request { why, detach, timeout } => {
                let request = RequestGrant { wanted: named, why, detach, timeout_ms: timeout.unwrap_or(0) };
                ask(Session::with_policy(&host, global, None).await?, request).await
            }
            Self::Wait { request } => {
                let client = host.in_workspace(&existing(&host, global).await?, "");
                let answer = client.call_as(&id, ShowGrant { request, wait: true }).await?;
                tell_asker::<ShowGrant>(global.json, answer)
            }
            Self::List { follow, all } => list(&host, global, follow, all).await,
            Self::Allow { request, term, note } => {
                let term = match term.as_deref() {
                    None => GrantTerm::Unspecified,
                    Some("command") => GrantTerm::Command,
                    Some(_) => GrantTerm::Agent,
                };
                let caller = global.with_secrets(&host, None, None, named.as_ref()).await?;
                let mut part = named.unwrap_or_default();
                // A secret's destination completes the request, and does not choose a part of it.
                let secrets = std::mem::take(&mut part.secrets);
                let (name, part) =
                    (chosen(&host, global).await?, (part != Policy::default()).then_some(part));
                let allow = AllowGrant { name, request, part, note, term: term.into(), secrets, caller };
                global.perform(&host, allow, done).await
            }
            Self::Deny { request, note } => {
                let deny = DenyGrant { name: chosen(&host, global).await?, request, note };
                global.perform(&host, deny, done).await
            }
            Self::Revoke { request } => {
                let revoke = RevokeGrant { name: chosen(&host, global).await?, request };
                let print = |revoked: RevokeGrantResult| {
                    done(revoked.grant.unwrap_or_default())?;
                    revoked.still_held.iter().try_for_each(|held| report::line(show_line(held)))
                };
                global.perform(&host, revoke, print).await
            }
        }
    }
}

async fn ask(session: Session, request: RequestGrant) -> Result<ExitCode> {
    let Session { client, id, json, invocation, .. } = &session;
    let mut answer = client.call_as(id, RequestGrant { detach: true, ..request.clone() }).await?;
    if request.detach && not_refused(answer.result.clone()).is_ok() {
        return session.show::<RequestGrant>(answer, |grant| report::line(show_line(&grant.request)));
    }
    if answer.result.state() == GrantState::Pending {
        let word = shell_word(id);
        // A program that reads stderr expects it to start with an error's code.
        if std::io::stderr().is_terminal() {
            note!("waiting for an operator to run `{invocation} grant allow {word}`, or deny it");
        }
        answer.result = client.call_as(id, request).await.map(|it| it.result).map_err(|error| {
            let next = format!("The request is kept; go on waiting with `{invocation} grant wait {word}`.");
            if error.is(Code::Disconnected) { Error { next, ..error } } else { error }
        })?;
    }
    tell_asker::<RequestGrant>(*json, answer)
}

/// Prints an answer, and fails unless it is a yes.
pub fn tell_asker<C: Call<Result = Grant>>(json: bool, answer: Answer<Grant>) -> Result<ExitCode> {
    let grant = not_refused(answer.result.clone());
    if json {
        report::json(&answer.into_reply::<C>())?;
        return Ok(if grant.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    let grant = grant?;
    say!("{} {}", grant.state().name(), flags(&grant, &grant.asked))?;
    for (name, placeholder) in &grant.placeholders {
        let name = show_line(name);
        note!(
            "note: if this shell lacks {name}, begin each command with `export {};`",
            show_line(&format!("{name}={placeholder}"))
        );
    }
    if !grant.note.is_empty() {
        note!("note: {}", show_line(&grant.note));
    }
    note!("next: {}", grant.next);
    Ok(ExitCode::SUCCESS)
}

async fn list(host: &Client, global: &Global, follow: bool, all: bool) -> Result<ExitCode> {
    let name = chosen(host, global).await?;
    let print = |grants| {
        global.show::<ListGrants>(ListGrantsResult { grants, ..Default::default() }, |page| {
            page.grants.iter().try_for_each(|grant| report::line(line(grant)))
        })
    };
    if !follow {
        return print(host.grants(&name, all).await?);
    }
    let mut follower = host.follow_grants(&name);
    loop {
        print(vec![follower.next().await?])?;
    }
}

/// What was granted as flags, or else `otherwise`.
fn flags(grant: &Grant, otherwise: &Option<Policy>) -> String {
    grant.granted.as_ref().or(otherwise.as_ref()).map(Policy::grant_flags).unwrap_or_default()
}

/// The asker's words come last and in quotes, so that they cannot pass for a part of the request.
fn line(grant: &Grant) -> String {
    let what = flags(grant, &grant.resolved);
    let (id, state) = (shell_word(&grant.request), grant.state().name());
    let is_own = grant.owner == rustix::process::geteuid().as_raw();
    let owner = if is_own { String::new() } else { format!("{}/", grant.owner) };
    let branch = if grant.branch.is_empty() { String::new() } else { format!("@{}", grant.branch) };
    let term = match grant.term() {
        GrantTerm::Unspecified => "",
        GrantTerm::Command => " --for command",
        GrantTerm::Agent => " --for agent",
    };
    let line = format!("{id} {state} {owner}{}{branch} {what}{term}", grant.workspace);
    show_line(&format!("{} why={:?}", line.trim_end(), grant.why))
}

/// The workspace that `-w` or `-C` names. With neither it is empty, which stands for all.
async fn chosen(host: &Client, global: &Global) -> Result<String> {
    match (&global.workspace, &global.directory) {
        (None, None) => Ok(String::new()),
        _ => existing(host, global).await,
    }
}

/// Finds the workspace without opening it, which would give an unused one this call's policy.
async fn existing(host: &Client, global: &Global) -> Result<String> {
    if let Some(name) = &global.workspace {
        return Ok(name.clone());
    }
    let (given, _) = global.locate(host).await?;
    let directory = target::absolute(&given.canonicalize().unwrap_or(given))?;
    let mut found = host.workspaces().await?;
    found.retain(|workspace| workspace.directory == directory);
    found.sort_by_key(|workspace| workspace.owner != rustix::process::geteuid().as_raw());
    found.first().map(|workspace| format!("{}/{}", workspace.owner, workspace.name)).ok_or_else(|| {
        let message = format_args!("{directory} has no workspace, and so no requests");
        Error::new(Code::NotFound, message, "Look at those of all workspaces with `execctl grant list`.")
    })
}

fn millis(seconds: &str) -> std::result::Result<u32, &'static str> {
    let time = seconds.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let millis = time.and_then(|time| u32::try_from(time.as_millis()).ok());
    millis.filter(|&millis| millis > 0).ok_or("give a number of seconds, up to a day")
}
