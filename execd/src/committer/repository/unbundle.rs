//! Takes a [`Bundle`] into another clone: adds its objects, and gives its state as files for a merge.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use execd_proto::text::show_line;
use execd_proto::{Code, Error, Result};
use execd_tree::Root;
use execd_tree::data::read_range;
use execd_tree::errors::{os_error, path_error};
use execd_tree::path::{as_path, show};

use super::bundle::{Bundle, HEAD, Moves, ends};
use super::refs::{Value, is_ref_name};
use super::scratch::failed;
use super::sides::{MAX_BYTES, Sides};
use super::{Direction, Git, Merge, Outcome, Repository};
use crate::committer::content::Location;
use crate::git::index::{Index, MAX_INDEX};

pub(in crate::committer) struct Unbundled {
    /// The base's and the source's version of each. At all other paths the two are as the target.
    pub files: Vec<(PathBuf, [Option<Vec<u8>>; 2])>,
    pub commits: u64,
}

/// The three contents are the old index, the new index and the pack. `add` puts a file in the target.
pub(in crate::committer) fn unbundle(
    git: &Git,
    target: &Root,
    bundle: &Bundle,
    [old_index, new_index, pack]: [Location; 3],
    add: impl FnMut(PathBuf, Location) -> Result<()>,
) -> Result<Unbundled> {
    let merge = Merge { base: target, source: target, target, paths: &[], direction: Direction::Import };
    let (sides, mut outcome, common) = (Sides::new(merge), Outcome::default(), as_path(&bundle.common));
    let repository = Repository::new(git, &sides, common, &mut outcome);
    let head_path = repository.own().join(HEAD);
    let Some(head) = repository.refs.get(&head_path)?.target.filter(|it| *it != Value::Broken) else {
        let message =
            format_args!("the stream has git's state for {}, which is no repository here", show(common));
        return Err(path_error(
            Code::Conflict,
            common,
            message,
            "Clone it, or check the submodule out, first.",
        ));
    };
    repository.refuse_unsettled("the workspace")?;
    let mut moves = bundle.moves();
    let [tips, prerequisites] = ends(&moves);
    let scratch = repository.scratch(&repository.null_id()?)?;
    if let Some(id) = prerequisites.difference(&scratch.present("objects", &prerequisites)?).next() {
        let message = format_args!("the branch builds on the commit {id}, which {} lacks here", show(common));
        let next = "Push it from the other checkout, fetch it into this one, and import again.";
        return Err(path_error(Code::Conflict, common, message, next).with_detail("commit", id));
    }
    repository.add_pack(pack, add)?;
    if scratch.reachable(&tips, &prerequisites)?.is_none() {
        return Err(damaged("its commits lack some of their objects"));
    }
    let commits = scratch.count_commits(&tips, &prerequisites)?;

    retarget(&mut moves, &head);
    let (current, mut files) = (repository.refs.named_by(&Some(head)), Vec::new());
    for (name, [mut old, new]) in moves {
        let path = if name == Path::new(HEAD) { head_path.clone() } else { common.join(name) };
        // A clone need not have each git branch, so one that is missing here was not deleted.
        if Some(&path) != current.as_ref() && repository.refs.get(&path)?.target.is_none() {
            old = None;
        }
        files.push((path, [old, new].map(|it| it.as_ref().map(Value::text))));
    }
    // What the target has packed is no part of the other two.
    files.push((common.join("packed-refs"), [None, None]));
    let indexes = [old_index, new_index].map(|(root, path)| root.read(&path, MAX_INDEX));
    if indexes.iter().any(|it| it.as_ref().is_none_or(|it| !it.is_empty())) {
        if !indexes.iter().all(|it| it.as_deref().and_then(Index::parse).is_some_and(|it| !it.is_partial)) {
            return Err(damaged("its index cannot be read"));
        }
        files.push((repository.own().join("index"), indexes));
    }
    Ok(Unbundled { files, commits })
}

/// Makes the moves start from the git branch that is checked out `here`, since that is where the files go.
fn retarget(moves: &mut Moves, here: &Value) {
    let name = |value: Option<&Value>| match value {
        Some(Value::Symbolic(name)) => name.clone(),
        _ => PathBuf::from(HEAD),
    };
    let Some([old_head, new_head]) = moves.get(Path::new(HEAD)).cloned() else { return };
    let (from, to) = (name(old_head.as_ref()), name(Some(here)));
    let Some([start, tip]) = moves.get(&from).cloned() else { return };
    let (stays, is_detached) = (name(new_head.as_ref()) == from, to == Path::new(HEAD));
    let is_free = if is_detached {
        start.is_some() && tip.is_some()
    } else {
        is_ref_name(&to) && !moves.contains_key(&to)
    };
    if from == to || !is_free {
        return;
    }
    if stays || start == tip {
        moves.remove(&from);
    }
    let old_head = if is_detached { start.clone() } else { Some(here.clone()) };
    moves.insert(HEAD.into(), [old_head.clone(), if stays { old_head } else { new_head }]);
    if stays {
        moves.insert(to, [start, tip]);
    } else if !is_detached {
        moves.insert(to, [start.clone(), start]);
    }
}

impl Repository<'_> {
    /// Git makes the pack's index, so each object is known by the hash of what it holds.
    fn add_pack(&self, pack: Location, mut add: impl FnMut(PathBuf, Location) -> Result<()>) -> Result<()> {
        let unreadable = |error| os_error("read", &pack.1, error);
        let file = pack.0.open_to_read(&pack.1).map_err(|errno| unreadable(errno.into()))?;
        let (size, like) = (file.metadata().map_err(unreadable)?.len(), self.null_id()?);
        if size == 0 {
            return Ok(());
        }
        // A pack is named for the checksum that it ends with.
        let length = like.len() as u64 / 2;
        let name = hex::encode(&read_range(&file, size.saturating_sub(length), length).map_err(unreadable)?);
        let (path, scratch) =
            (self.common.join(format!("objects/pack/pack-{name}.pack")), self.scratch(&like)?);
        add(path.clone(), pack)?;
        let mut indexing = scratch.command("index-pack --fsck-objects -o pack.idx");
        indexing.arg(self.git.in_branch(&path)).env("GIT_ALLOC_LIMIT", MAX_BYTES.to_string());
        scratch.run(&mut indexing, b"")?.output().map_err(|error| damaged(&error.message))?;
        add(
            path.with_extension("idx"),
            (Arc::new(Root::open(&scratch.path("")).map_err(failed)?), "pack.idx".into()),
        )
    }
}

fn damaged(why: &str) -> Error {
    let message = format_args!("git's state in the stream cannot be used: {}", show_line(why));
    Error::invalid(message, "Check the branch's repository with `git fsck`, and export it again.")
}
