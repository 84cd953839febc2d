//! The input as one packet, and as a stream of them.

use std::io::ErrorKind;

use execd_proto::{Digest, MAX_FRAME, MAX_ID, Message, Packet, Reply, Request, stream};
use futures_util::FutureExt;
use tokio::io::AsyncReadExt;

use crate::{check_refusal, cut};

pub fn check(input: &[u8]) {
    // Inputs are short, so a mark stands for enough filling to reach the limit.
    let stretched = match cut(input, b"<fill>") {
        (head, [filling, tail @ ..]) => [head, &vec![*filling; MAX_FRAME - 16], tail].concat(),
        _ => input.into(),
    };
    check_packet(&stretched);
    check_stream(&stretched);
}

fn accept(bytes: &[u8], truncated: bool) -> Result<Request, Box<Reply>> {
    let packet = Packet { bytes: bytes.to_vec().into(), truncated };
    let (request, action) = Request::accept(&packet, execd::has_feature)?;
    Ok(Request { action: Some(action), ..request })
}

fn check_packet(bytes: &[u8]) {
    let request = match accept(&bytes[..bytes.len().min(MAX_FRAME)], bytes.len() > MAX_FRAME) {
        Ok(request) => request,
        Err(refusal) => {
            assert!(refusal.id.len() <= MAX_ID);
            // A caller can tell which request was refused.
            if let Ok(sent) = Request::decode(bytes)
                && sent.id.len() <= MAX_ID
                && bytes.len() <= MAX_FRAME
            {
                assert_eq!(refusal.id, sent.id);
            }
            return check_refusal(refusal.error().unwrap().clone());
        }
    };
    assert!((1..=MAX_ID).contains(&request.id.len()));
    assert!(request.needs.iter().all(|need| execd::has_feature(need)));

    // The host passes a request on in its own encoding.
    let (action, relayed) = (request.action.as_ref().unwrap(), request.encode_to_vec());
    let arrived = accept(&relayed, false).unwrap();
    assert_eq!(arrived.encode_to_vec(), relayed);
    assert_eq!(Digest::of(&arrived.action.unwrap()), Digest::of(action));

    // Its id and its action's name are salvaged from a packet that was too long.
    for kept in [bytes, &relayed[..relayed.len() - usize::from(action.encoded_len() > 3)]] {
        let refusal = accept(kept, true).unwrap_err();
        assert_eq!((&refusal.id, &*refusal.error().unwrap().action), (&request.id, action.name()));
    }
}

fn check_stream(bytes: &[u8]) {
    // It arrives in two pieces, which may part anywhere.
    let (first, second) = bytes.split_at(bytes.last().map_or(0, |&at| usize::from(at) % bytes.len()));
    let (mut reader, mut rest) = (first.chain(second), bytes);
    loop {
        let stated = rest.split_first_chunk().map(|(it, body)| (u32::from_be_bytes(*it) as usize, body));
        match stream::read(&mut reader).now_or_never().unwrap() {
            Ok(None) => return assert!(rest.is_empty()),
            Ok(Some(message)) => {
                let (length, body) = stated.unwrap();
                assert_eq!(message, body[..length.min(MAX_FRAME + 1)]);
                let mut written = Vec::new();
                stream::write(&mut written, &body[..length]).now_or_never().unwrap().unwrap();
                rest = rest.strip_prefix(&written[..]).unwrap();
            }
            Err(error) => {
                assert!(stated.is_none_or(|(length, body)| length > body.len()));
                let is_text = rest.first_chunk::<4>().is_some_and(|it| it.iter().all(u8::is_ascii_graphic));
                assert!(!is_text || error.kind() == ErrorKind::InvalidData);
                return assert!(!error.to_string().contains(char::is_control));
            }
        }
    }
}
