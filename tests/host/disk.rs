//! A full or slow state disk: nothing runs unrecorded, and what frees resources still works.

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
        let mut command = host.command("unshare");
        command.args(["-m", "sh", "-ec", script]).arg(&dir);
        command
    };
    if !wrapped().arg("true").works() {
        skip("it needs root, to mount in a private namespace");
        return None;
    }
    host.start_under(&mut wrapped());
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

/// A host under `disk.c`, whose switches are in `host.outside`.
fn on_a_bad_disk() -> Served {
    let mut host = Served::unstarted(None);
    let library = host.outside.compile("disk.so", include_str!("disk.c"));
    host.start_with(host.serve().env("DISK", &host.outside.root).env("LD_PRELOAD", library));
    host
}

/// Makes each of the store's writes fail, until the file that this gives is removed.
fn refuse_writes(host: &Served) -> PathBuf {
    host.outside.write("full", "");
    host.outside.path("full")
}

#[test]
fn a_store_that_waits_for_the_disk_holds_up_only_what_it_must_record() {
    let host = on_a_bad_disk();
    let (writer, reader) = (host.with_workspace(), host.connect().to("w"));
    host.tree.write("file", "text");
    host.outside.write("slow", "");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while host.outside.has("slow") {
                writer.call(write("other", "")).unwrap();
            }
        });
        eventually("the store syncs", || host.outside.has("syncing"));
        let answered = std::panic::catch_unwind(|| {
            let other = host.connect();
            (other.call(Hello {}).is_ok(), other.call(show("w")).is_ok())
        });
        fs::remove_file(host.outside.path("slow")).unwrap();
        assert_eq!(answered.ok(), Some((true, true)));
    });
    assert_eq!(reader.call(read("file")).unwrap().data, "text");
}

#[test]
fn what_filled_the_disk_of_the_state_can_be_removed_however_often() {
    let Some(mut host) = cramped_at(|host| host.home.root.clone()) else { return };
    let project = host.home.path("project");
    seen_by(&host, &host.home.root).mkdir("project");
    let ctl =
        |host: &Served, words: &[&str]| host.execctl(&[&["-C", project.to_str().unwrap()], words].concat());
    for (removal, new_cell) in
        [("run rm big", false), ("rm big", false), ("run rm big", true), ("rm big", true)]
    {
        // Each try takes whatever room there is.
        for _ in 0..40 {
            assert_eq!(ctl(&host, &["run", "sh", "-c", "cat /dev/zero >> big"]).code, Some(1));
        }
        if new_cell {
            let wire = host.connect();
            wire.call(stop(&wire.names()[0])).unwrap();
            ctl(&host, &["run", "sh", "-c", "cat /dev/zero >> big"]);
            wire.call(stop(&wire.names()[0])).unwrap();
        }
        ctl(&host, &Vec::from_iter(removal.split(' '))).ok();
        assert!(!seen_by(&host, &project).has("big"));
    }
    host.terminate();
}

#[test]
fn an_action_whose_intent_cannot_be_recorded_does_not_run() {
    let host = on_a_bad_disk();
    let (wire, other) = (host.with_workspace(), host.outside.mkdir("other"));
    wire.call_as("before", write("before", "kept")).unwrap();
    let filler = refuse_writes(&host);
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
    let host = on_a_bad_disk();
    let wire = host.with_workspace();
    start_counted(&wire, &host.tree);
    let filler = refuse_writes(&host);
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
    assert_eq!(host.ctl("workspace stop w").ok(), "w is stopped\n");
    assert_eq!(host.ctl("workspace destroy w").ok(), "w is destroyed\n");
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
