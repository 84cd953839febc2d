//! An experimental backend is had only where whoever started the host opted in, by every way in.

use execd_host::{Config, Host};

use super::runsc::{in_gvisor, opted_in};
use super::*;

const RUNSC: &str = "runsc";

#[track_caller]
fn not_admitted<T: Debug>(result: Result<T>) {
    assert!(refused(result, Code::Unsupported).next.contains("--experimental"));
}

fn create_on_runsc(name: &str, tree: &Tree) -> Create {
    Create { backend: RUNSC.into(), ..create(name, tree) }
}

#[test]
fn without_the_opt_in_every_request_is_refused_before_any_work() {
    let host = Served::new();
    let (wire, other) = (host.connect(), host.outside.mkdir("other"));
    not_admitted(wire.call(Open { backend: RUNSC.into(), ..open(&other) }));
    for (dry_run, no_start) in [(false, false), (true, false), (false, true)] {
        not_admitted(wire.call(Create { dry_run, no_start, ..create_on_runsc("x", &other) }));
    }
    host.execctl(&["--backend", RUNSC, "run", "--", "touch", "ran"]).refused("unsupported");
    assert_eq!((wire.names(), host.folders(), host.tree.has("ran")), (vec![], vec![], false));

    let before = host.with_workspace().describe();
    for dry_run in [false, true] {
        not_admitted(wire.call(Rebuild { backend: RUNSC.into(), dry_run, ..rebuild("w") }));
    }
    assert_eq!(wire.call(show("w")).unwrap(), before);
}

#[test]
fn no_flag_request_or_policy_file_of_a_client_opts_in() {
    let host = Served::new();
    let said = host.execctl(&["--experimental", "--backend", RUNSC, "run", "--", "touch", "ran"]);
    assert!(said.refused("unsupported").contains("already running without `--experimental`"));
    host.outside.write("policy.toml", "experimental = true\n");
    let by_policy =
        host.execctl(&["--policy", "../policy.toml", "--backend", RUNSC, "run", "--", "touch", "ran"]);
    by_policy.refused("invalid_request");

    let caller = Caller { env: [("EXECD_EXPERIMENTAL".into(), "1".into())].into(), ..Caller::default() };
    let request = Open { backend: RUNSC.into(), caller: Some(caller), ..open(&host.tree) };
    not_admitted(host.connect().call(request));
    assert!(!host.connect().call(Hello {}).unwrap().experimental && !host.tree.has("ran"));
}

#[test]
fn with_the_opt_in_every_request_is_admitted() {
    skip_unless!(installed("runsc"));
    let host = opted_in(None);
    let (wire, other) = (host.with_workspace(), host.outside.mkdir("other"));
    assert!(wire.call(Hello {}).unwrap().experimental && !in_gvisor(&wire));
    for dry_run in [true, false] {
        wire.call(Rebuild { backend: RUNSC.into(), dry_run, ..rebuild("w") }).unwrap();
        assert_eq!(in_gvisor(&wire), !dry_run);
        wire.call(Create { dry_run, ..create_on_runsc("x", &other) }).unwrap();
    }
    wire.call(stop("x")).unwrap();
    wire.call(start("x")).unwrap();
    assert!(in_gvisor(&host.connect().to("x")));
    let opened = wire.call(Open { backend: RUNSC.into(), ..open(&host.outside.mkdir("third")) }).unwrap();
    assert!(in_gvisor(&host.connect().to(&opened.name)));
}

#[test]
fn a_stored_workspace_runs_only_under_a_host_that_opted_in() {
    skip_unless!(installed("runsc"));
    let mut host = opted_in(None);
    host.connect().call(create_on_runsc("w", &host.tree)).unwrap();
    host.terminate();

    host.start();
    let wire = host.connect().to("w");
    not_admitted(wire.call(sh("touch ran")));
    not_admitted(wire.call(write("ran", "")));
    host.ctl("-w w run -- touch ran").refused("unsupported");
    for dry_run in [false, true] {
        not_admitted(wire.call(Start { dry_run, ..start("w") }));
        not_admitted(wire.call(Rebuild { dry_run, ..rebuild("w") }));
    }
    assert_eq!((wire.describe().pid, host.tree.has("ran")), (0, false));
    host.terminate();

    host.start_with(host.serve().arg("--experimental"));
    host.connect().to("w").await_phase(Phase::Running);
    assert!(in_gvisor(&host.connect().to("w")));
    host.terminate();

    // The way out that the refusal names.
    host.start();
    host.ctl("--backend namespaces workspace rebuild w").ok();
    assert!(!in_gvisor(&host.connect().to("w")));
}

#[test]
fn the_call_that_starts_the_users_own_host_may_opt_in() {
    skip_unless!(installed("runsc"));
    let sandbox = Sandbox::new(None);
    let ask = ["--experimental", "--backend", RUNSC, "run", "--", "dmesg"];
    sandbox.execctl(&ask[1..]).refused("unsupported");
    sandbox.ctl("run --detach -- sleep 600").ok();
    assert!(sandbox.execctl(&ask).refused("unsupported").contains("execctl shutdown"));
    sandbox.restart();
    assert!(sandbox.execctl(&ask).ok().contains("gVisor"));
}

#[tokio::test]
async fn an_embedded_host_opts_in_by_its_config_and_only_then_streams() {
    skip_unless!(installed("runsc"));
    let sandbox = Sandbox::new(None);
    let embed = |experimental| {
        let mut config = Config::new(sandbox.state());
        (config.launcher, config.experimental) = (env!("CARGO_BIN_EXE_execctl").into(), experimental);
        Host::open(config).unwrap()
    };
    let command = sh("dmesg; until [ -e go ]; do sleep 0.01; done");

    let host = embed(true);
    let client = host.connect().unwrap();
    let made = client.call(create_on_runsc("w", &sandbox.tree)).await.unwrap();
    let mut running = client.in_workspace("w", &made.incarnation).start("first", command.clone(), None);
    assert!(String::from_utf8_lossy(&super::embedded::next_output(&mut running).await).contains("gVisor"));
    sandbox.tree.write("go", "");
    assert_eq!(how(&running.finish().await.unwrap().result), How::ExitCode(0));
    host.shutdown().await;

    let host = embed(false);
    let client = host.connect().unwrap();
    not_admitted(client.call(create_on_runsc("x", &sandbox.outside.mkdir("other"))).await);
    not_admitted(client.in_workspace("w", &made.incarnation).start("second", command, None).finish().await);
    host.shutdown().await;
}
