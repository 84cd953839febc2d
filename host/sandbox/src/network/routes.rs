//! The addresses and routes by which a packet for anywhere stays on the cell's loopback, where the filter sees it.

use std::io;

use execd_policy::net::address::{OWN_V4, OWN_V6};

use super::netlink::{self, ACK, CREATE, attribute, message};

/// The index of the loopback interface, in every namespace.
const LOOPBACK: [u8; 4] = 1u32.to_ne_bytes();

pub fn add() -> io::Result<()> {
    let socket = netlink::open(None)?;
    let add = |family: i32, own: &[u8], kind: u8| {
        let (family, bits) = (family as u8, own.len() as u8 * 8);
        let address = [family, bits, libc::IFA_F_NODAD as u8, libc::RT_SCOPE_UNIVERSE];
        let address = [&address[..], &LOOPBACK, &attribute(libc::IFA_LOCAL, own)];
        netlink::request(&socket, &message(libc::RTM_NEWADDR, CREATE | ACK, &address))?;
        let (table, scope) = (libc::RT_TABLE_MAIN, libc::RT_SCOPE_LINK);
        let route = [family, 0, 0, 0, table, libc::RTPROT_STATIC, scope, kind, 0, 0, 0, 0];
        let route = [&route[..], &attribute(libc::RTA_OIF, &LOOPBACK), &attribute(libc::RTA_PREFSRC, own)];
        netlink::request(&socket, &message(libc::RTM_NEWROUTE, CREATE | ACK, &route))
    };
    // The machine may have no IPv6. There, a route through loopback that is not local rejects its packets.
    let _ = add(libc::AF_INET6, &OWN_V6.octets(), libc::RTN_LOCAL);
    add(libc::AF_INET, &OWN_V4.octets(), libc::RTN_UNICAST)
}
