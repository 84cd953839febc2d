//! The `patch` and `edit` verbs.

use super::*;

#[test]
fn patch_reads_stdin_or_a_file_and_lists_what_changed() {
    each_user(|sandbox| {
        sandbox.tree.write("f", "pad\na\nz\n");
        let text = of_f("@@ -1,2 +1,2 @@\n-a\n+b\n z\n--- /dev/null\n+++ b/\x1b[2J\n@@\n+x\n");
        let checked = sandbox.execctl_with(&text, &["patch", "--check"]);
        assert_eq!(checked.ok(), "M f\nA \"\\033[2J\"\n");
        assert!(checked.stderr.contains("note: f: hunk 1 is at line 2 (offset +1)"), "{}", checked.stderr);
        assert_eq!(sandbox.tree.read("f"), "pad\na\nz\n");

        sandbox.outside.write("fix.patch", &text);
        let apply = || sandbox.ctl("patch ../fix.patch --json --id fix").json();
        assert_eq!(apply()["patch"]["files"][0]["kind"], "KIND_MODIFIED");
        assert_eq!(sandbox.tree.read("f"), "pad\nb\nz\n");
        sandbox.execctl_with(&text, &["patch", "-"]).refused("already_applied");
        sandbox.ctl("patch no-such.patch").refused("not_found");
    });
}

#[test]
fn edit_takes_values_that_look_like_flags_and_prints_a_safe_diff() {
    each_user(|sandbox| {
        sandbox.tree.write("f", "cc -O2 -O2\x1b\n");
        sandbox.ctl("edit f --old -O2 --new --json").refused("ambiguous");
        sandbox
            .execctl(&["edit", "f", "--old", "cc", "--new", "", "--if-hash", &"0".repeat(64)])
            .refused("conflict");
        let diff = sandbox.ctl("edit f --old -O2 --new --json --all").ok();
        assert_eq!(diff, "--- a/f\n+++ b/f\n@@ -1,1 +1,1 @@\n-cc -O2 -O2\\u{1b}\n+cc --json --json\\u{1b}\n");
        assert_eq!(sandbox.tree.read("f"), "cc --json --json\x1b\n");
    });
}

#[test]
fn lines_of_utf16_are_printed_as_text_and_a_plain_read_stays_exact() {
    each_user(|sandbox| {
        for pair in [u16::to_le_bytes, u16::to_be_bytes] {
            // U+010A has a newline among its bytes.
            let bytes = utf16("a\u{10a}\r\né😀\r\nc", pair);
            sandbox.tree.write("f", &bytes);
            assert_eq!(sandbox.ctl("read f --lines 1").ok(), "a\u{10a}\r\n");
            assert_eq!(sandbox.ctl("read f --lines 2:").ok(), "é😀\r\nc");
            assert_eq!(sandbox.ctl("read f").stdout, bytes);
        }
        sandbox.tree.write("f", utf16(&"é\n".repeat(200_000), u16::to_le_bytes));
        assert!(sandbox.ctl("read f --lines 2:").ok() == "é\n".repeat(199_999));
    });
}

#[test]
fn a_directory_that_cannot_be_written_leaves_the_old_tree() {
    each_user(|sandbox| {
        if sandbox.is_roots() {
            return;
        }
        sandbox.tree.write("f", "a\n");
        sandbox.tree.write("locked/g", "a\n");
        sandbox.tree.chmod("locked", 0o555);
        let before = sandbox.tree.snapshot();
        let text = of_f("@@ -1 +1 @@\n-a\n+b\n--- a/locked/g\n+++ /dev/null\n@@ -1 +0,0 @@\n-a\n");
        assert!(sandbox.execctl_with(text, &["patch"]).refused("denied").contains("locked"));
        assert_eq!(sandbox.tree.snapshot(), before);
    });
}
