//! A branch's overlays: one on the workspace, and one on a git directory that lies outside it.

use std::fmt::Display;
use std::fs::Metadata;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;
use std::{fs, io};

use execd::committer::{self, Layers};
use execd_policy::HostPath;
use execd_policy::plan::{Layer, Lower};
use execd_proto::{Code, Error, Result};

use super::branch_home::{self, HomeLayer};
use super::overlay;
use crate::error::Step;
use crate::order::{BranchSpec, FrozenSpec, Overlaid, Report, Spec, report};
use crate::restrict::userns::Privilege;
use crate::scan::git::Layout;
use crate::user::{self, User};
use crate::{mount, path, state};

/// The entries at the top of a workspace that tell whether it is a shared group's.
const GROUP_PROBES: usize = 256;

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
        mount::attach(
            overlay::new(&live, dir, lowers, overlay::Of::Files, spec, privilege)?,
            path::open(&layer.view())?,
        )
    };
    mount().map_err(|error| cannot_overlay(real.display(), &error))
}

pub fn cannot_overlay(what: impl Display, error: &io::Error) -> Error {
    let meet_conditions = "Work without a branch, or meet the conditions under Limits in docs/branches.md.";
    let (code, next) = match error.kind() {
        io::ErrorKind::StorageFull => (Code::Io, "Free some space on the host's disk."),
        _ => (Code::Unsupported, meet_conditions),
    };
    Error::new(code, format_args!("cannot make a branch, as {what} cannot be overlaid: {error}"), next)
}

/// Whether the branch has never been mounted.
pub fn is_new(branch: &BranchSpec) -> bool {
    !branch.layers.join("tree/upper").exists()
}

/// Refuses a new branch that would lie on a live tree of a shared group. An ordinary user's namespace maps one gid,
/// and an overlay copies up nothing that has another. Call it before entering that namespace.
pub fn refuse_shared_group(root: &HostPath, branch: &BranchSpec) -> Result<()> {
    if user::privileged() || branch.frozen.is_some() || !is_new(branch) {
        return Ok(());
    }
    let User { gid, groups, .. } = User::current().step("read the ids")?;
    if groups.iter().all(|it| *it == gid) {
        return Ok(());
    }
    let is_shared = |it: &Metadata| it.gid() != gid && groups.contains(&it.gid());
    // A stray file, or a shared repository under one's own files, leaves most commands working.
    let top_is_shared = root.metadata().is_ok_and(|it| is_shared(&it));
    let entries = fs::read_dir(root).into_iter().flatten().flatten().take(GROUP_PROBES);
    let mut entries = entries.filter(|it| it.file_name() != ".git").filter_map(|it| it.metadata().ok());
    let Some(found) = entries.find(|it| is_shared(it) && (it.is_dir() || top_is_shared)) else {
        return Ok(());
    };
    let message = format_args!(
        "cannot hold a run in {}: its files have the group {}, and without root an overlay can change only those of \
         your primary group",
        root.display(),
        found.gid()
    );
    let next = "Use `run --defer` or `branch create`, which work on a copy, or use root's host.";
    Err(Error::new(Code::Unsupported, message, next))
}

/// Gives the host what it needs to keep the overlays fresh, and to find what is to be masked in them.
pub fn report_overlays(layers: &[Layer], home: &[HomeLayer], is_new: bool, channel: &OwnedFd) -> Result<()> {
    let tree = layers.first().ok_or_else(no_layer)?;
    let views = layers.iter().map(Layer::view).chain(home.iter().map(HomeLayer::view));
    let contexts = views.map(|view| overlay::context(&path::open(&view)?));
    let dirs =
        [&*tree.view(), &tree.dir.join("upper")].map(|dir| mount::open_detached(dir, mount::READ_ONLY));
    let fds = dirs.into_iter().chain(contexts).collect::<io::Result<Vec<_>>>().step("open the branch")?;
    let is_bare = is_new && tree.lowers == [Lower::Live];
    let overlaid = Overlaid { layers: layers.len(), home: home.len(), is_bare };
    report(channel, &Report::Overlaid(overlaid), &Vec::from_iter(fds.iter().map(AsFd::as_fd)))
}

fn no_layer() -> Error {
    Error::internal("a branch has no layer")
}

/// The descriptors that only the committer gets.
pub fn open_for_committer(
    layers: &[Layer],
    home: &[HomeLayer],
    spec: &Spec,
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
    let tree = opened.next().unwrap_or_else(|| Err(no_layer()))?;
    let state = open_own(&branch.committer).step("open the committer's directory")?;
    let frozen = branch.frozen.as_ref().map(|FrozenSpec { dir, name, pinned, fork }| {
        open_own(dir).map(|dir| committer::Frozen {
            dir,
            name: name.clone(),
            fork: fork.clone(),
            pinned: *pinned,
            only_own_ids: !user::privileged(),
        })
    });
    let frozen = frozen.transpose().step("open the frozen layers")?;
    let home = home.iter().map(HomeLayer::open_for_committer).collect::<io::Result<_>>();
    let home = home.step("open the branch's home")?;
    let image = spec.policy.image.as_ref().map(|image| branch_home::open_image(spec, image));
    let (image, protects_git) = (image.transpose().step("open the image")?, spec.protects_git());
    let own_git = layout.own_in_branch(&tree.path);
    Ok(Layers {
        tree,
        git: opened.next().transpose()?,
        home,
        image,
        frozen,
        own_git,
        state,
        mounted,
        protects_git,
    })
}
