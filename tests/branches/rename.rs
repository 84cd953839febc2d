//! Renaming a directory that the workspace already had. These call rename(2), since `mv` copies after EXDEV.

use super::rig::*;
use super::*;

/// With a hidden path root's overlay has no `redirect_dir`, as an ordinary user's never has.
const HIDING: &str = "--hide secret";

const PRELUDE: &str = r#"
import ctypes, errno, os, sys
NOREPLACE, EXCHANGE, CWD = 1, 2, -100
def rename(old, new, flags=0, old_dir=CWD, new_dir=CWD):
    libc = ctypes.CDLL(None, use_errno=True)
    failed = libc.renameat2(old_dir, old.encode(), new_dir, new.encode(), flags)
    print(errno.errorcode[ctypes.get_errno()] if failed else "ok", flush=True)
def at(path): return os.open(path, os.O_PATH)
"#;

/// Runs a test as each user, in a workspace whose branches have no `redirect_dir`.
fn without_redirects(test: impl Fn(&Sandbox)) {
    skip_unless!(installed("python3"));
    each_user(|sandbox| {
        sandbox.ctl(&format!("workspace create w . {HIDING}")).ok();
        test(sandbox);
    });
}

fn python(sandbox: &Sandbox, script: &str) -> Command {
    let mut command = sandbox.client();
    command.words("--branch b run -- python3 -c").arg(format!("{PRELUDE}{script}"));
    command
}

#[test]
fn git_mv_of_a_directory_is_committed_and_undone() {
    for flags in ["", HIDING] {
        each_user(|sandbox| {
            fill(&sandbox.tree, &["dir/a", "dir/sub/b"]);
            sandbox.tree.commit_all();
            sandbox.ctl(&format!("workspace create w . {flags}")).ok();
            sandbox.stage("git mv dir other");
            sandbox.ctl("branch commit b").ok();
            let status = || sandbox.tree.git_text(&["status", "--short", "--ignored"]);
            assert_eq!(status(), "R  dir/a -> other/a\nR  dir/sub/b -> other/sub/b\n");
            assert!(!sandbox.tree.has("dir"));
            sandbox.ctl("branch undo b").ok();
            assert_eq!((status(), sandbox.tree.has("other")), (String::new(), false));
        });
    }
}

#[test]
fn the_rename_action_moves_a_directory() {
    for flags in ["", HIDING] {
        each_user(|sandbox| {
            fill(&sandbox.tree, &["dir/a"]);
            sandbox.ctl(&format!("workspace create w . {flags}")).ok();
            sandbox.ctl("branch create b").ok();
            sandbox.ctl("--branch b mv dir dir/inner").refused("invalid_request");
            sandbox.ctl("--branch b mv dir other").ok();
            assert_eq!(sandbox.changes(), "D dir/\nD dir/a\nA other/\nA other/a\n");
        });
    }
}

#[test]
fn each_kind_of_call_does_what_it_does_in_a_plain_copy() {
    let script = r#"
os.mkdir("empty"); os.mkdir("a/new"); os.remove("a/sub/y"); os.symlink("c", "link")
rename("a", "b"); rename("a", "file"); rename("a", "a/sub/in"); rename("a", "gone/in"); rename("a/.", "z")
rename("a", "empty", NOREPLACE); rename("a", "gone", EXCHANGE); rename("a", "z", 64); rename("link/", "z")
rename("a", "a"); rename("a/sub", "a"); rename("a", "/tmp/a")
rename("a//", "empty/")
rename("b", "c", EXCHANGE); rename("file", "d", EXCHANGE)
rename("sub", "moved", NOREPLACE, at("e"), at("f"))
rename(os.path.abspath("e"), "link/../e2")
rename(f"/proc/self/fd/{at('.')}/f", "f2")
os.rename("g", "g2"); os.rename("h", "h2", src_dir_fd=at("."))
os.chdir("i/sub"); rename("../../i", "../../i2")
"#;
    without_redirects(|sandbox| {
        for dir in "abcdefghi".chars() {
            fill(
                &sandbox.tree,
                &[&format!("{dir}/x"), &format!("{dir}/sub/y"), &format!("{dir}/sub/z"), "file"],
            );
        }
        sandbox.tree.sh("cp -a . ../plain");
        let (old, plain) = (sandbox.tree.snapshot(), sandbox.outside.mkdir("plain"));
        let in_plain = format!("{PRELUDE}{}", script.replace("/tmp/a", "/proc/a"));
        let expected = plain.command("python3").args(["-c", &in_plain]).run().ok();
        assert_eq!(expected.matches("ok").count(), 8, "{expected}");

        sandbox.ctl("branch create b").ok();
        assert_eq!(python(sandbox, script).run().ok(), expected);
        sandbox.ctl("branch commit b").ok();
        assert_eq!(sandbox.tree.snapshot(), plain.snapshot());
        sandbox.ctl("branch undo b").ok();
        assert_eq!(sandbox.tree.snapshot(), old);
    });
}

#[test]
fn modes_times_xattrs_and_open_files_are_kept() {
    let prepare = r#"
os.symlink("nowhere", "dir/link"); os.mkfifo("dir/fifo"); os.mkdir("dir/empty")
acl = bytes.fromhex("02000000 01000700ffffffff 04000500ffffffff 20000000ffffffff")
os.setxattr("dir/sub", "system.posix_acl_default", acl)
os.setxattr(".", "system.posix_acl_default", acl)
for n, (path, mode) in enumerate({"dir/a": 0o400, "dir/sub/b": 0o755, "dir/sub": 0o550, "dir/empty": 0o1777, "dir": 0o555}.items()):
    os.setxattr(path, "user.note", path.encode()); os.chmod(path, mode); os.utime(path, ns=(n, 10**18 + n))
"#;
    let script = r#"
def describe(top):
    paths = [top] + [f"{dir}/{name}" for dir, dirs, files in os.walk(top) for name in dirs + files if name != "log"]
    xattrs = lambda path: {name: os.getxattr(path, name) for name in os.listxattr(path, follow_symlinks=False)}
    return {path[len(top):]: (it.st_mode, it.st_mtime_ns, it.st_size if it.st_mode >> 12 != 4 else 0, xattrs(path))
            for path in paths for it in [os.lstat(path)]}
log, before = open("dir/log", "a"), describe("dir")
rename("dir", "other")
assert describe("other") == before, (describe("other"), before)
log.write("later\n"); log.close()
print(len(before), os.listdir("."), repr(open("other/log").read()))
"#;
    without_redirects(|sandbox| {
        fill(&sandbox.tree, &["dir/a", "dir/log", "dir/sub/b"]);
        sandbox.tree.command("python3").args(["-c", &format!("{PRELUDE}{prepare}")]).run().ok();
        sandbox.ctl("branch create b").ok();
        assert_eq!(python(sandbox, script).run().ok(), "ok\n7 ['other'] 'dir/log\\nlater\\n'\n");
    });
}

#[test]
fn a_toolchains_directory_can_be_renamed() {
    without_redirects(|sandbox| {
        fill(&sandbox.home, &[".cargo/registry/src/a"]);
        sandbox.restart();
        sandbox.ctl("branch create b").ok();
        let script = "os.chdir(os.path.expanduser('~/.cargo/registry')); rename('src', 'old'); print(os.listdir('old'))";
        assert_eq!(python(sandbox, script).run().ok(), "ok\n['a']\n");
        assert!(sandbox.home.has(".cargo/registry/src/a"));
    });
}

#[test]
fn a_directory_that_holds_a_hidden_or_read_only_path_stays() {
    skip_unless!(installed("python3"));
    each_user(|sandbox| {
        sandbox.tree.write("app/deep/secret", SECRET);
        fill(&sandbox.tree, &["app/a", "ci/jobs/run", "late/a"]);
        sandbox.ctl(&format!("workspace create w . {HIDING} --read-only ci/jobs")).ok();
        sandbox.ctl("branch create b").ok();
        let script = "for dir in 'app', 'app/deep', 'ci', 'ci/jobs': rename(dir, 'other')";
        assert_eq!(python(sandbox, script).run().ok(), "EBUSY\n".repeat(4));
        sandbox.ctl("--branch b mv app other").refused("denied");
        assert_eq!(sandbox.changes(), "");

        // No mask covers one that comes while a command runs.
        let script = "open('late/secret', 'w'); rename('late', 'other'); print(sorted(os.listdir('late')))";
        assert_eq!(python(sandbox, script).run().ok(), "EXDEV\n['a', 'secret']\n");
    });
}

#[test]
fn a_cell_killed_at_any_system_call_has_the_directory_whole_under_one_name() {
    without_redirects(|sandbox| {
        let Some(_host) = Host::traced(sandbox) else { return };
        fill(&sandbox.tree, &["dir/a", "dir/locked/b"]);
        sandbox.tree.chmod("dir/locked", 0o555);
        for at in 1.. {
            sandbox.stage("true");
            sandbox.outside.write("fuse", vec![b'='; at]);
            let ran = python(sandbox, "rename('dir', 'other')").run();
            let killed = sandbox.outside.read("fuse").is_empty();
            sandbox.outside.write("fuse", "");
            let listed = sandbox.ctl_sh("--branch b run", "find . -mindepth 1 -printf '%P %m\n' | sort").ok();
            let whole = "dir 755\ndir/a 644\ndir/locked 555\ndir/locked/b 644\n";
            assert_eq!(listed.replace("other", "dir"), whole, "killed at {at}: {ran:?}");
            assert!(listed != whole || sandbox.changes().is_empty(), "killed at {at}");
            if !killed {
                return assert!(at > 8 && ran.ok() == "ok\n", "{at}");
            }
            sandbox.ctl("branch abort b").ok();
        }
    });
}

#[test]
fn other_renames_do_not_wait_and_a_killed_caller_changes_nothing() {
    without_redirects(|sandbox| {
        let Some(_host) = Host::traced(sandbox) else { return };
        fill(&sandbox.tree, &["slow/a", "dir/b", "file"]);
        sandbox.stage("true");
        let script = r#"
print(flush=True); input()
if not (slow := os.fork()): rename("slow", "never"); os._exit(0)
input(); rename("file", "file2"); rename("dir", "dir2")
os.kill(slow, 9); os.wait()
"#;
        let (mut caller, _) = first_line(python(sandbox, script).stdin(Stdio::piped()));
        sandbox.outside.write("hold", "");
        caller.tell("");
        eventually("the helper stands still", || sandbox.outside.read("hold") == "held");
        caller.tell("");
        assert_eq!(finish(caller).ok(), "ok\nok\n");
        fs::remove_file(sandbox.outside.path("hold")).unwrap();
        let listing = || sandbox.ctl("--branch b run -- ls -A . slow").ok();
        eventually("the helper has cleared up", || listing() == ".:\ndir2\nfile2\nslow\n\nslow:\na\n");
    });
}

#[test]
fn a_full_disk_fails_the_rename_and_changes_nothing() {
    let sandbox = Sandbox::new(None);
    let can_mount = sandbox.is_roots() && sandbox.tree.succeeds("unshare --mount true");
    skip_unless!(can_mount, "needs root and unshare");
    skip_unless!(installed("python3"));
    fill(&sandbox.tree, &["dir/a", "dir/z"]);
    sandbox.tree.write("dir/big", vec![1; 4 << 20]);
    let script = r#"
with open("filler", "wb", buffering=0) as filler:
    os.posix_fallocate(filler.fileno(), 0, (it := os.statvfs(".")).f_bavail * it.f_bsize - (1 << 20))
rename("dir", "other"); os.remove("filler"); print(os.listdir("."))
"#;
    let line = format!(
        r#"mount -t tmpfs -o size=128m none ../home; trap '"$0" shutdown' EXIT; "$0" {HIDING} branch create b
        "$0" --branch b run -- python3 -c "$SCRIPT"; "$0" branch changes b"#
    );
    let mut shell = sandbox.tree.command("unshare");
    shell.env("SCRIPT", format!("{PRELUDE}{script}")).args(["--mount", "sh", "-ec", &line]);
    assert_eq!(sandbox.with_execctl(&mut shell).ok(), "created b\nENOSPC\n['dir']\n");
}
