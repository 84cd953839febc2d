//! The paths that a command complains of, checked against what the cell shows.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use execd_policy::{SCRATCH, SYSTEM, settings, trace};
use execd_proto::Suspect;
use execd_proto::ending::How;
use execd_proto::suspect::Cause;
use rustix::fs::{Access, Mode, OFlags, StatVfsMountFlags, access, statvfs};
use rustix::io::Errno;

use super::complaints::{Complaint, Trouble, Word, is_path, words};
use super::{Evidence, Walls, suspect};
use crate::git::{GIT, in_git_directory};

/// Whoever misses one of these needs its whole directory.
const MANIFESTS: [&str; 10] = [
    "Cargo.toml",
    "package.json",
    "go.mod",
    "pyproject.toml",
    "setup.py",
    "pom.xml",
    "build.gradle",
    "CMakeLists.txt",
    "Makefile",
    GIT,
];
/// Signs that a path was to be connected to.
const CONNECTING: [&str; 4] = ["socket", "connect", "unix", ".sock"];
/// Signs of a test's report or a server's log, whose paths may be URLs or made up.
const REPORTING: [&str; 7] = ["assert", "expect", "404", "get /", "post /", "route", "warning"];
/// What is said when the GPU's devices are missing.
const NO_GPU: [&str; 3] =
    ["communicate with the NVIDIA driver", "no NVIDIA driver", "no CUDA-capable device"];
const MAX_ARGUMENT_PATHS: usize = 16;

/// Where a path leads in the cell.
pub(super) struct Place {
    /// Free of symlinks.
    pub path: PathBuf,
    /// The path itself, or else the nearest directory above it that exists.
    pub nearest: PathBuf,
}

impl Place {
    /// `None` for a path through /proc, which means something else to execd than to a command.
    pub fn of(path: &Path) -> Option<Self> {
        let mut place = Self { path: "/".into(), nearest: "/".into() };
        for step in trace(path) {
            match step.is_link {
                _ if step.path.starts_with("/proc") => return None,
                Ok(true) => continue,
                Ok(false) => place.nearest.clone_from(&step.path),
                Err(_) => {}
            }
            place.path = step.path;
        }
        Some(place)
    }

    pub fn exists(&self) -> bool {
        self.path == self.nearest
    }

    /// Whether it is missing here and need not be outside. The workspace and the system are the same on both sides.
    pub fn may_be_unshown(&self, walls: &Walls) -> bool {
        let same = SYSTEM.iter().chain(&["/sys", "/.execd"]).any(|dir| self.path.starts_with(dir));
        !self.exists() && !same && walls.inside(&self.path).is_none()
    }

    /// Whether it would be new in a directory above the workspace that commands may not change.
    fn is_in_closed_surroundings(&self, walls: &Walls) -> bool {
        !self.exists()
            && walls.top.starts_with(&self.nearest)
            && access(&self.nearest, Access::WRITE_OK).is_err()
    }

    /// The first directory or file on the way that is missing.
    fn first_missing(&self) -> &Path {
        self.path.ancestors().find(|it| it.parent() == Some(&self.nearest)).unwrap_or(&self.path)
    }
}

/// The paths in a command's arguments.
pub(super) struct Arguments {
    /// Where relative paths count from, after any `cd` or `-C`.
    pub cwd: PathBuf,
    /// Those that lead out of the workspace.
    pub outside: Vec<Argument>,
}

pub(super) struct Argument {
    pub place: Place,
    /// It is spelled with `..`.
    pub climbs: bool,
    /// Output is sent there with `>`.
    is_written: bool,
}

impl Arguments {
    pub fn read(walls: &Walls, arguments: &[String], cwd: &Path) -> Self {
        let mut read = Self { cwd: cwd.into(), outside: Vec::new() };
        let mut previous = String::new();
        for argument in arguments {
            let line = argument.replace("${HOME}", "~").replace("$HOME", "~");
            let all = match is_path(&line) && !line.contains([';', '&', '|', '\n']) {
                true => vec![&*line],
                false => words(&line).into_iter().map(|it| it.text).collect(),
            };
            for word in all {
                let is_entered = ["cd", "-C"].contains(&&*std::mem::replace(&mut previous, word.into()));
                // As in `-I../include`.
                let word = word.strip_prefix('-').and_then(|it| it.get(1..)).unwrap_or(word);
                let is_wanted = is_entered || (is_path(word) && read.outside.len() < MAX_ARGUMENT_PATHS);
                let Some(place) = is_wanted.then(|| walls.place(&read.cwd, word)).flatten() else { continue };
                if is_entered && place.exists() {
                    read.cwd = place.path;
                } else if walls.inside(&place.path).is_none() {
                    let precedes =
                        |(at, _): (usize, &str)| line[..at].trim_end_matches([' ', '"', '\'']).ends_with('>');
                    let is_written = line.match_indices(word).any(precedes);
                    read.outside.push(Argument { place, climbs: word.contains("../"), is_written });
                }
            }
        }
        read
    }

    /// Whether they name this path, or a missing directory above it.
    fn name(&self, path: &Path) -> bool {
        self.outside.iter().any(|it| !it.place.exists() && path.starts_with(&it.place.path))
    }

    fn write(&self, path: &Path) -> bool {
        self.outside.iter().any(|it| it.is_written && it.place.path == path)
    }
}

impl Walls {
    /// Where a word leads from a directory.
    pub(super) fn place(&self, from: &Path, word: &str) -> Option<Place> {
        match word.strip_prefix("~/") {
            Some(rest) => Place::of(&self.home.as_ref()?.join(rest)),
            None => Place::of(&from.join(word)),
        }
    }

    /// Whether commands keep their own files there, so that one may well be missing for a reason of theirs.
    fn is_scratch(&self, dir: &Path) -> bool {
        if SCRATCH.iter().any(|it| dir == Path::new(it)) {
            return true;
        }
        match self.home.as_ref().and_then(|home| dir.strip_prefix(home).ok()) {
            _ if self.top.starts_with(dir) => false,
            Some(in_home) => in_home.components().count() > 1,
            None => SCRATCH.iter().any(|it| dir.starts_with(it)),
        }
    }
}

/// The paths that the command did not find, and that the machine may have.
pub(super) fn missing(evidence: &Evidence, how: &How) -> Vec<Suspect> {
    let Evidence { started, arguments, text, complaints } = evidence;
    let complaints: Vec<_> = complaints.iter().filter(|it| !it.is_refusal()).collect();
    let mut suspects: Vec<_> = complaints.iter().flat_map(|it| missed_in(evidence, it)).collect();
    if NO_GPU.iter().any(|it| text.contains(it)) && !Path::new("/dev/nvidiactl").exists() {
        suspects.push(suspect(Cause::Missing, "/dev/nvidiactl", false));
    }
    // curl blames the URL's host.
    if started.arguments.iter().any(|it| it.contains("--unix-socket")) && text.contains("onnect") {
        let named = arguments.outside.iter().filter(|it| it.place.may_be_unshown(&started.walls));
        suspects.extend(named.take(1).map(|it| suspect(Cause::Socket, &it.place.path, false)));
    }
    // A message may leave the path out, or name only the header that it did not find there. `test -e` says nothing.
    let is_silent = text.trim().is_empty() && matches!(how, How::ExitCode(_));
    let misses = |it: &&Complaint| it.trouble == Trouble::Missing || it.says(&["found", "find", "exist"]);
    if is_silent || complaints.iter().any(misses) || text.contains("No module named") {
        let named =
            arguments.outside.iter().filter(|it| it.place.may_be_unshown(&started.walls) && !it.is_written);
        suspects.extend(named.map(|it| suspect(Cause::Missing, &it.place.path, true)));
    }
    suspects
}

fn missed_in(evidence: &Evidence, complaint: &Complaint) -> Vec<Suspect> {
    let mut all = words(complaint.line);
    // CMake puts the path on a line of its own.
    all.extend(
        complaint
            .below
            .first()
            .filter(|_| complaint.line.ends_with(':'))
            .into_iter()
            .flat_map(|it| words(it)),
    );
    let (from, is_import) = match importer(evidence, complaint, &all) {
        Some(dir) => (dir, true),
        None => (evidence.arguments.cwd.clone(), false),
    };
    let check = |word: &str, guess| missed(evidence, complaint, &from, word, guess || is_import);
    let mut suspects = Vec::new();
    for Word { text, longer, .. } in all.iter().filter(|it| !it.is_source) {
        // Only a symlink can lead a plain name out of the workspace, and prose is full of plain names.
        if is_path(text) || complaint.trouble == Trouble::Missing {
            let ends_as_a_path = |it: &&str| {
                it.rsplit(' ').next().is_some_and(|it| it.trim_end_matches('.').contains(['/', '.']))
            };
            let is_typed =
                |it: &&str| evidence.started.arguments.iter().any(|argument| argument.contains(it));
            let is_longer =
                longer.is_some_and(|it| is_typed(&it) || (ends_as_a_path(&it) && !it.contains(" /")));
            suspects.extend(longer.and_then(|it| check(it, !is_longer)));
            suspects.extend(check(text, false).filter(|_| !is_longer));
        }
    }
    if complaint.trouble == Trouble::Missing && !all.iter().any(|it| it.text.contains(['/', '.'])) {
        let above = complaint.above.iter().flat_map(|line| words(line));
        suspects.extend(above.filter(|it| is_path(it.text)).filter_map(|it| check(it.text, true)));
    }
    suspects
}

/// The directory of the source file whose `#include` or `import` failed.
fn importer(evidence: &Evidence, complaint: &Complaint, all: &[Word]) -> Option<PathBuf> {
    if !complaint.says(&["fatal error", "module", "resolve"]) {
        return None;
    }
    let required_by = complaint.below.iter().take(2).filter_map(|line| line.strip_prefix("- "));
    let mut files = all.first().map(|it| it.text).into_iter().chain(required_by);
    let file = files.find_map(|it| Some(evidence.arguments.cwd.join(it)).filter(|it| it.is_file()))?;
    file.parent().map(Path::to_path_buf)
}

fn missed(
    evidence: &Evidence,
    complaint: &Complaint,
    from: &Path,
    word: &str,
    guess: bool,
) -> Option<Suspect> {
    let (walls, arguments) = (&evidence.started.walls, &evidence.arguments);
    let is_vague = complaint.trouble == Trouble::Absent;
    // The kernel was given the `~` as it stands.
    if word.starts_with('~') && !is_vague {
        return None;
    }
    let place = walls.place(from, word).filter(|it| it.may_be_unshown(walls))?;
    let (path, is_named) = (&place.path, arguments.name(&place.path));
    let is_near = place.nearest.parent().is_some() && !walls.is_scratch(&place.nearest);
    if is_vague && !is_named && !is_near && (path.iter().count() < 3 || complaint.says(&REPORTING)) {
        return None;
    }
    // A program may have changed its directory.
    let is_doubtful = word.starts_with("../") || walls.is_scratch(&place.nearest) || (is_vague && !is_near);
    let is_socket = complaint.says(&CONNECTING) && !is_vague;
    let guess = !is_named && (guess || complaint.says(&REPORTING) || (is_doubtful && !is_socket));
    let parent = path.parent()?;
    Some(if is_socket {
        suspect(Cause::Socket, path, guess)
    } else if is_vague && complaint.is_of_writing() && place.is_in_closed_surroundings(walls) {
        suspect(Cause::Unwritable, place.first_missing(), guess)
    } else if complaint.is_of_writing() || arguments.write(path) {
        (parent != place.nearest).then(|| suspect(Cause::MissingDirectory, parent, guess))?
    } else {
        // An import leaves out the file's extension.
        let is_module = complaint.says(&["module"]) && path.extension().is_none();
        let in_project = is_module || MANIFESTS.iter().any(|name| path.ends_with(name));
        suspect(Cause::Missing, if in_project && parent != place.nearest { parent } else { path }, guess)
    })
}

/// The paths that the command was refused, and that the cell protects.
pub(super) fn refused(evidence: &Evidence) -> Vec<Suspect> {
    let (walls, cwd) = (&evidence.started.walls, &evidence.arguments.cwd);
    let blamed = |complaint: &Complaint| {
        let all = words(complaint.line);
        // A message starts with its program's name, and a copy names its source first.
        let is_program =
            |word: &str| cwd.join(word).is_file() && access(cwd.join(word), Access::EXEC_OK).is_ok();
        let mut named = all
            .iter()
            .enumerate()
            .rev()
            .filter(|(at, it)| !it.is_source && (*at > 0 || !is_program(it.text)));
        named.find_map(|(_, word)| {
            // Git works from the top.
            let from = if Path::new(word.text).starts_with(GIT) && !cwd.join(GIT).exists() {
                &walls.top
            } else {
                cwd
            };
            let longer = word.longer.and_then(|it| walls.place(from, it)).filter(Place::exists);
            let place = longer.or_else(|| walls.place(from, word.text))?;
            match walls.inside(&place.path) {
                Some(inside) => protected(walls, complaint.trouble, &place, inside),
                None if is_path(word.text) || word.text.contains('/') => closed(evidence, complaint, &place),
                None => None,
            }
        })
    };
    evidence.complaints.iter().filter(|it| it.is_refusal()).filter_map(blamed).collect()
}

/// What protects a path in the workspace.
fn protected(walls: &Walls, trouble: Trouble, place: &Place, inside: &Path) -> Option<Suspect> {
    let rules = &walls.root.path_rules;
    let found = |cause, path: &Path| Some(suspect(cause, walls.top.join(path).components().as_path(), false));
    if let Some(hidden) = inside.ancestors().find(|it| rules.hides_from(it)) {
        return found(Cause::Hidden, hidden).filter(|_| place.nearest.starts_with(walls.top.join(hidden)));
    }
    let is_sealed = is_read_only(&place.nearest);
    if let Some(sealed) = inside.ancestors().find(|it| rules.seals_from(it)) {
        return found(Cause::ReadOnly, sealed).filter(|_| trouble != Trouble::Denied);
    }
    let name = inside.iter().next()?;
    if is_sealed && settings::names().any(|it| name == it) && rules.obstacle(inside).is_some() {
        return found(Cause::Setting, name.as_ref());
    }
    // Nothing else is read-only here but what git's settings lead to. A checkout or a git directory holds such a file.
    let holds_one = || [GIT, "gitdir", "config"].iter().any(|it| is_read_only(&place.path.join(it)));
    let is_checkout =
        || place.path.join(GIT).exists() || (place.path.ends_with(GIT) && inside != Path::new(GIT));
    // Under gVisor a protected config looks writable.
    let is_config =
        in_git_directory(inside) && ["config", "config.worktree"].iter().any(|it| inside.ends_with(it));
    let is_gits = match trouble {
        Trouble::Denied => false,
        _ if is_config => true,
        Trouble::Busy => is_sealed || is_checkout() || (inside != Path::new(GIT) && holds_one()),
        _ => is_sealed,
    };
    found(Cause::Git, inside).filter(|_| is_gits)
}

/// What closes a path outside the workspace.
fn closed(evidence: &Evidence, complaint: &Complaint, place: &Place) -> Option<Suspect> {
    let (Place { path, nearest }, walls) = (place, &evidence.started.walls);
    let (is_sealed, is_denied) = (is_read_only(nearest), complaint.trouble == Trouble::Denied);
    // A linked worktree's git directory.
    let is_repository = |dir: &Path| dir.join("HEAD").is_file() && !is_read_only(dir);
    if is_sealed && nearest.ancestors().take_while(|it| !walls.top.starts_with(it)).any(is_repository) {
        return Some(suspect(Cause::Git, path, false));
    }
    let kind = nearest.metadata().ok()?.file_type();
    if kind.is_socket() {
        return is_denied.then(|| suspect(Cause::Socket, path, false));
    }
    if !(kind.is_file() || kind.is_dir()) || complaint.trouble == Trouble::Busy {
        return None;
    }
    // Landlock refuses an open that the file's mode allows.
    let is_walled = |wanted, flags| {
        let flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::NOCTTY;
        access(nearest, wanted).is_ok()
            && rustix::fs::open(nearest, flags, Mode::empty()).err() == Some(Errno::ACCESS)
    };
    if is_denied && place.exists() && !complaint.is_of_writing() && !evidence.arguments.write(path) {
        let is_walled = is_walled(Access::READ_OK, OFlags::RDONLY);
        // Root's commands have an ordinary user's rights to the system.
        if is_walled || (is_sealed && access(path, Access::READ_OK).is_err()) {
            return Some(suspect(Cause::Unreadable, path, !is_walled));
        }
        return None;
    }
    let to_write = if kind.is_dir() { OFlags::WRONLY | OFlags::TMPFILE } else { OFlags::WRONLY };
    let is_closed = is_sealed
        || place.is_in_closed_surroundings(walls)
        || (is_denied && is_walled(Access::WRITE_OK, to_write));
    if !is_closed {
        return None;
    }
    // A directory that holds the workspace, or only mount points, is far more than the command needs.
    let device = |path: &Path| path.metadata().ok().map(|it| it.dev());
    let is_wide = walls.top.starts_with(nearest) || (is_sealed && device(nearest) == device("/".as_ref()));
    Some(suspect(
        Cause::Unwritable,
        if is_wide { place.first_missing() } else { nearest },
        is_sealed && is_denied,
    ))
}

fn is_read_only(path: &Path) -> bool {
    // gVisor does not report a mount's flags.
    statvfs(path).is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::RDONLY))
        || access(path, Access::WRITE_OK) == Err(Errno::ROFS)
}
