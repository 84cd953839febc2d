//! The input's first line as a secret's value, and the rest as what its server sends: a body, and a WebSocket's frames.

use base64::prelude::{BASE64_STANDARD, Engine};
use execd_net::Secret;
use execd_net::fuzzing::{Frames, echoes};
use execd_policy::net::secret::MIN_VALUE;

use crate::{cut, holds};

/// No value can be part of it.
const PLACEHOLDER: &str = "\u{1}\u{2}";
const FINAL: u8 = 0x80;
const CONTROL: u8 = 0x08;

pub fn check(input: &[u8]) {
    let (value, sent) = cut(input, b"\n");
    if value.len() < MIN_VALUE || !value.iter().all(|it| (b' '..=b'~').contains(it)) {
        return;
    }
    let value = String::from_utf8_lossy(value).into_owned();
    let encoded = |before: &str| BASE64_STANDARD.encode(format!("{before}{value}"));
    let forms = [value.clone(), value.to_uppercase(), encoded(""), encoded(":"), encoded("u:")];
    let is_clean = |text: &[u8]| forms.iter().all(|it| !holds(text, it));
    let replacer = echoes(&[Secret { placeholder: PLACEHOLDER.into(), value, is_sent: true }], Vec::new());
    let size = 1 + usize::from(sent.last().copied().unwrap_or(0));

    let (head, tail) = sent.split_at(sent.len() / 2);
    let body = [head, forms[sent.len() % forms.len()].as_bytes(), tail].concat();
    let (whole, mut streamed) = (replacer.whole(&body), replacer.clone());
    assert!(is_clean(&whole) && holds(&whole, PLACEHOLDER));
    let mut parts = Vec::from_iter(body.chunks(size).flat_map(|it| streamed.feed(it.to_vec().into(), false)));
    parts.extend(streamed.feed(Default::default(), true));
    assert_eq!(parts, whole);

    let (mut frames, mut passed) = (Frames::new(replacer.clone()), Vec::new());
    let fed = sent.chunks(size).try_for_each(|it| frames.feed(it).map(|ready| passed.extend(ready)));
    let ((messages, unfinished), (sent_messages, _)) = (read(&passed), read(sent));
    assert!(messages.iter().all(|it| is_clean(it)) && is_clean(&unfinished));
    if fed.is_ok() {
        assert_eq!(Frames::new(replacer.clone()).feed(sent).unwrap(), passed);
        assert_eq!(messages, Vec::from_iter(sent_messages.iter().map(|it| replacer.whole(it))));
    }
}

/// The messages that a client puts together, and what it has of the next.
fn read(mut frames: &[u8]) -> (Vec<Vec<u8>>, Vec<u8>) {
    let mut next = || {
        let &[first, second] = frames.split_off(..2)? else { return None };
        let wide = frames.split_off(..[0, 2, 8][usize::from(second.clamp(125, 127) - 125)])?;
        let length = wide.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte));
        Some((first, frames.split_off(..if wide.is_empty() { second.into() } else { length })?))
    };
    let (mut messages, mut unfinished) = (Vec::new(), Vec::new());
    while let Some((first, payload)) = next() {
        if first & CONTROL != 0 {
            messages.push(payload.into());
            continue;
        }
        unfinished.extend(payload);
        if first & FINAL != 0 {
            messages.push(std::mem::take(&mut unfinished));
        }
    }
    (messages, unfinished)
}
