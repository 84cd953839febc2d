//! A branch's home and toolchains: their names among its paths, and the list of what a commit hands on.
//!
//! Each of [`Layers::home`](super::Layers::home) is grafted under its [`name`], so that one scan, one transaction and
//! one undo cover the workspace and these.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use execd_proto::path_change::Kind;
use execd_proto::{FileKind, PathChange};
use execd_tree::Meta;
use execd_tree::path::{encode, is_outside, outside_name};

use super::Layer;
use super::changes::{Change, first_conflict};

/// The modification time, in seconds, that the launcher gives the mount points and symlinks that it makes. A command
/// that copies it only keeps its own file from being handed on.
pub const MOUNT_POINT_TIME: i64 = 1_000_000_007;
/// The room for the list, in which a line takes [`LINE_BYTES`] more than its path and its conflict.
pub(super) const MAX_LIST_BYTES: usize = 16 << 10;
const LINE_BYTES: usize = 64;
/// So few changes in a directory are each named.
const FEW: usize = 8;

/// The top-level name under which a layer is grafted. It is the same at every mount.
pub(super) fn name(layer: &Layer) -> PathBuf {
    outside_name(&layer.path)
}

/// Whether a path is in the home or a toolchain, or in the root of an image, which takes their place.
pub(super) fn is_home(path: &Path) -> bool {
    is_outside(path)
}

/// Whether this entry of a branch's home is no change, though what it holds may be. Either the launcher made it, or it
/// is a file that its owner cannot read, which must not stop a commit.
pub(super) fn stays_behind(meta: &Meta) -> bool {
    let is_file = meta.kind == FileKind::File;
    let is_mount_point = meta.modified_ns == MOUNT_POINT_TIME * 1_000_000_000 && (!is_file || meta.size == 0);
    is_mount_point || (is_file && meta.mode & 0o400 == 0)
}

/// Folds the changes to the home and toolchains into a list that a person can review, and that accounts for each.
///
/// Each layer starts as one line. Lines are opened up from the top while there is room, so a flood of names in one
/// directory folds only that directory.
pub(super) fn handed_on<'a>(changes: impl IntoIterator<Item = &'a Change>) -> Vec<PathChange> {
    let mut changes: Vec<_> = changes.into_iter().filter(|it| is_home(&it.path)).collect();
    changes.sort_unstable_by_key(|it| &it.path);
    let mut ahead: VecDeque<_> = Subtree::all(&changes, 0).collect();
    let (mut bytes, mut lines) = (ahead.iter().map(Subtree::bytes).sum::<usize>(), Vec::new());
    while let Some(tree) = ahead.pop_front() {
        let (own, beneath) = tree.split();
        let children = || Subtree::all(beneath, tree.depth + 1);
        let more = || children().map(|it| it.bytes()).sum::<usize>();
        if !tree.is_worth_opening() || bytes + more() > MAX_LIST_BYTES {
            lines.push(tree.line());
            continue;
        }
        bytes += more();
        ahead.extend(children());
        // What a new directory holds says that it is new.
        match own {
            Some(own) if own.kind() == Kind::Modified || own.conflict.is_some() => {
                lines.push(Subtree { changes: std::slice::from_ref(own), ..tree }.line());
            }
            _ => bytes -= tree.bytes(),
        }
    }
    lines.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    lines
}

/// The sorted changes at and beneath one path, which lies `depth` names below a layer's top.
struct Subtree<'a> {
    path: &'a Path,
    depth: usize,
    changes: &'a [&'a Change],
}

impl<'a> Subtree<'a> {
    fn all(changes: &'a [&'a Change], depth: usize) -> impl Iterator<Item = Self> {
        let top = move |it: &'a Change| it.path.ancestors().nth(it.path.iter().count() - 1 - depth);
        let groups = changes.chunk_by(move |a, b| a.path.iter().nth(depth) == b.path.iter().nth(depth));
        groups.filter_map(move |changes| Some(Self { path: top(changes.first()?)?, depth, changes }))
    }

    /// The change at this very path, and those beneath.
    fn split(&self) -> (Option<&'a &'a Change>, &'a [&'a Change]) {
        let (own, beneath) = self.changes.split_at(self.changes.partition_point(|it| it.path == self.path));
        (own.first(), beneath)
    }

    fn is_worth_opening(&self) -> bool {
        let (own, beneath) = self.split();
        let is_gone = own.is_some_and(|it| !it.will_be_dir());
        let is_cache =
            self.path.ends_with("registry") || self.path.parent().is_some_and(|it| it.ends_with(".cache"));
        let holds_programs = self.path.ends_with("bin") || self.path.ends_with("shims");
        let matters = self.depth < 2 || holds_programs || beneath.len() <= FEW;
        !beneath.is_empty() && !is_gone && !is_cache && matters
    }

    fn bytes(&self) -> usize {
        let line = self.line();
        line.path.len() + line.conflict.len() + LINE_BYTES
    }

    fn line(&self) -> PathChange {
        let (own, beneath) = self.split();
        let (kind, directory) = own.map_or((Kind::Modified, true), |it| (it.kind(), it.is_dir()));
        let (folded, conflict) = match beneath {
            [] => (0, own.and_then(|it| it.conflict.clone())),
            _ => (self.changes.len() as u64, first_conflict(self.changes)),
        };
        let (path, conflict) = (encode(self.path), conflict.unwrap_or_default());
        PathChange { path, kind: kind.into(), directory, folded, conflict, ..PathChange::default() }
    }
}

#[cfg(test)]
mod tests {
    use execd_tree::Root;
    use execd_tree::snapshot::FileState;

    use super::*;

    /// Each change is a letter for its kind, `~` or a toolchain's `%`, and a path that ends in `/` for a directory.
    fn fold(changes: impl IntoIterator<Item = String>) -> Vec<String> {
        let root = Root::open("/".as_ref()).unwrap().into();
        let parse = |it: String| {
            let kind = if it.ends_with('/') { FileKind::Directory } else { FileKind::File }.into();
            let unless =
                |letter| (!it.starts_with(letter)).then(|| FileState { kind, ..FileState::default() });
            let path = it[1..].trim_end_matches('/').replace('~', "\0h").replace('%', "\0h\0.cargo");
            Change::between(&root, path.as_ref(), unless('A'), unless('D'))
        };
        let lines = handed_on(&Vec::from_iter(changes.into_iter().map(parse)));
        assert!(lines.iter().map(|it| it.path.len() + LINE_BYTES).sum::<usize>() <= MAX_LIST_BYTES);
        let show =
            |it: &PathChange| format!("{} {} {}", &"?AMD"[it.kind as usize..][..1], it.path, it.folded);
        lines.iter().map(show).collect()
    }

    fn words(text: &str) -> impl Iterator<Item = String> {
        text.split(' ').map(String::from)
    }

    fn many(dir: &str, count: usize) -> impl Iterator<Item = String> {
        (0..count).map(move |n| format!("A{dir}/{n}"))
    }

    #[test]
    fn programs_and_settings_are_named_and_caches_take_a_line_each() {
        let named = "Asrc/a M~/.gitconfig A~/.local/ A~/.local/bin/ A~/.local/bin/make A~/.config/git/config \
                     A~/.cache/x/ A~/.cache/x/a D~/old/ D~/old/a M~/.ssh/ A~/.ssh/config A%/bin/rg A%/registry/a/b";
        let wanted = [
            "A /h/.cache/x 2",
            "A /h/.cargo/bin/rg 0",
            "M /h/.cargo/registry 1",
            "A /h/.config/git/config 0",
            "M /h/.gitconfig 0",
            "A /h/.local/bin/make 0",
            "M /h/.npm/_cacache 9",
            "M /h/.ssh 0",
            "A /h/.ssh/config 0",
            "D /h/old 2",
        ];
        assert_eq!(fold(words(named).chain(many("~/.npm/_cacache", 9))), wanted);
        assert_eq!(fold(many("~/.local/bin", 20)).len(), 20);
    }

    #[test]
    fn a_flood_folds_only_its_own_directory() {
        let folded = fold(words("A~/.bashrc A~/z/bin/make").chain(many("~/a", 5000)));
        assert_eq!(folded, ["A /h/.bashrc 0", "M /h/a 5000", "A /h/z/bin/make 0"]);
        assert_eq!(fold(words("A%/bin/rg").chain(many("~", 5000))), ["M /h 5000", "A /h/.cargo/bin/rg 0"]);
    }
}
