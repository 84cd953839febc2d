//! Putting a grant in force for a while, and revoking it when that is over.

use std::sync::Arc;
use std::time::Duration;

use execd_policy::SecretValues;
use execd_proto::*;
use futures_util::future::OptionFuture;
use tokio_util::sync::CancellationToken;

use super::{WorkspaceAction, WorkspaceSupervisor};
use crate::context::Life;
use crate::outbox::Outbox;
use crate::store::{GrantRecord, Who};
use crate::temporary::{TemporaryGrant, Until};

/// How long a grant for the next command waits for one.
pub(crate) const NEXT_COMMAND_TIME: Duration = Duration::from_secs(3600);

/// What ends a temporary grant: something in its cell, or the closing of this connection.
pub(super) struct End(Until, Option<Arc<Outbox>>);

impl WorkspaceSupervisor {
    /// Gives nothing for a grant that lasts until it is revoked.
    pub(super) fn end_of(&self, grant: &GrantRecord) -> Result<Option<End>> {
        let (asker, command) =
            (self.runner.host.temporary.asker(self.key(), &grant.id), &grant.terms.command);
        Ok(Some(match grant.terms.term {
            GrantTerm::Unspecified => return Ok(None),
            GrantTerm::Command if command.is_empty() => End(Until::Next, None),
            GrantTerm::Command => End(Until::Answered(command.clone()), None),
            GrantTerm::Agent if !command.is_empty() => End(Until::Ends(command.clone()), None),
            GrantTerm::Agent if asker.is_some() => End(Until::Removed, asker),
            GrantTerm::Agent => {
                let next = "Allow it for one command, or until it is revoked.";
                return Err(Error::new(Code::WrongPhase, "no agent that asked for this is running", next));
            }
        }))
    }

    pub(super) fn add_temporary(&self, grant: &GrantRecord, values: SecretValues, End(until, asker): End) {
        let (host, workspaces, key) = (self.runner.host.clone(), self.workspaces.clone(), self.key());
        let (id, ended, working) = (grant.id.clone(), CancellationToken::new(), host.work.enter());
        let (granted, cell, _ended) =
            (grant.terms.granted.clone(), grant.terms.cell, ended.clone().drop_guard());
        host.temporary.add(key, TemporaryGrant { id: id.clone(), granted, values, cell, until, _ended });
        tokio::spawn(async move {
            let _working = working;
            let unused = async {
                tokio::time::sleep(NEXT_COMMAND_TIME).await;
                host.temporary.remove(key, |it| it.id == id && it.until == Until::Next);
                std::future::pending().await
            };
            tokio::select! {
                () = ended.cancelled() => {}
                Some(()) = OptionFuture::from(asker.as_ref().map(|it| it.until_closed())) => {}
                never = unused => never,
                () = host.reaches(Life::Draining) => return,
            }
            host.temporary.remove(key, |it| it.id == id);
            let Some(workspace) = workspaces.get(key) else { return };
            let (request, revoke) = (
                Request { id: fresh_id(), ephemeral: true, ..Request::default() },
                RevokeGrant { request: id.clone(), ..RevokeGrant::default() },
            );
            let operation = workspace.operation(Who::host(), &request, &revoke.into());
            let _ = workspace.perform(WorkspaceAction::RevokeGrant { id }, operation).await;
        });
    }
}
