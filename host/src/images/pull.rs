//! A pull, which runs for as long as anybody waits for it.

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use execd_image::{Progress, Report, Task, Unpacked};
use execd_policy::HostPath;
use execd_policy::image_name::ImageName;
use execd_proto::{Caller, Code, Error, PullProgress, Result};
use execd_sandbox::user::User;
use tokio::sync::watch;

use super::names::{Named, Stamp};
use super::process::{self, ImageProcess};
use super::{UserImages, about, failed, lend_dir, make_dir};
use crate::context::Life;
use crate::store::{self, now_ms};
use crate::{crash, lock};

/// How many pulls a listing shows. Those that run come first.
const MAX_LISTED: usize = 8;

/// Each waiter holds a receiver.
pub(super) type Shared = watch::Sender<State>;

#[derive(Default)]
pub(super) struct State {
    /// Present once the process has started.
    progress: Option<Progress>,
    outcome: Option<Result<Named>>,
}

impl UserImages {
    pub(super) async fn pull(
        self: &Arc<Self>,
        owner: &User,
        source: ImageName,
        caller: &Caller,
        if_missing: bool,
    ) -> Result<Named> {
        let (name, stamp) = (source.to_string(), self.stamp(owner, &source).await?);
        // A source that is gone has not changed.
        let will_do = |it: &Named| if_missing && (stamp.is_none() || it.stamp == stamp);
        if let Some(named) = self.named(&name)?.filter(|it| will_do(it) && self.tree(&it.image.id).exists()) {
            return Ok(named);
        }
        let mut has_waited = false;
        loop {
            let (mut state, is_own) = self.join(owner, &source, caller, stamp);
            let ended =
                state.wait_for(|it| it.outcome.is_some()).await.ok().and_then(|it| it.outcome.clone());
            let outcome = ended.unwrap_or_else(|| Err(store::stopping()));
            // One that began before this call may have read an older source.
            if is_own || has_waited || outcome.as_ref().is_ok_and(will_do) {
                return outcome.map_err(|error| about("pull", &name, error));
            }
            has_waited = true;
        }
    }

    async fn stamp(&self, owner: &User, source: &ImageName) -> Result<Option<Stamp>> {
        let file = match source {
            ImageName::Layout(dir, _) => dir.join("index.json"),
            ImageName::Archive(file) => file.to_path_buf(),
            ImageName::Registry(_) | ImageName::Directory(_) => return Ok(None),
        };
        let look = move || file.metadata().ok().map(|it| (it.ino(), it.size(), it.ctime(), it.ctime_nsec()));
        self.host.acting_as(owner, look).await
    }

    /// Waits with the pull of this name that is under way, or else starts one, and says so.
    fn join(
        self: &Arc<Self>,
        owner: &User,
        source: &ImageName,
        caller: &Caller,
        stamp: Option<Stamp>,
    ) -> (watch::Receiver<State>, bool) {
        let (name, mut pulls) = (source.to_string(), lock(&self.pulls));
        if let Some(shared) = pulls.get(&name).filter(|it| !it.is_closed()) {
            return (shared.subscribe(), false);
        }
        let (shared, state) = watch::channel(State::default());
        pulls.insert(name.clone(), shared.clone());
        let path_in = |variable| caller.env.get(variable).and_then(|it| HostPath::parse(it).ok());
        let home = || path_in("HOME").or_else(|| owner.home().map(HostPath::from));
        let task = Task::Pull {
            name: source.clone(),
            logins: path_in("DOCKER_CONFIG").or_else(|| Some(home()?.join(".docker").into())),
            upstream: caller.upstream.clone().unwrap_or_else(|| self.host.upstreams.of(owner.uid)),
        };
        let (images, owner, working) = (self.clone(), owner.clone(), self.host.work.enter());
        tokio::spawn(async move {
            let outcome = images.carry_out(&owner, &name, task, stamp, &shared).await;
            images.collect_if_due().await;
            lock(&images.pulls).retain(|_, it| !it.same_channel(&shared));
            shared.send_modify(|it| it.outcome = Some(outcome));
            drop(working);
        });
        (state, true)
    }

    /// Runs the process, records the name, and clears up.
    async fn carry_out(
        &self,
        owner: &User,
        name: &str,
        task: Task,
        stamp: Option<Stamp>,
        shared: &Shared,
    ) -> Result<Named> {
        let (scratch, mut process, mut held) = (self.scrap(), None, None);
        let pulled = async {
            held = Some((self.pull_turns.acquire().await, self.in_use.read().await));
            self.check_room_for(name)?;
            let process = process.insert(self.start(owner, task, &scratch).await?);
            let image = self.follow(process, shared).await?;
            crash::point("image_unpacked");
            let (named, before) =
                (Named { name: name.into(), image, pulled_ms: now_ms(), stamp }, self.named(name)?);
            self.record(&named)?;
            if before.is_some_and(|it| it.image.id != named.image.id) {
                self.collect_later();
            }
            Ok(named)
        };
        let outcome = tokio::select! {
            outcome = pulled => outcome,
            () = shared.closed() => Err(Error::new(Code::Disconnected, "its caller has gone", "Pull it again.")),
            () = self.host.reaches(Life::Draining) => Err(store::stopping()),
        };
        if let Some(process) = &mut process {
            process.end().await;
        }
        drop(held);
        store::discard(scratch).await;
        outcome
    }

    async fn start(&self, owner: &User, task: Task, scratch: &Path) -> Result<ImageProcess> {
        if let Task::Pull { name: ImageName::Directory(dir), .. } = &task {
            let dir = dir.clone();
            let real = self.host.acting_as(owner, move || dir.canonicalize()).await?;
            let state = &self.host.state.path;
            if real.is_ok_and(|real| real.starts_with(state) || state.starts_with(real)) {
                let next = "Name a directory that holds only a root's files.";
                return Err(Error::new(Code::Denied, "it holds the host's own state, or lies in it", next));
            }
        }
        let prepare = || {
            ["names", "scraps"].iter().try_for_each(|it| make_dir(&self.dir.join(it)))?;
            self.note_boot()?;
            let lend = |name| lend_dir(&self.dir.join(name), owner);
            Ok([lend("layers")?, lend("trees")?, lend_dir(scratch, owner)?])
        };
        let dirs = prepare().map_err(failed)?;
        process::start(&self.host, owner, task, &dirs.each_ref().map(AsFd::as_fd)).await
    }

    async fn follow(&self, process: &mut ImageProcess, shared: &Shared) -> Result<Unpacked> {
        let mut progress = Progress::default();
        loop {
            shared.send_modify(|it| it.progress = Some(progress));
            progress = match process.report().await? {
                Report::Progress(progress) => progress,
                Report::Pulled(image)
                    if self.tree(&image.id).symlink_metadata().is_ok_and(|it| it.is_dir()) =>
                {
                    return Ok(image);
                }
                _ => return Err(process::unsound()),
            };
        }
    }

    pub(super) fn progress(&self) -> Vec<PullProgress> {
        let mut all =
            Vec::from_iter(lock(&self.pulls).iter().map(|(name, it)| (name.clone(), it.borrow().progress)));
        all.sort_by_key(|it| it.1.is_none());
        let describe = |(name, progress): (String, Option<Progress>)| {
            let Progress { bytes, total_bytes, layers, total_layers } = progress.unwrap_or_default();
            PullProgress { name, bytes, total_bytes, layers, total_layers }
        };
        all.into_iter().take(MAX_LISTED).map(describe).collect()
    }
}
