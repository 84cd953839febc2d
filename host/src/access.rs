//! Who is asking, and the one table of what each role may ask.

use execd_proto::{Action, Code, Error, Kind, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Role {
    /// May do all that its uid could do itself.
    Operator,
    /// May act in one workspace.
    Agent,
    /// The host, by itself.
    Host,
}

/// Who asked for an action, as the audit record has it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Who {
    pub uid: u32,
    pub role: Role,
}

impl Who {
    pub fn host() -> Self {
        Self { uid: rustix::process::geteuid().as_raw(), role: Role::Host }
    }

    /// Whether what belongs to `owner` is theirs to see and drive.
    pub fn reaches(&self, owner: u32) -> bool {
        self.uid == 0 || self.uid == owner
    }

    /// Whether they may ask for `action`.
    pub fn check(&self, action: &Action) -> Result<()> {
        let refuse = |why, next| Err(Error::new(Code::Denied, why, next));
        match (self.role, action) {
            (_, Action::Forget(_) | Action::Recall(_)) => refuse(
                "a host remembers ids by itself",
                "Leave this out, and send an id again to get its reply.",
            ),
            (
                Role::Agent,
                Action::Sync(_) | Action::CreateBranch(_) | Action::ShowBranch(_) | Action::ListBranches(_),
            ) => Ok(()),
            (Role::Agent, Action::Changes(_) | Action::BranchDiff(_)) => Ok(()),
            (Role::Agent, Action::RunHeld(run)) if !run.may_commit() => Ok(()),
            (Role::Agent, Action::RequestGrant(_) | Action::ShowGrant(_)) => Ok(()),
            (Role::Agent, _) if action.kind() == Kind::Host => refuse(
                "this connection may only act in its workspace",
                "Ask the person who runs you to do it.",
            ),
            (_, Action::Shutdown(_)) if !self.reaches(Self::host().uid) => refuse(
                "this host belongs to another user",
                "Stop your own workspaces with `execctl workspace stop`.",
            ),
            _ => Ok(()),
        }
    }
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Operator => "operator",
            Self::Agent => "agent",
            Self::Host => "host",
        }
    }
}
