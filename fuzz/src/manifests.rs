//! The input as the JSON documents of an OCI layout, one on a line, with the index last.
//!
//! No fuzzer finds a digest. `@1` stands for the digest and size of the first line, `@0` for those of an empty layer, and
//! `#0` for that layer's digest alone.

use std::fs::{self, File};

use execd_image::fuzzing::Source;

use crate::scene::Scene;
use crate::store::{check_pull, digest};

pub fn check(input: &[u8]) {
    let scene = Scene::new();
    let layout = scene.root.join("layout");
    fs::create_dir_all(layout.join("blobs/sha256")).unwrap();
    let mut blobs = vec!["\0".repeat(1024)];
    for line in String::from_utf8_lossy(input).lines().take(9) {
        let describe = |line: String, (number, blob): (usize, &String)| {
            let (digest, size) = (digest(blob.as_bytes()), blob.len());
            let fields = format!(r#""mediaType": "a/b", "digest": "{digest}", "size": {size}"#);
            line.replace(&format!("@{number}"), &fields).replace(&format!("#{number}"), &digest)
        };
        blobs.push(blobs.iter().enumerate().fold(line.into(), describe));
    }
    for blob in &blobs {
        fs::write(layout.join("blobs").join(digest(blob.as_bytes()).replace(':', "/")), blob).unwrap();
    }
    fs::write(layout.join("index.json"), blobs.last().unwrap()).unwrap();
    check_pull(&scene, Source::Layout(File::open(layout).unwrap().into(), None));
}
