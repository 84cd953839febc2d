//! A connection that the filter holds at its first packet, and letting it go on or refusing it.
//!
//! Only headers are read here. The kernel wrote them, since no command can make a raw socket.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

use nix::sys::socket::{setsockopt, sockopt};
use rustix::net::SendFlags;

use super::netlink;

const TCP: u8 = libc::IPPROTO_TCP as u8;
const TCP_HEADER: usize = 20;
const HOPS: u8 = 64;

/// Where the filter is to send a SYN.
#[derive(Clone, Copy)]
pub enum Mark {
    /// To the host's listener.
    Outside = 1,
    /// To whatever listens at its address in the cell.
    Inside = 2,
}

/// A held SYN.
pub struct Syn {
    /// The command's end.
    pub client: SocketAddr,
    /// The address that it called.
    pub server: SocketAddr,
    /// The same in a retransmission, and another in a new connection between the same ends.
    pub sequence: u32,
    /// The TCP header, with its options.
    header: Vec<u8>,
}

impl Syn {
    /// Reads a message of NFLOG's.
    pub fn logged(message: &[u8]) -> Option<Self> {
        let packet = netlink::find(message.get(netlink::HEADER + 4..)?, libc::NFULA_PAYLOAD as u16)?;
        let v4 = |at: usize| packet.get(at..)?.first_chunk::<4>().copied().map(IpAddr::from);
        let v6 = |at: usize| packet.get(at..)?.first_chunk::<16>().copied().map(IpAddr::from);
        let (from, to, segment) = match *packet.first()? {
            first @ 0x45..=0x4f => (v4(12)?, v4(16)?, packet.get(usize::from(first & 15) * 4..)?),
            0x60..=0x6f if packet.get(6) == Some(&TCP) => (v6(8)?, v6(24)?, packet.get(40..)?),
            _ => return None,
        };
        let header = segment.get(..TCP_HEADER.max(usize::from(segment.get(12)? >> 4) * 4))?;
        let port = |at: usize| u16::from_be_bytes([header[at], header[at + 1]]);
        let sequence = u32::from_be_bytes(*header[4..].first_chunk()?);
        Some(Self {
            client: (from, port(0)).into(),
            server: (to, port(2)).into(),
            sequence,
            header: header.into(),
        })
    }
}

/// Raw sockets in a cell: of IPv4, and of IPv6 if the machine has that.
pub struct RawSockets(pub Vec<OwnedFd>);

impl RawSockets {
    /// Sends the SYN again, past the rule that held it. A mark is set on the socket, so this takes it alone.
    pub fn release(&mut self, syn: &Syn, mark: Mark) -> io::Result<()> {
        self.send(syn.client.ip(), syn.server.ip(), syn.header.clone(), mark)
    }

    /// Answers with a reset, so that `connect` fails with ECONNREFUSED.
    pub fn refuse(&mut self, syn: &Syn) -> io::Result<()> {
        const NO_OPTIONS: u8 = (TCP_HEADER as u8 / 4) << 4;
        const RST_ACK: u8 = 0x14;
        let (from, to, acknowledged) = (&syn.header[2..4], &syn.header[..2], syn.sequence.wrapping_add(1));
        let reset = [from, to, &[0; 4], &acknowledged.to_be_bytes(), &[NO_OPTIONS, RST_ACK], &[0; 6]];
        self.send(syn.server.ip(), syn.client.ip(), reset.concat(), Mark::Inside)
    }

    fn send(&mut self, from: IpAddr, to: IpAddr, mut segment: Vec<u8>, mark: Mark) -> io::Result<()> {
        let octets = |address: IpAddr| match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        let (addresses, length) = ([octets(from), octets(to)].concat(), segment.len() as u8);
        segment[16..18].fill(0);
        let sum = checksum(&[&addresses[..], &[0, TCP, 0, length], &segment].concat());
        segment[16..18].copy_from_slice(&sum.to_be_bytes());
        // The kernel fills in IPv4's length and checksum.
        let start: &[u8] = match to {
            IpAddr::V4(_) => &[0x45, 0, 0, 0, 0, 0, 0, 0, HOPS, TCP, 0, 0],
            IpAddr::V6(_) => &[0x60, 0, 0, 0, 0, length, TCP, HOPS],
        };
        let socket = self.0.get(usize::from(to.is_ipv6())).ok_or(io::ErrorKind::Unsupported)?;
        setsockopt(socket, sockopt::Mark, &(mark as u32))?;
        let packet = [start, &addresses, &segment].concat();
        rustix::net::sendto(socket, &packet, SendFlags::empty(), &SocketAddr::new(to, 0))?;
        Ok(())
    }
}

/// RFC 1071's, of an even number of bytes.
fn checksum(bytes: &[u8]) -> u16 {
    let sum: u32 = bytes.chunks_exact(2).map(|it| u32::from(u16::from_be_bytes([it[0], it[1]]))).sum();
    let fold = |sum: u32| (sum & 0xffff) + (sum >> 16);
    !(fold(fold(sum)) as u16)
}
