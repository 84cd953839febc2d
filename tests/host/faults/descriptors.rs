//! No descriptors left, in the host or in execd. Each limit is tried, so that each call that opens one fails in turn.

use rustix::fs::XattrFlags;

use super::*;

/// A host whose limits the test may change: without privilege, that takes the same uid.
fn rootless() -> Served {
    Served::by(is_root().then_some(ALICE))
}

fn limit(host: &Served, pid: u32, descriptors: usize) {
    let args = [format!("--pid={pid}"), format!("--nofile={descriptors}:")];
    host.tree.command("prlimit").args(args).run().ok();
}

/// Sends one id under a limit that rises from `least`, until it is no longer refused.
#[track_caller]
fn squeeze<C: Call + Clone>(host: &Served, wire: &Wire, pid: u32, least: usize, action: C) -> C::Result {
    let (id, before) = (fresh_id(), host.tree.snapshot());
    for descriptors in least..least + 100 {
        limit(host, pid, descriptors);
        match wire.call_as(&id, action.clone()) {
            Ok(answer) => {
                assert!(descriptors > least && !answer.replayed);
                return answer.result;
            }
            Err(error) => {
                assert!(error.message.contains("open"), "{error:?}");
                assert_eq!((error.effect(), error.retry()), (Effect::None, Retry::Later), "{error:?}");
                assert!(host.tree.snapshot() == before, "{error:?}");
                wire.remembers();
            }
        }
    }
    panic!("no limit is enough");
}

#[test]
fn an_execd_without_descriptors_refuses_and_changes_nothing() {
    let host = rootless();
    // More directories than a change keeps open.
    let files: Vec<_> = (0..20).map(|n| format!("{n}/file")).collect();
    files.iter().for_each(|file| host.tree.write(file, "old\n"));
    let marked = rustix::fs::setxattr(host.tree.path("0/file"), "user.mark", b"x", XattrFlags::empty());
    let (wire, other) = (host.with_workspace().acknowledge(), host.neighbour("other"));
    let (pid, least) = (wire.describe().pid, 8);
    let diff = files.iter().map(|file| format!("--- a/{file}\n+++ b/{file}\n@@ -1 +1 @@\n-old\n+new\n"));
    let diff = diff.collect::<String>() + "--- /dev/null\n+++ b/a/b/c\n@@ -0,0 +1 @@\n+c\n";

    assert_eq!(squeeze(&host, &wire, pid, least, read("0/file")).data, "old\n");
    squeeze(&host, &wire, pid, least, write("0/file", "old\n"));
    squeeze(&host, &wire, pid, least, write("new/dir/file", "written"));
    squeeze(&host, &wire, pid, least, patch(diff));
    squeeze(&host, &wire, pid, least, rename("new", "moved/new"));
    assert_eq!(how(&squeeze(&host, &wire, pid, least, append())), How::ExitCode(0));
    let made = ["moved/new/dir/file", "19/file", "a/b/c", "runs"].map(|path| host.tree.read(path));
    assert_eq!(made, ["written", "new\n", "c\n", "run\n"]);
    let mark = rustix::fs::getxattr(host.tree.path("0/file"), "user.mark", &mut [0u8; 1][..]);
    assert_eq!(mark.is_ok(), marked.is_ok());
    squeeze(&host, &wire, pid, least, remove_all("moved"));
    let is_left = |path: &str| path.contains("moved") || path.contains("execd");
    assert!(!host.tree.snapshot().keys().any(|path| is_left(path.to_str().unwrap())));
    let found = squeeze(&host, &wire, pid, least, Search { pattern: "new".into(), ..Search::default() });
    assert!(found.files.len() == files.len() || !found.skipped.is_empty(), "{found:?}");

    limit(&host, pid, least);
    other.goes_on();
    assert_eq!(wire.describe().restarts, 0);
}

#[test]
fn a_host_without_descriptors_says_so_and_serves_those_it_has() {
    let host = rootless();
    let wire = host.with_workspace().acknowledge();
    limit(&host, host.pid(), host.descriptors() + 8);
    let admitted = || {
        let wire = host.connect();
        // A host that refuses may hang up first.
        let _ = wire.send_packet(&wire.request("hello", Hello {}).encode_to_vec(), SendFlags::empty());
        wire.recv().unwrap().error().is_none().then_some(wire)
    };
    let crowd: Vec<_> = std::iter::from_fn(admitted).collect();
    assert!(crowd.len() >= 8);
    assert!(host.ctl("workspace list").refused("busy").contains("too many files open"));
    // A loop that spins never sleeps.
    let stat = format!("/proc/{}/stat", host.pid());
    eventually("the host sleeps", || fs::read_to_string(&stat).unwrap().contains(") S "));
    wire.remembers();
    wire.goes_on();
    drop(crowd);
    eventually("there is room again", || admitted().is_some());
}

#[test]
fn a_cell_that_the_host_has_no_descriptors_for_is_refused_and_leaves_nothing() {
    let host = rootless();
    let (wire, new) = (host.with_workspace().acknowledge(), host.outside.mkdir("new"));
    // A launcher inherits the limit, and is not to be the first to reach it.
    let crowd: Vec<_> = (0..64).map(|_| host.connect()).collect();
    crowd.iter().for_each(|wire| drop(wire.names()));
    let before = (host.descriptors(), family(host.pid()));

    squeeze(&host, &wire, host.pid(), host.descriptors(), create("new", &new));
    squeeze(
        &host,
        &wire,
        host.pid(),
        host.descriptors(),
        CreateBranch { name: "b".into(), ..CreateBranch::default() },
    );
    wire.goes_on();
    wire.call(Abort { list_changes: false, ..abort("b") }).unwrap();
    wire.call(destroy("new")).unwrap();
    eventually("no descriptor is left", || host.descriptors() <= before.0);
    eventually("no process is left", || family(host.pid()) == before.1);
}
