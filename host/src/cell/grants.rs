//! Granted paths in a live cell: which mounts to take off and put on. A launcher does each step.
//!
//! A new cell gets its grants in the same way, before its first command.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use execd_policy::plan::KEPT;
use execd_policy::{CellPath, Granted, GrantedPath, HostPath, ResolvedPolicy, toolchains};
use execd_proto::Result;
use execd_sandbox::order::{Granting, Order, Revoking};
use execd_sandbox::path::{self, unlink_if_empty};

use super::Cell;
use super::launcher::{Launcher, carry_out, in_time, report};
use super::live::Walls;
use super::namespaces::Namespaces;

/// Starts the note in `hello` about a path that could not be mounted.
const MISSING: &str = "The granted path ";

/// A grant's mount. It is held by descriptor, since a command can rename the directories above it.
pub struct Mounted {
    pub path: GrantedPath,
    tree: OwnedFd,
    /// Earlier mounts beneath its path, which were moved onto it.
    moved: Vec<CellPath>,
}

#[derive(Default)]
pub(crate) struct Regranted {
    /// What running commands hold of what was taken away, one sentence each.
    pub held: Vec<String>,
    /// Granted paths, ports and sockets that the cell does not have, and why.
    pub missing: Vec<(String, String)>,
}

impl Cell {
    /// Makes the cell show `granted` and no other grant. After an error it must not be used.
    pub async fn regrant(
        &mut self,
        program: &Path,
        policy: &ResolvedPolicy,
        granted: &Granted,
        host_paths: &[HostPath],
    ) -> Result<Regranted> {
        let mut done = Regranted::default();
        self.refresher.distrust(granted.writable());
        self.grant_settings(program, &granted.settings).await?;
        match &mut self.walls {
            Walls::Namespaces(held) => {
                done.held = held.unmount_revoked(program, policy, granted).await?;
                for path in granted.paths.iter().filter(|path| !path.is_in(policy)) {
                    let why = held.mount_granted(program, policy, path, host_paths).await?;
                    done.missing.extend(why.map(|why| (path.real.to_string(), why)));
                }
                // A directory that was replaced may have been granted anew.
                let shown: Vec<_> = held.grants.iter().map(|it| it.path.real.to_string()).collect();
                done.missing.retain(|(place, _)| !shown.contains(place));
            }
            _ => {
                let why = "this backend takes no grants";
                done.missing.extend(granted.paths.iter().map(|path| (path.real.to_string(), why.into())));
            }
        }
        let notes = &mut self.built.notes;
        notes.retain(|note| !note.starts_with(MISSING));
        notes.extend(
            done.missing.iter().take(4).map(|(path, why)| format!("{MISSING}{path} is not shown: {why}.")),
        );
        Ok(done)
    }

    /// Makes the cell show this directory of a lease's, or none. After an error it must not be used.
    pub async fn show_kept(&mut self, program: &Path, wanted: Option<HostPath>) -> Result<()> {
        let Walls::Namespaces(held) = &mut self.walls else { return Ok(()) };
        let owner = held.owner.clone();
        if let Some((_, tree)) = held.kept.take_if(|(shown, _)| Some(&*shown) != wanted.as_ref()) {
            let (owner, path, (moved, real)) = (owner.clone(), CellPath::new(KEPT), Default::default());
            let order = Order::Revoke(Revoking { owner, path, moved, real });
            let fds = [&held.fds()[..], &[tree.as_fd()]].concat();
            let (_, []) = carry_out(program, &order, &fds, report!(Revoked(_))).await?;
        }
        if let Some(directory) = wanted.filter(|_| held.kept.is_none()) {
            let order = Order::Keep { owner, directory: directory.clone() };
            let ((), [tree]) = carry_out(program, &order, &held.fds(), report!(Kept)).await?;
            held.kept = Some((directory, tree));
        }
        Ok(())
    }
}

impl Namespaces {
    /// Takes off the mounts that are no longer granted. Later ones that lie on or in them go first.
    async fn unmount_revoked(
        &mut self,
        program: &Path,
        policy: &ResolvedPolicy,
        granted: &Granted,
    ) -> Result<Vec<String>> {
        let mut going: Vec<usize> = Vec::new();
        for (index, Mounted { path, .. }) in self.grants.iter().enumerate() {
            let overlaps = |earlier: &usize| {
                let earlier = &self.grants[*earlier].path.real;
                earlier.starts_with(&path.real) || path.real.starts_with(earlier)
            };
            if !granted.paths.contains(path) || going.iter().any(overlaps) {
                going.push(index);
            }
        }
        let mut held = Vec::new();
        for index in going.into_iter().rev() {
            let Mounted { path, tree, moved } = self.grants.remove(index);
            let real = policy.real_trees(self.grants.iter().map(|it| &it.path));
            let order =
                Order::Revoke(Revoking { owner: self.owner.clone(), path: path.real.in_cell(), moved, real });
            let fds = [&self.fds()[..], &[tree.as_fd()]].concat();
            let (still_open, []) = carry_out(program, &order, &fds, report!(Revoked(_))).await?;
            if !granted.paths.iter().any(|wider| wider.covers(&path, policy)) {
                held.extend(still_open);
            }
        }
        Ok(held)
    }

    /// Mounts a path unless the cell shows it already. Gives the reason if that failed and left the cell as it was.
    async fn mount_granted(
        &mut self,
        program: &Path,
        policy: &ResolvedPolicy,
        path: &GrantedPath,
        host_paths: &[HostPath],
    ) -> Result<Option<String>> {
        // A directory that took the place of a granted one may be granted in its turn.
        let replaces = |old: &GrantedPath| old.real == path.real && old.identity != path.identity;
        if self.grants.iter().any(|it| it.path.covers(path, policy) && !replaces(&it.path)) {
            return Ok(None);
        }
        let order = Order::Grant(Box::new(Granting {
            owner: self.owner.clone(),
            policy: policy.clone(),
            host_paths: host_paths.to_vec(),
            path: path.clone(),
            earlier: self.grants.iter().map(|it| it.path.clone()).collect(),
        }));
        let prepared = in_time(async {
            let (mut launcher, socket) = Launcher::start(program, &order, &self.fds()).await?;
            Ok((launcher.report(&socket, report!(Prepared(_))).await?, launcher, socket))
        });
        let ((moved, [tree]), mut launcher, socket) = match prepared.await {
            Ok(prepared) => prepared,
            Err(error) => return Ok(Some(error.message)),
        };
        let ((), []) = in_time(launcher.report(&socket, report!(Done))).await?;
        self.grants.push(Mounted { path: path.clone(), tree, moved });
        Ok(None)
    }
}

/// Removes the empty mount points of `revoked` paths from the private home. One that is still in use stays, since
/// removing it would unmount it in every live cell.
pub(crate) fn clear_mount_points(
    private: &Path,
    policy: &ResolvedPolicy,
    granted: &Granted,
    revoked: &Granted,
) {
    let toolchains = toolchains::candidates(policy).into_iter().map(|it| it.path.into());
    let mut in_use = policy.real_trees(granted.paths.iter());
    in_use.extend(toolchains.chain([policy.home.in_cell()]));
    for path in revoked.paths.iter().filter(|path| !in_use.contains(&path.real.in_cell())) {
        let point = path.real.strip_prefix(&policy.home).map(|inside| private.join("home").join(inside));
        if let Some((parent, name)) = point.as_ref().ok().and_then(|it| it.parent().zip(it.file_name())) {
            let _ = path::open(parent).and_then(|parent| unlink_if_empty(parent, name));
        }
    }
}
