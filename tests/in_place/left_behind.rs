//! A command's result names the protected paths that its git could not change.

use super::*;

/// On `main`, with a branch `other` in which `DIR/a` differs, `DIR/gone` is gone and `DIR/new` is new.
fn two_commits(sandbox: &Sandbox, dir: &str) {
    ["a", "gone", "same"].iter().for_each(|name| sandbox.tree.write(format!("{dir}/{name}"), "1\n"));
    sandbox.tree.commit_file("src", "1\n");
    let change = format!("echo 2 | tee src {dir}/a {dir}/new; rm {dir}/gone");
    sandbox.as_owner(&format!(
        "git switch -qc other; {change}; git add -A; git commit -qm 2; git switch -q main"
    ));
}

#[test]
fn a_result_names_what_git_left_behind_and_why() {
    each_user(|sandbox| {
        two_commits(sandbox, "ci");
        let flags = ["--read-only", "ci"];
        let said = sandbox.execctl(&[&flags[..], &["git", "--", "switch", "other"]].concat()).stderr;
        assert_has(&said, &["ci/a was left behind", "the policy makes it read-only"]);
        for (line, left) in [
            ("git switch other 2>/dev/null", "ci/a ci/gone ci/new"),
            ("git checkout other -- ci/a", "ci/a"),
            ("git pull . other", "ci/a ci/gone ci/new"),
            ("git status; git reset --hard other", "ci/a ci/gone ci/new"),
            ("echo 3 >src; git commit -am 3; git status; git stash", ""),
        ] {
            sandbox.as_owner("git switch -qf main; git reset -q --hard other~; git clean -fdq");
            assert_eq!(noted(sandbox, &flags, "left_behind", line), left, "{line}");
        }
        sandbox.tree.write("ci/a", "the owner's\n");
        assert_eq!(noted(sandbox, &flags, "left_behind", "git stash"), "ci/a");
        assert_eq!(noted(sandbox, &flags, "left_behind", "git commit -am owners"), "");
    });
}

#[test]
fn so_it_does_for_hidden_paths_for_settings_and_in_a_branch() {
    each_user(|sandbox| {
        two_commits(sandbox, ".vscode");
        let said = Model::start(sandbox, &[]).call("git", json!({"args": ["switch", "other"]}));
        assert_has(&said, &["[.vscode/a was left behind", "read-only for a model"]);
        sandbox.restart();
        let back = "git switch -qf main; git clean -fdq";
        sandbox.as_owner(back);
        let said = sandbox.sh_with(&["--hide", "a"], "git switch -f other").stderr;
        assert_has(&said, &[".vscode/a was left behind", "the policy hides it"]);
        sandbox.as_owner(back);
        let said = sandbox.ctl("--read-only .vscode run --dry-run git switch other").stderr;
        assert_has(&said, &[".vscode/a was left behind"]);
    });
}
