//! Filling a branch that is being made from a stream. It is recorded only afterwards, so no half of an import is seen.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use execd::committer::STREAM_NAME;
use execd_proto::{Code, Error, ImportBranch, ImportResult, Result};
use rustix::fs::{AtFlags, CWD, linkat};

use super::create::not_made;
use super::{BranchSupervisor, with_progress};
use crate::context::Life;
use crate::{crash, store};

pub(crate) struct Import {
    /// It has no name yet.
    pub stream: Arc<File>,
    pub request: ImportBranch,
}

impl BranchSupervisor {
    pub async fn take_in(&mut self, Import { stream, request }: Import) -> Result<ImportResult> {
        let committer = self.committer().await?;
        let spec = self.runner.branch_spec().ok_or_else(|| Error::internal("an import has no branch"))?;
        let unnamed = format!("/proc/self/fd/{}", stream.as_raw_fd());
        linkat(CWD, unnamed, CWD, &*spec.committer.join(STREAM_NAME), AtFlags::SYMLINK_FOLLOW).map_err(
            |errno| {
                let message = format_args!("cannot give the stream to the branch: {errno}");
                Error::new(Code::Io, message, "Free some space on the host's disk, then import again.")
            },
        )?;
        drop(stream);
        let (host, importing) = (self.runner.host.clone(), committer.call(request));
        let imported = tokio::select! {
            imported = self.runner.relaying(with_progress(&self.status, &committer, importing)) => imported,
            () = host.reaches(Life::Draining) => return Err(store::stopping()),
        };
        crash::point("import:applied");
        // The next cell finds what there now is to protect, such as a new repository.
        self.runner.end_cell().await;
        imported.map_err(not_made)
    }
}
