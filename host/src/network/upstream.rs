//! The proxy settings of those who start commands. They may hold a login, so they are kept in memory only, and go to
//! nobody but a network or image process, which is the first to parse them.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex};

use execd_policy::net::variables::address_of;
use execd_proto::{Action, Code, Create, Error, Message, Open, PullImage, Rebuild, Result, Upstream};

use crate::lock;
use crate::store::{Role, Who};

pub(super) const MAX_BYTES: usize = 32 << 10;
/// How many of a cell's commands keep their own settings. An older one gets the newest's.
const MAX_COMMANDS: usize = 256;

/// For each user, the last that it sent as an operator.
#[derive(Default)]
pub(crate) struct Upstreams(Mutex<HashMap<u32, Upstream>>);

impl Upstreams {
    /// Remembers an operator's settings. An agent's are dropped: it could name any address as its proxy.
    pub fn note(&self, who: Who, action: &mut Action) -> Result<()> {
        let caller = match action {
            Action::Open(Open { caller, .. })
            | Action::Create(Create { caller, .. })
            | Action::PullImage(PullImage { caller, .. })
            | Action::Rebuild(Rebuild { caller, .. }) => Some(caller),
            action => action.command_caller(),
        };
        let Some(Some(caller)) = caller else { return Ok(()) };
        caller.upstream.take_if(|_| who.role == Role::Agent);
        match &caller.upstream {
            Some(it) if it.encoded_len() > MAX_BYTES => {
                let message = format_args!("the proxy variables take more than {MAX_BYTES} bytes");
                return Err(Error::new(Code::TooLarge, message, "Shorten `no_proxy`."));
            }
            Some(it) => drop(lock(&self.0).insert(who.uid, it.clone())),
            None => {}
        }
        Ok(())
    }

    pub fn of(&self, uid: u32) -> Upstream {
        lock(&self.0).get(&uid).cloned().unwrap_or_default()
    }
}

/// What is known of how a command was started.
pub(super) struct Caller {
    /// The command's.
    pub id: String,
    pub who: Who,
    pub upstream: Arc<Upstream>,
    /// It was given the variables that name the cell's CA.
    pub trusts_authority: bool,
}

/// A cell's latest commands, oldest first, each by its address.
#[derive(Default)]
pub(super) struct Callers(VecDeque<(IpAddr, Caller)>);

impl Callers {
    pub fn begin(&mut self, mut caller: Caller) {
        caller.upstream = Some(self.latest()).filter(|it| *it == caller.upstream).unwrap_or(caller.upstream);
        if self.0.len() == MAX_COMMANDS {
            self.0.pop_front();
        }
        self.0.push_back((address_of(&caller.id).into(), caller));
    }

    pub fn are_several(&self) -> bool {
        self.0.len() > 1
    }

    pub fn latest_command(&self) -> IpAddr {
        self.0.back().map_or(Ipv4Addr::LOCALHOST.into(), |(command, _)| *command)
    }

    pub fn latest(&self) -> Arc<Upstream> {
        self.0.back().map(|(_, it)| it.upstream.clone()).unwrap_or_default()
    }

    /// The settings that all have, unless they differ.
    pub fn common(&self) -> Option<Arc<Upstream>> {
        Some(self.latest()).filter(|latest| self.0.iter().all(|(_, it)| Arc::ptr_eq(&it.upstream, latest)))
    }

    pub fn find(&self, command: IpAddr) -> Option<&Caller> {
        self.0.iter().rfind(|(it, _)| *it == command).map(|(_, caller)| caller)
    }

    pub fn of(&self, command: IpAddr) -> Arc<Upstream> {
        self.find(command).map_or_else(|| self.latest(), |it| it.upstream.clone())
    }
}
