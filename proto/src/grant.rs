//! The words for grants and for refused connections, the same in the host's record, in a 403 and in every client.

use std::fmt;
use std::mem::take;

use crate::text::shell_word;
use crate::{Code, Denial, Error, Policy};

/// The name that a secret's rule starts with.
pub fn secret_name(rule: &str) -> &str {
    rule.split([':', '@']).next().unwrap_or_default()
}

impl Policy {
    /// Splits it into what a grant can carry, and the rest.
    pub fn split_grantable(mut self) -> (Self, Self) {
        let grantable = Self {
            allow_read: take(&mut self.allow_read),
            allow_write: take(&mut self.allow_write),
            allow_net: take(&mut self.allow_net),
            allow_port: take(&mut self.allow_port),
            allow_socket: take(&mut self.allow_socket),
            secrets: take(&mut self.secrets),
            ..Self::default()
        };
        (grantable, self)
    }

    /// The flags of `execctl grant request` that ask for this, safe to show and to paste.
    pub fn grant_flags(&self) -> String {
        let ports: Vec<_> = self.allow_port.iter().map(u32::to_string).collect();
        let lists = [
            ("allow-read", &self.allow_read),
            ("allow-write", &self.allow_write),
            ("allow-net", &self.allow_net),
            ("allow-port", &ports),
            ("allow-socket", &self.allow_socket),
            ("secret", &self.secrets),
        ];
        let flags = lists
            .iter()
            .flat_map(|(kind, list)| list.iter().map(move |it| format!("--{kind} {}", shell_word(it))));
        flags.collect::<Vec<_>>().join(" ")
    }

    /// What `execctl grant allow` needs added for a request of this, with HOST left to fill in.
    pub fn binding_flags(&self) -> String {
        self.secrets.iter().map(|name| format!(" --secret {name}@HOST")).collect()
    }

    /// The sentence that ends a wall's line in the agent role. A client that has its own way to ask replaces it.
    pub fn grant_advice(&self) -> String {
        format!("If you need it, request a grant of {}.", self.grant_flags())
    }
}

impl Error {
    /// The refusal of a request that nobody could allow. A model is not told `why`, or it could map the machine by asking.
    pub fn ruled_out(why: Option<&str>) -> Self {
        let why = why.unwrap_or("some of it does not exist, or is beyond what anyone may allow here");
        let next = "Do without it, or ask for something else; asking for this again will not help.";
        Self::new(Code::Denied, format_args!("this cannot be granted: {why}"), next)
    }
}

impl Denial {
    /// The advice for a server above the host's ceiling, which no grant can allow.
    pub const FINAL: &str = "Do without that server; only the workspace's owner can allow it, in the policy.";

    /// For a request that needed the value of this secret's rule, which the host does not have.
    pub fn no_value(rule: String) -> Self {
        Self { target: rule, grant: None, code: Code::NotFound.as_str().into() }
    }

    /// Whether it is one of [`Self::no_value`].
    pub fn lacks_value(&self) -> bool {
        self.code == Code::NotFound.as_str()
    }

    /// The advice for that.
    pub fn how_to_give(execctl: &str) -> String {
        format!("Have the workspace's owner run `{execctl} secret give`.")
    }

    /// What to add to `execctl grant request`, or to any command line that takes a policy.
    pub fn flags(&self) -> String {
        self.grant.as_ref().map(Policy::grant_flags).unwrap_or_default()
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.lacks_value() {
            return write!(f, "error[{}]: the host has no value for the secret {}", self.code, self.target);
        }
        write!(f, "error[{}]: the workspace's policy does not allow {}", self.code, self.target)?;
        match self.grant.as_ref().map_or(&[][..], |grant| &grant.allow_net) {
            [] => f.write_str(", and it is above this host's ceiling for grants"),
            [address] if self.target.contains(':') && *address != self.target => {
                write!(f, " at {address}, which is no public address")
            }
            _ => Ok(()),
        }
    }
}
