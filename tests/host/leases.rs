//! Leases, and the steps that their holders mark, on the wire.

use super::*;

/// A connection that acts in a branch of an unnamed workspace, or with no name in place.
struct Tenant {
    wire: Wire,
    branch: &'static str,
}

impl Tenant {
    fn new(host: &Served, branch: &'static str) -> Self {
        let wire = host.connect();
        let name = wire.call(open(&host.tree)).unwrap().name;
        let wire = wire.to(&name);
        if !branch.is_empty() {
            let _ = wire.call(CreateBranch { name: branch.into(), ..CreateBranch::default() });
        }
        Self { wire, branch }
    }

    fn call<C: Call>(&self, action: C) -> Result<C::Result> {
        let request = Request { branch: self.branch.into(), ..self.wire.request(&fresh_id(), action) };
        C::unwrap(self.wire.exchange(&request).result.unwrap())
    }

    fn sh(&self, line: &str) -> String {
        text(&self.call(sh(&format!("{line} 2>/dev/null"))).unwrap(), false)
    }

    fn release(&self) {
        self.call(Lease { release: true, ..Lease::default() }).unwrap();
    }

    /// Starts a command that runs each line of `todo` in the kept directory, as an agent runs its tools.
    fn start_agent(&self, host: &Served) {
        self.call(Lease { directory: "a".into(), ..Lease::default() }).unwrap();
        let line = "d=/.execd/agent; : >$d/up; while :; do [ -e $d/todo ] && . $d/todo && rm $d/todo; sleep 0.01; done";
        let caller = Some(Caller { background_after_ms: Some(0), ..Caller::default() });
        let request = self.wire.request("agent", Exec { caller, ..sh(line) });
        self.wire.send_request(&Request { branch: self.branch.into(), ..request });
        eventually("the agent runs", || kept(host).join("up").exists());
    }

    fn mark(&self, step: &str, ends: bool) {
        let (step, action, subject) = (step.into(), "Bash".into(), format!("tool {step}"));
        self.call(MarkStep { step, ends, action, subject, runs_command: true, ..MarkStep::default() })
            .unwrap();
    }

    fn tool(&self, host: &Served, step: &str, line: &str) {
        self.mark(step, false);
        agent_does(host, line);
        self.mark(step, true);
    }

    fn steps(&self) -> Vec<String> {
        let steps = self.call(History::default()).unwrap().steps;
        steps.into_iter().filter(|it| it.action == "Bash").map(|it| it.id).collect()
    }
}

fn kept(host: &Served) -> PathBuf {
    host.folders().iter().map(|it| it.join("kept/a")).find(|it| it.exists()).unwrap()
}

fn agent_does(host: &Served, line: &str) {
    let kept = kept(host);
    fs::write(kept.join("next"), format!("{line}; true")).unwrap();
    fs::rename(kept.join("next"), kept.join("todo")).unwrap();
    eventually("the agent has done it", || !kept.join("todo").exists());
}

fn with_secret(server: &Server) -> Lease {
    let more = Policy { secrets: vec![format!("KEY@{}", server.address)], ..Policy::default() };
    let caller = Caller { secrets: [("KEY".into(), "made-up-key".into())].into(), ..Caller::default() };
    Lease { more: Some(more), caller: Some(caller), ..Lease::default() }
}

#[test]
fn a_lease_gives_one_cell_more_until_it_is_released_or_its_connection_closes() {
    each_host(|host| {
        host.outside.mkdir("data").write("file", "seen");
        let lease = Lease {
            more: Some(reading(host.outside.path("data"))),
            directory: "a".into(),
            ..Lease::default()
        };
        let look = "cat ../data/file /.execd/agent/talk";
        for (branch, other) in [("b", ""), ("", "b")] {
            let (tenant, beside, same) =
                (Tenant::new(host, branch), Tenant::new(host, other), Tenant::new(host, branch));
            assert_eq!(tenant.call(lease.clone()).unwrap().directory, "/.execd/agent");
            tenant.sh("printf ' said' > /.execd/agent/talk");
            assert_eq!((tenant.sh(look), beside.sh(look)), ("seen said".into(), "".into()));
            refused(same.call(lease.clone()), Code::Busy);
            tenant.release();
            assert_eq!(tenant.sh(look), "");

            tenant.call(lease.clone()).unwrap();
            assert_eq!(same.sh(look), "seen said");
            drop(tenant);
            eventually("the lease has ended", || {
                same.call(sh(look)).is_ok_and(|it| !text(&it, false).contains("seen"))
            });
            let changes = same.wire.call(Changes { name: "b".into(), ..Changes::default() }).unwrap();
            assert_eq!(changes.total, 0);
        }
    });
}

#[test]
fn a_leased_branch_has_its_own_policy_and_leaves_the_workspaces_free() {
    each_host(|host| {
        host.tree.write_each(&[".env", "notes"], "x");
        host.outside.mkdir("data").write("file", "seen");
        let wide =
            host.begin(&format!("--allow-read {} run", path_str(host.outside.path("data"))), "echo up; cat");
        let tenant = Tenant::new(host, "b");
        let base = Policy { hide: vec![".env".into()], ..Policy::default() };
        tenant.call(Lease { base: Some(base), ..Lease::default() }).unwrap();
        assert_eq!(tenant.sh("cat ../data/file .env notes"), "x");
        finish(wide).ok();

        tenant.call(Exec { detach: true, ..sh("sleep 600") }).unwrap();
        assert_eq!(host.ctl("--hide notes run -- cat .env").ok(), "x");
        assert_eq!(
            (tenant.call(Ps::default()).unwrap().running, tenant.sh("cat .env notes")),
            (1, "x".into())
        );
        host.ctl("--hide notes --branch b run -- cat notes").refused("busy");
        host.ctl("--hide notes --branch b rm notes").refused("busy");
        tenant.release();
        assert_eq!(tenant.call(Ps::default()).unwrap().running, 0);
        assert_eq!(host.ctl_sh("--branch b run", "cat .env 2>/dev/null; cat notes").ok(), "x");
    });
}

#[test]
fn only_its_holder_starts_commands_beside_a_leases_secret() {
    let (host, server) = (Served::new(), Server::start());
    for branch in ["b", ""] {
        let (tenant, other) = (Tenant::new(&host, branch), Tenant::new(&host, branch));
        other.wire.exchange(&Request {
            branch: branch.into(),
            ..other.wire.request("early", Exec { detach: true, ..sh("sleep 600") })
        });
        refused(tenant.call(with_secret(&server)), Code::Busy);
        other.call(kill("early")).unwrap();
        refused(tenant.call(Lease { caller: None, ..with_secret(&server) }), Code::NotFound);

        tenant.call(with_secret(&server)).unwrap();
        assert!(refused(other.call(sh("true")), Code::Busy).message.contains("KEY"));
        other.call(write("note", "x")).unwrap();
        assert_eq!(tenant.sh("cat note"), "x");
        tenant.release();
        assert_eq!(other.sh("echo \"[$KEY]\""), "[]\n");
    }
}

#[test]
fn an_agent_another_user_and_a_named_workspaces_policy_are_no_way_to_a_lease() {
    let host = Served::new();
    let wire = host.with_workspace();
    let base = Some(Policy { writable_git_config: true, ..Policy::default() });
    refused(wire.call(Lease { base: base.clone(), ..Lease::default() }), Code::InvalidRequest);
    refused(wire.call(Lease { more: base, ..Lease::default() }), Code::InvalidRequest);
    refused(wire.call(Lease { directory: "../home-1".into(), ..Lease::default() }), Code::InvalidRequest);
    refused(wire.call(MarkStep { step: "s".into(), ..MarkStep::default() }), Code::WrongPhase);
    wire.call(Narrow { name: "w".into() }).unwrap();
    refused(wire.call(Lease::default()), Code::Denied);
    refused(wire.call(GiveSecrets::default()), Code::Denied);

    skip_unless!(is_root());
    let alice = Sandbox::new(Some(ALICE));
    host.connect_as(ALICE).call(create("hers", &alice.tree)).unwrap();
    let root = host.connect().to(&format!("{ALICE}/hers"));
    refused(root.call(Lease::default()), Code::Denied);
    refused(root.call(GiveSecrets::default()), Code::Denied);
}

#[test]
fn marked_steps_can_be_rewound_and_the_owners_edits_between_them_stay() {
    for branch in ["b", ""] {
        each_host(|host| {
            host.tree.write_each(&["a", "mine"], "old\n");
            let tenant = Tenant::new(host, branch);
            tenant.wire.call(SetHistory { on: true }).unwrap();
            tenant.start_agent(host);
            tenant.tool(host, "first", "echo new > b");
            tenant.steps();
            host.tree.write("mine", "saved\n");
            tenant.tool(host, "looks", "cp mine /.execd/agent/seen");
            assert_eq!(fs::read_to_string(kept(host).join("seen")).unwrap(), "saved\n");
            tenant.tool(host, "second", "rm a");
            assert_eq!(tenant.steps(), ["second", "first"]);
            host.tree.write("late", "mine\n");
            fs::write(kept(host).join("next"), "exit").unwrap();
            fs::rename(kept(host).join("next"), kept(host).join("todo")).unwrap();
            tenant.wire.answer::<Exec>("agent").unwrap();

            tenant.call(Rewind { point: "first".into(), ..Rewind::default() }).unwrap();
            assert_eq!(tenant.sh("cat a b mine late"), "old\nnew\nsaved\nmine\n");
        });
    }
}

#[test]
fn a_step_that_was_never_begun_gets_what_changed_and_a_new_hidden_file_is_shut_before_a_step() {
    let host = Served::new();
    let tenant = Tenant::new(&host, "");
    tenant
        .wire
        .call(Open {
            policy: Some(Policy { hide: vec![".env".into()], history: true, ..Policy::default() }),
            ..open(&host.tree)
        })
        .unwrap();
    tenant.start_agent(&host);
    agent_does(&host, "echo x > made");
    tenant.mark("after", true);
    assert_eq!(tenant.steps(), ["after"]);

    host.tree.write(".env", SECRET);
    tenant.tool(&host, "peek", "cat .env > copy; echo {} > .claude/settings.json");
    assert_eq!((host.tree.read("copy"), host.tree.has(".claude/settings.json")), ("".into(), false));
}

#[test]
fn a_temporary_grant_reaches_only_the_agent_that_asked_for_one_tool_or_until_it_ends() {
    let host = Served::new();
    host.outside.mkdir("data").write("file", "seen");
    let (tenant, beside) = (Tenant::new(&host, "b"), Tenant::new(&host, ""));
    tenant.start_agent(&host);
    let sees = |step: &str| {
        tenant.tool(&host, step, "cat ../data/file > /.execd/agent/seen");
        fs::read_to_string(kept(&host).join("seen")).unwrap() == "seen"
    };
    let grant = |term: GrantTerm| {
        let asked = tenant.call(asking(reading(host.outside.path("data")))).unwrap();
        assert_eq!(asked.branch, "b");
        beside.call(AllowGrant { term: term.into(), ..allow(&asked.request) }).unwrap().request
    };
    let is_revoked = |request: &str| {
        beside.call(ShowGrant { request: request.into(), wait: false }).unwrap().state()
            == GrantState::Revoked
    };

    let once = grant(GrantTerm::Command);
    assert_eq!(beside.sh("cat ../data/file"), "");
    for ends in [false, true] {
        tenant.call(MarkStep { step: "read".into(), ends, ..MarkStep::default() }).unwrap();
    }
    assert_eq!([sees("one"), sees("two")], [true, false]);
    eventually("it is revoked", || is_revoked(&once));

    let lasting = grant(GrantTerm::Agent);
    assert_eq!(([sees("three"), sees("four")], beside.sh("cat ../data/file")), ([true; 2], "".into()));
    let again =
        [&tenant, &beside].map(|it| it.call(asking(reading(host.outside.path("data")))).unwrap().state());
    assert_eq!(again, [GrantState::Covered, GrantState::Pending]);
    drop(tenant);
    eventually("it is revoked", || is_revoked(&lasting));
    assert_eq!(Tenant::new(&host, "b").sh("cat ../data/file"), "");
}
