//! The input as a file's name, as a path that travelled, and as text for a terminal.

use std::os::unix::fs::MetadataExt;
use std::path::Component;

use execd_proto::text::{decode_path, encode_path, quote, show_line, show_path, show_text, unquote};
use execd_tree::{Follow, Root};

use crate::check_refusal;
use crate::scene::Scene;

thread_local! {
    static SCENE: Scene = Scene::new();
}

pub fn check(input: &[u8]) {
    let quoted = quote(input);
    assert!(quoted.bytes().all(|byte| (b' '..=b'~').contains(&byte)));
    assert_eq!(unquote(&[quoted.as_bytes(), input].concat()), Some((input.into(), input)));
    if let Some((name, rest)) = unquote(input) {
        assert!(input.strip_suffix(rest).unwrap().ends_with(b"\"") && name.len() + 2 <= input.len());
    }

    let sent = encode_path(input);
    assert_eq!(decode_path(&sent).unwrap(), input);
    check_travelled(&sent);
    let text = String::from_utf8_lossy(input);
    if text != sent {
        check_travelled(&text);
    }

    for (shown, kept) in [(show_line(&text), "\t"), (show_text(&text), "\t\n")] {
        let is_shown = |c: char| !drives_terminal(c) || kept.contains(c);
        assert!(shown.chars().all(is_shown), "{shown:?}");
        assert_eq!(shown == text, text.chars().all(is_shown));
    }
}

fn drives_terminal(c: char) -> bool {
    matches!(u32::from(c), ..0x20 | 0x7f..0xa0 | 0x202a..=0x202e | 0x2066..=0x2069)
}

fn check_travelled(path: &str) {
    let shown = show_path(path);
    assert!(!shown.contains(drives_terminal), "{shown:?}");
    if let Some(name) = decode_path(path) {
        assert_eq!(decode_path(&shown).unwrap(), name, "{path:?} is shown as another path");
    }
    let resolve = |scene: &Scene| {
        let asked = execd_tree::path::decode(path)?;
        Root::open(&scene.root).unwrap().resolve(&asked, Follow::All).map(|entry| (asked, entry.path))
    };
    SCENE.with(|scene| match resolve(scene) {
        Ok((asked, place)) => {
            assert!(place.components().all(|part| matches!(part, Component::Normal(_))), "{place:?}");
            assert!(!place.ancestors().any(|it| scene.root.join(it).is_symlink()), "{place:?}");
            if let Ok(kernels) = scene.root.join(asked).metadata() {
                assert_eq!(scene.root.join(place).metadata().unwrap().ino(), kernels.ino());
            }
        }
        Err(error) => {
            assert!(!error.message.contains(drives_terminal), "{:?}", error.message);
            check_refusal(error);
        }
    });
}
