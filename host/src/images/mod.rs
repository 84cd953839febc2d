//! Each user's images: which there are, who is pulling what, and when their files may go.
//!
//! An image process ([`execd_image`]) does all that reads an image, and `process` checks its answer. `pull` shares one
//! such process among all who want a name. `names` is the host's own record, and `collect` deletes what nothing needs.
//!
//! | in `images/UID/` | whose | holds |
//! | --- | --- | --- |
//! | `names/` | the host's | a file for each name |
//! | `trees/ID/` | the owner's | an image's root |
//! | `layers/HASH/` | the owner's | a layer |
//! | `scraps/` | the host's | a directory for each pull under way, and what is being deleted |
//! | `boot` | the host's | the machine's boot id when the store was last opened |

mod collect;
mod names;
mod process;
mod pull;

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, lchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use execd_image::{Report, Task, Unpacked, limits};
use execd_policy::image_name::{AFTER_ALL, ImageName};
use execd_policy::plan::cell_ids;
use execd_policy::{CellPath, Pulled};
use execd_proto::{Caller, Code, Error, Image, ListImagesResult, MAX_PAYLOAD, Message, Result};
use execd_sandbox::user::{self, User};
use tokio::sync::{OnceCell, RwLock, Semaphore};

use self::names::Named;
use crate::context::Context;
use crate::lock;
use crate::store::Who;

pub(crate) const LIMITS: &[(&str, u64)] = &[
    ("user_images", names::MAX_NAMES as u64),
    ("user_pulls", MAX_PULLS as u64),
    ("image_layers", limits::MAX_LAYERS as u64),
    ("image_bytes", limits::MAX_BYTES),
    ("image_entries", limits::MAX_ENTRIES),
    ("image_name_bytes", limits::MAX_NAME_BYTES),
    ("image_depth", limits::MAX_DEPTH as u64),
    ("image_manifest_bytes", limits::MAX_DOCUMENT),
    ("image_env_bytes", limits::MAX_SETTINGS as u64),
];
/// One user's pulls that run at once, and as many copies. Others wait.
const MAX_PULLS: usize = 4;
/// How many of an image's workspaces a reply names.
const MAX_SHOWN: usize = 100;
/// The shortest start of an id that can stand for it.
const SHORT_ID: usize = 12;

pub(crate) struct Images {
    host: Arc<Context>,
    users: Mutex<HashMap<u32, Arc<UserImages>>>,
}

/// One user's part of the store.
struct UserImages {
    host: Arc<Context>,
    uid: u32,
    dir: PathBuf,
    /// Set once what an earlier host left has been put in order.
    recovered: OnceCell<()>,
    /// Image processes share it. Nothing is deleted under them.
    in_use: RwLock<()>,
    /// Held while looking for what to delete.
    collecting: tokio::sync::Mutex<()>,
    /// Something may be deleted once they have ended.
    collection_due: AtomicBool,
    pull_turns: Semaphore,
    copy_turns: Semaphore,
    pulls: Mutex<BTreeMap<String, pull::Shared>>,
    /// When each id was last given out for a workspace, which may not be recorded yet.
    given_out: Mutex<HashMap<String, Instant>>,
}

impl Images {
    pub fn new(host: Arc<Context>) -> Self {
        Self { host, users: Mutex::default() }
    }

    fn dir(&self) -> PathBuf {
        self.host.state.path.join("images")
    }

    async fn of(&self, uid: u32) -> Result<Arc<UserImages>> {
        let new = || UserImages {
            host: self.host.clone(),
            uid,
            dir: self.dir().join(uid.to_string()),
            recovered: OnceCell::new(),
            in_use: RwLock::new(()),
            collecting: tokio::sync::Mutex::new(()),
            collection_due: AtomicBool::new(false),
            pull_turns: Semaphore::new(MAX_PULLS),
            copy_turns: Semaphore::new(MAX_PULLS),
            pulls: Mutex::default(),
            given_out: Mutex::default(),
        };
        let images = lock(&self.users).entry(uid).or_insert_with(|| new().into()).clone();
        images.recovered.get_or_try_init(|| images.recover()).await?;
        Ok(images)
    }

    /// The owner's image of this name, pulled if they lack it or its layout or archive has changed. A pull ends when
    /// the last future that waits for it is dropped.
    pub async fn ensure(&self, owner: &User, name: &str, caller: &Caller) -> Result<Pulled> {
        let (parsed, images) = (ImageName::parse(name)?, self.of(owner.uid).await?);
        let Named { name, image, .. } = images.pull(owner, parsed, caller, true).await?;
        let Unpacked { id, env, workdir, user, .. } = image;
        lock(&images.given_out).insert(id.clone(), Instant::now());
        Ok(Pulled { name, rootfs: images.tree(&id).into(), id, env, workdir, user })
    }

    /// Copies what an image has at `workdir`, if anything, into an empty directory of the cell's user.
    pub async fn copy_out(
        &self,
        owner: &User,
        image: &Pulled,
        workdir: &CellPath,
        into: OwnedFd,
    ) -> Result<()> {
        let images = self.of(owner.uid).await?;
        let copied = async {
            let _held = (images.copy_turns.acquire().await, images.in_use.read().await);
            let tree = execd_sandbox::path::open(&image.rootfs).map_err(failed)?;
            let task = Task::CopyOut(workdir.clone());
            let mut process = process::start(&self.host, owner, task, &[tree.as_fd(), into.as_fd()]).await?;
            match process.report().await? {
                Report::Copied => Ok(()),
                _ => Err(process::unsound()),
            }
        };
        let copied = copied.await.map_err(|error| about("copy from", &image.name, error));
        images.collect_if_due().await;
        copied
    }

    pub async fn pull(&self, owner: &User, name: &str, caller: &Caller, if_missing: bool) -> Result<Image> {
        let (name, images) = (ImageName::parse(name)?, self.of(owner.uid).await?);
        let named = images.pull(owner, name, caller, if_missing).await?;
        Ok(named.describe(&images.uses().await?))
    }

    pub async fn list(&self, uid: u32, cursor: &str) -> Result<ListImagesResult> {
        let images = self.of(uid).await?;
        let mut page = ListImagesResult { pulls: images.progress(), ..ListImagesResult::default() };
        if cursor >= AFTER_ALL {
            return Ok(page);
        }
        let (uses, mut size) = (images.uses().await?, page.encoded_len());
        for named in images.all_named().await?.iter().filter(|it| *it.name > *cursor) {
            let image = named.describe(&uses);
            size += image.encoded_len() + image.name.len() + 8;
            if let Some(last) = page.images.last().filter(|_| size > MAX_PAYLOAD) {
                page.cursor = last.name.clone();
                break;
            }
            page.images.push(image);
        }
        Ok(page)
    }

    /// Forgets a name, or every name of an id.
    pub async fn remove(&self, uid: u32, given: &str) -> Result<Image> {
        let images = self.of(uid).await?;
        let by_name = ImageName::parse(given).ok().map(|name| images.named(&name.to_string()));
        let mut found = Vec::from_iter(by_name.transpose()?.flatten());
        let id = given.strip_prefix("sha256:").unwrap_or(given);
        if found.is_empty() && id.len() >= SHORT_ID {
            found = images.all_named().await?.into_iter().filter(|it| it.image.id.starts_with(id)).collect();
        }
        let next = "See your images' names and ids with `execctl image list`.";
        let missing = || Error::new(Code::NotFound, format_args!("you have no image {given:?}"), next);
        let first = found.first().ok_or_else(missing)?;
        if found.iter().any(|it| it.image.id != first.image.id) {
            return Err(Error::new(Code::Ambiguous, format_args!("several ids start with {id}"), next));
        }
        let removed = first.describe(&images.uses().await?);
        found.iter().try_for_each(|it| images.forget(&it.name))?;
        lock(&images.given_out).remove(&removed.id);
        images.collect(false).await?;
        Ok(removed)
    }

    /// Deletes what nothing needs, for each user that `who` reaches, and says what that was.
    pub async fn gc(&self, who: Who, dry_run: bool) -> Result<Vec<String>> {
        let mut freed = Vec::new();
        for uid in entries(&self.dir()).iter().flat_map(|it| it.parse()).filter(|uid| who.reaches(*uid)) {
            let images = self.of(uid).await?;
            if !dry_run {
                // An image that still has its name stays anyway.
                lock(&images.given_out).clear();
            }
            freed.extend(images.collect(dry_run).await?);
        }
        Ok(freed)
    }
}

impl UserImages {
    fn tree(&self, id: &str) -> PathBuf {
        self.dir.join("trees").join(id)
    }

    /// A new path among the scraps.
    fn scrap(&self) -> PathBuf {
        self.dir.join("scraps").join(execd_proto::fresh_id())
    }
}

/// Makes a directory that only the host can enter, unless it is there.
fn make_dir(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Makes a directory for an owner's image process, and opens it.
fn lend_dir(path: &Path, owner: &User) -> io::Result<OwnedFd> {
    make_dir(path)?;
    let (uid, gid) = cell_ids((owner.uid, owner.gid));
    match user::privileged().then(|| lchown(path, Some(uid), Some(gid))) {
        // A container may lack the stand-in's id. There the process stays uid 0, with no capability to write.
        Some(Err(error)) if !(owner.is_root() && error.kind() == io::ErrorKind::InvalidInput) => Err(error),
        _ => execd_sandbox::path::open(path),
    }
}

/// The names in a directory. One that is missing has none.
fn entries(dir: &Path) -> Vec<String> {
    fs::read_dir(dir).into_iter().flatten().flatten().flat_map(|it| it.file_name().into_string()).collect()
}

fn failed(error: io::Error) -> Error {
    let next = "Make room on the state's disk, as with `execctl image rm`, and try again.";
    Error::new(Code::Io, format_args!("cannot use the store of images: {error}"), next)
}

fn about(verb: &str, name: &str, error: Error) -> Error {
    Error { message: format!("cannot {verb} {name}: {}", error.message), ..error }
}
