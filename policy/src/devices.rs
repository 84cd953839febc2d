//! The devices that a policy names, as the nodes that the owner can use.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use execd_proto::{Code, Error, Result, Retry};
use rustix::fs::{Access, AtFlags, CWD};

use crate::resolve::{distrust_links, unreachable};
use crate::{HostPath, MAX_PATHS, Resolved};

/// The name that stands for every graphics card.
pub const GPU: &str = "gpu";
/// How their names in /dev start: DRM's, AMD's for compute, NVIDIA's, and WSL's.
const GPU_NAMES: [&str; 4] = ["dri", "kfd", "nvidia", "dxg"];
/// A cell has its own of these.
const PRIVATE: [&str; 3] = ["/dev/pts", "/dev/ptmx", "/dev/shm"];

/// `shown` are the trees that the cell shows, where no device can be used.
pub fn resolve(names: &[String], shown: &[&HostPath]) -> Result<Vec<HostPath>> {
    let mut nodes = Vec::new();
    for name in names {
        let found = if name == GPU { gpus("/dev".as_ref()) } else { named(&HostPath::parse(name)?, shown) };
        nodes.extend(found?);
    }
    nodes.sort();
    nodes.dedup();
    if nodes.len() > MAX_PATHS {
        let message = format_args!("a policy can name {MAX_PATHS} devices");
        let next = "Name only the devices that are needed, one by one.";
        return Err(Error::new(Code::TooLarge, message, next));
    }
    Ok(nodes.into_iter().map(HostPath::from).collect())
}

fn gpus(dev: &Path) -> Result<Vec<PathBuf>> {
    let is_gpu = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        GPU_NAMES.iter().any(|start| name.starts_with(start))
    };
    let found: Vec<_> = children(dev).filter(is_gpu).flat_map(|path| usable_in(&path)).collect();
    if found.is_empty() {
        let next = "Load its driver and join the group that owns its nodes in /dev, or leave `gpu` out.";
        return Err(Error::new(Code::NotFound, "this machine has no GPU that your user can use", next));
    }
    Ok(found)
}

fn named(given: &HostPath, shown: &[&HostPath]) -> Result<Vec<PathBuf>> {
    let resolved = Resolved::of(given).map_err(|error| unreachable(given, error))?;
    distrust_links(&resolved, shown.iter().copied())?;
    let real = &resolved.real;
    let refuse = |code, why: &str, next| {
        Err(Error::new(code, format_args!("{given} {why}"), next).with_retry(Retry::AfterChange))
    };
    if PRIVATE.iter().any(|own| real.starts_with(own) || Path::new(own).starts_with(real)) {
        return refuse(Code::Denied, "would open the walls of the cell", "Name one device, and no terminal.");
    }
    if shown.iter().any(|tree| real.starts_with(tree)) {
        let next = "Name the device's node in /dev.";
        return refuse(Code::Denied, "is in a directory that commands see", next);
    }
    // A block device is a whole disk, with all that the policy leaves out.
    if !real.is_dir() && !is_character_device(real) {
        let next = "Name a character device or `gpu`; `allow_read` and `allow_write` show files.";
        return refuse(Code::WrongType, "is not a character device", next);
    }
    match usable_in(real) {
        none if none.is_empty() => {
            let next = "Join the group that owns the device, or leave it out of the policy.";
            refuse(Code::Denied, "is no device that your user can read and write, and holds none", next)
        }
        found => Ok(found),
    }
}

/// The device at a path, or those right in it, that the caller can read and write.
fn usable_in(path: &Path) -> Vec<PathBuf> {
    let is_usable = |node: &PathBuf| {
        is_character_device(node)
            && rustix::fs::accessat(CWD, node, Access::READ_OK | Access::WRITE_OK, AtFlags::EACCESS).is_ok()
    };
    children(path).chain([path.into()]).filter(is_usable).take(MAX_PATHS + 1).collect()
}

fn children(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

fn is_character_device(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.file_type().is_char_device())
}

#[cfg(test)]
mod tests {
    use rustix::fs::{FileType, Mode, mknodat};

    use super::*;

    #[test]
    fn gpu_names_the_nodes_of_graphics_cards_and_no_other() {
        let dev = tempfile::tempdir().unwrap();
        assert!(gpus(dev.path()).unwrap_err().is(Code::NotFound));
        std::fs::create_dir(dev.path().join("dri")).unwrap();
        std::fs::write(dev.path().join("nvidia.txt"), "").unwrap();
        for name in ["dri/renderD128", "kvm", "nvidia0", "nvidiactl"] {
            // Anyone may make the device numbered 0.
            mknodat(CWD, dev.path().join(name), FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, 0)
                .unwrap();
        }
        let mut found = gpus(dev.path()).unwrap();
        found.sort();
        assert_eq!(found, ["dri/renderD128", "nvidia0", "nvidiactl"].map(|name| dev.path().join(name)));
    }
}
