//! Makes the branch's commits again on the workspace's, as `git rebase --onto` would, but without a work tree.

use execd_proto::{Code, Error, Result};
use execd_tree::path::{as_path, show};

use super::refs::{object_id, short};
use super::scratch::Scratch;

pub(in crate::committer) const MAX_REPLAYED: usize = 1000;

/// A result, or words for a conflict.
pub(super) type Attempt<T> = std::result::Result<T, String>;

pub(super) struct Replay<'a> {
    pub git: &'a Scratch,
    /// Where both sides started. `None` on a git branch that had no commit.
    pub old: Option<&'a str>,
    /// The branch's commit.
    pub tip: &'a str,
    /// The workspace's commit.
    pub onto: &'a str,
    pub now: u64,
}

struct Commit {
    tree: String,
    parents: Vec<String>,
    /// The other headers, then the message.
    rest: Vec<u8>,
}

impl Replay<'_> {
    /// The new tip and how many commits were made, or why it cannot be done.
    pub fn run(&self) -> Result<Attempt<(String, u64)>> {
        let Self { git, old, tip, onto, .. } = *self;
        let refuse = |why: &str| Ok(Err(why.into()));
        if git.reachable([&tip.to_owned()], &[onto.into()].into())?.is_none() {
            return refuse("objects that the branch's commits need are missing, as after `git gc --prune`");
        }
        let follows_old = |id: &str| old.map_or(Ok(true), |old| git.is_ancestor(old, id));
        if !follows_old(tip)? {
            return refuse("the branch has amended, rebased or left commits that the two had in common");
        }
        // Otherwise the owner has rewritten history, and what was dropped must not come back.
        let only_added = follows_old(onto)?;
        if only_added && git.is_ancestor(onto, tip)? {
            return Ok(Ok((tip.into(), 0)));
        }
        let range = format!("--max-count={} {tip} ^{onto} ^{}", MAX_REPLAYED + 1, old.unwrap_or(onto));
        let ids = git.ask(&format!("rev-list --first-parent --reverse {range}"), b"")?.ids()?;
        if ids.len() > MAX_REPLAYED {
            return refuse(&format!("the branch has more than {MAX_REPLAYED} commits to replay"));
        }
        let (mut head, mut tree, mut count) = (onto.to_owned(), self.read(onto)?.tree, 0);
        for (index, id) in ids.iter().enumerate() {
            let commit = self.read(id)?;
            let (parent, merged) = (commit.parents.first(), commit.parents.get(1..).unwrap_or_default());
            // A merge is replayed as its change to its first parent, and keeps its other parents.
            let is_aside = index == 0 && !parent.map_or(Ok(old.is_none()), |it| follows_old(it))?;
            if is_aside || (!merged.is_empty() && !only_added) {
                return refuse("the branch's merge commits cannot be replayed there");
            }
            let new_tree = match self.apply(id, parent, &tree)? {
                Ok(new_tree) => new_tree,
                Err(_) if self.is_picked(id)? => continue,
                Err(path) => return refuse(&format!("its commit {} conflicts in {path}", short(id))),
            };
            // It is there already. One that was empty from the start is kept.
            if new_tree == tree
                && merged.is_empty()
                && parent.map_or(Ok(true), |it| self.read(it).map(|it| it.tree != commit.tree))?
            {
                continue;
            }
            let parents = [head].into_iter().chain(merged.iter().cloned()).collect();
            head = self.write(&Commit { tree: new_tree.clone(), parents, rest: commit.rest })?;
            (tree, count) = (new_tree, count + 1);
        }
        Ok(Ok((head, count)))
    }

    /// `tree` with the change that a commit makes to its parent, or a path at which that conflicts.
    fn apply(&self, id: &str, parent: Option<&String>, tree: &str) -> Result<Attempt<String>> {
        // Git before 2.40 cannot be told the merge base. It finds the right one for a sibling of the commit.
        let rest = b"author execd <execd> 0 +0000\ncommitter execd <execd> 0 +0000\n\n".into();
        let sibling =
            self.write(&Commit { tree: tree.into(), parents: parent.into_iter().cloned().collect(), rest })?;
        let options = "--write-tree --allow-unrelated-histories --name-only --no-messages -z";
        let answer = self.git.ask(&format!("merge-tree {options} {sibling} {id}"), b"")?;
        let mut fields = answer.stdout.split(|byte| *byte == 0);
        match (answer.code, fields.next().and_then(object_id)) {
            (Some(0), Some(tree)) => Ok(Ok(tree)),
            (Some(1), Some(_)) => Ok(Err(show(as_path(fields.next().unwrap_or_default())))),
            // The status for an unknown option.
            (Some(129), _) => {
                let next = "Install a later git, or land the branch as a git branch with `--as`.";
                Err(Error::new(Code::Unsupported, "replaying commits takes git 2.38 or later", next))
            }
            _ => answer.id().map(Ok),
        }
    }

    /// Whether the workspace has a commit with the same patch.
    fn is_picked(&self, id: &str) -> Result<bool> {
        let words = format!("rev-list --cherry-pick --right-only {}...{id}", self.onto);
        Ok(!self.git.ask(&words, b"")?.ids()?.iter().any(|it| it == id))
    }

    /// Reads a commit as it is to be written again: with a new commit time, and without the signature.
    fn read(&self, id: &str) -> Result<Commit> {
        let text = self.git.ask(&format!("cat-file commit {id}"), b"")?.output()?;
        let (headers, message) =
            text.split_at(memchr::memmem::find(&text, b"\n\n").map_or(text.len(), |it| it + 1));
        let (mut tree, mut parents, mut rest, mut is_signature) = (None, Vec::new(), Vec::new(), false);
        for line in headers.split_inclusive(|byte| *byte == b'\n') {
            is_signature = line.starts_with(b"gpgsig") || (is_signature && line.starts_with(b" "));
            if let Some(id) = line.strip_prefix(b"tree ") {
                tree = tree.or(object_id(id.trim_ascii()));
            } else if let Some(id) = line.strip_prefix(b"parent ") {
                parents.extend(object_id(id.trim_ascii()));
            } else if let Some(end) = memchr::memrchr(b'>', line).filter(|_| line.starts_with(b"committer "))
            {
                let zone = line.rsplit(|byte| *byte == b' ').next().unwrap_or_default();
                rest.extend([&line[..=end], format!(" {} ", self.now).as_bytes(), zone].concat());
            } else if !is_signature {
                rest.extend(line);
            }
        }
        rest.extend(message);
        Ok(Commit { tree: tree.ok_or_else(|| Error::internal("a commit has no tree"))?, parents, rest })
    }

    fn write(&self, commit: &Commit) -> Result<String> {
        let parents: String = commit.parents.iter().map(|it| format!("parent {it}\n")).collect();
        let text = [format!("tree {}\n{parents}", commit.tree).as_bytes(), &commit.rest].concat();
        self.git.ask("hash-object -t commit -w --stdin", &text)?.id()
    }
}
