//! What the owner and the agents do, as shell lines. Many will fail, and none leaves git in the middle of something.

use super::checker::State;
use crate::harness::*;

/// A subject names the commit's files, for the checker.
const COMMIT: &str = r#"git commit -qm "$T $(git diff --cached --name-only --no-renames | xargs)""#;

/// F is a file and L one of its lines, N a file's name, D and E directories, and T a new token. A file keeps its first
/// line, so none is empty.
const FILE_WORK: &[(u32, &str)] = &[
    (12, r#"sed -i "${L}a $T" $F"#),
    (12, r#"text=$(sed "${L}s/.*/$T/" $F) && echo "$text" > $F"#),
    (6, r#"sed -i "$((L + 1))d" $F"#),
    (4, r#"echo $T >> $F"#),
    (5, r#"mkdir -p $D && [ ! -e $D/$N ] && seq -f $T.%g 12 > $D/$N"#),
    (2, "rm $F"),
    (1, "rm -r $D"),
    (1, "mkdir -p $D"),
    (1, "touch $F"),
    (1, "cp -a $D aside && rm -r $D && mv aside $D"),
];

const GIT_WORK: &[(u32, &str)] = &[
    (4, "git add $F"),
    (14, "git add -A && COMMIT"),
    (4, "git add $F && COMMIT"),
    (2, "git mv $F $D/$N"),
    (2, "[ ! -e $E ] && git mv $D $E"),
    (2, "git status"),
    (1, "git checkout -q -- $F"),
    (1, "git checkout -q topic"),
    (3, "git checkout -q main"),
    (2, "git rebase -q main && git rebase -q topic || git rebase --abort"),
    (2, "git stash -qm $T"),
    (2, "git diff --quiet HEAD && { git stash pop || git reset --hard; }"),
    (1, "git gc -q"),
];

/// The first tree. `topic` is a commit ahead of `main`, and `.env` is ignored.
pub const START: &str =
    "mkdir -p a b/sub c; for f in a/f a/g b/f b/sub/g c/f h .env; do seq -f $f.%g 16 > $f; done
    git init -qb main; echo .env > .gitignore; git add -A; git commit -qm first; git checkout -qb topic
    echo on-topic >> h; git commit -qam 'second h'; git checkout -q main";

/// A line that adds a file, so that there is something to commit, and commits all.
pub fn commit_all(token: &str) -> String {
    format!("echo $T > $T && git add -A && {COMMIT}").replace("$T", token)
}

/// A line for a side that shows `state`, and whether it runs git.
pub fn choose(random: &mut StdRng, state: &State, token: &str) -> (String, bool) {
    let runs_git = random.random_bool(0.4);
    let table = if runs_git { GIT_WORK } else { FILE_WORK };
    let line = table.choose_weighted(random, |(weight, _)| *weight).unwrap().1.replace("COMMIT", COMMIT);
    let files = Vec::from_iter(state.files().into_iter().filter(|(path, _)| *path != ".gitignore"));
    let (file, lines) = files.choose(random).copied().unwrap_or((".env", 1));
    let at = random.random_range(1..=lines).to_string();
    let mut dir = || *["a", "b", "b/sub", "c", "d", "e"].choose(random).unwrap();
    let (dir, other, name) = (dir(), dir(), *["f", "g", "h", "i"].choose(random).unwrap());
    let values = [
        ("$F", file),
        ("${L}", &at),
        ("((L", &format!("(({at}")),
        ("$N", name),
        ("$D", dir),
        ("$E", other),
        ("$T", token),
    ];
    (values.iter().fold(line, |line, (name, value)| line.replace(name, value)), runs_git)
}
