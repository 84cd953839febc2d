//! A client that retries by id, now and then takes an id that another has, and notes all that it is told.

use super::owner::Owner;
use super::work::{Job, Work};
use super::*;

/// One answer.
#[derive(Clone, Debug)]
pub struct Event {
    pub work: Work,
    pub client: usize,
    /// Names what the request does on disk. No other request has it, whatever its id.
    pub label: String,
    pub request: Request,
    pub reply: Reply,
    /// The client did not send the request again.
    pub is_last: bool,
}

/// What an answer promises.
#[derive(Debug, PartialEq)]
pub enum Told {
    Done,
    NotDone,
    Unknown,
}

impl Event {
    pub fn told(&self) -> Told {
        match self.reply.result.as_ref().unwrap() {
            Outcome::Error(error) if error.effect() == Effect::None => Told::NotDone,
            Outcome::Error(error) if error.effect() != Effect::Applied => Told::Unknown,
            Outcome::Exec(result) | Outcome::Git(result) if how(result) != How::ExitCode(0) => Told::Unknown,
            _ => Told::Done,
        }
    }

    pub fn is_done(&self) -> bool {
        self.told() == Told::Done
    }

    /// Such as `commit: merged`, or `patch: id_conflict`.
    pub fn summary(&self) -> String {
        let answer = match self.reply.result.as_ref().unwrap() {
            Outcome::Error(error) => &error.code,
            Outcome::Commit(CommitResult { merged: Some(merged), .. }) if merged.replayed > 0 => "replayed",
            Outcome::Commit(CommitResult { merged: Some(merged), .. }) if merged.count > 0 => "merged",
            _ if self.is_done() => "done",
            _ => "failed",
        };
        let place = if self.request.branch.is_empty() { "" } else { " in a branch" };
        let is_fork = matches!(&self.request.action, Some(Action::CreateBranch(it)) if !it.from.is_empty());
        let name = match &self.work {
            Work::Fetch => "fetch",
            _ if is_fork => "fork",
            _ => self.request.action.as_ref().unwrap().name(),
        };
        format!("{name}{place}: {answer}")
    }
}

/// What the clients of a round have in common.
pub struct Shared<'a> {
    socket: PathBuf,
    pub outside: Tree,
    pub owner: Owner,
    pub servers: &'a Servers,
    pub events: Mutex<Vec<Event>>,
    ids: AtomicU64,
}

impl<'a> Shared<'a> {
    pub fn new(host: &Served, owner: Owner, servers: &'a Servers) -> Self {
        let (socket, outside) = (host.socket.clone(), host.outside.clone());
        Self { socket, outside, owner, servers, events: Mutex::default(), ids: AtomicU64::new(10_000) }
    }
}

pub struct Client<'a> {
    pub number: usize,
    pub random: StdRng,
    pub shared: &'a Shared<'a>,
    /// Of the job at hand.
    pub label: String,
    wire: Option<Wire>,
}

impl<'a> Client<'a> {
    pub fn new(number: usize, seed: u64, shared: &'a Shared<'a>) -> Self {
        Self { number, random: StdRng::seed_from_u64(seed), shared, label: String::new(), wire: None }
    }

    pub fn work(mut self, jobs: &[Job], stop: &AtomicBool) {
        for n in (0..).take_while(|_| !stop.load(Relaxed)) {
            self.label = format!("{}-{n}", self.number);
            jobs.choose(&mut self.random).unwrap()(&mut self);
        }
    }

    /// Sends an action whose effects the checker counts. Told that it had none, the client may leave it at that.
    pub fn record(&mut self, work: Work, place: &str, action: impl Into<Action>) -> Event {
        let id = self.id();
        self.send(work, id, place, action.into(), 0.3)
    }

    /// Sends an action that the rest of the job needs. Gives its id, if it was done.
    pub fn step(&mut self, place: &str, action: impl Into<Action>) -> Option<String> {
        let action = action.into();
        loop {
            let id = self.id();
            let event = self.send(Work::Step, id, place, action.clone(), 0.0);
            if !event.reply.error().is_some_and(|it| it.is(Code::IdConflict)) {
                return event.is_done().then_some(event.request.id);
            }
        }
    }

    /// Sends an action that is harmless to repeat, under an id of its own.
    pub fn ask(&mut self, work: Work, place: &str, action: impl Into<Action>) -> Event {
        self.send(work, fresh_id(), place, action.into(), 0.0)
    }

    /// One in eight is that of a request which is in flight, or has just been answered.
    fn id(&mut self) -> String {
        let (ids, back) = (&self.shared.ids, self.random.random_range(1..=3));
        let number =
            if self.random.random_ratio(1, 8) { ids.load(Relaxed) - back } else { ids.fetch_add(1, Relaxed) };
        format!("id{number}")
    }

    /// `place` is `WORKSPACE` or `WORKSPACE@BRANCH`.
    fn send(&mut self, work: Work, id: String, place: &str, action: Action, gives_up: f64) -> Event {
        let (workspace, branch) = place.split_once('@').unwrap_or((place, ""));
        let (workspace, branch, action) = (workspace.into(), branch.into(), Some(action));
        let request = Request { id, workspace, branch, action, ..Request::default() };
        let since = Instant::now();
        loop {
            let reply = self.attempt(&request);
            assert!(since.elapsed() < 5 * PATIENCE, "no answer to {request:?}: {reply:?}");
            if let Some(reply) = reply {
                let is_last = reply.error().is_none_or(|error| match error.effect() {
                    Effect::None => error.retry() != Retry::Later || self.random.random_bool(gives_up),
                    Effect::Applied => true,
                    _ => error.retry() == Retry::Never,
                });
                let (work, client, label, request) =
                    (work.clone(), self.number, self.label.clone(), request.clone());
                let event = Event { work, client, label, request, reply, is_last };
                self.shared.events.lock().unwrap().push(event.clone());
                if is_last {
                    return event;
                }
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    fn attempt(&mut self, request: &Request) -> Option<Reply> {
        let connect = || Wire::try_connect(&self.shared.socket, self.shared.outside.owner, &[]).ok();
        let wire = self.wire.take().or_else(connect)?;
        wire.send_packet(&request.encode_to_vec(), SendFlags::empty()).ok()?;
        // One connection in ten drops with its request in flight.
        let reply = self.random.random_bool(0.9).then(|| wire.recv())??;
        self.wire = Some(wire);
        Some(reply)
    }
}
