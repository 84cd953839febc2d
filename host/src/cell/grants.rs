//! Granted paths in a live cell: which mounts to take off and put on. A launcher does each step.
//!
//! A new cell gets its grants in the same way, before its first command.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use execd_proto::Result;
use rustix::fs::AtFlags;
use serde::{Deserialize, Serialize};

use super::launcher::{Launcher, carry_out, in_time, report};
use super::live::{Cell, Walls};
use super::namespaces::Held;
use super::{Order, View, toolchains};
use crate::grants::{Extra, ExtraPath};
use crate::place::Place;
use crate::user::User;

/// Starts the note in `hello` about a path that could not be mounted.
const MISSING: &str = "The granted path ";

/// A grant's mount. It is held by descriptor, since a command can rename the directories above it.
pub struct Mounted {
    path: ExtraPath,
    tree: OwnedFd,
    /// Earlier mounts beneath its path, which were moved onto it.
    carried: Vec<Place>,
}

/// What a launcher needs to mount a granted path.
#[derive(Serialize, Deserialize)]
pub struct Granting {
    pub owner: User,
    pub view: View,
    pub secret: Vec<Place>,
    pub path: ExtraPath,
    /// The grants that are mounted already.
    pub earlier: Vec<ExtraPath>,
}

/// What a launcher needs to take a granted path away.
#[derive(Serialize, Deserialize)]
pub struct Revoking {
    pub owner: User,
    pub path: Place,
    pub carried: Vec<Place>,
    /// The machine's trees that the cell still shows.
    pub real: Vec<Place>,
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
        view: &View,
        granted: &Extra,
        secret: &[Place],
    ) -> Result<Regranted> {
        let mut done = Regranted::default();
        self.upkeep.distrust(granted.writable());
        self.grant_settings(program, &granted.settings).await?;
        match &mut self.walls {
            Walls::Namespaces(held) => {
                done.held = held.take_off(program, view, granted).await?;
                for path in granted.paths.iter().filter(|path| !path.is_in(view)) {
                    let why = held.put_on(program, view, path, secret).await?;
                    done.missing.extend(why.map(|why| (path.place.to_string(), why)));
                }
                // A directory that was replaced may have been granted anew.
                let shown: Vec<_> = held.grants.iter().map(|it| it.path.place.to_string()).collect();
                done.missing.retain(|(place, _)| !shown.contains(place));
            }
            _ => {
                let why = "this backend takes no grants";
                done.missing.extend(granted.paths.iter().map(|path| (path.place.to_string(), why.into())));
            }
        }
        let notes = &mut self.built.notes;
        notes.retain(|note| !note.starts_with(MISSING));
        notes.extend(
            done.missing.iter().take(4).map(|(path, why)| format!("{MISSING}{path} is not shown: {why}.")),
        );
        Ok(done)
    }
}

impl Held {
    /// Takes off the mounts that are no longer granted. Later ones that lie on or in them go first.
    async fn take_off(&mut self, program: &Path, view: &View, granted: &Extra) -> Result<Vec<String>> {
        let mut going: Vec<usize> = Vec::new();
        for (index, Mounted { path, .. }) in self.grants.iter().enumerate() {
            let overlaps = |earlier: &usize| {
                let earlier = &self.grants[*earlier].path.place;
                earlier.starts_with(&path.place) || path.place.starts_with(earlier)
            };
            if !granted.paths.contains(path) || going.iter().any(overlaps) {
                going.push(index);
            }
        }
        let mut held = Vec::new();
        for index in going.into_iter().rev() {
            let Mounted { path, tree, carried } = self.grants.remove(index);
            let real = real_trees(view, self.grants.iter().map(|it| &it.path));
            let order = Order::Revoke(Revoking {
                owner: self.owner.clone(),
                path: path.place.clone(),
                carried,
                real,
            });
            let fds = [self.home.user.as_fd(), self.mount_namespace.as_fd(), tree.as_fd()];
            let (holders, []) = carry_out(program, &order, &fds, report!(Revoked(_))).await?;
            if !granted.paths.iter().any(|wider| wider.covers(&path, view)) {
                held.extend(holders);
            }
        }
        Ok(held)
    }

    /// Mounts a path unless the cell shows it already. Gives the reason if that failed and left the cell as it was.
    async fn put_on(
        &mut self,
        program: &Path,
        view: &View,
        path: &ExtraPath,
        secret: &[Place],
    ) -> Result<Option<String>> {
        // A directory that took the place of a granted one may be granted in its turn.
        let replaces = |old: &ExtraPath| old.place == path.place && old.identity != path.identity;
        if self.grants.iter().any(|it| it.path.covers(path, view) && !replaces(&it.path)) {
            return Ok(None);
        }
        let order = Order::Grant(Box::new(Granting {
            owner: self.owner.clone(),
            view: view.clone(),
            secret: secret.to_vec(),
            path: path.clone(),
            earlier: self.grants.iter().map(|it| it.path.clone()).collect(),
        }));
        let fds = [self.home.user.as_fd(), self.home.mount.as_fd(), self.mount_namespace.as_fd()];
        let prepared = in_time(async {
            let (mut launcher, socket) = Launcher::start(program, &order, &fds).await?;
            Ok((launcher.report(&socket, report!(Prepared(_))).await?, launcher, socket))
        });
        let ((carried, [tree]), mut launcher, socket) = match prepared.await {
            Ok(prepared) => prepared,
            Err(error) => return Ok(Some(error.message)),
        };
        let ((), []) = in_time(launcher.report(&socket, report!(Mended))).await?;
        self.grants.push(Mounted { path: path.clone(), tree, carried });
        Ok(None)
    }
}

/// The machine's trees that a cell with these grants shows, apart from the system.
pub fn real_trees<'a>(view: &'a View, grants: impl Iterator<Item = &'a ExtraPath>) -> Vec<Place> {
    view.writable_trees().chain(&view.readable).chain(grants.map(|it| &it.place)).cloned().collect()
}

/// Removes what `revoked` paths were mounted on in the private home. That would unmount anything else there, from
/// every live cell.
pub(crate) fn clear_mount_points(private: &Path, view: &View, granted: &Extra, revoked: &Extra) {
    let toolchains = toolchains::candidates(view).into_iter().map(|it| it.path.into());
    let mut in_use = real_trees(view, granted.paths.iter());
    in_use.extend(toolchains.chain([view.home.clone()]));
    for path in revoked.paths.iter().filter(|path| !in_use.contains(&path.place)) {
        if let Ok(inside) = path.place.strip_prefix(&view.home) {
            let _ = remove_if_empty(&private.join("home").join(inside));
        }
    }
}

/// Removes what was made to be mounted on, unless something has been put in it. No symlink is followed.
fn remove_if_empty(path: &Path) -> io::Result<()> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
    unlink_if_empty(super::path::open(parent)?, name)
}

pub fn unlink_if_empty(dir: impl AsFd, name: &std::ffi::OsStr) -> io::Result<()> {
    let is_blank = rustix::fs::statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW)
        .map(|found| rustix::fs::FileType::from_raw_mode(found.st_mode).is_file() && found.st_size == 0)?;
    Ok(rustix::fs::unlinkat(dir, name, if is_blank { AtFlags::empty() } else { AtFlags::REMOVEDIR })?)
}
