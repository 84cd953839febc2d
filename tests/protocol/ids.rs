//! What execd answers to an id that it has seen, and how much it remembers.

use futures_util::future::join_all;

use super::*;

fn held(line: &str) -> Exec {
    Exec { keep_stdin: true, ..sh(&format!("cat; {line}")) }
}

async fn release(daemon: &Daemon, command: &str) {
    daemon.call(Input { command: command.into(), close: true, ..Input::default() }).await.unwrap();
}

/// Takes `count` ids with an action that costs next to nothing.
async fn use_ids(daemon: &Daemon, count: usize) {
    for batch in (0..count).step_by(256) {
        let calls = (batch..count.min(batch + 256)).map(|_| daemon.call_as(&fresh_id(), mkdir("dir")));
        assert!(join_all(calls).await.iter().all(Result::is_ok));
    }
}

#[tokio::test]
async fn a_finished_action_is_replayed_whether_it_went_well_or_badly() {
    let daemon = Daemon::start();
    for (id, line) in [("well", "echo ran >> log; echo $$"), ("badly", "echo ran >> log; exit 3")] {
        let first = daemon.call_as(id, sh(line)).await.unwrap();
        let again = daemon.call_as(id, sh(line)).await.unwrap();
        assert_eq!((first.replayed, again.replayed, first.result), (false, true, again.result));
    }
    assert_eq!(daemon.tree.read("log"), "ran\nran\n");

    daemon.call_as("write", write("file", "first")).await.unwrap();
    daemon.tree.write("file", "the owner's");
    assert!(daemon.call_as("write", write("file", "first")).await.unwrap().replayed);
    assert_eq!(daemon.tree.read("file"), "the owner's");
}

#[tokio::test]
async fn a_running_action_is_joined_and_its_id_is_not_given_to_another() {
    let daemon = Daemon::start();
    let [first, second] = [(); 2].map(|()| daemon.call_as("it", held("echo ran >> log")));
    failed(daemon.call_as("it", write("file", "")).await, Code::IdConflict);
    failed(daemon.call(Recall { id: "it".into() }).await, Code::Busy);
    daemon.call(Forget { ids: vec!["it".into()], all: true }).await.unwrap();
    let third = daemon.call_as("it", held("echo ran >> log"));
    release(&daemon, "it").await;

    let answers: Vec<_> = join_all([first, second, third]).await.into_iter().map(Result::unwrap).collect();
    assert_eq!(answers.iter().filter(|answer| answer.replayed).count(), 2);
    assert!(answers.iter().all(|answer| answer.result == answers[0].result));
    assert_eq!((&*daemon.tree.read("log"), daemon.tree.has("file")), ("ran\n", false));
}

#[tokio::test]
async fn a_refusal_leaves_the_id_free() {
    let daemon = Daemon::start();

    let refusal = failed(daemon.call_as("it", remove("file")).await, Code::NotFound);
    assert_eq!((refusal.effect(), &*refusal.action), (Effect::None, "remove"));
    failed(daemon.call_as("it", write("../file", "")).await, Code::OutsideWorkspace);
    daemon.tree.write("file", "");
    assert!(!daemon.call_as("it", remove("file")).await.unwrap().replayed);
    assert!(!daemon.tree.has("file"));
}

#[tokio::test]
async fn another_request_under_a_used_id_is_a_conflict_but_another_caller_is_not() {
    let daemon = Daemon::start();
    daemon.call_as("it", write("file", "first")).await.unwrap();
    failed(daemon.call_as("it", write("file", "second")).await, Code::IdConflict);
    failed(daemon.call_as("it", read("file")).await, Code::IdConflict);
    assert_eq!(daemon.tree.read("file"), "first");
    assert!(daemon.call_as("it", write("file", "first")).await.unwrap().replayed);

    daemon.call_as("run", sh("true")).await.unwrap();
    let caller = Some(Caller { env: [("TERM".into(), "vt100".into())].into(), ..Caller::default() });
    assert!(daemon.call_as("run", Exec { caller, ..sh("true") }).await.unwrap().replayed);
}

#[tokio::test]
async fn recall_tells_without_running_and_forget_frees_only_what_it_names() {
    let daemon = Daemon::start();
    let recall = async |id: &str| daemon.call(Recall { id: id.into() }).await.unwrap().reply;
    assert!(recall("a").await.is_empty());
    let first = daemon.send(request("a", write("a", "a"))).await.unwrap();
    daemon.call_as("b", write("b", "b")).await.unwrap();
    assert_eq!(Reply::decode(recall("a").await).unwrap().result, first.result);

    daemon.call(Forget { ids: vec!["a".into(), "unknown".into()], all: false }).await.unwrap();
    assert!(recall("a").await.is_empty() && !recall("b").await.is_empty());
    assert!(!daemon.call_as("a", write("a", "other")).await.unwrap().replayed);
    daemon.call(Forget { ids: vec![], all: true }).await.unwrap();
    assert!(recall("a").await.is_empty() && recall("b").await.is_empty());
}

#[tokio::test]
async fn an_action_whose_reply_was_evicted_by_count_never_runs_again() {
    let daemon = Daemon::start();
    daemon.call_as("old", write("file", "first")).await.unwrap();
    daemon.tree.write("file", "the owner's");
    use_ids(&daemon, limit(&daemon, "kept_replies").await - 1).await;
    assert!(daemon.call_as("old", write("file", "first")).await.unwrap().replayed);

    use_ids(&daemon, 1).await;
    let expired = failed(daemon.call_as("old", write("file", "first")).await, Code::IdExpired);
    assert_eq!((expired.effect(), expired.retry()), (Effect::Unknown, Retry::Never));
    failed(daemon.call(Recall { id: "old".into() }).await, Code::IdExpired);
    failed(daemon.call_as("old", write("file", "second")).await, Code::IdConflict);
    assert_eq!(daemon.tree.read("file"), "the owner's");
}

#[tokio::test]
async fn replies_are_evicted_oldest_first_as_soon_as_their_bytes_pass_the_limit() {
    let daemon = Daemon::start();
    let (limit, mut kept) = (limit(&daemon, "kept_reply_bytes").await, 0);
    let loud = |number: usize| daemon.send(request(&number.to_string(), sh("head -c 99000 /dev/zero")));
    for number in 0.. {
        kept += loud(number).await.unwrap().encoded_len();
        if kept > limit {
            break;
        }
        assert!(loud(0).await.unwrap().replayed);
    }
    assert!(loud(0).await.unwrap().error().unwrap().is(Code::IdExpired));
    assert!(loud(1).await.unwrap().replayed);
}

#[tokio::test]
async fn an_evicted_query_runs_again_and_queries_push_out_nothing_else() {
    let daemon = Daemon::start();
    daemon.call_as("write", write("file", "old")).await.unwrap();
    let query = async || daemon.call_as("query", read("file")).await.unwrap().result.data;
    assert_eq!(query().await, "old");
    daemon.tree.write("file", "new");
    for _ in 1..limit(&daemon, "kept_query_replies").await {
        daemon.call(read("file")).await.unwrap();
    }
    assert_eq!(query().await, "old");
    daemon.call(read("file")).await.unwrap();
    assert_eq!(query().await, "new");

    daemon.tree.write("file", "newer");
    daemon.tree.write("large", vec![b'x'; 100_000]);
    let (limit_bytes, mut kept) = (limit(&daemon, "kept_query_reply_bytes").await, 0);
    while kept <= limit_bytes {
        assert_eq!(query().await, "new");
        kept += daemon.send(request(&fresh_id(), read("large"))).await.unwrap().encoded_len();
    }
    assert_eq!(query().await, "newer");

    for _ in 0..=limit(&daemon, "kept_reply_bytes").await / 100_000 {
        daemon.call(read("large")).await.unwrap();
    }
    assert!(daemon.call_as("write", write("file", "old")).await.unwrap().replayed);
}

#[tokio::test]
#[ignore = "takes half a minute in a debug build"]
async fn with_no_room_for_ids_new_work_is_refused_until_some_are_forgotten() {
    let daemon = Daemon::start();
    daemon.call_as("running", Exec { detach: true, ..held("true") }).await.unwrap();
    use_ids(&daemon, limit(&daemon, "remembered_ids").await - 2).await;
    daemon.call_as("last", write("file", "last")).await.unwrap();

    let full = failed(daemon.call_as("more", write("file", "more")).await, Code::Busy);
    assert_eq!(full.effect(), Effect::None);
    assert!(daemon.call_as("last", write("file", "last")).await.unwrap().replayed);
    assert_eq!(daemon.call(read("file")).await.unwrap().data, "last");
    daemon.call(Kill { command: "running".into(), grace_ms: None }).await.unwrap();

    daemon.call(Forget { ids: vec!["last".into()], all: false }).await.unwrap();
    daemon.call_as("more", write("file", "more")).await.unwrap();
    failed(daemon.call(write("file", "yet more")).await, Code::Busy);
}

#[tokio::test]
async fn with_too_many_requests_in_flight_only_relief_gets_through() {
    let daemon = Daemon::start();
    let limit = limit(&daemon, "requests_in_flight").await;
    let mut waiting: Vec<_> = (1..limit).map(|_| daemon.call_as("it", held("true"))).collect();
    daemon.call(Hello {}).await.unwrap();
    waiting.push(daemon.call_as("it", held("true")));
    let busy = failed(daemon.call_as("late", write("file", "")).await, Code::Busy);
    assert_eq!((busy.effect(), busy.retry()), (Effect::None, Retry::Later));

    daemon.call(Kill { command: "it".into(), grace_ms: None }).await.unwrap();
    assert!(join_all(waiting).await.iter().all(Result::is_ok));
    assert!(!daemon.call_as("late", write("file", "")).await.unwrap().replayed);
}

/// Hosts store digests, so one that changed would turn each retry across an upgrade into a conflict.
#[test]
fn digests_are_pinned_to_the_documented_bytes() {
    let hex = |digest: &[u8]| digest.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let uploaded = Uploaded { handle: "any".into(), hash: "h".into() };
    let content = Some(Content { source: Some(content::Source::Upload(uploaded)) });
    let env = [("B", "2"), ("A", "1")].map(|(name, value)| (name.into(), value.into())).into();
    let cases: [(Action, &[u8], &str); 3] = [
        (
            write("a", "x").into(),
            b"\xaa\x01\x08\x0a\x01a\x12\x03\x0a\x01x",
            "01c0b435b977a96537cd15c8ac173dbb97",
        ),
        (
            Write { content, ..write("a", "") }.into(),
            b"\xaa\x01\x0a\x0a\x01a\x12\x05\x12\x03\x12\x01h",
            "017b4c09895cf4f7a2f2f8fd5224732916",
        ),
        (
            Exec { env, caller: Some(Caller::default()), ..sh("x") }.into(),
            b"\xc2\x02\x13\x12\x01x\x22\x06\x0a\x01A\x12\x011\x22\x06\x0a\x01B\x12\x012",
            "01e1b9de7be504ea60010e6612444d77a2",
        ),
    ];
    for (action, covered, golden) in &cases {
        assert_eq!(hex(&Digest::of(action).0), format!("01{}", &blake3::hash(covered).to_hex()[..32]));
        assert_eq!(hex(&Digest::of(action).0), *golden);
    }
}
