//! Requests of every kind fight over a few ids, while the host and execd are killed. The model is small: an id
//! belongs to at most one request, which has at most one effect and one answer.

use super::*;

const POOL: usize = 3;
const BATCHES: usize = 4;

/// The requests that may be sent under `id`. Those with an effect leave a trace that names the id and the request.
fn requests(id: &str) -> Vec<(&'static str, Action)> {
    let command = |kind: &str| sh(&format!("echo {id} >> ../traces/{kind}; touch {kind}-{id}; sleep 0.03"));
    let held = |kind, on_success: Disposition| RunHeld {
        exec: Some(command(kind)),
        on_success: on_success.into(),
        on_failure: Disposition::Abort.into(),
        ..RunHeld::default()
    };

    vec![
        ("exec", command("exec").into()),
        ("detach", Exec { detach: true, ..command("detach") }.into()),
        ("atomic", held("atomic", Disposition::Commit).into()),
        ("dry", held("dry", Disposition::Abort).into()),
        ("write", write(&format!("write-{id}"), id).into()),
        ("mkdir", Mkdir { path: format!("mkdir-{id}"), ..Mkdir::default() }.into()),
        ("branch", CreateBranch { name: format!("new-{id}"), ..CreateBranch::default() }.into()),
        ("commit", Commit { name: format!("old-{id}"), ..Commit::default() }.into()),
        ("abort", Abort { name: format!("old-{id}"), ..Abort::default() }.into()),
        ("grant", asking(reading("/usr")).into()),
        ("refused", commit("nosuch").into()),
        ("refused", kill("nosuch").into()),
        ("query", read("nosuch").into()),
        // These have ids of the user's, apart from the workspace's.
        ("user:start", start("w").into()),
        ("user:rebuild", rebuild("w").into()),
        ("user:gc", Gc::default().into()),
    ]
}

/// By scope and id: the request that has it, and its answer.
#[derive(Default)]
struct Model(BTreeMap<(bool, String), (&'static str, Option<Outcome>)>);

impl Model {
    fn hear(&mut self, kind: &'static str, reply: Reply) {
        let (key, outcome) = ((kind.starts_with("user:"), reply.id), reply.result.unwrap());
        let settled = match &outcome {
            _ if kind == "query" || outcome.is_refusal() => return,
            Outcome::Error(error) if error.is(Code::IdConflict) => return,
            Outcome::Error(error) if error.retry() == Retry::Later || error.is(Code::IdExpired) => return,
            // A replay tells of the branch as it is now, and may try its commit again.
            Outcome::RunHeld(ran) => Some(Exec::wrap(ExecResult {
                pid: ran.pid,
                ending: ran.ending.clone(),
                ..Default::default()
            })),
            _ => Some(outcome),
        };
        let first = self.0.entry(key.clone()).or_insert((kind, settled.clone()));
        assert_eq!(*first, (kind, settled), "{key:?} has two answers");
    }
}

/// The requests that have left a trace of this id, once for each trace.
fn traces(host: &Served, wire: &Wire, id: &str) -> Vec<&'static str> {
    let mut found = Vec::new();
    for kind in ["exec", "detach", "atomic", "dry"] {
        let lines = fs::read_to_string(host.outside.path(format!("traces/{kind}"))).unwrap_or_default();
        found.extend(lines.lines().filter(|line| *line == id).map(|_| kind));
    }
    found.extend(["write", "mkdir", "commit"].into_iter().filter(|it| host.tree.has(format!("{it}-{id}"))));
    let open = wire.call(ListBranches::default()).unwrap().branches;
    let is_open = |name: &str| open.iter().any(|branch| branch.name == format!("{name}-{id}"));
    found.extend(is_open("new").then_some("branch"));
    found.extend((!is_open("old") && !found.contains(&"commit")).then_some("abort"));
    found.extend(wire.call(ShowGrant { request: id.into(), wait: false }).ok().map(|_| "grant"));
    found
}

fn round(host: &mut Served, random: &mut StdRng, round: u64) {
    let ids: Vec<_> = (0..POOL).map(|n| format!("{round}.{n}")).collect();
    let (mut model, wire) = (Model::default(), host.connect().to("w"));
    for id in &ids {
        let branch =
            wire.call(CreateBranch { name: format!("old-{id}"), ..CreateBranch::default() }).unwrap().name;
        let request = Request { branch, ..wire.request("it", write(&format!("commit-{id}"), "")) };
        assert!(wire.exchange(&request).error().is_none());
    }
    for _ in 0..BATCHES {
        let execd = host.connect().to("w").describe().pid;
        let mut sent = Vec::new();
        for _ in 0..random.random_range(3..8) {
            let (id, wire) = (ids.choose(random).unwrap(), host.connect().to("w"));
            let (kind, action) = requests(id).choose(random).unwrap().clone();
            wire.send(id, action);
            sent.push((kind, wire));
        }
        let (after, victim) = (random.random_range(0..sent.len()), random.random_range(0..4));
        for (index, (kind, wire)) in sent.into_iter().enumerate() {
            match victim {
                0 | 1 if index == after => host.kill_and_start(),
                2 if index == after && host.connect().to("w").describe().pid == execd && execd != 0 => {
                    let _ = try_signal(execd, Signal::KILL);
                }
                _ => {}
            }
            wire.recv().into_iter().for_each(|reply| model.hear(kind, reply));
        }
    }
    // Whatever was cut off is now asked again, along with all that must be refused.
    let wire = host.connect().to("w");
    for id in &ids {
        for (kind, action) in requests(id) {
            model.hear(kind, wire.exchange(&wire.request(id, action)));
        }
        let (owner, answer) = &model.0.get(&(false, id.clone())).cloned().unwrap_or(("expired", None));
        let is_certain = !matches!(answer, None | Some(Outcome::Error(_))) && *owner != "detach";
        let found = traces(host, &wire, id);
        let was_killed = matches!(answer, Some(Outcome::Exec(ran)) if ran.ending.is_some() && how(ran) != How::ExitCode(0));
        assert!(
            found.len() <= 1 && (answer.is_none() || found.iter().all(|it| it == owner)),
            "{id} is {owner}'s: {found:?}"
        );
        assert!(found.len() == 1 || !is_certain || was_killed, "{id}: {owner} left no trace");
        assert!(!host.tree.has(format!("dry-{id}")));
    }
}

#[test]
fn an_id_has_one_request_one_effect_and_one_answer_whatever_is_killed() {
    each_host(|host| {
        let policy = writing(host.outside.mkdir("traces"));
        host.connect().call(Create { policy: Some(policy), ..create("w", &host.tree) }).unwrap();
        for seed in 0..setting("EXECD_TEST_SEEDS", 8) {
            println!("seed {seed}");
            round(host, &mut StdRng::seed_from_u64(seed), seed);
            let wire = host.connect().to("w");
            for branch in wire.call(ListBranches::default()).unwrap().branches {
                wire.call(Abort { name: branch.name, list_changes: false }).unwrap();
            }
        }
    });
}
