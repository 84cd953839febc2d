//! Converts between a file's bytes and UTF-8. The file's byte order mark decides, or else the request. Nothing is
//! guessed.

use std::borrow::Cow;

use encoding_rs::{REPLACEMENT, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use execd_proto::{Code, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    /// Neither the file nor the request names one. The bytes are not converted, and unless they are UTF-8 only ASCII
    /// can be added.
    Unnamed,
    /// Needs no conversion, so invalid bytes in the file are tolerated.
    Utf8,
    /// Any other, with its highest character if it has fewer than the `encoding_rs` encoding that stands in for it.
    Other(&'static encoding_rs::Encoding, char),
}

impl Encoding {
    /// The encoding that a request names, by a label of the WHATWG Encoding Standard.
    pub fn named(label: &str) -> Result<Self> {
        let label = label.to_ascii_lowercase();
        let spellings = [label.clone(), label.replace('_', "-"), label.replace(['-', '_'], "")];
        match spellings.iter().find_map(|it| encoding_rs::Encoding::for_label(it.as_bytes())) {
            None if label.is_empty() => Ok(Self::Unnamed),
            // The standard takes ASCII and Latin-1 for windows-1252, which has more characters than either.
            Some(known) if known == WINDOWS_1252 && !label.contains("1252") => {
                Ok(Self::Other(known, if label.contains("ascii") { '\x7f' } else { '\u{ff}' }))
            }
            Some(known) if known != REPLACEMENT => Ok(known.into()),
            _ => Err(Error::invalid(
                format_args!("no encoding is called {:?}", &label[..label.floor_char_boundary(40)]),
                "Use a label such as utf-8, utf-16le, shift_jis, euc-kr, gbk, latin1 or windows-1252.",
            )),
        }
    }

    /// What a byte order mark at the start of `bytes` says, or else this one.
    pub fn or_marked(self, bytes: &[u8]) -> Self {
        encoding_rs::Encoding::for_bom(bytes).map_or(self, |(marked, _)| marked.into())
    }

    pub fn converts(self) -> bool {
        matches!(self, Self::Other(..))
    }

    pub fn is_utf16(self) -> bool {
        matches!(self, Self::Other(it, _) if it == UTF_16LE || it == UTF_16BE)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Other(_, '\x7f') => "ASCII",
            Self::Other(_, '\u{ff}') => "ISO-8859-1",
            Self::Other(encoding, _) => encoding.name(),
            _ => "UTF-8",
        }
    }

    /// Whether `bytes` are not UTF-8 and no encoding is named, so that their non-ASCII characters cannot be known.
    pub fn is_unknown(self, bytes: &[u8]) -> bool {
        self == Self::Unnamed && !is_utf8_text(bytes)
    }

    /// The text of `bytes`, with its byte order mark.
    pub fn decode(self, bytes: &[u8]) -> Result<Cow<'_, [u8]>> {
        let Self::Other(encoding, last) = self else { return Ok(bytes.into()) };
        match encoding.decode_without_bom_handling_and_without_replacement(bytes) {
            Some(text) if last == char::MAX || text.chars().all(|it| it <= last) => {
                Ok(text.into_owned().into_bytes().into())
            }
            _ => Err(Error::new(
                Code::WrongType,
                format_args!("it is not valid {}", self.name()),
                "Replace it whole with `write`, or name the encoding that it has.",
            )),
        }
    }

    /// Like `decode`, but refuses text that would not encode back to the same bytes. Some encodings have two codes for
    /// one character.
    pub fn decode_to_change(self, bytes: &[u8]) -> Result<Cow<'_, [u8]>> {
        let text = self.decode(bytes)?;
        if !self.converts() || self.is_utf16() || self.encode(text.to_vec()).is_ok_and(|again| again == bytes)
        {
            return Ok(text);
        }
        let message =
            format_args!("writing it as {} again would alter bytes outside the change", self.name());
        Err(Error::new(Code::Unsupported, message, "Change it with a command, or only in its ASCII text."))
    }

    /// The inverse of `decode`.
    pub fn encode(self, text: Vec<u8>) -> Result<Vec<u8>> {
        let Self::Other(encoding, last) = self else { return Ok(text) };
        let text = String::from_utf8(text).map_err(|_| {
            Error::invalid("the text to convert is not UTF-8", "Send the text as UTF-8, or name no encoding.")
        })?;
        // `encoding_rs` decodes UTF-16, but cannot encode it.
        if self.is_utf16() {
            let pair = if encoding == UTF_16LE { u16::to_le_bytes } else { u16::to_be_bytes };
            return Ok(text.encode_utf16().flat_map(pair).collect());
        }
        // For a character that it lacks, an encoder silently writes a look-alike or an HTML entity. Decode again to
        // detect that.
        let bytes = encoding.encode(&text).0;
        let again = encoding.decode_without_bom_handling(&bytes).0;
        let differs = |(ours, theirs): &(char, char)| ours != theirs || *ours > last;
        let Some((lacked, _)) = text.chars().zip(again.chars().chain(['\0'])).find(differs) else {
            return Ok(bytes.into());
        };
        let message = format_args!("{} has no {lacked:?} (U+{:04X})", self.name(), u32::from(lacked));
        Err(Error::invalid(message, "Leave that character out, or write it as an escape."))
    }
}

impl From<&'static encoding_rs::Encoding> for Encoding {
    fn from(encoding: &'static encoding_rs::Encoding) -> Self {
        if encoding == UTF_8 { Self::Utf8 } else { Self::Other(encoding, char::MAX) }
    }
}

/// UTF-16 without a byte order mark can be valid UTF-8, but then has NULs.
pub fn is_utf8_text(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok() && memchr::memchr(0, bytes).is_none()
}

/// The error for a change that would be safe only if the file's encoding were known.
pub fn unknown(harm: &str) -> Error {
    let message = format_args!("it is not in UTF-8 and no encoding is named, so {harm}");
    let next = "Name the file's `encoding` (--encoding), such as shift_jis or latin1; utf-8 takes the text as it is.";
    Error::new(Code::WrongType, message, next)
}

/// The `harm` for [`unknown`] when non-ASCII text would be added.
pub const MIXED: &str = "text beyond ASCII would be put in as UTF-8";
