//! Where a hunk lands, which bytes it leaves alone, and what is said when it has no place.

use super::*;

fn update(hunks: &str) -> String {
    envelope(&format!("*** Update File: f\n{hunks}"))
}

#[tokio::test]
async fn bytes_outside_the_change_stay_and_new_lines_take_the_local_ending() {
    for (old, hunk, new) in [
        (&b"red\r\nblue\r\n"[..], "-red\n+one\n+two\n blue\n", &b"one\r\ntwo\r\nblue\r\n"[..]),
        (b"a\r\nb\nc\r\n", "-a\n-b\n+x\n+y\n c\n+z\n", b"x\r\ny\nc\r\nz\r\n"),
        (b"a\nb\n", "-a\r\n+x\r\n", b"x\nb\n"),
        (b"\xef\xbb\xbfa\nb\n", "-a\n+x\n", b"\xef\xbb\xbfx\nb\n"),
        (b"\xef\xbb\xbfa\nb\n", "-a\n b\n", b"\xef\xbb\xbfb\n"),
        (b"\xef\xbb\xbfa\nb\n", "+x\n a\n", b"\xef\xbb\xbfx\na\nb\n"),
        (b"\xef\xbb\xbfa\nb\n", " a\n+x\n", b"\xef\xbb\xbfa\nx\nb\n"),
        (b"\xef\xbb\xbfa\nb\n", "-a\n+\u{feff}x\n", b"\xef\xbb\xbfx\nb\n"),
        (b"a\nb\n", "-\u{feff}a\n+\u{feff}x\n", b"x\nb\n"),
        (b"a\nb", "-a\n+x\n", b"x\nb"),
        (b"a\nb", "-a\n+x\n b\n", b"x\nb"),
        (b"a\r\nb", " a\n-b\n+x\n+y\n", b"a\r\nx\r\ny"),
        (b"a\r\nb", " a\n b\n+x\n", b"a\r\nb\r\nx"),
        (b"a\nb\n\n", "-a\n+x\n", b"x\nb\n\n"),
        (b"n = 1\n# na\xefve\n", "-n = 1\n+n = 2\n", b"n = 2\n# na\xefve\n"),
    ] {
        turns(old, of_f(&format!("@@ -1 +1 @@\n{hunk}")), new).await;
        turns(old, update(hunk), new).await;
    }
    assert_eq!(turns("a\r\n", of_f("@@ -1,0 +2 @@\n+x\n"), "a\r\nx\r\n").await, [Kind::LineEndings]);
    turns("\u{feff}a\n", of_f("@@ -0,0 +1 @@\n+x\n"), "\u{feff}x\na\n").await;
}

#[tokio::test]
async fn a_byte_order_mark_on_a_later_line_is_not_the_files() {
    for (old, hunk, new) in [
        ("a\r\n", "-a\n+x\n+^y\n", "x\r\n^y\r\n"),
        ("^a\n^b\nc\n", " a\n-^b\n c\n", "^a\nc\n"),
        ("^a\r\n^b\r\n", "-^a\n+x\n ^b\n", "x\r\n^b\r\n"),
        ("^a", "-^a\n\\ No newline\n+x\n+^y\n", "x\n^y\n"),
        ("^a\r\n", "+x\n ^a\n", "^x\r\na\r\n"),
    ] {
        let [old, hunk, new] = [old, hunk, new].map(|text| text.replace('^', "\u{feff}"));
        turns(old, update(&hunk), new).await;
    }
}

#[tokio::test]
async fn a_utf16_file_is_patched_in_its_own_encoding() {
    for pair in [u16::to_le_bytes, u16::to_be_bytes] {
        let text = of_f("@@ -1,2 +1,2 @@\n-a\n+é🦀\n ਊ\n");
        let used = turns(utf16("a\r\nਊ\r\n", pair), text, utf16("é🦀\r\nਊ\r\n", pair)).await;
        assert!(used.contains(&Kind::FileEncoding));
    }
    refused_on(b"\xff\xfea\0\n\0\0\xd8", of_f("@@ -1 +1 @@\n-a\n+b\n"), "wrong_type").await;
}

#[tokio::test]
async fn a_hunk_off_its_line_goes_to_the_one_place_where_it_fits() {
    let daemon = Daemon::start();
    daemon.tree.write("f", "pad\n".repeat(30) + "a\nb\n");
    let result = patch(&daemon, of_f("@@ -1,2 +1,2 @@\n a\n-b\n+c\n")).await.unwrap();
    assert_eq!(daemon.tree.read("f"), "pad\n".repeat(30) + "a\nc\n");
    let [tolerance] = &result.tolerances[..] else { panic!("{result:?}") };
    assert_eq!(
        (tolerance.kind(), &*tolerance.path, tolerance.hunk, tolerance.offset),
        (Kind::Offset, "f", 1, 30)
    );
    turns("a\nb\nc\n", of_f("@@ -900 +900 @@\n-c\n+z\n@@ -901 +901 @@\n-a\n+x\n"), "x\nb\nz\n").await;
}

#[tokio::test]
async fn a_hunk_that_fits_twice_needs_its_line() {
    let old = "top\na\nb\nmid\na\nb\n";
    for text in [of_f("@@ -3,2 +3,2 @@\n a\n-b\n+c\n"), update(" a\n-b\n+c\n")] {
        let error = refused_on(old, text, "ambiguous").await;
        says(&error, &["f: hunk 1", "lines 2, 5"]);
    }
    turns(old, of_f("@@ -5,2 +5,2 @@\n a\n-b\n+c\n"), "top\na\nb\nmid\na\nc\n").await;
    refused_on(old, of_f("@@\n+x\n"), "ambiguous").await;
    refused_on(old, of_f("@@ -70,0 +71 @@\n+x\n"), "no_match").await;
}

#[tokio::test]
async fn hunks_may_share_context_but_not_changes() {
    turns("a\nb\nc\n", of_f("@@ -1,2 +1,2 @@\n-a\n+x\n b\n@@ -2,2 +2,2 @@\n b\n-c\n+z\n"), "x\nb\nz\n").await;
    refused_on("a\nb\n", of_f("@@ -1 +1 @@\n-a\n+x\n@@ -1 +1 @@\n-a\n+y\n"), "invalid_request").await;
}

#[tokio::test]
async fn anchors_and_the_end_of_file_choose_between_twins() {
    let old = "class A:\n  def run(x):\n    pass\nclass B:\n  def run(x):\n    pass\n";
    let (first, second) =
        (old.replacen("pass", "go", 1), old.strip_suffix("pass\n").unwrap().to_owned() + "go\n");
    let hunk = "-    pass\n+    go\n";
    for (before, after, new) in [
        ("@@ class A:\n", "", &first),
        ("@@ class B\n", "", &second),
        ("@@ class B:\n@@   def run(x):\n", "", &second),
        ("@@\n class B:\n@@\n", "", &second),
        ("@@\n", "*** End of File\n", &second),
    ] {
        turns(old, update(&[before, hunk, after].concat()), new).await;
    }
    refused_on(old, update(&format!("@@ def run(x):\n{hunk}")), "ambiguous").await;
    says(&refused_on(old, update(&format!("@@ class C:\n{hunk}")), "no_match").await, &["class A:"]);
    turns("f\na\nb\na\nb\n", update("@@ f\n a\n-b\n+c\n@@ f\n a\n-b\n+c\n"), "f\na\nc\na\nc\n").await;
    turns("a\nb\n", update("@@ a\n+x\n"), "a\nx\nb\n").await;
    turns("a\nb\n", update("@@\n+x\n"), "a\nb\nx\n").await;
    turns("f\na\nb\nc\n", update("@@ f\n-a\n+x\n@@ f\n-c\n+z\n"), "f\nx\nb\nz\n").await;
}

#[tokio::test]
async fn a_failure_names_file_and_hunk_and_shows_the_nearest_text() {
    let text = of_f("@@ -1 +1 @@\n-top\n+TOP\n@@ -2,2 +2,2 @@\n if x:\n-    go()\n+    stop()\n");
    let error = refused_on("top\nif x:\n\tgo()\n", text, "no_match").await;
    says(&error, &["f: hunk 2", "line 3", "has a tab", "file: \tgo()", "sent:     go()"]);
    assert_eq!(["path", "hunk", "line"].map(|key| &*error.details[key]), ["f", "2", "3"]);
    for (old, line, hint) in [
        (&b"x\nlet total = 1;\n"[..], "let totl = 1;", "file: let total = 1;"),
        (b"a = 1 \n", "a = 1", "end of the line"),
        ("it\u{2019}s here\n".as_bytes(), "it's here", "U+2019"),
        (b"na\xefve\n", "naïve", "not in UTF-8"),
        (b"", "a", "empty"),
        (b"a\rb\r", "a", "CR alone"),
    ] {
        says(&refused_on(old, of_f(&format!("@@ -1 +1 @@\n-{line}\n+new\n")), "no_match").await, &[hint]);
    }
}

#[tokio::test]
async fn a_patch_applied_twice_says_so() {
    for (old, text) in [
        ("a\nb\n", of_f("@@ -1,2 +1,2 @@\n a\n-b\n+c\n")),
        ("a\nb\n", of_f("@@ -1,2 +1,3 @@\n a\n b\n+c\n")),
        ("a\nb\n", of_f("@@ -1,2 +1,3 @@\n+c\n a\n b\n")),
        ("a\nb\n", of_f("@@ -1,0 +2 @@\n+c\n")),
        ("a\nb\nc\n", of_f("@@ -1,3 +1,2 @@\n a\n-b\n c\n")),
        ("a\nb\na\nb\n", of_f("@@ -1,2 +1,2 @@\n a\n-b\n+c\n")),
        ("a\r\n", of_f("@@ -1 +1 @@\n-a\r\n+a\n")),
        ("a", of_f("@@ -1 +1 @@\n-a\n\\ No newline at end of file\n+a\n")),
        ("a\nb\n", update(" a\n+c\n")),
        ("one\na\nb\ntwo\na\nb\n", update("@@ one\n a\n-b\n+c\n")),
        ("a\n", envelope("*** Add File: g\n+x\n*** Delete File: f\n")),
        ("a\n", envelope("*** Update File: f\n*** Move to: g\n-a\n+b\n")),
    ] {
        let daemon = Daemon::start();
        daemon.tree.write("f", old);
        patch(&daemon, &text).await.unwrap();
        refused(&daemon, &text, "already_applied").await;
    }
}

#[tokio::test]
async fn a_wrong_or_half_applied_patch_is_not_called_applied() {
    refused_on("a\nb\nc\n", of_f("@@ -1,2 +1 @@\n a\n-typo\n"), "no_match").await;
    refused_on("a\n", envelope("*** Delete File: typo\n"), "not_found").await;
    let half = of_f("@@ -1 +1 @@\n-a\n+x\n@@ -3 +3 @@\n-c\n+z\n");
    says(&refused_on("x\nb\nc\n", half, "no_match").await, &["hunk 1 is already applied"]);
    says(&refused_on("a\nx\nc\n", update(" a\n+x\n@@\n-c\n+z\n"), "no_match").await, &["hunk 1 is already"]);
    refused_on("a\nb\n}\n", of_f("@@ -1 +1 @@\n-typo\n+}\n"), "no_match").await;
    turns("x\nx\nx\n", of_f("@@ -1,2 +1,3 @@\n x\n+x\n x\n"), "x\nx\nx\nx\n").await;
    let half = envelope("*** Add File: g\n+x\n*** Update File: f\n-a\n+x\n");
    says(&refused_on("x\n", half, "no_match").await, &["f: ", "already"]);
}

#[tokio::test]
async fn a_hunk_is_applied_though_its_line_is_beside_it_already() {
    for text in [
        update(" a\n+\n"),
        update("+\n b\n"),
        update("@@ a\n+\n"),
        of_f("@@ -1 +1,2 @@\n a\n+\n"),
        of_f("@@ -3 +3,2 @@\n+\n b\n"),
        of_f("@@ -1,0 +2 @@\n+\n"),
    ] {
        turns("a\n\nb\n", &text, "a\n\n\nb\n").await;
        turns("a\r\n\r\nb\r\n", &text, "a\r\n\r\n\r\nb\r\n").await;
    }
    turns("a\n}\nb\n", of_f("@@ -3 +3,2 @@\n+}\n b\n"), "a\n}\n}\nb\n").await;
}
