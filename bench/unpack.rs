//! Unpacking an image, beside `tar`.

use std::process::Command;

use crate::harness::{Execctl, Launch, Sandbox, json, source};
use crate::measure::{Race, Team, row};
use crate::rig::TestImage;
use crate::setup::succeed;

pub fn run() {
    let blobs = source("target/images/debian/blobs/sha256").read_dir().into_iter().flatten().flatten();
    let Some(layer) = blobs.max_by_key(|it| it.metadata().unwrap().len()) else {
        return row("Debian", "skipped: `.ci/run setup` makes its image");
    };
    let sandbox = &Sandbox::new(None);
    let tar = std::fs::read(layer.path()).unwrap();
    let packed = Command::new("gzip").arg("-c").arg(layer.path()).run().stdout;
    let what = format!("Debian: {} MiB, in a gzipped layer of {} MiB", tar.len() >> 20, packed.len() >> 20);
    sandbox.tree.write("layer.tgz", &packed);
    let image =
        TestImage { layers: vec![packed], ..TestImage::new([], json!({})).with_tar(&tar, |_| Vec::new()) };
    let name = image.layout(&sandbox.tree, "image");
    // A named workspace keeps the host running.
    sandbox.ctl("workspace create w .").ok();

    // Each side deletes its files before the disk has them.
    let by_tar = || {
        let mut tar = sandbox.command("tar");
        let time =
            succeed(tar.words("-xzf layer.tgz --exclude=./dev/* -C").arg(sandbox.tree.mkdir("out").root));
        sandbox.tree.sh("rm -rf out");
        time
    };
    let by_pull = || {
        let time = succeed(sandbox.client().args(["image", "pull", &name]));
        sandbox.execctl(&["image", "rm", &name]).ok();
        time
    };
    Race::new(&what, "tar -xzf", by_tar).with(Team::Ours, "execctl image pull", by_pull).run(7);
}
