//! `copy`, `realpath`, and the errno of a refusal.

use super::*;

fn copy(from: &str, to: &str) -> Copy {
    Copy { from: from.into(), to: to.into(), ..Copy::default() }
}

fn copy_all(from: &str, to: &str) -> Copy {
    Copy { recursive: true, ..copy(from, to) }
}

#[tokio::test]
async fn a_copy_is_what_cp_makes() {
    let execd = Daemon::with_files(&[("d/a", "a"), ("d/e/b", "b"), ("old", "old"), ("kept", "kept")]);
    execd
        .tree
        .sh("chmod 751 d/a; chmod 600 old; ln -s a d/l; mkfifo d/p; mkdir d/empty; touch -d 2001-01-01 d/a");
    execd.tree.sh("umask 027; cp -r d theirs");
    let ours = Request { umask: Some(0o027), ..request("it", copy_all("d/", "new/ours")) };
    let copied = Answer::of::<Copy>(execd.send(ours.clone()).await.unwrap()).unwrap().result;
    assert_eq!(copied, CopyResult { entries: 7, replaced: false });
    assert!(execd.send(ours).await.unwrap().replayed);
    let describe =
        |dir| execd.tree.sh(&format!("cd {dir}; find . -printf '%p %y %m %l\\n' | sort; cat a e/b"));
    assert_eq!(describe("new/ours"), describe("theirs"));

    assert!(execd.call(Copy { overwrite: true, ..copy("d/l", "old") }).await.unwrap().replaced);
    assert_eq!((execd.tree.read("old"), execd.tree.mode("old")), ("a".into(), 0o600));
    assert!(execd.tree.succeeds("test old -nt d/a"));

    let before = execd.tree.snapshot();
    for (action, code) in [
        (copy("d/a", "kept"), Code::Exists),
        (copy("d", "x"), Code::WrongType),
        (copy("d/p", "x"), Code::WrongType),
        (copy("missing", "x"), Code::NotFound),
        (copy_all("d", "d/e/x"), Code::InvalidRequest),
        (copy_all(".", "x"), Code::InvalidRequest),
        (Copy { overwrite: true, ..copy_all("d", "new") }, Code::Exists),
        (Copy { overwrite: true, ..copy("d/l", "d/a") }, Code::Exists),
        (Copy { only_if: holding("other"), ..copy("d/a", "x") }, Code::Conflict),
    ] {
        refused(execd.call(action).await, code);
    }
    assert_eq!(execd.tree.snapshot(), before);
}

#[tokio::test]
async fn realpath_gives_both_names() {
    let execd = Daemon::with_files(&[("real/deep/f", "")]);
    execd.tree.symlink("link", "real/deep");
    for (given, path) in [("link/../deep/./f", "real/deep/f"), ("link/../..", ".")] {
        let real = execd.call(Realpath { path: given.into(), missing_ok: false }).await.unwrap();
        assert_eq!(
            (&*real.path, real.absolute),
            (path, path_str(execd.tree.path(path).canonicalize().unwrap()))
        );
    }
}

#[tokio::test]
async fn realpath_keeps_what_is_missing_if_asked_and_still_stays_inside() {
    let execd = Daemon::with_files(&[("real/deep/f", "")]);
    execd.tree.sh("ln -s real/deep link; ln -s ../gone real/dangling; ln -s / out");
    let real = async |path: &str| execd.call(Realpath { path: path.into(), missing_ok: true }).await;
    for given in ["link/a/b", "link/a/../../x", "real/dangling/a", "real/dangling/../link", "link/f/../g/"] {
        let theirs = execd.tree.sh(&format!("realpath -m {given}"));
        assert_eq!(real(given).await.unwrap().absolute, theirs.trim_end());
    }
    for given in ["a/../..", "a/../out/etc", "out/missing/.."] {
        refused(real(given).await, Code::OutsideWorkspace);
    }
}

#[tokio::test]
async fn a_symlink_can_be_written_copied_and_replaced_itself() {
    let execd = Daemon::with_files(&[("a", "a"), ("b", "b"), ("d/f", "")]);
    let link = |path, target| Write { symlink: true, ..write(path, target) };
    let itself = |from, to| Copy { no_follow: true, overwrite: true, ..copy(from, to) };
    assert!(execd.call(link("to", "a")).await.unwrap().created);
    assert!(!execd.call(link("to", "b")).await.unwrap().created);
    execd.call(itself("to", "new/same")).await.unwrap();
    execd.call(itself("a", "to")).await.unwrap();
    assert_eq!(execd.tree.sh("readlink new/same; test ! -L to; cat a b to"), "b\naba");

    let before = execd.tree.snapshot();
    let long = "x".repeat(4096);
    for (action, code) in [
        (link("d", "a"), Code::WrongType),
        (link("../x", "a"), Code::OutsideWorkspace),
        (link("x", ""), Code::InvalidRequest),
        (link("x", "a\0"), Code::InvalidRequest),
        (link("x", &long), Code::TooLarge),
        (Write { mode: Some(0o600), ..link("x", "a") }, Code::InvalidRequest),
    ] {
        refused(execd.call(action).await, code);
    }
    assert_eq!(execd.tree.snapshot(), before);
}

#[tokio::test]
async fn a_refusal_has_the_errno_that_the_system_call_would() {
    let execd = Daemon::with_files(&[("d/a", "a"), ("f", "f")]);
    execd.tree.symlink("loop", "loop");
    execd.tree.chmod("d/a", 0o444);
    let cases: [(Action, _); _] = [
        (read("missing").into(), "ENOENT"),
        (Realpath { path: "missing".into(), missing_ok: false }.into(), "ENOENT"),
        (List { path: "missing".into(), ..List::default() }.into(), "ENOENT"),
        (edit("missing", "a", "b").into(), "ENOENT"),
        (Exec { cwd: "missing".into(), ..sh("true") }.into(), "ENOENT"),
        (read("d").into(), "EISDIR"),
        (read("f/x").into(), "ENOTDIR"),
        (write("f/x", "").into(), "ENOTDIR"),
        (write("d/a", "").into(), "EACCES"),
        (read("loop").into(), "ELOOP"),
        (mkdir("f").into(), "EEXIST"),
        (rename("d/a", "f").into(), "EEXIST"),
        (remove("d").into(), "ENOTEMPTY"),
        (write(&"n".repeat(256), "").into(), "ENAMETOOLONG"),
    ];
    for (action, errno) in cases {
        let reply = execd.send(request("id", action.clone())).await.unwrap();
        assert_eq!(reply.error().unwrap().details.get("errno").map(|it| &**it), Some(errno), "{action:?}");
    }
}
