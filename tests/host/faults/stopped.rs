//! An execd that SIGSTOP has stopped.

use super::*;

#[test]
fn those_who_wait_for_a_stopped_execd_are_told_and_their_ids_run_once() {
    let host = Served::new();
    let (opener, other) = (host.connect(), host.neighbour("other"));
    let Workspace { name, pid, .. } = opener.call(open(&host.tree)).unwrap();
    let wire = opener.to(&name).acknowledge();
    wire.call_as("server", Exec { detach: true, ..sh("exec sleep 600") }).unwrap();
    host.tree.write("from", "moved");
    freeze(pid);
    wire.send("run", append());
    wire.send("move", rename("from", "to"));
    wire.send("kill", kill("server"));
    wire.send("read", read("before"));
    wire.send(
        "input",
        Input { command: "server".into(), offset: Some(0), data: "x".into(), ..Input::default() },
    );
    other.goes_on();

    assert!(host.ctl("read before").refused("io").contains(&format!("kill -CONT {pid}")));
    let told = |reply: Reply| (reply.error().unwrap().effect(), reply.id);
    let told: BTreeMap<_, _> =
        (0..5).map(|_| told(wire.recv().unwrap())).map(|(effect, id)| (id, effect)).collect();
    assert_eq!(["run", "move", "kill", "input"].map(|id| told[id]), [Effect::Unknown; 4]);
    assert_eq!(told["read"], Effect::None);
    wire.remembers();

    signal(pid, Signal::CONT);
    assert!(wire.call_as("run", append()).unwrap().replayed);
    assert!(wire.call_as("move", rename("from", "to")).unwrap().replayed);
    assert!(wire.call_as("kill", kill("server")).unwrap().result.status.unwrap().ending.unwrap().killed);
    assert_eq!([host.tree.read("runs"), host.tree.read("to")], ["run\n", "moved"]);
    assert_eq!(wire.describe().pid, pid);
}

#[test]
fn stop_destroy_and_shutdown_end_a_stopped_execd() {
    let mut host = Served::new();
    let names = ["stopped", "destroyed", "left"];
    let wires = names.map(|name| host.neighbour(name).acknowledge());
    let pids = wires.each_ref().map(|wire| wire.describe().pid);
    pids.into_iter().for_each(freeze);
    wires[0].send("stop", stop("stopped"));
    wires[1].send("destroy", destroy("destroyed"));
    wires[0].answer::<Stop>("stop").unwrap();
    wires[1].answer::<Destroy>("destroy").unwrap();
    assert_eq!(pids.map(is_alive), [false, false, true]);
    host.ctl("shutdown").ok();
    assert!(host.ended().success() && !is_alive(pids[2]));

    host.start();
    ["stopped", "left"].iter().for_each(|name| host.connect().to(name).remembers());
}
