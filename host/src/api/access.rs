//! The one table of what each role may ask.

use execd_proto::{Action, Checkpoint, Code, Error, Kind, Result, Rewind, SetHistory};

use crate::store::{Role, Who};

/// Whether `who` may ask for `action`.
pub(super) fn check(who: Who, action: &Action) -> Result<()> {
    let refuse = |why, next| Err(Error::new(Code::Denied, why, next));
    match (who.role, action) {
        (_, Action::Forget(_) | Action::Recall(_)) => {
            refuse("a host remembers ids by itself", "Leave this out, and send an id again to get its reply.")
        }
        _ if Action::INTERNAL.contains(&action.name()) => {
            refuse("a host asks this of a cell by itself", "Leave this out, or send `update_branch`.")
        }
        (
            Role::Agent,
            Action::DropHistory(_)
            | Action::Checkpoint(Checkpoint { delete: true, .. })
            | Action::SetHistory(SetHistory { on: false }),
        ) => refuse("this connection may not erase history", "Ask the person who runs you to do it."),
        (Role::Agent, Action::Rewind(Rewind { force: true, .. })) => refuse(
            "this connection may not overwrite the owner's changes",
            "Leave out `force`, or ask the person who runs you to do it.",
        ),
        (Role::Agent, Action::SetHistory(_)) => Ok(()),
        (Role::Agent, Action::UpdateBranch(_)) => Ok(()),
        (Role::Agent, Action::Sync(_) | Action::CreateBranch(_) | Action::ShowBranch(_)) => Ok(()),
        (Role::Agent, Action::ListBranches(_) | Action::Changes(_) | Action::BranchDiff(_)) => Ok(()),
        (Role::Agent, Action::RunHeld(run)) if !run.may_commit() => Ok(()),
        (Role::Agent, Action::RequestGrant(_) | Action::ShowGrant(_)) => Ok(()),
        (Role::Agent, _) if action.kind() == Kind::Host => {
            refuse("this connection may only act in its workspace", "Ask the person who runs you to do it.")
        }
        (_, Action::Shutdown(_)) if !who.reaches(Who::host().uid) => refuse(
            "this host belongs to another user",
            "Stop your own workspaces with `execctl workspace stop`.",
        ),
        _ => Ok(()),
    }
}
