//! Replacing all of a file's text, and keeping its encoding, byte order mark and line endings.

use execd_proto::Result;

use super::BOM;
use super::encoding::{self, Encoding};
use crate::text;

/// The bytes of a file that holds the text `new` in place of `old`. An encoding that is `named` is the result's.
pub fn rewrite(old: &[u8], new: &[u8], named: Encoding) -> Result<Vec<u8>> {
    let marked = Encoding::Unnamed.or_marked(old);
    let encoding = if named == Encoding::Unnamed { marked } else { named };
    if encoding.is_unknown(old) && !new.is_ascii() {
        return Err(encoding::unknown(encoding::MIXED));
    }
    // A new UTF-16 file gets a BOM, since its encoding could not be detected without one.
    let wants_bom = (marked != Encoding::Unnamed && marked == encoding)
        || (encoding.is_utf16() && (old.is_empty() || marked != Encoding::Unnamed));
    let mut text = Vec::from(if wants_bom && !new.starts_with(BOM) { BOM } else { b"" });

    let ending = usual_ending(&encoding.or_marked(old).decode(old).unwrap_or(old.into()));
    for line in text::lines(new) {
        match text::ending(line) {
            Some(b"\n") => text.extend([&line[..line.len() - 1], ending].into_iter().flatten()),
            _ => text.extend_from_slice(line),
        }
    }
    encoding.encode(text)
}

/// How most lines end.
fn usual_ending(text: &[u8]) -> &'static [u8] {
    let crlf = memchr::memmem::find_iter(text, b"\r\n").count();
    match () {
        _ if 2 * crlf > text::count_newlines(text) => b"\r\n",
        _ if text::has_cr_endings(text) => b"\r",
        _ => b"\n",
    }
}
