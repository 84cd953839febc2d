//! `history`, `checkpoint` and `rewind` on the command line, and the Rust client's calls.

use crate::harness::*;

/// Runs a test in place and on a branch, with the flag that leads there. `file` holds the numbers 1 to 9.
fn each_place(test: impl Fn(&Sandbox, &str)) {
    for place in ["--history", "--branch=b"] {
        each_user(|sandbox| {
            sandbox.tree.sh("seq 9 > file; echo out > .gitignore");
            sandbox.tree.commit_all();
            if place != "--history" {
                sandbox.ctl("branch create b").ok();
            }
            test(sandbox, place);
        });
    }
}

#[test]
fn steps_are_listed_and_shown_as_diffs() {
    each_place(|sandbox, place| {
        let ctl = |words: &str| sandbox.ctl(&format!("{place} {words}"));
        sandbox.ctl_sh(&format!("{place} run"), "echo 10 >> file; mkdir empty; exit 3");
        assert_eq!(ctl("checkpoint").ok(), "c1\n");
        sandbox.tree.write("mine", "");
        ctl("--id make-many run touch a b c d e").ok();

        let listed = ctl("history").ok();
        let lines: Vec<_> = listed.lines().map(|line| line.split_once("  ").unwrap()).collect();
        let said: Vec<_> = lines.iter().take(4).map(|(_, said)| *said).collect();
        let wanted = [
            "exec touch a b c d e  (ok)  A a, A b, A c, and 2 more",
            "by the owner  A mine",
            "[c1]  checkpoint  (ok)",
            "exec sh -c 'echo 10 >> file; mkdir empty; exit 3'  (exit 3)  A empty/, M file",
        ];
        assert_eq!(said, wanted, "{listed}");
        let (named, short) = (lines[0].0, lines[3].0);
        assert_eq!((named, short.len()), ("make-many", 8));
        assert_eq!(ctl("history -n 2").ok().lines().count(), 2);
        let json = ctl("--json history -n 4").json();
        assert!(json["history"]["steps"][3]["id"].as_str().unwrap().starts_with(short));

        let diff = ctl(&format!("history {short}"));
        assert!(diff.ok().starts_with("diff --git a/file b/file\n") && diff.ok().ends_with(" 9\n+10\n"));
        assert_eq!(diff.stderr, "left out: A empty/: an empty directory\n");
        assert_eq!(ctl(&format!("history {short} --stat")).ok(), "M file +1 -0\n1 file changed, +1 -0\n");
        ctl("history nowhere").refused("not_found");

        let mut person =
            Person::starts(sandbox.client().args([place, "history", short]).env("PAGER", "sed s/^/:/"));
        assert_eq!(person.waits(), Some(0));
        assert_has(&person.seen, &[":\x1b[32m+10\x1b[m", ":left out: A empty/"]);
    });
}

#[test]
fn a_rewind_says_what_it_does_and_how_to_take_it_back() {
    each_place(|sandbox, place| {
        let ctl = |words: &str| sandbox.ctl(&format!("{place} {words}"));
        assert_eq!(ctl("checkpoint start").ok(), "start\n");
        ctl("checkpoint start").refused("exists");
        sandbox.ctl_sh(&format!("{place} --id work run"), "sed -i s/1/one/ file; touch new").ok();

        let dry = ctl("rewind --before work --dry-run");
        assert_eq!(dry.ok() + &dry.stderr, "M file\nD new\nwould rewind to before work: 1 step, 2 paths\n");
        ctl("stat new").ok();
        let rewound = ctl("--id back rewind start");
        assert_eq!(rewound.ok(), "M file\nD new\nrewound to start: 1 step, 2 paths\n");
        ctl("stat new").refused("not_found");

        let way_back = rewound.stderr.strip_prefix("to take this back: execctl ").unwrap();
        sandbox.ctl(way_back.trim()).ok();
        assert_eq!(ctl("--json --id back rewind start").json()["replayed"], true);
        ctl("stat new").ok();

        assert_eq!(ctl("checkpoint --delete start").ok(), "deleted the checkpoint start\n");
        ctl("rewind start").refused("not_found");
    });
}

#[test]
fn a_rewind_names_the_network_and_merges_and_shows_both_sides_of_a_conflict() {
    let server = Server::start();
    each_user(|sandbox| {
        let flags = format!("--history {}", server.allowed());
        let ctl = |words: &str| sandbox.ctl(&format!("{flags} {words}"));
        sandbox.tree.sh("seq 9 > file");
        let line = format!("curl -s http://{} && sed -i s/1/theirs/ file", server.address);
        sandbox.ctl_sh(&format!("{flags} --id fetch run"), &line).ok();
        assert_has(&ctl("history -n 1").ok(), &["(ok, used the network)  M file\n"]);

        sandbox.tree.sh("sed -i s/9/nine/ file");
        let dry = ctl("rewind --before fetch --dry-run").stderr;
        assert_has(&dry, &["merged: file\n", "used the network, which no rewind takes back: fetch  exec sh"]);
        sandbox.tree.sh("sed -i s/theirs/mine/ file");
        assert_has(ctl("rewind --before fetch").refused("conflict"), &["\n    ", "mine\n", "--force"]);
        ctl("rewind --before fetch --force").ok();
        assert!(sandbox.tree.read("file").starts_with("1\n"));
    });
}

#[test]
fn a_dropped_path_leaves_the_diffs_and_is_named_as_not_covered() {
    each_place(|sandbox, place| {
        let ctl = |words: &str| sandbox.ctl(&format!("{place} {words}"));
        sandbox.ctl_sh(&format!("{place} --id leak run"), "echo made-up > key; touch other").ok();
        ctl("history leak drop key").refused("invalid_request");
        assert_has(&ctl("history leak").ok(), &["made-up"]);
        let dropped = ctl(&format!("history drop {}", sandbox.tree.path("key").display())).ok();
        assert!(dropped.starts_with("dropped key from 1 step, which frees "), "{dropped}");
        assert!(!ctl("history leak --all").ok().contains("made-up"));
        assert_eq!(ctl("history").stderr, "not covered: key\n");
        assert_has(&ctl("rewind --before leak").stderr, &["not restored: key: "]);
        assert_eq!(ctl("read key").ok(), "made-up\n");
    });
}

#[test]
fn no_id_command_or_name_reaches_the_terminal_raw() {
    let (sandbox, odd) = (Sandbox::new(None), "a\x1b[2J\n\u{202e}b");
    let (step, back) = (format!("{odd}1"), format!("{odd}2"));
    sandbox.execctl(&["--history", "--id", &step, "run", "touch", odd]).ok();
    let rewind = ["--id", &back, "rewind", "--before", &step];
    for (words, lines) in [(&["history", "-n1"][..], 1), (&["history", &step, "--stat"], 2), (&rewind, 3)] {
        let ran = sandbox.execctl(words);
        let said = ran.ok() + &ran.stderr;
        assert!(!said.contains(['\x1b', '\u{202e}']) && said.lines().count() == lines, "{said:?}");
    }
}

#[test]
fn a_short_id_names_one_step_even_beside_steps_that_are_not_listed() {
    let sandbox = Sandbox::new(None);
    for (id, path) in [("0123456789-a-long-id", "a"), ("0123456789-b-long-id", "b")] {
        sandbox.execctl(&["--history", "--id", id, "mkdir", path]).ok();
    }
    assert!(sandbox.ctl("history -n 1").ok().starts_with("0123456789-b  "));
    sandbox.ctl("rewind --before 0123456789-b").ok();
    assert_eq!(sandbox.tree.sh("ls"), "a\n");
}

#[tokio::test]
async fn the_rust_client_joins_pages_rewinds_and_forks() {
    let sandbox = Sandbox::new(None);
    let cell = sandbox.hold();
    let host = Client::connect(&sandbox.own_socket()).await.unwrap();
    let opened = host.call(Open { caller: at_home(&sandbox.home), ..open(&sandbox.tree) }).await.unwrap();
    let workspace = host.in_workspace(&opened.name, &opened.incarnation);
    refused(workspace.fork("f", "").await, Code::InvalidRequest);
    let branch =
        workspace.create_branch(CreateBranch { name: "b".into(), ..Default::default() }).await.unwrap();

    // With long names, this many steps take more than a page.
    let (directory, steps) = (["d".repeat(200), "e".repeat(200)].join("/"), 160);
    for step in 0..steps {
        branch.call(write(&format!("{directory}/{step}"), "x")).await.unwrap();
    }
    assert_ne!(branch.call(History::default()).await.unwrap().cursor, "");
    branch.call(write("a", "then")).await.unwrap();
    let point = branch.checkpoint("").await.unwrap().checkpoint;
    let all = branch.history().await.unwrap();
    assert_eq!(all.steps.iter().filter(|step| step.action == "write").count(), steps + 1);
    let limit = all.steps.len() as u32 - 1;
    let most = branch.history_as("most", History { limit, ..History::default() }).await.unwrap();
    assert!(most.result.steps == all.steps[..limit as usize]);

    let now = branch.call_as("now", write("a", "now")).await.unwrap().id;
    assert_has(str::from_utf8(&branch.step_diff(&now).await.unwrap().patch).unwrap(), &["-then", "+now"]);
    let fork = branch.fork("f", &point).await.unwrap();
    assert_eq!(fork.call(read("a")).await.unwrap().data, "then");
    let rewound = branch.rewind(&point).await.unwrap();
    assert_eq!(branch.call(read("a")).await.unwrap().data, "then");
    branch.rewind_before(&rewound.id).await.unwrap();
    assert_eq!(branch.call(read("a")).await.unwrap().data, "now");
    assert!(branch.drop_history("a").await.unwrap().steps > 0);
    finish(cell).ok();
}
