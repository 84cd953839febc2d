//! The values of a workspace's secrets, and the placeholders that commands hold instead.

use std::sync::LazyLock;

use execd_policy::SecretValues;

/// They are in memory only, so a new host has none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Values {
    pub of_policy: SecretValues,
    pub of_grants: SecretValues,
}

/// What stands for a secret in a workspace and its branches, for as long as this host runs. The ending is fixed, so
/// that a tool which approves a key by its last characters need be told only once.
pub(crate) fn placeholder(workspace: i64, name: &str) -> String {
    static KEY: LazyLock<[u8; 32]> = LazyLock::new(rand::random);
    let hash = blake3::keyed_hash(&KEY, format!("{workspace} {name}").as_bytes());
    format!("execd-{}-stands-for-a-secret", &hash.to_hex()[..32])
}
