//! One of the host's own actions, as the ledger knows it. Its change and its reply are recorded in one transaction,
//! so a crash leaves both or neither.

use execd_proto::{Action, Digest, Effect, Outcome, Reply, Request, Result, Retry, Workspace};

use super::{Change, Entry, Intent, Known, Record, Reservation, RunPlan, Scope, Store, Who};

#[derive(Clone, Debug)]
pub(crate) struct Operation {
    pub(super) scope: Scope,
    pub(super) intent: Intent,
    /// Nothing is to be changed or recorded.
    pub dry_run: bool,
}

impl Operation {
    /// For an action whose id belongs to the caller's uid.
    pub fn new(who: Who, request: &Request, action: &Action, workspace: &str, dry_run: bool) -> Self {
        let entry = Entry::new(who, &request.id, action.name(), &super::subject(action));
        let intent = Intent {
            digest: Digest::of(action).0,
            provable: true,
            entry: Entry { workspace: workspace.into(), ..entry },
            ephemeral: request.ephemeral,
            run: None,
        };
        Self { scope: Scope::user(who.uid), intent, dry_run }
    }

    /// For an action whose id belongs to a workspace or a branch.
    pub fn within(key: i64, workspace: &Workspace, who: Who, request: &Request, action: &Action) -> Self {
        let mut intent = Self::new(who, request, action, "", false).intent;
        intent.entry = intent.entry.within(workspace);
        Self::begun(Scope::workspace(key), intent)
    }

    /// For an action that the store has an intent of.
    pub fn begun(scope: Scope, intent: Intent) -> Self {
        Self { scope, intent, dry_run: false }
    }

    pub fn with_plan(mut self, plan: RunPlan) -> Self {
        self.intent.run = Some(plan);
        self
    }

    pub fn plan(&self) -> Option<&RunPlan> {
        self.intent.run.as_ref()
    }

    pub fn id(&self) -> &str {
        &self.intent.entry.id
    }

    pub fn who(&self) -> Who {
        self.intent.entry.who
    }

    pub async fn reserve(&self, store: &Store) -> Result<(Reservation, Known)> {
        store.reserve((self.scope, self.id()), self.who().uid, Digest(self.intent.digest)).await
    }

    /// Runs `handler` unless the id has an answer. The handler records success; failure is recorded here.
    pub async fn once<F>(self, store: &Store, handler: impl FnOnce(Self) -> F) -> Result<Reply>
    where
        F: Future<Output = Result<Reply>>,
    {
        let (_reservation, known) = self.reserve(store).await?;
        if let Known::Answered(recorded) = known {
            return Ok(*recorded);
        }
        let error = match handler(self.clone()).await {
            Ok(reply) => return Ok(reply),
            Err(error) => error,
        };
        // An answer that a later one may better is not recorded, nor the refusal of a retry that was not reached.
        let is_final = match error.effect() {
            Effect::None => matches!(known, Known::Nothing),
            _ => error.retry() != Retry::Later,
        };
        let reply = self.reply(Outcome::Error(error));
        if is_final && !self.dry_run {
            let _ = store.write(|change| self.settle(change, None, &reply)).await;
        }
        Ok(reply)
    }

    /// The answer that recovery has given this id since it was reserved.
    pub async fn replay(&self, store: &Store) -> Result<Option<Reply>> {
        match store.look_up(self.scope, self.who().uid, self.id(), Digest(self.intent.digest)).await? {
            Known::Answered(reply) => Ok(Some(*reply)),
            _ => Ok(None),
        }
    }

    pub fn reply(&self, outcome: Outcome) -> Reply {
        Reply::new(self.intent.entry.id.clone(), &self.intent.entry.action, outcome)
    }

    /// Holds the id for work that the next host would finish.
    pub fn intend(&self, change: &Change) -> rusqlite::Result<()> {
        change.intend(self.scope, &self.intent)
    }

    /// Frees the id after such work was taken back.
    pub fn release(&self, change: &Change) -> rusqlite::Result<()> {
        change.release(self.scope, self.id())
    }

    /// Records `reply` as the action's answer, and as something that happened to the workspace `on`.
    pub fn settle(&self, change: &Change, on: Option<&Record>, reply: &Reply) -> rusqlite::Result<()> {
        let mut intent = self.intent.clone();
        if let Some(record) = on {
            intent.entry = intent.entry.on(record);
        }
        change.settle(self.scope, &intent, reply)
    }

    /// Records `reply` in place of the answer so far.
    pub fn amend(&self, change: &Change, on: Option<&Record>, reply: &Reply) -> rusqlite::Result<()> {
        change.retract(self.scope, self.id())?;
        self.settle(change, on, reply)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use execd_proto::{Call, Code, Error, Stop};

    use super::*;

    fn stop(name: &str) -> Operation {
        let request = Request { id: "id".into(), ..Request::default() };
        let who = Who { uid: 7, role: super::super::Role::Operator };
        Operation::new(who, &request, &Stop { name: name.into(), dry_run: false }.into(), name, false)
    }

    /// Yields on the way, so that another request can come meanwhile.
    async fn perform(store: &Store, operation: Operation, runs: &Cell<u32>) -> Result<Reply> {
        let handler = async |operation: Operation| {
            runs.set(runs.get() + 1);
            tokio::task::yield_now().await;
            let reply = operation.reply(Stop::wrap(Workspace::default()));
            store.write(|change| operation.settle(change, None, &reply)).await.map(|()| reply)
        };
        operation.once(store, handler).await
    }

    #[tokio::test]
    async fn an_id_runs_once_and_serves_one_request_in_flight_and_after_a_restart() {
        let (state, runs) = (tempfile::tempdir().unwrap(), Cell::new(0));
        for first_is_replayed in [false, true] {
            let (store, _) = Store::open(state.path()).unwrap();
            let send = |name| perform(&store, stop(name), &runs);
            let (first, same, other) = tokio::join!(biased; send("a"), send("a"), send("b"));
            assert_eq!((first.unwrap().replayed, same.unwrap().replayed), (first_is_replayed, true));
            assert!(other.unwrap_err().is(Code::IdConflict));
            assert_eq!(runs.get(), 1);
        }
    }

    #[tokio::test]
    async fn a_refusal_frees_its_id_and_an_intent_holds_it_across_a_crash() {
        let state = tempfile::tempdir().unwrap();
        let (store, _) = Store::open(state.path()).unwrap();
        let refused = stop("a").once(&store, async |_| Err(Error::invalid("no", "Stop."))).await.unwrap();
        assert!(refused.error().is_some());
        assert!(matches!(stop("b").reserve(&store).await, Ok((_, Known::Nothing))));
        store.write(|change| stop("b").intend(change)).await.unwrap();
        drop(store);

        let (store, _) = Store::open(state.path()).unwrap();
        assert!(matches!(stop("b").reserve(&store).await, Ok((_, Known::Begun(_)))));
        assert!(stop("a").reserve(&store).await.is_err_and(|error| error.is(Code::IdConflict)));
    }
}
