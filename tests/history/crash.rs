//! kill -9 of a recorder, a committer and the host.

use super::backends::recorder_of;
use super::once::{checkpoint, rewind, steps, with_history};
use crate::branches::rig::Host;
use crate::harness::*;

const CHANGE: &str = "echo new > a; mv dir moved";

fn kill_and_wait(pid: u32) {
    signal(pid, Signal::KILL);
    eventually("it is gone", || !is_alive(pid));
}

#[test]
fn a_recorder_that_dies_takes_no_command_with_it() {
    each_host(|host| {
        let (wire, other) = (with_history(host), host.connect().to("w"));
        wire.call(checkpoint("empty")).unwrap();
        wire.send("long", Exec { keep_stdin: true, ..sh("touch early; read line; touch late") });
        eventually("it has begun", || host.tree.has("early"));
        kill_and_wait(recorder_of(host.pid()).unwrap());

        other.call(Input { command: "long".into(), data: "\n".into(), ..Input::default() }).unwrap();
        assert_eq!(how(&wire.answer::<Exec>("long").unwrap().result), How::ExitCode(0));
        wire.call(rewind("empty")).unwrap();
        assert!(host.tree.snapshot().is_empty());
    });
}

#[test]
fn without_a_recorder_nothing_runs_but_a_kill() {
    let host = Served::new();
    let wire = with_history(&host);
    wire.call_as("server", Exec { detach: true, ..sh("sleep 600") }).unwrap();
    let store = host.folders()[0].join("recorder");
    fs::rename(&store, store.with_extension("away")).unwrap();
    fs::write(&store, "no directory").unwrap();
    kill_and_wait(recorder_of(host.pid()).unwrap());

    refused(wire.call_as("touch", sh("touch a")), Code::Io);
    assert!(!host.tree.has("a"));
    wire.call(kill("server")).unwrap();
    fs::remove_file(&store).unwrap();
    assert!(!wire.call_as("touch", sh("touch a")).unwrap().replayed);
}

#[test]
fn a_recorder_that_stands_still_holds_up_no_reply_no_kill_and_no_other_workspace() {
    let host = Served::new();
    let (wire, other) = (with_history(&host), host.connect().to("w"));
    wire.send("long", sh("touch begun; sleep 600"));
    eventually("it has begun", || host.tree.has("begun"));
    let recorder = recorder_of(host.pid()).unwrap();
    freeze(recorder);
    other.call(kill("long")).unwrap();
    wire.answer::<Exec>("long").unwrap();

    wire.send("waits", sh("touch a"));
    host.neighbour("other").sh("true");
    assert!(!host.tree.has("a"));
    signal(recorder, Signal::CONT);
    wire.answer::<Exec>("waits").unwrap();
    assert_eq!(steps(&wire).pop().unwrap().id, "waits");
}

#[test]
fn a_host_killed_in_a_capture_or_checkpoint_loses_no_checkpoint_and_no_change() {
    each_host(|host| {
        with_history(host).call(checkpoint("empty")).unwrap();
        let wire = host.connect().to("w");
        wire.send("long", sh("echo text > a; touch begun; sleep 600"));
        eventually("it has begun", || host.tree.has("begun"));
        wire.call(checkpoint("answered")).unwrap();
        wire.sh("seq 300 | split -l 1");
        wire.send("unanswered", checkpoint("unanswered"));
        host.kill_and_start();

        let (wire, all) = (host.connect().to("w"), host.tree.snapshot());
        wire.call_as("back", rewind("answered")).unwrap();
        assert_eq!((host.tree.snapshot().len(), &*host.tree.read("a")), (2, "text\n"));
        wire.call(rewind("empty")).unwrap();
        assert!(host.tree.snapshot().is_empty());
        wire.call(Rewind { before: true, ..rewind("back") }).unwrap();
        assert_eq!(host.tree.snapshot(), all);
    });
}

/// A workspace under a traced host, or a branch of it, that has the checkpoints `old` and `new`.
struct Scene<'a> {
    sandbox: &'a Sandbox,
    flags: &'a str,
}

impl<'a> Scene<'a> {
    const OLD: &'static str = "./a:old\n./dir/b:old\n";
    const NEW: &'static str = "./a:new\n./moved/b:old\n";

    fn new(sandbox: &'a Sandbox, in_branch: bool) -> Self {
        sandbox.tree.write_each(&["a", "dir/b"], "old\n");
        sandbox.ctl("workspace create w .").ok();
        sandbox.ctl(if in_branch { "-w w branch create b" } else { "-w w --history ls" }).ok();
        let scene = Self { sandbox, flags: if in_branch { "-w w --branch b" } else { "-w w" } };
        scene.ctl("checkpoint old").ok();
        scene.sh(CHANGE);
        scene.ctl("checkpoint new").ok();
        scene
    }

    fn ctl(&self, words: &str) -> Ran {
        self.sandbox.ctl(&format!("{} {words}", self.flags))
    }

    #[track_caller]
    fn sh(&self, line: &str) -> String {
        self.sandbox.ctl_sh(&format!("{} run", self.flags), line).ok()
    }

    /// The tree, as the next command finds it.
    #[track_caller]
    fn seen(&self) -> String {
        self.sh("grep -r '' . | LC_ALL=C sort")
    }

    /// Does `work` with a kill at each system call in turn, each time followed by `check`, until it gets through.
    fn with_each_kill<T>(&self, work: impl Fn(usize) -> T, check: impl Fn(usize, T)) {
        let outside = &self.sandbox.outside;
        for at in 1.. {
            // A listing waits for the captures before it.
            self.ctl("history").ok();
            outside.write("fuse", vec![b'='; at]);
            let done = work(at);
            let killed = outside.read("fuse").is_empty();
            outside.write("fuse", "");
            check(at, done);
            if !killed {
                return assert!(at > 1, "nothing was killed");
            }
        }
    }
}

fn a_rewind_killed_at_any_system_call(in_branch: bool) {
    let sandbox = &Sandbox::new(None);
    let Some(_host) = Host::traced(sandbox) else { return };
    let scene = Scene::new(sandbox, in_branch);
    let back = |at| scene.ctl(&format!("--json --id back-{at} rewind old"));
    scene.with_each_kill(back, |at, ran| {
        let lands = ran.code == Some(0);
        assert_eq!(scene.seen(), if lands { Scene::OLD } else { Scene::NEW }, "killed at {at}: {ran:?}");
        let again = back(at);
        again.ok();
        assert_eq!((again.json()["replayed"] == true, &*scene.seen()), (lands, Scene::OLD), "killed at {at}");
        scene.ctl("rewind new").ok();
        assert_eq!(scene.seen(), Scene::NEW, "killed at {at}");
    });
}

/// The first kills hit the capture of the owner's or the branch's last change, and the later ones the checkpoint.
fn a_checkpoint_killed_at_any_system_call(in_branch: bool) {
    let sandbox = &Sandbox::new(None);
    let Some(_host) = Host::traced(sandbox) else { return };
    let scene = Scene::new(sandbox, in_branch);
    let change_and_name = |at| {
        scene.sandbox.ctl_sh(&format!("{} run", scene.flags), &format!("echo {at} > a"));
        scene.ctl(&format!("checkpoint at-{at}"))
    };
    scene.with_each_kill(change_and_name, |at, named| {
        let then = scene.seen();
        scene.ctl("rewind old").ok();
        assert_eq!(scene.seen(), Scene::OLD, "killed at {at}");
        if named.code == Some(0) {
            scene.ctl(&format!("rewind at-{at}")).ok();
            assert_eq!(scene.seen(), then, "killed at {at}");
        }
        scene.ctl("rewind new").ok();
    });
}

test_table! { a_rewind_killed_at_any_system_call;
    a_recorder_killed_in_a_rewind_leaves_the_tree_before_or_after: false,
    a_committer_killed_in_a_rewind_leaves_the_tree_before_or_after: true,
}

test_table! { a_checkpoint_killed_at_any_system_call;
    a_recorder_killed_in_a_capture_or_checkpoint_loses_no_checkpoint: false,
    a_committer_killed_in_a_capture_or_checkpoint_loses_no_checkpoint: true,
}

#[test]
fn a_host_killed_in_a_rewind_is_followed_by_one_that_puts_it_right_before_any_command() {
    for in_branch in [false, true] {
        let sandbox = &Sandbox::new(None);
        let Some(mut host) = Host::traced(sandbox) else { return };
        let scene = Scene::new(sandbox, in_branch);
        sandbox.outside.write("hold", "");
        let mut caller = sandbox.spawn(&format!("{} --id back rewind old", scene.flags));
        eventually("it is about to rename", || sandbox.outside.read("hold") == "held");
        caller.end();
        // The tracer takes all that it traces with it.
        signal(host.process.id(), Signal::KILL);
        host.process.wait().unwrap();
        sandbox.tree.write("mine", "");

        let seen = scene.seen();
        let again = scene.ctl("--json --id back rewind old");
        again.ok();
        assert_eq!(seen, if again.json()["replayed"] == true { Scene::OLD } else { Scene::NEW });
        assert_eq!(scene.seen(), Scene::OLD);
        assert!(sandbox.tree.has("mine"), "the owner's file was taken for the first attempt's");
        scene.ctl("rewind new").ok();
        assert_eq!(scene.seen(), Scene::NEW);
    }
}

#[test]
fn what_the_owner_saves_after_a_crash_is_not_the_work_of_the_command_that_was_cut_off() {
    let mut host = Served::new();
    let wire = with_history(&host);
    wire.call(checkpoint("empty")).unwrap();
    let [log, probe] = [host.folders()[0].join("recorder/history/log"), host.outside.path("probe")];
    let time_of = |path: &Path| path.metadata().unwrap().modified().unwrap();
    let outlast = |since| {
        eventually("more than two heartbeats have passed", || {
            fs::write(&probe, "now").unwrap();
            time_of(&probe) > since + Duration::from_millis(2100)
        })
    };
    wire.send("long", sh("touch early; until [ -e go ]; do sleep 0.05; done; mv go late; sleep 600"));
    eventually("it has begun", || host.tree.has("early"));
    outlast(time_of(&host.tree.path("early")));
    host.tree.write("go", "");
    eventually("it has gone on", || host.tree.has("late"));
    eventually("the recorder lives", || time_of(&log) > time_of(&probe));
    host.kill();
    outlast(time_of(&log));
    host.tree.write("mine", "the owner's");
    host.start();
    host.connect().to("w").call(rewind("empty")).unwrap();
    assert_eq!(host.tree.sh("ls"), "mine\n");
}
