//! What a patch does to the tree: whole or not at all, and only inside it.

use rustix::fs::{XattrFlags, getxattr, setxattr};

use super::*;

const CHANGE: &str = "@@ -1 +1 @@\n-a\n+b\n";

fn change(path: &str) -> String {
    format!("--- a/{path}\n+++ b/{path}\n{CHANGE}")
}

fn create(path: &str) -> String {
    format!("--- /dev/null\n+++ b/{path}\n@@ -0,0 +1 @@\n+new\n")
}

fn moved(verb: &str, from: &str, to: &str) -> String {
    format!("diff --git a/{from} b/{to}\n{verb} from {from}\n{verb} to {to}\n")
}

#[tokio::test]
async fn one_bad_file_leaves_no_trace_of_the_others() {
    refused_on("a\n", create("new/dir/x") + &change("f") + &change("missing"), "not_found").await;
}

#[tokio::test]
async fn nothing_is_overwritten_by_a_new_file() {
    let daemon = Daemon::with_files(&[("f", "a\n"), ("g", "other\n")]);
    daemon.tree.symlink("dangling", "nowhere");
    for text in [
        create("f"),
        create("dangling"),
        moved("rename", "f", "f"),
        moved("rename", "f", "g"),
        moved("copy", "f", "g"),
        envelope("*** Add File: f\n+x\n"),
        envelope("*** Update File: f\n*** Move to: ./f\n-a\n+b\n"),
    ] {
        refused(&daemon, text, "exists").await;
    }
}

#[tokio::test]
async fn a_file_named_by_two_spellings_or_made_twice_is_refused() {
    let daemon = Daemon::with_files(&[("d/f", "a\n")]);
    daemon.tree.symlink("link", "d/f");
    daemon.tree.symlink("dirlink", "d");
    for other in ["./d/f", "./d//f", "d/../d/f", "link", "dirlink/f"] {
        says(&refused(&daemon, change("d/f") + &change(other), "invalid_request").await, &["twice"]);
    }
    refused(&daemon, create("d/g") + &create("dirlink/g"), "invalid_request").await;
    refused(&daemon, moved("rename", "d/f", "x") + &moved("rename", "d/f", "y"), "invalid_request").await;
    refused(&daemon, create("x") + &create("x/y"), "wrong_type").await;
}

#[tokio::test]
async fn a_deletion_takes_only_the_file_that_it_describes() {
    let daemon = Daemon::with_files(&[("d/f", "a\nb\n")]);
    refused(&daemon, envelope("*** Delete File: d\n"), "wrong_type").await;
    refused(&daemon, "diff --git a/d b/d\ndeleted file mode 100644\n", "wrong_type").await;
    refused(&daemon, "diff --git a/d/f b/d/f\ndeleted file mode 100644\n", "no_match").await;
    refused(&daemon, "--- a/d/f\n+++ /dev/null\n@@ -1 +0,0 @@\n-a\n", "no_match").await;
    daemon.tree.symlink("link", "d/f");
    patch(&daemon, envelope("*** Delete File: link\n")).await.unwrap();
    assert!(!daemon.tree.has("link") && daemon.tree.has("d/f"));
}

#[tokio::test]
async fn no_patch_reaches_outside() {
    let daemon = Daemon::start();
    daemon.outside.write("canary", "a\n");
    daemon.tree.symlink("out", "..");
    daemon.tree.symlink("leak", "../canary");
    let absolute = daemon.outside.path("canary").display().to_string();
    for text in [
        change("../canary"),
        change("out/canary"),
        change("leak"),
        create("out/planted"),
        moved("copy", "../canary", "stolen"),
        format!("--- {absolute}\n+++ {absolute}\n{CHANGE}"),
        envelope(&format!("*** Delete File: {absolute}\n")),
    ] {
        refused(&daemon, text, "outside_workspace").await;
    }
    let link = "diff --git a/l b/l\nnew file mode 120000\n--- /dev/null\n+++ b/l\n@@ -0,0 +1 @@\n+..\n\\ No newline\n";
    refused(&daemon, link.to_owned() + &create("l/planted"), "wrong_type").await;
    assert!(daemon.outside.read("canary") == "a\n" && !daemon.outside.has("planted"));
}

#[tokio::test]
async fn nothing_outside_is_read_or_written_while_a_directory_is_swapped_with_an_escaping_symlink() {
    let daemon = Daemon::start();
    let private = daemon.outside.mkdir("private");
    private.write("f", "a\nsecret\n");
    private.write("new/g", "secret\n");
    daemon.tree.write("dir/f", "a\ninside\n");
    let (before, stop) = (private.snapshot(), keep_swapping(&daemon.tree, 20));
    let patches = [
        of_f("@@ -1 +1 @@\n-b\n+a\n").replace("/f", "/dir/f"),
        of_f("@@ -1,2 +1,2 @@\n-a\n+b\n secre\n").replace("/f", "/dir/f"),
        moved("copy", "dir/f", "copy"),
        create("dir/new/g"),
        envelope("*** Delete File: dir/new/g\n"),
    ];
    let (mut rounds, mut done, mut kept_in) = (0, 0, 0);
    while rounds < 400 || done == 0 || kept_in == 0 {
        let mut answers = vec![daemon.call(edit("dir/f", "a\n", "b\n")).await.map(|it| it.diff)];
        for text in &patches {
            answers.push(patch(&daemon, text).await.map(|_| String::new()));
        }
        let copy = fs::read_to_string(daemon.tree.path("copy"));
        let _ = fs::remove_file(daemon.tree.path("copy"));
        assert!(!format!("{answers:?}{copy:?}").contains("secret"), "{answers:?} {copy:?}");
        done += answers.iter().flatten().count();
        kept_in +=
            answers.iter().filter(|it| matches!(it, Err(it) if it.code == "outside_workspace")).count();
        rounds += 1;
    }
    stop();
    assert_eq!(private.snapshot(), before);
}

#[tokio::test]
async fn links_modes_and_attributes_survive_both_actions() {
    for by_patch in [true, false] {
        let daemon = Daemon::with_files(&[("docs/notes.md", "a\n")]);
        daemon.tree.chmod("docs/notes.md", 0o755);
        daemon.tree.symlink("NOTES.md", "docs/notes.md");
        let real = daemon.tree.path("docs/notes.md");
        fs::hard_link(&real, daemon.tree.path("twin")).unwrap();
        let has_xattrs = setxattr(&real, "user.tag", b"v", XattrFlags::empty()).is_ok();
        let files = match by_patch {
            true => patch(&daemon, change("NOTES.md")).await.unwrap().files,
            false => daemon.call(edit("NOTES.md", "a", "b")).await.unwrap().files,
        };
        assert!(daemon.tree.path("NOTES.md").is_symlink());
        assert_eq!([daemon.tree.read("docs/notes.md"), daemon.tree.read("twin")], ["b\n", "a\n"]);
        assert_eq!(daemon.tree.mode("docs/notes.md"), 0o755);
        assert_eq!((&*files[0].path, files[0].hard_link_split), ("docs/notes.md", true));
        assert_eq!(files[0].hash, blake3::hash(b"b\n").to_string());
        match has_xattrs {
            true => assert_eq!(getxattr(&real, "user.tag", &mut [0; 8]), Ok(1)),
            false => skip("this filesystem has no user attributes"),
        }
    }
}

#[tokio::test]
async fn a_mode_change_touches_only_the_executable_bits() {
    let daemon = Daemon::with_files(&[("f", "a\n")]);
    daemon.tree.chmod("f", 0o640);
    patch(&daemon, "diff --git a/f b/f\nold mode 100644\nnew mode 100755\n").await.unwrap();
    assert_eq!(daemon.tree.mode("f"), 0o750);
    refused(&daemon, "diff --git a/f b/f\nold mode 100755\nnew mode 104755\n", "invalid_request").await;
}

#[tokio::test]
async fn a_check_reports_the_same_and_changes_nothing() {
    let daemon = Daemon::with_files(&[("f", "pad\na\n"), ("g", "g\n")]);
    let (text, before) =
        (change("f") + &create("d/new") + &moved("rename", "g", "h"), daemon.tree.snapshot());
    let checked = send(&daemon, text.as_bytes(), true).await.unwrap();
    assert_eq!(daemon.tree.snapshot(), before);
    assert_eq!(send(&daemon, create("f").as_bytes(), true).await.unwrap_err().code, "exists");
    assert_eq!(patch(&daemon, text).await.unwrap(), checked);
    let kinds: Vec<_> = checked.files.iter().map(|file| file.kind()).collect();
    assert_eq!(kinds, [edited_file::Kind::Modified, edited_file::Kind::Created, edited_file::Kind::Renamed]);
}

#[tokio::test]
async fn a_binary_hunk_applies_only_to_the_file_it_was_made_from() {
    let daemon = Daemon::start();
    daemon.tree.commit_file("f", b"\0old");
    daemon.tree.write("f", b"\0new");
    let text = daemon.tree.git_text(&["diff", "--binary"]);
    refused(&daemon, &text, "already_applied").await;
    daemon.tree.write("f", b"\0other");
    refused(&daemon, &text, "no_match").await;
    daemon.tree.write("f", b"\0old");
    refused(&daemon, text.replacen("literal 4", "literal 3", 1), "invalid_request").await;
    refused(&daemon, text.replacen("literal 4", "literal 99999999999", 1), "too_large").await;
    patch(&daemon, &text).await.unwrap();
    assert_eq!(bytes(&daemon, "f"), b"\0new");
}

#[tokio::test]
async fn files_and_directories_trade_places() {
    let daemon = Daemon::with_files(&[("was-file", "1\n"), ("was-dir/deep/x", "2\n")]);
    let text = envelope(
        "*** Delete File: was-file\n*** Add File: was-file/x\n+3\n*** Add File: was-dir\n+4\n*** Delete File: was-dir/deep/x\n",
    );
    daemon.tree.write("was-dir/untracked", "");
    refused(&daemon, &text, "exists").await;
    fs::remove_file(daemon.tree.path("was-dir/untracked")).unwrap();
    patch(&daemon, &text).await.unwrap();
    assert_eq!([daemon.tree.read("was-file/x"), daemon.tree.read("was-dir")], ["3\n", "4\n"]);
}
