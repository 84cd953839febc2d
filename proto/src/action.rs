//! The one table of actions: each one's name, its result, and what repeating it would do.

use crate::*;

/// What an action does to a workspace, which decides how its id is remembered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Says the same or does the same however often it is sent, so its id is not remembered.
    Repeatable,
    /// Changes nothing. Its reply is kept for a while, and after that it runs again.
    Query,
    /// Changes files in a transaction, so recovery can prove whether it happened.
    Change,
    /// Has effects that nothing can prove or undo after a crash.
    Effect,
    /// Addressed to a host, not to a workspace's execd.
    Host,
}

/// A message that is an action, tied to the result that answers it.
pub trait Call: Into<Action> {
    /// The result of success.
    type Result;

    /// Wraps a result for the wire.
    fn wrap(result: Self::Result) -> Outcome;

    /// Takes this action's result out of a reply.
    fn unwrap(outcome: Outcome) -> Result<Self::Result>;
}

macro_rules! actions {
    ($($name:literal $action:ident -> $result:ident, $kind:ident;)*) => {
        impl Action {
            /// The name and usual kind of every action.
            pub const ALL: &[(&str, Kind)] = &[$(($name, Kind::$kind)),*];

            /// The action's name in the schema.
            pub fn name(&self) -> &'static str {
                match self { $(Self::$action(_) => $name,)* }
            }

            fn usual_kind(&self) -> Kind {
                match self { $(Self::$action(_) => Kind::$kind,)* }
            }
        }

        impl Outcome {
            /// The name of the action that this result answers, or `None` for an error.
            pub fn answers(&self) -> Option<&'static str> {
                match self { Self::Error(_) => None, $(Self::$action(_) => Some($name),)* }
            }
        }

        $(impl From<$action> for Action {
            fn from(action: $action) -> Self {
                Self::$action(action)
            }
        }

        impl Call for $action {
            type Result = $result;

            fn wrap(result: $result) -> Outcome {
                Outcome::$action(result)
            }

            fn unwrap(outcome: Outcome) -> Result<$result> {
                match outcome {
                    Outcome::$action(result) => Ok(result),
                    Outcome::Error(error) => Err(error),
                    _ => Err(Error::internal(concat!("the reply does not answer `", $name, "`"))
                        .with_effect(Effect::Unknown)),
                }
            }
        })*
    };
}

actions! {
    "hello"           Hello          -> HelloResult,          Repeatable;
    "forget"          Forget         -> Done,                 Repeatable;
    "recall"          Recall         -> RecallResult,         Repeatable;
    "save_tmp"        SaveTmp        -> Done,                 Repeatable;

    "read"            Read           -> ReadResult,           Query;
    "write"           Write          -> WriteResult,          Change;
    "upload"          Upload         -> UploadResult,         Repeatable;
    "read_upload"     ReadUpload     -> ReadUploadResult,     Repeatable;
    "patch"           Patch          -> PatchResult,          Change;
    "edit"            Edit           -> EditResult,           Change;
    "stat"            Stat           -> StatResult,           Query;
    "mkdir"           Mkdir          -> MkdirResult,          Change;
    "remove"          Remove         -> RemoveResult,         Change;
    "rename"          Rename         -> RenameResult,         Change;
    "copy"            Copy           -> CopyResult,           Change;
    "realpath"        Realpath       -> RealpathResult,       Query;
    "list"            List           -> ListResult,           Query;
    "search"          Search         -> SearchResult,         Query;
    "watch"           Watch          -> WatchResult,          Query;

    "exec"            Exec           -> ExecResult,           Effect;
    "git"             Git            -> ExecResult,           Effect;
    "output"          Output         -> OutputResult,         Repeatable;
    "input"           Input          -> InputResult,          Effect;
    "wait"            Wait           -> WaitResult,           Query;
    "signal"          Signal         -> SignalResult,         Effect;
    "kill"            Kill           -> KillResult,           Effect;
    "ps"              Ps             -> PsResult,             Query;
    "resize"          Resize         -> Done,                 Repeatable;
    "screen"          Screen         -> ScreenResult,         Query;

    "repo_status"     RepoStatus     -> RepoStatusResult,     Query;
    "repo_diff"       RepoDiff       -> RepoDiffResult,       Query;
    "repo_log"        RepoLog        -> RepoLogResult,        Query;

    "open"            Open           -> Workspace,            Host;
    "shutdown"        Shutdown       -> Done,                 Host;
    "create"          Create         -> Workspace,            Host;
    "start"           Start          -> Workspace,            Host;
    "stop"            Stop           -> Workspace,            Host;
    "destroy"         Destroy        -> Workspace,            Host;
    "show"            Show           -> Workspace,            Host;
    "list_workspaces" ListWorkspaces -> ListWorkspacesResult, Host;
    "rebuild"         Rebuild        -> Workspace,            Host;
    "repair"          Repair         -> RepairResult,         Host;
    "narrow"          Narrow         -> Workspace,            Host;
    "sync"            Sync           -> Done,                 Host;
    "log"             Log            -> LogResult,            Host;
    "gc"              Gc             -> GcResult,             Host;
    "set_history"     SetHistory     -> Workspace,            Host;
    "give_secrets"    GiveSecrets    -> Workspace,            Host;

    "create_branch"   CreateBranch   -> Branch,               Host;
    "show_branch"     ShowBranch     -> Branch,               Host;
    "list_branches"   ListBranches   -> ListBranchesResult,   Host;
    "changes"         Changes        -> ChangesResult,        Host;
    "branch_diff"     BranchDiff     -> BranchDiffResult,     Host;
    "commit"          Commit         -> CommitResult,         Host;
    "abort"           Abort          -> AbortResult,          Host;
    "undo"            Undo           -> UndoResult,           Host;
    "update_branch"   UpdateBranch   -> UpdateResult,         Host;
    "export_branch"   ExportBranch   -> ExportResult,         Host;
    "import_chunk"    ImportChunk    -> Done,                 Host;
    "import_branch"   ImportBranch   -> ImportResult,         Host;
    "freeze"          Freeze         -> FreezeResult,         Host;
    "follow"          Follow         -> FollowResult,         Host;
    "check_commit"    CheckCommit    -> Done,                 Host;
    "fork"            Fork           -> ForkResult,           Host;

    "history"         History        -> HistoryResult,        Query;
    "step_diff"       StepDiff       -> BranchDiffResult,     Query;
    "checkpoint"      Checkpoint     -> Step,                 Effect;
    "rewind"          Rewind         -> RewindResult,         Change;
    "drop_history"    DropHistory    -> DropHistoryResult,    Effect;
    "begin_step"      BeginStep      -> Done,                 Host;
    "end_step"        EndStep        -> Done,                 Host;

    "run_held"        RunHeld        -> ExecResult,           Host;
    "forward"         Forward        -> ForwardResult,        Host;
    "lease"           Lease          -> LeaseResult,          Host;
    "mark_step"       MarkStep       -> Done,                 Host;

    "pull_image"      PullImage      -> Image,                Host;
    "list_images"     ListImages     -> ListImagesResult,     Host;
    "remove_image"    RemoveImage    -> Image,                Host;

    "request_grant"   RequestGrant   -> Grant,                Host;
    "show_grant"      ShowGrant      -> Grant,                Host;
    "list_grants"     ListGrants     -> ListGrantsResult,     Host;
    "allow_grant"     AllowGrant     -> Grant,                Host;
    "deny_grant"      DenyGrant      -> Grant,                Host;
    "revoke_grant"    RevokeGrant    -> RevokeGrantResult,    Host;
}

impl Action {
    /// The actions that a host asks of a committer or of execd, and refuses from its clients.
    pub const INTERNAL: &[&str] =
        &["freeze", "follow", "check_commit", "fork", "begin_step", "end_step", "save_tmp", "read_upload"];
    /// The features that are fields, and not actions.
    pub const FIELDS: &[&str] = &["cell", more::FEATURE, "symlink", "no_follow"];
    /// The actions that a host passes to whoever keeps the history, and not to execd.
    pub const OF_HISTORY: &[&str] = &["history", "step_diff", "checkpoint", "rewind", "drop_history"];

    /// What this request would do.
    pub fn kind(&self) -> Kind {
        match self {
            Self::Patch(Patch { check: true, .. }) | Self::Rewind(Rewind { dry_run: true, .. }) => {
                Kind::Query
            }
            Self::Input(Input { offset: Some(_), .. }) => Kind::Repeatable,
            _ => self.usual_kind(),
        }
    }

    /// Whether the action is about the workspace that its request's envelope names.
    pub fn needs_workspace(&self) -> bool {
        use Action::*;
        let branch =
            matches!(self, CreateBranch(_) | ShowBranch(_) | ListBranches(_) | Changes(_) | BranchDiff(_));
        let grant = matches!(self, RequestGrant(_) | ShowGrant(_));
        self.kind() != Kind::Host
            || branch
            || grant
            || matches!(self, Commit(_) | Abort(_) | Undo(_) | UpdateBranch(_))
            || matches!(self, ExportBranch(_) | ImportChunk(_) | ImportBranch(_))
            || matches!(self, RunHeld(_) | Sync(_) | Forward(_) | SetHistory(_))
            || matches!(self, GiveSecrets(_) | Lease(_) | MarkStep(_))
    }

    /// Whether it neither changes files nor starts anything. Reading from a command or killing one counts as looking.
    pub fn only_looks(&self) -> bool {
        use Action::*;
        let starts = matches!(self, Exec(_) | Git(_) | RunHeld(_) | Upload(_) | RequestGrant(_) | Forward(_));
        !(starts
            || matches!(self, Lease(lease) if !lease.release)
            || self.kind() == Kind::Change
            || matches!(self, CreateBranch(_) | ImportBranch(_) | Commit(_) | Undo(_) | UpdateBranch(_)))
    }

    /// Whether the peer keeps its reply under its id, until the client says that it has it.
    pub fn is_recorded(&self) -> bool {
        use Action::*;
        let of_workspaces = matches!(self, Open(_) | Show(_) | ListWorkspaces(_) | Narrow(_) | Forward(_));
        let of_branches = matches!(self, ShowBranch(_) | ListBranches(_) | Changes(_) | BranchDiff(_));
        let of_the_host = matches!(self, Sync(_) | Log(_) | Shutdown(_) | ShowGrant(_) | ListGrants(_));
        !(matches!(self.kind(), Kind::Query | Kind::Repeatable)
            || Self::INTERNAL.contains(&self.name())
            || of_workspaces
            || of_branches
            || matches!(self, ExportBranch(_) | ImportChunk(_))
            || matches!(self, GiveSecrets(_) | Lease(_) | MarkStep(_))
            || matches!(self, PullImage(_) | ListImages(_))
            || of_the_host)
    }

    /// Whether it may create files, so that the caller's umask matters.
    pub fn makes_files(&self) -> bool {
        self.kind() == Kind::Change || matches!(self, Self::Exec(_) | Self::Git(_) | Self::RunHeld(_))
    }

    /// The handle of the command that it is about.
    pub fn command(&self) -> Option<&str> {
        match self {
            Self::Output(Output { command, .. })
            | Self::Input(Input { command, .. })
            | Self::Wait(Wait { command, .. })
            | Self::Signal(Signal { command, .. })
            | Self::Kill(Kill { command, .. })
            | Self::Ps(Ps { command, .. })
            | Self::Resize(Resize { command, .. })
            | Self::Screen(Screen { command, .. }) => Some(command),
            _ => None,
        }
    }

    /// The `caller` of an action that starts a command.
    pub fn command_caller(&mut self) -> Option<&mut Option<Caller>> {
        match self {
            Self::Exec(Exec { caller, .. })
            | Self::Git(Git { caller, .. })
            | Self::RunHeld(RunHeld { exec: Some(Exec { caller, .. }), .. }) => Some(caller),
            _ => None,
        }
    }

    /// The rules of the secrets whose values it must bring, and the `caller` that they go in.
    pub fn secrets(&mut self) -> Option<(&[String], &mut Option<Caller>)> {
        match self {
            Self::Open(Open { policy: Some(policy), caller, .. })
            | Self::Create(Create { policy: Some(policy), caller, .. })
            | Self::Rebuild(Rebuild { policy: Some(policy), caller, .. })
            | Self::Lease(Lease { more: Some(policy), caller, .. }) => Some((&policy.secrets, caller)),
            Self::AllowGrant(AllowGrant { secrets, caller, .. }) => Some((secrets, caller)),
            _ => None,
        }
    }

    /// The existing workspace that a lifecycle action names.
    pub fn manages(&self) -> Option<&str> {
        match self {
            Self::Start(Start { name, .. })
            | Self::Stop(Stop { name, .. })
            | Self::Destroy(Destroy { name, .. })
            | Self::Rebuild(Rebuild { name, .. })
            | Self::Repair(Repair { name, .. })
            | Self::Narrow(Narrow { name }) => Some(name),
            _ => None,
        }
    }

    /// How many entries its lists and maps have. Each takes far more in memory than on the wire.
    pub fn entries(&self) -> usize {
        let of_caller = |it: &Option<Caller>| {
            let Some(it) = it else { return 0 };
            let ca_files = it.upstream.as_ref().map_or(0, |it| it.ca_files.len());
            let rlimits = it.process_limits.as_ref().map_or(0, |it| it.rlimits.len());
            it.env.len() + it.secrets.len() + it.withheld.len() + rlimits + ca_files
        };
        let of_policy = |it: &Option<Policy>| {
            let Some(it) = it else { return 0 };
            let paths = [&it.allow_read, &it.allow_write, &it.allow_socket, &it.allow_device];
            let others = [&it.hide, &it.read_only, &it.allow_net, &it.secrets];
            paths.into_iter().chain(others).map(Vec::len).sum::<usize>() + it.allow_port.len() + it.env.len()
        };
        match self {
            Self::Edit(it) => it.edits.len(),
            Self::Exec(Exec { argv: words, env, caller, .. })
            | Self::RunHeld(RunHeld { exec: Some(Exec { argv: words, env, caller, .. }), .. })
            | Self::Git(Git { args: words, env, caller, .. }) => words.len() + env.len() + of_caller(caller),
            Self::Forget(Forget { ids: list, .. })
            | Self::List(List { globs: list, .. })
            | Self::Search(Search { globs: list, .. })
            | Self::Watch(Watch { globs: list, .. })
            | Self::RepoStatus(RepoStatus { paths: list, .. })
            | Self::RepoDiff(RepoDiff { paths: list, .. })
            | Self::RepoLog(RepoLog { paths: list, .. })
            | Self::BranchDiff(BranchDiff { paths: list, .. })
            | Self::Commit(Commit { paths: list, .. }) => list.len(),
            Self::Open(Open { policy, caller, .. })
            | Self::Create(Create { policy, caller, .. })
            | Self::Rebuild(Rebuild { policy, caller, .. }) => of_policy(policy) + of_caller(caller),
            Self::RequestGrant(it) => of_policy(&it.wanted),
            Self::AllowGrant(it) => of_policy(&it.part) + it.secrets.len() + of_caller(&it.caller),
            Self::Lease(it) => of_policy(&it.more) + of_policy(&it.base) + of_caller(&it.caller),
            Self::GiveSecrets(it) => of_caller(&it.caller),
            Self::PullImage(it) => of_caller(&it.caller),
            _ => 0,
        }
    }

    /// Whether the action frees resources, and so must get through when they have run out.
    pub fn relieves(&self) -> bool {
        use Action::*;
        let of_workspaces = matches!(self, Stop(_) | Destroy(_) | Gc(_) | Shutdown(_));
        of_workspaces || matches!(self, Kill(_) | Forget(_) | Abort(_) | DenyGrant(_) | RevokeGrant(_))
    }
}

impl Outcome {
    /// Whether the action was turned down before it had any effect, which leaves its id free.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Error(error) if error.effect() == Effect::None)
    }
}
