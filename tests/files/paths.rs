//! No path leads out of the workspace, however it is spelled and whatever changes meanwhile.

use super::*;

/// Every action that takes a path, aimed at the file `secret` in `dir`.
fn all_actions(dir: &str) -> Vec<Action> {
    let (file, new) = (&format!("{dir}/secret"), &format!("{dir}/new"));
    vec![
        write(file, "inside").into(),
        read(file).into(),
        Read { first_line: Some(1), ..read(file) }.into(),
        Stat { hash: true, ..stat(file) }.into(),
        write(&format!("{new}/file"), "inside").into(),
        mkdir(&format!("{new}/dir")).into(),
        remove_all(new).into(),
        Copy { from: file.into(), to: "taken".into(), overwrite: true, ..Copy::default() }.into(),
        Copy { from: "taken".into(), to: file.into(), overwrite: true, ..Copy::default() }.into(),
        Realpath { path: file.into(), missing_ok: false }.into(),
        Realpath { path: file.into(), missing_ok: true }.into(),
        overwrite(file, "taken").into(),
        overwrite("taken", file).into(),
        remove(file).into(),
    ]
}

#[tokio::test]
async fn paths_that_leave_are_refused_by_every_action() {
    let execd = Daemon::start();
    let private = execd.outside.mkdir("private");
    private.write("secret", "outside");
    execd.tree.write("taken", "inside");
    execd.tree.symlink("up", "../private");
    execd.tree.symlink("absolute", &private.root);
    execd.tree.symlink("sub/chain", "../up");
    execd.tree.symlink("last", "../private/secret");
    let before = (private.snapshot(), execd.tree.snapshot());
    let absolute = private.root.to_str().unwrap();
    let dirs = ["../private", "sub/../../private", "../work", "up", "absolute", "sub/chain", absolute];
    let through_last =
        [read("last").into(), write("last", "x").into(), Stat { follow: true, ..stat("last") }.into()];
    for action in dirs.into_iter().flat_map(all_actions).chain(through_last) {
        let reply = execd.send(request("id", action.clone())).await.unwrap();
        assert!(reply.error().is_some_and(|it| it.is(Code::OutsideWorkspace)), "{action:?}: {reply:?}");
    }
    assert_eq!((private.snapshot(), execd.tree.snapshot()), before);
}

#[tokio::test]
async fn swapping_a_directory_with_an_escaping_symlink_reaches_nothing_outside() {
    let execd = Daemon::start();
    let private = execd.outside.mkdir("private");
    private.write("secret", "outside");
    private.write("new/kept", "outside");
    let before = private.snapshot();
    let stop = keep_swapping(&execd.tree, 20);
    let (mut done, mut stopped) = (0, 0);
    for action in all_actions("dir").into_iter().cycle().take(5000) {
        match execd.send(request(&fresh_id(), action)).await.unwrap().result.unwrap() {
            Outcome::Read(read) => assert_eq!(read.data, "inside"),
            Outcome::Stat(stat) => assert_eq!(stat.hash, hash("inside")),
            Outcome::Error(error) => {
                assert!(!error.is(Code::Internal), "{error}");
                stopped += usize::from(error.is(Code::OutsideWorkspace));
            }
            _ => done += 1,
        }
    }
    stop();
    assert!(done > 0 && stopped > 0, "{done} done, {stopped} stopped");
    assert_eq!(private.snapshot(), before);
    let left: Vec<_> =
        execd.tree.snapshot().into_keys().filter(|it| it.to_str().unwrap().contains("execd-")).collect();
    assert!(left.is_empty(), "{left:?}");
}

#[tokio::test]
async fn a_path_resolves_as_written() {
    let execd = Daemon::with_files(&[("real/deep/f", "")]);
    execd.tree.symlink("link", "real/deep");
    execd.tree.symlink("loop", "loop");
    assert_eq!(execd.call(write("./link/..//g", "")).await.unwrap().path, "real/g");
    assert_eq!(execd.call(stat("")).await.unwrap().path, ".");
    refused(execd.call(write("missing/../h", "")).await, Code::NotFound);
    refused(execd.call(write("real/g/../h", "")).await, Code::WrongType);
    refused(execd.call(write("loop", "")).await, Code::WrongType);
    refused(execd.call(read("loop")).await, Code::WrongType);
}

#[tokio::test]
async fn any_name_can_be_used_up_to_the_limits() {
    let execd = Daemon::start();
    let quoted = r#""na\357ve\n""#;
    assert_eq!(execd.call(write(quoted, "x")).await.unwrap().path, quoted);
    assert_eq!(execd.tree.read(OsStr::from_bytes(b"na\xefve\n")), "x");
    for bad in ["\"open", "a\0b", ".execd-0123456789abcdef01234567"] {
        refused(execd.call(write(bad, "")).await, Code::InvalidRequest);
    }
    execd.call(write(&"n".repeat(255), "")).await.unwrap();
    refused(execd.call(write(&format!("new/{}", "n".repeat(256)), "")).await, Code::TooLarge);
    assert!(!execd.tree.has("new"));
    let longest = format!("{}/", "d".repeat(254)).repeat(16) + &"f".repeat(15);
    execd.call(write(&longest, "x")).await.unwrap();
    assert_eq!(execd.call(read(&longest)).await.unwrap().data, "x");
    refused(execd.call(write(&(longest + "f"), "")).await, Code::TooLarge);
}
