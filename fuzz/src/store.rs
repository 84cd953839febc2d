//! A pull into a store that lies in a [`Scene`], and what must hold after any.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use execd_image::fuzzing::{Source, Store, pull};
use sha2::{Digest, Sha256};

use crate::check_refusal;
use crate::scene::Scene;

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{:x}", Sha256::digest(bytes))
}

pub fn check_pull(scene: &Scene, source: Source) {
    let [layers, trees, scratch] = ["layers", "trees", "scratch"].map(|name| {
        fs::create_dir(scene.root.join(name)).unwrap();
        File::open(scene.root.join(name)).unwrap().into()
    });
    let outside = scene.outside();
    let pulled = pull(source, &Store { layers, trees, scratch }, &drop);
    assert_eq!(scene.outside(), outside);
    match pulled {
        Ok(image) => {
            let tree = scene.root.join("trees").join(&image.id);
            assert!(image.is_sound());
            // A mount on a symlink would land elsewhere.
            for name in ["etc", "var", "var/tmp", "tmp", "root", "proc", "sys", "dev", ".execd"] {
                assert!(tree.join(name).symlink_metadata().unwrap().is_dir(), "{name}");
            }
            check_tree(&tree);
        }
        Err(error) => {
            check_refusal(error);
            assert_eq!(scene.root.join("trees").read_dir().unwrap().count(), 0);
        }
    }
}

fn check_tree(dir: &Path) {
    for entry in dir.read_dir().unwrap().map(Result::unwrap) {
        let meta = entry.metadata().unwrap();
        assert!(meta.is_dir() || meta.is_symlink() || meta.is_file() && meta.nlink() > 1);
        assert!(meta.mode() & 0o6400 == 0o400);
        if meta.is_dir() && entry.path().as_os_str().len() < 2048 {
            check_tree(&entry.path());
        }
    }
}
