//! Which of a cell's processes still have something open in a tree that was taken away.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use execd_policy::CellPath;
use execd_proto::text::{encode_path, show_line, show_path};

/// With their paths cut short, this many sentences fit a packet.
const MAX_PROCESSES: usize = 32;
const MAX_SHOWN: usize = 512;
/// How much of a process's list of mappings is looked at.
const MAX_MAPS: u64 = 16 << 20;

/// One sentence for each process that uses the tree which is now at `now`, and was at `was`.
pub fn describe(now: &CellPath, was: &CellPath) -> Vec<String> {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut sentences: Vec<_> = processes
        .filter_map(|process| {
            let pid: u32 = process.file_name().to_str()?.parse().ok()?;
            let inside =
                used_by(&process.path()).find_map(|it| Some(it.strip_prefix(now).ok()?.to_owned()))?;
            let path: PathBuf = was.join(inside).components().collect();
            let path = encode_path(path.as_os_str().as_encoded_bytes());
            let path = show_path(&path);
            let path = &path[..path.floor_char_boundary(MAX_SHOWN)];
            let name = fs::read(process.path().join("comm")).unwrap_or_default();
            let name = show_line(String::from_utf8_lossy(&name).trim_end());
            Some(format!("Process {pid} ({name}) has {path} open, and can use it until it ends."))
        })
        .take(MAX_PROCESSES + 1)
        .collect();
    if sentences.len() > MAX_PROCESSES {
        sentences[MAX_PROCESSES] = format!("So can more processes than these {MAX_PROCESSES}.");
    }
    sentences
}

/// A process's directory, program, open files and mapped files.
fn used_by(process: &Path) -> impl Iterator<Item = PathBuf> {
    let open = fs::read_dir(process.join("fd")).into_iter().flatten().flatten().map(|fd| fd.path());
    let links = ["cwd", "exe"].map(|name| process.join(name)).into_iter().chain(open);
    let maps = File::open(process.join("maps")).map(|maps| BufReader::new(maps.take(MAX_MAPS)).split(b'\n'));
    let mapped = maps.into_iter().flatten().map_while(Result::ok).filter_map(|line| {
        let start = line.iter().position(|&byte| byte == b'/')?;
        Some(String::from_utf8_lossy(&line[start..]).into_owned().into())
    });
    links.filter_map(|link| fs::read_link(link).ok()).chain(mapped)
}
