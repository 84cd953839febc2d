//! What a follow, an update, a commit and an undo must make of the two sides, worked out from what each side showed.
//!
//! A [`State`] is what one side shows. Every line of a file and every commit's subject is a token that was written
//! once. A [`Base`] is what both sides last had in common, so it tells who added or removed each token. A file that both
//! changed must come out as `git merge-file` says.

use std::collections::BTreeSet;

use crate::harness::*;

/// Prints a side's state, as lines of `KEY:LINE`.
pub const OBSERVE: &str = r#"grep -r '' --exclude-dir=.git .; grep -H '' .git/HEAD
    find . -mindepth 1 -name .git -prune -o -type d -printf '%p/:\n'
    git log --format=log/main:%s main; git log --format=log/topic:%s topic
    git ls-files --format='index/%(path):%(objectname) %(stage)'
    [ ! -e .git/logs/refs/stash ] || sed 's/.*: /log\/stash:/' .git/logs/refs/stash
    git --no-optional-locks status --porcelain | sed 's/^/status:/'"#;
const HEAD: &str = ".git/HEAD";

/// What is wrong, if anything.
pub type Verdict = std::result::Result<(), String>;
type Lines = Vec<String>;

#[derive(Clone, Default, PartialEq)]
pub struct State {
    /// Files as `./PATH`, directories as `./PATH/`, and git's state. What is absent has no lines.
    entries: BTreeMap<String, Lines>,
    /// What `git status` lists.
    status: Lines,
}

#[derive(Clone)]
pub struct Base {
    /// For each key, what it may be. A change that both sides made alike may or may not have moved it.
    entries: BTreeMap<String, Vec<Lines>>,
    /// Its files are those of its commit.
    is_committed: bool,
}

/// Changes that are to be carried from `theirs` into `ours`.
pub struct Merge<'a> {
    pub base: &'a Base,
    pub ours: &'a State,
    pub theirs: &'a State,
    /// Only the files beneath this path, unless it is empty.
    pub only: &'a str,
    /// `ours` is the branch.
    pub is_update: bool,
    pub scratch: &'a Tree,
}

fn is_dir(key: &str) -> bool {
    key.ends_with('/')
}

pub fn is_file(key: &str) -> bool {
    key.starts_with("./") && !is_dir(key)
}

impl State {
    pub fn parse(observed: &str) -> Self {
        let mut entries = BTreeMap::<_, Lines>::new();
        for (key, line) in observed.lines().map(|line| line.split_once(':').expect(line)) {
            entries.entry(key.to_owned()).or_default().push(line.into());
        }
        Self { status: entries.remove("status").unwrap_or_default(), entries }
    }

    fn get(&self, key: &str) -> &[String] {
        self.entries.get(key).map_or(&[], |lines| lines)
    }

    pub fn has_dir(&self, path: &Path) -> bool {
        self.entries.contains_key(&format!("{}/", path.display()))
    }

    /// Each file's path and number of lines.
    pub fn files(&self) -> Vec<(&str, usize)> {
        self.entries.iter().filter(|(key, _)| is_file(key)).map(|(key, it)| (&key[2..], it.len())).collect()
    }

    /// These files, with git's state as it is in `other`.
    pub fn with_git_of(&self, other: &Self) -> Self {
        let files = self.entries.iter().filter(|(key, _)| key.starts_with("./"));
        let git = other.entries.iter().filter(|(key, _)| !key.starts_with("./"));
        let entries = files.chain(git).map(|(key, lines)| (key.clone(), lines.clone())).collect();
        Self { entries, status: self.status.clone() }
    }

    /// Requires that nothing has changed since `before`.
    pub fn still(&self, before: &Self) -> Verdict {
        let mut keys = self.entries.keys().chain(before.entries.keys());
        keys.try_for_each(|key| expect(key, self.get(key), before.get(key)))
    }
}

fn expect(key: &str, got: &[String], wanted: &[String]) -> Verdict {
    let extra = |a: &[String], b: &[String]| Vec::from_iter(a.iter().filter(|it| !b.contains(it)).cloned());
    match (extra(wanted, got), extra(got, wanted)) {
        _ if got == wanted => Ok(()),
        (lost, _) if !lost.is_empty() => Err(format!("{key} lost {lost:?}: it has {got:?}")),
        (_, back) if !back.is_empty() => Err(format!("{key} brought back {back:?}: it has {got:?}")),
        _ => Err(format!("{key} has {got:?}, and not {wanted:?}")),
    }
}

fn is_chosen(key: &str, only: &str) -> bool {
    only.is_empty() || key.strip_prefix("./").is_some_and(|path| Path::new(path).starts_with(only))
}

impl Base {
    pub fn of(state: &State) -> Self {
        let entries = state.entries.iter().map(|(key, lines)| (key.clone(), vec![lines.clone()])).collect();
        Self { entries, is_committed: state.status.is_empty() }
    }

    fn get(&self, key: &str) -> &[Lines] {
        const ABSENT: &[Lines] = &[Vec::new()];
        self.entries.get(key).map_or(ABSENT, |it| it)
    }

    fn keys(&self, sides: &[&State]) -> BTreeSet<String> {
        self.entries.keys().chain(sides.iter().flat_map(|side| side.entries.keys())).cloned().collect()
    }

    fn allow(&mut self, key: &str, lines: &[String]) {
        let known = self.entries.entry(key.into()).or_insert_with(|| vec![Vec::new()]);
        if !known.iter().any(|it| it == lines) {
            known.push(lines.into());
        }
    }

    /// A branch as an update takes it along: if only the owner has switched git branch, its commits go there.
    pub fn carry(&self, branch: &State, workspace: &State) -> State {
        let log = |side: &State| side.get(HEAD)[0].replace("ref: refs/heads", "log");
        let (from, to, mut carried) = (log(branch), log(workspace), branch.clone());
        if from != to && !self.differs(branch, HEAD) {
            let left = &self.get(&from)[0];
            let own =
                branch.get(&from).iter().filter(|it| !left.contains(it) && !workspace.get(&to).contains(it));
            carried.entries.insert(to.clone(), own.chain(branch.get(&to)).cloned().collect());
            carried.entries.insert(from, left.clone());
        }
        carried
    }

    /// Whether a side may have changed this.
    fn differs(&self, side: &State, key: &str) -> bool {
        self.get(key).iter().any(|base| base != side.get(key))
    }

    /// The keys that a side may have changed.
    pub fn changes(&self, side: &State) -> Vec<String> {
        self.keys(&[side]).into_iter().filter(|key| self.differs(side, key)).collect()
    }

    /// The files that a branch has certainly changed, and that the workspace does not have so.
    pub fn work(&self, branch: &State, workspace: &State) -> Vec<String> {
        let is_work = |key: &String| {
            let mut others = self.get(key).iter().map(Vec::as_slice).chain([workspace.get(key)]);
            is_file(key) && others.all(|other| other != branch.get(key))
        };
        self.changes(branch).into_iter().filter(is_work).map(|key| key[2..].into()).collect()
    }

    /// Moves to `side`, for the keys that `moves`.
    pub fn advance(&mut self, side: &State, moves: impl Fn(&str) -> bool) {
        self.is_committed = side.status.is_empty() && self.keys(&[side]).iter().all(|key| moves(key));
        for key in self.keys(&[side]).into_iter().filter(|key| moves(key)) {
            self.entries.insert(key.clone(), vec![side.get(&key).into()]);
        }
    }

    /// After a commit of the files beneath `only`.
    pub fn committed(&mut self, branch: &State, only: &str) {
        self.advance(branch, |key| is_chosen(key, only));
    }

    /// After that commit is undone. Where it had changed the workspace, the branch holds work again.
    pub fn undone(&mut self, earlier: &Self, [before, after, now]: [&State; 3]) {
        for key in earlier.keys(&[before, after]).iter().filter(|key| before.get(key) != after.get(key)) {
            self.entries.insert(key.clone(), earlier.get(key).into());
            [before, now].iter().for_each(|side| self.allow(key, side.get(key)));
        }
    }

    /// Checks that a branch went from `old` to `new` by taking only changes that need no merge, and all of those if it
    /// is `current`. Moves the base along, and says how many it took.
    pub fn follow(
        &mut self,
        [old, new]: [&State; 2],
        workspace: &State,
        current: bool,
    ) -> std::result::Result<u64, String> {
        let (mut taken, earlier) = (0, self.clone());
        self.is_committed &= workspace.status.is_empty();
        for key in &self.keys(&[old, new, workspace]) {
            let (was, is, theirs) = (old.get(key), new.get(key), workspace.get(key));
            let untouched = self.get(key).iter().any(|base| base == was);
            let due = current && !self.differs(old, key) && !earlier.loses_directory(key, [old, workspace]);
            if key == "log/stash" && was != is {
                // Stashes are independent of one another, so taking one is no merge.
                let on = |base: &Lines| expect_log(key, [base, was, theirs, is], &[]);
                self.get(key).iter().map(on).reduce(Verdict::or).unwrap()?;
            } else if !is_dir(key) && (was != is || due) {
                expect(key, is, if untouched { theirs } else { was })?;
            }
            if was != is {
                self.entries.insert(key.clone(), vec![if is_dir(key) { is } else { theirs }.into()]);
                taken += 1;
            } else if is == theirs {
                self.allow(key, theirs);
            }
        }
        Ok(taken)
    }

    /// Whether one side has removed a directory above `key`, and the other has changed something in it.
    fn loses_directory(&self, key: &str, [a, b]: [&State; 2]) -> bool {
        let mut above = key.match_indices('/').skip(1).map(|(slash, _)| &key[..=slash]);
        let loses = |dir: &str, gone: &State, other: &State| {
            let written =
                || self.changes(other).iter().any(|it| it.starts_with(dir) && !other.get(it).is_empty());
            gone.get(dir).is_empty() && self.differs(gone, dir) && written()
        };
        key.starts_with("./") && above.any(|dir| loses(dir, a, b) || loses(dir, b, a))
    }
}

impl Merge<'_> {
    /// The keys that both sides may have changed, in different ways.
    fn contested(&self) -> impl Iterator<Item = String> {
        let Self { base, ours, theirs, only, .. } = *self;
        let both = move |key: &String| base.differs(ours, key) && ours.get(key) != theirs.get(key);
        base.changes(theirs).into_iter().filter(move |key| is_chosen(key, only)).filter(both)
    }

    /// What a file becomes on this base. `None` is a conflict.
    fn file(&self, key: &str, base: &[String]) -> Option<Lines> {
        let (ours, theirs) = (self.ours.get(key), self.theirs.get(key));
        if theirs == base || ours == theirs {
            return Some(ours.into());
        } else if ours == base {
            return Some(theirs.into());
        } else if [base, ours, theirs].iter().any(|it| it.is_empty()) {
            return None;
        }
        for (name, lines) in [("base", base), ("ours", ours), ("theirs", theirs)] {
            self.scratch.write(name, lines.join("\n") + "\n");
        }
        let merged = self.scratch.command("git").words("merge-file -p ours base theirs").run();
        (merged.code == Some(0)).then(|| merged.text().lines().map(String::from).collect())
    }

    /// The commits that only one side has or lacks, and that touch a file which such a commit of the other side does.
    /// A subject names its commit's files.
    fn entangled(&self, key: &str) -> Vec<&String> {
        let mut found = Vec::new();
        for base in self.base.get(key) {
            let [ours, theirs] = [self.ours, self.theirs].map(|side| {
                let log = side.get(key);
                Vec::from_iter(log.iter().chain(base).filter(|it| log.contains(it) != base.contains(it)))
            });
            let meet = |a: &str, b: &str| a.split(' ').any(|word| b.split(' ').any(|it| it == word));
            for (one, other) in [(&ours, &theirs), (&theirs, &ours)] {
                found.extend(one.iter().filter(|a| other.iter().any(|b| meet(a, b))));
            }
        }
        found
    }

    /// Whether there is any reason to refuse.
    pub fn is_at_stake(&self) -> bool {
        let Self { base, ours, theirs, only, .. } = *self;
        let switched = |side, other| base.differs(side, HEAD) && !base.changes(other).is_empty();
        let clashes = |key: String| match &*key {
            key if is_file(key) => base.get(key).iter().any(|base| self.file(key, base).is_none()),
            "log/main" | "log/topic" => !self.entangled(&key).is_empty(),
            key => !is_dir(key),
        };
        let uproots = |key: &String| base.loses_directory(key, [ours, theirs]);
        let related = |key: &&String| is_chosen(key, only) || is_dir(key);
        // Only commits that were added can be replayed, and only on a commit or an update.
        let rewritten = |key: &&str| {
            let (replayed, onto) = if self.is_update { (ours, theirs) } else { (theirs, ours) };
            base.differs(onto, key) && base.get(key).iter().any(|base| !replayed.get(key).ends_with(base))
        };
        self.contested().any(clashes)
            || (only.is_empty() && ["log/main", "log/topic"].iter().any(rewritten))
            || base.changes(theirs).iter().filter(related).any(uproots)
            || (only.is_empty() && (switched(ours, theirs) || switched(theirs, ours)))
    }

    /// Checks what `ours` has become. `marked` files hold conflict markers, and `kept` keys were left as they were.
    pub fn gave(&self, result: &State, marked: &[String], kept: impl Fn(&str) -> bool) -> Verdict {
        let Self { base, ours, theirs, only, .. } = *self;
        let contested = Vec::from_iter(self.contested());
        for key in base.keys(&[ours, theirs, result]).iter().filter(|key| !is_dir(key)) {
            let got = result.get(key);
            let on = |base: &Lines| match key.as_str() {
                _ if !is_chosen(key, only) || kept(key) => expect(key, got, ours.get(key)),
                key if is_file(key) && marked.iter().any(|it| *it == key[2..]) => {
                    self.markers(key, base, got)
                }
                key if key.starts_with("log/") => {
                    expect_log(key, [base, ours.get(key), theirs.get(key), got], &self.entangled(key))
                }
                _ if !is_file(key) && contested.contains(key) => Ok(()),
                _ => expect(
                    key,
                    got,
                    &self.file(key, base).ok_or(format!("{key} conflicts, and has {got:?}"))?,
                ),
            };
            base.get(key).iter().map(on).reduce(Verdict::or).unwrap()?;
        }
        // So the commits hold what the files do.
        let all_committed = base.is_committed && [ours, theirs].iter().all(|side| side.status.is_empty());
        let whole =
            only.is_empty() && marked.is_empty() && !base.keys(&[ours, theirs]).iter().any(|it| kept(it));
        let same_branch = !base.differs(ours, HEAD) && !base.differs(theirs, HEAD);
        match all_committed && whole && same_branch {
            true => expect("git status", &result.status, &[]),
            false => Ok(()),
        }
    }

    fn markers(&self, key: &str, base: &[String], got: &[String]) -> Verdict {
        if self.file(key, base).is_some() || !got.iter().any(|line| line.starts_with("<<<<<<<")) {
            return Err(format!("{key} is said to be marked, and has {got:?}"));
        }
        let (ours, theirs) = (self.ours.get(key), self.theirs.get(key));
        let stays = |line: &&String| !base.contains(line) || (ours.contains(line) && theirs.contains(line));
        let lost = ours.iter().chain(theirs).filter(stays).find(|line| !got.contains(line));
        lost.map_or(Ok(()), |line| Err(format!("{key} lost {line:?}: it has {got:?}")))
    }
}

/// Every commit must be there once. An `entangled` one may have become empty, and been dropped.
fn expect_log(key: &str, logs @ [_, ours, theirs, got]: [&[String]; 4], entangled: &[&String]) -> Verdict {
    for subject in ours.iter().chain(theirs).chain(got) {
        let [base, ours, theirs, got] = logs.map(|log| log.iter().filter(|it| *it == subject).count());
        let wanted = if ours == base { theirs } else { ours };
        let dropped = got == 0 && base == 0 && entangled.contains(&subject);
        if got != wanted && !dropped {
            let how = if got < wanted { "lost" } else { "brought back" };
            return Err(format!("{key} {how} {subject:?}: it has it {got} times"));
        }
    }
    Ok(())
}
