//! Which steps the host makes of which actions, ids across a rewind, and what each role may ask.

use crate::harness::*;

/// The host's workspace `w`, with history on.
pub fn with_history(host: &Served) -> Wire {
    let policy = Some(Policy { history: true, ..Policy::default() });
    host.workspace(Create { policy, ..create("w", &host.tree) })
}

pub fn checkpoint(name: &str) -> Checkpoint {
    Checkpoint { name: name.into(), delete: false }
}

pub fn rewind(point: &str) -> Rewind {
    Rewind { point: point.into(), ..Rewind::default() }
}

/// The steps of actions, oldest first.
pub fn steps(wire: &Wire) -> Vec<Step> {
    let all = wire.call(History::default()).unwrap().steps;
    all.into_iter().rev().filter(|it| it.kind() == step::Kind::Action).collect()
}

#[test]
fn each_action_with_effects_is_a_step_that_says_what_it_was_and_how_it_ended() {
    let host = Served::new();
    let wire = with_history(&host);
    let with_secrets =
        Exec { env: [("KEY".into(), SECRET.into())].into(), stdin: SECRET.into(), ..sh("exit 3") };
    let (limit, long) = (wire.limit("step_subject_bytes"), format!(": {}", "x".repeat(254)));
    assert_eq!(long.len(), limit);
    let cut = format!("{}…", &long[..limit - 3]);
    let table: [(Action, _, &str, _); _] = [
        (write("a", SECRET).into(), "write", "a", "ok"),
        (rename("a", "b").into(), "rename", "a -> b", "ok"),
        (argv(&["echo", "two words"]).into(), "exec", "echo 'two words'", "ok"),
        (with_secrets.into(), "exec", "exit 3", "exit 3"),
        (sh("kill -9 $$").into(), "exec", "kill -9 $$", "signal 9"),
        (Exec { timeout_ms: 1, ..sh("sleep 600") }.into(), "exec", "sleep 600", "timed out"),
        (Exec { detach: true, ..sh("sleep 600") }.into(), "exec", "sleep 600", "started"),
        (kill("id-6").into(), "kill", "id-6", "ok"),
        (sh(&long).into(), "exec", &long, "ok"),
        (sh(&format!("{long}x")).into(), "exec", &cut, "ok"),
    ];
    let mut wanted = Vec::new();
    for (n, (action, name, subject, ending)) in table.into_iter().enumerate() {
        let id = format!("id-{n}");
        assert!(wire.try_send(&id, action).unwrap().error().is_none());
        wanted.push([id, name.into(), subject.into(), ending.into()]);
    }
    wire.call(read("b")).unwrap();
    refused(wire.call(remove("missing")), Code::NotFound);
    let made = steps(&wire).into_iter().map(|it| [it.id, it.action, it.subject, it.ending]);
    assert_eq!(Vec::from_iter(made), wanted);
}

#[test]
fn an_old_id_replays_after_a_rewind_and_a_rewinds_id_runs_once() {
    each_host(|host| {
        let wire = with_history(host);
        wire.call_as("named", checkpoint("empty")).unwrap();
        wire.call_as("made", sh("touch a")).unwrap();
        wire.call_as("back", rewind("empty")).unwrap();
        wire.sh("touch later");
        let before = steps(&wire);
        for restarts in [false, true] {
            if restarts {
                host.kill_and_start();
            }
            let wire = host.connect().to("w");
            assert!(wire.call_as("made", sh("touch a")).unwrap().replayed);
            assert!(wire.call_as("back", rewind("empty")).unwrap().replayed);
            assert!(wire.call_as("named", checkpoint("empty")).unwrap().replayed);
            refused(wire.call_as("back", rewind("made")), Code::IdConflict);
            assert!(!host.tree.has("a") && host.tree.has("later"));
            assert_eq!(steps(&wire), before);
        }
        let log = host.connect().log();
        assert_eq!(log.iter().filter(|it| it.action == "rewind" && it.subject == "empty").count(), 1);
    });
}

#[test]
fn an_action_that_is_sent_behind_a_rewind_starts_after_it() {
    let host = Served::new();
    let wire = with_history(&host);
    wire.call(checkpoint("empty")).unwrap();
    wire.sh("seq 200 | xargs touch");
    wire.send("back", rewind("empty"));
    wire.send("next", sh("ls"));
    wire.answer::<Rewind>("back").unwrap();
    assert_eq!(text(&wire.answer::<Exec>("next").unwrap().result, false), "");
}

#[test]
fn a_step_says_whether_a_connection_left_the_cell() {
    skip_unless!(installed("curl"));
    let (server, host) = (Server::at("127.0.0.1:0", None), Served::new());
    let port = server.address.port();
    let policy = Some(Policy { history: true, allow_port: vec![port.into()], ..Policy::default() });
    let wire = host.workspace(Create { policy, ..create("w", &host.tree) });
    wire.call(checkpoint("start")).unwrap();
    wire.sh("curl -s refused.test; touch offline");
    wire.call_as("online", sh(&format!("curl -fsS -o fetched localhost:{port}"))).unwrap();
    wire.call(write("written", "")).unwrap();
    assert_eq!(Vec::from_iter(steps(&wire).iter().map(|it| it.used_network)), [false, false, true, false]);

    host.ctl_sh("-w w --id held run --atomic", &format!("curl -fsS -o held localhost:{port}")).ok();
    let held = steps(&wire).pop().unwrap();
    assert_eq!((&*held.id, &*held.ending, held.changes.unwrap().total), ("held", "ok", 1));
    assert_has(&held.subject, &["curl"]);

    let rewound = wire.call(rewind("start")).unwrap();
    assert_eq!(Vec::from_iter(rewound.used_network.iter().map(|it| &*it.id)), ["held", "online"]);
    assert!(host.tree.snapshot().is_empty());
}

#[test]
fn an_agent_may_rewind_and_may_not_erase() {
    let (host, operator) = Served::ready();
    let agent = host.connect();
    agent.call(Narrow { name: "w".into() }).unwrap();
    agent.call(SetHistory { on: true }).unwrap();
    agent.call(checkpoint("kept")).unwrap();
    agent.call_as("made", write("a", "text\n")).unwrap();
    agent.call(StepDiff { point: "made".into(), ..StepDiff::default() }).unwrap();

    let (delete, drop) =
        (Checkpoint { delete: true, ..checkpoint("kept") }, DropHistory { path: "a".into() });
    refused(agent.call(delete.clone()), Code::Denied);
    refused(agent.call(drop.clone()), Code::Denied);
    refused(agent.call(Rewind { force: true, ..rewind("kept") }), Code::Denied);
    refused(agent.call(SetHistory { on: false }), Code::Denied);
    refused(agent.call(EndStep::default()), Code::Denied);
    agent.call(rewind("kept")).unwrap();
    assert!(!host.tree.has("a"));

    operator.call(delete).unwrap();
    operator.call(drop).unwrap();
    assert_eq!(operator.call(SetHistory { on: false }).unwrap().history, None);
}
