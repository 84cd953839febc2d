//! What a command made beside or above the workspace, where its caller would look for it in vain.
//!
//! The directories above the workspace are the cell's own, and hold little. Each is listed again only when it has
//! changed, so a command that makes nothing there costs two `stat` calls for each.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use execd_policy::SCRATCH;
use execd_proto::Suspect;
use execd_proto::suspect::Cause;
use execd_tree::parallel::lock;

use super::paths::Arguments;
use super::{Evidence, Walls, suspect};

/// A directory with more entries is not followed.
const MAX_ENTRIES: usize = 1024;
/// A second change within this time of a first may leave a directory's times as they were.
const TICK: Duration = Duration::from_millis(20);
/// What tools keep in a home without a leading dot.
const IN_HOME: [&str; 7] = ["go", "snap", "sdk", "node_modules", "nltk_data", "perl5", "R"];
/// Parts of the names that tools give to what they keep for themselves.
const OWN_NAMES: [&str; 7] = ["tmp", "temp", "cache", "lock", "sock", "jest", ".pid"];

type Names = Arc<BTreeSet<OsString>>;

/// The directories above the workspace, each with its last listing.
pub(super) struct Surroundings(Vec<(PathBuf, Mutex<Option<Listing>>)>);

struct Listing {
    changed: SystemTime,
    /// `None` if it cannot be read, or is too large.
    names: Option<Names>,
}

/// How the surroundings stood when a command started.
#[derive(Default)]
pub(super) struct Before {
    listings: Vec<Option<Names>>,
    /// What its arguments name with `..`, and when each last changed.
    named: Vec<(PathBuf, Option<SystemTime>)>,
}

pub(super) struct Made {
    path: PathBuf,
    /// The command's arguments name it with `..`.
    is_named: bool,
}

impl Surroundings {
    pub fn of(top: &Path) -> Self {
        // A cell's root is read-only.
        let above = top.ancestors().skip(1).filter(|dir| dir.parent().is_some());
        Self(above.map(|dir| (dir.into(), Mutex::default())).collect())
    }

    fn list(&self) -> impl Iterator<Item = (&Path, Option<Names>)> {
        self.0.iter().map(|(dir, last)| (dir.as_path(), list(dir, &mut lock(last))))
    }
}

fn list(dir: &Path, last: &mut Option<Listing>) -> Option<Names> {
    let changed = changed(dir)?;
    if let Some(last) = last.as_ref().filter(|it| it.changed == changed) {
        return last.names.clone();
    }
    let is_settled = changed.elapsed().is_ok_and(|age| age > TICK);
    let names = dir.read_dir().ok().map(|all| all.flatten().map(|it| it.file_name()).take(MAX_ENTRIES + 1));
    let names = names.map(BTreeSet::from_iter).filter(|it| it.len() <= MAX_ENTRIES).map(Arc::new);
    *last = is_settled.then(|| Listing { changed, names: names.clone() });
    names
}

fn changed(path: &Path) -> Option<SystemTime> {
    let found = path.symlink_metadata().ok()?;
    UNIX_EPOCH.checked_add(Duration::new(found.ctime().try_into().ok()?, found.ctime_nsec().try_into().ok()?))
}

impl Before {
    pub fn look(walls: &Walls, arguments: &[String], cwd: &Path) -> Self {
        let Some(surroundings) = &walls.surroundings else { return Self::default() };
        let climbs = arguments.iter().any(|it| it.contains("../"));
        let outside = climbs.then(|| Arguments::read(walls, arguments, cwd).outside).into_iter().flatten();
        let paths =
            outside.filter(|it| it.climbs && !walls.top.starts_with(&it.place.path)).map(|it| it.place.path);
        Self {
            listings: surroundings.list().map(|(_, names)| names).collect(),
            named: paths.map(|path| (changed(&path), path)).map(|(changed, path)| (path, changed)).collect(),
        }
    }

    /// What is new since, or was named and has changed.
    pub fn changes(&self, walls: &Walls) -> Vec<Made> {
        let named =
            self.named.iter().filter(|(path, before)| changed(path).is_some_and(|now| Some(now) != *before));
        let mut made: Vec<_> = named.map(|(path, _)| Made { path: path.clone(), is_named: true }).collect();
        for ((dir, now), before) in walls.surroundings.iter().flat_map(Surroundings::list).zip(&self.listings)
        {
            let Some((now, before)) =
                now.zip(before.as_ref()).filter(|(now, before)| !Arc::ptr_eq(now, before))
            else {
                continue;
            };
            for path in now.difference(before).map(|name| dir.join(name)) {
                // A new directory stands for all that was named in it.
                let count = made.len();
                made.retain(|it| !it.path.starts_with(&path));
                made.push(Made { is_named: made.len() < count, path });
            }
        }
        made
    }
}

/// Those of the paths `made` that are no cache or temporary file.
pub(super) fn suspects(evidence: &Evidence, made: Vec<Made>) -> Vec<Suspect> {
    let is_meant = |it: &Made| it.is_named || !is_incidental(evidence, &it.path).unwrap_or(true);
    made.into_iter().filter(is_meant).map(|it| suspect(Cause::Private, it.path, false)).collect()
}

/// In the home and the temporary directories, only a name tells what a tool made for itself.
fn is_incidental(Evidence { started, arguments, text, .. }: &Evidence, path: &Path) -> Option<bool> {
    let (walls, dir, name) = (&started.walls, path.parent()?, path.file_name()?.to_string_lossy());
    let is_temporary = SCRATCH.iter().any(|it| dir == Path::new(it));
    if (!is_temporary && Some(dir) != walls.home.as_deref()) || text.contains(&format!("../{name}")) {
        return Some(false);
    }
    let lower = name.to_ascii_lowercase();
    if name.starts_with('.') || OWN_NAMES.iter().any(|it| lower.contains(it)) {
        return Some(true);
    }
    if !is_temporary {
        return Some(IN_HOME.contains(&&*name));
    }
    // Whoever writes `/tmp/out` wants a temporary file, and a tool's own have a number or a user's name in theirs.
    let is_spelled = arguments.outside.iter().any(|it| it.place.path.starts_with(path));
    let is_plain = name.chars().all(|c| c.is_ascii_lowercase() || c == '.');
    let is_workspaces = name.starts_with(&*walls.top.file_name()?.to_string_lossy());
    Some(walls.top.parent() != Some(dir) || !(is_workspaces || (is_plain && !is_spelled)))
}
