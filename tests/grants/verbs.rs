//! `execctl grant`, from two terminals.

use super::*;

#[test]
fn one_terminal_asks_and_another_follows_and_answers() {
    each_user(|sandbox| {
        sandbox.outside.write("data/small/file", "small");
        let data = sandbox.outside.path("data").display().to_string();
        let mut follower = sandbox.spawn("grant list --follow");
        let ask = ["grant", "request", "--allow-read", "../data", "--why", "fixtures\x1b[2J\nok"];
        let asker = sandbox.client().args(ask).spawn().unwrap();

        let line = follower.line();
        assert!(line.ends_with(&format!(r#"--allow-read {data} why="fixtures\u{{1b}}[2J\nok""#)), "{line}");
        let id = line.split_once(" pending ").unwrap().0;
        // From anywhere.
        let allow = format!("grant allow {id} --note only\x07 --allow-read {data}/small");
        sandbox.client().current_dir("/").words(&allow).run().ok();
        let asked = finish(asker);
        assert_eq!(asked.ok(), format!("allowed --allow-read {data}/small\n"));
        assert!(asked.stderr.contains(r"note: only\u{7}") && asked.stderr.contains("without the rest"));
        assert!(follower.line().starts_with(&format!("{id} allowed ")));
        assert_eq!(sandbox.sh("cat ../data/small/file").ok(), "small");

        sandbox.execctl(&["grant", "deny", id]).refused("already_settled");
        sandbox.execctl(&["grant", "revoke", id, "--allow-read", "../data"]).refused("invalid_request");
        sandbox.execctl(&["grant", "revoke", id]).ok();
        assert!(follower.line().starts_with(&format!("{id} revoked ")));
        assert_eq!(sandbox.ctl("grant list").ok(), "");
        follower.end();
    });
}

#[test]
fn anything_but_a_yes_fails_and_says_why() {
    each_user(|sandbox| {
        sandbox.outside.mkdir("data");
        let ask = |more: &[&str]| {
            sandbox.execctl(&[&["grant", "request", "--allow-read", "../data", "--why", "x"], more].concat())
        };
        assert!(ask(&["--timeout", "0.001"]).refused("denied").contains("expired"));
        let id = ask(&["--detach"]).ok();
        let id = id.trim();
        sandbox.execctl(&["grant", "deny", id, "--note", "use the mock"]).ok();
        for again in
            [ask(&["--id", id]), ask(&["--id", id, "--detach"]), sandbox.execctl(&["grant", "wait", id])]
        {
            assert!(again.refused("denied").contains("was denied: use the mock"));
        }
        let json = ask(&["--id", id, "--json"]);
        assert_eq!(json.code, Some(1));
        assert_eq!(json.json()["request_grant"]["state"], "GRANT_STATE_DENIED");
    });
}
