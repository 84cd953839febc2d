//! The values that flags take.

use std::time::Duration;

use execd_proto::TerminalSize;
use nix::sys::signal::Signal;

/// Seconds, as milliseconds. They are rounded up, since 0 can mean no limit.
pub fn seconds(text: &str) -> Result<u64, &'static str> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let milliseconds = time.and_then(|time| time.as_nanos().div_ceil(1_000_000).try_into().ok());
    milliseconds.ok_or("expected a number of seconds, such as 30 or 0.5")
}

pub fn variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

pub fn size(text: &str) -> Result<TerminalSize, &'static str> {
    let size = |(columns, rows): (&str, &str)| {
        Some(TerminalSize { columns: columns.parse().ok()?, rows: rows.parse().ok()? })
    };
    text.split_once('x').and_then(size).ok_or("expected COLUMNSxROWS, such as 120x40")
}

pub fn signal(text: &str) -> Result<u32, &'static str> {
    let name = text.to_ascii_uppercase();
    let named = format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name)).parse::<Signal>();
    let number = named.map(|signal| signal as u32).ok().or(text.parse().ok());
    number.ok_or("expected a signal's number or name, such as 2 or INT")
}
