//! Reading and changing single paths, and the transaction beneath every change.

mod actions;
mod cell;
mod copy;
mod crash;
mod disks;
mod effects;
mod lone;
mod near;
mod owners;
mod paths;
mod races;
mod resolvers;
mod tmp;
mod uploads;
mod verbs;

use execd_proto::precondition::Require;

use self::lone::{journalled, under};
use crate::harness::*;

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
fn give_another_group(tree: &Tree, path: &str) {
    chown(tree.path(path), None, tree.owner.map(|own| own + 1)).unwrap();
}
