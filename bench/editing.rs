//! Patches and edits: beside `git apply`, and beside themselves at a tenth of the size.

use std::time::Duration;

use execd_proto::content::Source;
use execd_proto::{Content, Edit, MAX_PAYLOAD, Patch, Replacement, Upload, Uploaded, fresh_id};

use crate::measure::{compare, installed, time};
use crate::setup::{Caller, Execd};

pub fn run() {
    one_hunk();
    for (what, shift) in [("patch, 10,000 hunks", 0), ("patch, 10,000 hunks off their lines", 30)] {
        grows(what, 10_000, |hunks| patcher(1, hunks, shift));
    }
    grows("patch, 1,000 files", 1000, |files| patcher(files, 1, 0));
    grows("edit, one line of 500,000", 500_000, editor);
}

fn one_hunk() {
    const WHAT: &str = "patch, one hunk";
    if installed("git").is_none() {
        return;
    }
    let (execd, _socket) = Execd::start();
    let tree = execd.tree.mkdir("git");
    tree.write("0", text(20));
    tree.commit_all();
    for (name, forward) in [("true.patch", true), ("false.patch", false)] {
        tree.write(name, diff(1, 1, 0, forward));
    }
    let mut forward = false;
    let git_apply = || {
        forward = !forward;
        let mut command = tree.command("git");
        command.args(["apply", &format!("{forward}.patch")]);
        time(|| assert!(command.status().unwrap().success()))
    };
    compare(WHAT, 500, patcher(1, 1, 0), ("git apply", git_apply));
}

/// Linear growth shows as 10×.
fn grows<F: FnMut() -> Duration>(what: &str, size: usize, of_size: impl Fn(usize) -> F) {
    compare(what, 10, of_size(size), ("a tenth of the size", of_size(size / 10)));
}

/// Applies a patch and its reverse in turn, with each hunk `shift` lines from where it says.
fn patcher(files: usize, hunks: usize, shift: usize) -> impl FnMut() -> Duration {
    let (execd, socket) = Execd::start();
    (0..files).for_each(|file| execd.tree.write(file.to_string(), text(hunks.max(20))));
    let (mut caller, mut forward) = (Caller::new(socket), false);
    let diffs = [false, true].map(|forward| diff(files, hunks, shift, forward));
    move || {
        let _serving = &execd;
        forward = !forward;
        time(|| {
            let content = Some(content(&mut caller, diffs[usize::from(forward)].as_bytes()));
            caller.call(Patch { content, ..Patch::default() })
        })
    }
}

fn editor(lines: usize) -> impl FnMut() -> Duration {
    let (execd, socket) = Execd::start();
    execd.tree.write("0", text(lines / 10));
    let (mut caller, mut words) = (Caller::new(socket), [line(lines / 2), "changed\n".into()]);
    move || {
        let _serving = &execd;
        let [old, new] = words.clone();
        words.reverse();
        let edits = vec![Replacement { path: "0".into(), old, new, ..Replacement::default() }];
        time(|| caller.call(Edit { edits }))
    }
}

fn line(number: usize) -> String {
    format!("let value = {number};\n")
}

/// Ten lines for each hunk that it has room for.
fn text(hunks: usize) -> String {
    (0..hunks * 10).map(line).collect()
}

fn diff(files: usize, hunks: usize, shift: usize, forward: bool) -> String {
    let mut body = String::new();
    for first in (0..hunks).map(|hunk| hunk * 10 + 1) {
        let context = |from| (from..from + 3).map(|number| format!(" {}", line(number))).collect::<String>();
        let (plain, marked) = (line(first + 3), format!("// {}", line(first + 3)));
        let (old, new) = if forward { (plain, marked) } else { (marked, plain) };
        let stated = first + 1 + shift;
        body +=
            &format!("@@ -{stated},7 +{stated},7 @@\n{}-{old}+{new}{}", context(first), context(first + 4));
    }
    (0..files).map(|file| format!("--- a/{file}\n+++ b/{file}\n{body}")).collect()
}

fn content(caller: &mut Caller, bytes: &[u8]) -> Content {
    if bytes.len() <= MAX_PAYLOAD {
        return Content { source: Some(Source::Data(bytes.to_vec().into())) };
    }
    let handle = fresh_id();
    for (chunk, offset) in bytes.chunks(MAX_PAYLOAD).zip((0..).step_by(MAX_PAYLOAD)) {
        caller.call(Upload { handle: handle.clone(), offset, data: chunk.to_vec().into(), discard: false });
    }
    Content { source: Some(Source::Upload(Uploaded { handle, hash: blake3::hash(bytes).to_string() })) }
}
