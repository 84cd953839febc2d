//! What the mounts of a branch's cell show of git, and make of a shared group.

use super::*;

const B: &[&str] = &["--branch", "b"];
const GROUP: u32 = 61_299;

/// Runs a shell line, in which `$0` is execctl, as an ordinary user who is also in [`GROUP`].
fn as_member(sandbox: &Sandbox, line: &str) -> Ran {
    let mut shell = Tree { owner: None, ..sandbox.tree.clone() }.command("setpriv");
    shell.words(&format!("--reuid {ORDINARY} --regid {ORDINARY} --groups {GROUP} sh -ec"));
    sandbox.with_execctl(shell.arg(line))
}

#[test]
fn a_run_is_not_held_on_a_shared_groups_files_and_says_what_works() {
    skip_unless!(is_root() && installed("setpriv"));
    let sandbox = Sandbox::new(Some(ORDINARY));
    sandbox.tree.write_each(&["a", "stray", "src/b"], "old\n");
    let append = r#""$0" run --atomic -- sh -c 'echo new | tee -a a >> src/b'"#;
    as_member(&sandbox, &format!("chgrp {GROUP} stray; {append}")).ok();
    let ran = as_member(&sandbox, &format!("chgrp -R {GROUP} .; {append}"));
    assert_has(ran.refused("unsupported"), &[&GROUP.to_string(), "--defer"]);
    assert_eq!(sandbox.tree.read("a"), "old\nnew\n");
}

#[test]
fn a_running_branch_gets_the_owners_new_git_config_and_cannot_write_it() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("a", "");
        sandbox.ctl("branch create b").ok();
        let server = sandbox.begin("--branch b run", "echo up; cat");
        for url in ["https://example.com/1", "https://me:canary@example.com/2", "https://example.com/3"] {
            sandbox.as_owner(&format!("git config remote.origin.url {url}"));
            assert_eq!(
                sandbox.sh_with(B, "git remote get-url origin").ok().trim(),
                url.replace("me:canary@", "")
            );
            sandbox.all_fail(B, &["echo >> .git/config", "grep -r canary .git"]);
        }
        finish(server).ok();
    });
}

#[test]
fn a_branch_cannot_rename_a_submodules_login_out_from_under_its_cover() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("a", "");
        sandbox.as_owner("git init -q --bare .git/modules/m");
        sandbox.as_owner("git config -f .git/modules/m/config remote.o.url https://me:canary@example.com/");
        sandbox.ctl("branch create b").ok();
        sandbox.sh_with(B, "mv .git/modules out; true").ok();
        sandbox.restart();
        sandbox.all_fail(B, &["grep -r canary ."]);
    });
}

#[test]
fn a_named_branch_works_on_a_shared_groups_files() {
    skip_unless!(is_root() && installed("setpriv"));
    let sandbox = Sandbox::new(Some(ORDINARY));
    sandbox.tree.write(".gitignore", "node_modules\n");
    sandbox.tree.commit_file("src/a", "old\n");
    (0..3000).for_each(|n| sandbox.tree.write(format!("node_modules/p/{n}"), "old\n"));
    let line = format!(
        r#"chgrp -R {GROUP} .; find . -type d -exec chmod g+s {{}} +; "$0" branch create b
        "$0" --branch b run -- sh -ec 'echo new | tee -a src/a >> node_modules/p/1; git commit -qam new'
        "$0" branch commit b"#
    );
    as_member(&sandbox, &line).ok();
    assert_eq!(sandbox.tree.sh("git show HEAD:src/a; cat src/a node_modules/p/1"), "old\nnew\n".repeat(3));
    assert_eq!(sandbox.tree.sh("stat -c %g src/a"), format!("{GROUP}\n"));
}

#[test]
fn a_pinned_branch_keeps_its_git_config_without_its_logins() {
    for linked in [false, true] {
        each_user(|sandbox| {
            let main = if linked { sandbox.outside.mkdir("main") } else { sandbox.tree.clone() };
            main.commit_file("a", "");
            if linked {
                main.git(&["worktree", "add", "-q", "../work"]);
            }
            let set_url = |url| main.git(&["config", "remote.origin.url", url]);
            set_url("https://me:canary@example.com/old");
            main.sh("git init -q --bare .git/modules/m; cp .git/config .git/modules/m");
            sandbox.ctl("branch create b --pinned").ok();
            let check = || {
                assert_eq!(sandbox.sh_with(B, "git remote get-url origin").ok(), "https://example.com/old\n");
                let lines = [
                    "grep -r canary .",
                    "grep -r --exclude=*.sample later .",
                    "echo >> config",
                    "touch hooks/pre-commit",
                ];
                sandbox
                    .all_fail(B, &lines.map(|line| format!("cd {} && {line}", main.path(".git").display())));
            };
            let server = sandbox.begin("--branch b run", "echo up; cat");
            set_url("https://me:canary@example.com/later");
            main.write(".git/hooks/post-merge", "later");
            check();
            finish(server).ok();

            set_url("https://example.com/later");
            main.sh("rm -r .git/modules");
            sandbox.restart();
            check();
        });
    }
}
