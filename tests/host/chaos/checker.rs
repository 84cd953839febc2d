//! Judges a round by what the clients were told, what the owner did and what is on disk, and knows nothing else.

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::client::Told;
use super::owner::shared_file;
use super::round::SECRET;
use super::work::{JUNK, WIDTH, Work, image, own_file};
use super::*;
use crate::images::rig::Stored;

/// All the errors that this work may get. `internal` is not among them.
const EXPECTED: [Code; 6] = {
    use Code::*;
    [Busy, Conflict, Disconnected, IdConflict, Io, OutcomeUnknown]
};

pub fn check(round: &Round) -> Vec<String> {
    let (wire, events) = (round.host.connect().to("w"), round.shared.events.lock().unwrap());
    for workspace in ["w", "r"] {
        // Any action has the workspace recover first.
        let wire = round.host.connect().to(workspace);
        eventually("the workspace runs", || wire.call(Stat::default()).is_ok());
    }
    let commits = round.host.tree.git_text(&["log", "--format=%s"]);
    let mut faults = Vec::new();
    for event in &*events {
        let fault = judge_answer(event, &events).or_else(|| judge_effects(event, round, &wire, &commits));
        let Event { label, request: Request { id, .. }, reply, .. } = event;
        faults.extend(
            fault.map(|fault| format!("{label} ({id}, {}) {fault}: {:?}", event.summary(), reply.result)),
        );
    }
    [faults, owners_work(round, &commits), litter(round, &wire), secrets_on_disk(&round.host)].concat()
}

fn count(text: &str, wanted: &str) -> usize {
    text.lines().filter(|line| *line == wanted).count()
}

/// What is wrong with an answer, whatever the disk holds.
fn judge_answer(event: &Event, all: &[Event]) -> Option<&'static str> {
    // The id of an answer to a grant is the user's, and no workspace's.
    let scope = |it: &Request| {
        it.action.as_ref().unwrap().needs_workspace().then(|| (it.workspace.clone(), it.branch.clone()))
    };
    let is_rival = |it: &&Event| it.request.id == event.request.id && it.request != event.request;
    let mut rivals = all.iter().filter(is_rival).filter(|it| scope(&it.request) == scope(&event.request));
    match (event.reply.result.as_ref().unwrap(), &event.work) {
        (Outcome::Error(error), _) if !EXPECTED.iter().any(|it| error.is(*it)) => {
            Some("got an error that it never should")
        }
        (Outcome::Error(error), _) if error.is(Code::IdConflict) => {
            rivals.next().is_none().then_some("was refused an id that nobody else has")
        }
        (Outcome::Error(error), _)
            if event.told() == Told::NotDone && error.is(Code::Io) && error.retry() != Retry::Later =>
        {
            Some("was not told to try again")
        }
        (Outcome::Error(_), _) if event.is_last && event.told() == Told::Unknown => {
            let is_command = matches!(event.request.action, Some(Action::Exec(_) | Action::Checkpoint(_)));
            (!is_command).then_some("was left in doubt, though recovery can tell")
        }
        (Outcome::Error(_), _) => None,
        (Outcome::Read(read), Work::Follow(lines)) if event.reply.behind.is_empty() => {
            let text = String::from_utf8_lossy(&read.data);
            lines
                .iter()
                .any(|it| count(&text, it) != 1)
                .then_some("lacks the owner's edit, and is not behind")
        }
        _ => rivals.any(|it| it.reply.error().is_none()).then_some("shares its id with another that ran"),
    }
}

fn judge_effects(event: &Event, round: &Round, wire: &Wire, commits: &str) -> Option<&'static str> {
    let parts = event.is_last.then(|| parts(event, round, wire, commits))?;
    Some(match (parts.iter().min()?, parts.iter().max()?, event.told()) {
        (_, 2.., _) => "ran twice",
        (0, 1, _) => "is half made",
        (0, _, Told::Done) => "was acknowledged and lost",
        (1, _, Told::NotDone) => "happened, though it was said to have no effect",
        // A refusal leaves the id free, and a pull has none.
        (.., Told::NotDone) => return None,
        _ if event.work == Work::Pull || wire.exchange(&event.request).result == event.reply.result => {
            return None;
        }
        _ => "has another answer now",
    })
}

/// How often each part of it happened.
fn parts(
    Event { work, client, label, request, .. }: &Event,
    round: &Round,
    wire: &Wire,
    commits: &str,
) -> Vec<usize> {
    let tree = if request.workspace == "r" { &round.shared.owner.rewound } else { &round.host.tree };
    let lines_in =
        |tree: &Tree, path: String| count(&fs::read_to_string(tree.path(path)).unwrap_or_default(), label);
    let with = |files: Vec<String>| -> Vec<usize> {
        let counts = files.into_iter().chain([shared_file(*client)]).map(|it| lines_in(tree, it));
        counts.chain([tree.has(format!("made/{label}")).into()]).collect()
    };
    let patched =
        || with((0..WIDTH).map(|n| own_file(*client, n)).chain([format!("made/{label}/file")]).collect());
    let landed = || with((0..WIDTH).map(|n| format!("made/{label}/{n}")).collect());
    let taken_back =
        |parts: Vec<usize>| parts.into_iter().map(|it| if it < 2 { 1 - it } else { it }).collect();
    let state =
        |request: &str| wire.call(ShowGrant { request: request.into(), wait: false }).map(|it| it.state());
    let shown = || {
        wire.describe()
            .policy
            .unwrap()
            .allow_read
            .iter()
            .filter(|it| it.ends_with(&format!("/{label}")))
            .count()
    };
    match work {
        Work::Step | Work::Follow(_) => Vec::new(),
        Work::Append => vec![lines_in(tree, "log".into())],
        Work::Patch => patched(),
        Work::Rewind => taken_back(patched()),
        Work::Commit { with_git } => {
            landed().into_iter().chain(with_git.then(|| count(commits, label))).collect()
        }
        Work::Undo => taken_back(landed()),
        Work::Allow(request) => vec![(state(request) == Ok(GrantState::Allowed)).into(), shown()],
        Work::Deny(request) => vec![usize::from(state(request) == Ok(GrantState::Denied)) + shown()],
        Work::Fetch => {
            vec![
                round
                    .heard
                    .iter()
                    .filter(|it| it.path()[1..] == *label && it.header("x-key") == SECRET)
                    .count(),
            ]
        }
        Work::Pull => {
            let (id, images) = (image(label).id(), wire.call(ListImages::default()).unwrap().images);
            let files = Stored::of(&round.host).tree(&id);
            let listed = images.iter().filter(|it| it.id == id).count();
            (0..WIDTH).map(|n| lines_in(&files, n.to_string())).chain([listed]).collect()
        }
    }
}

fn owners_work(round: &Round, commits: &str) -> Vec<String> {
    let (done, mut faults) = (round.shared.owner.done.lock().unwrap(), Vec::new());
    for (path, line) in &done.edits {
        let times = count(&fs::read_to_string(path).unwrap_or_default(), line);
        faults.extend((times != 1).then(|| format!("the owner's edit {line} is in {path:?} {times} times")));
    }
    let lost = done.commits.iter().filter(|subject| count(commits, subject) != 1);
    faults.extend(lost.map(|subject| format!("the owner's commit {subject} is lost")));
    // The owner stages nothing, so an index that differs from HEAD would have their next commit take work back.
    let git = round
        .host
        .tree
        .command("sh")
        .args(["-c", "git fsck --no-dangling && git diff --cached --stat --exit-code"])
        .run();
    faults.extend(
        (git.code != Some(0)).then(|| format!("the repository is damaged: {}{}", git.text(), git.stderr)),
    );
    faults
}

/// What should be gone once all is quiet.
fn litter(round: &Round, wire: &Wire) -> Vec<String> {
    let found = round.host.outside.sh(&format!(
        "find work rewound -name '.execd-*' -printf '%p was staged and left\\n' -o -name '*.lock' -printf '%p is a stale lock\\n' \
         -o -name {JUNK} -printf '%p was taken back, and has landed\\n'"
    ));
    let open = wire.call(ListBranches::default()).unwrap().branches;
    let open =
        open.into_iter().map(|it| format!("the branch {} is open, though nobody was told so", it.name));
    found.lines().map(String::from).chain(open).collect()
}

/// In the state directory, the workspaces, the home or the host's log.
pub fn secrets_on_disk(host: &Served) -> Vec<String> {
    let found = Command::new("grep").args(["-rlsF", SECRET]).arg(&host.outside.root).run().text();
    found.lines().map(|path| format!("the secret is in {path}")).collect()
}

/// The log of the last host, which also tells how its children died.
pub fn panics(host: &Served) -> Vec<String> {
    host.outside.read("log").lines().filter(|line| line.contains("panicked")).map(String::from).collect()
}

pub fn outlives(process: &OwnedFd, time: Duration) -> bool {
    poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&Timespec::try_from(time).unwrap())) == Ok(0)
}

/// What outlives a host that was killed. A cell's commands and mounts end with its first process.
pub fn leftovers(host: &Served, children: &[OwnedFd]) -> Vec<String> {
    let processes = children.iter().find(|it| outlives(it, PATIENCE)).map(|_| "a process is left".to_owned());
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
    let mounts = mounts.lines().filter(|line| line.contains(&path_str(&host.outside)));
    mounts.map(|line| format!("a mount is left: {line}")).chain(processes).collect()
}
