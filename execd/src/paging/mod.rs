//! What all answers that come in pages share.

mod shelf;

use execd_proto::{Error, Message};

pub(crate) use self::shelf::{IDLE, Shelf};

/// The most that a message takes as an item of a page, with its tag and length.
pub(crate) fn framed(message: &impl Message) -> usize {
    message.encoded_len() + 4
}

/// A key for a thing that these bytes determine.
pub(crate) fn fingerprint(parts: &[&[u8]]) -> u64 {
    let (mut hasher, mut key) = (blake3::Hasher::new(), [0; 8]);
    for part in parts {
        hasher.update(part);
    }
    hasher.finalize_xof().fill(&mut key);
    u64::from_le_bytes(key)
}

pub(crate) fn bad_cursor() -> Error {
    Error::invalid("the cursor does not belong to this request", "Send it again without a cursor.")
}
