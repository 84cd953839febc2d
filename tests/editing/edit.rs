//! Literal replacement.

use execd_proto::precondition::Require;

use super::*;

fn all(path: &str, old: &str, new: &str) -> Edit {
    Edit { edits: vec![Replacement { all: true, ..replacement(path, old, new) }] }
}

fn only_if(require: Require, edit: Replacement) -> Edit {
    Edit { edits: vec![Replacement { only_if: Some(Precondition { require: Some(require) }), ..edit }] }
}

#[tokio::test]
async fn only_the_named_bytes_change() {
    let daemon = Daemon::start();
    for (before, old, new, after) in [
        (&b"red\r\nblue\r\n"[..], "red", "one\ntwo", &b"one\r\ntwo\r\nblue\r\n"[..]),
        (b"red\r\nblue\r\n", "red\nblue", "x\ny\nz", b"x\r\ny\r\nz\r\n"),
        (b"red\r\nblue\r\n", "\nblue", "", b"red\r\n"),
        (b"red\r\nblue", "blue", "x\ny", b"red\r\nx\r\ny"),
        (b"a\r\nb\nc\r\n", "a\nb\nc", "x\ny\nz", b"x\r\ny\nz\r\n"),
        (b"a\nb\n", "a\r\nb", "x\r\ny", b"x\ny\n"),
        (b"a\r\nb\r\n", "a\r\n", "a\n", b"a\nb\r\n"),
        (b"\xef\xbb\xbfa\n", "a", "b", b"\xef\xbb\xbfb\n"),
        (b"\xef\xbb\xbfa\n", "a", "\u{feff}b", b"\xef\xbb\xbfb\n"),
        (b"a\nb", "a", "x", b"x\nb"),
        (b"a\nb\n\n", "a", "x", b"x\nb\n\n"),
        (b"n = 1\n# na\xefve\n", "1", "2", b"n = 2\n# na\xefve\n"),
        (b"COST\n", "COST", "$$5 \\1 $0", b"$$5 \\1 $0\n"),
        (b"a\rb\r", "a\nb", "x\ny\nz", b"x\ry\rz\r"),
        (b"", "", "first\n", b"first\n"),
        (&utf16("a\r\nb\r\n", u16::to_le_bytes), "a\nb", "é\n🦀", &utf16("é\r\n🦀\r\n", u16::to_le_bytes)),
        (&utf16("a\n", u16::to_be_bytes), "a", "b", &utf16("b\n", u16::to_be_bytes)),
    ] {
        daemon.tree.write("f", before);
        daemon.call(edit("f", old, new)).await.unwrap();
        assert_eq!(bytes(&daemon, "f").escape_ascii().to_string(), after.escape_ascii().to_string());
    }
}

#[tokio::test]
async fn the_old_text_must_be_unique_unless_all_are_wanted() {
    let daemon = Daemon::with_files(&[("f", "x\r\nyyy\nx\n")]);
    says(&daemon.call(edit("f", "x\n", "z")).await.unwrap_err(), &["lines 1, 3"]);
    daemon.tree.write("g", "x\ny y\n");
    assert_eq!(daemon.call(edit("g", "y", "z")).await.unwrap_err().details["lines"], "2");
    assert_eq!(daemon.call(edit("f", "yy", "z")).await.unwrap_err().code, "ambiguous");
    assert_eq!(daemon.call(all("f", "x", "x\nx")).await.unwrap().replacements, 2);
    assert_eq!(daemon.tree.read("f"), "x\r\nx\r\nyyy\nx\nx\n");
}

#[tokio::test]
async fn a_miss_shows_the_nearest_line_and_names_the_tab() {
    let daemon = Daemon::with_files(&[("f", "if x:\n\treturn 1 # one\n")]);
    for old in ["    return 1", "x:\n    return 1 # one\n"] {
        let error = daemon.call(edit("f", old, "y")).await.unwrap_err();
        assert_eq!(error.code, "no_match");
        says(&error, &["f: ", "line 2", "has a tab", "file: \treturn 1"]);
    }
}

#[tokio::test]
async fn an_edit_that_cannot_mean_anything_is_refused() {
    let daemon = Daemon::with_files(&[("d/f", "a\n")]);
    for (request, code) in [
        (Edit::default(), "invalid_request"),
        (edit("d/f", "", "x"), "invalid_request"),
        (edit("d/f", "a", "a"), "invalid_request"),
        (edit("d", "a", "b"), "wrong_type"),
        (edit("missing", "a", "b"), "not_found"),
        (edit("../f", "a", "b"), "outside_workspace"),
    ] {
        assert_eq!(daemon.call(request).await.unwrap_err().code, code);
    }
    assert_eq!(daemon.tree.read("d/f"), "a\n");
}

#[tokio::test]
async fn many_edits_land_together_and_their_diff_is_the_change() {
    let daemon = Daemon::start();
    daemon.tree.write("a b", (1..=20).map(|n| format!("<{n}>\n")).collect::<String>());
    daemon.tree.commit_file("g", "x\r\ny");
    let mut edits = vec![
        replacement("a b", "<2>", "two"),
        replacement("g", "y", "z"),
        replacement("./a b", "two\n<3>\n", ""),
    ];
    edits.extend([replacement("a b", "<19>", "19\n19.5"), replacement("g", "absent", "")]);
    let error = daemon.call(Edit { edits: edits.clone() }).await.unwrap_err();
    assert_eq!([&*error.code, &error.details["edit"]], ["no_match", "5"]);
    assert_eq!(daemon.tree.git(&["status", "--porcelain"]), b"");

    edits.pop();
    let result = daemon.call(Edit { edits }).await.unwrap();
    assert_eq!((result.files.len(), result.replacements), (2, 4));
    assert!(result.diff.starts_with("--- a/a b\t\n+++ b/a b\t\n@@ -1,6 +1,4 @@\n <1>\n-<2>\n-<3>\n <4>\n"));
    daemon.outside.write("diff", &result.diff);
    daemon.tree.git(&["apply", "--reverse", "../diff"]);
    assert_eq!(daemon.tree.git(&["status", "--porcelain"]), b"");
}

#[tokio::test]
async fn a_stale_precondition_is_a_conflict() {
    let daemon = Daemon::start();
    let create = || only_if(Require::Absent(true), replacement("d/f", "", "a\n"));
    let hash = daemon.call(create()).await.unwrap().files.remove(0).hash;
    assert_eq!(daemon.call(create()).await.unwrap_err().code, "conflict");
    let change = |old, new| only_if(Require::Hash(hash.clone()), replacement("d/f", old, new));
    daemon.call(change("a", "b")).await.unwrap();
    assert_eq!(daemon.call(change("b", "c")).await.unwrap_err().code, "conflict");
    assert_eq!(daemon.tree.read("d/f"), "b\n");
}

#[tokio::test]
async fn changes_to_one_file_at_once_are_all_there() {
    let daemon = Daemon::start();
    // Large enough to be worked on by several threads.
    let text =
        |word: &str| (0..20).map(|n| format!("{word} {n}.\n")).collect::<String>() + &"x".repeat(1 << 20);
    daemon.tree.write("f", text("old"));
    daemon.tree.symlink("link", "f");
    let edits = (0..10).map(|n| daemon.call(edit("link", &format!("old {n}."), &format!("new {n}."))));
    let patches = (10..20).map(|n| patch(&daemon, of_f(&format!("@@\n-old {n}.\n+new {n}.\n"))));
    use futures_util::future::{try_join, try_join_all};
    try_join(try_join_all(edits), try_join_all(patches)).await.unwrap();
    assert!(daemon.tree.read("f") == text("new"));
}

#[tokio::test]
async fn a_diff_too_long_for_the_reply_is_cut_and_says_so() {
    let daemon = Daemon::start();
    daemon.tree.write("f", "some line of text\n".repeat(10_000));
    let result = daemon.call(all("f", "line", "row")).await.unwrap();
    assert!(result.diff_cut && result.diff.ends_with('\n') && result.replacements == 10_000);
    assert!(daemon.tree.read("f") == "some row of text\n".repeat(10_000));
}
