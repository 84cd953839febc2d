//! Files that are not plain UTF-8, or not to be written, through execctl.

use super::*;

/// `名前` and `表`, whose second byte is a backslash, in Shift-JIS.
const NAME: &[u8] = b"\x96\xbc\x91\x4f";
const TABLE: &[u8] = b"\x95\x5c";

fn held(sandbox: &Sandbox) -> Vec<u8> {
    fs::read(sandbox.tree.path("f")).unwrap()
}

/// Adds a line after the line `a`: by edit, by a unified diff and by an envelope.
fn add_line(sandbox: &Sandbox, old: &[u8], line: &str, flags: &[&str], check: impl Fn(Ran)) {
    let (new, hunk) = (format!("a\n{line}\n"), format!(" a\n+{line}\n"));
    for (args, stdin) in [
        (&["edit", "f", "--old", "a\n", "--new", &new][..], String::new()),
        (&["patch"], of_f(&format!("@@ -1 +1,2 @@\n{hunk}"))),
        (&["patch"], envelope(&format!("*** Update File: f\n{hunk}"))),
    ] {
        sandbox.tree.write("f", old);
        check(sandbox.execctl_with(stdin, &[args, flags].concat()));
    }
}

#[test]
fn text_is_added_in_the_named_encoding_and_refused_without_one() {
    each_user(|sandbox| {
        for (label, there, line, encoded, lacked) in [
            ("Shift_JIS", TABLE, "名前", NAME, "¥"),
            ("latin-1", b"na\xefve", "é", b"\xe9", "€"),
            ("windows-1251", b"\xe4\xe0", "нет", b"\xed\xe5\xf2", "名"),
        ] {
            let old = [b"a\r\n", there, b"\r\n"].concat();
            add_line(sandbox, &old, line, &[], |ran| {
                assert_has(ran.refused("wrong_type"), &["f: ", "not in UTF-8", "--encoding"]);
                assert_eq!(held(sandbox), old);
            });
            add_line(sandbox, &old, lacked, &["--encoding", label], |ran| {
                assert_has(ran.refused("invalid_request"), &["has no", lacked]);
                assert_eq!(held(sandbox), old);
            });
            add_line(sandbox, &old, line, &["--encoding", label], |ran| {
                ran.ok();
                assert_eq!(held(sandbox), [b"a\r\n", encoded, b"\r\n", there, b"\r\n"].concat());
            });
            assert_eq!(
                sandbox.execctl(&["read", "f", "--lines", "2", "--encoding", label]).ok(),
                format!("{line}\r\n")
            );
            add_line(sandbox, &old, "ascii", &[], |ran| drop(ran.ok()));
        }
    });
}

#[test]
fn half_a_character_is_never_replaced() {
    let sandbox = &Sandbox::new(None);
    sandbox.tree.write("f", [TABLE, b" \\"].concat());
    let edit = ["edit", "f", "--all", "--old", "\\", "--new", "/"];
    assert_has(sandbox.execctl(&edit).refused("wrong_type"), &["middle of a character"]);
    sandbox.execctl(&[&edit[..], &["--encoding", "sjis"]].concat()).ok();
    assert_eq!(held(sandbox), [TABLE, b" /"].concat());
}

#[test]
fn a_diff_of_the_files_own_bytes_needs_no_encoding() {
    let sandbox = &Sandbox::new(None);
    for (flags, added) in [(&[][..], NAME), (&["--encoding", "sjis"], NAME), (&[], "表".as_bytes())] {
        sandbox.tree.write("f", [TABLE, b"\n"].concat());
        let patch = [of_f("@@ -1 +1 @@\n-").as_bytes(), TABLE, b"\n+", added, b"\n"].concat();
        sandbox.execctl_with(patch, &[&["patch"], flags].concat()).ok();
        assert_eq!(held(sandbox), [added, b"\n"].concat());
    }
}

#[test]
fn a_large_file_is_read_and_written_as_text() {
    let sandbox = &Sandbox::new(None);
    let text = "名前\n".repeat(100_000);
    sandbox.execctl_with(&text, &["write", "f", "--encoding", "sjis"]).ok();
    assert!(held(sandbox) == [NAME, b"\n"].concat().repeat(100_000));
    assert!(sandbox.ctl("read f --encoding sjis").ok() == text);
}

#[test]
fn a_write_of_bytes_is_exact_and_a_patch_is_not_guessed_to_be_utf16() {
    let sandbox = &Sandbox::new(None);
    sandbox.tree.write("f", "\u{feff}a\r\n");
    sandbox.execctl_with("a\n", &["write", "f"]).ok();
    assert_eq!(held(sandbox), b"a\n");
    let unmarked = &utf16(&of_f("@@ -1 +1 @@\n-a\n+b\n"), u16::to_le_bytes)[2..];
    assert_has(sandbox.execctl_with(unmarked, &["patch"]).refused("invalid_request"), &["byte order mark"]);
}

#[test]
fn a_read_only_file_is_not_replaced() {
    each_user(|sandbox| {
        sandbox.tree.write("f", "a\n");
        sandbox.tree.chmod("f", 0o444);
        let patch = of_f("@@ -1 +1 @@\n-a\n+b\n");
        for args in [
            &["write", "f"][..],
            &["edit", "f", "--old", "a", "--new", "b"],
            &["patch"],
            &["patch", "--check"],
        ] {
            assert_has(sandbox.execctl_with(&patch, args).refused("denied"), &["read-only", "chmod u+w"]);
            assert_eq!(held(sandbox), b"a\n");
        }
    });
}
