//! `workspace`: named workspaces and their lifecycle.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use execd_policy::spelling::show_size;
use execd_proto::text::{show_line, show_path};
use execd_proto::*;

use crate::args::Global;
use crate::session::Session;
use crate::{policy_text, pulling, report, target};

pub const EXAMPLES: &str = "\
Examples:
  execctl workspace create api ~/src/api --allow-read /data
  execctl -w api run -- make
  execctl workspace create task --image oci:./task --workdir /testbed
  execctl workspace rebuild api --allow-write /cache --fresh-home
  execctl workspace destroy api";

/// How long `show` waits for a history's present size. It then gives the last that the host has seen.
const USAGE_TIME: Duration = Duration::from_secs(5);

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Give a directory a name and a policy, and keep it running
    Create {
        #[command(flatten)]
        it: Change,
        /// The directory [default, with --image: a copy of the image's own, which goes with the workspace]
        dir: Option<PathBuf>,
        /// Leave it stopped
        #[arg(long)]
        no_start: bool,
    },
    /// Start a workspace
    Start(Change),
    /// Stop a workspace, killing its commands
    Stop(Change),
    /// Replace a workspace's walls with those that the flags name, keeping its files and ids
    Rebuild {
        #[command(flatten)]
        it: Change,
        /// Start with an empty private home, or with an image as it was pulled
        #[arg(long)]
        fresh_home: bool,
        /// Start from the default policy. Without it, the policy is kept unless a flag names one
        #[arg(long)]
        default_policy: bool,
    },
    /// Show why a rebuild that was cut off cannot be finished, or settle it
    Repair {
        /// The workspace
        name: String,
        /// The configuration to go on with
        #[arg(long, value_parser = ["current", "replacement"])]
        keep: Option<String>,
    },
    /// Forget a workspace, with its ids and private home. A directory of yours is left as it is
    Destroy {
        #[command(flatten)]
        it: Change,
        /// Throw away its undecided branches too
        #[arg(long)]
        force: bool,
    },
    /// Describe a workspace
    Show {
        /// The workspace [default: that of -w, -C or the current directory]
        name: Option<String>,
    },
    /// List your workspaces
    List,
}

#[derive(clap::Args)]
pub struct Change {
    /// The workspace
    name: String,
    /// Check everything and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Verb {
    pub async fn run(self, global: &Global) -> Result<ExitCode> {
        let (host, backend) = (global.connect().await?, global.backend());
        let policy = match &self {
            Self::Create { dir, .. } => {
                global.policy.policy_to_keep(dir.as_deref().unwrap_or("".as_ref()))?
            }
            Self::Rebuild { it, .. } if global.policy.names_paths_inside() => {
                let directory = host.call(Show { name: it.name.clone() }).await?.directory;
                global.policy.policy_to_keep(&path::from_wire(&directory).unwrap_or_default())?
            }
            _ => global.policy()?,
        };
        let history = global.policy.history();
        if (policy.is_some() || history.is_some() || !backend.is_empty())
            && !matches!(self, Self::Create { .. } | Self::Rebuild { .. })
        {
            let next = "Leave it out, or change it with `execctl workspace rebuild`.";
            return Err(Error::invalid("this verb takes no policy or backend", next));
        }
        let directory = if let Self::Create { dir: Some(dir), .. } = &self { dir } else { Path::new("") };
        let caller = global.with_secrets(&host, target::caller(), Some(directory), policy.as_ref()).await?;
        let image = policy.as_ref().map(|it| it.image.clone());
        match self {
            Self::Create { it: Change { name, dry_run }, dir, no_start } => {
                let directory = dir.as_deref().map(target::absolute).transpose()?.unwrap_or_default();
                let policy = match history {
                    Some(history) => Some(Policy { history, ..policy.unwrap_or_default() }),
                    None => policy,
                };
                let create = Create { name, directory, policy, backend, caller, no_start, dry_run };
                let created = host.call_as(&global.id(), create);
                let answer = pulling::with_progress(&host, &image.unwrap_or_default(), created).await?;
                note_empty(&host, &answer.result).await;
                report::answer::<Create>(global.json, answer, changed(dry_run))
            }
            Self::Start(Change { name, dry_run }) => {
                global.perform(&host, Start { name, dry_run }, changed(dry_run)).await
            }
            Self::Stop(Change { name, dry_run }) => {
                global.perform(&host, Stop { name, dry_run }, changed(dry_run)).await
            }
            Self::Destroy { it: Change { name, dry_run }, force } => {
                global.perform(&host, Destroy { name, dry_run, force }, changed(dry_run)).await
            }
            Self::Rebuild { it: Change { name, dry_run }, fresh_home, default_policy } => {
                let policy = policy.or(default_policy.then(Policy::default));
                let before = host.call(Show { name: name.clone() }).await.ok().and_then(|it| it.policy);
                let rebuild = Rebuild { name: name.clone(), policy, backend, caller, fresh_home, dry_run };
                let image = image.or_else(|| Some(before.as_ref()?.image.clone())).unwrap_or_default();
                let mut answer =
                    pulling::with_progress(&host, &image, host.call_as(&global.id(), rebuild)).await?;
                if let Some(on) = history.filter(|_| !dry_run && !answer.replayed) {
                    let workspace = host.in_workspace(&name, &answer.result.incarnation);
                    answer.result = workspace.call(SetHistory { on }).await?;
                }
                before.iter().zip(&answer.result.policy).for_each(|(old, new)| note_lifted(old, new));
                report::answer::<Rebuild>(global.json, answer, changed(dry_run))
            }
            Self::Repair { name, keep } => {
                let keep = match keep.as_deref() {
                    None => Keep::Unspecified,
                    Some("current") => Keep::Current,
                    Some(_) => Keep::Replacement,
                };
                global.perform(&host, Repair { name, keep: keep.into() }, repaired).await
            }
            Self::Show { name } => {
                let name = match name {
                    Some(name) => name,
                    None => Session::on(&host, global).await?.name,
                };
                let mut answer = host.call_as(&global.id(), Show { name: name.clone() }).await?;
                if let Some(usage) = &mut answer.result.history {
                    let workspace = host.in_workspace(&name, &answer.result.incarnation);
                    let listing = workspace.call(History { limit: 1, ..History::default() });
                    let listed = tokio::time::timeout(USAGE_TIME, listing).await;
                    *usage = listed.ok().and_then(|it| it.ok()?.usage).unwrap_or(*usage);
                }
                report::answer::<Show>(global.json, answer, show)
            }
            Self::List => global.show::<ListWorkspaces>(host.all(ListWorkspaces::default()).await?, list),
        }
    }
}

/// A mistyped `--workdir` would give an empty workspace without a word.
async fn note_empty(host: &execd_client::Client, new: &Workspace) {
    let Some(Policy { workdir, .. }) = new.policy.as_ref().filter(|_| new.own_directory && new.pid != 0)
    else {
        return;
    };
    let listed = host.in_workspace(&new.name, &new.incarnation).call(List::default()).await;
    if listed.is_ok_and(|it| it.entries.is_empty()) {
        note!("execctl: the image has nothing at {}, so the workspace starts empty", show_path(workdir));
    }
}

/// Warns of the image, and of `--hide` and `--read-only` rules, that a rebuild drops. Its flags replace the policy, and do not add to it.
fn note_lifted(old: &Policy, new: &Policy) {
    if !old.image.is_empty() && new.image.is_empty() {
        note!("execctl: the new policy no longer has --image {}", show_line(&old.image));
    }
    for (flag, old, new) in [("hide", &old.hide, &new.hide), ("read-only", &old.read_only, &new.read_only)] {
        for lifted in old.iter().filter(|it| !new.contains(it)) {
            note!("execctl: the new policy no longer has --{flag} {}", show_line(lifted));
        }
    }
}

fn changed(dry_run: bool) -> impl FnOnce(Workspace) -> Result<()> {
    move |it| say!("{} {} {}", it.name, if dry_run { "would be" } else { "is" }, it.phase().name())
}

fn show(workspace: Workspace) -> Result<()> {
    let policy = workspace.policy.clone().unwrap_or_default();
    let mut fields = vec![
        ("name", workspace.name.clone()),
        ("phase", workspace.phase().name()),
        ("directory", show_path(&workspace.directory).into()),
        ("owner", workspace.owner.to_string()),
        ("incarnation", workspace.incarnation),
        ("backend", workspace.backend),
        ("policy revision", workspace.policy_revision.to_string()),
    ];
    fields.extend(policy_text::fields(policy, workspace.env_names));
    let missing = workspace.missing_secrets.into_iter();
    fields
        .extend(missing.map(|name| ("no value for", format!("{name}; give it with `execctl secret give`"))));
    fields.extend(Some(("limited by", workspace.limited_by.join(", "))).filter(|(_, by)| !by.is_empty()));
    fields.push(("history", workspace.history.map_or("off".into(), show_usage)));
    fields.extend((workspace.pid != 0).then(|| ("pid", workspace.pid.to_string())));
    fields.push(("restarts", workspace.restarts.to_string()));
    fields.extend(Some(("last failure", workspace.last_failure)).filter(|(_, why)| !why.is_empty()));
    fields.iter().try_for_each(|(name, value)| say!("{:<17}{}", format!("{name}:"), show_line(value)))
}

fn show_usage(HistoryUsage { bytes, budget_bytes, steps, checkpoints }: HistoryUsage) -> String {
    if budget_bytes == 0 {
        return "on".into();
    }
    let unit = if bytes < 1 << 20 { 1 << 10 } else { 1 << 20 };
    let (bytes, budget) = (show_size(bytes.div_ceil(unit).saturating_mul(unit)), show_size(budget_bytes));
    format!("on, {bytes} of {budget}; steps: {steps}, checkpoints: {checkpoints}")
}

fn list(result: ListWorkspacesResult) -> Result<()> {
    let width = result.workspaces.iter().map(|workspace| workspace.name.len()).max().unwrap_or(0);
    result.workspaces.iter().try_for_each(|it| {
        let (phase, directory) = (it.phase().name(), show_path(&it.directory));
        say!("{:<width$}  {phase:<12}  uid {:<6} {directory}", it.name, it.owner)
    })
}

fn repaired(result: RepairResult) -> Result<()> {
    let workspace = result.workspace.clone().unwrap_or_default();
    result.evidence.iter().try_for_each(|fact| report::line(show_line(fact)))?;
    for choice in result.choices() {
        let keep = if choice == Keep::Current { "current" } else { "replacement" };
        say!("way out: execctl workspace repair {} --keep {keep}", workspace.name)?;
    }
    let all_well = if result.evidence.is_empty() { "; there is nothing to repair" } else { "" };
    say!("{} is {}{all_well}", workspace.name, workspace.phase().name())
}
