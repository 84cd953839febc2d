//! Turns the suspects in a command's ending into walls, on the way to one client.
//!
//! The store and execd hold only suspects, which say nothing of the machine. For an operator, [`machine`] keeps those
//! that the machine bears out. For an agent nothing is looked at, so its answer is the same whatever exists, also when
//! it repeats an operator's id. [`wording`] makes the line.

mod machine;
mod wording;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use execd::walls::{MAX_SUBJECT, MAX_SUSPECTS, MAX_WALLS};
use execd_policy::{Backend, GrantedPath, HostPath, ResolvedPolicy};
use execd_proto::suspect::Cause;
use execd_proto::{CommandStatus, Ending, MAX_FRAME, Message, Outcome, Reply, Suspect, Wall};
use tokio::time::timeout;

use super::RunnerHandle;
use crate::context::Context;
use crate::outbox::Responder;
use crate::store::{Record, Role, Setup};

/// How long a reply waits for its walls, since a filesystem can hang.
pub(super) const LOOK_TIME: Duration = Duration::from_secs(3);

/// What is needed to tell one client of a workspace's walls.
pub(crate) struct Advisor {
    pub host: Arc<Context>,
    /// The workspace itself, also for a command in one of its branches.
    pub workspace: RunnerHandle,
    pub role: Role,
}

/// A suspect that makes sense, with its subject read.
#[derive(Clone, PartialEq)]
enum Obstacle {
    Path(Cause, HostPath),
    Device(HostPath),
    /// Its name, and the directories in which it may be.
    Program(String, Vec<HostPath>),
    Port(u16),
    Variable(String),
}

/// An obstacle that the client is told of.
struct Finding {
    obstacle: Obstacle,
    /// Whether it exists outside, if that was looked at.
    exists: Option<bool>,
}

/// Sends a reply, with walls in place of its suspects.
pub(crate) fn send(responder: Responder, mut reply: Reply, advisor: Option<Advisor>) {
    if let Some(Outcome::Ps(listed)) = &mut reply.result {
        listed.commands.iter_mut().filter_map(|it| it.ending.as_mut()).for_each(|it| drop(take_suspects(it)));
    }
    let suspects = ending(&mut reply).map(take_suspects).unwrap_or_default();
    let Some(advisor) = advisor.filter(|_| !suspects.is_empty()) else {
        return responder.outbox.send(&reply);
    };
    tokio::spawn(async move {
        let mut walls = timeout(LOOK_TIME, advisor.walls(suspects)).await.ok().flatten().unwrap_or_default();
        let mut size = reply.encoded_len();
        walls.retain(|wall| {
            // 16 covers its protobuf tag and length, and the growth of the enclosing lengths.
            size += wall.encoded_len() + 16;
            size <= MAX_FRAME
        });
        if let Some(ending) = ending(&mut reply) {
            ending.walls = walls;
        }
        responder.outbox.send(&reply);
    });
}

fn ending(reply: &mut Reply) -> Option<&mut Ending> {
    fn of(status: &mut Option<CommandStatus>) -> Option<&mut Ending> {
        status.as_mut()?.ending.as_mut()
    }
    match reply.result.as_mut()? {
        Outcome::Exec(it) | Outcome::Git(it) | Outcome::RunHeld(it) => it.ending.as_mut(),
        Outcome::Output(it) => it.ending.as_mut(),
        Outcome::Screen(it) => it.ending.as_mut(),
        Outcome::Wait(it) => of(&mut it.status),
        Outcome::Kill(it) => of(&mut it.status),
        _ => None,
    }
}

/// Only the host words a wall, so any that execd sent is dropped.
fn take_suspects(ending: &mut Ending) -> Vec<Suspect> {
    ending.walls.clear();
    std::mem::take(&mut ending.suspects)
}

impl Advisor {
    async fn walls(self, suspects: Vec<Suspect>) -> Option<Vec<Wall>> {
        let Record { name, named, owner, setup, .. } = self.workspace.record().await.ok()?;
        let is_agent = self.role != Role::Operator;
        let suspects = suspects.into_iter().take(MAX_SUSPECTS).filter(|it| match is_agent {
            true => !it.guess,
            false => it.cause() != Cause::Variable || it.withheld,
        });
        let obstacles: Vec<_> = suspects
            .filter_map(|it| Obstacle::read(it)?.on_host(&setup.policy))
            .filter(|it| it.may_stand_in(&setup))
            .collect();
        let findings = if is_agent || obstacles.is_empty() {
            obstacles.into_iter().map(|obstacle| Finding { obstacle, exists: None }).collect()
        } else {
            let (setup, host_paths) = (setup.clone(), self.host.host_paths.clone());
            let look = move || machine::confirm(obstacles, &setup, &host_paths);
            self.host.accounts.of(owner.uid).acting_as(&owner, look).await.ok()?
        };
        let reader = wording::Reader { is_agent, name: named.then_some(&*name), setup: &setup };
        let distinct = findings.iter().enumerate().filter(|(at, it)| {
            let covers =
                |(other_at, other): (usize, &Finding)| other.obstacle.covers(&it.obstacle, other_at < *at);
            !findings.iter().enumerate().any(covers)
        });
        Some(distinct.take(MAX_WALLS).map(|(_, it)| reader.wall(it)).collect())
    }
}

impl Obstacle {
    /// execd may have been taken over, so nothing here is trusted.
    fn read(suspect: Suspect) -> Option<Self> {
        let (cause, Suspect { subject, directories, .. }) = (suspect.cause(), suspect);
        let path = |given: &String| {
            let is_plain = given.len() <= MAX_SUBJECT && !given.split('/').any(|name| name == "..");
            HostPath::parse(given).ok().filter(|it| is_plain && it.parent().is_some())
        };
        let is_name = |allowed: fn(char) -> bool| {
            (1..=MAX_SUBJECT).contains(&subject.len()) && subject.chars().all(allowed)
        };
        Some(match cause {
            Cause::Port => Self::Port(subject.parse().ok()?),
            Cause::Variable if is_name(|c| c.is_ascii_alphanumeric() || c == '_') => Self::Variable(subject),
            Cause::Program if is_name(|c| c != '/') => {
                Self::Program(subject, directories.iter().take(MAX_SUSPECTS).filter_map(path).collect())
            }
            Cause::Unspecified | Cause::Variable | Cause::Program => return None,
            Cause::Missing if subject.starts_with("/dev/") && !subject.starts_with("/dev/shm/") => {
                Self::Device(path(&subject)?)
            }
            cause => Self::Path(cause, path(&subject)?),
        })
    }

    /// The same by the machine's paths. An image has a system of its own, which no grant makes up for, and keeps all
    /// that is written to it.
    fn on_host(self, policy: &ResolvedPolicy) -> Option<Self> {
        let (Some(image), Self::Path(cause, path)) = (&policy.image, &self) else {
            return Some(self).filter(|it| policy.image.is_none() || !matches!(it, Self::Program(..)));
        };
        let is_images = ["/root", "/run", "/tmp", "/var"].iter().any(|dir| path.starts_with(dir));
        match cause {
            _ if path.starts_with(&image.workdir) => Some(Self::Path(*cause, policy.workdir().on_host(path))),
            Cause::Missing | Cause::MissingDirectory if is_images || image.own_directory => None,
            Cause::Private => None,
            _ => Some(self),
        }
    }

    /// Whether a cell with this setup has such a wall. It looks at nothing but the setup.
    fn may_stand_in(&self, Setup { backend, policy, granted, .. }: &Setup) -> bool {
        let is_shown = |path: &HostPath, read_only| {
            let wanted = GrantedPath {
                real: path.clone(),
                read_only,
                is_dir: false,
                identity: Default::default(),
                alias: None,
            };
            wanted.is_in(policy) || granted.paths.iter().any(|it| it.covers(&wanted, policy))
        };
        let net = granted.net_with(policy);
        // Under Landlock commands see what exists, so what they miss is missing.
        let hides = *backend != Backend::Landlock;
        match self {
            Self::Path(Cause::Missing | Cause::MissingDirectory, path) => hides && !is_shown(path, true),
            Self::Path(Cause::Unreadable, path) => !is_shown(path, true),
            Self::Path(Cause::Unwritable, path) => !is_shown(path, false),
            Self::Path(Cause::Socket, path) => hides && !net.sockets.contains(path),
            Self::Path(Cause::Git, _) => hides && !policy.writable_git_config,
            Self::Path(Cause::Private, path) => {
                // The host makes the directories above what it brings into a live cell.
                let trees = policy.real_trees(&granted.paths);
                let mut brought = trees.iter().map(|it| &**it).chain(net.sockets.iter().map(|it| &**it));
                hides && !is_shown(path, true) && !brought.any(|it: &Path| it.starts_with(path))
            }
            Self::Path(_, path) => path.starts_with(&policy.root),
            Self::Device(path) => hides && !policy.devices.contains(path),
            Self::Program(_, directories) => hides && directories.iter().any(|it| !is_shown(it, true)),
            Self::Port(port) => hides && !net.ports.contains(port),
            Self::Variable(_) => true,
        }
    }

    /// Whether what opens this also opens `other`. Of two that open each other, the `earlier` counts.
    fn covers(&self, other: &Self, earlier: bool) -> bool {
        match (self, other) {
            (Self::Path(Cause::Git, _), Self::Path(Cause::Git, _)) => earlier,
            (Self::Program(name, _), Self::Program(other, _)) => earlier && name == other,
            _ if self == other => earlier,
            (Self::Path(Cause::Missing, path), Self::Path(Cause::Missing, other)) => other.starts_with(path),
            (
                Self::Path(Cause::MissingDirectory | Cause::Unwritable, path),
                Self::Path(Cause::Missing, other),
            ) => other.starts_with(path),
            // As in `psql -h DIR`.
            (Self::Path(Cause::Socket, socket), Self::Path(Cause::Missing, dir)) => {
                socket.parent() == Some(dir)
            }
            _ => false,
        }
    }
}
