//! Branches: writing and reading through one beside the plain directory, and their cost as a workspace grows.

use std::time::Duration;

use crate::harness::{Execctl, Sandbox, Tree};
use crate::measure::{Race, Team, compare, time};
use crate::peers::wrappers;
use crate::setup::succeed;

/// A debug build only shows that the suite works.
pub const SHRINK: usize = if cfg!(debug_assertions) { 50 } else { 1 };
const UNPACKED: usize = 5000 / SHRINK;
const LARGE: usize = 100_000 / SHRINK;
const SMALL: usize = 100;

const UNTAR: &str = "tar xf it.tar --no-same-owner";
const GREP: &str = "grep -r needle tree";

pub fn run() {
    let sandbox = &Sandbox::new(None);
    let tree = &sandbox.tree;
    let text = "let value = compute(&input).unwrap();\n".repeat(100);
    fill(tree, UNPACKED, &text);
    tree.write("tree/0/0", "needle\n");
    // sandlock cannot unpack an archive's directory entries.
    succeed(tree.command("sh").args(["-c", "find tree -type f | tar cf it.tar -T -"]));
    let sandlock = wrappers::sandlock(sandbox);
    let sandlock = sandlock.as_ref().map(|it| move |words: String| succeed(it().args(words.split(' '))));

    sandbox.execctl(&["branch", "create", "b"]).ok();
    let mut race = Race::new(&format!("grep -r, {UNPACKED} files"), "native", || native(tree, GREP))
        .with(Team::Ours, "in a live branch", || execctl(sandbox, &format!("--branch b run {GREP}")))
        .with(Team::Ours, "in a branch of its own", || execctl(sandbox, &format!("run --dry-run {GREP}")));
    if let Some(sandlock) = sandlock {
        race = race.with(Team::Peer, "sandlock", move || sandlock(format!("--dry-run -- {GREP}")));
    }
    race.run(30);
    sandbox.execctl(&["branch", "abort", "b"]).ok();

    // Each side starts with no tree, and with nothing of the last round still to be written.
    let afresh = |unpack: &dyn Fn() -> Duration| {
        std::fs::remove_dir_all(tree.path("tree")).unwrap();
        rustix::fs::syncfs(std::fs::File::open(&tree.root).unwrap()).unwrap();
        let took = unpack();
        assert_eq!(tree.read(path(UNPACKED - 1)), text);
        took
    };
    let untar = || afresh(&|| execctl(sandbox, &format!("run --atomic {UNTAR}")));
    let what = format!("untar {UNPACKED} files and commit");
    let mut race =
        Race::new(&what, "native", || afresh(&|| native(tree, UNTAR))).with(Team::Ours, "execd", untar);
    if let Some(sandlock) = sandlock {
        race = race.with(Team::Peer, "sandlock", move || afresh(&|| sandlock(format!("-- {UNTAR}"))));
    }
    race.run(10);
    sizes();
}

fn sizes() {
    let [large, small] = [LARGE, SMALL].map(|files| {
        let sandbox = Sandbox::new(None);
        fill(&sandbox.tree, files, "");
        sandbox
    });
    let one_change = |sandbox: &Sandbox| {
        let created = execctl(sandbox, "branch create b");
        sandbox.execctl_with("changed", &["--branch", "b", "write", &path(0)]).ok();
        let listed = time(|| assert_eq!(sandbox.execctl(&["branch", "changes", "b"]).ok(), "M tree/0/0\n"));
        execctl(sandbox, "branch abort b");
        (created, listed)
    };
    let rival = &format!("on {SMALL}");
    let what = format!("create a branch on {LARGE} files");
    compare(&what, 30, || one_change(&large).0, (rival, || one_change(&small).0));
    let what = format!("list a one-file change on {LARGE} files");
    compare(&what, 30, || one_change(&large).1, (rival, || one_change(&small).1));
}

fn path(n: usize) -> String {
    format!("tree/{}/{n}", n / 100)
}

fn fill(tree: &Tree, files: usize, content: &str) {
    (0..files).for_each(|n| tree.write(path(n), content));
}

pub fn execctl(sandbox: &Sandbox, words: &str) -> Duration {
    succeed(sandbox.program("execctl").args(words.split(' ')))
}

pub fn native(tree: &Tree, line: &str) -> Duration {
    let (program, args) = line.split_once(' ').unwrap();
    succeed(tree.command(program).args(args.split(' ')))
}
