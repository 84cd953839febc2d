//! Which walls a command may have met, as far as the inside of its cell can tell.
//!
//! When a command fails, [`complaints`] picks the lines of its output that speak of trouble. [`paths`], [`programs`],
//! [`ports`] and [`variables`] check what those name against the cell, and give [`Suspect`]s. Whatever its exit code,
//! [`private`] finds what it made beside the workspace, and [`git`] which config it was refused. A host then decides
//! which suspects are walls, and words them. Without one, [`alone`] does.

mod alone;
mod complaints;
mod git;
mod paths;
mod ports;
mod private;
mod programs;
mod variables;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::ending::How;
use execd_proto::suspect::Cause;
use execd_proto::{Ending, Suspect, path};
use execd_tree::Root;

use self::complaints::Complaint;
pub use self::git::git_refused;
use self::paths::Arguments;
pub use self::ports::loopback_listeners;
use crate::context::blocking;
use crate::process::Env;

/// The walls that one ending names.
pub const MAX_WALLS: usize = 3;
/// The suspects in one ending.
pub const MAX_SUSPECTS: usize = 24;
/// A longer path or name is no suspect.
pub const MAX_SUBJECT: usize = 512;
/// The room in an ending for the text of its suspects.
const SUSPECT_BYTES: usize = 3 << 10;
/// How much of the end of a failed command's output is read.
const OUTPUT_BYTES: usize = 32 << 10;
/// How much of a command's arguments is read.
const ARGUMENT_BYTES: usize = 8 << 10;

pub(crate) const LIMITS: &[(&str, u64)] =
    &[("walls", MAX_WALLS as u64), ("wall_output_bytes", OUTPUT_BYTES as u64)];

/// What lasts from one command to the next.
pub(crate) struct Walls {
    root: Arc<Root>,
    /// The workspace's real, absolute path.
    top: PathBuf,
    home: Option<PathBuf>,
    /// Absent without a host, since nothing is private then.
    surroundings: Option<private::Surroundings>,
}

/// How a command was started.
pub(crate) struct Started {
    walls: Arc<Walls>,
    arguments: Vec<String>,
    cwd: PathBuf,
    path: String,
    /// The names of its variables.
    variables: BTreeSet<String>,
    /// The names of its caller's other variables.
    withheld: Vec<String>,
    ssh_agent: Option<PathBuf>,
    before: private::Before,
}

/// What is known of a command that has ended.
struct Evidence<'a> {
    started: &'a Started,
    arguments: Arguments,
    /// The end of its output, without escape sequences.
    text: &'a str,
    /// Last first.
    complaints: Vec<Complaint<'a>>,
}

impl Walls {
    pub fn new(root: Arc<Root>, top: PathBuf, env: &Env, hosted: bool) -> Self {
        let surroundings = hosted.then(|| private::Surroundings::of(&top));
        Self { root, top, home: env.get("HOME").map(PathBuf::from), surroundings }
    }

    /// Call it just before a command starts.
    pub fn start(
        self: &Arc<Self>,
        argv: &[Vec<u8>],
        env: &Env,
        cwd: PathBuf,
        withheld: Vec<String>,
    ) -> Started {
        let mut room = ARGUMENT_BYTES;
        let kept = argv.iter().map_while(|argument| {
            let kept = &argument[..argument.len().min(room)];
            room = room.checked_sub(1)?.saturating_sub(kept.len());
            Some(String::from_utf8_lossy(kept).into_owned())
        });
        let arguments: Vec<_> = kept.collect();
        Started {
            before: private::Before::look(self, &arguments, &cwd),
            walls: self.clone(),
            arguments,
            cwd,
            path: env.get("PATH").cloned().unwrap_or_default(),
            variables: env.keys().cloned().collect(),
            withheld,
            ssh_agent: env.get(variables::SSH_AGENT).map(PathBuf::from),
        }
    }

    /// A path's place in the workspace, if it has one.
    fn inside<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        path.strip_prefix(&self.top).ok()
    }
}

impl Started {
    /// Adds the suspects to the command's ending. Call it once the ending has its `left_behind`.
    pub async fn explain(self, tag: u64, output: Vec<u8>, ending: &mut Ending) {
        let (made, config) = (self.before.changes(&self.walls), git::take(tag));
        let has_failed = !ending.succeeded() && !ending.killed && !ending.out_of_memory;
        if !has_failed && made.is_empty() && config.is_none() && !complaints::may_blame_git(&output) {
            return;
        }
        let (walls, how) = (self.walls.clone(), ending.how.clone().filter(|_| has_failed));
        let mut suspects = blocking(move || Ok(self.suspects(&output, how, made))).await.unwrap_or_default();
        suspects.splice(..0, config.map(|it| suspect(Cause::Git, it, false)));
        // Those have a line already, with the reason.
        let left =
            ending.left_behind.iter().filter_map(|it| Some(walls.top.join(path::from_wire(&it.path)?)));
        let left: Vec<_> = left.collect();
        suspects.retain(|it| !left.iter().any(|path| path.starts_with(&it.subject)));
        match walls.surroundings {
            Some(_) => ending.suspects = bounded(suspects),
            None => ending.walls = bounded(suspects).iter().filter_map(alone::wall).take(MAX_WALLS).collect(),
        }
    }

    fn suspects(&self, output: &[u8], failure: Option<How>, made: Vec<private::Made>) -> Vec<Suspect> {
        // A tool may go on for long after git has failed it.
        let read = if failure.is_some() { OUTPUT_BYTES } else { output.len() };
        let text = complaints::plain(&output[output.len().saturating_sub(read)..]);
        let lines: Vec<_> = text.lines().collect();
        let mut complaints = complaints::find(&lines);
        complaints.retain(|it| failure.is_some() || it.is_refusal());
        let mut arguments = Arguments::read(&self.walls, &self.arguments, &self.cwd);
        let entered =
            lines.iter().rev().find_map(|it| it.split_once(": Entering directory '")?.1.strip_suffix('\''));
        if let Some(dir) = entered.map(Path::new).filter(|it| self.walls.inside(it).is_some()) {
            arguments.cwd = dir.into();
        }
        let evidence = Evidence { started: self, arguments, text: &text, complaints };
        let mut suspects = paths::refused(&evidence);
        match &failure {
            None => suspects.retain(|it| it.cause() == Cause::Git),
            Some(how) => {
                suspects.extend(programs::suspects(&evidence, how));
                suspects.extend(paths::missing(&evidence, how));
                suspects.extend(ports::suspects(&evidence, how));
            }
        }
        suspects.extend(private::suspects(&evidence, made));
        // Last, so that what the caller has withheld never crowds out a suspect that an agent would be told of.
        suspects.extend(failure.iter().flat_map(|_| variables::suspects(&evidence)));
        suspects
    }
}

/// Those that fit an ending, each once, and guesses last.
fn bounded(mut suspects: Vec<Suspect>) -> Vec<Suspect> {
    suspects.sort_by_key(|it| it.guess);
    let (mut seen, mut bytes) = (BTreeSet::new(), 0);
    suspects.retain(|it| {
        it.subject.len() <= MAX_SUBJECT && seen.insert((it.cause, it.subject.clone(), it.directories.clone()))
    });
    let fits = |it: &Suspect| {
        bytes += it.subject.len() + it.directories.iter().map(String::len).sum::<usize>();
        bytes <= SUSPECT_BYTES
    };
    suspects.into_iter().take(MAX_SUSPECTS).take_while(fits).collect()
}

fn suspect(cause: Cause, subject: impl AsRef<Path>, guess: bool) -> Suspect {
    Suspect { cause: cause.into(), subject: path::to_wire(subject), guess, ..Suspect::default() }
}
