//! What clients do. Each job leaves its label on disk, where the checker counts it.

use super::client::Client;
use super::owner::{NOTES, shared_file};
use super::round::with_secret;
use super::*;
use crate::images::rig::{Layer, TestImage};

/// How many files a change rewrites or adds. A wide one is more often cut in two.
pub const WIDTH: usize = 12;
/// What a branch writes here is rewound, or left behind by a fork.
pub const JUNK: &str = "junk";

/// What the checker is to look for.
#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    /// Nothing by itself.
    Step,
    /// Adds its label to `log`.
    Append,
    /// Adds its label to each of the client's files and to its shared one, and makes a file of that name.
    Patch,
    /// Takes such a patch back.
    Rewind,
    /// Lands `WIDTH` files in a directory of that name, a line in the shared file, and maybe a git commit.
    Commit {
        with_git: bool,
    },
    /// Takes such a commit back.
    Undo,
    /// Reads the owner's notes in a branch, which had these lines before it followed or was updated.
    Follow(Vec<String>),
    /// Answers this request for a grant.
    Allow(String),
    Deny(String),
    /// Sends the secret to a path of that name.
    Fetch,
    /// Pulls [`image`].
    Pull,
}

pub type Job = fn(&mut Client);

pub const IN_PLACE: &[Job] = &[append, patch_in_place];
pub const ALL: &[Job] =
    &[append, patch_in_place, patch_in_place, rewind, rewind, branch, branch, grant, fetch, pull];

pub fn own_file(client: usize, n: usize) -> String {
    format!("own/{client}/{}/{n}", n % 3)
}

pub fn prepare(tree: &Tree, client: usize) {
    (0..WIDTH).for_each(|n| tree.write(own_file(client, n), "top\n"));
    tree.write(shared_file(client), "top\n1\n2\n3\n4\nbottom\n");
}

pub fn image(label: &str) -> TestImage {
    let own = (0..WIDTH).fold(Layer::new(), |layer, n| layer.file(&n.to_string(), format!("{label}\n")));
    TestImage::new([Layer::new().file("base", "base"), own], json!({}))
}

fn adding(path: String, label: &str) -> String {
    format!("--- /dev/null\n+++ b/{path}\n@@ -0,0 +1 @@\n+{label}\n")
}

fn inserting(path: String, label: &str) -> String {
    format!("--- a/{path}\n+++ b/{path}\n@@ -1 +1,2 @@\n top\n+{label}\n")
}

fn wide_patch(Client { number, label, .. }: &Client) -> Patch {
    let files = (0..WIDTH).map(|n| own_file(*number, n)).chain([shared_file(*number)]);
    patch(
        adding(format!("made/{label}/file"), label)
            + &files.map(|it| inserting(it, label)).collect::<String>(),
    )
}

fn append(it: &mut Client) {
    it.record(Work::Append, "w", sh(&format!("echo {} >> log", it.label)));
}

fn patch_in_place(it: &mut Client) {
    it.record(Work::Patch, "w", wide_patch(it));
}

fn rewind(it: &mut Client) {
    if it.number != 0 {
        return;
    }
    let turn = it.shared.owner.turn.lock().unwrap();
    let point = it.step("r", wide_patch(it));
    // This is answered once the step has been captured.
    it.ask(Work::Step, "r", History { limit: 1, ..History::default() });
    drop(turn);
    std::thread::sleep(Duration::from_millis(it.random.random_range(0..40)));
    point.map(|point| it.record(Work::Rewind, "r", Rewind { point, before: true, ..Rewind::default() }));
}

fn grant(it: &mut Client) {
    // A policy holds only so many paths.
    if it.shared.events.lock().unwrap().iter().filter(|it| matches!(it.work, Work::Allow(_))).count() >= 24 {
        return;
    }
    let wanted = reading(it.shared.outside.mkdir(format!("data/{}", it.label)));
    let Some(request) = it.step("w", asking(wanted)) else { return };
    match it.random.random_bool(0.5) {
        true => it.record(Work::Allow(request.clone()), "w", allow(&request)),
        false => it.record(Work::Deny(request.clone()), "w", deny(&request)),
    };
}

/// The server gives the key back, and the command writes that and its own environment to the workspace.
fn fetch(it: &mut Client) {
    it.ask(Work::Step, "w", GiveSecrets { caller: with_secret() });
    let url = format!("http://{}/{}", it.shared.servers.api.address, it.label);
    it.record(
        Work::Fetch,
        "w",
        sh(&format!(r#"env >> fetched; curl -qfsS -H "X-Key: $TOKEN" {url} >> fetched"#)),
    );
}

fn pull(it: &mut Client) {
    let name = it.shared.servers.registry.push(&it.label, &image(&it.label));
    it.ask(Work::Pull, "w", PullImage { name, ..PullImage::default() });
}

fn branch(it: &mut Client) {
    let mut open = Vec::new();
    work_in_a_branch(it, &mut open);
    for name in open {
        it.step("w", Abort { name, list_changes: false });
    }
}

/// Goes as far as it gets. `open` has the branches that are then left to abort.
fn work_in_a_branch(it: &mut Client, open: &mut Vec<String>) -> Option<()> {
    let (label, mut name) = (it.label.clone(), format!("b{}", it.label));
    it.step("w", CreateBranch { name: name.clone(), ..CreateBranch::default() })?;
    open.push(name.clone());
    let (place, with_git) = (format!("w@{name}"), it.random.random_bool(0.4));
    let files =
        |dir: &str| (0..WIDTH).map(|n| adding(format!("{dir}/{label}/{n}"), &label)).collect::<String>();
    it.step(&place, patch(files("made") + &inserting(shared_file(it.number), &label)))?;
    it.ask(Work::Follow(it.shared.owner.notes()), &place, read(NOTES));
    if with_git {
        it.step(&place, sh(&format!("git add made/{label} && git commit -qm {label} made/{label}")))?;
    }
    if it.random.random_bool(0.6) {
        it.step(&place, Checkpoint { name: "good".into(), delete: false })?;
        it.step(&place, patch(files(JUNK)))?;
        if it.random.random_bool(0.5) {
            it.step(&place, Rewind { point: "good".into(), ..Rewind::default() })?;
        } else {
            let from = std::mem::replace(&mut name, format!("f{label}"));
            it.step(
                "w",
                CreateBranch { name: name.clone(), from, point: "good".into(), ..CreateBranch::default() },
            )?;
            open.push(name.clone());
        }
    }
    if it.random.random_bool(0.5) {
        let notes = it.shared.owner.notes();
        it.step("w", UpdateBranch { name: name.clone(), markers: false })?;
        it.ask(Work::Follow(notes), &format!("w@{name}"), read(NOTES));
    }
    if !with_git && it.random.random_bool(0.4) {
        it.step("w", commit(&name))?;
        it.record(Work::Undo, "w", Undo { name, force: false })
            .is_done()
            .then_some(())
            .or_else(|| open.pop().map(drop))
    } else {
        it.record(Work::Commit { with_git }, "w", commit(&name)).is_done().then(|| drop(open.pop()))
    }
}
