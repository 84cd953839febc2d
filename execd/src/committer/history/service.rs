//! The handlers of the actions on a history, and the recorder, which has no others.

use std::io;
use std::sync::Arc;

use execd_proto::*;
use execd_tree::Root;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{Mutex, Notify};

use super::log::Log;
use super::steps::{EndTimes, HEARTBEAT};
use super::{History, ImageLayers, Of};
use crate::committer::InPlace;
use crate::committer::service::hello;
use crate::context::{Context, blocking};
use crate::git::GIT;
use crate::ledger::Ledger;
use crate::serve::{Service, recall, run, serve_with};
use crate::workspace::{Options, Workspace};

/// What holds a history.
pub(in crate::committer) trait Keeper: Send + 'static {
    /// The history, if it is open.
    fn opened(&mut self) -> Option<&mut History>;
    /// The history, ready to capture.
    fn history(&mut self) -> Result<&mut History>;
    /// A branch's base may have moved back.
    fn base_moved(&mut self) {}
}

impl Keeper for History {
    fn opened(&mut self) -> Option<&mut History> {
        Some(self)
    }

    fn history(&mut self) -> Result<&mut History> {
        Ok(self)
    }
}

/// The lock is fair, so actions take effect in the order sent.
pub(in crate::committer) fn dispatch<K: Keeper>(
    keeper: Arc<Mutex<K>>,
    cx: Context<Workspace>,
    action: Action,
) -> BoxFuture<'static, Outcome> {
    // These come with every action, so they do without a thread when they can.
    if matches!(action, Action::BeginStep(_) | Action::EndStep(_))
        && let Ok(mut keeper) = keeper.try_lock()
        && let Some(history) = keeper.opened().filter(|it| it.is_quiet())
    {
        return std::future::ready(perform(history, &cx, action).unwrap_or_else(Outcome::Error)).boxed();
    }
    let work = async move {
        let mut keeper = keeper.lock_owned().await;
        blocking(move || {
            if let (Action::Forget(_), None) = (&action, keeper.opened()) {
                return Ok(Forget::wrap(Done {}));
            }
            let moves_base = matches!(action, Action::Rewind(Rewind { force: true, dry_run: false, .. }));
            let history = keeper.history()?;
            let outcome = perform(history, &cx, action);
            history.keep_to_budget();
            if moves_base {
                keeper.base_moved();
            }
            outcome
        })
        .await
    };
    work.map(|it| it.unwrap_or_else(Outcome::Error)).boxed()
}

fn perform(history: &mut History, cx: &Context<Workspace>, action: Action) -> Result<Outcome> {
    match action {
        Action::BeginStep(it) => history.begin(it).map(|()| BeginStep::wrap(Done {})),
        Action::EndStep(it) => history.end(it).map(|()| EndStep::wrap(Done {})),
        Action::History(it) => history.list(it).map(execd_proto::History::wrap),
        Action::StepDiff(it) => history.diff(it).map(StepDiff::wrap),
        Action::Checkpoint(it) => history.checkpoint(cx.id.clone(), it).map(Checkpoint::wrap),
        Action::Rewind(it) => history.rewind(cx, &it).map(Rewind::wrap),
        Action::DropHistory(it) => history.drop_path(it).map(DropHistory::wrap),
        Action::Forget(Forget { ids, all }) => {
            // The ledger's other receipts are those of commits, which an undo needs.
            let History { journal, receipts, .. } = history;
            receipts
                .extract_if(|id| (all || ids.contains(id)) && cx.shared.ledger.forget(id))
                .for_each(|id| journal.forget(&id));
            if journal.wants_compaction() {
                journal.compact();
            }
            Ok(Forget::wrap(Done {}))
        }
        _ => Err(Error::internal("a committer does not take this action")),
    }
}

/// Only a rewind has a receipt. The host keeps the others from running twice.
pub(in crate::committer) fn kind(action: &Action) -> Kind {
    if matches!(action, Action::Rewind(Rewind { dry_run: false, .. })) {
        Kind::Change
    } else {
        Kind::Repeatable
    }
}

struct Recorder {
    history: Arc<Mutex<History>>,
    end_times: EndTimes,
    step_begun: Notify,
}

impl Recorder {
    /// Lets the next recorder tell how long the open steps can have run, should this one die.
    async fn beat(self: Arc<Self>, dir: Arc<Root>) {
        loop {
            self.step_begun.notified().await;
            loop {
                tokio::time::sleep(HEARTBEAT).await;
                if self.history.try_lock().is_ok_and(|it| !it.has_open_steps()) {
                    break;
                }
                Log::touch(&dir);
            }
        }
    }
}

impl Service for Recorder {
    fn kind(&self, action: &Action) -> Kind {
        kind(action)
    }

    fn dispatch(self: Arc<Self>, cx: &Context<Workspace>, action: Action) -> BoxFuture<'static, Outcome> {
        if let Action::EndStep(end) = &action {
            // A capture that is under way, or ahead in the queue, needs this already.
            self.end_times.note(end);
        }
        if matches!(action, Action::BeginStep(_) | Action::Rewind(_)) {
            self.step_begun.notify_one();
        }
        match action {
            Action::Hello(it) => run(hello, (), it),
            Action::Recall(it) => run(recall, cx.clone(), it),
            // Answered once all that was sent before it is done.
            Action::Sync(_) => {
                self.history.clone().lock_owned().map(|_| execd_proto::Sync::wrap(Done {})).boxed()
            }
            action => dispatch(self.history.clone(), cx.clone(), action),
        }
    }
}

pub(in crate::committer) async fn record(
    channel: Channel,
    workspace: InPlace,
    options: Options,
) -> io::Result<()> {
    let InPlace { tree, git, image, own_git, state, protects_git } = workspace;
    let mut root = Root::from(tree);
    git.into_iter().for_each(|git| root.graft(GIT, git.into()));
    let image = image.map(|layer| ImageLayers::graft(layer, &mut root).map(Box::new)).transpose()?;
    let (path, path_rules) = (options.root.clone(), options.path_rules.clone());
    let of = Of::Workspace { root: root.into(), image, path, own_git, path_rules };
    let (mut history, receipts) = History::open(of, &state.into(), protects_git)?;
    history.recover();
    let workspace = Workspace { ledger: Ledger::new(receipts), ..Workspace::open(options)? };
    let (end_times, dir) = (history.end_times.clone(), history.site.dir.clone());
    let recorder =
        Arc::new(Recorder { end_times, history: Arc::new(history.into()), step_begun: Notify::new() });
    tokio::spawn(recorder.clone().beat(dir));
    serve_with(channel, workspace, recorder).await
}
