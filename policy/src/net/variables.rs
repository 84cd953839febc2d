//! The variables that lead tools to the proxy, and tell it which command is calling.
//!
//! The proxy listens on all of the cell's 127.0.0.0/8, and each command is given an address of its own there. Unlike
//! a password, every client sends that. A command can use another's, which only puts a denial in the wrong result.

use std::net::Ipv4Addr;

use execd_proto::{Action, Exec, Git, MAX_PAYLOAD};

use super::NetPolicy;

/// curl reads only the lower case of the first, and some tools only upper case.
const PROXY: [&str; 4] = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"];
const OWN_LOOPBACK: &str = "localhost,.localhost,127.0.0.1,0.0.0.0,::1";

/// Where a cell has the script that each Node in it runs first.
pub const NODE_PRELOAD: &str = "/.execd/node-fetch.cjs";
pub const NODE_SCRIPT: &str = include_str!("node-fetch.cjs");

/// What every command of a cell gets.
pub fn for_cell() -> impl Iterator<Item = (String, String)> {
    let preload = format!("--require={NODE_PRELOAD}");
    let rest = [("no_proxy", OWN_LOOPBACK), ("NO_PROXY", OWN_LOOPBACK), ("NODE_OPTIONS", &preload)];
    proxy_at(Ipv4Addr::LOCALHOST).chain(rest.map(|(name, value)| (name.into(), value.into())))
}

fn proxy_at(address: Ipv4Addr) -> impl Iterator<Item = (String, String)> {
    PROXY.into_iter().map(move |name| (name.into(), format!("http://{address}:{}", NetPolicy::PROXY_PORT)))
}

/// The address at which a command calls the proxy: one of 127.128.0.0/9, and never the broadcast address.
pub fn address_of(command: &str) -> Ipv4Addr {
    let [b, c, d, ..] = *blake3::hash(command.as_bytes()).as_bytes();
    Ipv4Addr::new(127, b | 0x80, c, d.min(254))
}

/// If the action starts a command, gives that its own address, and says whether its caller will answer questions.
pub fn mark(id: &str, action: &mut Action, has_hosts: impl FnOnce() -> bool) -> Option<bool> {
    let has_room = action.encoded_len() <= MAX_PAYLOAD;
    let (Action::Exec(Exec { caller, .. }) | Action::Git(Git { caller, .. })) = action else { return None };
    // `caller` is left out of the request's digest, so this does not change what its id stands for.
    let caller = caller.get_or_insert_default();
    // This has `node:http` use the proxy too. It slows every start of Node, so it is set only where it can help.
    let node = (caller.ask || has_hosts()).then(|| ("NODE_USE_ENV_PROXY".into(), "1".into()));
    for (name, value) in proxy_at(address_of(id)).chain(node).filter(|_| has_room) {
        caller.env.entry(name).or_insert(value);
    }
    Some(caller.ask)
}
