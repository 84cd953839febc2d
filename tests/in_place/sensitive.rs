//! A command's result names the sensitive paths that it changed.

use super::*;

#[test]
fn a_result_names_each_sensitive_path_that_changed_and_no_other() {
    each_user(|sandbox| {
        sandbox.tree.write(".envrc", "old");
        sandbox.tree.write("deep/er/file", "");
        sandbox.tree.commit_file("tools/run", "");
        sandbox.tree.symlink(".nvim.lua", "tools/run");
        sandbox.ctl("workspace create w .").ok();
        for (line, named) in [
            ("cat .envrc; echo x >a; git add a; git commit -qm a; touch deep", ""),
            ("echo new >.envrc", ".envrc"),
            ("ln .envrc alias; echo more >>alias; rm alias", ".envrc"),
            ("mkdir .husky; touch .husky/pre-commit", ".husky/pre-commit"),
            ("chmod +x .husky/pre-commit", ".husky/pre-commit"),
            ("git init -q deep/er", "deep/er/.git"),
            ("git -C deep/er config core.pager x", "deep/er/.git/config"),
            ("mkdir -p /tmp/n/.claude; touch /tmp/n/.claude/s; mv /tmp/n n", "n/.claude/s"),
            ("mv n m", "m/.claude/s"),
            ("touch m/.claude/t lefthook.toml", "lefthook.toml m/.claude/t"),
            ("echo x >tools/run", "tools/run"),
            ("mkdir shut; touch shut/.envrc; chmod 100 shut", "shut"),
            ("chmod 700 shut", "shut/.envrc"),
            ("git init -q gone; rm -rf gone .envrc", ""),
            ("mkdir -p node_modules/p/.vscode; touch node_modules/p/.vscode/tasks.json", ""),
            // More events than the kernel keeps.
            ("cd deep; seq 9000 | xargs touch; touch .envrc", "deep/.envrc"),
        ] {
            assert_eq!(noted(sandbox, &[], "sensitive", line), named, "{line}");
        }
        sandbox.tree.write(".envrc", "the owner's");
        assert_eq!(noted(sandbox, &[], "sensitive", "true"), "");
        assert_eq!(noted(sandbox, &[], "sensitive", "touch .envrc"), ".envrc");
    });
}

#[test]
fn the_caller_is_told_however_it_follows_the_command() {
    each_user(|sandbox| {
        let said = [".envrc changed", "a shell may run it"];
        assert_has(&sandbox.sh("echo 1 >.envrc").stderr, &said);
        sandbox.ctl_sh("run --detach --id d", "echo 22 >.envrc").ok();
        assert_has(&sandbox.ctl("wait d").stderr, &said);
        assert_has(&sandbox.ctl("attach d").stderr, &said);
        assert_has(&Model::start(sandbox, &[]).run("echo 333 >.envrc"), &said);

        // What a command left running does is told with the next.
        sandbox.as_owner("mkfifo go");
        sandbox.sh("(read go <go; echo 4444 >.envrc; touch done) >/dev/null 2>&1 &").ok();
        sandbox.as_owner("echo >go");
        eventually("it has written", || sandbox.tree.has("done"));
        assert_has(&sandbox.sh("true").stderr, &said);
    });
}

#[test]
fn paths_that_do_not_fit_an_ending_are_counted() {
    let sandbox = Sandbox::new(None);
    let reply =
        sandbox.sh_with(&["--json"], "mkdir .husky; cd .husky; seq 1000 | xargs touch ../.envrc").json();
    let ending = &reply["exec"]["ending"];
    let listed = ending["sensitive"].as_array().unwrap();
    let bytes: usize =
        listed.iter().flat_map(|it| [&it["path"], &it["why"]]).map(|it| it.as_str().unwrap().len()).sum();
    assert!((8192 - 64..=8192).contains(&bytes), "{bytes}");
    assert_eq!(listed[0]["path"], ".envrc");
    assert_eq!(listed.len() as u64 + ending["more_paths"].as_u64().unwrap(), 1001);
}
