//! Which handler takes which action, and the actions about execd itself.

use execd_proto::*;
use futures_util::future::BoxFuture;

use crate::workspace::Context;
use crate::{edit, files, find, kernel, ledger, monitor, process, repo, serve};

/// Starts the handler for `action`.
pub(crate) fn dispatch(cx: Context, action: Action) -> BoxFuture<'static, Outcome> {
    match action {
        Action::Hello(it) => run(hello, cx, it),
        Action::Forget(it) => run(forget, cx, it),
        Action::Recall(it) => run(recall, cx, it),

        Action::Read(it) => run(files::read, cx, it),
        Action::Write(it) => run(files::write, cx, it),
        Action::Upload(it) => run(files::upload, cx, it),
        Action::Stat(it) => run(files::stat, cx, it),
        Action::Mkdir(it) => run(files::mkdir, cx, it),
        Action::Remove(it) => run(files::remove, cx, it),
        Action::Rename(it) => run(files::rename, cx, it),
        Action::Patch(it) => run(edit::patch, cx, it),
        Action::Edit(it) => run(edit::edit, cx, it),
        Action::List(it) => run(find::list, cx, it),
        Action::Search(it) => run(find::search, cx, it),
        Action::Watch(it) => run(find::watch, cx, it),

        Action::Exec(it) => run(process::exec, cx, it),
        Action::Git(it) => run(process::git, cx, it),
        Action::Output(it) => run(process::output, cx, it),
        Action::Input(it) => run(process::input, cx, it),
        Action::Wait(it) => run(process::wait, cx, it),
        Action::Signal(it) => run(process::signal, cx, it),
        Action::Kill(it) => run(process::kill, cx, it),
        Action::Ps(it) => run(process::ps, cx, it),
        Action::Resize(it) => run(process::resize, cx, it),
        Action::Screen(it) => run(process::screen, cx, it),

        Action::RepoStatus(it) => run(repo::status, cx, it),
        Action::RepoDiff(it) => run(repo::diff, cx, it),
        Action::RepoLog(it) => run(repo::log, cx, it),

        _ => Box::pin(std::future::ready(Outcome::Error(needs_host("only a host takes this action")))),
    }
}

pub(crate) fn needs_host(message: &str) -> Error {
    Error::new(Code::Unsupported, message, "Send it to a host, such as `execctl serve`.")
}

pub(crate) fn run<X, C: Call, F>(handler: fn(X, C) -> F, cx: X, action: C) -> BoxFuture<'static, Outcome>
where
    F: Future<Output = Result<C::Result>> + Send + 'static,
{
    let running = handler(cx, action);
    Box::pin(async { running.await.map_or_else(Outcome::Error, C::wrap) })
}

/// The features of a lone execd: the actions that it takes.
fn features() -> impl Iterator<Item = &'static str> {
    Action::ALL.iter().filter(|(_, kind)| *kind != Kind::Host).map(|(name, _)| *name)
}

/// Whether execd has a feature that a request needs.
pub fn has_feature(name: &str) -> bool {
    features().any(|feature| feature == name)
}

async fn hello(cx: Context, _: Hello) -> Result<HelloResult> {
    let limits = [
        serve::LIMITS,
        ledger::LIMITS,
        files::LIMITS,
        edit::LIMITS,
        find::LIMITS,
        process::LIMITS,
        monitor::LIMITS,
        repo::LIMITS,
    ];
    let walls = crate::program::DOMAINS.get().map(|it| (it.protections.clone(), it.notes.clone()));
    let (protections, notes) = walls.unwrap_or_default();
    Ok(HelloResult {
        version: env!("CARGO_PKG_VERSION").into(),
        limits: limits.concat().into_iter().map(|(name, limit)| (name.into(), limit)).collect(),
        features: features().map(String::from).collect(),
        root: text::encode_path(cx.workspace.path.as_os_str().as_encoded_bytes()),
        protections,
        notes: [notes, kernel::notes(&cx.workspace.files.root)].concat(),
        ..HelloResult::default()
    })
}

async fn forget(cx: Context, Forget { ids, all }: Forget) -> Result<Done> {
    cx.workspace.forget(if all { cx.workspace.ledger.ids() } else { ids });
    Ok(Done {})
}

pub(crate) async fn recall(cx: Context, Recall { id }: Recall) -> Result<RecallResult> {
    Ok(RecallResult { reply: cx.workspace.ledger.recall(&id)?.unwrap_or_default() })
}
