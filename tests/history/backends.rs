//! History in place: turning it on and off, and its recorder on each backend.

use crate::backends::each_backend;
use crate::harness::*;

/// The recorder among a host's children, while it runs.
pub fn recorder_of(host: u32) -> Option<u32> {
    let is_recorder = |pid: &u32| fs::read(format!("/proc/{pid}/comm")).is_ok_and(|it| it == b"recorder\n");
    children(host).into_iter().map(|pid| pid as u32).filter(|pid| is_alive(pid)).find(is_recorder)
}

fn store_of(sandbox: &Sandbox) -> Option<PathBuf> {
    let folders = fs::read_dir(sandbox.state().join("workspaces")).unwrap().flatten();
    folders.map(|it| it.path().join("recorder")).find(|it| it.exists())
}

#[test]
fn a_deleted_checkout_comes_back_on_every_backend() {
    each_backend(|on| {
        on.tree.commit_file("src/a", "tracked\n");
        on.tree.write("untracked", "mine\n");
        let head = on.tree.git_text(&["rev-parse", "HEAD"]);
        on.ctl("--history checkpoint safe").ok();
        // Where mounts protect git's config and hooks, `rm` fails at those.
        on.sh("rm -rf ./* .git; true").ok();
        assert!(!on.tree.has("src") && !on.tree.succeeds("git log"));

        on.ctl("rewind safe").ok();
        assert_eq!([on.tree.read("src/a"), on.tree.read("untracked")], ["tracked\n", "mine\n"]);
        assert_eq!(on.tree.git_text(&["rev-parse", "HEAD"]), head);
        assert_eq!(on.tree.git_text(&["status", "--short"]), "?? untracked\n");
        on.tree.git(&["fsck", "--strict"]);
        let owner = |path| fs::metadata(on.tree.path(path)).unwrap().uid();
        assert_eq!(owner("src/a"), owner(""));
    });
}

#[test]
fn no_command_reaches_the_history_or_its_recorder() {
    each_backend(|on| {
        on.tree.write("a", "kept");
        // The recorder would end with an idle cell.
        let held = on.hold();
        on.ctl("--history checkpoint safe").ok();
        let (store, pid) = (path_str(store_of(on).unwrap()), recorder_of(on.host_pid().unwrap()).unwrap());
        let lines = [
            format!("ls {store}/"),
            format!("touch {store}/planted"),
            format!("chmod 777 {store}"),
            format!("grep -q recorder /proc/{pid}/comm && kill -0 {pid}"),
            format!("grep -q recorder /proc/{pid}/comm && ls /proc/{pid}/root/"),
        ];
        on.all_fail(&[], &lines);

        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        assert_has(&status, &["CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"]);
        finish(held).ok();
    });
}

#[test]
fn a_history_outlasts_a_change_of_backend() {
    each_user(|sandbox| {
        sandbox.tree.write("dir/a", "0");
        sandbox.ctl("--history checkpoint first").ok();
        for (backend, text) in [("landlock", "1"), ("namespaces", "2")] {
            sandbox.ctl_sh(&format!("--backend {backend} run"), &format!("echo {text} > dir/a")).ok();
            sandbox.ctl(&format!("--backend {backend} rewind first")).ok();
            assert_eq!(sandbox.tree.read("dir/a"), "0");
        }
    });
}

#[test]
fn history_is_turned_on_and_off_around_running_commands() {
    each_user(|sandbox| {
        assert_has(sandbox.ctl("history").refused("unsupported"), &["--history"]);
        let running = sandbox.begin("--hide secret run", "echo up; cat");
        sandbox.ctl_sh("--history --id made run", "touch a").ok();
        assert_has(&sandbox.ctl("history").ok(), &["made", "touch a", "A a"]);

        sandbox.ctl("--no-history ls").ok();
        sandbox.ctl("checkpoint").refused("unsupported");
        assert_eq!((store_of(sandbox), recorder_of(sandbox.host_pid().unwrap())), (None, None));
        assert!(!sandbox.ctl("--history history").ok().contains("made"));
        finish(running).ok();
    });
}

#[test]
fn a_models_session_joins_a_workspace_in_use_and_leaves_its_history() {
    each_user(|sandbox| {
        let running = sandbox.begin("--hide secret run", "echo up; cat");
        let (mut model, execd) = (Model::start(sandbox, &[]), sandbox.execd_pid());
        sandbox.ctl("checkpoint before").ok();
        model.write("planted");
        finish(running).ok();
        sandbox.sh("true").ok();
        assert_eq!(sandbox.execd_pid(), execd);
        drop(model);

        sandbox.restart();
        sandbox.ctl("rewind before").ok();
        assert!(!sandbox.tree.has("planted"));
    });
}

#[test]
fn a_named_workspace_keeps_its_history_and_shows_it_while_stopped() {
    each_user(|sandbox| {
        sandbox.outside.write("policy.toml", "history = true");
        sandbox.ctl("workspace create w . --policy ../policy.toml").ok();
        sandbox.ctl_sh("-w w --id made run", "echo text > a").ok();
        sandbox.ctl("-w w checkpoint kept").ok();
        sandbox.ctl("workspace rebuild w --default-policy").ok();
        sandbox.ctl("workspace stop w").ok();
        sandbox.restart();

        assert_has(&sandbox.ctl("-w w history made").ok(), &["+text"]);
        assert_has(
            &sandbox.ctl("workspace show w").ok(),
            &["stopped", "history:         on, ", "checkpoints: 1"],
        );
        sandbox.ctl("-w w rewind --before made").refused("wrong_phase");
        sandbox.ctl("workspace rebuild w --no-history").ok();
        assert_has(&sandbox.ctl("workspace show w").ok(), &["history:         off"]);
    });
}

#[test]
fn a_branchs_history_can_be_read_while_its_workspace_is_stopped() {
    let sandbox = Sandbox::new(None);
    sandbox.ctl("workspace create w .").ok();
    sandbox.ctl("-w w branch create b --pinned").ok();
    sandbox.ctl_sh("-w w --branch b --id made run", "touch a").ok();
    sandbox.ctl("workspace stop w").ok();
    assert_has(&sandbox.ctl("-w w --branch b history").ok(), &["made", "A a"]);
    sandbox.ctl("-w w --branch b rewind --before made").refused("wrong_phase");
    sandbox.ctl("-w w history").refused("unsupported");
}
