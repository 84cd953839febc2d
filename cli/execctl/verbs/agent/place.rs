//! Where an agent works: a branch of its own, or the workspace itself. Either is leased until this process ends.

use execd_client::Client;
use execd_proto::text::MAX_NAME;
use execd_proto::*;

use crate::args::Global;
use crate::session::Session;
use crate::{report, show, terminal};

/// How many branches of one name are tried.
const MAX_BRANCHES: usize = 256;

pub struct Place {
    /// Its client acts in the branch, if there is one.
    pub session: Session,
    pub branch: Option<Branch>,
    /// Such a branch stays even if it holds nothing.
    pub is_made_by_user: bool,
    /// Where commands have the agent's directory.
    pub directory: String,
}

impl Place {
    /// `lease.base` becomes the workspace's policy.
    pub async fn workspace(host: &Client, global: &Global, mut lease: Lease) -> Result<Self> {
        // A call that names no policy would join a cell that has a wider one. A named workspace has only its own.
        let base = lease.base.take().unwrap_or_default();
        let is_default = base == Policy::default();
        let named = (!is_default || global.workspace.is_none()).then_some(base);
        let session = match Session::on_workspace(host, global, named).await {
            Err(error) if is_default && error.is(Code::Conflict) => {
                Session::on_workspace(host, global, None).await?
            }
            opened => opened?,
        };
        if global.policy.history() != Some(false) {
            session.client.call(SetHistory { on: true }).await?;
        }
        let directory = session.client.call(lease).await?.directory;
        Ok(Self { session, branch: None, is_made_by_user: false, directory })
    }

    /// The branch of `--branch`. Otherwise it is a kept one of the agent's that is free, or else a new one.
    pub async fn branch(host: &Client, global: &Global, agent: &str, lease: Lease) -> Result<Self> {
        let mut session = Session::on_workspace(host, global, None).await?;
        let open = session.client.all(ListBranches::default()).await?.branches;
        let find = |name: &String| open.iter().find(|it| it.name == *name).cloned();
        let numbered = |number| match number {
            1 => agent.into(),
            _ => format!("{agent:.*}-{number}", MAX_NAME - 4),
        };
        let mut names =
            global.branch.clone().map_or_else(|| (1..=MAX_BRANCHES).map(numbered).collect(), |it| vec![it]);
        names.sort_by_key(|name| find(name).is_none());
        let mut refusal = Error::internal("no branch was tried");
        for name in names {
            let kept = find(&name);
            match take(&session.client, &name, kept.clone(), lease.clone()).await {
                // Another agent has it, or has just made or decided it.
                Err(error)
                    if [Code::Busy, Code::Exists, Code::AlreadySettled].iter().any(|it| error.is(*it)) =>
                {
                    // Other names would not help against the host's own limits.
                    if kept.is_none()
                        && error.is(Code::Busy)
                        && session.client.open_branch(&name).await.is_err()
                    {
                        return Err(error);
                    }
                    refusal = error;
                }
                Err(error) => return Err(error),
                Ok((branch, client, directory)) => {
                    if kept.is_some() {
                        note!("execctl: going on with the branch {name}");
                        // Any action has it follow the workspace, and tells if it cannot.
                        let _ = client.call(Stat::default()).await;
                        report::behind(&client);
                    }
                    show::not_held(&branch.not_held);
                    session.client = client;
                    let is_made_by_user = kept.is_some() && global.branch.is_some();
                    return Ok(Self { session, branch: Some(branch), is_made_by_user, directory });
                }
            }
        }
        Err(refusal)
    }
}

/// Leases a branch, which it makes unless it is `kept`.
async fn take(
    workspace: &Client,
    name: &str,
    kept: Option<Branch>,
    lease: Lease,
) -> Result<(Branch, Client, String)> {
    let is_new = kept.is_none();
    let branch = match kept {
        Some(branch) => branch,
        None => {
            let creating = workspace.call(CreateBranch { name: name.into(), ..CreateBranch::default() });
            terminal::with_progress(workspace, name, creating).await?
        }
    };
    let client = workspace.in_branch(name, &branch.incarnation);
    match client.call(lease).await {
        Ok(leased) => Ok((branch, client, leased.directory)),
        Err(error) => {
            if is_new && !error.is(Code::Busy) {
                let _ = workspace.call(Abort { name: name.into(), list_changes: true }).await;
            }
            Err(error)
        }
    }
}
