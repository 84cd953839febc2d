//! Looking at a workspace leaves its cell and its policy as they are.

use super::*;

fn describe(sandbox: &Sandbox) -> Value {
    sandbox.ctl("--json workspace list").json()["list_workspaces"].take()
}

/// Runs `echo hi` as `j` under a policy, to its end, and gives the workspace as it then is.
fn detach(sandbox: &Sandbox) -> Value {
    let data = sandbox.outside.mkdir("data");
    data.write("file", "text");
    sandbox.ctl(&format!("--allow-read {} run --detach --id j echo hi", data.root.display())).ok();
    let described = describe(sandbox);
    eventually("it has ended", || !sandbox.ctl("ps").ok().contains("echo"));
    described
}

#[test]
fn no_look_restarts_a_cell_or_changes_its_policy() {
    each_user(|sandbox| {
        sandbox.tree.write("a", "text");
        let before = detach(sandbox);
        for look in
            ["ls", "read a", "stat a", "search text", "branch list", "grant list", "ps --all", "wait j"]
        {
            sandbox.ctl(look).ok();
        }
        let mut elsewhere = sandbox.client();
        let output = elsewhere.env("GOPATH", "/other/go").words("output j").output().unwrap();
        assert_eq!(Ran::from(output).ok(), "hi\n");
        assert_eq!(describe(sandbox), before);
        // To act is to bring one's own policy.
        assert_eq!(sandbox.ctl("run cat ../data/file").code, Some(1));
    });
}

#[test]
fn output_that_nobody_has_read_is_not_lost_to_another_policy() {
    each_user(|sandbox| {
        detach(sandbox);
        for words in ["run true", "--hide x ls"] {
            assert_has(sandbox.ctl(words).refused("busy"), &["`execctl output j`"]);
        }
        assert_eq!(sandbox.ctl("output j").ok(), "hi\n");
        sandbox.ctl("run true").ok();
    });
}
