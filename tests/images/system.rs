//! A small system to run in, and execctl with the flags for it.

use super::rig::{Layer, TestImage, busybox};
use crate::harness::*;

/// Where [`system`] has its project, and its working directory.
pub const WORKDIR: &str = "/srv/app";

/// Busybox, with no C library, and a few files to change.
pub fn system() -> Option<TestImage> {
    let files = Layer::new().file("srv/app/main.txt", "the image's\n").file("etc/motd", "hello\n");
    let files = ["opt/tree/a", "opt/tree/deep/b", "opt/other/c"]
        .into_iter()
        .fold(files, |it, path| it.file(path, path));
    let settings = json!({"Env": ["PATH=/bin", "GREETING=from the image", "LANG=C"], "WorkingDir": WORKDIR});
    Some(TestImage::new([busybox()?, files.symlink("link", "srv")], settings))
}

/// execctl, with flags before all others.
pub struct With<'a> {
    pub sandbox: &'a Sandbox,
    flags: Vec<String>,
}

impl<'a> With<'a> {
    pub fn new(sandbox: &'a Sandbox, flags: &str) -> Self {
        Self { sandbox, flags: flags.split_whitespace().map(String::from).collect() }
    }

    pub fn and(&self, more: &str) -> Self {
        Self::new(self.sandbox, &format!("{} {more}", self.flags.join(" ")))
    }
}

impl Execctl for With<'_> {
    fn client(&self) -> Command {
        let mut execctl = self.sandbox.client();
        execctl.args(&self.flags);
        execctl
    }
}

/// Runs a test for each user, on their checkout in [`system`].
pub fn each_checkout(test: impl Fn(&With)) {
    let Some(image) = system() else { return };
    each_user(|sandbox| {
        test(&With::new(sandbox, &format!("--image {}", image.layout(&sandbox.outside, "image"))))
    });
}

/// The same in the workspace `task`, which has the image's own directory.
pub fn each_task(test: impl Fn(&With)) {
    each_checkout(|image| {
        image.ctl("workspace create task").ok();
        test(&With::new(image.sandbox, "-w task"));
    });
}
