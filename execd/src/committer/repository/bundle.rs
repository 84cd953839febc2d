//! A repository's changed state by value, for another clone: as a git bundle, with the index.
//!
//! A [`Bundle`] has HEAD, the refs that it names, and those that moved, each with its old and its new value. Its two
//! indexes have only the entries that differ. Its pack has what the new values reach and the old ones do not, so the old
//! ones are its prerequisites. No reflog, and no ref that the branch left alone, is in it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use execd_policy::PathRules;
use execd_proto::{Code, Error, Result};
use execd_tree::errors::path_error;
use execd_tree::path::{as_path, show, to_bytes};

use super::checkout::OPERATIONS;
use super::layout::{Part, place};
use super::refs::{Value, is_ref_name};
use super::scratch::Scratch;
use super::sides::{Sides, Three};
use super::{Git, Merge, Outcome, Repository};
use crate::git::GIT;
use crate::git::index::{Index, Staged, Stat};

pub(super) const HEAD: &str = "HEAD";
/// The others mean something only in the clone that has them.
const NAMESPACES: [&str; 3] = ["refs/heads", "refs/tags", "refs/notes"];

/// It is in streams, so its tags are fixed.
#[derive(prost::Message)]
pub(in crate::committer) struct Bundle {
    /// The repository's common directory.
    #[prost(bytes, tag = "1")]
    pub common: Vec<u8>,
    #[prost(message, repeated, tag = "2")]
    pub refs: Vec<BundledRef>,
}

/// Each value is the text of a loose ref, or empty for none.
#[derive(prost::Message)]
pub(in crate::committer) struct BundledRef {
    #[prost(bytes, tag = "1")]
    name: Vec<u8>,
    #[prost(bytes, tag = "2")]
    old: Vec<u8>,
    #[prost(bytes, tag = "3")]
    new: Vec<u8>,
}

/// The old and the new value of each ref, by its name from `refs/` or `HEAD` on.
pub(super) type Moves = BTreeMap<PathBuf, [Option<Value>; 2]>;

#[derive(Default)]
pub(in crate::committer) struct Bundled {
    /// `None` if nothing has changed that crosses.
    pub bundle: Option<Bundle>,
    /// The old and the new one. Both are empty if the same is staged.
    pub indexes: [Vec<u8>; 2],
    pub commits: u64,
    pub left_out: Vec<PathBuf>,
}

impl Bundle {
    pub(super) fn moves(&self) -> Moves {
        let value = |text: &Vec<u8>| (!text.is_empty()).then(|| Value::parse(text));
        self.refs.iter().map(|it| (as_path(&it.name).into(), [&it.old, &it.new].map(value))).collect()
    }

    /// Whether an export could have made it.
    pub fn is_well_formed(&self) -> bool {
        let (moves, common) = (self.moves(), as_path(&self.common));
        let is_named = |it: &Option<Value>| match it {
            Some(Value::Symbolic(name)) => is_ref_name(name) && moves.contains_key(name),
            value => matches!(value, Some(Value::Id(_))),
        };
        place(&common.join(HEAD)).is_some_and(|it| it.common == common && it.dir == common)
            && moves.len() == self.refs.len()
            && moves.get(Path::new(HEAD)).is_some_and(|head| head.iter().all(is_named))
            && moves.iter().all(|(name, values)| name.as_os_str() == HEAD || crosses(name, values))
    }
}

fn crosses(name: &Path, values: &[Option<Value>; 2]) -> bool {
    is_ref_name(name)
        && NAMESPACES.iter().any(|it| name.starts_with(it) && name != Path::new(it))
        && values.iter().flatten().all(|it| it.id().is_some())
}

/// The objects that the refs move to, and the prerequisites.
pub(super) fn ends(moves: &Moves) -> [BTreeSet<String>; 2] {
    let id = |value: &Option<Value>| Some(value.as_ref()?.id()?.to_owned());
    let kept = || moves.values().filter(|[_, new]| new.is_some());
    let moved: Vec<_> = kept().filter(|[old, new]| old != new).map(|[_, new]| new).collect();
    let prerequisites = kept().filter(|_| !moved.is_empty()).filter_map(|[old, _]| id(old)).collect();
    [moved.into_iter().filter_map(id).collect(), prerequisites]
}

/// Bundles the changes from the base to the source in the repository `common`. The objects go to the empty file `pack`.
pub(in crate::committer) fn bundle(
    git: &Git,
    merge: Merge,
    common: &Path,
    path_rules: &PathRules,
    pack: &File,
) -> Result<Bundled> {
    let (sides, mut outcome, mut bundled) = (Sides::new(merge), Outcome::default(), Bundled::default());
    let repository = Repository::new(git, &sides, common, &mut outcome);
    let head = repository.refs.get(&repository.own().join(HEAD))?;
    if head.source.is_none() || head.was(&None) {
        return Ok(Bundled { left_out: vec![common.into()], ..bundled });
    }
    repository.refuse_unsettled("the branch")?;
    let moves = repository.moves(head, &mut bundled.left_out)?;
    let staged = repository.staged_changes(path_rules)?;
    if staged.iter().all(Vec::is_empty) && moves.values().all(|[old, new]| old == new) {
        return Ok(bundled);
    } else if !staged.iter().all(Vec::is_empty) {
        bundled.indexes = staged.each_ref().map(|it| Index::default().write(it, &[]));
    }
    let text = |value: &Option<Value>| value.as_ref().map(Value::text).unwrap_or_default();
    let refs = moves.iter().map(|(name, [old, new])| BundledRef {
        name: to_bytes(name),
        old: text(old),
        new: text(new),
    });
    let bundle = bundled.bundle.insert(Bundle { common: to_bytes(common), refs: refs.collect() });
    if !bundle.is_well_formed() {
        return Err(unfit(common, "its HEAD is on no git branch or commit"));
    }

    let [mut tips, known] = ends(&moves);
    let scratch = repository.scratch(&repository.null_id()?)?;
    bundled.commits = scratch.count_commits(&tips, &known)?;
    tips.extend(staged[1].iter().filter(|it| it.needs_object()).map(|it| hex::encode(&it.id)));
    let objects = scratch.walk("--objects", &tips, &known)?.output()?;
    refuse_hidden(common, &objects, path_rules)?;
    if !objects.is_empty() {
        let mut packing = scratch.command("pack-objects --quiet --stdout --delta-base-offset");
        scratch.run_into(&mut packing, &objects, u64::MAX, pack)?.output()?;
    }
    Ok(bundled)
}

/// `objects` has a line for each, with its id and a path at which it is.
fn refuse_hidden(common: &Path, objects: &[u8], path_rules: &PathRules) -> Result<()> {
    let top = common.parent().filter(|_| common.ends_with(GIT)).unwrap_or("".as_ref());
    let names =
        objects.split(|byte| *byte == b'\n').filter_map(|it| it.splitn(2, |byte| *byte == b' ').nth(1));
    let store = (!objects.is_empty()).then(|| common.join("objects"));
    let mut paths = store.into_iter().chain(names.map(|it| top.join(as_path(it))));
    paths.find(|it| path_rules.hides(it)).map_or(Ok(()), |path| {
        let message = format_args!("the branch's git commits hold {}, which the policy hides", show(&path));
        Err(path_error(Code::Denied, &path, message, "Take it out of those commits, in the branch."))
    })
}

pub(super) fn unfit(common: &Path, why: &str) -> Error {
    let message = format_args!("the state of {} cannot cross, since {why}", show(common));
    path_error(
        Code::Unsupported,
        common,
        message,
        "Carry the commits with `git push` or `git bundle` instead.",
    )
}

impl Scratch {
    pub(super) fn count_commits(&self, tips: &BTreeSet<String>, known: &BTreeSet<String>) -> Result<u64> {
        let count = self.walk("--count", tips, known)?.output()?;
        Ok(String::from_utf8_lossy(&count).trim().parse().unwrap_or(0))
    }
}

impl Repository<'_> {
    /// The git directory of the checkout whose files cross.
    pub(super) fn own(&self) -> &Path {
        if self.common == Path::new(GIT) { &self.git.own } else { self.common }
    }

    /// Refuses a checkout of the target whose state is more than its refs and index can say.
    pub(super) fn refuse_unsettled(&self, whose: &str) -> Result<()> {
        let has =
            |dir, name| Ok::<_, Error>(self.sides.merge.target.list(dir)?.iter().any(|it| it.0 == name));
        if has(self.common, "reftable")? {
            return Err(unfit(self.common, &format!("{whose} keeps its refs in a reftable")));
        }
        for (name, what) in OPERATIONS {
            if has(self.own(), name)? {
                let message = format_args!("{whose} is in the middle of {what}");
                return Err(Error::new(Code::WrongPhase, message, "Finish or abort that first."));
            }
        }
        Ok(())
    }

    fn moves(&self, head: Three<Option<Value>>, left_out: &mut Vec<PathBuf>) -> Result<Moves> {
        let values = |it: Three<Option<Value>>| match it.base {
            Some(base) => Ok([base, it.source]),
            None => Err(unfit(self.common, "what a ref held before is not known")),
        };
        let (head, own_head) = (values(head)?, self.own().join(HEAD));
        let named: BTreeSet<_> = head.iter().filter_map(|it| self.refs.named_by(it)).collect();
        let mut paths = &self.refs.repacked()? | &named;
        paths.extend(self.changed_in(Part::Ref).into_iter().filter(|it| *it != own_head).map(PathBuf::from));
        let mut moves = Moves::from([(HEAD.into(), head)]);
        for path in paths {
            let (name, values) =
                (path.strip_prefix(self.common).unwrap_or(&path), values(self.refs.get(&path)?)?);
            if values[0] == values[1] && !named.contains(&path) {
                continue;
            } else if crosses(name, &values) {
                moves.insert(name.into(), values);
            } else {
                left_out.push(path);
            }
        }
        let others = [Part::Index, Part::Shallow].into_iter().flat_map(|it| self.changed_in(it));
        left_out.extend(others.filter(|it| *it != self.own().join("index")).map(PathBuf::from));
        Ok(moves)
    }

    /// The base's and the source's entries, for the paths at which they differ.
    fn staged_changes(&self, path_rules: &PathRules) -> Result<[Vec<Staged>; 2]> {
        let path = self.own().join("index");
        if !self.sides.is_changed(&path) {
            return Ok(Default::default());
        }
        let parse = |file: &Option<Vec<u8>>| {
            file.as_deref().map_or(Some(Index::default()), Index::parse).filter(|it| !it.is_partial)
        };
        let Three { base: Some(Some(old)), source: Some(new), .. } = self.sides.read(&path)?.map(parse)
        else {
            return Err(unfit(self.common, "its index is split, sparse or damaged"));
        };
        let lacks = |index: &Index, it: &Staged| {
            let found = index
                .entries
                .binary_search_by(|other| (&other.path, other.stage()).cmp(&(&it.path, it.stage())));
            !found.is_ok_and(|at| index.entries[at] == *it)
        };
        let sides = [(&old, &new), (&new, &old)].into_iter();
        let differing = sides.flat_map(|(one, other)| one.entries.iter().filter(move |it| lacks(other, it)));
        let paths: BTreeSet<_> =
            differing.map(|it| &it.path).filter(|it| !path_rules.hides(as_path(it))).collect();
        Ok([&old, &new].map(|index| {
            let entries = index.entries.iter().filter(|it| paths.contains(&it.path));
            entries.map(|it| Staged { stat: Stat::default(), ..it.clone() }).collect()
        }))
    }
}
