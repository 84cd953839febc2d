//! `execctl doctor`, and what is said where namespaces cannot be had.

use super::*;

fn finding<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["findings"].as_array().unwrap().iter().find(|it| it["name"] == name).expect(name)
}

/// Runs a script in user and mount namespaces of the test's own, with execctl as `$0`.
pub fn in_own_namespace(sandbox: &Sandbox, script: &str) -> Ran {
    sandbox.with_execctl(sandbox.tree.command("unshare").args(["-Urm", "sh", "-c", script]))
}

/// The limit belongs to the namespace in which it is set, and goes with it.
const NONE_ALLOWED: &str = "echo 0 > /proc/sys/user/max_user_namespaces || exit 99";

#[test]
fn it_tries_everything_and_changes_nothing() {
    each_user(|sandbox| {
        let before = sandbox.outside.snapshot();
        let ran = sandbox.ctl("doctor --json");
        let report = ran.json();
        assert!(ran.code == Some(0) && report["ready"] == true, "{report}");
        let needed = "user_namespaces proc_mount overlay landlock seccomp openat2 git backend_namespaces backend_landlock";
        needed.split(' ').for_each(|name| assert_eq!(finding(&report, name)["works"], true, "{report}"));
        for name in ["cgroup_v2", "runsc", "backend_runsc"] {
            assert_eq!(finding(&report, name)["works"] == true, finding(&report, name)["fix"].is_null());
        }
        assert_eq!(sandbox.outside.snapshot(), before);
    });
}

#[test]
fn it_runs_gvisor_only_with_the_opt_in_and_whatever_the_path() {
    skip_unless!(installed("runsc"));
    let sandbox = Sandbox::new(None);
    let ask = ["--experimental", "doctor", "--backend", "runsc", "--json"];
    let refused = sandbox.execctl(&ask[1..]);
    assert_eq!(refused.code, Some(1));
    assert!(finding(&refused.json(), "backend_runsc")["fix"].to_string().contains("--experimental"));
    let ran = sandbox.client().args(ask).env("PATH", "/nowhere").run();
    assert!(ran.code == Some(0) && finding(&ran.json(), "runsc")["works"] == true, "{ran:?}");
}

#[test]
fn a_missing_program_comes_with_its_fix() {
    let sandbox = Sandbox::new(None);
    let said = sandbox.client().arg("doctor").env("PATH", "/nowhere").run().ok();
    assert_has(&said, &["no  git", "fix: Install git", "ok  seccomp"]);
}

#[test]
fn without_user_namespaces_nothing_falls_back_and_landlock_works() {
    each_user(|sandbox| {
        let run = |flags: &str| {
            let script =
                format!(r#"{NONE_ALLOWED}; "$0" {flags} run touch ran; code=$?; "$0" shutdown; exit $code"#);
            in_own_namespace(sandbox, &script)
        };
        let refused = run("");
        for words in
            ["max_user_namespaces is 0", "`sysctl user.max_user_namespaces=15000`", "`--backend landlock`"]
        {
            assert!(refused.refused("unsupported").contains(words), "{refused:?}");
        }
        assert!(!sandbox.tree.has("ran"));
        run("--backend landlock").ok();
        assert!(sandbox.tree.has("ran"));

        let ran = in_own_namespace(sandbox, &format!(r#"{NONE_ALLOWED}; "$0" doctor --json"#));
        let report = ran.json();
        assert!(ran.code == Some(1) && finding(&report, "backend_landlock")["works"] == true, "{report}");
        assert!(finding(&report, "user_namespaces")["fix"].to_string().contains("max_user_namespaces=15000"));
    });
}

#[test]
fn a_covered_proc_is_named_as_the_cause() {
    each_user(|sandbox| {
        // As a container's runtime does, for a user inside it.
        let script = r#"mount --bind /dev/null /proc/uptime || exit 99
            exec unshare --map-user=7 --map-group=7 sh -c '"$0" run true; "$0" shutdown; "$0" doctor --json' "$0""#;
        let ran = in_own_namespace(sandbox, script);
        assert!(
            ran.stderr.starts_with("error[unsupported]") && ran.stderr.contains("systempaths=unconfined"),
            "{ran:?}"
        );
        let works = |name| finding(&ran.json(), name)["works"] == true;
        assert_eq!(["user_namespaces", "proc_mount", "backend_landlock"].map(works), [true, false, true]);
    });
}
