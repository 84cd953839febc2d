//! A cell in an image: the time to start one, and what live forks of a prepared task take.

use std::cell::RefCell;
use std::process::Command;

use execd_proto::{Checkpoint, Create, CreateBranch, ListWorkspaces, Policy, Stop};

use crate::forks;
use crate::harness::{Execctl, sh};
use crate::host::Host;
use crate::measure::{Race, Team, installed, row};
use crate::peers::{command, wrappers};
use crate::rig::{debian, pulled};
use crate::setup::{Caller, succeed};

const FORKS: usize = 200;
/// Changes the root and the workspace about as much as installing a package does.
const PREPARE: &str =
    "cp -r /usr/lib/python3/dist-packages /opt/packages && cp -r /usr/share/git-core/templates . &&
    git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm start";

/// A host that has pulled Debian, and the image's name.
fn with_debian() -> Option<(Host, String)> {
    let host = Host::start();
    let name = debian(&host.sandbox);
    name.is_none().then(|| row("Debian", "skipped: `.ci/run setup` makes the image"));
    name.map(|name| (host, name))
}

pub fn start() {
    let Some((host, name)) = with_debian() else { return };
    let (sandbox, files) = (&host.sandbox, pulled(&host.sandbox, &name));
    let Some(bubblewrap) = wrappers::bubblewrap(sandbox) else { return };
    let run_true =
        || succeed(sandbox.client().args(["--image", &name, "--workdir", "/app", "run", "--", "true"]));
    run_true();
    let caller = RefCell::new(Caller::new(host.connect()));
    let workspace = caller.borrow_mut().call(ListWorkspaces::default()).workspaces.remove(0).name;
    let new_cell = || {
        caller.borrow_mut().call(Stop { name: workspace.clone(), ..Stop::default() });
        run_true()
    };
    let mut race = Race::new("run true, in Debian", "bubblewrap", || succeed(bubblewrap().arg("/bin/true")))
        .with(Team::Ours, "execctl, with a new cell", new_cell);
    if let Some(program) = installed("ch-run") {
        // The store belongs to the cell's user.
        let own = sandbox.outside.path("unpacked");
        succeed(Command::new("cp").arg("-r").args([&files.root, &own]));
        race = race.with(Team::Peer, "Charliecloud", move || {
            succeed(
                command(&program, &sandbox.tree, &sandbox.home)
                    .env("USER", "user")
                    .arg(&own)
                    .args(["--", "true"]),
            )
        });
    }
    race.run(200);
}

pub fn forks() {
    let Some((host, image)) = with_debian() else { return };
    let (mut caller, policy) = (Caller::new(host.connect()), Some(Policy { image, ..Policy::default() }));
    caller.workspace = caller.call(Create { name: "task".into(), policy, ..Create::default() }).name;
    caller.branch = caller.call(CreateBranch { name: "b0".into(), ..CreateBranch::default() }).name;
    assert!(caller.call(sh(PREPARE)).ending.unwrap().succeeded());
    caller.call(Checkpoint { name: forks::POINT.into(), delete: false });
    forks::weigh(&host, caller, FORKS);
}
