//! Where a secret's value comes from, who gets its use, and what becomes of it.

use crate::harness::*;

const VALUE: &str = "made-up-value-4711";

/// Calls a server on loopback with the secret KEY, and tells what arrived.
struct Destination(Server);

impl Destination {
    fn start() -> Self {
        Self(Server::start())
    }

    fn rule(&self) -> String {
        format!("KEY@{}", self.0.address)
    }

    fn fetch(&self) -> String {
        format!("curl -fsS -H \"X-Key: $KEY\" http://{}/", self.0.address)
    }

    /// Runs execctl with these words and `value` in KEY, and with the fetch as its command.
    fn call(&self, with: &impl Execctl, value: &str, words: &str) -> Ran {
        with.client().env("KEY", value).words(words).args(["--", "sh", "-c", &self.fetch()]).run()
    }

    #[track_caller]
    fn gets(&self, with: &impl Execctl, value: &str, words: &str) -> String {
        self.call(with, value, words).ok();
        self.last()
    }

    fn last(&self) -> String {
        let head = self.0.heads().pop().unwrap();
        head.lines().find_map(|line| line.strip_prefix("X-Key: ")).unwrap_or_default().into()
    }
}

#[track_caller]
fn assert_not_stored(sandbox: &Sandbox) {
    let found = Command::new("grep").args(["-rlaD", "skip", VALUE]).arg(sandbox.state()).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&found.stdout), "");
}

#[test]
fn a_value_comes_from_a_variable_a_file_or_a_command_however_it_was_saved() {
    each_user(|sandbox| {
        let (to, config) = (Destination::start(), sandbox.home.mkdir("config"));
        assert_eq!(to.gets(sandbox, VALUE, &format!("--secret {} run", to.rule())), VALUE);
        config.write("key", format!("\u{feff}{VALUE}-file\r\n"));
        config.executable("print", format!("#!/bin/sh\necho {VALUE}-program"));
        for (source, wanted) in [
            ("", VALUE.into()),
            (", file = 'key'", format!("{VALUE}-file")),
            (", file = '~/config/key'", format!("{VALUE}-file")),
            (", command = ['./print']", format!("{VALUE}-program")),
            (", command = './print | tr a-z A-Z'", format!("{VALUE}-program").to_uppercase()),
        ] {
            let entry = format!("{{ name = 'KEY', to = ['{}'], methods = 'get'{source} }}", to.0.address);
            config.write("policy.toml", format!("\u{feff}secrets = [{entry}]\r\n"));
            assert_eq!(
                to.gets(sandbox, VALUE, "--policy ../home/config/policy.toml run"),
                wanted,
                "{source}"
            );
        }
        assert_not_stored(sandbox);
    });
}

#[test]
fn a_missing_value_a_bad_rule_and_a_failed_source_say_what_to_do_and_quote_no_value() {
    let (sandbox, to) = (Sandbox::new(None), Destination::start());
    let secret = format!("--secret {} run", to.rule());
    let table = |entry: &str| {
        sandbox.home.write("p.toml", format!("\nsecrets = [{entry}]"));
        to.call(&sandbox, VALUE, "--policy ../home/p.toml run")
    };
    for (ran, code, words) in [
        (to.call(&sandbox, "", &secret), "not_found", "Export KEY"),
        (to.call(&sandbox, &format!("{VALUE}\r\nHost: x"), &secret), "invalid_request", "line break"),
        (to.call(&sandbox, VALUE, &format!("--set-env KEY {secret}")), "invalid_request", "--set-env KEY"),
        (
            to.call(&sandbox, VALUE, &format!("--secret KEY={VALUE}@a.test run")),
            "invalid_request",
            "NAME@HOST",
        ),
        (to.call(&sandbox, VALUE, "--secret KEY run"), "invalid_request", "no destination"),
        (to.call(&sandbox, VALUE, &format!("--backend landlock {secret}")), "unsupported", "network"),
        (
            table(&format!("{{ name = 'KEY', to = 'a.test', value = '{VALUE}' }}")),
            "invalid_request",
            "line 2",
        ),
        (table("{ name = 'KEY' }"), "invalid_request", "has no `to`"),
        (table("{ name = 'KEY', to = 'a.test', command = [] }"), "invalid_request", "empty `command`"),
        (table("{ name = 'KEY', to = 'a.test', file = 'nowhere' }"), "not_found", "p.toml"),
        (
            table("{ name = 'KEY', to = 'a.test', command = 'echo $KEY; false' }"),
            "not_found",
            "command failed",
        ),
    ] {
        assert_has(ran.refused(code), &[words]);
        assert!(!ran.stderr.contains(VALUE), "{}", ran.stderr);
    }
    assert!(to.0.heads().is_empty());
}

#[test]
fn a_source_is_refused_where_a_cell_can_write_it_or_read_its_file() {
    each_user(|sandbox| {
        let (to, outside) = (Destination::start(), &sandbox.outside);
        let (_, _, _) = (outside.mkdir("other"), outside.mkdir("shared"), outside.mkdir("safe"));
        sandbox.ctl("-C ../other run -- true").ok();
        let policy =
            |source: &str| format!("secrets = [{{ name = 'KEY', to = '{}', {source} }}]", to.0.address);
        let planted = format!("command = 'touch {}; echo {VALUE}'", path_str(outside.path("safe/ran")));
        for dir in ["work", "other", "shared", "safe"] {
            outside.write(format!("{dir}/p.toml"), policy(&planted));
            outside.write(format!("{dir}/key"), VALUE);
        }
        outside.symlink("safe/link.toml", "../other/p.toml");
        outside.symlink("other/way", "../safe");
        outside.write("safe/file.toml", policy("file = '../work/key'"));
        outside.write("safe/shown.toml", policy("file = '../shared/key'"));
        outside.write("safe/program.toml", policy("command = ['../work/key']"));
        for flags in [
            "--policy p.toml",
            "--policy ../other/p.toml",
            "--allow-write ../shared --policy ../shared/p.toml",
            "--policy ../safe/link.toml",
            "--policy ../other/way/p.toml",
            "--policy ../safe/file.toml",
            "--policy ../safe/program.toml",
            "--allow-read ../shared --policy ../safe/shown.toml",
        ] {
            to.call(sandbox, "", &format!("{flags} run")).refused("denied");
        }
        sandbox.ctl("--policy p.toml workspace create w .").refused("denied");
        assert!(!outside.has("safe/ran"));

        // Nor is a program taken from the project's part of the PATH.
        sandbox.tree.executable("bin/cat", "#!/bin/sh\necho planted-value");
        outside.write("safe/cat.toml", policy("command = ['cat', 'key']"));
        let mut client = sandbox.client();
        client.env("PATH", format!("{}:/usr/bin:/bin", path_str(sandbox.tree.path("bin"))));
        client.words("--policy ../safe/cat.toml run").args(["sh", "-c", &to.fetch()]).run().ok();
        assert_eq!(to.last(), VALUE);
    });
}

#[test]
fn a_cell_with_secrets_takes_no_command_that_did_not_name_them() {
    each_user(|sandbox| {
        let to = Destination::start();
        let secret = format!("--secret {} run", to.rule());
        sandbox.ctl("branch create b").ok();
        let name = sandbox.ctl("workspace show --json").json()["show"]["name"].as_str().unwrap().to_owned();
        let mut holder = sandbox.client();
        let holder = first_line(
            holder.env("KEY", VALUE).words(&secret).args(["sh", "-c", "echo up; cat"]).stdin(Stdio::piped()),
        )
        .0;

        for words in ["run", "run --atomic", "--branch b run", &format!("-w {name} run")] {
            assert_has(to.call(sandbox, VALUE, words).refused("busy"), &["KEY"]);
        }
        sandbox.ctl("git -- status").refused("busy");
        to.call(sandbox, "another-value", &secret).refused("busy");
        assert!(to.0.heads().is_empty());
        sandbox.execctl_with("x", &["write", "note"]).ok();
        for words in ["", " --atomic", " --branch b"] {
            assert_eq!(to.gets(sandbox, VALUE, &format!("{secret}{words}")), VALUE);
        }
        finish(holder).ok();

        to.call(sandbox, VALUE, &format!("-w {name} run")).refused("busy");
        assert_eq!(to.gets(sandbox, "another-value", &secret), "another-value");
        assert_eq!(to.gets(sandbox, "a-third-value", &format!("{secret} --branch b")), "a-third-value");
        assert_eq!(sandbox.sh("echo \"[$KEY]\"").ok(), "[]\n");
    });
}

#[test]
fn a_named_workspace_keeps_its_values_in_memory_and_says_how_to_give_them_again() {
    each_host(|host| {
        let to = Destination::start();
        let with_key =
            |host: &Served, value: &str, words: &str| host.client().env("KEY", value).words(words).run();
        let created =
            with_key(host, VALUE, &format!("--id c --json --secret {} workspace create w .", to.rule()));
        host.ctl("workspace rebuild w").ok();
        host.ctl("branch create b").ok();
        assert_eq!([to.gets(host, "", "run"), to.gets(host, "", "--branch b run")], [VALUE; 2]);
        let shown = [created.ok(), host.ctl("workspace show w").ok(), host.ctl("log").ok()].concat();
        assert!(
            shown.contains(&to.rule()) && !shown.contains(VALUE) && !shown.contains("no value"),
            "{shown}"
        );
        assert_not_stored(host);

        host.kill_and_start();
        assert_has(&host.ctl("workspace show w").ok(), &["no value for:    KEY", "secret give"]);
        assert_has(&host.sh(&to.fetch().replace("-fsS", "-sS")).ok(), &["secret give"]);
        host.ctl("secret give").refused("not_found");
        host.ctl("secret give HOME").refused("not_found");
        assert_eq!(with_key(host, VALUE, "secret give").ok(), "gave KEY\n");
        assert_eq!(to.gets(host, "", "--branch b run"), VALUE);

        host.home.write("p.toml", "secrets = [{ name = 'KEY', to = 'a.test', command = 'echo rotated' }]");
        host.ctl("-w w --policy ../home/p.toml secret give KEY").ok();
        assert_eq!([to.gets(host, "", "run"), to.gets(host, "", "--branch b run")], ["rotated"; 2]);
        assert_not_stored(host);
    });
}

#[test]
fn a_secret_is_asked_for_by_name_and_only_the_owner_says_where_it_goes() {
    each_user(|sandbox| {
        let to = Destination::start();
        let with_key = |words: &str| sandbox.client().env("KEY", VALUE).words(words).run();
        let running = sandbox.begin("run", &format!("echo up; read KEY; {}", to.fetch()));
        with_key(&format!("grant request --detach --why x --secret {}", to.rule()))
            .refused("invalid_request");
        with_key("--id r grant request --detach --why x --secret KEY").ok();
        assert_has(&sandbox.ctl("grant list").ok(), &["r pending", "--secret KEY "]);
        assert_has(with_key("grant allow r").refused("invalid_request"), &["--secret KEY@HOST"]);
        with_key("grant allow r --secret HOME@a.test").refused("invalid_request");
        let allow = format!("--id yes grant allow r --secret {}", to.rule());
        sandbox.ctl(&allow).refused("not_found");
        with_key(&allow).ok();

        let answer = sandbox.ctl("--json grant wait r").json();
        assert!(!answer.to_string().contains(VALUE));
        let placeholder = answer["show_grant"]["placeholders"]["KEY"].as_str().unwrap();
        writeln!(running.stdin.as_ref().unwrap(), "{placeholder}").unwrap();
        finish(running).ok();
        assert_eq!(
            [to.last(), to.gets(sandbox, "", "run"), to.gets(sandbox, "", "--hide x run")],
            [VALUE; 3]
        );
        assert_not_stored(sandbox);

        let again = sandbox.ctl("grant request --why x --secret KEY");
        assert_has(&(again.ok() + &again.stderr), &["covered", placeholder]);
        sandbox.ctl("--id more grant request --detach --why x --secret KEY --allow-net a.test").ok();
        assert_has(&sandbox.ctl("grant list").ok(), &["more pending", "--allow-net a.test --secret KEY "]);

        sandbox.ctl("grant revoke r").ok();
        sandbox
            .sh_with(
                &["--allow-net", &to.0.address.to_string()],
                &format!("KEY={placeholder}; {}", to.fetch()),
            )
            .ok();
        assert_eq!(to.last(), placeholder);

        with_key("--id once grant request --detach --why x --secret KEY").ok();
        with_key(&format!("grant allow once --for command --secret {}", to.rule())).ok();
        assert_eq!(to.gets(sandbox, "", "run"), VALUE);
        assert_eq!(sandbox.sh("echo \"[$KEY]\"").ok(), "[]\n");
    });
}

#[test]
fn a_ceiling_bounds_where_a_granted_secret_goes() {
    let mut host = Served::unstarted(None);
    host.outside.write("ceiling.toml", "allow_net = ['a.test']\n");
    host.start_with(host.serve().arg("--ceiling").arg(host.outside.path("ceiling.toml")));
    host.with_workspace();
    host.ctl("--id r grant request --detach --why x --secret KEY").ok();
    host.client().env("KEY", VALUE).words("grant allow r --secret KEY@b.test").run().refused("denied");
    host.client().env("KEY", VALUE).words("grant allow r --secret KEY@a.test").run().ok();
}
