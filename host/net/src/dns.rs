//! The cell's name server. It looks nothing up: the host makes up an address for each name that a rule allows.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsRawFd, OwnedFd};

use execd_policy::net::rule::Host;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, sendmsg};

use crate::message::{Monitor, Request};

const HEADER: usize = 12;
/// Holds the header and any question. What follows that is not read.
const MAX_QUERY: usize = 512;
const SECONDS_TO_LIVE: u8 = 60;
const A: u16 = 1;
const AAAA: u16 = 28;
const NO_ERROR: u8 = 0;
const FORMAT_ERROR: u8 = 1;
const NO_SUCH_NAME: u8 = 3;

/// Answers the queries that are waiting on `socket`, and then fails with `WouldBlock`.
pub async fn serve(socket: OwnedFd, monitor: &Monitor) -> io::Result<()> {
    loop {
        let (query, client, called) = receive(&socket)?;
        let Some(response) = respond(&query, client.port(), monitor).await? else { continue };
        // A client takes an answer only from the address that it asked, which may be any.
        let from = libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: called, ipi_addr: called };
        let (response, from) = ([IoSlice::new(&response)], [ControlMessage::Ipv4PacketInfo(&from)]);
        let _ = sendmsg(socket.as_raw_fd(), &response, &from, MsgFlags::empty(), Some(&client));
    }
}

fn receive(socket: &OwnedFd) -> io::Result<(Vec<u8>, SockaddrIn, libc::in_addr)> {
    let (mut query, mut control) = (vec![0; MAX_QUERY], nix::cmsg_space!(libc::in_pktinfo));
    let mut buffers = [IoSliceMut::new(&mut query)];
    let got = recvmsg::<SockaddrIn>(socket.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::empty())?;
    let (length, client, info) = (got.bytes, got.address, got.cmsgs()?.next());
    let (Some(client), Some(ControlMessageOwned::Ipv4PacketInfo(info))) = (client, info) else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    query.truncate(length);
    Ok((query, client, info.ipi_addr))
}

/// Nothing, if the datagram is no query.
pub async fn respond(query: &[u8], port: u16, monitor: &Monitor) -> io::Result<Option<Vec<u8>>> {
    let Some(&[id_high, id_low, flags @ ..0x80, ..]) = query.first_chunk::<HEADER>() else { return Ok(None) };
    // A response, with the query's opcode and wish for recursion, from a server that offers it.
    let header = |code: u8, questions: u8, answers: u8| {
        [id_high, id_low, 0x80 | flags & 0x79, 0x80 | code, 0, questions, 0, answers, 0, 0, 0, 0]
    };
    let Some((name, kind, question)) = question(query) else {
        return Ok(Some(header(FORMAT_ERROR, 0, 0).into()));
    };
    Ok(Some(match (address_of(&name, kind, port, monitor).await?, kind) {
        (Some(address), A) => {
            // The question's name, the type A and the class IN, the time to live, and the length.
            let record = [0xc0, HEADER as u8, 0, 1, 0, 1, 0, 0, 0, SECONDS_TO_LIVE, 0, 4];
            [&header(NO_ERROR, 1, 1)[..], question, &record, &address.octets()].concat()
        }
        (None, A | AAAA) => [&header(NO_SUCH_NAME, 1, 0)[..], question].concat(),
        _ => [&header(NO_ERROR, 1, 0)[..], question].concat(),
    }))
}

/// The name and type of a standard query's one question, and its bytes.
fn question(query: &[u8]) -> Option<(String, u16, &[u8])> {
    let (&[_, _, ..8, _, 0, 1, ..], body) = query.split_first_chunk::<HEADER>()? else { return None };
    let (mut labels, mut at) = (Vec::new(), 0);
    while let length @ 1.. = usize::from(*body.get(at)?) {
        let label = body.get(at + 1..at + 1 + length).filter(|it| length < 64 && !it.contains(&b'.'))?;
        labels.push(String::from_utf8_lossy(label));
        at += 1 + length;
    }
    let question = body.get(..at + 5)?;
    Some((labels.join("."), u16::from_be_bytes([question[at + 1], question[at + 2]]), question))
}

async fn address_of(name: &str, kind: u16, port: u16, monitor: &Monitor) -> io::Result<Option<Ipv4Addr>> {
    let (Ok(Host::Name(name)), A | AAAA) = (name.parse::<Host>(), kind) else { return Ok(None) };
    let is_hostname = rustix::system::uname().nodename().to_bytes().eq_ignore_ascii_case(name.as_bytes());
    if is_hostname || is_localhost(&name) {
        return Ok(Some(Ipv4Addr::LOCALHOST));
    }
    let verdict = monitor.ask(&Request::Resolve(name, port)).await?;
    Ok(match verdict.unwrap_or_default().first().map(|it| it.ip()) {
        Some(IpAddr::V4(address)) => Some(address),
        _ => None,
    })
}

pub fn is_localhost(name: &str) -> bool {
    name.rsplit('.').next() == Some("localhost")
}
