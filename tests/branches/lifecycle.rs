//! Making branches, acting in them, and how long they last.

use super::*;

/// Sends requests in one `execctl call`, and gives the replies by id.
fn call(sandbox: &Sandbox, flags: &[&str], requests: &[&str]) -> BTreeMap<String, Value> {
    let replies = sandbox.execctl_with(requests.join("\n"), &[flags, &["call"]].concat()).text();
    let parse = |line| serde_json::from_str::<Value>(line).unwrap();
    replies.lines().map(parse).map(|reply| (reply["id"].as_str().unwrap().into(), reply)).collect()
}

#[test]
fn every_verb_works_in_a_branch_and_the_stages_commit_as_one() {
    each_user(|sandbox| {
        sandbox.tree.write(".gitignore", "target/\n");
        fill(&sandbox.tree, &["edit", "patch", "rm", "mv", "target/built"]);
        sandbox.tree.commit_all();
        let before = sandbox.tree.snapshot();
        let held = |words: &str| sandbox.ctl(&format!("{words} --branch b")).ok();
        assert_eq!(sandbox.ctl("branch create b").ok(), "created b\n");

        sandbox.execctl_with("needle\n", &["--branch", "b", "write", "new"]).ok();
        sandbox
            .execctl_with("--- a/patch\n+++ b/patch\n@@ -1 +1 @@\n-patch\n+x\n", &["--branch", "b", "patch"])
            .ok();
        for words in ["edit edit --old edit --new x", "rm rm", "mv mv moved", "mkdir dir", "stat dir", "sync"]
        {
            held(words);
        }
        assert_eq!(held("read new"), "needle\n");
        assert_has(&held("ls"), &["moved"]);
        assert_has(&held("search needle"), &["new"]);
        assert_has(&held("repo status"), &[" D rm\n", "?? new\n"]);
        assert_has(&sandbox.ctl("--branch b git -- status --short").ok(), &[" M edit\n"]);
        let seen = sandbox.ctl_sh("--branch b run", "pwd; cat target/built").ok();
        assert_eq!(seen, format!("{}\ntarget/built\n", sandbox.tree.root.display()));
        sandbox.ctl("--branch b --id server run --detach sleep 1000").ok();
        assert!(held("ps").contains("server") && !sandbox.ctl("ps").ok().contains("server"));
        held("kill server");

        assert!(sandbox.tree.snapshot() == before);
        assert_eq!(sandbox.changes(), "A dir/\nM edit\nA moved\nD mv\nA new\nM patch\nD rm\n");
        sandbox.ctl("branch commit b").ok();
        assert_eq!(sandbox.tree.sh("cat edit patch moved new"), "x\nx\nmv\nneedle\n");
    });
}

#[test]
fn what_cannot_be_done_in_the_branch_is_refused_and_never_done_in_place() {
    each_user(|sandbox| {
        sandbox.ctl("--branch missing mkdir x").refused("not_found");
        sandbox.ctl("--branch missing run touch x").refused("not_found");
        assert_eq!(sandbox.execctl(&["--branch", "", "mkdir", "x"]).code, Some(2));
        sandbox.ctl("branch create ../x").refused("invalid_request");
        sandbox.ctl("branch create b").ok();
        sandbox.ctl("branch create b").refused("exists");
        for words in
            ["gc", "log", "shutdown", "serve", "workspace list", "branch abort b", "run --atomic touch x"]
        {
            sandbox.ctl(&format!("--branch b {words}")).refused("invalid_request");
        }
        assert_eq!(sandbox.ctl("branch abort b").ok(), "aborted b\n");
        sandbox.ctl("--branch b mkdir x").refused("already_settled");
        assert!(sandbox.tree.snapshot().is_empty());
    });
}

#[test]
fn call_acts_in_the_branch_whichever_way_a_request_names_its_workspace() {
    each_user(|sandbox| {
        sandbox.ctl("workspace create w .").ok();
        sandbox.ctl("branch create b").ok();
        let requests = [
            r#"{"id": "1", "mkdir": {"path": "plain"}}"#,
            r#"{"id": "2", "workspace": "w", "mkdir": {"path": "named"}}"#,
            r#"{"id": "3", "stop": {"name": "w"}}"#,
            r#"{"id": "4", "narrow": {"name": "w"}}"#,
            r#"{"id": "5", "mkdir": {"path": "narrowed"}}"#,
        ];
        assert_eq!(call(sandbox, &["--branch", "b"], &requests)["3"]["error"]["code"], "invalid_request");
        assert_eq!(sandbox.changes(), "A named/\nA narrowed/\nA plain/\n");
        assert!(sandbox.tree.snapshot().is_empty());
    });
}

#[test]
fn a_call_does_not_go_on_in_a_later_branch_of_the_same_name() {
    let sandbox = Sandbox::new(None);
    sandbox.ctl("branch create b").ok();
    let mut calling = sandbox.client().words("--branch b call").converse();
    calling.tell(r#"{"mkdir": {"path": "first"}}"#);
    eventually("the first request is done", || sandbox.ctl("--branch b stat first").code == Some(0));
    sandbox.ctl("branch abort b").ok();
    sandbox.ctl("branch create b").ok();
    calling.tell(r#"{"mkdir": {"path": "late"}}"#);
    assert_has(&finish(calling).text(), &["stale_workspace"]);
    assert_eq!(sandbox.changes(), "");
}

#[test]
fn many_branches_of_one_workspace_are_live_at_once_and_apart() {
    each_user(|sandbox| {
        let names = ["a", "b", "c", "d"];
        let line = |name| format!("touch {name}; echo; cat; ls");
        let running = names.map(|name| sandbox.begin(&format!("run --defer {name}"), &line(name)));
        assert_eq!(sandbox.undecided(), names);
        assert_eq!(running.map(|child| finish(child).ok()), names.map(|name| format!("{name}\n")));
        let commit = |name| sandbox.client().args(["branch", "commit", name]).spawn().unwrap();
        names.map(commit).into_iter().for_each(|child| drop(finish(child).ok()));
        assert_eq!(sandbox.tree.sh("echo *"), "a b c d\n");
    });
}

#[test]
fn gc_takes_what_undo_needs_and_never_an_undecided_branch() {
    each_user(|sandbox| {
        sandbox.stage("touch held");
        sandbox.ctl_sh("run --defer done", "touch landed").ok();
        sandbox.ctl("branch commit done").ok();
        assert_has(&sandbox.ctl("branch list --all").ok(), &["b     open ", "done  committed "]);
        assert_has(&sandbox.ctl("gc").ok(), &["branch done"]);
        sandbox.ctl("branch undo done").refused("not_found");
        assert_eq!(sandbox.changes(), "A held\n");

        // Nor with its workspace, when the directory is away for a while.
        sandbox.restart();
        sandbox.outside.sh("mv work away");
        sandbox.with_execctl(sandbox.outside.mkdir("elsewhere").command("sh").args(["-c", "$0 gc"])).ok();
        sandbox.outside.sh("mv away work");
        assert_eq!(sandbox.changes(), "A held\n");
    });
}

#[test]
fn a_workspace_with_undecided_branches_is_destroyed_only_by_force() {
    each_user(|sandbox| {
        sandbox.ctl("workspace create w .").ok();
        sandbox.stage("touch held");
        sandbox.ctl("workspace destroy w").refused("wrong_phase");
        sandbox.ctl("workspace stop w").ok();
        sandbox.ctl("-w w --branch b run true").refused("wrong_phase");
        assert_eq!(sandbox.ctl("-w w branch changes b").ok(), "A held\n");
        sandbox.ctl("workspace destroy w --force").ok();
        sandbox.ctl("workspace create w .").ok();
        assert!(sandbox.undecided().is_empty() && !sandbox.tree.has("held"));
    });
}

#[test]
fn an_agent_may_work_in_a_branch_and_may_not_decide_it() {
    each_user(|sandbox| {
        sandbox.ctl("workspace create w .").ok();
        let as_agent = |request: &str| {
            let request = format!(r#"{{"id": "{}", {request}}}"#, execd_proto::fresh_id());
            let mut replies = call(sandbox, &[], &[r#"{"id": "", "narrow": {"name": "w"}}"#, &request]);
            replies.retain(|_, reply| reply["narrow"].is_null());
            replies.pop_first().unwrap().1["error"]["code"].as_str().map(String::from)
        };
        assert_eq!(as_agent(r#""create_branch": {"name": "b"}"#), None);
        assert_eq!(as_agent(r#""branch": "b", "mkdir": {"path": "held"}"#), None);
        assert_eq!(as_agent(r#""changes": {"name": "b"}"#), None);
        assert_eq!(as_agent(r#""update_branch": {"name": "b"}"#), None);
        for decision in ["commit", "abort", "undo"] {
            assert_eq!(as_agent(&format!(r#""{decision}": {{"name": "b"}}"#)).unwrap(), "denied");
        }
        assert_eq!(sandbox.changes(), "A held/\n");
    });
}

#[test]
fn where_no_overlay_can_be_had_nothing_runs() {
    let sandbox = Sandbox::new(None);

    skip_unless!(
        sandbox.is_roots() && sandbox.tree.succeeds("unshare --mount true"),
        "needs root and unshare"
    );
    for mount in [
        "mkdir inner && mount -t tmpfs none inner",
        "mkdir ../l ../u ../w && mount -t overlay none -o lowerdir=../l,upperdir=../u,workdir=../w ../home",
    ] {
        let script = format!(
            r#"{mount} && {{ "$0" run --atomic touch ran; code=$?; "$0" branch list; "$0" shutdown; exit $code; }}"#
        );
        let ran =
            sandbox.with_execctl(sandbox.tree.command("unshare").args(["--mount", "sh", "-c", &script]));
        assert_has(ran.refused("unsupported"), &["docs/branches.md"]);
        assert!(ran.stdout.is_empty() && !sandbox.tree.has("ran"));
    }
}
