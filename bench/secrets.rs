//! A download from a secret's destination beside a direct one, and what a secret adds to a cell's start.

use std::process::Command;
use std::time::Duration;

use execd_proto::Stop;
use rand::RngCore;

use crate::harness::{Execctl, Https, Launch, respond};
use crate::host::Host;
use crate::measure::{Race, Team, installed};
use crate::setup::{Caller, succeed};

const PART: usize = 1 << 20;
const PARTS: usize = 256;
const VALUE: &str = "made-up-0123456789-abcdefghij-KLMNOPQRST";

pub fn run() {
    let Some(curl) = installed("curl") else { return };
    let mut part = vec![0; PART];
    rand::rng().fill_bytes(&mut part);
    let server = Https::at("127.0.0.2:0", move |heard, client| {
        if heard.path() != "/large" {
            return respond(client, "200 OK", "", "hello");
        }
        write!(client, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", PART * PARTS)?;
        (0..PARTS).try_for_each(|_| client.write_all(&part))
    });
    let host = Host::start();
    let (sandbox, at) = (&host.sandbox, server.address);
    let ca = Https::ca_in(&sandbox.outside);
    let execctl = |words: &str| {
        let mut execctl = sandbox.client();
        execctl.env("TOKEN", VALUE).env("SSL_CERT_FILE", &ca).words(words);
        execctl
    };
    for (name, flag) in [("tunnel", "--allow-net "), ("secret", "--secret TOKEN@")] {
        execctl(&format!("{flag}{at} workspace create {name}")).arg(sandbox.tree.mkdir(name).root).run().ok();
    }

    // curl times itself, which leaves out its start.
    let fetch = |shell: &mut Command, path: &str| {
        let options = r#"-sSf -H "X-Key: $TOKEN" -o /dev/null -w '%{time_total}\n'"#;
        let times =
            shell.args(["-c", &format!("{} {options} '{}{path}'", curl.display(), server.url())]).run().ok();
        Duration::from_secs_f64(times.lines().map(|it| it.parse::<f64>().unwrap()).sum())
    };
    for (what, path) in
        [("download 256 MiB over TLS", "/large"), ("100 small requests on one connection", "/[1-100]")]
    {
        Race::new(what, "outside a cell", || fetch(sandbox.command("sh").env("SSL_CERT_FILE", &ca), path))
            .with(Team::Ours, "from an allowed host", || fetch(&mut execctl("-w tunnel run -- sh"), path))
            .with(Team::Ours, "from a secret's destination", || {
                fetch(&mut execctl("-w secret run -- sh"), path)
            })
            .run(20);
    }
    assert!(server.take_header("x-key").iter().any(|it| it == VALUE));

    let start = |name: &str| {
        Caller::new(host.connect()).call(Stop { name: name.into(), ..Stop::default() });
        execctl(&format!("workspace start {name}")).run().ok();
        succeed(&mut execctl(&format!("-w {name} run -- true")))
    };
    Race::new("a cell's first command", "with no secret", || start("tunnel"))
        .with(Team::Ours, "with one", || start("secret"))
        .run(50);
}
