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

/// How many low bits of its address tell a command from others. The tag of its processes ends in the same bits.
pub const MARK_BITS: u32 = 23;

/// What every command of a cell gets.
pub fn for_cell() -> impl Iterator<Item = (String, String)> {
    proxy_at(Ipv4Addr::LOCALHOST)
        .chain(["no_proxy", "NO_PROXY"].map(|name| (name.into(), OWN_LOOPBACK.into())))
}

fn proxy_at(address: Ipv4Addr) -> impl Iterator<Item = (String, String)> {
    PROXY.into_iter().map(move |name| (name.into(), format!("http://{address}:{}", NetPolicy::PROXY_PORT)))
}

/// The address at which a command calls the proxy: one of 127.128.0.0/9, and never the broadcast address.
pub fn address_of(command: &str) -> Ipv4Addr {
    let [b, c, d, ..] = *blake3::hash(command.as_bytes()).as_bytes();
    Ipv4Addr::new(127, b | 0x80, c, d.min(254))
}

/// The bits that a command's tag ends in.
pub fn mark_of(command: &str) -> u64 {
    u64::from(address_of(command).to_bits()) % (1 << MARK_BITS)
}

/// The address of the command whose processes have this tag.
pub fn address_in(tag: u64) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(127, 128, 0, 0).to_bits() | (tag % (1 << MARK_BITS)) as u32)
}

/// If the action starts a command, gives that its own address, and says whether its caller will answer questions.
pub fn mark(id: &str, action: &mut Action) -> Option<bool> {
    let has_room = action.encoded_len() <= MAX_PAYLOAD;
    let (Action::Exec(Exec { caller, .. }) | Action::Git(Git { caller, .. })) = action else { return None };
    // `caller` is left out of the request's digest, so this does not change what its id stands for.
    let caller = caller.get_or_insert_default();
    for (name, value) in proxy_at(address_of(id)).filter(|_| has_room) {
        caller.env.entry(name).or_insert(value);
    }
    Some(caller.ask)
}
