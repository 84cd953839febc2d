//! Paths for a caller who stands in a subdirectory. In the protocol they count from the workspace's root.
//!
//! What a caller names counts from the subdirectory, and so does each list of paths, so that an entry can be sent back.
//! As with git, the text of a diff keeps the root's paths.

use std::sync::Arc;

use execd_proto::text::{decode_path, encode_path, quote};
use execd_proto::*;

/// The names that lead from a workspace's root to a real directory in it. None is a symlink, so `..` undoes one.
#[derive(Clone, Debug, Default)]
pub struct Subdirectory(Arc<[Vec<u8>]>);

impl Subdirectory {
    /// Reads the `subdirectory` that `open` gave.
    pub fn new(path: &str) -> Self {
        let path = decode_path(path).unwrap_or_default();
        Self(path.split(|byte| *byte == b'/').filter(|name| !name.is_empty()).map(Vec::from).collect())
    }

    /// Whether it is the workspace's root.
    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    /// How many directories down it is.
    pub fn depth(&self) -> usize {
        self.0.len()
    }

    /// Its own path, from the root.
    pub fn path(&self) -> String {
        encode_path(&self.0.join(&b'/'))
    }

    /// A path that counts from here, as one that counts from the root. An empty or absolute one stays as it is.
    pub fn for_request(&self, path: &str) -> String {
        let Some(bytes) = self.relative(path) else { return path.into() };
        let (kept, rest) = self.climb(&bytes);
        let parts: Vec<_> =
            kept.iter().map(Vec::as_slice).chain(Some(rest).filter(|it| !it.is_empty())).collect();
        if parts.is_empty() { ".".into() } else { encode_path(&parts.join(&b'/')) }
    }

    /// The reverse.
    pub fn for_caller(&self, path: &str) -> String {
        let Some(bytes) = self.relative(path) else { return path.into() };
        let names: Vec<_> = bytes.split(|byte| *byte == b'/').filter(|name| *name != b".").collect();
        let shared = names.iter().zip(&*self.0).take_while(|(name, own)| *name == own).count();
        let ups = std::iter::repeat_n(&b".."[..], self.0.len() - shared);
        let joined = ups.chain(names[shared..].iter().copied()).collect::<Vec<_>>().join(&b'/');
        if joined.is_empty() { ".".into() } else { encode_path(&joined) }
    }

    /// A glob that is tied to this directory, as one that is tied to the root. One without a slash matches at any depth
    /// either way.
    pub fn glob(&self, given: &str) -> String {
        let (not, glob) = given.split_at(given.starts_with('!').into());
        if self.is_root() || !glob.trim_end_matches('/').contains('/') || glob.starts_with("**/") {
            return given.into();
        }
        let (kept, rest) = self.climb(glob.trim_start_matches('/').as_bytes());
        let mut tied = format!("{not}./");
        for name in kept {
            for chunk in name.utf8_chunks() {
                for character in chunk.valid().chars() {
                    tied.extend("*?[]{}\\".contains(character).then_some('\\'));
                    tied.push(character);
                }
                tied.extend(chunk.invalid().first().map(|_| '*'));
            }
            tied.push('/');
        }
        tied + &String::from_utf8_lossy(rest)
    }

    fn relative(&self, path: &str) -> Option<Vec<u8>> {
        let bytes = decode_path(path).filter(|_| !self.is_root())?;
        (!bytes.is_empty() && !bytes.starts_with(b"/")).then(|| bytes.into())
    }

    /// Follows a path's leading `./` and `..`, and gives the names that are left on both sides.
    fn climb<'a>(&self, mut path: &'a [u8]) -> (&[Vec<u8>], &'a [u8]) {
        let mut kept = &*self.0;
        loop {
            (kept, path) = match (kept, path) {
                (_, [b'/', rest @ ..] | [b'.', b'/', rest @ ..]) => (kept, rest),
                ([above @ .., _], [b'.', b'.', rest @ ..]) if matches!(rest, [] | [b'/', ..]) => {
                    (above, rest)
                }
                _ => return (kept, path),
            };
        }
    }

    /// Makes an action's paths count from the root.
    pub(crate) fn rebase(&self, action: &mut Action) {
        if self.is_root() {
            return;
        }
        let path = |path: &mut String| *path = self.for_request(path);
        let directory =
            |it: &mut String| *it = if it.is_empty() { self.path() } else { self.for_request(it) };
        // As `rm` and `mv` do, refuse `.` and `..`: they are sent as the root, which nothing removes.
        let doomed = |it: &mut String| match it.trim_end_matches('/').rsplit('/').next() {
            Some("." | "..") => *it = ".".into(),
            _ => path(it),
        };
        let scope = |it: &mut String, globs: &mut Vec<String>| {
            directory(it);
            let is_absolute = decode_path(it).is_some_and(|path| path.starts_with(b"/"));
            globs.iter_mut().filter(|_| !is_absolute).for_each(|glob| *glob = self.glob(glob));
        };
        match action {
            Action::Read(it) => path(&mut it.path),
            Action::Write(it) => path(&mut it.path),
            Action::Stat(it) => path(&mut it.path),
            Action::Mkdir(it) => path(&mut it.path),
            Action::Remove(it) => doomed(&mut it.path),
            Action::Realpath(it) => path(&mut it.path),
            Action::DropHistory(it) => path(&mut it.path),
            Action::Rename(it) => {
                doomed(&mut it.from);
                path(&mut it.to);
            }
            Action::Copy(it) => [&mut it.from, &mut it.to].into_iter().for_each(path),
            Action::Edit(it) => it.edits.iter_mut().for_each(|edit| path(&mut edit.path)),
            Action::Patch(it) => directory(&mut it.directory),
            Action::List(it) => scope(&mut it.path, &mut it.globs),
            Action::Search(it) => scope(&mut it.path, &mut it.globs),
            Action::Watch(it) => scope(&mut it.path, &mut it.globs),
            Action::Exec(it) => directory(&mut it.cwd),
            Action::Git(it) => directory(&mut it.cwd),
            Action::RunHeld(it) => it.exec.iter_mut().for_each(|exec| directory(&mut exec.cwd)),
            Action::RepoStatus(it) => it.paths.iter_mut().for_each(path),
            Action::RepoDiff(it) => it.paths.iter_mut().for_each(path),
            Action::RepoLog(it) => it.paths.iter_mut().for_each(path),
            Action::BranchDiff(it) => it.paths.iter_mut().for_each(path),
            Action::Commit(it) => it.paths.iter_mut().for_each(path),
            _ => {}
        }
    }

    /// Makes a result's paths count from here.
    pub(crate) fn localize(&self, outcome: &mut Outcome) {
        if self.is_root() {
            return;
        }
        let path = |path: &mut String| *path = self.for_caller(path);
        let skipped = |all: &mut Vec<Skipped>| all.iter_mut().for_each(|it| path(&mut it.example));
        let edited = |all: &mut Vec<EditedFile>| {
            all.iter_mut().flat_map(|it| [&mut it.path, &mut it.from]).for_each(path);
        };
        let listed = |all: &mut Vec<PathChange>| all.iter_mut().for_each(|it| path(&mut it.path));
        let changes = |it: &mut Option<ChangesResult>| it.iter_mut().for_each(|it| listed(&mut it.changes));
        let of_step = |it: &mut Option<ChangeList>| it.iter_mut().for_each(|it| listed(&mut it.entries));
        let merged = |it: &mut Option<Merged>| it.iter_mut().flat_map(|it| &mut it.paths).for_each(path);
        let counted = |all: &mut Vec<RepoFileDiff>| {
            all.iter_mut().flat_map(|it| [&mut it.path, &mut it.old_path]).for_each(path);
        };
        let committed = |it: &mut CommitResult| {
            changes(&mut it.changes);
            merged(&mut it.merged);
            it.left_out.iter_mut().for_each(path);
        };
        match outcome {
            // Its advice has a path to send back.
            Outcome::Error(error) if let Some(near) = error.details.get("near") => {
                let quoted = |path: &str| quote(&decode_path(path).unwrap_or_default());
                error.next = error.next.replace(&quoted(near), &quoted(&self.for_caller(near)));
            }
            Outcome::Write(it) => path(&mut it.path),
            Outcome::Stat(it) => path(&mut it.path),
            Outcome::Realpath(it) => path(&mut it.path),
            Outcome::Edit(it) => edited(&mut it.files),
            Outcome::Patch(it) => {
                edited(&mut it.files);
                it.tolerances.iter_mut().for_each(|it| path(&mut it.path));
            }
            Outcome::List(it) => {
                it.entries.iter_mut().for_each(|it| path(&mut it.path));
                skipped(&mut it.skipped);
            }
            Outcome::Search(it) => {
                it.files.iter_mut().for_each(|it| path(&mut it.path));
                skipped(&mut it.skipped);
            }
            Outcome::Watch(it) => {
                it.changes.iter_mut().for_each(|it| path(&mut it.path));
                skipped(&mut it.skipped);
            }
            Outcome::RepoStatus(it) => {
                it.entries.iter_mut().flat_map(|it| [&mut it.path, &mut it.old_path]).for_each(path);
            }
            Outcome::RepoDiff(it) => counted(&mut it.files),
            Outcome::BranchDiff(it) | Outcome::StepDiff(it) => {
                counted(&mut it.files);
                it.left_out.iter_mut().flat_map(|it| &mut it.change).for_each(|it| path(&mut it.path));
            }
            Outcome::Changes(it) => listed(&mut it.changes),
            Outcome::Commit(it) => committed(it),
            Outcome::Abort(it) => changes(&mut it.changes),
            Outcome::Undo(it) => merged(&mut it.merged),
            Outcome::UpdateBranch(it) => {
                merged(&mut it.merged);
                it.marked.iter_mut().chain(&mut it.unresolved).for_each(path);
            }
            Outcome::RunHeld(it) => {
                changes(&mut it.changes);
                it.committed.iter_mut().for_each(committed);
            }
            Outcome::History(it) => it.steps.iter_mut().for_each(|it| of_step(&mut it.changes)),
            Outcome::Rewind(it) => {
                of_step(&mut it.changes);
                it.not_restored.iter_mut().for_each(|it| path(&mut it.path));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Subdirectory;

    #[test]
    fn a_path_goes_to_the_root_and_comes_back() {
        let here = Subdirectory::new("a/b");
        for (typed, sent, shown) in [
            ("x", "a/b/x", "x"),
            ("./x/", "a/b/x/", "x/"),
            (".", "a/b/.", "."),
            ("..", "a", ".."),
            ("../..", ".", "../.."),
            ("../bb/../c", "a/bb/../c", "../bb/../c"),
            ("..//../x", "x", "../../x"),
            ("..x", "a/b/..x", "..x"),
            ("../../../x", "../x", "../../../x"),
            ("/x", "/x", "/x"),
            ("", "", ""),
            (r#""\377""#, r#""a/b/\377""#, r#""\377""#),
        ] {
            assert_eq!((&*here.for_request(typed), &*here.for_caller(sent)), (sent, shown), "{typed}");
        }
    }

    #[test]
    fn only_a_glob_with_a_slash_is_tied_to_the_subdirectory() {
        let here = Subdirectory::new("app/[id]");
        for (typed, sent) in [
            ("*.rs", "*.rs"),
            ("build/", "build/"),
            ("**/a/b", "**/a/b"),
            ("src/*.rs", r"./app/\[id\]/src/*.rs"),
            ("!./a", r"!./app/\[id\]/a"),
            ("/a", r"./app/\[id\]/a"),
            ("../../a/*", "./a/*"),
        ] {
            assert_eq!(here.glob(typed), sent);
        }
    }
}
