//! The namespaces in which a private home is mounted. A workspace and its branches share them, since a second
//! overlay on the same upper directory would break the first.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};

use execd_policy::HostPath;

/// Held open by every cell that uses the home. No process need live in them.
pub(super) struct Namespaces {
    pub user: OwnedFd,
    pub mount: OwnedFd,
}

/// Locked while a home is mounted, joined or unmounted.
pub(super) type Slot = tokio::sync::Mutex<Weak<Namespaces>>;

/// The homes in use, by where they are kept.
#[derive(Default)]
pub(crate) struct Homes(Mutex<HashMap<HostPath, Weak<Slot>>>);

impl Homes {
    pub(super) fn slot(&self, private: &HostPath) -> Arc<Slot> {
        crate::shared_entry(&mut crate::lock(&self.0), private.clone(), Slot::default)
    }
}
