//! Patches whose sections go on from each other.

use super::*;

fn change(path: &str, old: &str, new: &str) -> String {
    format!("--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-{old}\n+{new}\n")
}

fn listed(result: &PatchResult) -> Vec<String> {
    result.files.iter().map(|it| format!("{:?} {}>{}", it.kind(), it.from, it.path)).collect()
}

#[tokio::test]
async fn two_sections_for_one_file_apply_in_order() {
    turns("a\n", change("f", "a", "b") + &change("f", "b", "c"), "c\n").await;
    turns("a\nz\n", envelope("*** Update File: f\n-z\n+y\n*** Update File: f\n-a\n+b\n"), "b\ny\n").await;
    turns("a\n", envelope("*** Update File: f\n-a\n+b\n") + &envelope("*** Update File: f\n-b\n+c\n"), "c\n")
        .await;
    let wide = |text| utf16(text, u16::to_le_bytes);
    turns(wide("a\r\n"), change("f", "a", "é") + &change("f", "é", "c"), wide("c\r\n")).await;
}

#[tokio::test]
async fn the_reply_has_each_file_once_as_it_ends_up() {
    let daemon = Daemon::with_files(&[("f", "a\n"), ("g", "g\n")]);
    daemon.tree.chmod("f", 0o750);
    let text = envelope(
        "*** Update File: f\n*** Move to: d/f\n*** Update File: d/f\n*** Move to: h\n-a\n+b\n\
         *** Add File: new\n+1\n*** Update File: new\n-1\n+2\n*** Add File: brief\n*** Delete File: brief\n\
         *** Update File: g\n*** Move to: g2\n*** Delete File: g2\n",
    );
    let result = patch(&daemon, text).await.unwrap();
    assert_eq!(listed(&result), ["Renamed f>h", "Created >new", "Deleted >g"]);
    assert_eq!(result.files[1].hash, blake3::hash(b"2\n").to_string());
    assert_eq!((daemon.tree.snapshot().len(), daemon.tree.mode("h")), (2, 0o750));
}

#[tokio::test]
async fn a_series_is_whole_or_nothing() {
    let first = change("f", "a", "b");
    let error = refused_on("a\n", first.clone() + &change("f", "x", "c"), "no_match").await;
    says(&error, &["section 2", "hunk 1"]);
    refused_on("b\n", first.clone() + &change("f", "b", "c"), "no_match").await;
    let mail =
        |diff: &str| format!("From 1 Mon Sep 17 00:00:00 2001\nSubject: x\n\n---\n{diff}-- \n2.47\n\n");
    let deletion = "--- a/f\n+++ /dev/null\n@@ -1 +0,0 @@\n-a\n";
    refused_on("a\n", mail(deletion) + &mail(&first), "not_found").await;
    says(
        &refused_on("a\n", mail(&first) + &mail(&change("./f", "b", "c")), "invalid_request").await,
        &["twice"],
    );
    let spellings = envelope("*** Update File: f\n-a\n+b\n*** Update File: ./f\n-b\n+c\n");
    says(&refused_on("a\n", spellings, "invalid_request").await, &["twice"]);
}

#[tokio::test]
async fn a_section_never_writes_through_a_symlink_that_an_earlier_one_replaced() {
    let daemon = Daemon::with_files(&[("target", "a\n")]);
    daemon.tree.symlink("link", "target");
    let text = envelope("*** Delete File: link\n*** Add File: link\n+a\n*** Update File: link\n-a\n+b\n");
    patch(&daemon, text).await.unwrap();
    assert_eq!([daemon.tree.read("target"), daemon.tree.read("link")], ["a\n", "b\n"]);
}
