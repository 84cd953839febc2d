//! The execd library on an in-process socketpair.

use std::ops::Deref;

use tempfile::TempDir;

use super::*;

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
        let journal = File::open(outside.mkdir("journal").root).unwrap();
        let options = execd::Options {
            root: tree.root.clone(),
            journal: Some(journal.into()),
            env: [("PATH".into(), PATH.into())].into(),
            worker: Some(env!("CARGO_BIN_EXE_execd").into()),
            ..Default::default()
        };
        Self { client: serve_in_process(options), tree, outside, _scratch: scratch }
    }

    /// The same, on a workspace that has these files.
    pub fn with_files(files: &[(&str, &str)]) -> Self {
        let daemon = Self::start();
        files.iter().for_each(|(path, content)| daemon.tree.write(path, content));
        daemon
    }
}

impl Deref for Daemon {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

pub fn serve_in_process(options: execd::Options) -> Client {
    let (near, far) = Channel::pair().unwrap();
    tokio::spawn(async { execd::serve(far, options).await.unwrap() });
    Client::new(near)
}
