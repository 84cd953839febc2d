//! Much data through the host, beside a pipe and Codex; and the memory that the largest file takes.

use std::io::Read as _;
use std::process::{Command, Stdio};

use execd_client::Client;
use execd_proto::{Channel, Write, fresh_id};
use tokio::io::AsyncReadExt;

use crate::harness::{argv, every_byte, read};
use crate::host::Host;
use crate::measure::{Race, Team, row, time};
use crate::peers::Codex;
use crate::setup::kib;

/// Codex takes a file in one message, and none much larger than this.
const SIZE: usize = 32 << 20;
const LARGEST: u64 = 1 << 30;

pub fn run() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (host, _entered) = (Host::start(), runtime.enter());
    let client = Client::new(Channel::from_fd(host.connect()).unwrap());
    let execd = runtime.block_on(client.call(host.create("w"))).unwrap().pid;
    let (client, tree) = (&client.in_workspace("w", ""), host.sandbox.tree.mkdir("w"));
    let mut codex = Codex::start(&tree, &host.sandbox.home, false);
    let content = vec![b'x'; SIZE];
    tree.write("source", &content);
    let source = tree.path("source");
    let cat = ["/bin/cat", source.to_str().unwrap()];

    // Replacing a file waits for the disk, so each write makes a new one.
    let afresh = |work: &mut dyn FnMut()| {
        let _ = std::fs::remove_file(tree.path("written"));
        time(work)
    };
    let mut race = |what, mut ours: &dyn Fn(), theirs: &dyn Fn(&mut Codex)| {
        let race =
            Race::new(what, "a pipe", || afresh(&mut || pipe(&cat)))
                .with(Team::Ours, "execd", move || afresh(&mut ours));
        match &mut codex {
            Some(codex) => race.with(Team::Peer, "Codex", || afresh(&mut || theirs(codex))).run(30),
            None => race.run(30),
        }
    };
    let streamed = || assert_eq!(runtime.block_on(stream(client, &cat)), SIZE);
    race("stream 32 MiB of output", &streamed, &|codex| assert_eq!(codex.run(&cat), SIZE));
    let received = || assert_eq!(runtime.block_on(receive(client, "source")), SIZE);
    race("read 32 MiB", &received, &|codex| assert_eq!(codex.read_all("source").len(), SIZE));
    let sent = || {
        runtime.block_on(client.write_from(&fresh_id(), write("written"), &content[..])).unwrap();
    };
    race("write 32 MiB", &sent, &|codex| codex.write_all("written", &content));

    let endless = tokio::io::repeat(b'x').take(LARGEST);
    let written = time(|| runtime.block_on(client.write_from("large", write("large"), endless)).unwrap());
    let read = time(|| assert_eq!(runtime.block_on(receive(client, "large")) as u64, LARGEST));
    let peak = kib(&format!("/proc/{execd}/status"), "VmHWM:").unwrap();
    row("write and read 1 GiB", format_args!("{written:.1?} and {read:.1?}; execd's peak memory {peak} KiB"));
}

fn write(path: &str) -> Write {
    Write { path: path.into(), ..Write::default() }
}

async fn stream(client: &Client, words: &[&str]) -> usize {
    let (mut running, mut length) =
        (client.start(&fresh_id(), every_byte(argv(words)), Some(std::time::Duration::ZERO)), 0);
    while let Some(part) = running.next().await.unwrap() {
        length += part.chunks.iter().map(|chunk| chunk.data.len()).sum::<usize>();
    }
    length
}

async fn receive(client: &Client, path: &str) -> usize {
    let mut length = 0;
    let count = |page: bytes::Bytes| {
        length += page.len();
        Ok(())
    };
    client.read_to(&fresh_id(), read(path), count).await.unwrap();
    length
}

fn pipe(argv: &[&str]) {
    let mut child =
        Command::new(argv[0]).args(&argv[1..]).env_clear().stdout(Stdio::piped()).spawn().unwrap();
    let mut buffer = vec![0; 128 << 10];
    while child.stdout.as_mut().unwrap().read(&mut buffer).unwrap() > 0 {}
    child.wait().unwrap();
}
