//! Sets the modes and mtimes of directories at the very end of a commit. They cannot be steps: removing the temporary
//! names comes after the last step, needs write permission, and changes a directory's mtime.
//!
//! This type is also the journal's format, so its tags are fixed.

use execd_proto::Result;
use rustix::io::{self, Errno};

use super::MODE_BITS;
use super::dirs::Dirs;
use super::step::{chmod, touch};
use crate::errors::os_error;
use crate::path::{as_path, show};

#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Finish {
    #[prost(bytes, tag = "1")]
    pub path: Vec<u8>,
    /// The original mode of a directory that is made u+rwx while the commit runs.
    #[prost(uint32, optional, tag = "2")]
    pub locked: Option<u32>,
    #[prost(uint32, optional, tag = "3")]
    pub mode: Option<u32>,
    #[prost(int64, optional, tag = "4")]
    pub modified_ns: Option<i64>,
}

impl Finish {
    pub fn unlock(&self, dirs: &mut Dirs) -> Result<()> {
        let path = as_path(&self.path);
        let unlocked = self.locked.map_or(Ok(()), |mode| chmod(dirs, path, mode | 0o700));
        unlocked.map_err(|errno| os_error("write in", path, errno))
    }

    /// Idempotent, so that recovery can run it again after a crash.
    pub fn apply(&self, landed: bool, dirs: &mut Dirs) {
        let (mode, time) = if landed { (self.mode, self.modified_ns) } else { (None, None) };
        match self.set(mode.or(self.locked), time, dirs) {
            Ok(()) | Err(Errno::NOENT | Errno::NOTDIR) => {}
            Err(errno) => {
                tracing::warn!("cannot set the mode or time of {}: {errno}", show(as_path(&self.path)))
            }
        }
    }

    fn set(&self, mode: Option<u32>, time: Option<i64>, dirs: &mut Dirs) -> io::Result<()> {
        let path = as_path(&self.path);
        let found = Some(dirs.stat(path)?).filter(|found| found.is_dir()).ok_or(Errno::NOTDIR)?;
        // A needless chmod would clear a set-group-id bit that the directory has inherited.
        if let Some(mode) = mode.filter(|mode| (mode ^ found.mode) & MODE_BITS != 0) {
            chmod(dirs, path, mode)?;
        }
        time.filter(|ns| *ns != found.modified_ns).map_or(Ok(()), |ns| touch(dirs, path, ns))
    }
}
