//! Undoes what saving or pasting did to a patch.

use std::borrow::Cow;

use execd_proto::tolerance::Kind;
use execd_proto::{Error, Result};

use super::{envelope, first_header, indent_of, opens_patch};
use crate::edit::report::Notes;
use crate::text::encoding::Encoding;
use crate::text::{self, BOM};

/// The patch without UTF-16, a BOM, CRLF or indentation.
pub fn unwrap<'a>(patch: &'a [u8], notes: &mut Notes) -> Result<Cow<'a, [u8]>> {
    let encoding = Encoding::Unnamed.or_marked(patch);
    let broken = |_| Error::invalid("the patch is not valid UTF-16", "Save it as UTF-8 and send it again.");
    let mut patch = encoding.decode(patch).map_err(broken)?;
    if encoding.converts() {
        notes.add(Kind::PatchEncoding, "the patch is in UTF-16");
    } else if patch.starts_with(BOM) {
        notes.add(Kind::PatchEncoding, "the patch starts with a byte order mark");
    }
    if patch.starts_with(BOM) {
        patch.to_mut().drain(..BOM.len());
    }
    if text::has_cr_endings(&patch) {
        notes.add(Kind::PatchEncoding, "the patch was saved with CR line endings");
        patch = text::swap(&patch, b'\r', b'\n').into();
    }

    // No tool ends a header with CR or indents it, so the first one shows what happened to every line.
    let header = first_header(&patch)
        .or_else(|| text::lines(&patch).find(|line| opens_patch(line.trim_ascii_start())))
        .unwrap_or_default();
    let header_indent = indent_of(header);
    let is_envelope = envelope::opens(header.trim_ascii_start());
    let indent = if is_envelope { envelope::indent(&patch, header) } else { header_indent };
    let is_indented = !header_indent.is_empty() || !indent.is_empty();
    let crlf = header.ends_with(b"\r\n");
    if crlf {
        notes.add(Kind::PatchEncoding, "the patch was saved with CRLF line endings");
    }
    if is_indented {
        notes.add(Kind::Wrapping, "the patch is indented");
    }
    if !crlf && !is_indented {
        return Ok(patch);
    }
    let (mut plain, mut header) = (Vec::with_capacity(patch.len()), Some(header));
    for line in text::lines(&patch) {
        let is_header = header.take_if(|header| *header == line).is_some();
        let line = line.strip_prefix(if is_header { header_indent } else { indent }).unwrap_or(line);
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        plain.extend_from_slice(line.strip_suffix(b"\r").filter(|_| crlf).unwrap_or(line));
        plain.push(b'\n');
    }
    Ok(plain.into())
}
