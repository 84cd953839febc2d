//! Reading and changing single paths, and the transaction beneath every change.

mod actions;
mod crash;
mod disks;
mod effects;
mod lone;
mod owners;
mod paths;
mod races;
mod resolvers;
mod uploads;
mod verbs;

use std::fmt::Debug;

use execd_proto::content::Source;
use execd_proto::precondition::Require;
use execd_proto::*;

fn read(path: &str) -> Read {
    Read { path: path.into(), ..Read::default() }
}

fn content(data: impl AsRef<[u8]>) -> Option<Content> {
    Some(Content { source: Some(Source::Data(data.as_ref().to_vec().into())) })
}

fn write(path: &str, data: impl AsRef<[u8]>) -> Write {
    Write { path: path.into(), content: content(data), ..Write::default() }
}

fn stat(path: &str) -> Stat {
    Stat { path: path.into(), ..Stat::default() }
}

fn mkdir(path: &str) -> Mkdir {
    Mkdir { path: path.into(), ..Mkdir::default() }
}

fn remove(path: &str) -> Remove {
    Remove { path: path.into(), ..Remove::default() }
}

fn remove_all(path: &str) -> Remove {
    Remove { recursive: true, ..remove(path) }
}

fn rename(from: &str, to: &str) -> Rename {
    Rename { from: from.into(), to: to.into(), ..Rename::default() }
}

fn overwrite(from: &str, to: &str) -> Rename {
    Rename { overwrite: true, ..rename(from, to) }
}

fn hash(data: impl AsRef<[u8]>) -> String {
    blake3::hash(data.as_ref()).to_string()
}

fn holding(data: &str) -> Option<Precondition> {
    Some(Precondition { require: Some(Require::Hash(hash(data))) })
}

fn absent() -> Option<Precondition> {
    Some(Precondition { require: Some(Require::Absent(true)) })
}

/// Bytes in which no two chunks are alike.
fn noise(size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    bytes
}

/// An ordinary user cannot give this group to a new file, so a change must keep the inode.
fn give_another_group(tree: &crate::harness::Tree, path: &str) {
    std::os::unix::fs::chown(tree.path(path), None, tree.owner.map(|own| own + 1)).unwrap();
}

fn request(id: &str, action: impl Into<Action>) -> Request {
    Request { id: id.into(), action: Some(action.into()), ..Request::default() }
}

/// Requires a refusal with this code and no effect, and gives its message.
#[track_caller]
fn refused<T: Debug>(result: Result<T>, code: Code) -> String {
    let error = result.unwrap_err();
    assert!(error.is(code) && error.effect() == Effect::None, "wanted {code:?}, got {error:?}");
    error.message
}
