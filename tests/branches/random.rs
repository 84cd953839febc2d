//! Random file operations, in a branch and in a plain copy.

use super::*;

/// P and Q are paths, and N is a number. Many will fail, in the same way on both sides.
const OPERATIONS: &[&str] = &[
    "echo N > P",
    "mkdir -p $(dirname P) && echo N > P",
    "echo N >> P",
    ": >> P",
    ": > P",
    "mkdir -p P",
    "rm P",
    "rm -r P",
    "rm -r P; mkdir P",
    "rm -r P; echo N > P",
    "mv -T P Q",
    "mv -T P Q",
    "mv -T P t && mv -T Q P; mv -T t Q",
    "cp -RPT P t; mv -T t Q; rm -r t",
    "ln -sT Q P",
    "sed -i s/1/N/ P",
    "chmod 700 P",
    "chmod 755 P",
    "touch P",
];

pub fn script(random: &mut StdRng, length: usize) -> String {
    let mut line = || {
        let mut path = || {
            let depth = *[1, 1, 2, 2, 3].choose(random).unwrap();
            Vec::from_iter((0..depth).map(|_| *["a", "b", "c"].choose(random).unwrap())).join("/")
        };
        let (p, q, n) = (path(), path(), random.random_range(0..20).to_string());
        let words = OPERATIONS.choose(random).unwrap().split(' ').map(|word| match word.starts_with('-') {
            true => word.into(),
            false => word.replace('P', &p).replace('Q', &q).replace('N', &n),
        });
        // In a subshell, as a failed redirection of `:` would end the script.
        format!("({})\n", Vec::from_iter(words).join(" "))
    };
    (0..length).map(|_| line()).collect::<String>() + "true"
}

/// The lines of `branch changes`, from the trees alone.
fn difference(old: &Snapshot, new: &Snapshot) -> String {
    let paths: std::collections::BTreeSet<_> = old.keys().chain(new.keys()).collect();
    let line = |path: &PathBuf| {
        let (letter, (mode, _)) = match (old.get(path), new.get(path)) {
            (old, new) if old == new => return None,
            (Some(_), Some(new)) => ('M', new),
            (Some(old), None) => ('D', old),
            (None, new) => ('A', new?),
        };
        let slash = if rustix::fs::FileType::from_raw_mode(*mode).is_dir() { "/" } else { "" };
        Some(format!("{letter} {}{slash}\n", path.display()))
    };
    paths.into_iter().filter_map(line).collect()
}

#[test]
fn a_committed_branch_equals_a_plain_copy_and_undo_restores_the_original() {
    let seeds = setting("EXECD_TEST_SEEDS", 8);
    each_user(|sandbox| {
        let mut changed = 0;
        for seed in 0..seeds {
            let random = &mut StdRng::seed_from_u64(seed);
            sandbox.tree.sh("rm -rf ./* ../plain");
            fill(&sandbox.tree, &["a/a/a", "a/a/b", "a/b", "b/a", "b/c/c", "c"]);
            sandbox.tree.sh(&(script(random, 8) + "; cp -a . ../plain"));
            let (old, plain) = (sandbox.tree.snapshot(), sandbox.outside.mkdir("plain"));

            let stages = [script(random, 15), script(random, 15)];
            let context = format!("seed {seed}:\n{}", stages.join("\n"));
            sandbox.ctl("branch create b").ok();
            for stage in &stages {
                sandbox.ctl_sh("--branch b run", stage).ok();
                plain.sh(stage);
            }
            let (new, listed) = (plain.snapshot(), sandbox.changes());
            assert_eq!(sandbox.tree.snapshot(), old, "{context}");
            assert_eq!(listed, difference(&old, &new), "{context}");
            changed += listed.lines().count() as u64;

            sandbox.ctl("branch commit b").ok();
            assert_eq!(sandbox.tree.snapshot(), new, "{context}");
            sandbox.ctl("branch undo b").ok();
            assert_eq!(sandbox.tree.snapshot(), old, "{context}");
            sandbox.ctl("branch abort b").ok();
        }
        assert!(changed > 4 * seeds, "the operations did little");
    });
}
