//! Branches of a large repository, beside what git takes there.

use std::fs::{File, remove_dir_all};

use execd_proto::{CreateBranch, Stat};

use crate::branches::{SHRINK, execctl, native};
use crate::harness::{Sandbox, Tree};
use crate::host::Host;
use crate::measure::{Race, Standings, Team, row, time};
use crate::setup::{Caller, succeed, write_small};

pub const TRACKED: usize = 40_000 / SHRINK;
const IGNORED: usize = 60_000 / SHRINK;
const FILES_IN_A_DIRECTORY: usize = 20;
/// Names another build's `execctl`, with its `execd` beside it.
const OTHER_BUILD: &str = "EXECD_BENCH_OTHER";
const STATUS: &str = "git status --short";

/// The first branch copies the tracked files, as a worktree does.
pub fn first() {
    let sandbox = &repository();
    let worktree = || {
        flush(sandbox);
        let took = native(&sandbox.tree, "git worktree add -q --detach ../worktree");
        sandbox.tree.git(&["worktree", "remove", "--force", "../worktree"]);
        took
    };
    let branch = || {
        execctl(sandbox, "run true");
        flush(sandbox);
        let took = execctl(sandbox, "branch create b");
        execctl(sandbox, "branch abort b");
        sandbox.restart();
        sandbox.home.sh("chmod -R u+rwX .local/state");
        remove_dir_all(sandbox.state()).unwrap();
        took
    };
    Race::new(&named("the first branch"), "git worktree add", worktree)
        .with(Team::Ours, "execd", branch)
        .run(5);
}

pub fn later() {
    let sandbox = &repository();
    execctl(sandbox, "branch create first");
    let create = |then: &[&str]| {
        let took = ["branch create b"].iter().chain(then).map(|words| execctl(sandbox, words)).sum();
        execctl(sandbox, "branch abort b");
        took
    };
    let mut edits = 0;
    let after_an_edit = || {
        edits += 1;
        sandbox.tree.write(path("src", 0), format!("{edits}\n"));
        create(&[])
    };
    Race::new(&named("a later branch"), "git status", || native(&sandbox.tree, STATUS))
        .with(Team::Ours, "execd", || create(&[]))
        .with(Team::Ours, "with its first command", || create(&["--branch b run true"]))
        .with(Team::Ours, "after an edit", after_an_edit)
        .run(20);
}

pub fn one_shot() {
    let sandbox = &repository();
    // The other build has a host and a state directory of its own.
    let (other, home) = (std::env::var_os(OTHER_BUILD), &sandbox.outside.mkdir("other"));
    let other = other.map(|program| {
        let program = std::fs::canonicalize(program).unwrap();
        move |words: &str| {
            let mut command = sandbox.command(&program);
            succeed(command.env("HOME", &home.root).args(words.split(' ')))
        }
    });
    for words in ["run --dry-run true", "run --atomic touch src/0/0/0"] {
        let mut race = Race::new(&named(words), "true in place", || execctl(sandbox, "run true")).with(
            Team::Ours,
            "execd",
            || execctl(sandbox, words),
        );
        if let Some(other) = &other {
            race = race.with(Team::Peer, "the other build", move || other(words));
        }
        race.run(50);
    }
    match other {
        Some(other) => _ = other("shutdown"),
        None => row("the other build", format_args!("skipped: {OTHER_BUILD} is not set")),
    }
}

/// What it costs an action to find that there is nothing to follow.
pub fn follow() {
    let host = Host::start();
    fill(&host.sandbox.tree.mkdir("w"));
    let mut workspace = host.workspace("w");
    let mut branches = [("pinned", true), ("following", false)].map(|(name, pinned)| {
        let branch =
            workspace.call(CreateBranch { name: name.into(), pinned, ..CreateBranch::default() }).name;
        let mut caller = Caller::new(host.connect());
        (caller.workspace, caller.branch) = (workspace.workspace.clone(), branch);
        caller
    });
    let mut race = |what: &str, action: fn(&mut Caller)| {
        let [pinned, following] = &mut branches;
        let Standings { sides, .. } = Race::new(&named(what), "pinned", || time(|| action(pinned)))
            .with(Team::Ours, "following", || time(|| action(following)))
            .run(20_000 / SHRINK);
        let [pinned, following] = [0, 1].map(|side| sides[side].2.median().as_secs_f64() * 1000.0);
        row("  following adds", format_args!("{:.3}ms", following - pinned));
    };
    race("stat", |caller| _ = caller.call(Stat { path: path("src", 0), ..Stat::default() }));
    race("write", |caller| _ = caller.call(write_small("written")));
}

/// Git must find its index valid in a branch, or it reads every file. A run in place is left out, as under root it would
/// refresh the index with the cell's ids, and so slow the native one.
pub fn status() {
    let sandbox = &repository();
    execctl(sandbox, "branch create used");
    let in_branch = |name| execctl(sandbox, &format!("--branch {name} run {STATUS}"));
    let in_new_branch = || {
        execctl(sandbox, "branch create new");
        execctl(sandbox, "--branch new run true");
        let took = in_branch("new");
        execctl(sandbox, "branch abort new");
        took
    };
    Race::new(&named("git status"), "native", || native(&sandbox.tree, STATUS))
        .with(Team::Ours, "the first in a new branch", in_new_branch)
        .with(Team::Ours, "a later one", || in_branch("used"))
        .run(10);
}

pub fn build() {
    crate::build::race(&repository(), &named("cargo build"));
}

fn named(what: &str) -> String {
    format!("{what}, {TRACKED} tracked and {IGNORED} ignored files")
}

fn repository() -> Sandbox {
    let sandbox = Sandbox::new(None);
    fill(&sandbox.tree);
    sandbox
}

fn fill(tree: &Tree) {
    fill_with(tree, TRACKED);
}

pub fn fill_with(tree: &Tree, tracked: usize) {
    let text = "let value = compute(&input).unwrap();\n".repeat(50);
    for (top, files) in [("src", tracked), ("node_modules", IGNORED)] {
        (0..files).for_each(|n| tree.write(path(top, n), format!("// {n}\n{text}")));
    }
    tree.write(".gitignore", "node_modules/\ntarget/\n");
    // Git reads a file again and again while it is as new as the index.
    tree.sh("find src .gitignore -type f -exec touch -d '1 hour ago' {} +");
    tree.commit_all();
    tree.git(&["gc", "-q"]);
}

pub fn path(top: &str, n: usize) -> String {
    let dir = n / FILES_IN_A_DIRECTORY;
    format!("{top}/{}/{dir}/{n}", dir / FILES_IN_A_DIRECTORY)
}

/// Leaves nothing of the last round still to be written.
fn flush(sandbox: &Sandbox) {
    rustix::fs::syncfs(File::open(&sandbox.tree.root).unwrap()).unwrap();
}
