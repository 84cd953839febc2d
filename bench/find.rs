//! Search beside ripgrep, list and search at ten times the size, and the repository's views beside git.

use std::cell::RefCell;
use std::time::Duration;

use execd_client::find::Paged;
use execd_proto::{List, RepoDiff, RepoLog, RepoStatus, Search};

use crate::harness::Tree;
use crate::measure::{compare, installed, time};
use crate::setup::{Caller, Execd};

/// Times all the pages of an answer.
fn paged<C: Paged>(caller: &RefCell<Caller>, action: &C) -> Duration {
    let mut action = action.clone();
    time(|| {
        loop {
            let cursor = C::take_cursor(&mut caller.borrow_mut().call(action.clone()));
            if cursor.is_empty() {
                break;
            }
            action.set_cursor(cursor);
        }
    })
}

fn program(tree: &Tree, name: &str, args: &[&str]) -> Duration {
    time(|| assert!(tree.command(name).args(args).output().unwrap().status.success()))
}

/// About 6 KB that look like code.
fn source(n: usize) -> String {
    let line = |at: usize| match (n * 131 + at) % 50_000 {
        0 => "    rare_needle();\n".into(),
        at if at % 50 == 0 => format!("pub fn handler_{at}(request: Request) -> Reply {{\n"),
        at => format!("    let value_{at} = compute(&input, {n}).unwrap();\n"),
    };
    (0..120).map(line).collect()
}

pub fn run() {
    let (execd, socket) = Execd::start();
    let (tree, caller) = (&execd.tree, &RefCell::new(Caller::new(socket)));
    for (size, scale) in [("small", 1), ("large", 10)] {
        (0..1000 * scale)
            .for_each(|n| tree.write(format!("{size}/tree/{}/{}/{n}.rs", n / 200, n / 20), source(n)));
        (0..5000 * scale).for_each(|n| tree.write(format!("{size}/flat/a-file-with-the-number-{n}"), ""));
        tree.write(format!("{size}/one"), (0..500 * scale).map(source).collect::<String>());
    }
    let search = |pattern: &str, path: &str| Search {
        pattern: pattern.into(),
        path: path.into(),
        ..Search::default()
    };
    for (what, pattern, path) in [
        ("search 10,000 files, a rare word", "rare_needle", "large/tree"),
        ("search 10,000 files, a regex", r"\w+_\d+7 = \w+\(&\w+, 99\d\)", "large/tree"),
        ("search 10,000 files, 24,000 matches", r"fn \w+", "large/tree"),
        ("search one file of 30 MB", "rare_needle", "large/one"),
    ] {
        if installed("rg").is_some() {
            let rg = || program(tree, "rg", &["-n", pattern, path]);
            compare(what, 20, || paged(caller, &search(pattern, path)), ("rg", rg));
        }
    }
    for (what, path) in [("list a tree of 10,000", "tree"), ("list one directory of 50,000", "flat")] {
        let list = |size| {
            paged(caller, &List { path: format!("{size}/{path}"), recursive: true, ..List::default() })
        };
        compare(what, 10, || list("large"), ("a tenth", || list("small")));
    }
    for (what, path) in [("search a tree, every line", "tree"), ("search one file, every line", "one")] {
        let every_line = |size| paged(caller, &search(";", &format!("{size}/{path}")));
        compare(what, 5, || every_line("large"), ("a tenth", || every_line("small")));
    }
    repository(50);
    repository(5000);
}

fn repository(files: usize) {
    let (execd, socket) = Execd::start();
    let (tree, caller) = (&execd.tree, &RefCell::new(Caller::new(socket)));
    (0..files).for_each(|n| tree.write(format!("{}/{n}.rs", n / 20), source(n)));
    // Files as new as the index would be read again by every status.
    std::thread::sleep(Duration::from_secs(1));
    tree.commit_all();
    tree.write("0/0.rs", source(0) + "// one more line\n");
    let git = |args: &'static [&str]| ("git", move || program(tree, "git", args));
    let what = |view| format!("repo {view}, {files} files");
    compare(&what("status"), 50, || paged(caller, &RepoStatus::default()), git(&["status", "--porcelain"]));
    compare(&what("diff"), 50, || paged(caller, &RepoDiff::default()), git(&["diff"]));
    compare(&what("log"), 50, || paged(caller, &RepoLog::default()), git(&["log", "-20"]));
}
