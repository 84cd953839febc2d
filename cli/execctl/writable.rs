//! What the caller's cells can write. A file from there must not decide what runs outside, or where a secret goes.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use execd_client::Client;
use execd_policy::{HostPath, Resolved};
use execd_proto::path::{from_wire, to_wire};
use execd_proto::text::show_path;
use execd_proto::{Code, Error, Policy, Result, Retry};

use crate::target;

/// Each of the caller's workspaces, and the paths that their policies and grants make writable.
pub struct Writable(Vec<HostPath>);

impl Writable {
    /// Those that `host` knows, and those of a call that is about to open `directory` with `policy`.
    pub async fn find(host: &Client, directory: &Path, policy: &Policy) -> Result<Self> {
        if target::is_remote() {
            return Ok(Self(Vec::new()));
        }
        let mut paths = [&[to_wire(directory)][..], &policy.allow_write].concat();
        let own =
            host.workspaces().await?.into_iter().filter(|it| it.owner == rustix::process::geteuid().as_raw());
        for workspace in own {
            paths.push(workspace.directory);
            paths.extend(workspace.policy.unwrap_or_default().allow_write);
        }
        Ok(Self(paths.iter().filter_map(|it| Some(from_wire(it)?.canonicalize().ok()?.into())).collect()))
    }

    /// The tree in which a cell could change `path`, or a symlink on the way to it.
    fn around(&self, path: &Path) -> Option<&HostPath> {
        let absolute = std::path::absolute(path).ok()?;
        // What is missing can be made.
        let resolved = absolute.ancestors().find_map(|it| Resolved::of(it).ok())?;
        self.0.iter().find(|tree| {
            resolved.real.starts_with(tree) || resolved.link_within([*tree].into_iter()).is_some()
        })
    }

    /// Whether a cell can change what is at `path`.
    pub fn has(&self, path: &Path) -> bool {
        self.around(path).is_some()
    }

    /// Where an absolute path leads, unless a cell could have chosen that.
    pub fn follow(&self, path: &Path) -> Option<PathBuf> {
        let resolved = Resolved::of(path).ok()?;
        resolved.link_within(self.0.iter()).is_none().then_some(resolved.real)
    }

    /// Refuses `path`, which is `what`, if a cell can change it.
    pub fn check(&self, path: &Path, what: &str) -> Result<()> {
        let Some(tree) = self.around(path) else { return Ok(()) };
        let path = to_wire(path);
        let message = format_args!("{what} {} is in {tree}, where a cell can write", show_path(&path));
        let next = "Keep it outside every workspace and writable path, as in ~/.config/execd.";
        Err(Error::new(Code::Denied, message, next).with_retry(Retry::AfterChange))
    }

    /// The caller's PATH, without the directories where a cell could put a program.
    pub fn safe_path(&self) -> OsString {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let is_safe = |dir: &PathBuf| dir.is_absolute() && !self.has(dir);
        let safe = std::env::join_paths(std::env::split_paths(&path).filter(is_safe)).ok();
        // An empty PATH would mean the current directory.
        safe.filter(|it| !it.is_empty()).unwrap_or("/usr/bin:/bin".into())
    }
}
