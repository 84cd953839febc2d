//! Parting installed files from an installer's cache for a gVisor cell. Its execd cannot: inotify there misses what
//! the owner installs, and a walk takes a hundred times as long.

use std::sync::{Arc, Mutex, PoisonError};

use execd_policy::HostPath;
use execd_proto::{Error, Result};
use execd_sandbox::order::{Spec, failed};
use execd_sandbox::path;
use execd_sandbox::user::User;

pub(super) struct HardLinks {
    owner: User,
    root: HostPath,
    /// Absent until the first command.
    links: Arc<Mutex<Option<execd::HardLinks>>>,
}

impl HardLinks {
    pub fn new(spec: &Spec) -> Self {
        Self { owner: spec.owner.clone(), root: spec.policy.root.clone(), links: Arc::default() }
    }

    pub async fn separate(&self) -> Result<()> {
        let (owner, root, links) = (self.owner.clone(), self.root.clone(), self.links.clone());
        let separate = move || {
            let mut links = links.lock().unwrap_or_else(PoisonError::into_inner);
            match &mut *links {
                Some(links) => links.separate(),
                None => {
                    links.insert(execd::HardLinks::new(path::open(&root).map_err(failed)?, &root)).separate()
                }
            }
        };
        tokio::task::spawn_blocking(move || owner.acting(separate))
            .await
            .map_err(Error::internal)?
            .map_err(failed)?
    }
}
