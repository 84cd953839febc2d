//! What each of a cell's commands was refused, kept for its result.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::IpAddr;

use execd_policy::net::rule::{self, Rule, Target};
use execd_policy::net::variables::address_of;
use execd_proto::{Action, Denial, MAX_FRAME, Message, Outcome, Reply};

use super::Egress;
use super::ask::{Answer, Questions};

/// For one command.
pub(super) const MAX_LISTED: usize = 16;
/// For all of a cell's commands. The oldest make room.
const MAX_KEPT: usize = 1024;

/// A command is known here by the address at which it calls the proxy.
#[derive(Default)]
pub(super) struct Denials {
    kept: VecDeque<(IpAddr, Denial)>,
    /// The running commands whose callers will answer questions.
    asking: HashMap<IpAddr, Questions>,
}

impl Denials {
    pub fn begin(&mut self, command: &str, asks: bool) {
        let at = address_of(command).into();
        self.kept.retain(|(earlier, _)| *earlier != at);
        if asks {
            self.asking.insert(at, Questions::new(command));
        }
    }

    /// Whether somebody is there to answer for this command.
    pub fn can_ask(&self, at: IpAddr) -> bool {
        self.asking.contains_key(&at)
    }

    /// Forgets the denials that these rules answer.
    pub fn lift(&mut self, rules: &BTreeSet<Rule>) {
        let is_allowed = |wanted: &String| match Target::parse(wanted, None) {
            Ok(target) => rule::may_ask(rules, &target),
            Err(_) => rule::may_resolve(rules, wanted),
        };
        self.kept.retain(|(_, denial)| !denial.grant.iter().flat_map(|it| &it.allow_net).any(is_allowed));
    }

    /// Asks for what a command lacks, if somebody is there to answer.
    pub fn ask(&mut self, egress: &Egress, at: IpAddr, denial: &Denial) -> Option<Answer> {
        self.asking.get_mut(&at)?.ask(egress, denial)
    }

    pub fn record(&mut self, at: IpAddr, denial: Box<Denial>) -> Box<Denial> {
        if self.of(at).count() < MAX_LISTED && self.of(at).all(|earlier| *earlier != *denial) {
            if self.kept.len() == MAX_KEPT {
                self.kept.pop_front();
            }
            self.kept.push_back((at, *denial.clone()));
        }
        denial
    }

    /// Sets a result's `denied`. Whatever execd put there is not trusted.
    pub fn report(&mut self, id: &str, action: &Action, reply: &mut Reply) {
        let command = match action {
            Action::Wait(wait) => &wait.command,
            Action::Exec(_) | Action::Git(_) => {
                self.asking.remove(&address_of(id).into());
                id
            }
            _ => return,
        };
        let mut size = reply.encoded_len();
        let listed = match &mut reply.result {
            Some(Outcome::Exec(result) | Outcome::Git(result)) => &mut result.denied,
            Some(Outcome::Wait(result)) => &mut result.denied,
            _ => return,
        };
        let fits = |denial: &&Denial| {
            // 8 covers its protobuf tag and length, and the growth of the enclosing lengths.
            size += denial.encoded_len() + 8;
            size <= MAX_FRAME
        };
        *listed = self.of(address_of(command).into()).take_while(fits).cloned().collect();
    }

    fn of(&self, command: IpAddr) -> impl Iterator<Item = &Denial> {
        self.kept.iter().filter(move |(at, _)| *at == command).map(|(_, denial)| denial)
    }
}
