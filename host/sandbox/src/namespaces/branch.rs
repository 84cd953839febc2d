//! A branch's overlays: one on the workspace, and one on a git directory that lies outside it.

use std::os::fd::{AsFd, OwnedFd};
use std::time::SystemTime;
use std::{fs, io};

use execd::committer::{self, Layers};
use execd_policy::plan::Layer;
use execd_proto::{Code, Error, Result};

use super::overlay;
use crate::error::Step;
use crate::order::{BranchSpec, FrozenSpec, Report, Spec, report};
use crate::restrict::userns::Privilege;
use crate::scan::git::Layout;
use crate::{mount, path, state};

/// Mounts them in this process's mount namespace, from where both the cell and its committer take them. Says when.
pub fn mount(
    layers: &[Layer],
    spec: &Spec,
    branch: &BranchSpec,
    privilege: &Privilege,
) -> Result<SystemTime> {
    if layers.len() > 1 {
        fs::File::options().create(true).append(true).open(&branch.holds_git).step("mark the branch")?;
    } else if branch.holds_git.exists() {
        // A commit would apply the files and drop git's state.
        let message = "the repository that this branch holds is no longer where `.git` says";
        let next = "Put it back, or run `git worktree repair` in it; or abort the branch.";
        return Err(Error::new(Code::Conflict, message, next));
    }
    let mounted = SystemTime::now();
    layers.iter().try_for_each(|layer| mount_one(layer, spec, privilege)).map(|()| mounted)
}

fn mount_one(
    layer @ Layer { real, dir, lowers, .. }: &Layer,
    spec: &Spec,
    privilege: &Privilege,
) -> Result<()> {
    let live = privilege.open(real)?;
    let mount = || {
        if let Some(inner) = mount::table()?.iter().find(|it| it.starts_with(real) && **it != **real) {
            // An overlay would show the empty directory under it instead.
            return Err(io::Error::other(format!("{} is a mount of its own", inner.display())));
        }
        fs::create_dir_all(layer.view())?;
        mount::attach(overlay::new(&live, dir, lowers, spec, privilege)?, path::open(&layer.view())?)
    };
    mount().map_err(|error| {
        let meet_conditions =
            "Work without a branch, or meet the conditions under Limits in docs/branches.md.";
        let (code, next) = match error.kind() {
            io::ErrorKind::StorageFull => (Code::Io, "Free some space on the host's disk."),
            _ => (Code::Unsupported, meet_conditions),
        };
        let message = format!("cannot make a branch, as {} cannot be overlaid: {error}", real.display());
        Error::new(code, message, next)
    })
}

/// Gives the host what it needs to keep the overlays fresh.
pub fn report_overlays(layers: &[Layer], channel: &OwnedFd) -> Result<()> {
    let contexts = layers.iter().map(|it| overlay::context(&path::open(&it.view())?));
    let contexts = contexts.collect::<io::Result<Vec<_>>>().step("open the branch")?;
    report(channel, &Report::Overlaid(contexts.len()), &Vec::from_iter(contexts.iter().map(AsFd::as_fd)))
}

/// The descriptors that only the committer gets.
pub fn open_for_committer(
    layers: &[Layer],
    branch: &BranchSpec,
    layout: &Layout,
    mounted: SystemTime,
    privilege: &Privilege,
) -> Result<Layers> {
    let open_own =
        |dir| state::make_dir(dir, &privilege.cell).and_then(|()| mount::open_detached(dir, mount::WRITABLE));
    let mut opened = layers.iter().map(|layer @ Layer { real, dir, .. }| {
        let base = mount::open_root(&privilege.clone_path(real, mount::WRITABLE)?).step_on("open", real)?;
        let upper = mount::open_detached(&dir.join("upper"), mount::READ_ONLY).step("open the branch")?;
        let merged = mount::open_detached(&layer.view(), mount::WRITABLE).step("open the branch")?;
        let (path, real) = (real.to_path_buf(), layer.for_committer.to_path_buf());
        Ok(committer::Layer { path, real, base, upper, merged })
    });
    let tree = opened.next().unwrap_or_else(|| Err(Error::internal("a branch has no layer")))?;
    let state = open_own(&branch.committer).step("open the committer's directory")?;
    let frozen = branch.frozen.as_ref().map(|FrozenSpec { dir, name, pinned }| {
        open_own(dir).map(|dir| committer::Frozen { dir, name: name.clone(), pinned: *pinned })
    });
    let frozen = frozen.transpose().step("open the frozen layers")?;
    let own_git = layout.own_in_branch(&tree.path);
    Ok(Layers { tree, git: opened.next().transpose()?, home: Vec::new(), frozen, own_git, state, mounted })
}
