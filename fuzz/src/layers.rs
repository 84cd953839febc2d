//! The input as the layers of an image, with an empty line between them, which is pulled from a Docker archive.
//!
//! No fuzzer finds a checksum, so each line stands for a member: tar's type flag, a path, and a link's target or the
//! content. Every mode is 07777.

use std::io::Seek;

use execd_image::fuzzing::Source;
use serde_json::json;
use tar::{Builder, EntryType, Header};

use crate::scene::Scene;
use crate::store::{check_pull, digest};
use crate::{cut, lines};

/// How far the tree lies beneath the top of the scene.
const DEPTH: usize = 3;

pub fn check(input: &[u8]) {
    if memchr::memmem::find_iter(input, b"..").count() > DEPTH {
        return;
    }
    let scene = Scene::new();
    let lines = Vec::from_iter(lines(input));
    let layers = Vec::from_iter(lines.split(|it| it.is_empty()).take(4).map(|it| layer(it, &scene)));
    let names = Vec::from_iter(layers.iter().map(|it| digest(it)));
    let config = json!({"rootfs": {"diff_ids": names}}).to_string().into_bytes();
    let manifest = json!([{"Config": "config", "Layers": names}]).to_string().into_bytes();

    let mut archive = Builder::new(tempfile::tempfile().unwrap());
    let members = names.iter().map(String::as_str).zip(&layers);
    for (name, content) in members.chain([("config", &config), ("manifest.json", &manifest)]) {
        append(&mut archive, b'0', name.as_bytes(), content);
    }
    let mut file = archive.into_inner().unwrap();
    file.rewind().unwrap();
    check_pull(&scene, Source::Archive(file));
}

fn layer(lines: &[&[u8]], scene: &Scene) -> Vec<u8> {
    // So that not even a broken pull would reach beyond the scene, `/` is the canary's directory.
    let aimed = |path: &[u8]| match path {
        [b'/', ..] => [scene.canary().parent().unwrap().as_os_str().as_encoded_bytes(), path].concat(),
        _ => path.into(),
    };
    let mut layer = Builder::new(Vec::new());
    for (flag, rest) in lines.iter().filter_map(|it| it.split_first()) {
        let (path, more) = cut(rest, b" ");
        let more = if *flag == b'x' { [more, b"\n"].concat() } else { aimed(more) };
        append(&mut layer, *flag, &aimed(path), &more);
    }
    layer.into_inner().unwrap()
}

/// It fills the header in itself, since the library refuses to write a path that climbs.
fn append(archive: &mut Builder<impl std::io::Write>, flag: u8, path: &[u8], more: &[u8]) {
    let (target, content) = if matches!(flag, b'1' | b'2') { (more, &[][..]) } else { (&[][..], more) };
    let mut header = Header::new_gnu();
    header.as_old_mut().name.iter_mut().zip(path).for_each(|(to, from)| *to = *from);
    header.as_old_mut().linkname.iter_mut().zip(target).for_each(|(to, from)| *to = *from);
    header.set_entry_type(EntryType::new(flag));
    header.set_mode(0o7777);
    header.set_size(content.len() as u64);
    header.set_cksum();
    archive.append(&header, content).unwrap();
}
