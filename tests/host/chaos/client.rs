//! A client that does numbered work, retries by id, and keeps a history of what it was told.

use super::*;

/// How many files a change rewrites or adds. A wide one is more often cut in two.
pub const WIDTH: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    /// Adds its id to `log`.
    Append,
    /// Adds its id to each of the client's files, and makes a file of that name.
    Patch,
    /// Makes a git commit with its id as the subject.
    GitCommit,
    /// Commits a branch that holds `WIDTH` files in a directory of that name.
    BranchCommit,
    /// Answers the request `ask-ID`.
    Allow,
    Deny,
}

/// One action, and the last thing that its client was told of it.
#[derive(Clone, Debug)]
pub struct Event {
    pub work: Work,
    pub client: usize,
    pub request: Request,
    pub outcome: Outcome,
}

pub type History = Vec<Event>;

pub fn own_file(client: usize, n: usize) -> String {
    format!("own/{client}/{}/{n}", n % 3)
}

pub fn prepare(tree: &Tree, client: usize) {
    (0..WIDTH).for_each(|n| tree.write(own_file(client, n), "top\n"));
}

pub struct Client<'a> {
    number: usize,
    random: StdRng,
    socket: &'a Path,
    outside: &'a Tree,
    wire: Option<Wire>,
    history: History,
}

impl<'a> Client<'a> {
    pub fn new(number: usize, seed: u64, socket: &'a Path, outside: &'a Tree) -> Self {
        Self { number, random: StdRng::seed_from_u64(seed), socket, outside, wire: None, history: Vec::new() }
    }

    pub fn work(mut self, stopped: impl Fn() -> bool) -> History {
        let number = self.number;
        for id in (0..).take_while(|_| !stopped()).map(|n| format!("{number}-{n}")) {
            match self.random.random_range(0..10) {
                0..3 => self.record(Work::Append, &id, sh(&format!("echo {id} >> log"))),
                3 if self.number == 0 => self.git_commit(&id),
                4 => self.branch_commit(&id),
                5 => self.grant(&id),
                _ => self.patch(&id),
            }
        }
        self.history
    }

    fn patch(&mut self, id: &str) {
        let rewrite =
            |n| format!("--- a/{0}\n+++ b/{0}\n@@ -1 +1,2 @@\n top\n+{id}\n", own_file(self.number, n));
        let diff = format!("--- /dev/null\n+++ b/made/{id}/file\n@@ -0,0 +1 @@\n+{id}\n");
        let diff = diff + &(0..WIDTH).map(rewrite).collect::<String>();
        self.record(Work::Patch, id, patch(diff));
    }

    fn git_commit(&mut self, id: &str) {
        // A git that was killed leaves its locks.
        self.call(&fresh_id(), "", sh("find .git -name '*.lock' -delete"));
        let args = ["commit", "--allow-empty", "-qm", id].map(String::from).into();
        self.record(Work::GitCommit, id, Git { args, ..Git::default() });
    }

    fn branch_commit(&mut self, id: &str) {
        let name = format!("b{id}");
        let add = |n| format!("--- /dev/null\n+++ b/made/{id}/{n}\n@@ -0,0 +1 @@\n+{id}\n");
        let patch = patch((0..WIDTH).map(add).collect::<String>());
        if matches!(
            self.call(&fresh_id(), "", CreateBranch { name: name.clone(), ..CreateBranch::default() }).1,
            Outcome::CreateBranch(_)
        ) && matches!(self.call(&fresh_id(), &name, patch).1, Outcome::Patch(_))
        {
            self.record(Work::BranchCommit, id, Commit { name: name.clone(), ..Commit::default() });
        }
        self.call(&fresh_id(), "", Abort { name, list_changes: false });
    }

    fn grant(&mut self, id: &str) {
        // A policy holds only so many paths.
        if self.history.iter().filter(|it| it.work == Work::Allow).count() >= 8 {
            return;
        }
        let (request, wanted) = (format!("ask-{id}"), reading(self.outside.mkdir(format!("data/{id}"))));

        match (self.call(&request, "", asking(wanted)).1, self.random.random_bool(0.5)) {
            (Outcome::Error(_), _) => {}
            (_, true) => self.record(Work::Allow, id, AllowGrant { request, ..AllowGrant::default() }),
            (_, false) => self.record(Work::Deny, id, DenyGrant { request, ..DenyGrant::default() }),
        }
    }

    fn record(&mut self, work: Work, id: &str, action: impl Into<Action>) {
        let (request, outcome) = self.call(id, "", action);
        self.history.push(Event { work, client: self.number, request, outcome });
    }

    /// Sends an action until it has an answer. Told that it had no effect, the client may leave it at that.
    fn call(&mut self, id: &str, branch: &str, action: impl Into<Action>) -> (Request, Outcome) {
        let (id, workspace, branch, action) = (id.into(), "w".into(), branch.into(), Some(action.into()));
        let request = Request { id, workspace, branch, action, ..Request::default() };
        let since = Instant::now();
        loop {
            let outcome = self.attempt(&request);
            let passing = |error: &Error| {
                error.retry() == Retry::Later
                    || (error.effect() == Effect::Unknown && error.retry() != Retry::Never)
            };
            match outcome {
                Some(Outcome::Error(ref error))
                    if passing(error) && (error.effect() != Effect::None || self.random.random_bool(0.7)) => {
                }
                Some(outcome) => return (request, outcome),
                None => self.wire = None,
            }
            assert!(since.elapsed() < PATIENCE, "no answer to {request:?}: {outcome:?}");
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    fn attempt(&mut self, request: &Request) -> Option<Outcome> {
        if self.wire.is_none() {
            self.wire = Wire::try_connect(self.socket, self.outside.owner, &[]).ok();
        }
        let wire = self.wire.as_ref()?;
        wire.send_packet(&request.encode_to_vec(), SendFlags::empty()).ok()?;
        // One connection in ten drops with its request in flight.
        self.random.random_bool(0.9).then(|| wire.recv()?.result)?
    }
}
