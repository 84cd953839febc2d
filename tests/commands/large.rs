//! Arguments and edits that are larger than a frame.

use super::*;

#[test]
fn a_long_command_line_runs_once_also_when_it_is_held() {
    each_user(|sandbox| {
        let words = Vec::from_iter((0..20_000).map(|number| format!("word-{number:020}")));
        let run = |flags: &str, file: &str, words: &[String]| {
            let line = format!(r#"printf '%s\n' "$@" >>{file}"#);
            sandbox.client().words(flags).args(["--", "sh", "-c", &line, "sh"]).args(words).run()
        };
        for (flags, file) in [("--id a run", "plain"), ("--id b run --atomic", "held")] {
            run(flags, file, &words).ok();
            run(flags, file, &words).ok();
            run(flags, file, &words[..words.len() - 1]).refused("id_conflict");
            assert!(sandbox.tree.read(file) == words.join("\n") + "\n");
        }
        sandbox.ctl("branch create b").ok();
        assert_has(&run("--branch b run --dry-run", "/dev/stdout", &words).ok(), &["019999\n"]);
        let quoted = sandbox.client().words("git -- rev-parse --sq-quote").args(&words).run().ok();
        assert_eq!(quoted.matches("word-").count(), words.len());
    });
}

#[test]
fn a_model_runs_a_long_line_and_makes_a_large_edit() {
    let sandbox = Sandbox::new(None);
    let (mut model, text) = (Model::start(&sandbox, &[]), "caf\u{e9} $1 'x' \\\n".repeat(30_000));
    assert_has(&model.run(&format!("cat >big <<'END'\n{text}END\necho $0 $#")), &["bash 0"]);
    assert!(sandbox.tree.read("big") == text);
    model.call("edit", json!({"path": "big", "old": text, "new": text.to_uppercase()}));
    assert!(sandbox.tree.read("big") == text.to_uppercase());
}

#[tokio::test]
async fn an_upload_only_goes_on_from_what_the_host_saw() {
    let execd = Daemon::with_files(&[("logged", "a"), ("other", "a")]);
    let upload = async |bytes: Vec<u8>| {
        let (handle, hash) = (fresh_id(), blake3::hash(&bytes).to_string());
        for (number, chunk) in bytes.chunks(MAX_PAYLOAD).enumerate() {
            let (offset, data) = ((number * MAX_PAYLOAD) as u64, chunk.to_vec().into());
            execd.call(Upload { handle: handle.clone(), offset, data, discard: false }).await.unwrap();
        }
        Some(Uploaded { handle, hash })
    };
    let touch = argv(&["touch", "ran"]);
    for (head, rest) in [
        (Exec::default(), touch.clone()),
        (Exec::default(), sh("touch ran")),
        (touch.clone(), Exec { cwd: "d".into(), ..Exec::default() }),
        (touch.clone(), Exec { detach: true, ..Exec::default() }),
    ] {
        refused(
            execd.call(Exec { more: upload(rest.encode_to_vec()).await, ..head }).await,
            Code::InvalidRequest,
        );
    }
    let more = upload(edit("other", "a", "b").encode_to_vec()).await;
    let edits = vec![Replacement { path: "logged".into(), more, ..Replacement::default() }];
    refused(execd.call(Edit { edits }).await, Code::InvalidRequest);
    assert!(!execd.tree.has("ran") && execd.tree.read("other") == "a");

    let empty_words =
        Exec { argv: vec![String::new(); limit(&execd, "more_items").await + 1], ..Exec::default() };
    refused(
        execd.call(Exec { more: upload(empty_words.encode_to_vec()).await, ..touch }).await,
        Code::TooLarge,
    );
    let longest = "b".repeat(limit(&execd, "more_bytes").await);
    refused(execd.call(edit("other", "a", &longest)).await, Code::TooLarge);
    execd.call(edit("other", "a", &longest[100..])).await.unwrap();
}
