//! Git's binary hunks: base 85, around zlib, around either the new bytes or a delta from the old ones.

use std::io::Read;

use execd_proto::{Error, Result};

use super::check_size;
use crate::git::format::BASE85;
use crate::text;

#[derive(Debug)]
pub struct Binary<'a> {
    pub delta: bool,
    /// Of the data once inflated.
    pub size: usize,
    /// Lines of base 85.
    pub data: &'a [u8],
}

impl Binary<'_> {
    /// The new bytes. Every size is checked before memory is spent on it.
    pub fn apply(&self, old: &[u8]) -> Result<Vec<u8>> {
        check_size(self.size)?;
        let deflated = base85(self.data).ok_or_else(corrupt)?;
        let mut data = Vec::new();
        let inflated = flate2::bufread::ZlibDecoder::new(&deflated[..])
            .take(self.size as u64 + 1)
            .read_to_end(&mut data);
        if inflated.ok() != Some(self.size) {
            return Err(corrupt());
        }
        if !self.delta {
            return Ok(data);
        }
        let mut delta = &data[..];
        let (old_size, new_size) = varint(&mut delta).zip(varint(&mut delta)).ok_or_else(corrupt)?;
        check_size(new_size)?;
        follow(delta, old, new_size).filter(|_| old_size == old.len()).ok_or_else(corrupt)
    }
}

pub fn corrupt() -> Error {
    let next = "Make it again with `git diff --binary`, and send it unchanged.";
    Error::invalid("the binary hunk is damaged", next)
}

fn base85(lines: &[u8]) -> Option<Vec<u8>> {
    let mut values = [None; 256];
    BASE85.iter().zip(0u32..).for_each(|(&digit, value)| values[usize::from(digit)] = Some(value));
    let mut bytes = Vec::new();
    for line in text::lines(lines) {
        // The first letter counts the line's bytes: `A` is 1 and `z` is 52.
        let (&count, digits) =
            text::content(line).split_first().filter(|(it, _)| it.is_ascii_alphabetic())?;
        let count = values[usize::from(count)]? as usize - 9;
        if digits.len() != count.div_ceil(4) * 5 {
            return None;
        }
        let end = bytes.len() + count;
        for group in digits.chunks(5) {
            let add = |word: u32, &digit| word.checked_mul(85)?.checked_add(values[usize::from(digit)]?);
            bytes.extend(group.iter().try_fold(0, add)?.to_be_bytes());
        }
        bytes.truncate(end);
    }
    Some(bytes)
}

fn varint(bytes: &mut &[u8]) -> Option<usize> {
    let mut value = 0u64;
    for shift in (0..63).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return value.try_into().ok();
        }
    }
    None
}

/// Runs a delta's instructions, each of which inserts its own bytes or copies some of `old`.
fn follow(mut delta: &[u8], old: &[u8], size: usize) -> Option<Vec<u8>> {
    let mut new = Vec::new();
    while let Some(&code) = delta.split_off_first() {
        let piece = match code {
            0 => return None,
            1..0x80 => delta.split_off(..usize::from(code))?,
            _ => {
                // Each low bit says that one byte follows: four of the offset, then three of the length.
                let mut fields = [0; 8];
                for bit in (0..7).filter(|bit| code >> bit & 1 == 1) {
                    fields[bit] = *delta.split_off_first()?;
                }
                let fields = u64::from_le_bytes(fields);
                let (offset, length) = (fields as u32 as usize, (fields >> 32) as usize);
                old.get(offset..)?.get(..if length == 0 { 0x10000 } else { length })?
            }
        };
        if new.len() + piece.len() > size {
            return None;
        }
        new.extend_from_slice(piece);
    }
    (new.len() == size).then_some(new)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delta_stays_within_the_old_bytes_and_its_stated_size() {
        assert_eq!(follow(b"\x91\x01\x02\x01!", b"abcd", 3).unwrap(), b"bc!");
        for (delta, size) in
            [(&b"\x91\x03\x02"[..], 2), (b"\x90\x04\x90\x04", 4), (b"\x05ab", 5), (b"\0", 0), (b"\x01a", 2)]
        {
            assert_eq!(follow(delta, b"abcd", size), None, "{delta:?}");
        }
    }
}
