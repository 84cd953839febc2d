//! A full state disk: nothing runs unrecorded, and what frees resources still works.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use super::*;

fn cramped() -> Option<Served> {
    cramped_at(|host| host.state())
}

/// A host that has a small tmpfs at this path, in a mount namespace of its own.
pub fn cramped_at(path: fn(&Served) -> PathBuf) -> Option<Served> {
    let mut host = Served::unstarted(None);
    let dir = host.outside.mkdir(path(&host)).root;
    let script = r#"mount -t tmpfs -o size=8m,mode=700 none "$0"; exec "$@""#;
    let wrapped = || {
        let mut command = host.tree.command("unshare");
        command.args(["-m", "sh", "-ec", script]).arg(&dir).env("HOME", &host.home.root);
        command
    };
    if !wrapped().arg("true").output().is_ok_and(|probe| probe.status.success()) {
        skip("it needs root, to mount in a private namespace");
        return None;
    }
    let (mut command, serve) = (wrapped(), host.serve());
    command.arg(serve.get_program()).args(serve.get_args());
    host.start_with(command);
    Some(host)
}

/// A directory as it is in the host's mount namespace.
pub fn seen_by(host: &Served, dir: &Path) -> Tree {
    Tree { root: format!("/proc/{}/root{}", host.pid(), dir.display()).into(), owner: None }
}

/// Takes all free space, and gives the file that has it.
pub fn fill(host: &Served, dir: &Path) -> PathBuf {
    let path = seen_by(host, dir).path("filler");
    let mut filler = File::options().create(true).append(true).open(&path).unwrap();
    let full = std::io::copy(&mut std::io::repeat(1), &mut filler).unwrap_err();
    assert_eq!(full.kind(), std::io::ErrorKind::StorageFull);
    path
}

#[test]
fn an_action_whose_intent_cannot_be_recorded_does_not_run() {
    let Some(host) = cramped() else { return };
    let (wire, other) = (host.with_workspace(), host.outside.mkdir("other"));
    wire.call_as("before", write("before", "kept")).unwrap();
    let filler = fill(&host, &host.state());
    assert!(refused(wire.call_as("run", sh("echo >> runs")), Code::Io).next.contains("Free space"));
    refused(wire.call_as("write", write("file", "")), Code::Io);
    refused(wire.call_as("create", create("other", &other)), Code::Io);
    refused(wire.call_as("rebuild", rebuild("w")), Code::Io);
    assert_eq!((host.tree.snapshot().len(), wire.names()), (1, vec!["w".into()]));
    assert_eq!(wire.call(read("before")).unwrap().data, "kept");
    assert!(wire.call_as("before", write("before", "kept")).unwrap().replayed);

    fs::remove_file(filler).unwrap();
    assert!(!wire.call_as("run", sh("echo >> runs")).unwrap().replayed);
    assert!(!wire.call_as("create", create("other", &other)).unwrap().replayed);
    assert_eq!(host.tree.read("runs"), "\n");
}

#[test]
fn a_result_that_cannot_be_recorded_is_still_given_and_never_runs_again() {
    let Some(host) = cramped() else { return };
    let wire = host.with_workspace();
    wire.send("it", counted());
    await_run(&host.tree);
    let filler = fill(&host, &host.state());
    host.tree.write("go", "");
    let again = Ok(Answer { replayed: true, ..wire.answer::<Exec>("it").unwrap() });
    assert_eq!(wire.call_as("it", counted()), again);
    refused(wire.call_as("it", sh("true")), Code::IdConflict);
    fs::remove_file(filler).unwrap();
    assert_eq!(wire.call_as("it", counted()), again);
    wire.call(stop("w")).unwrap();
    assert_eq!(wire.call_as("it", counted()), again);
    assert_eq!(host.tree.read("runs"), "run\n");
}

#[test]
fn kill_stop_and_destroy_work_on_a_full_disk() {
    let Some(host) = cramped() else { return };
    let wire = host.with_workspace();
    wire.call_as("it", Exec { detach: true, ..counted() }).unwrap();
    fill(&host, &host.state());
    assert!(wire.call(kill("it")).unwrap().status.unwrap().ending.unwrap().killed);
    assert_eq!(host.ctl(&["workspace", "stop", "w"]).ok(), "w is stopped\n");
    assert_eq!(host.ctl(&["workspace", "destroy", "w"]).ok(), "w is destroyed\n");
}

#[test]
fn destroy_works_when_the_disk_fills_again_after_a_stop() {
    let Some(host) = cramped() else { return };
    let wire = host.with_workspace();
    fill(&host, &host.state());
    wire.call(stop("w")).unwrap();
    fill(&host, &host.state());
    wire.call(destroy("w")).unwrap();
    assert_eq!(wire.names(), [""; 0]);
}
