//! Which mounts make a cell, decided without touching the machine.
//!
//! The launcher gathers [`Evidence`], calls [`MountPlan::new`], and carries the plan out in order. What is not
//! mounted does not exist for commands. A [`GrantPlan`] does the same for a path that is added to a live cell.

use std::path::{Path, PathBuf};

use execd_proto::{Code, Error, Result};

use crate::{CellPath, GrantedPath, HostPath, ResolvedPolicy, SCRATCH, limits, toolchains};

/// The devices that every cell has.
pub const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
/// Where drivers' libraries look their device up.
pub const SYSFS: [&str; 5] = ["/sys/bus", "/sys/class", "/sys/dev", "/sys/devices", "/sys/module"];
/// Where a cell has execd's own files.
pub const OWN: &str = "/.execd";
/// Where a cell has the program that execd runs to read a repository.
pub const WORKER: &str = "/.execd/worker";
/// Where a cell in an image has the machine's dynamic loader, and beside it the libraries that [`WORKER`] needs.
pub const LOADER: &str = "/.execd/lib/loader";
/// The one directory in which Landlock lets commands connect to a socket that was not made in the cell. Each is
/// beneath it, at the path that it has on the machine.
pub const BROUGHT_IN: &str = "/.execd/sockets";
/// Where a leased cell has the directory that its workspace keeps for the agent.
pub const KEPT: &str = "/.execd/agent";
/// Where a cell with secrets has the next two files.
pub const SECRETS: &str = "/.execd/secrets";
/// The CAs that its commands trust, among them its own.
pub const CA_BUNDLE: &str = "ca.pem";
/// The part of git's config that logs in with placeholders.
pub const GIT_LOGINS: &str = "gitconfig";
/// The uid and gid of root's cells. Uid 0 would own the system's files even without capabilities. No usual
/// allocator hands out this id.
pub const STAND_IN: u32 = 2_000_000_000;

const DEV_LINKS: [(&str, &str); 5] = [
    ("/dev/ptmx", "pts/ptmx"),
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

/// What a plan needs to know of the machine.
#[derive(Clone, Default)]
pub struct Evidence {
    /// The uid and gid of the workspace's owner.
    pub owner: (u32, u32),
    /// Those of [`crate::SYSTEM`] that exist, each with its target if it is a symlink.
    pub system: Vec<(HostPath, Option<PathBuf>)>,
    /// Those of [`SYSFS`] that exist.
    pub sysfs: Vec<HostPath>,
    /// The size of each temporary directory.
    pub tmp_bytes: u64,
    /// The host's program, if every user can run it.
    pub worker: Option<HostPath>,
    /// For an image: the files at and beside [`LOADER`], each after its name there.
    pub libraries: Vec<(PathBuf, HostPath)>,
    /// The repository's git directory, if it is outside the workspace.
    pub git_dir: Option<HostPath>,
    /// The host's own files.
    pub host_paths: Vec<HostPath>,
    /// Where the layers are kept, if the cell is a branch's.
    pub branch: Option<HostPath>,
    /// The frozen layer that the branch stands on.
    pub frozen: Option<Frozen>,
    /// The private home and then the toolchains, or else an image's root. Empty for a committer, which must run nothing
    /// that a command could have left there. It also gets none of the policy's paths, and only reads the workspace.
    pub home: Vec<HomeMount>,
}

/// A frozen layer: a copy of the workspace in `tree`, and in `tree-seal` the whiteouts that shut the live one out.
#[derive(Clone)]
pub struct Frozen {
    pub dir: HostPath,
    /// Nothing live lies beneath it.
    pub pinned: bool,
    /// It has `git` and `git-seal` too, for a git directory outside the workspace.
    pub has_git: bool,
    /// A fork's layer, which lies on this one and holds where its starting point differs.
    pub fork: Option<HostPath>,
}

impl Frozen {
    /// The copies of `tree` or `git`, top first.
    pub fn copies(&self, name: &str) -> impl Iterator<Item = HostPath> {
        self.fork.iter().chain([&self.dir]).map(move |dir| dir.join(name).into())
    }
}

/// A directory that the launcher has prepared in the host's state.
#[derive(Clone)]
pub struct HomeMount {
    pub from: HostPath,
    pub at: CellPath,
    pub backing: Backing,
    pub access: Access,
    /// As in [`toolchains::Toolchain`].
    pub is_cache: bool,
}

/// A cell's filesystem. Its root is an image's, or else a read-only tmpfs that holds only mount points.
pub struct MountPlan {
    pub in_image: bool,
    /// Where the workspace is.
    pub workdir: CellPath,
    /// The uid and gid of commands.
    pub ids: (u32, u32),
    /// A branch's overlays, to be mounted first: the workspace's, then that of a git directory outside it.
    pub layers: Vec<Layer>,
    /// Parents first, and so the root. Of two at one path, the later is on top.
    pub mounts: Vec<Mount>,
    /// To be covered afterwards, where a mount has brought them into sight.
    pub masked: Vec<CellPath>,
}

/// An overlay that commands see in place of the directory `real`.
#[derive(Clone)]
pub struct Layer {
    pub real: HostPath,
    /// Where a committer has `real`, read-only.
    pub for_committer: CellPath,
    /// Holds its upper and work directories, and its mount point.
    pub dir: HostPath,
    /// Top first.
    pub lowers: Vec<Lower>,
}

/// One of an overlay's lower directories.
#[derive(Clone, Debug, PartialEq)]
pub enum Lower {
    /// A directory in the host's state. Its files are the cell's user's already, so it takes no idmap.
    Kept(HostPath),
    /// The real directory, as [`Source::Owned`] would show it.
    Live,
}

/// One step of a plan.
pub struct Mount {
    pub at: CellPath,
    pub source: Source,
    pub access: Access,
    /// The backing of the mount in which `at` lies.
    pub within: Backing,
}

/// What is put at a path.
#[derive(Debug, PartialEq)]
pub enum Source {
    /// A path of the system's or the host's, opened with the launcher's rights.
    Bind(HostPath),
    /// A path that is opened with the owner's rights. For root, it is idmapped to [`STAND_IN`].
    Owned(HostPath),
    /// A character device that is opened with the owner's rights.
    Device(HostPath),
    /// A new filesystem of this type, with these options.
    New(&'static str, Vec<(&'static str, String)>),
    /// No mount, but a symlink with this target.
    Symlink(PathBuf),
}

/// A mount's flags. All have `nosuid`, and the first three `nodev`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Access {
    ReadOnly,
    Writable,
    /// Read-only, once the mount points in it are made.
    Sealed,
    /// Writable, and its devices can be opened.
    Devices,
    /// Read-only, which keeps the node's mode and times. The device itself can still be written.
    DeviceNode,
}

/// Whose files a mount shows, which decides how mount points are made in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backing {
    /// The machine's. A mount point would litter it.
    Real,
    /// Nobody's: it lasts as long as the cell.
    Scratch,
    /// The workspace's own, where an earlier command may have put something in the way.
    Private,
    /// An image's root, which is the workspace's own too. What is in the way may be part of the system.
    Image,
}

/// The uid and gid that an owner's commands run as.
pub fn cell_ids(owner: (u32, u32)) -> (u32, u32) {
    if owner.0 == 0 { (STAND_IN, STAND_IN) } else { owner }
}

impl Layer {
    /// A branch's overlays: the workspace's, then that of a git directory outside it.
    fn all(root: &HostPath, found: &Evidence) -> Result<Vec<Self>> {
        let Some(branch) = &found.branch else { return Ok(Vec::new()) };
        let layer = |(real, (name, for_committer)): (&HostPath, (&str, &str))| {
            let seal = |it: &Frozen| Lower::Kept(it.dir.join(format!("{name}-seal")).into());
            let lowers = match &found.frozen {
                Some(it) if name == "tree" || it.has_git => {
                    let live = [seal(it), Lower::Live].into_iter().filter(|_| !it.pinned);
                    it.copies(name).map(Lower::Kept).chain(live).collect()
                }
                Some(Frozen { pinned: true, .. }) => {
                    let message =
                        format!("`.git` now leads to {real}, of which this pinned branch has no copy");
                    return Err(Error::new(Code::Conflict, message, "Put `.git` back, or abort the branch."));
                }
                _ => vec![Lower::Live],
            };
            let (for_committer, dir) = (CellPath::new(for_committer), branch.join(name).into());
            Ok(Self { real: real.clone(), for_committer, dir, lowers })
        };
        let names = [("tree", "/.execd/real/tree"), ("git", "/.execd/real/git")];
        [root].into_iter().chain(&found.git_dir).zip(names).map(layer).collect()
    }

    /// Where the launcher mounts it.
    pub fn view(&self) -> HostPath {
        self.dir.join("view").into()
    }
}

impl MountPlan {
    /// Fails if the policy's globs are malformed, a pinned branch would need a live directory, or the policy's paths do
    /// not fit a branch's image.
    pub fn new(policy: &ResolvedPolicy, found: &Evidence) -> Result<Self> {
        use Access::{DeviceNode, Devices, ReadOnly, Sealed, Writable};
        use Backing::{Real, Scratch};
        use Source::{Bind, Device, New, Owned, Symlink};

        let (mut all, path_rules, is_committer) = (Vec::new(), policy.path_rules()?, found.home.is_empty());
        let same = |path: &HostPath, source: fn(HostPath) -> Source, access| {
            (path.in_cell(), source(path.clone()), access, Real)
        };
        let link = |at, target: &Path| (at, Symlink(target.into()), ReadOnly, Real);

        let empty = |at: CellPath, access| (at, New("tmpfs", vec![("mode", "755".into())]), access, Scratch);
        let in_image = policy.image.is_some() && !is_committer;
        let workdir = if in_image { policy.workdir().at } else { policy.root.in_cell() };

        let own_dirs = if in_image { &["/dev", "/sys"][..] } else { &["/"] };
        all.extend(own_dirs.iter().map(|at| empty(CellPath::new(at), Sealed)));
        // The launcher seals it once it is filled.
        all.push(empty(CellPath::new(OWN), Writable));
        let system = found.system.iter().filter(|(path, _)| !in_image || path.starts_with("/sys"));
        all.extend(system.map(|(path, target)| match target {
            Some(target) => link(path.in_cell(), target),
            None => same(path, Bind, ReadOnly),
        }));
        // An image has temporary directories of its own, which last like the rest of it.
        let scratch = SCRATCH.iter().filter(|at| !in_image || at.starts_with("/dev/"));
        all.extend(scratch.map(|at| (CellPath::new(at), tmpfs(found.tmp_bytes), Writable, Scratch)));
        let pts = New("devpts", vec![("ptmxmode", "666".into()), ("mode", "600".into())]);
        all.push((CellPath::new("/proc"), New("proc", Vec::new()), Writable, Real));
        all.push((CellPath::new("/dev/pts"), pts, Devices, Real));
        all.extend(DEVICES.map(|path| same(&Path::new(path).into(), Bind, DeviceNode)));
        all.extend(DEV_LINKS.map(|(at, target)| link(CellPath::new(at), target.as_ref())));
        all.extend(found.worker.clone().map(|file| (CellPath::new(WORKER), Bind(file), ReadOnly, Real)));
        for (name, file) in found.libraries.iter().filter(|_| in_image) {
            all.push((Path::new(LOADER).with_file_name(name).into(), Bind(file.clone()), ReadOnly, Real));
        }

        if !is_committer {
            policy.readable.iter().chain(&policy.writable).try_for_each(|it| policy.check_fits_image(it))?;
            all.extend(found.home.iter().cloned().map(|it| (it.at, Bind(it.from), it.access, it.backing)));
            all.extend(policy.readable.iter().map(|path| same(path, Owned, ReadOnly)));
            all.extend(policy.writable.iter().map(|path| same(path, Owned, Writable)));
            let aliases = policy.aliases.iter().filter(|_| !in_image);
            all.extend(aliases.map(|(alias, real)| link(alias.in_cell(), real)));
            for device in &policy.devices {
                if all.iter().all(|(at, ..)| *at != device.in_cell()) {
                    all.push(same(device, Device, DeviceNode));
                }
            }
            let sysfs = found.sysfs.iter().filter(|_| !policy.devices.is_empty());
            all.extend(sysfs.map(|dir| same(dir, Bind, ReadOnly)));
        }

        let layers = Layer::all(&policy.root, found)?;
        let reals = layers.iter().filter(|_| is_committer);
        all.extend(reals.map(|it| (it.for_committer.clone(), Owned(it.real.clone()), ReadOnly, Real)));
        let show = |path: &HostPath, name: &str| {
            let access = if is_committer || path_rules.seals(name.as_ref()) { ReadOnly } else { Writable };
            let overlay = layers.iter().find(|it| it.real == *path).map(|it| Bind(it.view()));
            let at = if *path == policy.root { workdir.clone() } else { path.in_cell() };
            (at, overlay.unwrap_or(Owned(path.clone())), access, Real)
        };
        // What the policy says of `.git` holds for the directory that it stands for.
        match &found.git_dir {
            Some(dir) if is_committer || !path_rules.hides(".git".as_ref()) => all.push(show(dir, ".git")),
            Some(dir) if !policy.root.starts_with(dir) => {
                all.push((dir.in_cell(), New("tmpfs", vec![("mode", "0".into())]), ReadOnly, Real));
            }
            _ => {}
        }
        all.push(show(&policy.root, ""));

        // A workspace's own directory is among the host's files, and a mask would cover it too.
        let (around, apart): (Vec<_>, Vec<_>) =
            found.host_paths.iter().partition(|it| workdir.starts_with(it));
        all.extend(around.iter().filter(|_| !in_image).map(|it| empty(it.in_cell(), Sealed)));
        let is_in_sight =
            |path: &&HostPath| !in_image || policy.readable.iter().any(|it| path.starts_with(it));
        let masked = apart.into_iter().filter(is_in_sight).map(HostPath::in_cell).collect();
        Ok(Self { in_image, workdir, ids: cell_ids(found.owner), layers, mounts: in_order(all), masked })
    }
}

/// Even an empty file takes kernel memory, so their number is limited too.
fn tmpfs(bytes: u64) -> Source {
    let files = (bytes / limits::PAGE_BYTES).clamp(256, u32::MAX.into());
    let options = [("mode", 1777), ("size", bytes), ("nr_inodes", files)];
    Source::New("tmpfs", options.map(|(name, value)| (name, value.to_string())).into())
}

/// Sorts parents first, and tells each mount what it lies in.
fn in_order(mut all: Vec<(CellPath, Source, Access, Backing)>) -> Vec<Mount> {
    all.sort_by_key(|(at, ..)| at.components().count());
    let (mut mounts, mut backings) = (Vec::new(), Vec::<(CellPath, Backing)>::new());
    for (at, source, access, backing) in all {
        let within = backings.iter().rfind(|it| at.starts_with(&it.0)).map_or(Backing::Scratch, |it| it.1);
        match source {
            // A real directory has the link already.
            Source::Symlink(_) if within == Backing::Real => continue,
            Source::Symlink(_) => {}
            _ => backings.push((at.clone(), backing)),
        }
        mounts.push(Mount { at, source, access, within });
    }
    mounts
}

/// What to do beneath a granted path before it comes into sight, in this order.
pub struct GrantPlan {
    /// Directories to mount on themselves. Were one above a mask renamed, the next cell would mask the wrong place.
    pub pinned: Vec<CellPath>,
    /// The host's files, and all that the cell has its own version of.
    pub masked: Vec<CellPath>,
    /// Mounts to move onto the grant, such as the workspace under a grant of its parent. With `true`, the move
    /// would uncover the real directory, so a mask goes beneath the mount first.
    pub moved: Vec<(CellPath, bool)>,
}

impl GrantPlan {
    /// `earlier` are the grants that the cell has already, and `is_mounted` tells of its mount table.
    pub fn new(
        policy: &ResolvedPolicy,
        grant: &GrantedPath,
        earlier: &[GrantedPath],
        host_paths: &[HostPath],
        git_dir: Option<&HostPath>,
        is_mounted: impl Fn(&CellPath) -> bool,
    ) -> Self {
        let is_beneath = |it: &CellPath| it.starts_with(&grant.real) && **it != *grant.real;
        let mut own: Vec<_> = SCRATCH.iter().copied().map(CellPath::new).collect();
        own.extend(toolchains::candidates(policy).into_iter().map(|it| it.path.into()).filter(&is_mounted));
        own.extend([&policy.home, &policy.root].into_iter().chain(git_dir).map(HostPath::in_cell));
        let outermost = |more: Vec<&HostPath>| {
            let all = more.into_iter().map(HostPath::in_cell).chain(own.iter().cloned());
            let mut all: Vec<_> = all.filter(is_beneath).collect();
            all.sort();
            all.dedup_by(|it, parent| it.starts_with(parent));
            all
        };
        let writable =
            policy.writable.iter().chain(earlier.iter().filter(|it| !it.read_only).map(|it| &it.real));
        let kept = outermost(writable.filter(|_| grant.read_only).collect());
        let masked = outermost(host_paths.iter().collect());

        let above = kept.iter().chain(&masked).flat_map(|it| it.ancestors().skip(1)).map(CellPath::from);
        let mut pinned: Vec<_> = above.filter(|it| !grant.read_only && is_beneath(it)).collect();
        pinned.sort();
        pinned.dedup();

        let shown = policy.readable.iter().chain(&policy.writable).map(|it| &**it);
        let shown: Vec<_> = shown.chain(policy.system().iter().map(Path::new)).collect();
        let uncovers = |path: &CellPath| own.contains(path) && shown.iter().any(|it| path.starts_with(it));
        let moved = kept.iter().filter(|it| is_mounted(it)).map(|it| (it.clone(), uncovers(it))).collect();
        Self { pinned, masked, moved }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(text: &str) -> HostPath {
        Path::new(text).into()
    }

    fn base() -> (ResolvedPolicy, Evidence) {
        let policy = serde_json::json!({
            "root": "/h/w", "home": "/h", "readable": [], "writable": [], "aliases": [], "devices": [], "env": {},
            "writable_git_config": false, "writable_settings": [], "policy_env": {}, "limits": {},
            "masks": crate::Masks::default(), "net": crate::NetPolicy::default(),
        });
        let home = HomeMount {
            from: path("/s/home"),
            at: CellPath::new("/h"),
            backing: Backing::Private,
            access: Access::Writable,
            is_cache: false,
        };
        let found = Evidence { home: vec![home], sysfs: vec![path("/sys/bus")], ..Evidence::default() };
        (serde_json::from_value(policy).unwrap(), found)
    }

    /// Each row changes the base, and gives the steps that this adds and how many it removes.
    #[test]
    #[rustfmt::skip]
    fn each_part_of_a_policy_has_its_mounts() {
        type Change = fn(&mut ResolvedPolicy, &mut Evidence);
        let steps = |change: Change| {
            let (mut policy, mut found) = base();
            change(&mut policy, &mut found);
            let show = |it: &Mount| format!("{} {:?} {:?} in {:?}", it.at, it.source, it.access, it.within);
            let plain = |it: &Mount| show(it).replace("HostPath", "").replace(['"', '(', ')'], "");
            MountPlan::new(&policy, &found).unwrap().mounts.iter().map(plain).collect::<Vec<_>>()
        };
        let table: [(Change, &str, usize); 10] = [
            (|p, _| (p.readable, p.writable) = (vec![path("/d")], vec![path("/d/o"), path("/tmp/o")]),
             "/d Owned/d ReadOnly in Scratch; /d/o Owned/d/o Writable in Real; /tmp/o Owned/tmp/o Writable in Scratch", 0),
            (|p, _| p.readable = vec![path("/h")], "/h Owned/h ReadOnly in Private; /h/w Owned/h/w Writable in Real", 1),
            (|p, _| p.aliases = vec![(path("/h/l"), path("/d")), (path("/proc/l"), path("/d"))], "/h/l Symlink/d ReadOnly in Private", 0),
            (|p, _| p.devices = vec![path("/dev/null"), path("/dev/kvm")],
             "/dev/kvm Device/dev/kvm DeviceNode in Scratch; /sys/bus Bind/sys/bus ReadOnly in Scratch", 0),
            (|p, _| p.masks.read_only = vec![path("/h/w")], "/h/w Owned/h/w ReadOnly in Private", 1),
            (|_, e| e.system = vec![(path("/usr"), None), (path("/bin"), Some("usr/bin".into()))],
             "/usr Bind/usr ReadOnly in Scratch; /bin Symlinkusr/bin ReadOnly in Scratch", 0),
            (|_, e| (e.branch, e.git_dir) = (Some(path("/b")), Some(path("/g"))),
             "/g Bind/b/git/view Writable in Scratch; /h/w Bind/b/tree/view Writable in Private", 1),
            (|p, e| (p.masks.hide, e.git_dir) = (vec![".git".into()], Some(path("/g"))), "/g Newtmpfs, [mode, 0] ReadOnly in Scratch", 0),
            (|p, e| (p.masks.read_only, e.git_dir) = (vec![path("/h/w/.git")], Some(path("/g"))), "/g Owned/g ReadOnly in Scratch", 0),
            (|p, e| (p.writable, e.home) = (vec![path("/d")], Vec::new()), "/h/w Owned/h/w ReadOnly in Scratch", 2),
        ];
        let usual = steps(|_, _| {});
        for (change, added, removed) in table {
            let steps = steps(change);
            assert_eq!(Vec::from_iter(steps.iter().filter(|it| !usual.contains(it)).cloned()).join("; "), added);
            assert_eq!(usual.iter().filter(|it| !steps.contains(it)).count(), removed, "{added}");
        }
        assert_eq!([(0, 5), (7, 0)].map(cell_ids), [(STAND_IN, STAND_IN), (7, 0)]);
    }

    #[test]
    fn a_branch_stands_on_its_frozen_layer_and_a_pinned_one_on_nothing_else() {
        let lowers = |frozen: Option<(bool, bool)>, fork: Option<&str>| {
            let (policy, found) = base();
            let frozen = frozen.map(|(pinned, has_git)| Frozen {
                dir: path("/f"),
                pinned,
                has_git,
                fork: fork.map(path),
            });
            let found = Evidence { branch: Some(path("/b")), git_dir: Some(path("/g")), frozen, ..found };
            let name = |it: &Lower| if let Lower::Kept(dir) = it { dir.to_string() } else { "live".into() };
            let show = |it: &Layer| Vec::from_iter(it.lowers.iter().map(name)).join(":");
            let plan = MountPlan::new(&policy, &found);
            plan.map_or("refused".into(), |plan| Vec::from_iter(plan.layers.iter().map(show)).join(" "))
        };
        assert_eq!(lowers(None, None), "live live");
        assert_eq!(lowers(Some((false, true)), None), "/f/tree:/f/tree-seal:live /f/git:/f/git-seal:live");
        assert_eq!(lowers(Some((false, false)), None), "/f/tree:/f/tree-seal:live live");
        assert_eq!(lowers(Some((true, true)), None), "/f/tree /f/git");
        assert_eq!(lowers(Some((true, false)), None), "refused");
        assert_eq!(lowers(Some((true, true)), Some("/k")), "/k/tree:/f/tree /k/git:/f/git");
    }

    #[test]
    fn a_grant_masks_what_the_cell_has_its_own_of_and_keeps_that_in_sight() {
        let policy = ResolvedPolicy { root: path("/a/b/w"), writable: vec![path("/a/o")], ..base().0 };
        for (real, read_only, readable, wanted) in [
            ("/a", true, "/d", "pin []; mask [/a/b/w /a/s]; move [/a/b/w /a/o]"),
            ("/a", false, "/d", "pin [/a/b]; mask [/a/b/w /a/s]; move [/a/b/w]"),
            ("/a", false, "/a", "pin [/a/b]; mask [/a/b/w /a/s]; move [/a/b/w!]"),
            ("/h", true, "/d", "pin []; mask [/h/.cargo]; move [/h/.cargo]"),
            ("/e", false, "/d", "pin []; mask []; move []"),
        ] {
            let policy = ResolvedPolicy { readable: vec![path(readable)], ..policy.clone() };
            let (identity, alias) = Default::default();
            let grant = GrantedPath { real: path(real), read_only, is_dir: true, identity, alias };
            let is_mounted = |it: &CellPath| it.starts_with("/a") || it.ends_with(".cargo");
            let plan = GrantPlan::new(&policy, &grant, &[], &[path("/a/s")], None, is_mounted);
            let join = |paths: &[CellPath]| Vec::from_iter(paths.iter().map(CellPath::to_string)).join(" ");
            let moved = plan.moved.iter().map(|(it, masks)| format!("{it}{}", if *masks { "!" } else { "" }));
            let (pin, mask, moved) =
                (join(&plan.pinned), join(&plan.masked), Vec::from_iter(moved).join(" "));
            assert_eq!(format!("pin [{pin}]; mask [{mask}]; move [{moved}]"), wanted);
        }
    }
}
