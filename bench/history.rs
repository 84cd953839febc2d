//! History in a large repository, beside what agents use today: a second git directory over the same files.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::time::Duration;

use execd_proto::{Checkpoint, CreateBranch, History, HistoryUsage, Rewind, SetHistory, Write};

use crate::branches::{SHRINK, execctl};
use crate::harness::{Launch, Tree, argv, write};
use crate::host::Host;
use crate::measure::{Race, Team, ratio, row, time};
use crate::repository::{TRACKED, fill_with, path};
use crate::setup::{Caller, SMALL};

const UNTOUCHED_BYTES: u64 = 5_000_000_000;
const STEPS: usize = 100;

pub fn checkpoints() {
    checkpoints_among(TRACKED);
}

pub fn tenfold() {
    checkpoints_among(10 * TRACKED);
}

fn checkpoints_among(tracked: usize) {
    let (host, edits) = (Host::start(), Cell::new(0));
    let tree = host.sandbox.tree.mkdir("w");
    fill_with(&tree, tracked);
    let shadow = Shadow::of(&tree, &host.sandbox.outside);
    let places = places(&host).map(|(place, caller)| (place, RefCell::new(caller)));
    // Each side changes a file of its own, so that none has to merge another's change.
    let content = || format!("edit {}\n", edits.replace(edits.get() + 1));
    let change = |side: usize| write(&path("src", side + 1), content());
    let checkpoint = |delete| Checkpoint { name: "timed".into(), delete };
    let race = |what: &str, git: &dyn Fn() -> Duration, ours: &dyn Fn(&mut Caller, Write) -> Duration| {
        let mut race = Race::new(&format!("{what}, {tracked} tracked files"), "a second git directory", git);
        for (side, (place, caller)) in places.iter().enumerate() {
            race = race.with(Team::Ours, place, move || {
                let caller = &mut caller.borrow_mut();
                let took = ours(caller, change(side));
                caller.call(checkpoint(true));
                took
            });
        }
        let sides = race.run(100).sides;
        for (_, place, times) in &sides[1..] {
            let faster = ratio(sides[0].2.median(), times.median());
            row(&format!("  {place}, against a target of 20×"), format_args!("{faster:.1}× faster"));
        }
    };

    // A change is captured after its reply, so the clock starts before the change.
    let git = || {
        time(|| {
            tree.write(path("src", 0), content());
            shadow.checkpoint()
        })
    };
    race("a one-file change and a checkpoint", &git, &|caller, change| {
        time(|| {
            caller.call(change);
            caller.call(checkpoint(false))
        })
    });

    let git = || {
        let before = shadow.checkpoint();
        tree.write(path("src", 0), content());
        time(|| shadow.rewind(&before))
    };
    race("the rewind of that change", &git, &|caller, change| {
        let point = caller.call(checkpoint(false)).checkpoint;
        caller.call(change);
        time(|| assert_eq!(caller.call(Rewind { point, ..Rewind::default() }).changes.unwrap().total, 1))
    });
}

/// Commands follow one another at once, so each also waits for the capture after the one before.
pub fn cost() {
    let host = Host::start();
    let [mut without, mut with] = ["without", "with"].map(|name| {
        fill_with(&host.sandbox.tree.mkdir(name), TRACKED);
        host.workspace(name)
    });
    with.call(SetHistory { on: true });
    let race = |what: &str, without: &mut dyn FnMut() -> Duration, with: &mut dyn FnMut() -> Duration| {
        let race = Race::new(&format!("{what}, {TRACKED} tracked files"), "without history", without);
        let sides = race.with(Team::Ours, "with history", with).run(2000 / SHRINK).sides;
        let added = 100.0 * (ratio(sides[1].2.median(), sides[0].2.median()) - 1.0);
        row("  history adds, against a target of 10%", format_args!("{added:.1}%"));
    };
    let run = |name| execctl(&host.sandbox, &format!("-w {name} run true"));
    race("execctl run true", &mut || run("without"), &mut || run("with"));
    let exec = |caller: &mut Caller| time(|| caller.call(argv(&["true"])));
    race("true, on an open connection", &mut || exec(&mut without), &mut || exec(&mut with));
}

pub fn bytes() {
    let host = Host::start();
    let tree = host.sandbox.tree.mkdir("w");
    fill_with(&tree, TRACKED);
    File::create(tree.path("untouched")).unwrap().set_len(UNTOUCHED_BYTES).unwrap();
    let on_disk = || {
        let sizes = host.sandbox.home.sh("find .local/state -type d -name history -prune -exec du -sB1 {} +");
        sizes.lines().map(|line| line.split('\t').next().unwrap().parse::<i64>().unwrap()).sum::<i64>()
    };
    for (place, mut caller) in places(&host) {
        let (kept, disk) = (usage(&mut caller).bytes, on_disk());
        for step in 0..STEPS {
            let mut content = SMALL;
            content[..8].copy_from_slice(format!("{step:08}").as_bytes());
            caller.call(write(&format!("small/{}", step % 10), content));
        }
        let (kept, disk) = (usage(&mut caller).bytes - kept, on_disk() - disk);
        println!("  {STEPS} steps {place}, beside an untouched file of {UNTOUCHED_BYTES} bytes");
        let changed = (STEPS * SMALL.len()) as f64;
        for (what, bytes) in [("changed", changed), ("contents kept", kept as f64), ("on disk", disk as f64)]
        {
            row(&format!("  {what}"), format_args!("{bytes} bytes, {:.2}× what changed", bytes / changed));
        }
    }
}

/// The workspace `w` with its history on, and a branch of it. Both have made their first capture.
fn places(host: &Host) -> [(&'static str, Caller); 2] {
    let (mut in_place, mut on_branch) = (host.workspace("w"), Caller::new(host.connect()));
    in_place.call(SetHistory { on: true });
    on_branch.branch = in_place.call(CreateBranch { name: "b".into(), ..CreateBranch::default() }).name;
    on_branch.workspace = in_place.workspace.clone();
    [("in place", in_place), ("on a branch", on_branch)].map(|(place, mut caller)| {
        caller.call(argv(&["true"]));
        usage(&mut caller);
        (place, caller)
    })
}

/// It is answered once every capture is done.
fn usage(caller: &mut Caller) -> HistoryUsage {
    caller.call(History { limit: 1, ..History::default() }).usage.unwrap()
}

/// A git directory of its own, whose work tree is the workspace.
struct Shadow<'a> {
    tree: &'a Tree,
    directory: Tree,
}

impl<'a> Shadow<'a> {
    fn of(tree: &'a Tree, outside: &Tree) -> Self {
        let directory = outside.mkdir("shadow");
        directory.git(&["init", "-q", "--bare"]);
        // This only spares the set-up from storing every file again.
        directory.write("objects/info/alternates", tree.path(".git/objects").to_str().unwrap());
        Self { tree, directory }
    }

    fn git(&self, words: &str) -> String {
        let mut git = self.tree.command("git");
        git.env("GIT_DIR", &self.directory.root).env("GIT_WORK_TREE", &self.tree.root);
        git.words(words).run().ok()
    }

    /// Gives the id of the tree.
    fn checkpoint(&self) -> String {
        self.git("add -A");
        self.git("write-tree").trim().into()
    }

    /// Without `add`, files that are new since the checkpoint would stay.
    fn rewind(&self, tree: &str) {
        self.git("add -A");
        self.git(&format!("read-tree -u --reset {tree}"));
    }
}
