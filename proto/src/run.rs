//! What a host and its clients must agree on about a held run.

use crate::{ChangesResult, Disposition, Error, NotCommitted, RunHeld};

impl RunHeld {
    /// The name of its branch, if it is sent under `id`.
    pub fn branch_name(&self, id: &str) -> String {
        match &*self.name {
            "" => format!("run-{}", &blake3::hash(id.as_bytes()).to_hex()[..12]),
            name => name.into(),
        }
    }

    /// Whether it could change the workspace.
    pub fn may_commit(&self) -> bool {
        [self.on_success(), self.on_failure()].contains(&Disposition::Commit)
    }
}

impl ChangesResult {
    /// Whether a commit would change nothing, in the workspace or in its private home.
    pub fn is_empty(&self) -> bool {
        self.total == 0 && self.handed_on.is_empty()
    }
}

impl From<Error> for NotCommitted {
    fn from(Error { code, message, next, details, .. }: Error) -> Self {
        Self { code, message, next, details }
    }
}
