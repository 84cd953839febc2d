//! Deciding a branch on a full disk.

use super::super::disk::{cramped_at, fill, seen_by};
use super::*;

#[test]
fn a_full_disk_under_the_workspace_keeps_its_files_and_its_branches() {
    let Some(host) = cramped_at(|host| host.tree.root.clone()) else { return };
    let (wire, other) = (host.with_workspace().acknowledge(), host.neighbour("other"));
    ["kept", "dropped"].iter().for_each(|name| wire.branch(name));
    wire.call_in("kept", write("before", "changed")).unwrap();
    let tree = seen_by(&host, &host.tree.root);
    let filler = fill(&host, &host.tree.root);
    let before = tree.snapshot();

    assert!(
        refused(wire.call_as("write", write("new/file", "new")), Code::Io).message.contains("disk is full")
    );
    assert!(refused(wire.call_as("commit", commit("kept")), Code::Io).message.contains("disk is full"));
    assert_eq!(wire.call(abort("dropped")).unwrap().changes.unwrap().total, 1);
    assert!(tree.snapshot() == before);
    wire.remembers();
    other.goes_on();

    fs::remove_file(filler).unwrap();
    wire.runs_once("write", write("new/file", "new"));
    wire.runs_once("commit", commit("kept"));
    assert_eq!([tree.read("before"), tree.read("kept")], ["changed", "held"]);
}

#[test]
fn a_branch_that_fills_the_state_disk_can_be_aborted_each_time_and_costs_no_other() {
    let Some(host) = cramped_at(|host| host.state()) else { return };
    let (wire, other) = (host.with_workspace().acknowledge(), host.neighbour("other"));
    wire.branch("kept");
    let state = seen_by(&host, &host.state());
    for _ in 0..3 {
        wire.branch("hog");
        assert_eq!(how(&wire.call_in("hog", sh("cat /dev/zero > all")).unwrap()), How::ExitCode(1));
        wire.remembers();
        assert_has(&wire.call(abort("hog")).unwrap().no_undo, &["disk"]);
        eventually("there is room", || {
            rustix::fs::statvfs(&state.root).is_ok_and(|it| it.f_bfree > it.f_blocks / 4)
        });
        other.goes_on();
        eventually("the reserve is back", || state.has("reserve/63"));
    }
    wire.runs_once("commit", commit("kept"));
    assert_eq!(host.tree.read("kept"), "held");
}
