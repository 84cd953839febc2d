//! The process that carries a cell's connections.

use super::*;

fn processes(host: &Served) -> Vec<u32> {
    let is_one = |pid: &u32| {
        fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line == b"execd\0--network-process\0")
    };
    family(host.pid()).into_iter().filter(is_one).collect()
}

#[track_caller]
fn only_process(host: &Served) -> u32 {
    <[_; 1]>::try_from(processes(host)).unwrap()[0]
}

#[test]
fn under_roots_host_it_starts_at_the_first_connection_with_no_privilege() {
    skip_unless!(has_root());
    for uid in [ALICE, 0] {
        let (host, owner, server) = (Served::new(), Sandbox::new(Some(uid)), Server::start());
        let address = server.address.to_string();
        host.ctl_as(&owner, &["workspace", "create", "w", ".", "--allow-net", &address]).ok();
        host.ctl_as(&owner, &["-w", "w", "run", "true"]).ok();
        assert_eq!(processes(&host), [0; 0]);
        assert_eq!(host.ctl_as(&owner, &["-w", "w", "run", "curl", "-sS", &address]).ok(), "hello");

        let pid = only_process(&host);
        let ids = format!("\t{uid}").repeat(4);
        for thread in fs::read_dir(format!("/proc/{pid}/task")).unwrap() {
            let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
            assert_has(&status, &[&format!("Uid:{ids}\nGid:{ids}\n"), "NoNewPrivs:\t1\n", "Seccomp:\t2\n"]);
            assert_has(&status, &["Groups:\t \n"]);
            for set in ["Inh", "Prm", "Eff", "Bnd", "Amb"] {
                assert_has(&status, &[&format!("Cap{set}:\t0000000000000000\n")]);
            }
        }
        // The files of a process that is not dumpable belong to root.
        assert_eq!(fs::metadata(format!("/proc/{pid}/environ")).unwrap().uid(), 0);
        assert_eq!(fs::read(format!("/proc/{pid}/environ")).unwrap(), b"");
        host.ctl_as(&owner, &["workspace", "stop", "w"]).ok();
        eventually("it ends with its cell", || !is_alive(pid));
    }
}

#[test]
fn a_running_command_goes_on_when_it_is_killed_and_it_dies_with_the_host() {
    let server = Server::start();
    each_host(|host| {
        let address = server.address.to_string();
        let script =
            format!("curl -so denied a.test; until [ -e go ]; do sleep 0.01; done; curl -v {address}");
        host.execctl(&["workspace", "create", "w", ".", "--allow-net", &address]).ok();
        host.execctl(&["-w", "w", "--id", "it", "run", "--detach", "sh", "-c", &script]).ok();
        let ctl = |words: &str| host.ctl(&format!("-w w {words}"));
        eventually("it was denied", || host.tree.has("denied"));
        // The next connection is handed to the process, which dies before it can take it.
        let first = only_process(host);
        freeze(first);
        host.tree.write("go", "");
        ctl("wait it --for GET").ok();
        signal(first, Signal::KILL);
        assert_eq!(wanted(&ctl("--json wait it").json()["wait"]), ["a.test:80"]);
        assert_has(&ctl("output it").ok(), &["hello"]);

        // Stopped, it cannot notice that its socket has closed.
        let second = only_process(host);
        freeze(second);
        host.kill();
        eventually("it dies with the host", || !is_alive(second));
    });
}

#[test]
fn a_connection_that_waits_for_an_answer_ends_with_it() {
    let host = Served::new();
    let (wire, operator) = (host.with_workspace(), host.connect());
    let caller = Some(Caller { ask: true, ..Caller::default() });
    wire.send("it", Exec { caller, ..argv(&["curl", "a.test"]) });
    let pending = || operator.call(ListGrants::default()).unwrap().grants.len();
    eventually("the question is put", || pending() == 1);
    signal(only_process(&host), Signal::KILL);
    wire.answer::<Exec>("it").unwrap();
    eventually("the question is closed", || pending() == 0);
}
