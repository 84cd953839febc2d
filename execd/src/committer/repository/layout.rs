//! What each name in a git directory is for, as gitrepository-layout(5) has it.

use std::path::Path;

use execd_tree::path::as_path;

/// How a path crosses between a branch and its workspace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::committer) enum Role {
    /// Not git's, or merged as any file is: config, hooks, `info/`. Also the directories that a repository needs.
    File,
    /// Named for its content, and so only ever added.
    Object,
    /// A lock, a temporary file or a cache. It never crosses.
    Local,
    /// Refs, reflogs, the index and any operation in progress, which are merged by value.
    State,
}

/// What a `State` path holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Part {
    /// `HEAD`, or a loose ref.
    Ref,
    PackedRefs,
    Reflog,
    Reftable,
    Index,
    /// What the last command left for the next. The latest wins.
    Note,
    /// Belongs to a merge, rebase or bisection in progress.
    Operation,
    /// The commits whose parents a shallow clone lacks.
    Shallow,
}

/// A path in a git directory.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    /// The repository's common directory.
    pub common: &'a Path,
    /// The same, or `worktrees/NAME` in it.
    pub dir: &'a Path,
    /// The rest of the path.
    pub name: &'a Path,
    pub role: Role,
    pub part: Option<Part>,
}

/// The names directly in a git directory that come and go.
#[rustfmt::skip]
pub(in crate::committer) const TRANSIENT: &[&str] = &[
    "index", "index.lock", "HEAD.lock", "packed-refs", "packed-refs.lock", "packed-refs.new", "logs", "shallow",
    "shallow.lock", "config.lock", "gc.pid", "gc.pid.lock", "gc.log", "gc.log.lock", "COMMIT_EDITMSG", "TAG_EDITMSG",
    "FETCH_HEAD", "ORIG_HEAD", "ORIG_HEAD.lock", "AUTO_MERGE", "AUTO_MERGE.lock", "MERGE_HEAD", "MERGE_MODE",
    "MERGE_MSG", "MERGE_RR", "MERGE_RR.lock", "MERGE_AUTOSTASH", "SQUASH_MSG", "CHERRY_PICK_HEAD",
    "CHERRY_PICK_HEAD.lock", "REVERT_HEAD", "REVERT_HEAD.lock", "REBASE_HEAD", "REBASE_HEAD.lock", "rebase-merge",
    "rebase-apply", "sequencer", "BISECT_ANCESTORS_OK", "BISECT_EXPECTED_REV", "BISECT_FIRST_PARENT", "BISECT_HEAD",
    "BISECT_LOG", "BISECT_NAMES", "BISECT_RUN", "BISECT_START", "BISECT_TERMS",
];

/// The role of a path relative to the workspace, by its name alone.
pub(in crate::committer) fn role(path: &Path) -> Role {
    place(path).map_or(Role::File, |it| it.role)
}

/// `None` for a path that git gives no meaning, or that merges as a file.
pub(super) fn place(path: &Path) -> Option<Place<'_>> {
    let bytes = path.as_os_str().as_encoded_bytes();
    let top = if bytes.starts_with(b".git/") { 4 } else { memchr::memmem::find(bytes, b"/.git/")? + 5 };
    let names: Vec<_> = bytes[top + 1..].split(|byte| *byte == b'/').collect();
    // A submodule's name can have any number of parts, so its directory ends where one of git's names begins.
    let starts = if names[0] == b"modules" { 2..names.len() } else { 0..1 };
    let end = |count: usize| top + names[..count].iter().map(|it| it.len() + 1).sum::<usize>();
    starts.into_iter().find_map(|common| {
        let dir = if matches!(names[common..], [b"worktrees", _, _, ..]) { common + 2 } else { common };
        let (role, part) = classify(&names[dir..], common > 0)?;
        let (common, dir) = (end(common), end(dir));
        let [common, dir, name] = [&bytes[..common], &bytes[..dir], &bytes[dir + 1..]].map(as_path);
        Some(Place { common, dir, name, role, part })
    })
}

/// With `in_module`, `names` may still be part of a submodule's name, so only what git itself makes is recognised.
fn classify(names: &[&[u8]], in_module: bool) -> Option<(Role, Option<Part>)> {
    let state = |part| Some((Role::State, Some(part)));
    let only = |role| Some((role, None));
    let is_namespace = |name: &[u8]| {
        let known =
            "heads tags remotes notes stash bisect replace original rewritten worktree prefetch pull execd";
        !in_module || known.split(' ').any(|it| it.as_bytes() == name)
    };
    let last = *names.last()?;
    match names {
        [b"hooks", ..] => (!in_module || names.len() <= 2).then_some((Role::File, None)),
        [_] | [b"refs" | b"logs" | b"objects" | b"reftable" | b"info", ..] if last.ends_with(b".lock") => {
            only(Role::Local)
        }
        [b"objects", inside @ ..] => object(inside).and_then(only),
        [b"lfs", b"objects", ..] => only(Role::Object),
        [b"lfs", b"tmp" | b"incomplete" | b"cache", ..] | [b"info", b"refs"] => only(Role::Local),
        [b"gc.pid" | b"gc.log" | b"packed-refs.new" | b"gitk.cache"] => only(Role::Local),
        [name, ..] if name.starts_with(b"fsmonitor--daemon") => only(Role::Local),
        [name] if name.starts_with(b"index.stash.") || name.starts_with(b"sharedindex_") => only(Role::Local),
        [name] if name.starts_with(b"sharedindex.") => only(Role::Object),
        [b"HEAD"] => state(Part::Ref),
        [b"refs", b"heads" | b"tags"] => only(Role::File),
        [b"refs", namespace, ..] if is_namespace(namespace) => state(Part::Ref),
        [b"packed-refs"] => state(Part::PackedRefs),
        [b"logs"] | [b"logs", b"HEAD" | b"refs"] => state(Part::Reflog),
        [b"logs", b"refs", namespace, ..] if is_namespace(namespace) => state(Part::Reflog),
        [b"reftable"] | [b"reftable", _] => state(Part::Reftable),
        [b"index"] => state(Part::Index),
        [b"shallow"] => state(Part::Shallow),
        [b"ORIG_HEAD" | b"FETCH_HEAD" | b"AUTO_MERGE" | b"REBASE_HEAD" | b"MERGE_RR"] => state(Part::Note),
        [name] if name.ends_with(b"_EDITMSG") => state(Part::Note),
        [b"CHERRY_PICK_HEAD" | b"REVERT_HEAD" | b"SQUASH_MSG"] => state(Part::Operation),
        [name] if name.starts_with(b"MERGE_") || name.starts_with(b"BISECT_") => state(Part::Operation),
        [b"rebase-merge" | b"rebase-apply" | b"sequencer", inside @ ..] if !in_module || inside.len() < 2 => {
            state(Part::Operation)
        }
        _ => None,
    }
}

fn object(inside: &[&[u8]]) -> Option<Role> {
    let is_temporary =
        |name: &&[u8]| [&b"tmp_"[..], b".tmp-", b"incoming-"].iter().any(|it| name.starts_with(it));
    let is_hex = |name: &[u8]| name.iter().all(u8::is_ascii_hexdigit);
    match inside {
        _ if inside.iter().any(is_temporary) => Some(Role::Local),
        [b"info", b"packs" | b"commit-graph" | b"commit-graphs", ..] => Some(Role::Local),
        // These describe one side's whole set of packs.
        [b"pack", name, ..] if name.starts_with(b"multi-pack-index") || name.ends_with(b".bitmap") => {
            Some(Role::Local)
        }
        [] | [b"pack"] | [b"pack", _] => Some(Role::Object),
        [fan, rest @ ..] if fan.len() == 2 && rest.len() < 2 && inside.iter().all(|it| is_hex(it)) => {
            Some(Role::Object)
        }
        _ => None,
    }
}
