//! Which handler takes which action, and the actions about execd itself.

use std::io;
use std::sync::Arc;

use execd_proto::*;
use futures_util::future::BoxFuture;

use crate::context::Context;
use crate::serve::{Service, features, needs_host, recall, run, serve_with};
use crate::workspace::{Options, Workspace};
use crate::{edit, files, find, kernel, ledger, monitor, process, repo};

/// Serves a workspace until the peer closes the channel, then ends its commands.
pub async fn serve(channel: Channel, options: Options) -> io::Result<()> {
    serve_with(channel, Workspace::open(options)?, Arc::new(Execd)).await
}

struct Execd;

impl Service for Execd {
    fn dispatch(self: Arc<Self>, cx: &Context<Workspace>, mut action: Action) -> BoxFuture<'static, Outcome> {
        let Workspace { files, finder, commands, repo, tmp, .. } = &*cx.shared;
        if let Err(error) = action.join(|upload, limit| files.more(upload, limit)) {
            return Box::pin(std::future::ready(Outcome::Error(error)));
        }
        match action {
            Action::Hello(it) => run(hello, cx.clone(), it),
            Action::Forget(it) => run(forget, cx.clone(), it),
            Action::Recall(it) => run(recall, cx.clone(), it),
            Action::SaveTmp(it) => run(files::save_tmp, tmp.clone(), it),

            Action::Read(it) => run(files::read, cx.root.clone(), it),
            Action::Write(it) => run(files::write, cx.with(files), it),
            Action::Upload(it) => run(files::upload, files.clone(), it),
            Action::ReadUpload(it) => run(files::read_upload, files.clone(), it),
            Action::Stat(it) => run(files::stat, cx.root.clone(), it),
            Action::Realpath(it) => run(files::realpath, cx.with(files), it),
            Action::Mkdir(it) => run(files::mkdir, cx.with(files), it),
            Action::Remove(it) => run(files::remove, cx.with(files), it),
            Action::Rename(it) => run(files::rename, cx.with(files), it),
            Action::Copy(it) => run(files::copy, cx.with(files), it),
            Action::Patch(it) => run(edit::patch, cx.with(files), it),
            Action::Edit(it) => run(edit::edit, cx.with(files), it),
            Action::List(it) => run(find::list, finder.on(&cx.root), it),
            Action::Search(it) => run(find::search, finder.on(&cx.root), it),
            Action::Watch(it) => run(find::watch, finder.on(&cx.root), it),

            Action::Exec(it) => run(process::exec, cx.with(commands), it),
            Action::Git(it) => run(process::git, cx.with(commands), it),
            Action::Output(it) => run(process::output, commands.clone(), it),
            Action::Input(it) => run(process::input, commands.clone(), it),
            Action::Wait(it) => run(process::wait, commands.clone(), it),
            Action::Signal(it) => run(process::signal, commands.clone(), it),
            Action::Kill(it) => run(process::kill, commands.clone(), it),
            Action::Ps(it) => run(process::ps, commands.clone(), it),
            Action::Resize(it) => run(process::resize, commands.clone(), it),
            Action::Screen(it) => run(process::screen, commands.clone(), it),

            Action::RepoStatus(it) => run(repo::status, repo.clone(), it),
            Action::RepoDiff(it) => run(repo::diff, repo.clone(), it),
            Action::RepoLog(it) => run(repo::log, repo.clone(), it),

            _ => Box::pin(std::future::ready(Outcome::Error(needs_host("only a host takes this action")))),
        }
    }
}

async fn hello(cx: Context<Workspace>, _: Hello) -> Result<HelloResult> {
    let limits = [
        crate::serve::LIMITS,
        execd_tree::LIMITS,
        ledger::LIMITS,
        files::LIMITS,
        edit::LIMITS,
        find::LIMITS,
        process::LIMITS,
        monitor::LIMITS,
        crate::walls::LIMITS,
        repo::LIMITS,
        crate::git_config::LIMITS,
    ];
    let walls = process::DOMAINS.get().map(|it| (it.protections.clone(), it.notes.clone()));
    let (protections, notes) = walls.unwrap_or_default();
    Ok(HelloResult {
        version: env!("CARGO_PKG_VERSION").into(),
        limits: limits.concat().into_iter().map(|(name, limit)| (name.into(), limit)).collect(),
        features: features().map(String::from).collect(),
        root: text::encode_path(cx.shared.files.monitor.path.as_os_str().as_encoded_bytes()),
        protections,
        notes: [notes, kernel::notes(&cx.shared.files.root)].concat(),
        ..HelloResult::default()
    })
}

async fn forget(cx: Context<Workspace>, Forget { ids, all }: Forget) -> Result<Done> {
    cx.shared.forget(if all { cx.shared.ledger.ids() } else { ids });
    Ok(Done {})
}
