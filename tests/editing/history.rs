//! Whatever `git diff` writes gives exactly git's tree: for random trees, and on demand for a real history.

use super::*;

#[derive(Clone)]
enum Entry {
    File { lines: Vec<Vec<u8>>, executable: bool },
    Link(&'static str),
}

/// Few, so that files repeat themselves and look like patches.
const LINES: &[&[u8]] = &[
    b"a",
    b"a",
    b"b",
    b"",
    b"",
    b" ",
    b"}",
    b"\tx",
    b"-- a/f",
    b"++ b/f",
    b"- ",
    b"@@ -1 +1 @@",
    b"\\ x",
    b"```",
    b"na\xefve",
    b"\xef\xbb\xbfa",
    b"a\rb",
    b"*** Begin Patch",
    b"diff --git a/x b/x",
];
const NAMES: &[&[u8]] =
    &[b"a", b"b", b"f", b"x y", b"x b", b"\xc3\xa9", b"\xff", b"q\"\\", b"t\tn\n", b"-", b"end "];

fn line(rng: &mut StdRng, crlf: f64) -> Vec<u8> {
    let mut line = match rng.random_bool(0.3) {
        true => format!("line {}", rng.random::<u32>()).into_bytes(),
        false => LINES.choose(rng).unwrap().to_vec(),
    };
    line.extend(if rng.random_bool(crlf) { &b"\r\n"[..] } else { b"\n" });
    line
}

fn entry(rng: &mut StdRng) -> Entry {
    let crlf = *[0.0, 0.0, 0.5, 1.0].choose(rng).unwrap();
    let lines = match rng.random_range(0..10) {
        0 => return Entry::Link(["f", "../out", "/abs", "x y"].choose(rng).unwrap()),
        1 => Vec::new(),
        2 => (0..20).map(|_| [&[0], &rng.random::<[u8; 30]>()[..]].concat()).collect(),
        3 => vec![utf16("wide\r\n", u16::to_le_bytes)],
        _ => (0..rng.random_range(1..40)).map(|_| line(rng, crlf)).collect(),
    };
    Entry::File { lines, executable: rng.random_bool(0.2) }
}

fn mutate(rng: &mut StdRng, entry: &mut Entry) {
    let Entry::File { lines, executable } = entry else { return *entry = self::entry(rng) };
    for _ in 0..rng.random_range(1..4) {
        let at = rng.random_range(0..=lines.len());
        match rng.random_range(0..9) {
            0 => *executable ^= true,
            1 => drop(lines.last_mut().map(Vec::pop)),
            2 => lines.iter_mut().for_each(|line| line.retain(|&byte| byte != b'\r')),
            3 if at < lines.len() => lines.insert(at, lines[at].clone()),
            4 | 5 if at < lines.len() => drop(lines.remove(at)),
            6 => lines.insert(0, "\u{feff}".into()),
            _ => lines.insert(at, line(rng, 0.3)),
        }
    }
}

fn evolve(rng: &mut StdRng, files: &mut BTreeMap<PathBuf, Entry>) {
    for _ in 0..rng.random_range(4..14) {
        let path: PathBuf =
            (0..rng.random_range(1..3)).map(|_| OsStr::from_bytes(NAMES.choose(rng).unwrap())).collect();
        let some = files.keys().choose(rng).cloned();
        let new = match (rng.random_range(0..12), some) {
            (0, Some(some)) => {
                files.remove(&some);
                continue;
            }
            (1, Some(some)) => files.remove(&some).unwrap(),
            (2, Some(some)) => files[&some].clone(),
            (3..9, Some(some)) => {
                mutate(rng, files.get_mut(&some).unwrap());
                continue;
            }
            _ => entry(rng),
        };
        files.retain(|other, _| !other.starts_with(&path) && !path.starts_with(other));
        files.insert(path, new);
    }
}

fn lay_out(tree: &Tree, files: &BTreeMap<PathBuf, Entry>) {
    fs::remove_dir_all(&tree.root).unwrap();
    tree.mkdir("");
    for (path, entry) in files {
        match entry {
            Entry::Link(target) => tree.symlink(path, target),
            Entry::File { lines, executable } => {
                tree.write(path, lines.concat());
                tree.chmod(path, if *executable { 0o755 } else { 0o644 });
            }
        }
    }
}

/// What git records of a tree, and its directories.
fn as_git_sees(tree: &Tree) -> BTreeMap<PathBuf, (u32, Vec<u8>)> {
    tree.snapshot().into_iter().map(|(path, (mode, content))| (path, (mode & 0o170100, content))).collect()
}

#[tokio::test]
async fn the_git_diff_of_two_random_trees_turns_one_into_the_other() {
    const STYLES: &[&[&str]] = &[
        &["--no-renames"],
        &["-M30%"],
        &["-C", "--find-copies-harder"],
        &["-U0"],
        &["-U1", "--no-prefix"],
        &["-B", "--no-renames"],
        &["--text", "--src-prefix=old/", "--dst-prefix=new/"],
    ];
    for seed in 0..setting("EXECD_TEST_SEEDS", 4) {
        let (daemon, mut rng, mut files) = (Daemon::start(), StdRng::seed_from_u64(seed), BTreeMap::new());
        let model = daemon.outside.mkdir("model");
        daemon.outside.git(&["init", "-q", "--bare", "repo"]);
        let git = |args: &[&str]| model.git(&[&["--git-dir=../repo", "--work-tree=."], args].concat());
        let mut old = String::from_utf8(git(&["write-tree"])).unwrap();
        for step in 0..35 {
            evolve(&mut rng, &mut files);
            lay_out(&model, &files);
            git(&["add", "-A"]);
            let style = STYLES[step % STYLES.len()];
            let binary: &[&str] = if style[0] == "--text" { &[] } else { &["--binary"] };
            let diff = git(&[&["diff", "--cached"], binary, style, &[old.trim()]].concat());
            let context = format!("seed {seed}, step {step}:\n{}", String::from_utf8_lossy(&diff));
            if !diff.is_empty() {
                let result = patch(&daemon, &diff).await.unwrap_or_else(|error| panic!("{context}\n{error}"));
                assert!(
                    result.tolerances.iter().all(|it| it.kind() == Kind::FileEncoding),
                    "{context}\n{result:?}"
                );
            }
            let (ours, theirs) = (as_git_sees(&daemon.tree), as_git_sees(&model));
            let differing =
                ours.keys().chain(theirs.keys()).find(|path| ours.get(*path) != theirs.get(*path));
            assert_eq!(differing, None, "{context}");
            old = String::from_utf8(git(&["write-tree"])).unwrap();
        }
    }
}

#[tokio::test]
async fn a_series_of_mails_gives_the_tree_of_its_last_commit() {
    for seed in 0..setting("EXECD_TEST_SEEDS", 2) {
        let (daemon, mut rng, mut files) = (Daemon::start(), StdRng::seed_from_u64(seed), BTreeMap::new());
        let model = daemon.outside.mkdir("model");
        daemon.outside.git(&["init", "-q", "--bare", "repo"]);
        let git = |args: &[&str]| model.git(&[&["--git-dir=../repo", "--work-tree=."], args].concat());
        for style in ["-M30%", "--find-copies-harder", "--no-renames", "--no-signature"] {
            for _ in 0..6 {
                evolve(&mut rng, &mut files);
                lay_out(&model, &files);
                git(&["add", "-A"]);
                git(&["commit", "-q", "--allow-empty", "-m", "Change it\n\n- one\n+ two"]);
            }
            let mails = git(&["format-patch", "--stdout", "-6", style]);
            let context = format!("seed {seed}:\n{}", String::from_utf8_lossy(&mails));
            patch(&daemon, &mails).await.unwrap_or_else(|error| panic!("{context}\n{error}"));
            let (ours, theirs) = (as_git_sees(&daemon.tree), as_git_sees(&model));
            let differing =
                ours.keys().chain(theirs.keys()).find(|path| ours.get(*path) != theirs.get(*path));
            assert_eq!(differing, None, "{context}");
        }
    }
}

/// Starting from nothing, applies each first-parent commit as a patch and compares the tree's id with git's. The
/// history is this repository's latest, or all of the one at `EXECD_TEST_HISTORY`.
#[tokio::test]
async fn a_real_history_replays_tree_by_tree() {
    let other = std::env::var_os("EXECD_TEST_HISTORY");
    let count = if other.is_some() { "--max-count=-1" } else { "--max-count=50" };
    let source = Tree { root: other.unwrap_or(env!("CARGO_MANIFEST_DIR").into()).into(), owner: None };

    skip_unless!(
        source.has(".git") && source.succeeds("git rev-parse HEAD"),
        "the source is not a repository that this user can read"
    );
    let daemon = Daemon::start();
    daemon.outside.git(&["init", "-q", "--bare", "repo"]);
    daemon.outside.write("repo/info/attributes", "* -text -filter -ident -working-tree-encoding\n");
    let git = |args: &[&str]| daemon.tree.git(&[&["--git-dir=../repo", "--work-tree=."], args].concat());
    let text = |bytes| String::from_utf8(bytes).unwrap();
    let trees = text(source.git(&["log", "--first-parent", "--reverse", count, "--format=%T"]));
    let (mut old, mut applied, mut size) = (text(git(&["write-tree"])), 0, 0);
    for new in trees.lines() {
        let diff = source.git(&["diff-tree", "-p", "--binary", "-C", old.trim(), new]);
        if !diff.is_empty() {
            patch(&daemon, &diff).await.unwrap_or_else(|error| panic!("tree {new}: {error}"));
            (applied, size) = (applied + 1, size + diff.len());
        }
        git(&["add", "-A", "--force"]);
        old = text(git(&["write-tree"]));
        assert_eq!(old.trim(), new);
    }
    assert!(applied > 0);
    println!("{applied} patches of {size} bytes in all gave git's trees");
}
