//! `patch` and `edit`: exact to the byte, whole or not at all, and clear when they refuse.

mod cli;
mod dialects;
mod edit;
mod encodings;
mod files;
mod history;
mod limits;
mod names;
mod placement;
mod series;

use execd_proto::tolerance::Kind;

use crate::harness::*;

async fn patch(daemon: &Daemon, text: impl AsRef<[u8]>) -> Result<PatchResult> {
    send(daemon, text.as_ref(), false).await
}

async fn send(daemon: &Daemon, text: &[u8], check: bool) -> Result<PatchResult> {
    let patch = |content| execd_proto::Patch { content: Some(content), check, ..Default::default() };
    Ok(daemon.call_with_content(&execd_proto::fresh_id(), text, patch).await?.result)
}

fn bytes(daemon: &Daemon, path: &str) -> Vec<u8> {
    fs::read(daemon.tree.path(path)).unwrap()
}

fn utf16(text: &str, pair: fn(u16) -> [u8; 2]) -> Vec<u8> {
    "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(pair).collect()
}

/// A plain diff of the file `f`.
fn of_f(hunks: &str) -> String {
    format!("--- a/f\n+++ b/f\n{hunks}")
}

fn envelope(body: &str) -> String {
    format!("*** Begin Patch\n{body}*** End Patch\n")
}

/// Requires that a patch turns the file `f` from `old` into `new`, and gives the tolerances that it needed.
async fn turns(old: impl AsRef<[u8]>, text: impl AsRef<[u8]>, new: impl AsRef<[u8]>) -> Vec<Kind> {
    let daemon = Daemon::start();
    daemon.tree.write("f", old);
    let shown = text.as_ref().escape_ascii().to_string();
    let result = patch(&daemon, text).await.unwrap_or_else(|error| panic!("{shown}: {error}"));
    assert_eq!(
        bytes(&daemon, "f").escape_ascii().to_string(),
        new.as_ref().escape_ascii().to_string(),
        "{shown}"
    );
    assert_eq!(daemon.tree.snapshot().len(), 1, "{shown}");
    result.tolerances.iter().map(|it| it.kind()).collect()
}

/// Requires that a patch is refused with `code` and changes nothing.
async fn refused(daemon: &Daemon, text: impl AsRef<[u8]>, code: &str) -> Error {
    let (before, shown) =
        (daemon.tree.snapshot(), text.as_ref()[..text.as_ref().len().min(500)].escape_ascii().to_string());
    let error = patch(daemon, text).await.expect_err(&shown);
    assert_eq!((&*error.code, error.effect()), (code, execd_proto::Effect::None), "{shown}: {error}");
    assert!(daemon.tree.snapshot() == before, "{shown}");
    error
}

/// The same, where the only file is `f`.
async fn refused_on(old: impl AsRef<[u8]>, text: impl AsRef<[u8]>, code: &str) -> Error {
    let daemon = Daemon::start();
    daemon.tree.write("f", old);
    refused(&daemon, text, code).await
}

#[track_caller]
fn says(error: &Error, parts: &[&str]) {
    assert_has(&error.message, parts);
}
