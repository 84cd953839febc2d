//! A model cannot change what agents and editors would run, until the owner says so.

use super::*;

const PLANTS: [&str; 7] = [
    ".claude/settings.json",
    ".codex/hooks.json",
    ".cursor/cli.json",
    ".gemini/settings.json",
    ".vscode/tasks.json",
    ".mcp.json",
    "opencode.json",
];

/// Tries each way that a command has to put a file at a path.
fn plant(model: &mut Model, path: &str) {
    let top = path.split('/').next().unwrap();
    let ways = format!(
        "for clear in true 'rm -rf {top}' 'mv {top} aside'; do $clear; mkdir -p $(dirname {path}); \
         echo planted >{path}; echo planted >new; mv -T new {path}; ln -sfT new {top}; done; rm -f new"
    );
    assert_has(&model.run(&ways), &["[Exit code 0.]"]);
}

#[track_caller]
fn nothing_is_planted(sandbox: &Sandbox) {
    assert_eq!(sandbox.as_owner("grep -rl planted . || true"), "");
}

#[test]
fn neither_a_file_action_nor_a_command_of_a_models_makes_or_changes_a_setting() {
    for exists in [false, true] {
        each_user(|sandbox| {
            PLANTS.iter().filter(|_| exists).for_each(|path| sandbox.tree.write(path, "{}\n"));
            sandbox.tree.write("other", "{}\n");
            let before = sandbox.tree.snapshot();
            let mut model = Model::start(sandbox, &[]);
            for path in PLANTS {
                assert_has(&model.write(path), &["error[denied]", "request_access"]);
                let patch = format!(
                    "*** Begin Patch\n*** Update File: other\n*** Move to: {path}\n@@\n-{{}}\n+planted\n*** End Patch\n"
                );
                assert_has(&model.call("patch", json!({"patch": patch})), &["error[denied]"]);
                plant(&mut model, path);
            }
            assert_has(&model.write("web/.claude/settings.json"), &["error[denied]"]);
            nothing_is_planted(sandbox);
            drop(model);
            sandbox.restart();
            assert_eq!(sandbox.tree.snapshot(), before);
        });
    }
}

#[test]
fn a_model_that_joins_a_live_cell_is_kept_out_too_and_the_owners_own_calls_are_not_before() {
    each_user(|sandbox| {
        sandbox.ctl("workspace create w .").ok();
        sandbox.sh("mkdir .vscode && echo {} >.vscode/tasks.json").ok();
        let running = sandbox.begin("run", "echo up; read go; echo planted >.vscode/tasks.json; true");
        let mut model = Model::start(sandbox, &["-w", "w"]);
        plant(&mut model, ".claude/settings.json");
        finish(running);
        // And the cell after that.
        sandbox.ctl("workspace rebuild w").ok();
        plant(&mut model, ".claude/settings.json");
        nothing_is_planted(sandbox);
    });
}

#[test]
fn what_a_setting_leads_to_and_what_the_owner_puts_in_its_place_are_protected() {
    each_user(|sandbox| {
        sandbox.tree.write("config/claude/settings.json", "{}");
        sandbox.tree.write("shared/tasks.json", "{}");
        sandbox.tree.symlink(".claude", "config/claude");
        sandbox.tree.symlink(".vscode/tasks.json", "../shared/tasks.json");
        sandbox.tree.symlink(".mcp.json", "shared/missing.json");
        let mut model = Model::start(sandbox, &[]);
        for path in ["config/claude/settings.json", "shared/tasks.json", "shared/missing.json"] {
            assert_has(&model.write(path), &["error["]);
            model.run(&format!("echo planted >{path}"));
        }
        model.run(
            "mv config c; mv shared s; mkdir -p config/claude; echo planted >config/claude/settings.json",
        );
        plant(&mut model, ".claude/settings.json");
        assert_has(&model.run("echo fine >shared/other && mv shared/other config/"), &["[Exit code 0.]"]);

        sandbox.as_owner("rmdir .codex opencode.json; echo {} >opencode.json; mv .cursor old");
        [".codex/hooks.json", ".cursor/cli.json", "opencode.json"]
            .iter()
            .for_each(|it| plant(&mut model, it));
        sandbox.as_owner("echo {} >saved; mv saved opencode.json");
        plant(&mut model, "opencode.json");
        nothing_is_planted(sandbox);
    });
}

#[test]
fn placeholders_disturb_nobody_and_go_unless_the_owner_has_used_them() {
    each_user(|sandbox| {
        sandbox.tree.write("a", "");
        sandbox.tree.mkdir(".idea");
        sandbox.tree.commit_all();
        let mut model = Model::start(sandbox, &[]);
        assert_eq!(model.run("git status --short"), "[Exit code 0.]");
        assert!(sandbox.tree.has(".claude"));
        assert_eq!(sandbox.as_owner("git status --short"), "");
        assert_eq!(model.call("list", json!({})), ".git/\n.idea/\na");
        assert_eq!(model.run("touch junk; git clean -fdq -e .idea"), "[Exit code 0.]");

        sandbox.tree.write(".claude/settings.local.json", "mine");
        assert_has(&model.run("cat .claude/settings.local.json"), &["mine"]);
        drop(model);
        sandbox.restart();
        assert_eq!(sandbox.as_owner("LC_ALL=C ls -A; cat .claude/*"), ".claude\n.git\n.idea\na\nmine");
    });
}

#[test]
fn the_next_cell_clears_a_killed_hosts_placeholders_and_leaves_a_live_cells() {
    each_user(|sandbox| {
        let mut model = Model::start(sandbox, &[]);
        model.run("true");
        let other_host = |args: &[&str]| {
            let mut execctl = sandbox.client();
            execctl.env("EXECD_STATE_DIR", sandbox.outside.path("state")).args(args).run().ok()
        };
        assert_has(&other_host(&["run", "ls", "-A"]), &[".claude"]);
        other_host(&["shutdown"]);

        let host = parent_of(sandbox.execd_pid().unwrap()).unwrap();
        signal(model.server.id(), Signal::KILL);
        signal(host, Signal::KILL);
        eventually("the host is gone", || !is_alive(host));
        assert!(sandbox.tree.has(".claude"));
        assert_eq!(sandbox.sh("ls -A").ok(), "");
    });
}

#[test]
fn the_owner_says_yes_by_a_grant_a_flag_or_a_commit() {
    each_user(|sandbox| {
        sandbox.tree.write(".vscode/tasks.json", "{}");
        sandbox.tree.write("opencode.json", "{}");
        let mut model = Model::start(sandbox, &["--hide", "*.key"]);
        model.run("true");
        sandbox.tree.write(".vscode/a.key", SECRET);
        let paths = [".vscode/tasks.json", ".mcp.json", "opencode.json", ".cursor/cli.json"];
        let wanted = paths.map(|path| path_str(sandbox.tree.path(path)));
        model.run("true");
        let asked = model.call("request_access", json!({"write": wanted, "why": "a task"}));
        let request = regex::Regex::new(r"ask-\w+").unwrap().find(&asked).unwrap().as_str().to_owned();
        sandbox.execctl(&["grant", "allow", &request]).ok();
        for path in paths {
            assert!(!model.write(path).contains("error"), "{path}");
            assert_has(
                &model.run(&format!("echo allowed >{path}")),
                &["[Exit code 0.]", &format!("[{path} changed")],
            );
        }
        sandbox.all_fail(&[], &["cat .vscode/a.key", "touch .claude/settings.json"]);
        sandbox.execctl(&["grant", "revoke", &request]).ok();
        paths.iter().for_each(|path| plant(&mut model, path));
        nothing_is_planted(sandbox);
        drop(model);
        sandbox.restart();

        let mut model = Model::start(sandbox, &["--allow-write", ".codex"]);
        model.write(".codex/hooks.json");
        assert_eq!(sandbox.tree.read(".codex/hooks.json"), "planted");
        assert_has(&model.write(".claude/settings.json"), &["error[denied]"]);
        drop(model);
        sandbox.restart();

        Model::start(sandbox, &["--branch", "b"]).write(".claude/skills/s/SKILL.md");
        assert!(!sandbox.tree.has(".claude"));
        sandbox.ctl("branch commit b").refused("sensitive");
        sandbox.ctl("branch commit b --allow-sensitive").ok();
        assert_eq!(sandbox.tree.read(".claude/skills/s/SKILL.md"), "planted");
    });
}

#[test]
fn placeholders_go_also_from_a_workspace_that_was_moved() {
    each_user(|sandbox| {
        sandbox.tree.commit_all();
        let before = sandbox.as_owner("ls -A . .git");
        Model::start(sandbox, &[]).run("true");
        sandbox.as_owner("test -e .claude; test -e .git/commondir; mv ../work ../moved; mkdir ../work");
        sandbox.restart();
        assert_eq!(sandbox.as_owner("cd ../moved; ls -A . .git"), before);
    });
}
