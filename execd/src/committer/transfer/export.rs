//! Writes a branch's work as a stream, into a file that has no name.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use execd_proto::left_out::Reason;
use execd_proto::{Code, Error, ExportBranch, LeftOut, Manifest, PathChange, Result, Retry};
use execd_tree::Root;
use execd_tree::errors::{os_error, path_error};
use execd_tree::path::{show, staged_name};
use execd_tree::snapshot::{FileState, Origin};
use rustix::fs::{self, AtFlags};

use super::manifest;
use super::scope::{Crossing, crossing, from_home, image_of};
use super::stream::{Carried, End, MAX_STREAM, Writer};
use crate::committer::base::{Base, cannot_use, files};
use crate::committer::capture::branch::Scan;
use crate::committer::changes::Change;
use crate::committer::content::Reader;
use crate::committer::home::is_home;
use crate::committer::merge::Delta;
use crate::committer::repository::{self, Direction, Merge, Role, role};
use crate::committer::service::State;
use crate::committer::view::{View, is_stable, stable_ns};
use crate::git::merge_file::MAX_MERGED;
use crate::git::{in_git_directory, outermost_git};

/// A branch's changes, by what becomes of them.
struct Sorted {
    /// Those that cross as files, with the directories that they are in.
    files: BTreeMap<PathBuf, Delta>,
    /// Those to git's state.
    git: BTreeMap<PathBuf, Delta>,
    manifest: Manifest,
}

pub(super) fn export(state: &mut State, request: &ExportBranch) -> Result<(File, Manifest)> {
    let sorted = sort(state, request)?;
    sorted.settle();
    let written = write(state, &sorted);
    // Whatever went wrong with a file that has changed, it is the change that counts.
    match sorted.first_difference(&sort(state, request)?) {
        Some(path) => {
            let message = format_args!("nothing was exported, because {} keeps changing", show(path));
            let next = "Wait for the command that writes it, or kill that, then export again.";
            Err(path_error(Code::Conflict, path, message, next).with_retry(Retry::Later))
        }
        None => written,
    }
}

/// What becomes of one change.
#[derive(PartialEq)]
enum Way {
    AsFile,
    ByValue,
    /// It is ignored, or in the home.
    Unwanted,
    /// It stays with its repository.
    GitsOwn,
    Hidden,
    /// It is nothing by itself, as a lock or an object is.
    Unnamed,
}

/// A branch's sorted deltas, and what is asked for of them.
struct Sorting<'a> {
    view: &'a View,
    deltas: &'a [Delta],
    request: &'a ExportBranch,
}

fn sort(State { base, live, reader, .. }: &mut State, request: &ExportBranch) -> Result<Sorted> {
    let Scan { deltas, unread, .. } = Scan::run(base, live, reader, |_| true)?;
    let (sorting, look) =
        (Sorting { view: &base.view, deltas: &deltas, request }, manifest::look(base, &deltas));
    let changes: Vec<_> = look.changes.iter().zip(manifest::ignored_tops(&look)).collect();
    let ways: Vec<_> = changes.iter().map(|(change, top)| sorting.way(change, top.is_some())).collect();
    let going = |way| ways.iter().zip(&deltas).zip(&changes).filter(move |((it, _), _)| **it == way);
    let by_path =
        |way| going(way).map(|((_, it), _)| (it.path.clone(), it.clone())).collect::<BTreeMap<_, _>>();
    let (mut files, git) = (by_path(Way::AsFile), by_path(Way::ByValue));
    if let Some((_, error)) = unread.iter().find(|(dir, _)| files.contains_key(dir)) {
        return Err(error.clone());
    }
    // The other side keeps these, and so the directories that they are in.
    let gits_own: Vec<_> = going(Way::GitsOwn).map(|((_, it), _)| &*it.path).collect();
    for dir in gits_own.iter().flat_map(|it| it.ancestors()) {
        if files.get(dir).is_some_and(|it| it.new.is_none()) {
            files.remove(dir);
        }
    }
    let carried: Vec<_> = changes.iter().filter(|(it, _)| files.contains_key(&it.path)).copied().collect();
    sorting.add_parents(&mut files)?;

    let [ignored, in_home] = manifest::folded(base, &Vec::from_iter(going(Way::Unwanted).map(|it| *it.1)));
    let folded = going(Way::Hidden).count() as u64;
    let hidden = Vec::from_iter((folded > 0).then(|| PathChange { folded, ..PathChange::default() }));
    let lists = [(Reason::Hidden, hidden), (Reason::Ignored, ignored), (Reason::Home, in_home)];
    let mut left_out: Vec<_> = gits_own.into_iter().map(manifest::of_git).collect();
    for (reason, list) in lists {
        left_out.extend(list.into_iter().map(|it| manifest::left_out(reason, it)));
    }
    Ok(Sorted { files, git, manifest: Manifest { left_out, ..manifest::of(base, &carried) } })
}

impl Sorting<'_> {
    fn find(&self, path: &Path) -> Option<&Delta> {
        self.deltas.binary_search_by(|it| it.path.as_path().cmp(path)).ok().map(|at| &self.deltas[at])
    }

    fn way(&self, change: &Change, is_ignored: bool) -> Way {
        let (path, in_home) = (&*change.path, is_home(&change.path));
        let is_unwanted = match in_home {
            true => !self.request.home || from_home(self.view, path).is_none(),
            false => is_ignored && !self.request.ignored,
        };
        let repository = outermost_git(path).and_then(|it| self.find(it));
        let is_gone = repository.is_some_and(|it| !it.new.as_ref().is_some_and(FileState::is_dir));
        let is_new = !is_gone && repository.is_some_and(|it| it.base == Origin::Absent);
        let is_git_dir = outermost_git(path) == Some(path);
        match crossing(path, |_| is_new) {
            _ if self.request.skip_workspace && !in_home => Way::Unnamed,
            _ if self.view.path_rules.hides(path) => Way::Hidden,
            _ if is_unwanted => Way::Unwanted,
            Crossing::File | Crossing::Hook if !is_gone => Way::AsFile,
            _ if in_home => Way::Unwanted,
            _ if is_git_dir => Way::GitsOwn,
            Crossing::ByValue if role(path) == Role::State && !is_gone && !is_new => Way::ByValue,
            Crossing::Never if !is_gone && !change.is_dir() => Way::GitsOwn,
            _ => Way::Unnamed,
        }
    }

    /// Adds the directories that the new entries are in, since the other side may lack them.
    fn add_parents(&self, files: &mut BTreeMap<PathBuf, Delta>) -> Result<()> {
        let made = files.values().filter(|it| it.new.is_some());
        let parents: BTreeSet<_> = made.flat_map(|it| it.path.ancestors().skip(1)).collect();
        let missing = parents.into_iter().filter(|it| !self.view.is_top(it) && !files.contains_key(*it));
        for path in missing.map(PathBuf::from).collect::<Vec<_>>() {
            let (dir, source) = (
                self.view.merged.look(&path)?.map(FileState::from),
                (self.view.merged.clone(), path.clone()),
            );
            let unchanged = Delta { path: path.clone(), base: dir.clone().into(), new: dir, source };
            let changed = self.find(&path).filter(|_| outermost_git(&path).is_none());
            files.insert(path, changed.cloned().unwrap_or(unchanged));
        }
        Ok(())
    }
}

impl Sorted {
    fn all(&self) -> impl Iterator<Item = &Delta> {
        self.files.values().chain(self.git.values())
    }

    /// Waits until any further write to these files would change their ctimes.
    fn settle(&self) {
        let newest =
            self.all().filter_map(|it| Some(it.new.as_ref()?.changed_ns)).filter(|it| !is_stable(*it)).max();
        let wait = newest.map_or(0, |it| it.saturating_sub(stable_ns())).try_into().unwrap_or(0);
        std::thread::sleep(Duration::from_nanos(wait).min(Duration::from_secs(1)));
    }

    fn first_difference<'a>(&'a self, later: &'a Self) -> Option<&'a Path> {
        // A directory's times also move with what stays behind.
        let version = |it: &'a Delta| {
            (&*it.path, it.new.as_ref().map(|it| (it.kind, it.mode, (!it.is_dir()).then(|| it.stamp()))))
        };
        let [before, after] = [self, later].map(|it| it.all().map(version).collect::<BTreeSet<_>>());
        before.symmetric_difference(&after).next().map(|(path, _)| *path)
    }
}

fn write(State { base, reader, git, state_dir, .. }: &State, sorted: &Sorted) -> Result<(File, Manifest)> {
    let mut manifest = sorted.manifest.clone();
    let mut stream = unnamed_file(state_dir).and_then(Writer::new).map_err(unwritten)?;
    sorted.files.values().try_for_each(|it| write_entry(&mut stream, base, reader, it))?;

    let (paths, branch) = (Vec::from_iter(sorted.git.keys().cloned()), &*base.view.merged);
    let direction = Direction::Commit { force: false };
    let merge = Merge { base: &**base, source: branch, target: branch, paths: &paths, direction };
    let mut left_out: Vec<LeftOut> = Vec::new();
    for common in repository::changed_repositories(&paths) {
        let pack = unnamed_file(state_dir).map_err(unwritten)?;
        let bundled = repository::bundle(git, merge, common, &base.view.path_rules, &pack)?;
        manifest.commits += bundled.commits;
        left_out.extend(bundled.left_out.iter().map(|it| manifest::of_git(it)));
        bundled.bundle.map_or(Ok(()), |it| stream.bundle(it, &bundled.indexes, &pack)).map_err(unwritten)?;
    }
    manifest.left_out.splice(..0, left_out);
    let unnamed = manifest::clip(&mut manifest.left_out);
    manifest.unnamed += unnamed;
    let end = End {
        left_out: manifest.left_out.clone(),
        unnamed,
        marked: base.is_marked(),
        image: image_of(&base.view),
    };
    Ok((stream.finish(end).map_err(unwritten)?, manifest))
}

fn write_entry(stream: &mut Writer, base: &Base, reader: &Reader, delta: &Delta) -> Result<()> {
    let Delta { path, base: mut origin, new, source: (root, at) } = delta.clone();
    // A live file that was deleted, or is large, is known only by its inode and time, which mean nothing elsewhere.
    if let Origin::Was(was) = &mut origin
        && was.content.is_empty()
        && base.view.lower.stat(&path).is_ok_and(|now| was.has_content_of(&now.into()))
    {
        reader.fill(&base.view.lower, &path, was);
    }
    let file = new.as_ref().filter(|it| it.is_file());
    let content =
        file.map(|_| root.open_to_read(&at).map_err(|it| os_error("read", &path, it))).transpose()?;
    let (in_home, may_merge) = (is_home(&path), file.is_some_and(|it| it.size <= MAX_MERGED));
    let old = origin
        .state()
        .filter(|was| !was.content.is_empty() && file.is_some_and(|it| !it.has_content_of(was)));
    let old = old.filter(|_| may_merge && !in_home && !in_git_directory(&path));
    let old_content = old.and_then(|was| base.content(&path, was, MAX_MERGED));
    let path = if in_home { from_home(&base.view, &path).unwrap_or_default() } else { path };
    let carried = Carried { path, in_home, base: origin, new };
    stream.entry(carried, content.as_ref(), old_content.as_deref()).map_err(unwritten)
}

fn unnamed_file(dir: &Root) -> io::Result<File> {
    let name = staged_name();
    let file = files::create(dir, &name)?;
    fs::unlinkat(dir, &name, AtFlags::empty())?;
    Ok(file)
}

fn unwritten(error: io::Error) -> Error {
    if error.kind() != io::ErrorKind::FileTooLarge {
        return cannot_use("write the stream")(error);
    }
    let message =
        format_args!("the stream or one of its files would pass {MAX_STREAM} bytes, or it has too many refs");
    Error::new(Code::TooLarge, message, "Remove from the branch what need not cross.")
}
