//! The input as a unified diff and a file, and as two files to make a diff of.

use std::io::Write;

use execd::fuzzing::BOM;
use execd_proto::text::quote;
use flate2::{Compression, write::ZlibEncoder};
use sha1::{Digest, Sha1};

use crate::patch::{diff, parts, run};

pub fn check(input: &[u8]) {
    match parts(input) {
        ([b'<', new @ ..], old) => check_round_trip(b"f", old, new),
        ([b'L', new @ ..], old) => {
            assert_eq!(run(&binary("literal", new), old), Some(("f".into(), new.into())))
        }
        ([b'D', delta @ ..], old) => drop(run(&binary("delta", delta), old)),
        (patch, old) => {
            if let Some((path, new)) = run(patch, old) {
                check_round_trip(&path, old, &new);
            }
        }
    }
}

/// A true diff gives just the new file. Without git's ids it may instead be taken for one already applied.
fn check_round_trip(path: &[u8], old: &[u8], new: &[u8]) {
    let is_plain = path.split(|&byte| byte == b'/').all(|part| !matches!(part, b"" | b"."));
    let path = if is_plain { path } else { b"f" };
    let Some(diff) = diff(path, old, new) else { return };
    let expected = (path.to_vec(), new.to_vec());
    assert!(run(diff.as_bytes(), old).is_none_or(|made| made == expected), "{diff:?}");

    // A file that was saved in another style keeps it.
    if old.contains(&b'\n') && [old, new].iter().all(|text| !text.contains(&b'\r') && !text.starts_with(BOM))
    {
        let with_crlf =
            |text: &[u8]| text.split(|&byte| byte == b'\n').collect::<Vec<_>>().join(&b"\r\n"[..]);
        for [old, new] in [[old, new].map(with_crlf), [old, new].map(|text| [BOM, text].concat())] {
            assert!(run(diff.as_bytes(), &old).is_none_or(|(_, made)| made == new), "{diff:?}");
        }
    }

    let [a, b] = [b"a/", b"b/"].map(|mark| quote(&[mark, path].concat()));
    let diff = format!("diff --git {a} {b}\nindex {}..{} 100644\n{diff}", blob_id(old), blob_id(new));
    assert!(run(diff.as_bytes(), old) == Some(expected), "{diff:?}");
}

fn blob_id(bytes: &[u8]) -> String {
    format!("{:x}", Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()))
}

/// Wraps data as git does, since no fuzzer finds zlib's checksum.
fn binary(kind: &str, data: &[u8]) -> Vec<u8> {
    const DIGITS: &[u8] =
        b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
    let mut zlib = ZlibEncoder::new(Vec::new(), Compression::none());
    zlib.write_all(data).unwrap();
    let mut patch = format!("diff --git a/f b/f\nGIT binary patch\n{kind} {}\n", data.len()).into_bytes();
    for line in zlib.finish().unwrap().chunks(52) {
        patch.push(DIGITS[9 + line.len()]);
        for group in line.chunks(4) {
            let word = u32::from_be_bytes(std::array::from_fn(|at| *group.get(at).unwrap_or(&0)));
            patch.extend((0..5).rev().map(|place| DIGITS[(word / 85u32.pow(place) % 85) as usize]));
        }
        patch.push(b'\n');
    }
    patch
}
