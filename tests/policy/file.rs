//! `--policy`, the variables that a policy sets, and `workspace show`.

use super::*;

/// The lines of `workspace show` that are about the policy.
fn shown(sandbox: &Sandbox) -> String {
    let all = sandbox.ctl("workspace show w").ok().replace(&path_str(&sandbox.outside), "");
    let lines = all.lines().skip_while(|it| !it.starts_with("policy revision")).skip(1);
    let lines = lines.take_while(|it| !it.starts_with("pid:") && !it.starts_with("restarts:"));
    lines.map(|line| Vec::from_iter(line.split_whitespace()).join(" ") + "\n").collect()
}

#[test]
fn a_file_says_what_the_flags_say_and_they_add_to_it() {
    let sandbox = Sandbox::new(None);
    ["conf/data", "home/out", "work/vendor", "more"].iter().for_each(|dir| drop(sandbox.outside.mkdir(dir)));
    let _server = UnixListener::bind(sandbox.outside.path("conf/app.sock")).unwrap();
    let file = r#"
        allow_read = ["data/"]  # beside this file
        allow-write = ['~/out/']
        allow_git_config = true
        allow_net = ["example.com:443"]
        allow_port = [5432]
        allow_socket = ["app.sock"]
        allow_device = ["/dev/zero"]
        hide = [".env", "keys/"]
        read_only = ["vendor/"]

        [env]
        A = "file"
        B = "file"
    "#;
    sandbox.outside.write("conf/policy.toml", format!("\u{feff}{}", file.replace('\n', "\r\n")));
    govern(
        &sandbox,
        "--no-start --hide !keys --policy ../conf/policy.toml --allow-read ../more --set-env B=flag",
    );
    let wanted = "allow read: /conf/data\nallow read: /more\nallow write: /home/out\ngit config: writable\n\
        allow net: example.com:443\nallow port: 5432\nallow socket: /conf/app.sock\nallow device: /dev/zero\n\
        hide: .env\nhide: keys\nhide: !keys\nread-only: vendor\nenv: A\nenv: B\nhistory: off\n";
    assert_eq!(shown(&sandbox), wanted);
    sandbox.ctl("workspace rebuild w").ok();
    assert_eq!(shown(&sandbox), wanted);
    sandbox.ctl("workspace start w").ok();
    assert_eq!(sandbox.sh("echo $A $B").ok(), "file flag\n");
}

#[test]
fn limits_are_read_for_a_program_that_embeds_the_host() {
    let sandbox = Sandbox::new(None);
    sandbox.outside.write("policy.toml", "memory = '2G'\npids = 1_000\ncpus = 1.5\ntmp_size = 4096");
    let mut policy = execd_proto::Policy::default();
    execd_policy::read_policy(&sandbox.outside.path("policy.toml"), &mut policy).unwrap();
    let limits = execd_proto::Limits { memory_bytes: 2 << 30, pids: 1000, cpu_millis: 1500, tmp_bytes: 4096 };
    assert_eq!(policy.limits, Some(limits));
}

#[test]
fn a_mistake_is_an_error_with_its_line_and_a_suggestion() {
    let sandbox = Sandbox::new(None);
    for (content, line, suggestion) in [
        (&b"\n\nalow_read = []"[..], 3, "Did you mean `allow_read`?"),
        (b"\xef\xbb\xbf# a\r\nhidden = []\r\n", 2, "Did you mean `hide`?"),
        (b"zzz = 1\naaa = 1", 1, "Use one of: allow_read, "),
        (b"[limits]\nmemory = '2G'", 1, "put `memory` at the top"),
        (b"hide = '.env'", 1, r#"hide = [".env"]"#),
        (b"hide = [\n'a',\n7,\n]", 3, r#"hide = [".env"]"#),
        (b"allow_git_config = 'false'", 1, "allow_git_config = true"),
        (b"allow_port = [70000]", 1, "from 1 to 65535"),
        (b"memory = '2 lots'", 1, "such as \"512M\""),
        (b"memory = 2G", 1, "plain quotes"),
        (b"\nhide =\xc2\xa0['.env']", 2, "no-break space"),
        (b"pids = -1", 1, "above 0"),
        (b"allow_read = ['']", 1, "Give a path"),
        (b"allow_read = ['~bob/data']", 1, "another user's home"),
        (b"allow_read = []\nallow-read = []", 2, "Keep one"),
        (b"[env]\nA = 1", 2, r#"CI = "1""#),
        (b"[env]\nA = '1'\nhide = ['.env']", 3, "Move it above"),
        (b"\xff\xfeh\0i\0", 1, "as UTF-8"),
    ] {
        sandbox.outside.write("p.toml", content);
        let ran = sandbox.sh_with(&["--policy", "../p.toml"], "touch ran");
        let said = ran.refused("invalid_request");
        assert_has(said, &[&format!("../p.toml, line {line}: "), suggestion]);
    }
    sandbox.sh_with(&["--policy", "../none.toml"], "touch ran").refused("not_found");
    sandbox.sh_with(&["--policy", "/dev/zero"], "touch ran").refused("too_large");
    assert!(!sandbox.tree.has("ran"));
}

#[test]
fn a_file_in_the_workspace_counts_only_when_named_and_then_cannot_be_changed() {
    each_user(|sandbox| {
        sandbox.tree.write("etc/execd.toml", "env.A = 'set'");
        sandbox.tree.symlink("execd.toml", "etc/execd.toml");
        assert_eq!(sandbox.sh("echo $A").ok(), "\n");
        let flags = ["--policy", "etc/execd.toml"];
        assert_eq!(sandbox.sh_with(&flags, "echo $A").ok(), "set\n");
        sandbox.all_fail(&flags, &["echo >> etc/execd.toml", "mv etc old"]);
        sandbox.sh_with(&["--policy", "execd.toml"], "true").refused("denied");
    });
}

#[test]
fn a_policys_variables_replace_the_callers_and_yield_to_the_commands_own() {
    let sandbox = Sandbox::new(None);
    for backend in ["runsc --experimental", "landlock", "namespaces"] {
        if backend.starts_with("runsc") && !Path::new("/usr/bin/runsc").exists() {
            skip("runsc is not installed");
            continue;
        }
        let mut execctl = sandbox.client();
        let flags =
            "--set-env PATH=/bin:/policy --set-env A=a=b --set-env B=policy --set-env MINE run --env B=own";
        execctl
            .env("MINE", "mine")
            .env("OTHER", "other")
            .args(format!("--backend {backend} {flags}").split(' '));
        let ran = execctl.args(["--", "sh", "-c", "echo $PATH $A $B $MINE $OTHER"]).run();
        assert_eq!(ran.ok(), "/bin:/policy a=b own mine\n", "{backend}");
    }
    for flag in ["UNSET", "=value"] {
        sandbox.sh_with(&["--set-env", flag], "true").refused("invalid_request");
    }
}

#[test]
fn a_rebuild_names_each_protection_that_it_lifts() {
    let sandbox = Sandbox::new(None);
    sandbox.tree.mkdir("vendor");
    govern(&sandbox, "--no-start --hide .env --hide keys --read-only vendor");
    assert_eq!(sandbox.ctl("workspace rebuild w").stderr, "");
    let lifted = ["--hide .env", "--read-only vendor"]
        .map(|it| format!("execctl: the new policy no longer has {it}\n"));
    for words in ["workspace rebuild w --hide keys --dry-run", "workspace rebuild w --hide keys"] {
        assert_eq!(sandbox.ctl(words).stderr, lifted.concat());
    }
}
