//! The addresses that a cell's name server has made up.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr};

use execd_policy::net::address::{FIRST_MADE_UP, MADE_UP};

/// The oldest makes room. Its address is used again only after all the others.
pub(super) const MAX_NAMES: usize = 4096;

#[derive(Default)]
pub(super) struct Names {
    addresses: HashMap<String, Ipv4Addr>,
    /// Oldest first.
    given: VecDeque<(Ipv4Addr, String)>,
    next: u32,
}

impl Names {
    pub fn address_of(&mut self, name: &str) -> Ipv4Addr {
        if let Some(address) = self.addresses.get(name) {
            return *address;
        }
        if self.given.len() == MAX_NAMES
            && let Some((_, oldest)) = self.given.pop_front()
        {
            self.addresses.remove(&oldest);
        }
        let address = Ipv4Addr::from_bits(FIRST_MADE_UP.to_bits() + self.next);
        self.next = (self.next + 1) % MADE_UP;
        self.addresses.insert(name.into(), address);
        self.given.push_back((address, name.into()));
        address
    }

    pub fn name_at(&self, address: IpAddr) -> Option<String> {
        self.given.iter().rfind(|(it, _)| address == *it).map(|(_, name)| name.clone())
    }
}
