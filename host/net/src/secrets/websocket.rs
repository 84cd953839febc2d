//! WebSockets to a secret's destination (RFC 6455). The client's frames pass untouched, and the server's lose values.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use hyper::header::{self, HeaderMap, HeaderValue};

use super::replace::Replacer;
use super::response::MAX_WHOLE;

const FINAL: u8 = 0x80;
/// The bits that only an extension sets, such as compression.
const EXTENDED: u8 = 0x70;
const CONTROL: u8 = 0x08;
const MAX_CONTROL: usize = 125;

/// Whether a request asks for a WebSocket, or a response agrees to one.
pub fn is_named(headers: &HeaderMap) -> bool {
    headers.get(header::UPGRADE).is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

/// Has a request or response name one, with no extension.
pub fn name(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
}

/// The frames that a server sends. One above [`MAX_WHOLE`] is passed on as several.
pub struct Frames {
    echoes: Replacer,
    unread: BytesMut,
    /// The first byte of the frame under way, and how much of its payload is left.
    frame: Option<(u8, u64)>,
}

impl Frames {
    pub fn new(echoes: Replacer) -> Self {
        Self { echoes, unread: BytesMut::new(), frame: None }
    }

    /// Takes the server's next bytes, and gives those for the client.
    pub fn feed(&mut self, bytes: &[u8]) -> io::Result<Vec<u8>> {
        self.unread.extend_from_slice(bytes);
        let mut ready = Vec::new();
        loop {
            if self.frame.is_none() {
                self.frame = self.header()?;
            }
            let Some((first, left)) = self.frame else { return Ok(ready) };
            let length = left.min(MAX_WHOLE as u64) as usize;
            if self.unread.len() < length {
                return Ok(ready);
            }
            let (part, left) = (self.unread.split_to(length).freeze(), left - length as u64);
            self.frame = (left > 0).then_some((first & FINAL, left));
            self.write(if left > 0 { first & !FINAL } else { first }, part, &mut ready);
        }
    }

    fn header(&mut self) -> io::Result<Option<(u8, u64)>> {
        let [first, second, ref rest @ ..] = self.unread[..] else { return Ok(None) };
        let longest = if first & CONTROL == 0 { 127 } else { MAX_CONTROL as u8 };
        // Above that is also the bit of a masked frame.
        if first & EXTENDED != 0 || second > longest {
            return Err(io::Error::other("a frame is masked, compressed or malformed"));
        }
        let width = match second {
            126 => 2,
            127 => 8,
            _ => 0,
        };
        let Some(mut wide) = rest.get(..width) else { return Ok(None) };
        let length = if width == 0 { second.into() } else { wide.get_uint(width) };
        self.unread.advance(2 + width);
        Ok(Some((first, length)))
    }

    fn write(&mut self, first: u8, part: Bytes, ready: &mut Vec<u8>) {
        let payload = if first & CONTROL == 0 {
            self.echoes.feed(part, first & FINAL != 0)
        } else {
            let payload = self.echoes.whole(&part);
            payload.slice(..payload.len().min(MAX_CONTROL))
        };
        ready.push(first);
        match payload.len() as u64 {
            short @ ..126 => ready.push(short as u8),
            length @ 126..0x10000 => ready.put_uint(126 << 16 | length, 3),
            length => {
                ready.push(127);
                ready.put_u64(length);
            }
        }
        ready.extend_from_slice(&payload);
    }
}
