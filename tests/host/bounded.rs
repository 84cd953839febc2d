//! The state stays bounded, and holds no secret, with nobody running `gc`.

use super::*;

const SECRET: &str = "made-up-4f1c9a";

/// Whether any file of the state directory has the secret in it.
fn is_stored(sandbox: &Sandbox) -> bool {
    Command::new("grep").args(["-rqs", "-D", "skip", SECRET]).arg(sandbox.state()).works()
}

fn count(host: &Served, rows: &str) -> usize {
    let store = rusqlite::Connection::open(host.store()).unwrap();
    store.query_row(&format!("SELECT count(*) FROM {rows}"), [], |row| row.get(0)).unwrap()
}

#[test]
fn what_a_call_with_no_id_printed_is_not_stored() {
    each_user(|sandbox| {
        sandbox.tree.write(".env", format!("A=1\nKEY={SECRET}\n"));
        for words in ["run cat .env", "run --dry-run cat .env", "edit .env --old A=1 --new A=2", "read .env"]
        {
            assert!(sandbox.ctl(words).ok().contains(SECRET), "{words}");
        }
        sandbox.restart();
        assert!(!is_stored(sandbox));
        let id = sandbox.ctl("--json run cat .env").json()["id"].take();
        sandbox.execctl(&["--id", id.as_str().unwrap(), "run", "cat", ".env"]).refused("id_expired");
        sandbox.ctl("--id kept run cat .env").ok();
        assert!(is_stored(sandbox));
    });
}

#[test]
fn a_policys_variables_are_not_shown_and_those_of_an_unnamed_workspace_not_stored() {
    each_user(|sandbox| {
        let with_key = |args: &[&str]| -> Ran {
            let mut execctl = sandbox.client();
            execctl.env("KEY", SECRET).words("--set-env KEY").args(args).run()
        };
        let length = format!("{}\n", SECRET.len());
        assert_eq!(with_key(&["run", "--dry-run", "sh", "-c", "echo ${#KEY}"]).ok(), length);
        assert!(!is_stored(sandbox));
        assert!(!with_key(&["--json", "workspace", "create", "w", "."]).ok().contains(SECRET));
        for words in ["workspace show w", "--json workspace show w", "--json workspace list"] {
            let shown = sandbox.ctl(words).ok();
            assert!(shown.contains("KEY") && !shown.contains(SECRET), "{shown}");
        }
        sandbox.restart();
        sandbox.ctl("workspace rebuild w").ok();
        assert_eq!(sandbox.sh("echo ${#KEY}").ok(), length);
    });
}

#[test]
fn the_reply_to_a_made_up_id_is_kept_until_its_client_has_it() {
    each_host(|host| {
        host.tree.write(".env", SECRET);
        let wire = host.with_workspace();
        let request = Request { ephemeral: true, ..wire.request("it", sh("echo >> runs; cat .env")) };
        let result = |reply: Reply| Answer::of::<Exec>(reply).unwrap().result;
        for _ in 0..2 {
            assert_eq!(text(&result(wire.exchange(&request)), false), SECRET);
        }
        host.kill();
        assert!(!is_stored(host));
        host.start();
        let wire = host.connect().to("w");
        let bare = result(wire.exchange(&request));
        assert_eq!((how(&bare), bare.omitted_bytes), (How::ExitCode(0), SECRET.len() as u64));
        assert_eq!(host.tree.read("runs"), "\n");

        // Only a made-up id's reply can be dropped so.
        wire.call_as("chosen", write("a", "")).unwrap();
        wire.exchange(&Request { ephemeral: true, ..wire.request("other", write("a", "")) });
        wire.exchange(&Request {
            received: vec!["other".into(), "chosen".into()],
            ..wire.request("hi", Hello {})
        });
        host.terminate();
        assert_eq!(count(host, "actions WHERE id IN ('it', 'chosen') AND reply NOT NULL"), 2);
        assert_eq!(count(host, "actions WHERE id = 'other' AND reply IS NULL"), 1);

        host.tamper("UPDATE actions SET expires_ms = 1 WHERE id = 'it'");
        host.sandbox.ctl("workspace stop w").ok();
        eventually("the host on demand has left", || !host.own_socket().exists());
        host.start();
        host.terminate();
        assert_eq!(count(host, "actions WHERE id IN ('it', 'chosen')"), 1);
        assert_eq!(
            count(
                host,
                "reply_bytes WHERE bytes != (SELECT total(length(reply)) FROM actions a WHERE a.scope = reply_bytes.scope)"
            ),
            0
        );
    });
}

#[test]
fn directories_that_are_used_once_and_deleted_leave_a_bounded_state() {
    each_host(|host| {
        let kept = host.connect().limit("orphaned_workspaces");
        let away = host.outside.mkdir("away");
        let wire = host.connect();
        let name = wire.call(open(&away)).unwrap().name;
        wire.to(&name).call_as("it", sh("echo >> runs")).unwrap();
        fs::rename(&away.root, host.outside.path("elsewhere")).unwrap();
        for n in 0..6 * kept {
            let tree = host.outside.mkdir(n.to_string());
            host.connect().call(open(&tree)).unwrap();
            fs::remove_dir(tree.root).unwrap();
        }
        let wire = host.connect();
        eventually("few are left", || wire.names().len() <= 3 * kept && host.folders().len() <= 3 * kept);

        // One with an id that its caller chose has waited for its directory.
        fs::rename(host.outside.path("elsewhere"), &away.root).unwrap();
        wire.call(open(&away)).unwrap();
        assert!(wire.to(&name).call_as("it", sh("echo >> runs")).unwrap().replayed);
    });
}

#[test]
fn a_workspace_with_ids_whose_directory_is_gone_goes_after_its_time_or_for_room() {
    let mut host = Served::new();
    let (wire, gone) = (host.connect(), host.outside.mkdir("gone"));
    let [most, days] = ["user_workspaces", "orphaned_workspace_days"].map(|limit| wire.limit(limit));
    wire.call(open(&gone)).unwrap();
    fs::remove_dir(&gone.root).unwrap();
    host.terminate();
    host.tamper(&format!(
        "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION SELECT n + 1 FROM numbers WHERE n < {most} - 1)
         INSERT INTO workspaces SELECT n, uid, 'copy+' || n, incarnation, directory, 0, 0, owner, setup, used_ms - n
         FROM numbers, workspaces;
         INSERT INTO actions SELECT key, 'it', zeroblob(17), NULL, NULL FROM workspaces"
    ));
    host.start();
    host.ctl("run true").ok();
    host.terminate();
    assert_eq!(count(&host, &format!("workspaces WHERE key IN (1, 2, 3, {most} - 1)")), 3);

    let aged =
        |key, days| format!("UPDATE workspaces SET used_ms = used_ms - {days} * 86400000 WHERE key = {key};");
    host.tamper(&(aged(1, days - 1) + &aged(2, days)));
    host.sandbox.ctl("workspace list").ok();
    eventually("the host on demand has left", || !host.own_socket().exists());
    host.start();
    host.terminate();
    assert_eq!([1, 2].map(|key| count(&host, &format!("workspaces WHERE key = {key}"))), [1, 0]);
}
