//! The small actions that an agent takes most: on a socketpair, through the host, and on each peer.

use std::fs;
use std::process::Command;

use rustix::net::{RecvFlags, SendFlags, recv, send};

use crate::harness::{SocketType, argv, pair, read};
use crate::host::Host;
use crate::measure::{Race, Standings, Team, time};
use crate::peers::{self, Server};
use crate::setup::{Caller, Execd, SMALL, write_small};

impl Server for Caller {
    fn read(&mut self, file: &str) {
        assert_eq!(self.call(read(file)).data.len(), SMALL.len());
    }

    fn write(&mut self, file: &str) {
        self.call(write_small(file));
    }

    fn run_true(&mut self) -> bool {
        self.call(argv(&["/bin/true"])).ending.unwrap().how == Some(execd_proto::ending::How::ExitCode(0))
    }
}

type Entrant = (Team, &'static str, Box<dyn Server>);

pub fn run() {
    let (host, (_execd, socket)) = (Host::start(), Execd::start());
    let tree = &host.sandbox.tree.mkdir("peers");
    let mut servers: Vec<Entrant> = vec![
        (Team::Ours, "execd, on a socketpair", Box::new(Caller::new(socket))),
        (Team::Ours, "execd, through the host", Box::new(host.workspace("w"))),
    ];
    servers.extend(
        peers::servers(tree, &host.sandbox.home).into_iter().map(|(name, it)| (Team::Peer, name, it)),
    );
    servers.iter_mut().for_each(|(.., server)| server.write("file"));

    let (near, far) = pair(SocketType::SEQPACKET);
    std::thread::spawn(move || {
        while recv(&far, &mut [0; 64], RecvFlags::empty()).is_ok_and(|(length, _)| length > 0) {
            send(&far, &SMALL, SendFlags::empty()).unwrap();
        }
    });
    let round_trip = || {
        send(&near, &SMALL[..40], SendFlags::empty()).unwrap();
        recv(&near, &mut [0; 4096], RecvFlags::empty()).unwrap();
    };
    let floor = Race::new("read 4 KiB", "a raw round trip", || time(round_trip));
    let reads = race(floor, &mut servers, |it| it.read("file"), 20_000);

    let (temporary, target) = (tree.path("temporary"), tree.path("floor"));
    let replace = || fs::write(&temporary, SMALL).and_then(|()| fs::rename(&temporary, &target)).unwrap();
    let floor = Race::new("overwrite 4 KiB", "temporary file and rename", || time(replace));
    let writes = race(floor, &mut servers, |it| it.write("file"), 5000);

    // std uses posix_spawn here. cargo's variables would slow the dynamic linker, and execd passes none on.
    let spawn = || time(|| Command::new("/bin/true").env_clear().status().unwrap());
    servers.retain_mut(|(.., server)| server.run_true());
    let runs =
        race(Race::new("run true", "posix_spawn", spawn), &mut servers, |it| assert!(it.run_true()), 2000);

    crate::chart::draw(&[reads, writes, runs]);
}

fn race<'a>(
    floor: Race<'a>,
    servers: &'a mut [Entrant],
    work: fn(&mut dyn Server),
    samples: usize,
) -> Standings {
    let enter = |race: Race<'a>, (team, name, server): &'a mut Entrant| {
        race.with(*team, name, move || time(|| work(&mut **server)))
    };
    servers.iter_mut().fold(floor, enter).run(samples)
}
