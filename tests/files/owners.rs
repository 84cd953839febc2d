//! What a file keeps and what a new one gets: owner, group, ACL and mode.

use rustix::fs::{XattrFlags, getxattr, setxattr};

use super::*;

const SECOND: u32 = ORDINARY + 1;
const THIRD: u32 = ORDINARY + 2;

/// Runs a shell line, in which `x` is execctl, as the sandbox's user with two more groups.
fn as_member(sandbox: &Sandbox, line: &str) -> Ran {
    let mut shell = Tree { owner: None, ..sandbox.tree.clone() }.command("setpriv");
    let user = sandbox.tree.owner.unwrap_or(0);
    shell.args(format!("--reuid {user} --regid {user} --groups {SECOND},{THIRD} sh -ec").split(' '));
    sandbox.with_execctl(shell.arg(format!(r#"x() {{ "$0" "$@"; }}; {line}"#)))
}

fn each_member(test: impl Fn(&Sandbox)) {
    if is_root() { each_user(test) } else { skip("only root can give a user more groups") }
}

fn facts(sandbox: &Sandbox, path: &str) -> (u32, u32, u32) {
    sandbox.tree.path(path).metadata().map(|it| (it.uid(), it.gid(), it.mode() & 0o7777)).unwrap()
}

#[test]
fn every_kind_of_change_keeps_the_group() {
    each_member(|sandbox| {
        // A directory's own group is no answer: a cell without root cannot tell it from the file's.
        let shared = sandbox.tree.mkdir("shared");
        chown(&shared.root, None, Some(THIRD)).unwrap();
        shared.chmod("", 0o2775);
        for (path, owner, mode) in
            [("f", None, 0o640), ("shared/f", None, 0o640), ("theirs", Some(THIRD), 0o666)]
        {
            sandbox.tree.write(path, "1\n");
            chown(sandbox.tree.path(path), owner, Some(SECOND)).unwrap();
            sandbox.tree.chmod(path, mode);
            let had = facts(sandbox, path);
            let changes = [
                ("echo 22 | x write $f", "22\n"),
                ("x edit $f --old 22 --new 3", "3\n"),
                (r"printf -- '--- a/%s\n+++ b/%s\n@@ -1 +1 @@\n-3\n+4\n' $f $f | x patch", "4\n"),
                ("seq 99999 | x write $f; seq 99999 | cmp - $f; echo 4 | x write $f", "4\n"),
                (
                    "x run --defer b -- sh -c \"echo 5 >t; chmod $(stat -c %a $f) t; mv t $f\"; x branch commit b",
                    "5\n",
                ),
                ("x branch undo b; x branch abort b", "4\n"),
            ];
            for (line, content) in changes {
                as_member(sandbox, &format!("f={path}; {line}")).ok();
                assert_eq!(
                    (facts(sandbox, path), &*sandbox.tree.read(path)),
                    (had, content),
                    "{path}: {line}"
                );
            }
        }
        let had = facts(sandbox, "f");
        let rename = r"printf '*** Begin Patch\n*** Update File: f\n*** Move to: g\n-4\n+6\n*** End Patch\n' | x patch";
        as_member(sandbox, &format!("{rename}; seq 99999 | x write shared/large")).ok();
        assert_eq!((facts(sandbox, "g"), &*sandbox.tree.read("g")), (had, "6\n"));
        assert_eq!((facts(sandbox, "shared/large").1, sandbox.tree.snapshot().len()), (THIRD, 5));
    });
}

#[test]
fn a_change_that_would_lose_the_group_is_refused() {
    each_member(|sandbox| {
        sandbox.tree.write("f", "1\n");
        chown(sandbox.tree.path("f"), None, Some(SECOND)).unwrap();
        fs::hard_link(sandbox.tree.path("f"), sandbox.outside.path("cache")).unwrap();
        assert_has(as_member(sandbox, "echo 2 | x write f").refused("denied"), &["group", "hard links"]);
        assert_eq!(sandbox.tree.read("f"), "1\n");
        as_member(sandbox, "x run --defer b -- rm f; x branch commit b").ok();
        assert_has(as_member(sandbox, "x branch undo b").refused("denied"), &["group", "--force"]);
    });
}

/// An ACL with which the owner, the group and the user `THIRD` can do all, and others nothing.
fn acl() -> Vec<u8> {
    let entries =
        [(1u32, 7, u32::MAX), (2, 7, THIRD), (4, 7, u32::MAX), (0x10, 7, u32::MAX), (0x20, 0, u32::MAX)];
    let words = entries.into_iter().flat_map(|(tag, rights, id)| [tag | rights << 16, id]);
    [2].into_iter().chain(words).flat_map(u32::to_le_bytes).collect()
}

#[test]
fn a_file_keeps_its_acl_and_only_a_new_one_gets_the_default() {
    each_user(|sandbox| {
        let has_acl =
            |path| getxattr(sandbox.tree.path(path), "system.posix_acl_access", &mut [0; 99][..]).is_ok();
        let set = |path, name| setxattr(sandbox.tree.path(path), name, &acl(), XattrFlags::empty());
        sandbox.tree.write_each(&["dir/plain", "named"], "");
        if set("named", "system.posix_acl_access").and(set("dir", "system.posix_acl_default")).is_err() {
            return skip("the temporary directory has no ACLs");
        }
        for path in ["named", "dir/plain", "dir/new"] {
            sandbox.execctl_with("text", &["write", path]).ok();
        }
        assert_eq!(["named", "dir/plain", "dir/new"].map(has_acl), [true, false, true]);
        assert_eq!(sandbox.tree.mode("dir/new"), 0o660);
    });
}

#[test]
fn what_is_made_has_the_callers_umask() {
    each_user(|sandbox| {
        sandbox.tree.write("kept", "");
        sandbox.tree.chmod("kept", 0o644);
        sandbox.tree.chmod("", 0o2755);
        for mask in [0o077, 0o002] {
            let line = format!(
                r#"umask {mask:o}; d={mask}; echo | "$0" write $d/write/f; seq 99999 | "$0" write $d/upload/f
                "$0" mkdir $d/mkdir; "$0" edit $d/edit/f --old '' --new a --if-absent; echo | "$0" write kept
                printf -- '--- /dev/null\n+++ b/%s\n@@ -0,0 +1 @@\n+a\n' $d/patch/f | "$0" patch"#
            );
            sandbox.with_execctl(sandbox.tree.command("sh").args(["-ec", &line])).ok();
            let made = sandbox.tree.mkdir(mask.to_string()).snapshot();
            for (path, (mode, _)) in &made {
                let wanted = if path.ends_with("f") { 0o666 } else { 0o2777 };
                assert_eq!(mode & 0o7777, wanted & !mask, "{path:?}");
            }
            assert_eq!((made.len(), sandbox.tree.mode("kept")), (9, 0o644));
        }
    });
}

#[test]
fn a_file_keeps_its_xattrs_through_a_move_in_a_branch_and_its_undo() {
    each_user(|sandbox| {
        sandbox.tree.write("a", "text");
        if setxattr(sandbox.tree.path("a"), "user.note", b"kept", XattrFlags::empty()).is_err() {
            return skip("the temporary directory has no user xattrs");
        }
        sandbox.ctl("run --defer b -- mv a moved").ok();
        for (verb, path) in [("commit", "moved"), ("undo", "a")] {
            sandbox.execctl(&["branch", verb, "b"]).ok();
            assert_eq!(getxattr(sandbox.tree.path(path), "user.note", &mut [0; 9][..]), Ok(4), "{verb}");
        }
    });
}
