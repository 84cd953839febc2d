//! The forms that a patch arrives in.

use super::*;

const HUNK: &str = "@@ -1,2 +1,2 @@\n a\n-b\n+c\n";

#[tokio::test]
async fn any_prefix_or_none_names_the_file() {
    for header in [
        "--- a/f\n+++ b/f\n",
        "--- f\n+++ f\n",
        "--- ./f\n+++ ./f\n",
        "--- f.orig\n+++ f\n",
        "--- f\n+++ f.new\n",
        "--- /tmp/one/f\n+++ /tmp/two/f\n",
        "diff -ru v1/f v2/f\n--- v1/f\t2024-05-01 10:00:00.000000000 +0200\n+++ v2/f\t2024-05-02 10:00:00.000000000 +0200\n",
        "--- a/f   2024-05-01 10:00:00\n+++ b/f   2024-05-02 10:00:00\n",
        "--- a/f\t1970-01-01 00:00:00 +0000\n+++ b/f\t1970-01-01 00:00:00 +0000\n",
        "diff --git f f\n--- f\n+++ f\n",
        "diff --git i/f w/f\nindex 1111111..2222222 100644\n--- i/f\n+++ w/f\n",
        "diff --git x/y/f z/f\n--- x/y/f\n+++ z/f\n",
        "diff --git a/f b/f\n",
        "diff --git a/f b/f \n--- a/f \n+++ b/f \n",
        "--- \"a/\\146\"\n+++ \"b/\\146\"\n",
    ] {
        assert_eq!(turns("a\nb\n", [header, HUNK].concat(), "a\nc\n").await, [], "{header}");
    }
}

#[tokio::test]
async fn text_around_a_patch_is_passed_over_and_reported() {
    let mail = "From 1234 Mon Sep 17 00:00:00 2001\nSubject: [PATCH] x\n\n- one\n+ two\nOnly in tests: x\n---\n f | 2 +-\n\n";
    for (before, after) in [
        (mail, "-- \n2.47.3\n\n"),
        ("Here is the fix:\n\n```diff\n", "```\n\n- it changes b\n"),
        ("Index: f\n=====\n", ""),
        ("", "\nThat should do it.\n"),
    ] {
        let text = [before, &of_f(HUNK), after].concat();
        assert_eq!(turns("a\nb\n", text, "a\nc\n").await, [Kind::Wrapping]);
    }
    let indented: String = of_f(HUNK).lines().map(|line| format!("    {line}\n")).collect();
    assert_eq!(turns("a\nb\n", indented, "a\nc\n").await, [Kind::Wrapping]);
    let heredoc = format!("apply_patch <<'EOF'\n{}EOF\n", envelope("*** Update File: f\n-b\n+c\n"));
    assert_eq!(turns("a\nb\n", heredoc, "a\nc\n").await, [Kind::Wrapping]);
}

#[tokio::test]
async fn a_patch_may_be_saved_with_crlf_a_bom_or_as_utf16() {
    for text in [of_f("@@ -1,2 +1,2 @@\n a\n-b\n+é\n"), envelope("*** Update File: f\n@@\n a\n-b\n+é\n")] {
        let crlf = text.replace('\n', "\r\n");
        let (little, big) = (utf16(&crlf, u16::to_le_bytes), utf16(&text, u16::to_be_bytes));
        for saved in
            [crlf.into(), text.replace('\n', "\r").into(), format!("\u{feff}{text}").into(), little, big]
        {
            assert!(turns("a\nb\n", &saved, "a\né\n").await.contains(&Kind::PatchEncoding));
            turns("a\r\nb\r\n", &saved, "a\r\né\r\n").await;
        }
        assert_eq!(turns("a\nb\n", text.trim_end(), "a\né\n").await, []);
        turns("a\nb\n", text + "   \n\n", "a\né\n").await;
    }
}

#[tokio::test]
async fn an_envelopes_markers_may_be_indented() {
    let body = "*** Update File: f\n@@\n a\n-b\n+c\n";
    let indented = body.lines().map(|line| format!("    {line}\n")).collect::<String>();
    for text in [
        format!("*** Begin Patch\n{body} *** End Patch"),
        format!("*** Begin Patch\r\n{}\t*** End Patch \r\n", body.replace('\n', "\r\n")),
        format!("patch <<EOF\n*** Begin Patch\n{body}  *** End of File\n  *** End Patch\n  EOF\n"),
        format!(" *** Begin Patch\n{body} *** End Patch\n"),
        format!("*** Begin Patch\n{indented}    *** End Patch"),
        "*** Begin Patch\n*** Delete File: f\n *** Add File: f\n+a\n+c\n *** End Patch\n".into(),
    ] {
        assert!(turns("a\nb\n", text, "a\nc\n").await.contains(&Kind::Wrapping));
    }
    // As a line of the file, it is context.
    let cut_off = "*** Begin Patch\n*** Update File: f\n-a\n+b\n *** End Patch\n-c\n";
    turns("a\n*** End Patch\nc\n", format!("{cut_off} *** End Patch\n"), "b\n*** End Patch\n").await;
    says(&refused_on("a\n*** End Patch\nc\n", cut_off, "invalid_request").await, &["cut off"]);
}

#[tokio::test]
async fn counts_come_from_the_body() {
    for header in ["@@ -1,9 +1,9 @@", "@@ -1 +1 @@", "@@ -1,2 +1,1 @@", "@@", "@@ ... @@"] {
        let text = of_f(&format!("{header}\n a\n-b\n+c\n\n"));
        assert_eq!(turns("a\nb\n", text, "a\nc\n").await, [Kind::Counts], "{header}");
    }
    let daemon = Daemon::with_files(&[("f", "a\nb\n")]);
    // These counts would take in the next file's two header lines exactly.
    let text =
        of_f("@@ -1,3 +1,3 @@\n a\n-b\n+c\n--- /dev/null\n+++ b/g\n@@ -0,0 +1,2 @@\n+1\n+2\n+3\n+4\n+5\n");
    patch(&daemon, text).await.unwrap();
    assert_eq!([daemon.tree.read("f"), daemon.tree.read("g")], ["a\nc\n", "1\n2\n3\n4\n5\n"]);
    patch(&daemon, "--- /dev/null\n+++ b/empty\n@@ -0,0 +0,0 @@\n--- a/h\n+++ b/h\n@@ -0,0 +1 @@\n+x\n")
        .await
        .unwrap();
    assert_eq!([daemon.tree.read("empty"), daemon.tree.read("h")], ["", "x\n"]);
}

#[tokio::test]
async fn a_diff_that_was_cut_off_inside_a_change_is_refused() {
    let old = "1\n2\n3\n4\n5\n6\n7\n8\n9\n";
    let hunk = "@@ -2,7 +2,8 @@\n 2\n 3\n 4\n-5\n+five\n+V\n 6\n 7\n 8\n";
    let new = old.replace('5', "five\nV");
    for end in hunk.find("+five").unwrap()..hunk.find(" 6").unwrap() {
        says(&refused_on(old, of_f(&hunk[..end]), "invalid_request").await, &["cut off"]);
    }
    turns(old, of_f(&hunk[..hunk.find(" 6").unwrap()]), &new).await;
    turns("1\n2\n\n", of_f("@@ -1,3 +1,3 @@\n 1\n-2\n+two"), "1\ntwo\n\n").await;
    let created = "diff --git a/g b/g\nnew file mode 100644\nindex 0000000..1234567\n@@ -0,0 +1,3 @@\n+a\n+b";
    refused_on("", created, "invalid_request").await;

    // Git's ids show it wherever the cut is.
    let daemon = Daemon::start();
    daemon.tree.write("f", old);
    daemon.tree.write("f.new", old.replace('2', "two").replace('6', "six"));
    let diff = daemon.tree.command("git").words("diff --no-index f f.new").run().stdout;
    let diff = String::from_utf8(diff).unwrap();
    says(&refused(&daemon, &diff[..diff.find(" 5\n").unwrap()], "invalid_request").await, &["cut off"]);
    patch(&daemon, &diff[..diff.find(" 7\n").unwrap()]).await.unwrap();
    assert_eq!(daemon.tree.read("f"), daemon.tree.read("f.new"));
}

#[tokio::test]
async fn blank_context_may_have_lost_its_space() {
    let text = of_f("@@ -1,4 +1,4 @@\n a\n\n-b\n+c\n\n");
    assert_eq!(turns("a\n\nb\n\n", text, "a\n\nc\n\n").await, [Kind::BlankContext]);
}

#[tokio::test]
async fn lines_that_look_like_headers_are_text() {
    let text = "diff --git a/f b/f\n--- a/f\n+++ b/f\n@@ -1 +1 @@\n--- x\n+++ y\n@@ -3 +2,0 @@\n-- \n";
    turns("-- x\nkeep\n- \n", text, "++ y\nkeep\n").await;
    turns(
        "*** Begin Patch\nb\n",
        of_f("@@ -1,2 +1,2 @@\n *** Begin Patch\n-b\n+```\n"),
        "*** Begin Patch\n```\n",
    )
    .await;
    turns("a\n", envelope("*** Update File: f\n a\n+++ x\n+*** End Patch\n"), "a\n++ x\n*** End Patch\n")
        .await;
}

#[tokio::test]
async fn nothing_that_may_be_a_change_is_passed_over() {
    let good = of_f(HUNK);
    for (text, code) in [
        (String::new(), "invalid_request"),
        ("just words\n".into(), "invalid_request"),
        (HUNK.into(), "invalid_request"),
        (of_f(""), "invalid_request"),
        (of_f("@@ -1 +1 @@\n"), "invalid_request"),
        (of_f("@@ -1 +1 @@\n-a\n+x\nb\n+y\n"), "invalid_request"),
        (of_f("@@ -1 +1,3 @@\n-a\n+x\ny\nz\n"), "invalid_request"),
        (of_f("@@ -1,2 +1,2 @@\n-a\n\\ No newline at end of file\n-b\n+c\n"), "invalid_request"),
        (format!("{good}```\n@@ -5 +5 @@\n-x\n+y\n"), "invalid_request"),
        (format!("{good}{}", envelope("*** Delete File: f\n")), "invalid_request"),
        (format!("{}{good}", envelope("*** Add File: g\n")), "invalid_request"),
        (format!("{good}```\n```diff\n-x\n+y\n```\n"), "invalid_request"),
        (format!("{good}Only in b: g\n"), "unsupported"),
        (format!("{good}Binary files a/g and b/g differ\n"), "unsupported"),
        (format!("{good}diff --git a/g b/g\nindex 1..2\nBinary files a/g and b/g differ\n"), "unsupported"),
        (format!("{good}diff --git a/m b/m\nindex 1..2 160000\n"), "unsupported"),
        (format!("{good}diff --cc g\n"), "unsupported"),
        (format!("{good}File a/g is a directory while file b/g is a regular file\n"), "unsupported"),
        ("*** a/f\n--- b/f\n***************\n".into(), "unsupported"),
        ("2c2\n< b\n---\n> c\n".into(), "unsupported"),
        ("*** Begin Patch\n*** Update File: f\n-b\n+c\n".into(), "invalid_request"),
        (envelope("*** Update File: f\n-b\nc\n"), "invalid_request"),
        (envelope("*** Add File: g\n+a\n\n+b\n"), "invalid_request"),
        (envelope("*** Chmod File: f\n"), "invalid_request"),
    ] {
        refused_on("a\nb\n", text, code).await;
    }
}

#[tokio::test]
async fn headers_that_disagree_are_refused() {
    for header in [
        "--- a/f\n+++ b/g\n",
        "--- a/src/f\n+++ b/lib/f\n",
        "diff --git a/g b/g\n--- a/f\n+++ b/f\n",
        "diff --git a/f b/g\n--- a/f\n+++ b/g\n",
        "diff --git a/f b/g\nrename from f\nrename to h\n",
        "diff --git a/f b/g\nrename from f\ncopy to g\n",
        "diff --git a/f b/f\nnew file mode 100644\n--- a/f\n+++ b/f\n",
        "diff --git a/src/g b/lib/g\nnew file mode 100644\nindex 0000000..1111111\n",
        "diff --git a/src/f b/lib/f\n",
        "--- f\n+++ ../elsewhere\n",
        "--- /dev/null\n+++ /dev/null\n",
    ] {
        says(&refused_on("a\nb\n", [header, HUNK].concat(), "invalid_request").await, &["disagree"]);
    }
}

#[tokio::test]
async fn gnu_diff_creates_and_deletes_by_its_dates() {
    let daemon = Daemon::start();
    let (old, new) = (daemon.outside.mkdir("old"), daemon.outside.mkdir("new"));
    for tree in [&old, &daemon.tree] {
        tree.write("gone/x", "x\n");
        tree.write("a b é", "1\n2");
    }
    new.write("a b é", "1\n3");
    new.write("sub/added", "y\n");
    let Ok(diff) = daemon.outside.command("diff").env("TZ", "EST5").words("-ruN old new").output() else {
        return skip("diff is not installed");
    };
    patch(&daemon, diff.stdout).await.unwrap();
    assert_eq!(daemon.tree.snapshot(), new.snapshot());
}

#[tokio::test]
async fn an_envelope_adds_updates_moves_and_deletes() {
    let daemon = Daemon::start();
    daemon.tree.write_each(&["one", "two", "three"], "a\nb\n");
    daemon.tree.chmod("two", 0o750);
    let text = envelope(
        "*** Add File: new dir/x\n+hello\n+\n*** Add File: empty\n*** Update File: one\n@@\n a\n-b\n+c\n\n\
         *** Update File: two\n*** Move to: moved\n@@\n-a\n+z\n*** Delete File: three\n",
    );
    assert_eq!(patch(&daemon, text).await.unwrap().files.len(), 5);
    let read = ["new dir/x", "empty", "one", "moved"].map(|name| daemon.tree.read(name));
    assert_eq!(read, ["hello\n\n", "", "a\nc\n", "z\nb\n"]);
    assert_eq!(daemon.tree.mode("moved"), 0o750);
    assert!(!daemon.tree.has("two") && !daemon.tree.has("three"));
}
