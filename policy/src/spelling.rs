//! How people write a policy's values, in a file or after a flag. Each error says what to write instead.

use std::ffi::OsStr;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::{Path, PathBuf};

use execd_proto::path::to_wire;

use crate::devices;

/// A value, or a sentence that says how to write one.
pub type Spelled<T> = Result<T, &'static str>;

/// Bytes, from a size such as `512M`, `1.5G` or `2 GiB`. Every unit is a power of 1024.
pub fn size(given: &str) -> Spelled<u64> {
    let upper = given.trim().to_ascii_uppercase();
    let (number, unit) = upper.split_at(upper.find(char::is_alphabetic).unwrap_or(upper.len()));
    let unit = unit.strip_suffix('B').unwrap_or(unit);
    let unit = unit.strip_suffix('I').filter(|rest| !rest.is_empty()).unwrap_or(unit);
    let power = ["", "K", "M", "G", "T"].iter().position(|known| *known == unit);
    let number = number.trim_end().parse::<f64>().ok().filter(|it| !unit.is_empty() || it.fract() == 0.0);
    let bytes = number.zip(power).map(|(number, power)| number * (1u64 << (10 * power)) as f64);
    let bytes = bytes.filter(|bytes| (1.0..i64::MAX as f64).contains(bytes));
    bytes.map(|bytes| bytes as u64).ok_or("Give a size such as \"512M\" or \"2G\".")
}

/// A size as [`size`] reads it, in the largest unit that loses nothing.
pub fn show_size(bytes: u64) -> String {
    let power = (bytes.trailing_zeros() / 10).min(4);
    format!("{}{}", bytes >> (10 * power), ["", "K", "M", "G", "T"][power as usize])
}

/// Thousandths of a processor, from a number of processors.
pub fn cpus(given: &str) -> Spelled<u32> {
    let cpus = given.parse::<f64>().ok().filter(|cpus| (0.01..=4096.0).contains(cpus));
    cpus.map(|cpus| (cpus * 1000.0).round() as u32).ok_or("Give a number from 0.01 to 4096.")
}

/// A number of processes.
pub fn count(given: &str) -> Spelled<u32> {
    given.parse().map(NonZeroU32::get).or(Err("Give a whole number above 0, such as 512."))
}

/// A TCP port.
pub fn port(given: &str) -> Spelled<u32> {
    given.parse().map(|port: NonZeroU16| port.get().into()).or(Err("Give a port from 1 to 65535."))
}

/// A path on the machine as it travels. A relative one starts at `base`, and `~` is this user's home.
pub fn path(given: &OsStr, base: &Path) -> Spelled<String> {
    let path = std::path::absolute(base.join(expand(given)?)).or(Err("Give the full path."))?;
    Ok(to_wire(path.components().collect::<PathBuf>()))
}

/// A device's path, or `gpu`.
pub fn device(given: &OsStr, base: &Path) -> Spelled<String> {
    if given.eq_ignore_ascii_case(devices::GPU) { Ok(devices::GPU.into()) } else { path(given, base) }
}

/// A path in the workspace as it travels. A relative one stays so.
pub fn inner_path(given: &OsStr) -> Spelled<String> {
    expand(given).map(to_wire)
}

/// A glob. Only `~/` is the home here, since `~*` is a fair glob for backups.
pub fn glob(given: &OsStr) -> Spelled<String> {
    let from_home = given.is_empty() || Path::new(given).starts_with("~");
    let glob = if from_home { expand(given)?.into_os_string() } else { given.into() };
    glob.into_string().or(Err("Write `*` for the bytes that are not UTF-8."))
}

/// A path in a file that is read for another machine. `~` is left for that one to expand.
pub fn far_path(given: &str) -> Spelled<String> {
    let is_rooted = given.starts_with('/') || Path::new(given).starts_with("~");
    is_rooted
        .then(|| given.into())
        .ok_or("Give its full path on the other machine, or one that starts with `~/`.")
}

/// Refuses `~` in a glob or a path in another machine's workspace, where it would stand for this one's home.
pub fn far_inner(given: &OsStr) -> Spelled<&OsStr> {
    let from_home = Path::new(given).starts_with("~");
    (!from_home).then_some(given).ok_or("Write it relative to the workspace on the other machine.")
}

fn expand(given: &OsStr) -> Spelled<PathBuf> {
    match Path::new(given).strip_prefix("~") {
        Ok(rest) => {
            std::env::home_dir().map(|home| home.join(rest)).ok_or("Set HOME, or give the full path.")
        }
        Err(_) if given.is_empty() => Err("Give a path, or leave this one out."),
        Err(_) if given.as_encoded_bytes().starts_with(b"~") => {
            Err("Give the full path of another user's home, or `./` before a name that starts with `~`.")
        }
        Err(_) => Ok(given.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for given in ["1536M", "1.5G", "1.5g", "1.5 GiB", "1536MB", "1536Mi", "1610612736"] {
            assert_eq!(size(given).map(show_size).as_deref(), Ok("1536M"), "{given}");
        }
        for given in ["", "G", "0", "-1G", "1.5", "1,5G", "2X", "1e3", "NaN", "inf", "2iB", "99999999T"] {
            assert!(size(given).is_err(), "{given}");
        }
    }
}
