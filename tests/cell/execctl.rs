//! What all of execctl's verbs share, and `call`.

use super::*;

fn by_id(ran: &Ran) -> BTreeMap<String, Value> {
    let text = ran.text();
    let replies = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    replies.map(|reply| (reply["id"].as_str().unwrap_or_default().into(), reply)).collect()
}

#[test]
fn call_answers_every_line_and_runs_them_concurrently() {
    each_user(|sandbox| {
        let lines = concat!(
            "\u{feff}",
            r#"{"id": "cat", "exec": {"argv": ["cat"], "keep_stdin": true}}"#,
            "\r\n\n",
            r#"{"id": "close", "input": {"command": "cat", "data": "aGk=", "close": true}}"#,
        );
        let ran = sandbox.execctl_with(lines, &["call"]);
        assert_eq!(ran.ok().lines().count(), 2);
        let exec = &by_id(&ran)["cat"]["exec"];
        assert_eq!((&exec["output"][0]["data"], &exec["ending"]["exit_code"]), (&json!("aGk="), &json!(0)));
        assert_eq!(by_id(&sandbox.execctl_with(lines, &["call"]))["cat"]["replayed"], true);
        assert_eq!(sandbox.execctl_with("", &["call"]).ok(), "");
    });
}

#[test]
fn call_refuses_a_bad_line_and_goes_on() {
    let sandbox = Sandbox::new(None);
    let lines = [
        "not json".into(),
        json!({"id": "action", "fly": {}}).to_string(),
        json!({"id": "field", "mkdir": {"path": "no", "mood": 1}}).to_string(),
        json!({"id": "none"}).to_string(),
        json!({"id": "frame", "read": {"path": "x".repeat(200_000)}}).to_string(),
        "[".repeat(3_000_000),
        json!({"id": "good", "mkdir": {"path": "yes"}}).to_string(),
    ];
    let ran = sandbox.execctl_with(lines.join("\n"), &["call"]);
    assert_eq!((ran.code, ran.text().lines().count()), (Some(1), lines.len()));
    let replies = by_id(&ran);
    let codes = ["action", "field", "none", "frame"].map(|id| replies[id]["error"]["code"].clone());
    assert_eq!(codes, ["invalid_request", "invalid_request", "unsupported", "too_large"]);
    assert!(sandbox.tree.has("yes") && !sandbox.tree.has("no"));
}

#[test]
fn json_is_one_line_with_the_schemas_names_for_results_and_errors() {
    each_user(|sandbox| {
        let write = || sandbox.execctl_with("hi", &["--json", "--id", "it", "write", "file"]);
        let first = write();
        assert_eq!((first.ok().lines().count(), &first.json()["write"]["size"]), (1, &json!("2")));
        assert_eq!(write().json(), json!({"id": "it", "replayed": true, "write": first.json()["write"]}));

        let refused = sandbox.ctl("read missing --json --id read");
        assert!(refused.refused("not_found").contains("\nnext: "));
        let reply = refused.json();
        let fields = ["code", "action", "effect"].map(|name| reply["error"][name].clone());
        assert_eq!(
            (fields, &reply["id"]),
            (["not_found", "read", "EFFECT_NONE"].map(Value::from), &json!("read"))
        );
    });
}

#[test]
fn exit_codes_tell_usage_from_refusal_from_the_commands_own() {
    each_user(|sandbox| {
        let too_long = "i".repeat(129);
        let cases: &[(&[&str], i32)] = &[
            (&[], 2),
            (&["fly"], 2),
            (&["read"], 2),
            (&["-C", ".", "-w", "name", "read", "file"], 2),
            (&["read", "missing"], 1),
            (&["--id", &too_long, "ls"], 1),
            (&["--id", "", "mkdir", "dir"], 1),
            (&["-C", "missing", "read", "file"], 1),
            (&["--socket", "missing", "shutdown"], 1),
            (&["run"], 125),
            (&["run", "--fly", "--", "true"], 125),
            (&["-C", "missing", "run", "--", "true"], 125),
            (&["--socket", "missing", "git", "--", "status"], 125),
            (&["run", "--", "sh", "-c", "echo own >&2; exit 2"], 2),
        ];
        for (args, code) in cases {
            let ran = sandbox.execctl(args);
            assert!(
                ran.code == Some(*code) && ran.stdout.is_empty() && !ran.stderr.is_empty(),
                "{args:?}: {ran:?}"
            );
        }
    });
}

#[test]
fn help_has_examples_and_starts_no_host() {
    let sandbox = Sandbox::new(None);
    assert!(sandbox.ctl("--help").ok().contains("Examples:"));
    for verb in ["run", "read", "write", "patch", "git", "call"] {
        assert!(sandbox.execctl(&[verb, "--help"]).ok().contains("Example"), "{verb}");
    }
    assert!(!sandbox.state().exists());
}

#[test]
fn a_closed_pipe_is_a_quiet_exit_for_every_kind_of_output() {
    each_user(|sandbox| {
        sandbox.tree.write("file", "{\"hello\": {}}\n");
        for args in [&["read", "file"][..], &["--json", "stat", "file"], &["call"], &["ls"], &["--help"]] {
            let (reader, writer) = std::io::pipe().unwrap();
            drop(reader);
            let stdin = File::open(sandbox.tree.path("file")).unwrap();
            let ran = finish(sandbox.client().args(args).stdin(stdin).stdout(writer).spawn().unwrap());
            assert_eq!((ran.code, &*ran.stderr), (Some(0), ""), "{args:?}");
        }
    });
}
