//! The input as a description of a journal, which is then recovered from.
//!
//! No fuzzer finds a checksum or an inode number, so each line stands for a record: its state, its kind, and
//! the words of its body. A word is a field's tag, a sign, and a value:
//!
//! | `1=f` | `1#f` | `1%text` | `1:7` | `1{` … `}` |
//! | --- | --- | --- | --- | --- |
//! | bytes | a path's inode | a hash | a number | a message |
//!
//! Any other word is itself, as is all that follows an empty line.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;

use execd_tree::{Journal, Root};
use prost::encoding::{bytes, uint64};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::cut;
use crate::scene::Scene;

const MAGIC: &[u8] = b"execd journal 2\n";
const MAX_DEPTH: usize = 8;

/// The only paths that keep their slashes, so that not even a broken recovery could reach beyond the scene.
const PATHS: [&str; 10] =
    ["d/f", "d/", "d/..", "e/f", "in/f", "out/f", "out/", "../out", "../out/f", "d/up/../out/f"];

pub fn check(input: &[u8]) {
    let scene = Scene::new();
    let (lines, junk) = cut(input, b"\n\n");
    let (mut log, mut heads, mut last) = (MAGIC.to_vec(), Vec::new(), MAGIC.len());
    for line in lines.split(|&byte| byte == b'\n') {
        let [state, kind, words @ ..] = line else { continue };
        let body = message(&mut words.split(|&byte| byte == b' '), &scene, 0);
        let (length, hash) = ((body.len() as u32).to_le_bytes(), blake3::hash(&body));
        last = log.len();
        log.extend([&[*state, *kind][..], &length, &hash.as_bytes()[..8], &body].concat());
        heads.push([*state, *kind]);
    }
    let mut whole = log.len();
    match junk {
        // The last record is torn.
        [b'-', lost] if whole > last => {
            log.truncate(whole - 1 - usize::from(*lost) % (whole - last));
            whole = last;
            heads.pop();
        }
        _ => log.extend(without_slashes(junk)),
    }

    let mut file = File::from(memfd_create("journal", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(&log).unwrap();
    let root = Root::open(&scene.root).unwrap();
    let mut start = || {
        file.rewind().unwrap();
        let (_, receipts) = Journal::open(file.try_clone().unwrap().into(), &root).ok()?;
        let mut left = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut left)).unwrap();
        Some((receipts, left))
    };
    let outside = scene.outside();
    let first = start();
    assert_eq!(scene.outside(), outside);
    let Some((receipts, left)) = &first else { return };

    // Junk can hold a whole record, as the fuzzer learns from comparisons.
    assert!(left.len() == whole || left.len() > whole && junk.len() > 2);
    if left.len() > whole {
        return;
    }
    let changed: Vec<_> = left.iter().zip(&log).filter(|(now, before)| now != before).collect();
    assert!(changed.len() <= 2, "more has changed than the states of one commit");
    assert!(receipts.len() <= heads.iter().filter(|[_, kind]| *kind == b'R').count());
    // If execd could have written it, the next start finds the same and has nothing left to do.
    let unfinished = heads.iter().position(|head| head == b"oN").map_or(&[][..], |at| &heads[at + 1..]);
    if b"SR".starts_with(&unfinished.iter().map(|[_, kind]| *kind).collect::<Vec<_>>()) {
        assert_eq!(start(), first);
    }
}

fn message<'a>(words: &mut impl Iterator<Item = &'a [u8]>, scene: &Scene, depth: usize) -> Vec<u8> {
    let mut body = Vec::new();
    while let Some(word) = words.next().filter(|word| word != b"}") {
        let [tag @ b'1'..=b'9', sign, value @ ..] = word else {
            body.extend(without_slashes(word));
            continue;
        };
        let tag = u32::from(tag - b'0');
        let path = match value {
            b"canary" => scene.canary().into_os_string().into_vec(),
            _ if PATHS.iter().any(|path| path.as_bytes() == value) => value.into(),
            _ => without_slashes(value).collect(),
        };
        match sign {
            b'{' if depth < MAX_DEPTH => bytes::encode(tag, &message(words, scene, depth + 1), &mut body),
            b'%' => bytes::encode(tag, &blake3::hash(value).as_bytes().to_vec(), &mut body),
            b'#' => {
                let meta = scene.root.join(std::ffi::OsString::from_vec(path)).symlink_metadata();
                uint64::encode(tag, &meta.map_or(0, |meta| meta.ino()), &mut body);
            }
            b':' => {
                let number: i64 = String::from_utf8_lossy(value).parse().unwrap_or_default();
                uint64::encode(tag, &(number as u64), &mut body);
            }
            _ => bytes::encode(tag, &path, &mut body),
        }
    }
    body
}

fn without_slashes(bytes: &[u8]) -> impl Iterator<Item = u8> {
    bytes.iter().copied().filter(|&byte| byte != b'/')
}
