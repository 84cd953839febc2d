//! The execd library on an in-process socketpair.

use std::ops::Deref;

use execd_client::Client;
use execd_proto::{Channel, Exec};
use tempfile::TempDir;

use super::Tree;

/// The action that runs a shell line.
pub fn sh(line: &str) -> Exec {
    Exec { shell: line.into(), ..Exec::default() }
}

/// A client of execd serving a scratch workspace. It must be made within a tokio runtime.
pub struct Daemon {
    client: Client,
    /// The workspace.
    pub tree: Tree,
    /// The workspace's parent, which no action may reach.
    pub outside: Tree,
    _scratch: TempDir,
}

impl Daemon {
    pub fn start() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let outside = Tree { root: scratch.path().canonicalize().unwrap(), owner: None };
        let tree = outside.mkdir("work");
        let journal = std::fs::File::open(outside.mkdir("journal").root).unwrap();
        let options = execd::Options {
            root: tree.root.clone(),
            journal: Some(journal.into()),
            env: [("PATH".into(), super::tree::PATH.into())].into(),
            worker: Some(env!("CARGO_BIN_EXE_execd").into()),
            ..Default::default()
        };
        let (near, far) = Channel::pair().unwrap();
        tokio::spawn(async { execd::serve(far, options).await.unwrap() });
        Self { client: Client::new(near), tree, outside, _scratch: scratch }
    }
}

impl Deref for Daemon {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}
