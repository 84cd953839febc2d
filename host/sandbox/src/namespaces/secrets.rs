//! Writes the files that a cell with secrets has. They need no mount, and none of them holds a value.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::OwnedFd;
use std::path::Path;

use execd_policy::plan::{CA_BUNDLE, GIT_LOGINS, SECRETS};
use execd_proto::Result;

use crate::error::Step;
use crate::mount;
use crate::scan::file_tree::{self, Node};
use crate::sys::Alone;
use crate::user::User;

const MAX_BUNDLE: u64 = 16 << 20;

/// The last of `fds` is the bundle.
pub fn show(
    alone: &Alone,
    owner: &User,
    git_config: String,
    mut fds: Vec<OwnedFd>,
    channel: &OwnedFd,
) -> Result<()> {
    let read = |mut file: File| {
        let mut bundle = Vec::new();
        file.rewind().and_then(|()| file.take(MAX_BUNDLE).read_to_end(&mut bundle)).map(|_| bundle)
    };
    let bundle = fds.pop().ok_or(io::ErrorKind::NotFound.into()).and_then(|it| read(it.into()));
    let bundle = bundle.step("read the cell's CAs")?;
    let files =
        vec![(CA_BUNDLE.into(), Node::File(bundle)), (GIT_LOGINS.into(), Node::File(git_config.into()))];
    super::change(alone, owner, fds, channel, |cell| {
        let write = |(own, dir): (_, &Path)| file_tree::sync_in(&own, dir.as_ref(), &files, &cell.user);
        mount::own_files(SECRETS.as_ref()).and_then(write).step("write the cell's CAs")
    })
}
