//! Breaks hard links to an installer's cache, for a gVisor cell. Its execd cannot: inotify there misses what the
//! owner installs, and a walk takes a hundred times as long.

use std::sync::{Arc, Mutex};

use execd_proto::Result;
use execd_sandbox::order::Spec;
use execd_sandbox::{failed, path};

/// Empty until the first command.
#[derive(Default)]
pub(super) struct HardLinks(Arc<Mutex<Option<execd::HardLinks>>>);

impl HardLinks {
    pub async fn separate(&self, spec: &Spec) -> Result<()> {
        let (root, links) = (spec.policy.root.clone(), self.0.clone());
        let separate = move || match &mut *crate::lock(&links) {
            Some(links) => links.separate(),
            none => none.insert(execd::HardLinks::new(path::open(&root).map_err(failed)?, &root)).separate(),
        };
        spec.owner.acting_async(separate).await.map_err(failed)?
    }
}
