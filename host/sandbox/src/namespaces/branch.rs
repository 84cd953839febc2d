//! A branch's overlays: one on the workspace, and one on a git directory that lies outside it.

use std::time::SystemTime;
use std::{fs, io};

use execd::committer::{self, Layers};
use execd_policy::plan::Layer;
use execd_proto::{Code, Error, Result};

use super::overlay;
use crate::error::Step;
use crate::order::{BranchSpec, Spec};
use crate::restrict::userns::Privilege;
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

fn mount_one(layer @ Layer { lower, dir }: &Layer, spec: &Spec, privilege: &Privilege) -> Result<()> {
    let real = privilege.open(lower)?;
    let mount = || {
        if let Some(inner) = mount::table()?.iter().find(|it| it.starts_with(lower) && **it != **lower) {
            // An overlay would show the empty directory under it instead.
            return Err(io::Error::other(format!("{} is a mount of its own", inner.display())));
        }
        fs::create_dir_all(layer.view())?;
        mount::attach(overlay::new(&real, dir, None, spec, privilege)?, path::open(&layer.view())?)
    };
    mount().map_err(|error| {
        let meet_conditions =
            "Work without a branch, or meet the conditions under Limits in docs/branches.md.";
        let (code, next) = match error.kind() {
            io::ErrorKind::StorageFull => (Code::Io, "Free some space on the host's disk."),
            _ => (Code::Unsupported, meet_conditions),
        };
        let message = format!("cannot make a branch, as {} cannot be overlaid: {error}", lower.display());
        Error::new(code, message, next)
    })
}

/// The descriptors that only the committer gets.
pub fn open_for_committer(
    layers: &[Layer],
    branch: &BranchSpec,
    mounted: SystemTime,
    privilege: &Privilege,
) -> Result<Layers> {
    state::make_dir(&branch.committer, &privilege.cell).step("make the committer's directory")?;
    let mut opened = layers.iter().map(|Layer { lower, dir }| {
        let base = mount::open_root(&privilege.clone_path(lower, mount::WRITABLE)?).step_on("open", lower)?;
        let upper = mount::open_detached(&dir.join("upper"), mount::READ_ONLY).step("open the branch")?;
        Ok(committer::Layer { path: lower.to_path_buf(), base, upper })
    });
    let tree = opened.next().unwrap_or_else(|| Err(Error::internal("a branch has no layer")))?;
    let state =
        mount::open_detached(&branch.committer, mount::WRITABLE).step("open the committer's directory")?;
    Ok(Layers { tree, git: opened.next().transpose()?, state, mounted })
}
