//! The workspace's directory deleted, or moved away and replaced, under a live cell.

use super::*;

/// Runs a test on a named workspace and on one that was opened, each with a neighbour.
fn each_kind(test: impl Fn(&Served, &Wire)) {
    each_host(|host| {
        let other = host.neighbour("other");
        for named in [true, false] {
            let wire = host.connect();
            let made = if named { wire.call(create("w", &host.tree)) } else { wire.call(open(&host.tree)) };
            let name = made.unwrap().name;
            let wire = wire.to(&name).acknowledge();
            test(host, &wire);
            wire.remembers();
            other.goes_on();
            wire.call(destroy(&name)).unwrap();
            fs::remove_dir_all(&host.tree.root).unwrap();
            host.tree.mkdir("");
        }
    });
}

fn move_away(host: &Served) -> Tree {
    let away = host.outside.mkdir(fresh_id());
    fs::rename(&host.tree.root, &away.root).unwrap();
    away
}

#[track_caller]
fn is_gone<T: Debug>(host: &Served, result: Result<T>) {
    assert!(refused(result, Code::NotFound).message.contains(&path_str(&host.tree)));
}

#[test]
fn a_deleted_directory_is_named_and_a_new_one_is_served() {
    each_kind(|host, wire| {
        fs::remove_dir_all(&host.tree.root).unwrap();
        is_gone(host, wire.call(read("before")));
        is_gone(host, wire.call(List::default()));
        is_gone(host, wire.call_as("write", write("file", "new")));
        is_gone(host, wire.call_as("run", append()));
        wire.remembers();

        host.tree.mkdir("");
        wire.runs_once("write", write("file", "new"));
        wire.runs_once("run", append());
        assert_eq!([host.tree.read("file"), host.tree.read("runs")], ["new", "run\n"]);
    });
}

#[test]
fn nothing_new_lands_in_a_directory_that_was_moved_away() {
    each_kind(|host, wire| {
        wire.call_as("server", Exec { detach: true, ..sh("exec sleep 600") }).unwrap();
        let away = move_away(host);
        is_gone(host, wire.call_as("run", append()));
        fs::rename(&away.root, &host.tree.root).unwrap();
        assert_eq!(wire.call(read("before")).unwrap().data, "kept");

        let away = move_away(host);
        host.tree.mkdir("");
        assert!(refused(wire.call_as("run", append()), Code::Busy).message.contains("replaced"));
        assert!(wire.call(kill("server")).unwrap().status.unwrap().ending.unwrap().killed);
        wire.runs_once("run", append());
        assert_eq!((host.tree.read("runs"), away.snapshot().len()), ("run\n".into(), 1));
    });
}

#[test]
fn a_branch_outlasts_its_directory_and_commits_to_the_one_that_has_the_path() {
    each_kind(|host, wire| {
        ["kept", "dropped"].iter().for_each(|name| wire.branch(name));
        let changes = || wire.call(Changes { name: "kept".into(), ..Changes::default() });
        fs::remove_dir_all(&host.tree.root).unwrap();
        is_gone(host, wire.call_in("kept", append()));
        is_gone(host, changes());
        is_gone(host, wire.call_as("commit", commit("kept")));
        wire.call(abort("dropped")).unwrap();

        host.tree.write("which", "second");
        assert_eq!(wire.call_in("kept", read("kept")).unwrap().data, "held");
        let away = move_away(host);
        host.tree.write("which", "third");
        assert_eq!(wire.call_in("kept", read("which")).unwrap().data, "third");
        assert_eq!(changes().unwrap().total, 1);
        wire.runs_once("commit", commit("kept"));
        assert_eq!((host.tree.read("kept"), away.snapshot().len()), ("held".into(), 1));
    });
}

#[test]
fn another_filesystems_directory_with_the_same_inode_is_told_apart() {
    skip_unless!(has_root() && installed("nsenter"));
    const MOUNT: &str = "mount -t tmpfs none work";
    let mut host = Served::unstarted(None);
    let line = format!("cd .. && {MOUNT} && exec \"$@\"");
    host.start_under(host.command("unshare").args(["-m", "sh", "-c", &line, "sh"]));
    let wire = host.with_workspace();
    wire.call(write("old", "")).unwrap();

    let line = format!("cd {} && {MOUNT} && touch work/new", path_str(&host.outside));
    let mut inside = host.outside.command("nsenter");
    inside.args(["-t", &host.pid().to_string(), "-m", "sh", "-c", &line]).run().ok();
    assert_eq!(wire.sh("ls"), "new\n");
}
