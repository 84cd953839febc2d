//! The input as the records of a branch's stream. No fuzzer finds a checksum, so it is added here.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use execd::committer::check_stream;
use execd_proto::Result;
use execd_tree::Root;
use execd_tree::snapshot::Store;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::check_refusal;

pub fn check(input: &[u8]) {
    let dir = tempfile::tempdir().unwrap();
    let mut stream = [b"execd branch 1\n", input].concat();
    stream.extend(blake3::hash(&stream).as_bytes());

    let mut damaged = stream.clone();
    damaged[input.iter().map(|&byte| usize::from(byte)).sum::<usize>() % stream.len()] ^= 1;
    check_refusal(read(&damaged, dir.path()).unwrap_err());
    assert_eq!(dir.path().read_dir().unwrap().count(), 0, "something was kept of a damaged stream");

    match read(&stream, dir.path()) {
        Ok(paths) => paths.iter().for_each(|path| {
            assert!(path.components().all(|it| matches!(it, Component::Normal(_))), "{path:?}");
            assert_eq!(path.components().collect::<PathBuf>().as_os_str(), path.as_os_str());
            assert!(path.file_name().is_some() && !path.as_os_str().as_encoded_bytes().contains(&0));
        }),
        Err(error) => check_refusal(error),
    }
    assert!(dir.path().read_dir().unwrap().all(|it| it.unwrap().file_name() == "contents"));
    for kept in dir.path().join("contents").read_dir().into_iter().flatten() {
        let kept = kept.unwrap().metadata().unwrap();
        assert!(kept.is_file() && kept.blocks() * 512 <= input.len() as u64 + 2 * kept.blksize());
    }
}

fn read(stream: &[u8], dir: &Path) -> Result<Vec<PathBuf>> {
    let mut file = File::from(memfd_create("stream", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(stream).unwrap();
    let checksum = &stream[stream.len() - blake3::OUT_LEN..];
    check_stream(&file, checksum, &Store::new(Root::open(dir).unwrap().into()))
}
