//! The keys that git may write in a protected config with no flag, and those that it may not.

use super::*;

const B: &[&str] = &["--branch", "b"];
const LOGIN: &str = "https://me:canary@example.com/it";
/// Sends `https://example.com/NAME` to `.git/servers/NAME`, for one command.
const SERVED: &str = "export GIT_CONFIG_COUNT=2 GIT_CONFIG_KEY_0=\"url.$PWD/.git/servers/.insteadOf\" \
    GIT_CONFIG_VALUE_0=https://example.com/ GIT_CONFIG_KEY_1=protocol.file.allow GIT_CONFIG_VALUE_1=always";

/// A repository whose `origin` has the branches `main` and `theirs`.
fn clone(sandbox: &Sandbox, url: &str) {
    sandbox.tree.write_each(&["in/a", "out/b"], "");
    sandbox.tree.commit_file("file", "old\n");
    sandbox.as_owner(&format!(
        "git clone -q --bare . .git/servers/it; git -C .git/servers/it branch theirs
        git remote add origin https://example.com/it; {SERVED}; git fetch -q; git remote set-url origin {url}
        printf '# mine\n[branch \"main\"] ; too\n\tdescription = \"a # b\"\n' >> .git/config"
    ));
}

/// Requires that a shell line succeeds, and that neither git nor execctl has anything to say.
#[track_caller]
fn quietly(sandbox: &Sandbox, flags: &[&str], line: &str) -> String {
    let ran = sandbox.sh_with(flags, &format!("set -e; {SERVED}; {line}"));
    assert!(ran.stderr.is_empty(), "{line}: {}", ran.stderr);
    ran.ok()
}

const EVERYDAY: &str = "git switch -q theirs; git switch -qc mine; git push -qu origin mine
    git branch -m renamed; git branch -m main trunk; git branch -q -u origin/main trunk
    git branch -q gone origin/main; git branch -qD gone; git branch --unset-upstream theirs
    git remote add up git@example.com:up/it.git; git remote set-branches up main; git config branch.theirs.pushRemote up
    git remote rename up upstream; git remote add brief ssh://git@example.com:22/it; git remote remove brief
    git config lfs.repositoryformatversion 0; git config remote.origin.gh-resolved base
    git sparse-checkout set in; test ! -e out; git sparse-checkout disable; git sparse-checkout set out";
const SETTINGS: &str = "(git config --local -l; git config --worktree -l) | sed s/me:canary@// | sort";

#[test]
fn everyday_git_leaves_the_settings_that_it_does_outside() {
    let outside = Sandbox::new(None);
    clone(&outside, "https://example.com/it");
    let wanted = outside.as_owner(&format!("{SERVED}; {EVERYDAY}; {SETTINGS}"));
    for (flags, url) in
        [(&[][..], "https://example.com/it"), (&[], LOGIN), (B, "https://example.com/it"), (B, LOGIN)]
    {
        each_user(|sandbox| {
            clone(sandbox, url);
            let before = sandbox.tree.read(".git/config");
            flags.first().inspect(|_| drop(sandbox.ctl("branch create b").ok()));
            assert_eq!(quietly(sandbox, flags, &format!("{EVERYDAY}; {SETTINGS}")), wanted);
            sandbox.all_fail(flags, &["grep canary .git/config*", "echo >> .git/config"]);
            sandbox.restart();
            assert_eq!(quietly(sandbox, flags, SETTINGS), wanted);
            if flags == B {
                assert_eq!(sandbox.tree.read(".git/config"), before);
                sandbox.ctl("branch commit b").ok();
            }
            assert_eq!(sandbox.as_owner(SETTINGS), wanted);
            assert_has(&sandbox.tree.read(".git/config"), &[url, "# mine\n", "; too\n"]);
            assert_eq!(sandbox.as_owner("git status --short; ls; find .git -name '*.lock'"), "file\nout\n");
        });
    }
}

#[test]
fn a_submodule_is_checked_out_and_added() {
    each_user(|sandbox| {
        clone(sandbox, "https://example.com/it");
        sandbox.as_owner(&format!(
            "{SERVED}; git submodule -q add https://example.com/it sub; git commit -qm sub; git submodule -q deinit sub"
        ));
        let line = "git submodule -q update --init; git submodule -q sync; git submodule -q add https://example.com/it new";
        sandbox.sh(&format!("set -e; {SERVED}; {line}")).ok();
        assert_eq!(
            sandbox.as_owner("git submodule status | cut -c1; cat sub/file new/file"),
            " \n \nold\nold\n"
        );
        quietly(sandbox, &[], "cd new; git switch -q theirs");
        assert_eq!(sandbox.as_owner("git -C new config branch.theirs.remote"), "origin\n");
        sandbox.all_fail(
            &[],
            &["git -C new config core.fsmonitor x", "touch .git/modules/new/hooks/post-merge"],
        );
    });
}

#[test]
fn a_linked_worktree_has_the_same() {
    for flags in [&[][..], B] {
        each_user(|sandbox| {
            let main = sandbox.outside.mkdir("main");
            main.commit_file("in/a", "");
            main.sh("git worktree add -q ../work");
            flags.first().inspect(|_| drop(sandbox.ctl("branch create b").ok()));
            quietly(
                sandbox,
                flags,
                "git remote add a https://example.com/a; git status -s; git sparse-checkout set x",
            );
            flags.first().inspect(|_| drop(sandbox.ctl("branch commit b").ok()));
            assert_eq!(sandbox.as_owner("git remote; git sparse-checkout list"), "a\nx\n");
            assert!(!main.succeeds("git config core.sparseCheckout"));
        });
    }
}

#[test]
fn every_other_key_and_value_is_refused_and_changes_nothing() {
    let urls = "/tmp/x ./x ../x x file:///x file:x ext::x ext::sh%20-c http://example.com/x git://example.com/x -x:y \
        ssh://-oProxyCommand=x/y a@-x:y a:-x ./a:b https://me:token@example.com/x";
    let urls = urls
        .split(' ')
        .flat_map(|url| ["remote", "submodule"].map(|it| format!("config -- {it}.new.url {url}")));
    let others = [
        "config core.hooksPath x",
        "config include.path x",
        "config url.x.insteadOf https://example.com/",
        "config user.name x",
        "config --unset core.bare",
        "config core.worktree /",
        "config extensions.partialClone origin",
        "config lfs.url https://example.com/x",
        "config remote.origin.uploadpack x",
        "config remote.origin.pushurl https://example.com/x",
        "config remote.origin.push +main:main",
        "config remote.origin.fetch '+refs/*:refs/*'",
        "config remote.nothing.fetch refs/heads/x",
        "config remote.pushDefault nothing",
        "config branch.main.remote /tmp/x",
        "config branch.main.pushRemote nothing",
        "config branch.main.mergeOptions -sx",
        "config submodule.x.update '!x'",
        "config submodule.../x.url https://example.com/x",
        "remote set-url origin https://example.com/x",
        "remote set-url --add origin https://example.com/x",
        "remote set-url added https://example.com/x",
        "config -f .git/config.worktree remote.origin.url https://example.com/x",
        "remote rename origin other",
        "config --remove-section remote.origin",
        "config --remove-section remote.added",
        "config --rename-section branch.main core",
    ];
    let mut lines = Vec::from_iter(urls.chain(others.map(String::from)).map(|it| format!("git {it}")));
    // One write with a harmless key beside another, and one that git could not read.
    for more in ["[submodule \"a\"]active\\n[core]pager=x", "[core"] {
        let rename =
            "perl -e 'rename(\".git/config.lock\", \".git/config\") or exit unlink \".git/config.lock\"'";
        lines.push(format!("cp .git/config .git/config.lock; chmod u+w .git/config.lock; printf '{more}' >> .git/config.lock; {rename}"));
    }
    each_user(|sandbox| {
        clone(sandbox, "https://example.com/it");
        quietly(
            sandbox,
            &[],
            "git remote add added https://example.com/a; git config branch.main.remote added",
        );
        let before = sandbox.tree.read(".git/config");
        sandbox.all_fail(&[], &lines);
        sandbox.all_fail(&["--read-only", ".git/config"], &["git config branch.main.remote origin"]);
        sandbox.ctl("branch create b").ok();
        sandbox.all_fail(B, &lines[30..36]);
        // A command can write the branch's file itself.
        quietly(sandbox, B, "printf '[core]\\nfsmonitor = x' > .git/config.branch");
        let refusal = sandbox.ctl("branch commit b --allow-sensitive --force");
        assert_has(refusal.refused("conflict"), &["core.fsmonitor", "--allow-git-config"]);
        assert_eq!(sandbox.tree.read(".git/config"), before);
    });
}

#[test]
fn no_other_file_named_config_is_written() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("conf/config", "");
        sandbox.as_owner("git config include.path ../conf/config");
        sandbox.all_fail(&[], &["git config -f conf/config submodule.a.active true"]);
        assert_eq!(sandbox.tree.read("conf/config"), "");
    });
}

#[test]
fn a_config_keeps_its_bytes_however_it_was_saved() {
    each_user(|sandbox| {
        sandbox.tree.commit_file("file", "");
        let plain = sandbox.tree.read(".git/config") + "[Branch.main] Merge = refs/\\\nheads/x # why";
        for text in [plain.clone(), plain.replace('\n', "\r\n"), format!("\u{feff}{plain}\n\n")] {
            sandbox.tree.write(".git/config", &text);
            quietly(sandbox, &[], "git config branch.main.remote .; git config submodule.a.active true");
            assert!(sandbox.tree.read(".git/config").starts_with(text.trim_end()));
            let read =
                "git config branch.main.merge; git config branch.main.remote; git config submodule.a.active";
            assert_eq!(sandbox.as_owner(read), "refs/heads/x\n.\ntrue\n");
        }
    });
}

#[test]
fn a_branchs_keys_are_reviewed_merged_rewound_and_undone() {
    each_user(|sandbox| {
        clone(sandbox, LOGIN);
        let remotes = || quietly(sandbox, B, "git remote | xargs");
        sandbox.ctl("branch create b").ok();
        quietly(sandbox, B, "git remote add kept https://example.com/kept");
        sandbox.ctl("--branch b checkpoint one").ok();
        quietly(sandbox, B, "git remote add later https://example.com/later");
        sandbox.ctl("--branch b checkpoint two").ok();
        sandbox.ctl("--branch b rewind one").ok();
        assert_eq!(remotes(), "kept origin\n");
        sandbox.ctl("--branch b rewind two").ok();
        sandbox.as_owner("git remote add owners /tmp/x");
        assert_eq!(remotes(), "kept later origin owners\n");
        assert_has(&sandbox.ctl("branch changes b --summary").ok(), &[".git/config.branch"]);
        let diff = sandbox.ctl("branch diff b .git").ok();
        assert!(diff.contains("example.com/kept") && !diff.contains("canary"), "{diff}");

        sandbox.as_owner("git remote add later https://example.com/other");
        assert_has(sandbox.ctl("branch commit b").refused("conflict"), &["remote.later.url"]);
        sandbox.as_owner("git remote remove later");
        // The commit must not take the config's mount off under a command that is running.
        let running =
            sandbox.begin("run", "echo up; cat; ! grep canary .git/config && ! (echo >> .git/config)");
        sandbox.ctl("branch commit b").ok();
        finish(running).ok();
        assert_eq!(
            sandbox.as_owner("git remote | xargs; ls .git/*.branch 2>&- || :"),
            "kept later origin owners\n"
        );
        sandbox.ctl("branch undo b").ok();
        assert_eq!(sandbox.as_owner("git remote | xargs"), "origin owners\n");
        sandbox.ctl("branch abort b").ok();
        sandbox.ctl("run --atomic -- git remote add held https://example.com/held").ok();
        assert_eq!(sandbox.as_owner("git remote | xargs"), "held origin owners\n");
    });
}

#[test]
fn a_config_at_its_limits_cannot_grow() {
    let sandbox = Sandbox::new(None);
    sandbox.tree.commit_file("file", "");
    let (bytes, settings) = (sandbox.limit("git_config_bytes"), sandbox.limit("git_config_settings"));
    let start = "[submodule \"a\"]\n";
    let long = format!("#{}\n", " ".repeat(bytes - start.len() - "\tactive = true\n".len() - 2));
    for full in [long, "x\n".repeat(settings - 1)] {
        sandbox.tree.write(".git/config", format!("{start}{full}"));
        sandbox.sh("git config submodule.a.active true && ! git config submodule.a.update none").ok();
    }
}
