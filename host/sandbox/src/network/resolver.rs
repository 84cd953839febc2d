//! The cell's own versions of the resolver's files, by which each name comes to its name server as it was typed.

use std::net::IpAddr;
use std::{fs, io};

use rustix::fs::{CWD, OFlags};

use crate::mount::attic::Attic;
use crate::path;

/// No search domains: a rule names a host as commands do, and the machine's own apply to the lookup outside.
pub const RESOLV_CONF: &str = "nameserver 127.0.0.1\nsearch .\n";

/// Call it in the cell. Where a file is missing, libc's default does as well.
pub fn install(attic: &Attic) -> io::Result<()> {
    let read = |file| String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into_owned();
    let files = [
        ("/etc/resolv.conf", Some(RESOLV_CONF.into())),
        ("/etc/hosts", own_hosts(&read("/etc/hosts"))),
        ("/etc/nsswitch.conf", with_dns(&read("/etc/nsswitch.conf"))),
    ];
    for (file, text) in files {
        // A symlink is covered itself, since it may lead into /run.
        if let Some(text) = text
            && let Ok(target) = path::open_at(CWD, file, OFlags::PATH | OFlags::NOFOLLOW)
        {
            attic.mount_file(text.as_bytes(), 0o644, &target)?;
        }
    }
    Ok(())
}

/// Leaves out other machines, if there are any. Their names must go to the name server, or no rule for one would apply.
fn own_hosts(hosts: &str) -> Option<String> {
    let is_other = |line: &&str| match words(line).next().and_then(|address| address.parse().ok()) {
        Some(IpAddr::V4(it)) => !matches!(it.octets(), [127, 0, 0 | 1, 1] | [0, 0, 0, 0]),
        // Debian lists fe00:: and some multicast groups.
        Some(IpAddr::V6(it)) => !it.is_loopback() && !it.is_unspecified() && it.segments()[0] < 0xfe00,
        None => false,
    };
    hosts.lines().find(is_other).map(|_| without(hosts, is_other))
}

/// Has hosts looked up in DNS, if they are not.
fn with_dns(nsswitch: &str) -> Option<String> {
    let is_hosts = |line: &&str| line.trim_start().starts_with("hosts:");
    let lacks_dns = words(nsswitch.lines().find(is_hosts)?).all(|source| source != "dns");
    lacks_dns.then(|| without(nsswitch, is_hosts) + "hosts: files dns\n")
}

fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split('#').next().unwrap_or_default().split_whitespace()
}

fn without(text: &str, unwanted: impl Fn(&&str) -> bool) -> String {
    text.lines().filter(|line| !unwanted(line)).flat_map(|line| [line, "\n"]).collect()
}
