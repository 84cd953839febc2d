//! The ports of the cell's loopback on which a command found no server.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use execd_policy::NetPolicy;
use execd_proto::Suspect;
use execd_proto::ending::How;
use execd_proto::suspect::Cause;
use regex::bytes::Regex;
use rustix::fs::OFlags;

use super::complaints::words;
use super::{Evidence, suspect};
use crate::git::read_start;

/// In lower case.
const REFUSED: [&str; 11] = [
    "connection refused",
    "connectionrefused",
    "econnrefused",
    "connectexception",
    "failed to connect",
    "could not connect",
    "couldn't connect",
    "can't connect",
    "connect call failed",
    "refused. check",
    "- no response",
];
const MAX_PORTS: usize = 6;
/// The source files in which a port is looked for, and how much of each is read.
const MAX_SOURCES: usize = 4;
const SOURCE_BYTES: u64 = 64 << 10;

/// A name of the loopback and then a port: `localhost:80`, `[::1]:80`, `"localhost" (::1), port 80`, `('127.0.0.1', 80)`.
static LOOPBACK: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"(?:\blocalhost|\b127\.0\.0\.1|\b0\.0\.0\.0|::1)[\]'"|)]*(?:[:/]|,? ?port[ =]|, ?| -p ?| )(\d{2,5})\b"#,
    )
});
/// A port without a host: `-p 80`, `PORT = 80`, `dial tcp :80`.
static BARE: LazyLock<Regex> = LazyLock::new(|| pattern(r#"(?:port\W{1,4}|\s-p ?|[\s"']:)(\d{2,5})\b"#));
/// Any server with its port.
static SERVER: LazyLock<Regex> = LazyLock::new(|| pattern(r"(?:\d\.\d+:|\bport[ =])(\d{2,5})\b"));

fn pattern(text: &str) -> Regex {
    Regex::new(&format!("(?i-u){text}")).expect("the pattern is valid")
}

fn ports(pattern: &Regex, text: &str) -> Vec<u16> {
    let found =
        pattern.captures_iter(text.as_bytes()).filter_map(|it| str::from_utf8(&it[1]).ok()?.parse().ok());
    let mut seen = BTreeSet::from([0, NetPolicy::PROXY_PORT]);
    found.filter(|port| seen.insert(*port)).take(MAX_PORTS).collect()
}

pub(super) fn suspects(evidence: &Evidence, how: &How) -> Vec<Suspect> {
    let (lower, arguments) = (evidence.text.to_ascii_lowercase(), evidence.started.arguments.join(" "));
    let refusals: Vec<_> =
        lower.lines().rev().filter(|line| REFUSED.iter().any(|it| line.contains(it))).collect();
    let refusals = refusals.join("\n");
    if arguments.contains("--unix-socket") {
        return Vec::new();
    }
    let (found, guess) = if refusals.is_empty() {
        // `curl -s` and `nc -z` say nothing. 7 is curl's code for a refusal.
        let may_name_one = ["localhost", "127.0.0.1", "::1"].iter().any(|it| arguments.contains(it));
        if !may_name_one || !lower.trim().is_empty() {
            return Vec::new();
        }
        (ports(&LOOPBACK, &arguments), *how != How::ExitCode(7))
    } else if let named @ [_, ..] = &*ports(&LOOPBACK, &refusals) {
        (named.to_vec(), false)
    } else if SERVER.is_match(refusals.as_bytes()) {
        return Vec::new();
    } else {
        // Python, Java and Rust do not say which.
        let found = unsaid(evidence, &arguments);
        let guess = found.len() > 1;
        (found, guess)
    };
    let served = if found.is_empty() { BTreeSet::new() } else { loopback_listeners() };
    found
        .iter()
        .filter(|port| !served.contains(port))
        .map(|port| suspect(Cause::Port, port.to_string(), guess))
        .collect()
}

/// The ports in the arguments, or else in the output, or else in the source files that those name.
fn unsaid(Evidence { started, arguments: paths, text, .. }: &Evidence, arguments: &str) -> Vec<u16> {
    let in_text =
        |text: &str| [&*LOOPBACK, &*BARE].into_iter().map(|it| ports(it, text)).find(|it| !it.is_empty());
    let numbers = || {
        let numbers = arguments.split(' ').filter_map(|it| it.parse().ok()).filter(|port| *port >= 1024);
        Some(numbers.take(MAX_PORTS).collect::<Vec<u16>>()).filter(|it| !it.is_empty())
    };
    let in_sources = || {
        let walls = &started.walls;
        let lines = [arguments].into_iter().chain(text.lines().rev().take(64));
        let names = lines.flat_map(words).filter(|it| it.text.contains('.'));
        let files = names.filter_map(|it| walls.place(&paths.cwd, it.text)).map(|it| it.path);
        let mut seen = BTreeSet::new();
        let files = files.filter(|it| walls.inside(it).is_some_and(|it| !walls.root.path_rules.hides(it)));
        let files =
            files.filter(|it| !it.iter().any(|name| name == "site-packages") && seen.insert(it.clone()));
        let sources = files.filter_map(|it| read_start(&it, OFlags::NOFOLLOW, SOURCE_BYTES));
        sources.take(MAX_SOURCES).find_map(|it| in_text(&String::from_utf8_lossy(&it)))
    };
    in_text(arguments).or_else(numbers).or_else(|| in_text(text)).or_else(in_sources).unwrap_or_default()
}

/// The TCP ports on which something listens on this process's loopback. It connects to nothing.
pub fn loopback_listeners() -> BTreeSet<u16> {
    const LISTEN: &str = "0A";
    let mut ports = BTreeSet::new();
    for table in ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().filter_map(|it| File::open(it).ok()) {
        let rows = BufReader::new(table).lines().map_while(Result::ok).skip(1);
        // The kernel lists the listeners first, and a busy machine has very many other sockets.
        let listeners = rows.take_while(|row| row.split_whitespace().nth(3) == Some(LISTEN));
        ports.extend(listeners.filter_map(|row| loopback_port(row.split_whitespace().nth(1)?)));
    }
    ports
}

/// Reads `ADDRESS:PORT`, where the address is 32-bit words in the machine's byte order.
fn loopback_port(local: &str) -> Option<u16> {
    let (address, port) = local.split_once(':')?;
    let word = |hex| u32::from_str_radix(str::from_utf8(hex).ok()?, 16).ok().map(u32::to_ne_bytes);
    let bytes = address.as_bytes().chunks(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let address = v4.or(<[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?.to_canonical();
    let answers =
        address.is_unspecified() || address == Ipv4Addr::LOCALHOST || address == Ipv6Addr::LOCALHOST;
    u16::from_str_radix(port, 16).ok().filter(|_| answers)
}
