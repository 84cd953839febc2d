//! Text as it is on disk: bytes in any encoding, in lines that end with LF, CRLF or nothing.

pub(crate) mod encoding;
mod rewrite;

pub(crate) use self::rewrite::rewrite;

/// The largest file that is patched, edited or converted, before and after.
pub(crate) const MAX_TEXT: u64 = 128 << 20;

/// The byte order mark in UTF-8. A decoded UTF-16 file starts with it too.
pub const BOM: &[u8] = b"\xef\xbb\xbf";

/// Each line with its ending.
pub fn lines(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = memchr::memchr(b'\n', text).map_or(text.len(), |at| at + 1);
        text.split_off(..length).filter(|line| !line.is_empty())
    })
}

pub fn count_newlines(text: &[u8]) -> usize {
    memchr::memchr_iter(b'\n', text).count()
}

/// How a line, or the last line of a text, ends.
pub fn ending(line: &[u8]) -> Option<&'static [u8]> {
    [&b"\r\n"[..], b"\n"].into_iter().find(|ending| line.ends_with(ending))
}

/// Whether lines end with CR alone, as on the classic Mac OS.
pub fn has_cr_endings(text: &[u8]) -> bool {
    memchr::memchr(b'\n', text).is_none() && memchr::memchr(b'\r', text).is_some()
}

pub fn swap(text: &[u8], from: u8, to: u8) -> Vec<u8> {
    text.iter().map(|&byte| if byte == from { to } else { byte }).collect()
}

/// A line less its ending.
pub fn content(line: &[u8]) -> &[u8] {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    line.strip_suffix(b"\r").unwrap_or(line)
}

pub fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix(BOM).unwrap_or(text)
}

/// A line without its BOM and surrounding space.
pub fn trimmed(line: &[u8]) -> &[u8] {
    without_bom(line).trim_ascii()
}

/// Enough of a line to quote in a message, including the byte at `focus`.
pub fn excerpt(line: &[u8], focus: usize) -> String {
    const WIDTH: usize = 200;
    let line = content(line);
    let boundary = |at: usize| (at..line.len()).take(4).find(|&at| line[at] & 0xc0 != 0x80).unwrap_or(at);
    let start = if focus < WIDTH { 0 } else { boundary(focus.min(line.len()).saturating_sub(WIDTH / 2)) };
    let end = boundary(line.len().min(start + WIDTH));
    let mut shown = String::from(if start > 0 { "…" } else { "" });
    for chunk in line[start..end].utf8_chunks() {
        shown += chunk.valid();
        shown += &chunk.invalid().escape_ascii().to_string();
    }
    shown + if end < line.len() { "…" } else { "" }
}
