//! The input as the attributes of a message from the packet filter's log. Nothing is sent.

use std::net::{IpAddr, SocketAddr};

use execd_sandbox::network::Syn;

use crate::holds;

pub fn check(input: &[u8]) {
    let Some(syn @ (client, server, sequence)) = read(input) else { return };
    let octets = |end: SocketAddr| match end.ip() {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    assert!(holds(input, [octets(client), octets(server)].concat()));
    assert!(holds(
        input,
        [&client.port().to_be_bytes()[..], &server.port().to_be_bytes(), &sequence.to_be_bytes()].concat()
    ));
    // Neither a cut nor another attribute makes it a different connection.
    assert!((0..input.len()).all(|end| read(&input[..end]).is_none_or(|it| it == syn)));
    let other = [&5_u16.to_ne_bytes()[..], &1_u16.to_ne_bytes(), &[0x45; 4]].concat();
    assert_eq!(read(&[&other, input, &other].concat()), Some(syn));
}

fn read(attributes: &[u8]) -> Option<(SocketAddr, SocketAddr, u32)> {
    Syn::logged(&[&[0; 20], attributes].concat()).map(|it| (it.client, it.server, it.sequence))
}
