//! A cell's packet filter. It is the same under every policy, since the host decides about each SYN that it holds.
//!
//! The numbers are those of `linux/netfilter/nf_tables.h` and `nfnetlink_log.h`.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;

use execd_policy::NetPolicy;
use execd_policy::net::address::{OWN_V4, OWN_V6};

use super::netlink::{self, ACK, CREATE, attribute, message, nested};
use super::{DNS_PORT, Mark};

const TABLE: &[u8] = b"execd\0";
/// Holds an IPv6 header and the longest TCP header.
const LOGGED_BYTES: u32 = 128;

/// Expressions of a rule.
type Step = Vec<u8>;

/// Installs the rules, all or none, and gives the socket on which held SYNs arrive. Closing the socket that has just
/// made a commit would wait for an RCU grace period, so the same one serves for both.
pub fn install() -> io::Result<OwnedFd> {
    let socket = netlink::open(Some(rustix::net::netlink::NETFILTER))?;
    netlink::request(&socket, &subscribe())?;
    let batch = |kind: i32| message(kind as u16, 0, &[&[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8]]);
    let messages = [
        batch(libc::NFNL_MSG_BATCH_BEGIN),
        change(libc::NFT_MSG_NEWTABLE, 0, &[attribute(1, TABLE)]),
        chain(b"tcp\0", libc::NF_INET_PRE_ROUTING, &tcp_rules()),
        chain(b"udp\0", libc::NF_INET_LOCAL_OUT, &udp_rules()),
        // This changes nothing. An error of any other message comes before its acknowledgement.
        change(libc::NFT_MSG_NEWTABLE, ACK, &[attribute(1, TABLE)]),
        batch(libc::NFNL_MSG_BATCH_END),
    ];
    netlink::request(&socket, &messages.concat()).map(|()| socket)
}

/// A SYN for any but the cell's own addresses is logged and dropped, until the host sends it again with a mark.
fn tcp_rules() -> Vec<Step> {
    const SYN: u8 = 0x02;
    const SYN_ACK: u8 = 0x12;
    let marked = |mark: Mark| [meta(libc::NFT_META_MARK), equals(&(mark as u32).to_ne_bytes())].concat();
    let mut rules = vec![
        accept_if(&[meta(libc::NFT_META_L4PROTO), differs(&[libc::IPPROTO_TCP as u8])]),
        accept_if(&[payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 13, 1), mask(&[SYN_ACK]), differs(&[SYN])]),
        accept_if(&[marked(Mark::Outside), tproxy(NetPolicy::PROXY_PORT)]),
        accept_if(&[marked(Mark::Inside)]),
        accept_if(&[to_network(Ipv4Addr::LOCALHOST, 8), to_port(NetPolicy::PROXY_PORT)]),
    ];
    rules.extend(to_own_address());
    rules.push([log(), verdict(libc::NF_DROP)].concat());
    rules
}

/// Every address is routed to loopback, so without these a datagram for outside would seem to have been sent.
fn udp_rules() -> Vec<Step> {
    let mut rules = vec![
        accept_if(&[meta(libc::NFT_META_L4PROTO), differs(&[libc::IPPROTO_UDP as u8])]),
        accept_if(&[to_network(Ipv4Addr::LOCALHOST, 8)]),
        accept_if(&[to_network([224, 0, 0, 0], 4)]),
        accept_if(&[to_port(DNS_PORT)]),
    ];
    rules.extend(to_own_address());
    rules.push(verdict(libc::NF_DROP));
    rules
}

fn to_own_address() -> [Step; 4] {
    let (v4, v6) = (|it: Ipv4Addr| to_network(it, 32), |it: Ipv6Addr| to_network(it, 128));
    [v4(Ipv4Addr::LOCALHOST), v4(OWN_V4), v6(Ipv6Addr::LOCALHOST), v6(OWN_V6)].map(|it| accept_if(&[it]))
}

/// Binds NFLOG's group 0, and asks for copies of packets.
fn subscribe() -> Vec<u8> {
    let kind = (libc::NFNL_SUBSYS_ULOG << 8 | libc::NFULNL_MSG_CONFIG) as u16;
    let bind = attribute(libc::NFULA_CFG_CMD as u16, &[libc::NFULNL_CFG_CMD_BIND as u8]);
    let mode = [&LOGGED_BYTES.to_be_bytes()[..], &[libc::NFULNL_COPY_PACKET as u8, 0]].concat();
    message(kind, ACK, &[&[0; 4], &bind, &attribute(libc::NFULA_CFG_MODE as u16, &mode)])
}

fn change(kind: i32, flags: i32, attributes: &[Vec<u8>]) -> Vec<u8> {
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16;
    message(kind, CREATE | flags, &[&[libc::NFPROTO_INET as u8, 0, 0, 0], &attributes.concat()])
}

fn chain(name: &[u8], hook: i32, rules: &[Step]) -> Vec<u8> {
    let (table, hook) = (attribute(1, TABLE), nested(4, &[number(1, hook), number(2, 0)]));
    let rules = rules.iter().flat_map(|steps| {
        let steps = nested(4, std::slice::from_ref(steps));
        change(libc::NFT_MSG_NEWRULE, 0, &[table.clone(), attribute(2, name), steps])
    });
    let chain = [table.clone(), attribute(3, name), hook, attribute(7, b"filter\0")];
    change(libc::NFT_MSG_NEWCHAIN, 0, &chain).into_iter().chain(rules).collect()
}

fn accept_if(tests: &[Step]) -> Step {
    [tests.concat(), verdict(libc::NF_ACCEPT)].concat()
}

fn to_network(network: impl Into<IpAddr>, bits: u32) -> Step {
    let (family, offset, octets) = match network.into() {
        IpAddr::V4(network) => (libc::NFPROTO_IPV4, 16, network.octets().to_vec()),
        IpAddr::V6(network) => (libc::NFPROTO_IPV6, 24, network.octets().to_vec()),
    };
    let prefix = &(u128::MAX << (128 - bits)).to_be_bytes()[..octets.len()];
    let network: Vec<_> = octets.iter().zip(prefix).map(|(octet, mask)| octet & mask).collect();
    let address = payload(libc::NFT_PAYLOAD_NETWORK_HEADER, offset, octets.len() as i32);
    [meta(libc::NFT_META_NFPROTO), equals(&[family as u8]), address, mask(prefix), equals(&network)].concat()
}

fn to_port(port: u16) -> Step {
    [payload(libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2), equals(&port.to_be_bytes())].concat()
}

// Each of the following loads, changes or tests the one register that these rules use.

fn meta(key: i32) -> Step {
    expression(b"meta\0", &[register(1), number(2, key)])
}

fn payload(base: i32, offset: i32, length: i32) -> Step {
    expression(b"payload\0", &[register(1), number(2, base), number(3, offset), number(4, length)])
}

fn mask(bits: &[u8]) -> Step {
    let (length, xor) = (number(3, bits.len() as i32), data(5, &vec![0; bits.len()]));
    expression(b"bitwise\0", &[register(1), register(2), length, data(4, bits), xor])
}

fn equals(value: &[u8]) -> Step {
    expression(b"cmp\0", &[register(1), number(2, libc::NFT_CMP_EQ), data(3, value)])
}

fn differs(value: &[u8]) -> Step {
    expression(b"cmp\0", &[register(1), number(2, libc::NFT_CMP_NEQ), data(3, value)])
}

/// Gives the packet to the listener on `port`, whatever its destination. Unlike NAT, it needs no connection tracking.
fn tproxy(port: u16) -> Step {
    let port = expression(b"immediate\0", &[register(1), data(2, &port.to_be_bytes())]);
    [port, expression(b"tproxy\0", &[number(1, libc::NFPROTO_UNSPEC), register(3)])].concat()
}

/// To group 0, each packet at once.
fn log() -> Step {
    expression(b"log\0", &[attribute(1, &0u16.to_be_bytes()), attribute(4, &1u16.to_be_bytes())])
}

fn verdict(code: i32) -> Step {
    let verdict = nested(2, &[nested(2, &[number(1, code)])]);
    expression(b"immediate\0", &[number(1, libc::NFT_REG_VERDICT), verdict])
}

fn expression(name: &[u8], attributes: &[Vec<u8>]) -> Step {
    nested(1, &[attribute(1, name), nested(2, attributes)])
}

fn register(kind: u16) -> Vec<u8> {
    number(kind, libc::NFT_REG_1)
}

fn number(kind: u16, value: i32) -> Vec<u8> {
    attribute(kind, &value.to_be_bytes())
}

fn data(kind: u16, value: &[u8]) -> Vec<u8> {
    nested(kind, &[attribute(1, value)])
}
