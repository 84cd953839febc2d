//! Profiles: keys, the agent's directory, and the user's instructions.

use super::*;

const KEY: &str = "made-up-key-0123456789";

/// An agent that runs its argument.
const PROFILE: &str = r#"
command = ["sh", "-c"]
inherit = ["MODEL_*"]
env = { WHERE = "{cwd} {key} {url} {other}" }
keys = [
    { variable = "MODEL_TOKEN", url = "https://a.test" },
    { variable = "MODEL_KEY", url = "https://a.test", url_variable = "BASE" },
]
directory = { variable = "OWN", outside = "~/.mine", instructions = ["RULES.md", "skills", "missing"] }
files."a.json".projects."{workspace}".trusted = true
files."b.toml".projects."{workspace}".trusted = true
"#;

fn mine(sandbox: &Sandbox, line: &str) -> Command {
    install(sandbox, "mine", PROFILE);
    let mut execctl = sandbox.client();
    execctl.env("MODEL_KEY", KEY).words("agent mine --").arg(line);
    execctl
}

#[test]
fn the_key_goes_to_the_users_base_url_and_is_nowhere_else() {
    each_user(|sandbox| {
        let (server, other) = (Server::at("127.0.0.1:0", None), Server::start());
        let line = format!(
            r#"curl -s -H "X-Key: $MODEL_KEY" $BASE/messages; curl -s {}; echo; echo $WHERE $MODEL_NAME; cat /proc/*/environ"#,
            other.address
        );
        let base = format!("http://localhost:{}/v1/", server.address.port());
        let said = mine(sandbox, &line).env("BASE", base).env("MODEL_NAME", "big").run().text();
        let blanks =
            format!("{} MODEL_KEY http://{}/v1 {{other}} big\n", sandbox.tree.root.display(), server.address);
        assert_has(&said, &["hello", &blanks, "-stands-for-a-secret"]);
        assert_has(&server.heads().concat(), &["GET /v1/messages", KEY]);
        assert!(!said.contains(KEY) && other.heads().is_empty());

        assert_has(
            mine(sandbox, "true").env("BASE", "http://a.test").run().refused("invalid_request"),
            &["Use https"],
        );
        // Only the first key is used, and `inherit` does not pass the other on.
        let said = mine(sandbox, "env").env("MODEL_TOKEN", "made-up-token").run().ok();
        assert!(said.contains("MODEL_TOKEN=") && !said.contains("made-up"), "{said}");
    });
}

#[test]
fn a_profiles_policy_can_say_where_its_key_is_kept() {
    let (sandbox, server) = (Sandbox::new(None), Server::start());
    let secret =
        format!(r#"secrets = [{{ name = "MODEL_KEY", to = "{}", command = "echo {KEY}" }}]"#, server.address);
    sandbox.home.write(".config/execd/policy.toml", format!("{secret}\nenv = {{ A = 'file', B = 'file' }}"));
    install(&sandbox, "mine", &format!("policy = '../policy.toml'\n{PROFILE}"));
    let line = format!(r#"curl -s -H "X-Key: $MODEL_KEY" {}; echo " $A $B""#, server.address);
    assert_eq!(
        sandbox.execctl(&["agent", "mine", "--set-env", "B=flag", "--", &line]).ok(),
        "hello file flag\n"
    );
    assert_has(&server.heads().concat(), &[KEY]);
}

#[test]
fn with_no_key_it_says_how_to_get_one() {
    let sandbox = Sandbox::new(None);
    assert_has(
        sandbox.ctl("agent claude").refused("not_found"),
        &["claude setup-token", "ANTHROPIC_API_KEY"],
    );
    assert_has(sandbox.ctl("agent codex").refused("not_found"), &["CODEX_ACCESS_TOKEN", "OPENAI_API_KEY"]);
}

#[test]
fn a_printed_profile_can_be_changed_but_is_refused_where_a_cell_can_write_it() {
    let sandbox = Sandbox::new(None);
    let printed = sandbox.ctl("agent claude --print-profile").ok();
    let changed =
        format!("\u{feff}{}", printed.replacen("\"claude\",", "\"echo\",", 1).replace('\n', "\r\n"));
    install(&sandbox, "claude", changed.trim_end());
    let run = |words: &str| sandbox.client().env("ANTHROPIC_API_KEY", KEY).words(words).run();
    assert_has(&run("agent claude -- more").ok(), &["--dangerously-skip-permissions", "more\n"]);

    sandbox.tree.write("inside.toml", &changed);
    sandbox.home.symlink(".config/execd/agents/linked.toml", sandbox.tree.path("inside.toml"));
    sandbox.outside.write("open/mine.toml", &changed);
    install(
        &sandbox,
        "indirect",
        &format!("command = ['true']\npolicy = {:?}", sandbox.tree.path("policy.toml")),
    );
    sandbox.tree.write("policy.toml", "allow_net = ['all']");
    for words in
        ["--profile inside.toml", "linked", "--allow-write ../open --profile ../open/mine.toml", "indirect"]
    {
        assert_has(run(&format!("agent {words}")).refused("denied"), &["where a cell can write"]);
    }
    run("agent --profile ../open/mine.toml").ok();

    for (wrong, why) in [
        ("command = ['true']\nkyes = []", "line 2"),
        ("", "no `command`"),
        ("command = ['true']\nfiles.'../x.json' = {}", "`files`"),
    ] {
        install(&sandbox, "wrong", wrong);
        assert_has(run("agent wrong").refused("invalid_request"), &[why]);
    }
}

#[test]
fn conversations_last_outside_branches_history_and_exports() {
    each_user(|sandbox| {
        mine(sandbox, r#"echo chatter > $OWN/talk; echo '{"theme": "dark"}' > $OWN/a.json; touch new"#)
            .run()
            .ok();
        let exported = sandbox.ctl("branch export mine --ignored --home").stdout;
        let seen = sandbox.ctl("branch diff mine --all").ok() + &String::from_utf8_lossy(&exported);
        let history = sandbox.ctl("--branch mine history").ok();
        assert!(
            seen.contains("new") && !seen.contains("chatter") && history.contains(")  A new\n"),
            "{history}"
        );
        sandbox.ctl("branch abort mine").ok();

        let said = mine(sandbox, "cd $OWN; cat talk a.json b.toml").run().ok();
        let root = sandbox.tree.root.display();
        assert_has(
            &said,
            &["chatter", r#""theme": "dark""#, &format!("\"{root}\": {{"), &format!("[projects.\"{root}\"]")],
        );
        sandbox.all_fail(&[], &["cat /.execd/agent/talk"]);
        assert_eq!(sandbox.ctl_sh("agent", "ls /.execd/agent").ok(), "");
    });
}

#[test]
fn the_users_instructions_are_copied_in_and_never_written_back() {
    each_user(|sandbox| {
        let (own, project) = (sandbox.home.mkdir(".mine"), &sandbox.tree);
        own.write("RULES.md", "rules\n");
        own.executable("skills/a/run", "#!/bin/sh\necho skill");
        own.write_each(&["credentials.json", "skills/a/.env"], SECRET);
        // A skill that is linked from a checkout, where a command has put a link of its own.
        project.write("skill/SKILL.md", "linked\n");
        project.symlink("skill/planted", own.path("credentials.json"));
        own.symlink("skills/b", project.path("skill"));
        let before = own.snapshot();

        let line = "cd $OWN; cat RULES.md skills/b/SKILL.md; skills/a/run; grep -rl canary .; \
            rm -r RULES.md skills/a; mkdir RULES.md; touch skills/a; ln -sf ~/.mine/credentials.json a.json";
        for _ in 0..2 {
            let ran = mine(sandbox, line).run();
            assert_eq!(ran.ok(), "rules\nlinked\nskill\n");
            assert_has(&ran.stderr, &["skills/b/planted is not copied"]);
        }
        assert_eq!(own.snapshot(), before);
        fs::remove_file(own.path("skills/b")).unwrap();
        assert_eq!(mine(sandbox, "cd $OWN; find skills -type f").run().ok(), "skills/a/run\n");
    });
}

#[test]
fn the_agents_program_is_found_wherever_the_path_has_it() {
    let sandbox = Sandbox::new(None);
    for (bin, target) in [
        (".local/bin", ".local/share/native/versions/1"),
        (".nvm/versions/node/v22/bin", ".nvm/versions/node/v22/lib/node_modules/x/cli.js"),
        ("prefix/bin", "prefix/lib/node_modules/x/cli.js"),
    ] {
        sandbox.home.executable(target, "#!/bin/sh\necho found");
        sandbox.home.symlink(format!("{bin}/coder"), sandbox.home.path(target));
        let path = format!("{}:{PATH}", sandbox.home.path(bin).display());
        assert_eq!(sandbox.client().env("PATH", path).words("agent -- coder").run().ok(), "found\n", "{bin}");
    }
    sandbox.home.executable("elsewhere/coder", "#!/bin/sh\necho found");
    let ran = sandbox.client().words("agent --").arg(sandbox.home.path("elsewhere/coder")).run();
    assert_eq!((&*ran.ok(), &*ran.stderr), ("found\n", "execctl: coder changed nothing\n"));
}

#[test]
fn an_agent_whose_dependencies_lie_beside_its_package_has_them() {
    each_user(|sandbox| {
        let packages = sandbox.home.mkdir("tools/node_modules");
        packages.executable(
            "@made/up/bin/up",
            "#!/bin/sh\ncat \"$(dirname \"$(realpath \"$0\")\")/../../up-linux/data\"",
        );
        packages.write("@made/up-linux/data", "beside");
        sandbox.home.symlink(".local/bin/up", packages.path("@made/up/bin/up"));
        let path = format!("{}:{PATH}", path_str(sandbox.home.path(".local/bin")));
        assert_eq!(sandbox.client().env("PATH", path).words("agent -- up").run().ok(), "beside");
    });
}
