//! Judges a run by what the clients were told and by what is on disk, and knows nothing else.

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::client::{Event, WIDTH, Work, own_file};
use super::*;

/// How often each kind of work got each kind of answer.
pub type Tally = BTreeMap<String, usize>;

/// What an answer promises.
#[derive(Debug, PartialEq)]
enum Told {
    Done,
    NotDone,
    Unknown,
}

fn told(outcome: &Outcome) -> Told {
    match outcome {
        Outcome::Error(error) if error.effect() == Effect::None => Told::NotDone,
        Outcome::Error(error) if error.effect() != Effect::Applied => Told::Unknown,
        Outcome::Exec(result) | Outcome::Git(result) if how(result) != How::ExitCode(0) => Told::Unknown,
        _ => Told::Done,
    }
}

pub fn check(host: &Served, history: &[Event], tally: &mut Tally) -> Vec<String> {
    let wire = host.connect().to("w");
    // Any action has the workspace recover first.
    eventually("the workspace runs", || wire.call(Stat::default()).is_ok());
    let (tree, mut faults) = (&host.tree, Vec::new());
    let commits = tree.git_text(&["log", "--format=%s"]);
    let policy = wire.describe().policy.unwrap();
    let lines = |path: &str| fs::read_to_string(tree.path(path)).unwrap_or_default();

    for Event { work, client, request, outcome } in history {
        let id = &request.id;
        let count = |text: &str| text.lines().filter(|line| line == id).count();
        let state = || wire.call(ShowGrant { request: format!("ask-{id}"), wait: false }).unwrap().state();
        let shown = policy.allow_read.iter().filter(|path| path.ends_with(&format!("/{id}"))).count();
        // How often each part of it happened.
        let parts: Vec<usize> = match work {
            Work::Append => vec![count(&lines("log"))],
            Work::GitCommit => vec![count(&commits)],
            Work::Patch => {
                let files = (0..WIDTH).map(|n| own_file(*client, n)).chain([format!("made/{id}/file")]);
                files
                    .map(|path| count(&lines(&path)))
                    .chain([tree.has(format!("made/{id}")).into()])
                    .collect()
            }
            Work::BranchCommit => (0..WIDTH).map(|n| count(&lines(&format!("made/{id}/{n}")))).collect(),
            Work::Allow => vec![(state() == GrantState::Allowed).into(), shown],
            Work::Deny => vec![usize::from(state() == GrantState::Denied) + shown],
        };
        let told = told(outcome);
        *tally.entry(format!("{work:?}: {told:?}").to_lowercase()).or_default() += 1;
        let provable = !matches!(work, Work::Append | Work::GitCommit);
        let fault = match (parts.iter().min().unwrap(), parts.iter().max().unwrap(), &told) {
            (_, 2.., _) => "ran twice",
            (0, 1, _) => "is half made",
            (0, _, Told::Done) => "was acknowledged and lost",
            (1, _, Told::NotDone) => "happened, though it was said to have no effect",
            (.., Told::Unknown) if provable => "was left in doubt, though recovery can tell",
            (.., Told::NotDone) => continue,
            _ if wire.exchange(request).result.unwrap() != *outcome => "has another answer now",
            _ => continue,
        };
        faults.push(format!("{work:?} {id} {fault}: {outcome:?}"));
    }
    let staged = tree.snapshot().into_keys().filter(|path| path.to_string_lossy().contains(".execd-"));
    faults.extend(staged.map(|path| format!("{path:?} was staged and left")));
    faults
}

/// What outlives a host that was killed. A cell's commands and mounts end with its first process.
pub fn leftovers(host: &Served, cells: &[OwnedFd]) -> Vec<String> {
    let patience = Timespec::try_from(PATIENCE).unwrap();
    let lives = |cell: &&OwnedFd| poll(&mut [PollFd::new(cell, PollFlags::IN)], Some(&patience)) == Ok(0);
    let processes = cells.iter().find(lives).map(|_| "a cell is left".to_owned());
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
    let mounts = mounts.lines().filter(|line| line.contains(&path_str(&host.outside)));
    mounts.map(|line| format!("a mount is left: {line}")).chain(processes).collect()
}
