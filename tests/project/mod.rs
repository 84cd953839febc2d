//! Which directory is the workspace, for a user who names none.

mod paths;
mod shared;
mod shell;

use crate::harness::*;

/// A repository with `top` and `web/page`.
fn project(sandbox: &Sandbox) {
    sandbox.tree.write("top", "above\n");
    sandbox.tree.write("web/page", "below\n");
    sandbox.tree.commit_all();
}

/// execctl, started in a directory.
struct At<'a>(&'a Sandbox, PathBuf);

fn at<'a>(sandbox: &'a Sandbox, directory: &str) -> At<'a> {
    At(sandbox, sandbox.tree.path(directory))
}

impl Execctl for At<'_> {
    fn client(&self) -> Command {
        let mut command = self.0.client();
        command.current_dir(&self.1).env("PWD", &self.1);
        command
    }
}

impl At<'_> {
    #[track_caller]
    fn workspace(&self) -> PathBuf {
        self.ctl("workspace show --json").json()["show"]["directory"].as_str().unwrap().into()
    }
}

#[test]
fn a_subdirectory_has_the_whole_repository_and_commands_start_in_it() {
    each_user(|sandbox| {
        project(sandbox);
        let web = at(sandbox, "web");
        sandbox.tree.write("top", "changed\n");
        let wanted = format!("{}\nchanged\n M ../top\n", web.1.display());
        assert_eq!(web.sh("pwd; cat ../top; git status --short").ok(), wanted);
        assert_eq!(web.ctl("git -- status --short").ok(), " M ../top\n");
        assert_eq!(web.ctl("run --cwd .. -- cat top").ok(), "changed\n");
        web.ctl_sh("run --atomic", "echo held >made").ok();
        assert_eq!(sandbox.tree.read("web/made"), "held\n");

        sandbox.ctl("branch create b").ok();
        assert_has(&web.ctl("branch list").ok(), &["b "]);
        assert_eq!(web.ctl("--branch b run -- cat page ../top").ok(), "below\nchanged\n");
        assert_eq!(sandbox.ctl("workspace list").ok().lines().count(), 1);

        web.all_fail(&["-C", "."], &["cat ../top", "git status"]);
    });
}

#[test]
fn a_named_workspace_above_keeps_its_policy_whatever_a_command_plants() {
    each_user(|sandbox| {
        sandbox.tree.write("web/.env", SECRET);
        sandbox.ctl("workspace create api . --hide .env").ok();
        let web = at(sandbox, "web");
        web.all_fail(&[], &["cat .env"]);
        web.sh("git init -q .").ok();
        web.all_fail(&[], &["cat .env"]);
        web.ctl("read .env").refused("denied");
        web.ctl("--allow-net all run -- true").refused("conflict");
    });
}

#[test]
fn the_home_is_never_the_project() {
    each_user(|sandbox| {
        sandbox.as_owner("git init -q ~; git init -q ..; mkdir -p ~/plain/sub; echo secret >~/canary");
        let plain = At(sandbox, sandbox.home.path("plain/sub"));
        assert_eq!(plain.workspace(), plain.1);
        plain.all_fail(&[], &["cat ../../canary"]);
        assert_eq!(at(sandbox, "").workspace(), sandbox.tree.root);
        for directory in [&sandbox.home.root, &sandbox.outside.root] {
            assert_has(At(sandbox, directory.clone()).sh("true").refused("denied"), &["your home", "-C"]);
        }
    });
}

#[test]
fn a_command_cannot_widen_the_next_cell() {
    each_user(|sandbox| {
        project(sandbox);
        sandbox.as_owner("git init -q inner; mkdir inner/sub");
        let (inner, sub) = (at(sandbox, "inner"), at(sandbox, "inner/sub"));
        let plant = format!("git config core.worktree {}", sandbox.tree.root.display());
        inner.sh_with(&["--allow-git-config"], &plant).ok();
        sub.all_fail(&[], &["cat ../../top"]);
        sandbox.as_owner("rm -rf inner/.git");
        sandbox.restart();
        for place in [&inner, &sub] {
            assert_eq!(place.workspace(), inner.1);
        }

        let name = inner.ctl("workspace show --json").json()["show"]["name"].as_str().unwrap().to_owned();
        inner.execctl(&["workspace", "destroy", &name]).ok();
        assert_eq!(sub.workspace(), sandbox.tree.root);
    });
}

#[test]
fn another_users_git_directory_makes_no_project() {
    skip_unless!(has_root());
    let sandbox = Sandbox::new(Some(ORDINARY));
    project(&sandbox);
    let web = at(&sandbox, "web");
    for path in ["", ".git"] {
        chown(sandbox.tree.path(path), Some(ORDINARY + 1), None).unwrap();
        assert_eq!(web.workspace(), web.1);
        chown(sandbox.tree.path(path), Some(ORDINARY), None).unwrap();
    }
    assert_eq!(web.workspace(), sandbox.tree.root);
}

#[test]
fn an_id_that_ran_in_the_subdirectorys_own_workspace_does_not_run_again() {
    each_user(|sandbox| {
        project(sandbox);
        let (web, line) = (at(sandbox, "web"), "echo x >>count; echo done");
        let request = json!({ "id": "raw", "exec": { "shell": line } }).to_string();
        web.ctl_sh("-C . --id once run", line).ok();
        web.execctl_with(&request, &["-C", ".", "call"]).ok();
        sandbox.restart();

        assert_eq!(web.ctl_sh("--id once run", line).ok(), "done\n");
        web.ctl_sh("--id once run", "true").refused("id_conflict");
        assert_eq!(web.execctl_with(&request, &["call"]).json()["replayed"], true);
        assert_eq!(sandbox.tree.read("web/count"), "x\nx\n");
        assert_eq!(web.ctl("--id other run -- cat ../top").ok(), "above\n");
    });
}

#[test]
fn a_path_through_a_symlink_works_in_commands_too() {
    each_user(|sandbox| {
        project(sandbox);
        for (tree, name) in [(&sandbox.outside, "link"), (&sandbox.home, "src/link")] {
            tree.mkdir("src");
            tree.symlink(name, &sandbox.tree.root);
            let link = tree.path(name);
            let (spelled, line) = (link.to_str().unwrap(), format!("cd {} && cat top", link.display()));
            assert_eq!(sandbox.sh_with(&["-C", spelled], &line).ok(), "above\n");
            sandbox.restart();
            let web = At(sandbox, link.join("web"));
            assert_eq!(web.sh(&line).ok(), "above\n");
            assert_eq!(web.execctl(&["read", &format!("{spelled}/top")]).ok(), "above\n");
            let held = web.ctl_sh("run --dry-run --json", &line).json();
            assert_eq!(held["exec"]["ending"]["exit_code"], 0);
            assert_eq!(held["exec"]["changes"]["handed_on"], Value::Null);
        }
        let link = sandbox.outside.path("link");
        sandbox.execctl(&["workspace", "create", "api", link.to_str().unwrap()]).ok();
        sandbox.ctl("workspace rebuild api").ok();
        assert_eq!(sandbox.sh(&format!("cat {}/top", link.display())).ok(), "above\n");
    });
}
