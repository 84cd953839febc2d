//! One contained command from nothing, beside the sandboxes that wrap a command.

use std::cell::RefCell;

use execd_proto::{Destroy, ListWorkspaces, Stat, Stop};

use crate::harness::{Execctl, Sandbox};
use crate::host::Host;
use crate::measure::{Race, Team, time};
use crate::peers::wrappers;
use crate::setup::{Caller, succeed};

pub fn run() {
    let (live, stopped, alone) = (Host::start(), Host::start(), Sandbox::new(None));
    let Some(bubblewrap) = wrappers::bubblewrap(&alone) else { return };
    let run_true = |sandbox: &Sandbox| succeed(sandbox.program("execctl").args(["run", "--", "true"]));
    run_true(&stopped.sandbox);
    let caller = RefCell::new(Caller::new(stopped.connect()));
    let name = caller.borrow_mut().call(ListWorkspaces::default()).workspaces.remove(0).name;

    let to_first_reply = || {
        let (mut caller, create) = (caller.borrow_mut(), stopped.create("w"));
        caller.workspace = "w".into();
        let took = time(|| (caller.call(create), caller.call(Stat::default())));
        caller.call(Destroy { name: "w".into(), ..Destroy::default() });
        took
    };
    let new_cell = || {
        caller.borrow_mut().call(Stop { name: name.clone(), ..Stop::default() });
        run_true(&stopped.sandbox)
    };
    let no_host = || {
        let took = run_true(&alone);
        alone.execctl(&["shutdown"]).ok();
        took
    };
    let race = Race::new("run true, contained", "bubblewrap", || succeed(bubblewrap().arg("/bin/true")))
        .with(Team::Ours, "create a workspace, to its first reply", to_first_reply)
        .with(Team::Ours, "execctl, with no host running", no_host)
        .with(Team::Ours, "execctl, with a new cell", new_cell)
        .with(Team::Ours, "execctl, on a live cell", || run_true(&live.sandbox));
    let others = wrappers::others(&alone);
    let all = others.iter().fold(race, |race, (name, wrapper)| {
        race.with(Team::Peer, name, || succeed(wrapper().args(["--", "/bin/true"])))
    });
    all.run(200);
}
