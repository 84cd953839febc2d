//! Git in a cell writes what the owner's git would, and has none of their credentials.

use super::*;

pub(crate) fn configure(sandbox: &Sandbox, settings: &str) {
    sandbox.home.write(".gitconfig", sandbox.home.read(".gitconfig") + settings);
}

pub(crate) fn script(tree: &Tree, path: &str, line: &str) {
    tree.executable(path, format!("#!/bin/sh\n{line}\n"));
}

pub(super) fn git(sandbox: &Sandbox, words: &str) -> Ran {
    sandbox.ctl(&format!("git -- {words}"))
}

#[test]
fn lfs_in_the_global_config_commits_a_pointer() {
    skip_unless!(installed("git-lfs"));
    each_user(|sandbox| {
        sandbox.tree.commit_all();
        // Under another name too, since the package puts `lfs` in the system's config.
        sandbox.as_owner(
            "git lfs install && git lfs track '*.bin' && sed -n '/^.filter/,$p' ~/.gitconfig > ~/lfs",
        );
        configure(sandbox, &sandbox.home.read("lfs").replace("\"lfs\"", "\"big\""));
        sandbox.as_owner("echo '*.big filter=big -text' >> .gitattributes");
        sandbox.tree.write_each(&["a.bin", "a.big"], b"\0large");
        git(sandbox, "add -A").ok();
        sandbox.sh("git commit -qm large").ok();
        for name in ["a.bin", "a.big"] {
            assert!(
                sandbox.as_owner(&format!("git show HEAD:{name}")).starts_with("version https://git-lfs"),
                "{name}"
            );
        }
        assert_eq!(sandbox.as_owner("git status --short"), "");
        assert!(!sandbox.ctl("repo status").ok().contains("a.b"));
    });
}

#[test]
fn with_autocrlf_one_edited_line_is_one_changed_line() {
    each_user(|sandbox| {
        configure(sandbox, "[core]\nautocrlf = true\n");
        sandbox.tree.write("file", "a\r\nb\r\nc\r\n");
        sandbox.as_owner("git init -q && git add -A && git commit -qm all && touch -d @1000000000 file");
        assert!(!sandbox.ctl("repo status").ok().contains("file"));
        sandbox.sh("sed -i s/b/B/ file").ok();
        let diff = sandbox.ctl("repo diff").ok();
        assert_has(&diff, &["\n a\n-b\n+B\n c\n"]);
        git(sandbox, "commit -am one").ok();
        assert_eq!(sandbox.as_owner("git show --numstat --format="), "1\t1\tfile\n");
    });
}

#[test]
fn conditional_includes_hold_wherever_and_whenever_they_do_outside() {
    each_user(|sandbox| {
        let conditions = [
            ("remote", "hasconfig:remote.*.url:https://corp.example/**"),
            ("nested", "gitdir:~/src/nested/"),
            ("beside", "gitdir/i:./SRC/Beside/"),
            ("branch", "onbranch:release/**"),
        ];
        for (name, condition) in conditions {
            sandbox
                .home
                .write(format!("conf/{name}"), format!("\u{feff}[user]\r\nemail = {name}@example.com"));
            configure(sandbox, &format!("[includeIf \"{condition}\"]\npath = conf/{name}\n"));
        }
        sandbox.as_owner("mkdir ~/src; cd ~/src; for it in . nested beside local; do git init -q $it; done");
        sandbox.home.write("conf/local", "[user]\nemail = local@example.com\n");
        sandbox.as_owner("cd ~/src; git remote add origin https://corp.example/a/b");
        let line = "by() { git -C $1 commit -q --allow-empty -m it && git -C $1 log -1 --format=%ae; }
            by .; by nested; by beside; by local; git switch -qc release/$$; by .; git switch -q -";
        let inside = sandbox.sh_with(&["-C", &path_str(sandbox.home.path("src"))], line).ok();
        assert_eq!(inside.replace("@example.com\n", " "), "remote nested beside owner branch ");
        assert_eq!(inside, sandbox.as_owner(&format!("cd ~/src; {line}")));

        sandbox.as_owner("git init -q && git config include.path '~/conf/local'");
        assert_eq!(git(sandbox, "config user.email").ok(), "local@example.com\n");
    });
}

#[test]
fn a_condition_may_name_a_symlink_or_a_remotes_login() {
    each_user(|sandbox| {
        let conditions = [
            ("linked", "gitdir:~/link/"),
            ("tess", "hasconfig:remote.*.url:https://tess@corp.example/**"),
            ("bob", "hasconfig:remote.*.url:https://bob@corp.example/**"),
        ];
        for (name, condition) in conditions {
            sandbox.home.write(format!("conf/{name}"), format!("[user]\nemail = {name}\n"));
            configure(sandbox, &format!("[includeIf \"{condition}\"]\npath = conf/{name}\n"));
        }
        sandbox.as_owner("git init -q ~/real/a && ln -s real ~/link");
        sandbox.as_owner("git init -q ~/b && git -C ~/b remote add origin https://tess@corp.example/a/b");
        for (dir, email) in [("link/a", "linked\n"), ("b", "tess\n")] {
            let (dir, line) = (path_str(sandbox.home.path(dir)), "git config user.email");
            assert_eq!(sandbox.as_owner(&format!("cd {dir}; {line}")), email);
            assert_eq!(sandbox.sh_with(&["-C", &dir], line).ok(), email);
        }
    });
}

#[test]
fn a_commit_that_must_be_signed_is_signed_through_an_allowed_agent_or_refused() {
    skip_unless!(installed("ssh-agent"));
    each_user(|sandbox| {
        sandbox.tree.commit_all();
        configure(sandbox, "[commit]\ngpgsign = true\n");
        let commit = ["git", "--", "commit", "--allow-empty", "-m", "signed"];
        let refused = |hint| {
            let ran = sandbox.execctl(&commit);
            assert_eq!(ran.code, Some(128));
            assert_has(&ran.stderr, &[hint, "--no-gpg-sign"]);
            assert_eq!(sandbox.as_owner("git log --format=%s"), "all\n");
        };
        refused("gpgconf");

        // OpenSSH's tools refuse a uid that has no account.
        let ssh =
            |line: &str| Command::new("sh").current_dir(&sandbox.home.root).args(["-ec", line]).run().ok();
        ssh(
            "ssh-keygen -qt ed25519 -N '' -f key; echo owner@example.com $(cat key.pub) > signers; chown --reference=. key",
        );
        configure(
            sandbox,
            "[gpg]\nformat = ssh\n[user]\nsigningKey = ~/key\n[gpg \"ssh\"]\nallowedSignersFile = ~/signers\n",
        );
        refused("--allow-socket \"$SSH_AUTH_SOCK\" --set-env SSH_AUTH_SOCK");
        sandbox.all_fail(&[], &["grep -rs PRIVATE /.execd/git ~"]);

        let socket = path_str(sandbox.outside.path("agent"));
        let mut agent = sandbox.outside.command("ssh-agent");
        let (mut agent, _) = first_line(agent.args(["-D", "-a", &socket]).stdout(Stdio::piped()));
        ssh(&format!("SSH_AUTH_SOCK={socket} ssh-add -q - < key"));
        let mut execctl = sandbox.client();
        execctl.env("SSH_AUTH_SOCK", &socket).args(["--allow-socket", &socket, "--set-env", "SSH_AUTH_SOCK"]);
        let signed = execctl.args(commit).run();
        agent.end();
        signed.ok();
        assert_has(&sandbox.as_owner("git cat-file commit HEAD"), &["BEGIN SSH SIGNATURE"]);
        git(sandbox, "verify-commit HEAD").ok();
    });
}

#[test]
fn hooks_attributes_templates_aliases_and_drivers_are_the_owners() {
    each_user(|sandbox| {
        let home = &sandbox.home;
        script(home, "hooks/commit-msg", r#". "${0%/*}/lib/sign"; echo "$TRAILER" >> "$1""#);
        home.write("hooks/lib/sign", "TRAILER=Hooked");
        home.write("hooks/.env", SECRET);
        home.write(".config/git/attributes", "*.up filter=up\n*.ours merge=ours diff=count\n");
        home.write("message", "From a template\n");
        home.write("template/info/exclude", "templated\n");
        configure(
            sandbox,
            "[core]\nhooksPath = ~/hooks\n[commit]\ntemplate = ~/message\n[init]\ntemplateDir = ~/template\n\
             defaultBranch = trunk\n[alias]\nsay = \"!f() { echo \\\"$1\\\"; }; f\"\n[pull]\nrebase\n\
             [filter \"up\"]\nclean = tr a-z A-Z\n[merge \"ours\"]\ndriver = true\n[diff \"count\"]\ntextconv = wc -l <\n",
        );
        let line =
            "mkdir $1; cd $1; git init -q; cat .git/info/exclude; echo a | tee a.up > b.ours; git add -A
            GIT_EDITOR='sed -i s/From/Of/' git commit -q; git log --format=%B; git show HEAD:a.up; git say hi
            git switch -qc side; echo side > b.ours; git commit -qam side; git switch -q trunk
            seq 2 > b.ours; git diff | tail -2; git commit -qam trunk; git merge -q side -m it >&2; cat b.ours
            git config --bool pull.rebase";
        let inside = sandbox.sh(&format!("set -e -- inside; {line}")).ok();
        assert_has(&inside, &["templated\nOf a template\n", "Hooked\n", "A\nhi\n-1\n+2\n1\n2\ntrue\n"]);
        assert_eq!(inside, sandbox.as_owner(&format!("set -- outside; {line}")));
        sandbox.all_fail(&[], &["grep -rs canary /.execd/git"]);
    });
}

#[test]
fn a_hook_or_filter_that_cannot_run_stops_the_commit() {
    each_user(|sandbox| {
        sandbox.tree.commit_all();
        script(&sandbox.home, "bin/crypt", "tr a-z n-za-m");
        script(&sandbox.home, "hooks/pre-commit", &"#".repeat(2 << 20));
        configure(sandbox, "[filter \"gone\"]\nclean = ~/bin/crypt\n[core]\nhooksPath = ~/hooks\n");
        configure(sandbox, "[filter \"keyed\"]\nclean = openssl enc -pass pass:canary\n");
        sandbox.tree.write(".gitattributes", "a filter=gone\nb filter=keyed\n");
        sandbox.tree.write_each(&["a", "b"], "plain");
        let commit = "git commit --allow-empty -m it";
        sandbox.all_fail(
            &[],
            &["git add a 2>&-", "git add b", &format!("{commit} 2>&-"), "grep -rs canary /.execd/git"],
        );
        let shown = ["bin", "hooks"].map(|dir| path_str(sandbox.home.path(dir)));
        let flags = ["--allow-read", &shown[0], "--allow-read", &shown[1]];
        sandbox.sh_with(&flags, &format!("git add a && {commit}")).ok();
        assert_eq!(sandbox.as_owner("git show HEAD:a"), "cynva");

        configure(sandbox, "[broken\n");
        assert_has(&git(sandbox, "commit --allow-empty -m it").stderr, &["bad config line", ".gitconfig"]);
    });
}

pub(crate) const CREDENTIALS: &str = r#"
[url "https://me:canary@example.com/"]
insteadOf = ex:
[url "https://canary@example.org/"]
pushInsteadOf = https://example.org/
[http]
extraHeader = X-Key: canary
proxy = me:canary@proxy.example
[http "https://example.com"]
extraHeader = Authorization: Basic canary
[credential]
helper = "!f() { echo password=canary; }; f"
[lfs]
url = https://me:canary@example.com/lfs
[sendemail]
smtpPass = canary
[some-tool]
login = canary
[alias]
pr = !GH_TOKEN=canary gh pr list
"#;

#[test]
fn no_credential_comes_along() {
    each_user(|sandbox| {
        sandbox.home.write("more", CREDENTIALS);
        configure(sandbox, &format!("{CREDENTIALS}[includeIf \"onbranch:never\"]\npath = more\n"));
        sandbox.all_fail(
            &[],
            &["git config --list | grep canary", "grep -rs canary /.execd/git ~", "env | grep canary"],
        );
        assert_eq!(sandbox.sh("git ls-remote --get-url ex:it").ok(), "https://example.com/it\n");
    });
}

#[test]
fn a_repositorys_own_logins_are_shown_only_with_its_config() {
    each_user(|sandbox| {
        sandbox.tree.commit_all();
        let holder = sandbox.hold();
        sandbox.as_owner("git config http.https://example.com/.extraHeader 'AUTHORIZATION: basic canary'");
        for name in ["first", "second"] {
            let remote = format!("[remote \"{name}\"]\nurl = https://me:canary@example.com/{name}\n");
            sandbox.tree.write(".git/config", sandbox.tree.read(".git/config") + &remote);
            assert_eq!(
                git(sandbox, &format!("remote get-url {name}")).ok(),
                format!("https://example.com/{name}\n")
            );
            sandbox.all_fail(&[], &["grep -r canary .git", "echo >> .git/config"]);
        }
        assert!(!sandbox.ctl("read .git/config").ok().contains("canary"));
        finish(holder).ok();
        let line = "git commit --allow-empty -m it; cat .git/config";
        let held = sandbox.ctl_sh("run --atomic", line);
        assert!(!held.ok().contains("canary"));
        assert_has(&sandbox.sh_with(&["--allow-git-config"], "git remote -v").ok(), &["me:canary@"]);
    });
}

#[test]
fn the_systems_config_comes_along_without_its_credentials() {
    skip_unless!(has_root() && installed("unshare"));
    for backend in ["namespaces", "landlock"] {
        let sandbox = Sandbox::new(None);
        sandbox.outside.write("upper/gitconfig", format!("{CREDENTIALS}[core]\neol = crlf\n"));
        sandbox.outside.mkdir("scratch");
        let inside = "git config core.eol; git config --list | grep canary; grep canary /etc/gitconfig; true";
        let line = r#"mount -t overlay overlay -o lowerdir=/etc,upperdir=../upper,workdir=../scratch /etc
            "$0" --backend "$1" run -- sh -c "$2""#;
        let mut unshare = sandbox.command("unshare");
        unshare.args(["-m", "sh", "-ec", line]).arg(sandbox.path_of("execctl")).args([backend, inside]);
        assert_eq!(unshare.run().ok(), "crlf\n", "{backend}");
    }
}

#[test]
fn only_the_systems_git_reads_the_settings() {
    each_user(|sandbox| {
        let canary = sandbox.outside.path("ran");
        for dir in ["work/bin", "other/.venv/bin"] {
            script(&sandbox.outside, &format!("{dir}/git"), &format!("touch {}", path_str(&canary)));
        }
        let path = format!("{0}/work/bin:{0}/other/.venv/bin:bin:/usr/bin:/bin", path_str(&sandbox.outside));
        assert_eq!(sh_in(sandbox, &[("PATH", &path)], "/usr/bin/git config user.name").ok(), "Owner\n");
        assert!(!canary.exists());
    });
}

#[test]
fn an_identity_in_the_callers_variables_is_the_commits() {
    each_user(|sandbox| {
        sandbox.tree.commit_all();
        for verb in [&["git", "--"][..], &["run", "--", "git"], &["run", "--atomic", "--", "git"]] {
            let mut execctl = sandbox.client();
            execctl.envs([("GIT_AUTHOR_EMAIL", "author@example.com"), ("GIT_COMMITTER_NAME", "Committer")]);
            execctl.args(verb).words("commit --allow-empty -m m").run().ok();
            assert_eq!(
                sandbox.as_owner("git log -1 --format='%an %ae %cn'"),
                "Owner author@example.com Committer\n"
            );
        }
    });
}

#[test]
fn hooks_that_a_repository_names_outside_the_workspace_are_not_passed_over() {
    each_user(|sandbox| {
        sandbox.tree.commit_all();
        script(&sandbox.outside, "hooks/pre-commit", "echo checked");
        script(&sandbox.home, "hooks/pre-commit", "echo checked");
        for (named, dir) in
            [("../hooks", sandbox.outside.path("hooks")), ("~/hooks", sandbox.home.path("hooks"))]
        {
            sandbox.as_owner(&format!("git config core.hooksPath '{named}'"));
            let (refused, flag) =
                (git(sandbox, "commit --allow-empty -m m"), format!("--allow-read {}", dir.display()));
            assert_eq!(refused.code, Some(1));
            assert_has(&refused.stderr, &["is outside the cell; show it with --allow-read"]);
            let words = format!("{flag} git -- commit --allow-empty -m m");
            let shown = sandbox.ctl(&words);
            assert_eq!((shown.code, &*shown.stderr), (Some(0), "checked\n"));
        }
    });
}
