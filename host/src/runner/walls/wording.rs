//! A wall's line: what stands in the way, and what this reader can do about it.

use execd_policy::{Ability, HostPath};
use execd_proto::suspect::Cause;
use execd_proto::text::{shell_word, show_line, show_path};
use execd_proto::{Policy, Wall, WallKind, path};
use execd_sandbox::is_secret_name;

use super::{Finding, Obstacle};
use crate::store::Setup;

const SSH_AGENT: &str = "SSH_AUTH_SOCK";
/// The devices that `--allow-device gpu` stands for.
const GPU: [&str; 4] = ["/dev/nvidia", "/dev/dri", "/dev/kfd", "/dev/dxg"];

pub(super) struct Reader<'a> {
    pub is_agent: bool,
    /// The workspace's name, if it keeps a policy of its own.
    pub name: Option<&'a str>,
    pub setup: &'a Setup,
}

/// What opens a wall.
#[allow(clippy::large_enum_variant, reason = "it is worded at once, and never stored")]
enum Remedy {
    Grant(Policy),
    /// Flags for what no grant can give.
    Add(String),
    /// Words for a flag that the policy has.
    Remove(String),
    Variable(String),
    /// A variable that is named like a credential.
    Secret(String),
    /// A clause about another way to the same end.
    Instead(&'static str),
    /// Nothing on this backend.
    Unsupported,
}

impl Reader<'_> {
    pub fn wall(&self, Finding { obstacle, exists }: &Finding) -> Wall {
        let (kind, subject, fact, mut remedy) = match obstacle {
            Obstacle::Path(cause, path) => self.path(*cause, path),
            Obstacle::Device(path) => {
                let subject = path.to_string();
                let word = if GPU.iter().any(|it| subject.starts_with(it)) {
                    "gpu".into()
                } else {
                    shell_word(&subject)
                };
                let fact = self.unshown(&format!("the device {}", show_path(&subject)));
                (WallKind::Unshown, subject, fact, Remedy::Add(format!("--allow-device {word}")))
            }
            Obstacle::Program(name, directories) => self.program(name, directories),
            Obstacle::Port(port) => {
                let fact = match self.is_agent {
                    true => format!(
                        "port {port} of localhost is the cell's own, so a server that the machine may have there is out of reach"
                    ),
                    false => format!(
                        "a server listens on port {port} of the machine's loopback, and the cell has a loopback of its own"
                    ),
                };
                let wanted = Policy { allow_port: vec![(*port).into()], ..Policy::default() };
                (WallKind::Port, port.to_string(), fact, Remedy::Grant(wanted))
            }
            Obstacle::Variable(name) => self.variable(name),
        };
        let needs = match obstacle {
            Obstacle::Path(Cause::Socket, _) => Some(Ability::Sockets),
            Obstacle::Variable(name) if name == SSH_AGENT => Some(Ability::Sockets),
            Obstacle::Device(_) => Some(Ability::Devices),
            Obstacle::Port(_) => Some(Ability::HostPorts),
            _ => None,
        };
        if needs.is_some_and(|it| !self.has(it)) {
            remedy = Remedy::Unsupported;
        }
        // No grant reaches a live cell there.
        if let Remedy::Grant(wanted) = &remedy
            && !self.has(Ability::LiveGrants)
        {
            remedy = Remedy::Add(wanted.grant_flags());
        }
        let message = match (self.is_agent, exists) {
            (true, _) => format!("{fact}. {}", self.agents_move(&remedy)),
            (false, Some(false)) => {
                format!("{fact}; create it outside, and {}.", self.operators_move(&remedy))
            }
            (false, _) => format!("{fact}; {}.", self.operators_move(&remedy)),
        };
        let grant = if let Remedy::Grant(wanted) = remedy { Some(wanted) } else { None };
        Wall { kind: kind.into(), subject, message, grant }
    }

    fn has(&self, ability: Ability) -> bool {
        self.setup.backend.require(ability).is_ok()
    }

    fn unshown(&self, what: &str) -> String {
        match self.is_agent {
            true => format!("the cell does not show {what}, which may exist outside"),
            false => format!("{what} exists outside, and the cell does not show it"),
        }
    }

    fn path(&self, cause: Cause, path: &HostPath) -> (WallKind, String, String, Remedy) {
        let subject = match path.strip_prefix(&self.setup.policy.root).map(path::to_wire) {
            Ok(inside) if inside.is_empty() => ".".into(),
            Ok(inside) => inside,
            Err(_) => path.to_string(),
        };
        let (shown, named) = (show_path(&subject), vec![path.to_string()]);
        let read = Remedy::Grant(Policy { allow_read: named.clone(), ..Policy::default() });
        let write = Remedy::Grant(Policy { allow_write: named.clone(), ..Policy::default() });
        let is_gits =
            [".gitconfig", ".config/git/config"].iter().any(|it| **path == self.setup.policy.home.join(it));
        let (fact, remedy) = match cause {
            // To show it would show its credentials.
            Cause::Missing | Cause::Unreadable if is_gits => {
                let fact = format!("git has a copy of {shown} as its system config, without credentials");
                (fact, Remedy::Instead("leave out `--global`"))
            }
            Cause::MissingDirectory => (self.unshown(&shown), write),
            Cause::Socket => {
                let wanted = Policy { allow_socket: named, ..Policy::default() };
                (self.unshown(&format!("the socket {shown}")), Remedy::Grant(wanted))
            }
            Cause::Unreadable => (format!("commands may not read {shown}"), read),
            Cause::Unwritable => (format!("commands may not write to {shown}"), write),
            Cause::Hidden => {
                (format!("the policy hides {shown}"), Remedy::Remove("the --hide that matches it".into()))
            }
            Cause::ReadOnly => {
                let flag = format!("--read-only {}", shell_word(&subject));
                (format!("the policy makes {shown} read-only"), Remedy::Remove(flag))
            }
            Cause::Setting => (format!("{shown} is read-only while a model works here"), write),
            Cause::Git => {
                let fact = format!(
                    "{shown} was not changed: git's hooks, config and pointers are protected in the cell"
                );
                (fact, Remedy::Add("--allow-git-config".into()))
            }
            Cause::Private if self.is_agent => {
                let fact = format!("{shown} is private to the cell, and nothing was written there outside");
                (fact + ". Use a path in the workspace, or one that its owner has created outside", write)
            }
            Cause::Private => {
                (format!("{shown} is private to the cell, and nothing was written there outside"), write)
            }
            _ => (self.unshown(&shown), read),
        };
        let kind = match cause {
            Cause::Missing | Cause::MissingDirectory | Cause::Socket => WallKind::Unshown,
            Cause::Private => WallKind::Private,
            _ => WallKind::Protected,
        };
        (kind, subject, fact, remedy)
    }

    fn program(&self, name: &str, directories: &[HostPath]) -> (WallKind, String, String, Remedy) {
        let allow_read: Vec<_> = directories.iter().map(HostPath::to_string).collect();
        let (shown, first) =
            (show_line(name), allow_read.first().map(|it| show_path(it)).unwrap_or_default());
        let fact = match self.is_agent {
            false => format!("{shown} is on your PATH in {first}, and the cell does not show it"),
            true => {
                let listed: Vec<_> = allow_read.iter().map(|it| show_path(it)).collect();
                format!(
                    "{shown} may be in a directory of the PATH that the cell does not show: {}",
                    listed.join(", ")
                )
            }
        };
        // A request fails whole if one of its paths is missing.
        let remedy = match self.is_agent && allow_read.len() > 1 {
            true => Remedy::Add("--allow-read of the right one".into()),
            false => Remedy::Grant(Policy { allow_read, ..Policy::default() }),
        };
        (WallKind::Unshown, name.into(), fact, remedy)
    }

    fn variable(&self, name: &str) -> (WallKind, String, String, Remedy) {
        let may_be_secret = is_secret_name(name) && self.has(Ability::NetworkRules);
        let remedy = if may_be_secret { Remedy::Secret(name.into()) } else { Remedy::Variable(name.into()) };
        let (fact, remedy) = match (name, self.is_agent) {
            (SSH_AGENT, _) => {
                let flags = format!("--allow-socket \"${name}\"");
                ("the cell has no ssh agent".into(), Remedy::Add(flags))
            }
            (_, true) => (format!("{name} is not set: commands do not get the owner's variables"), remedy),
            (_, false) => (format!("your variable {name} is not passed to commands"), remedy),
        };
        (WallKind::Variable, name.into(), fact, remedy)
    }

    /// A clause.
    fn operators_move(&self, remedy: &Remedy) -> String {
        match (remedy, self.name) {
            (Remedy::Grant(wanted), None) => format!("pass {}", wanted.grant_flags()),
            (Remedy::Grant(wanted), Some(name)) => {
                format!("ask with `execctl -w {name} grant request {} --why TEXT`", wanted.grant_flags())
            }
            (Remedy::Add(flags), None) => format!("pass {flags}"),
            (Remedy::Add(flags), Some(name)) => {
                format!("add {flags} to the policy with `execctl workspace rebuild {name}`")
            }
            (Remedy::Remove(flag), None) => format!("leave out {flag}"),
            (Remedy::Remove(flag), Some(name)) => {
                format!("leave out {flag} in `execctl workspace rebuild {name}`")
            }
            (Remedy::Variable(name), None) => format!("pass --set-env {name}"),
            (Remedy::Variable(name), Some(_)) => format!("run it with --env {name}=\"${name}\""),
            (Remedy::Secret(name), _) => {
                let hidden = self.operators_move(&Remedy::Add(format!("--secret {name}@HOST")));
                let shown = self.operators_move(&Remedy::Variable(name.clone()));
                format!("if it is for an HTTP server, {hidden}. To let commands read it, {shown}")
            }
            (Remedy::Instead(clause), _) => (*clause).into(),
            (Remedy::Unsupported, _) => format!("the backend `{}` cannot bring it in", self.setup.backend),
        }
    }

    /// A sentence.
    fn agents_move(&self, remedy: &Remedy) -> String {
        match remedy {
            Remedy::Grant(wanted) => wanted.grant_advice(),
            Remedy::Add(flags) => format!("If you need it, ask the workspace's owner for {flags}."),
            Remedy::Remove(flag) => format!("Only the workspace's owner can leave out {flag}."),
            Remedy::Variable(name) => {
                format!("If you need theirs, ask the workspace's owner for --set-env {name}.")
            }
            Remedy::Secret(name) => format!(
                "If you need theirs, ask the workspace's owner for --secret {name}@HOST, or for --set-env {name} if it \
                 is not for an HTTP server."
            ),
            Remedy::Instead(clause) => format!("To use that, {clause}."),
            Remedy::Unsupported => format!("The backend `{}` cannot bring it in.", self.setup.backend),
        }
    }
}
