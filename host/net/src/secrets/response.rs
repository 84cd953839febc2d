//! Taking values out of what a secret's destination sends back.

use std::error::Error;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::Version;
use hyper::body::{Body, Frame, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::replace::Replacer;
use crate::message::Secret;
use crate::proxy::{Response, drop_hop_by_hop, whole};

/// A body or a WebSocket's frame up to this size is read whole, so that its length can still be told first.
pub const MAX_WHOLE: usize = 256 << 10;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Turns each value back into its placeholder, and each of `tokens` into the client's own.
pub fn echoes(secrets: &[Secret], mut tokens: Vec<(Vec<u8>, Vec<u8>)>) -> Replacer {
    for Secret { value, placeholder, .. } in secrets {
        tokens.extend(spellings(value).map(|it| (it.into(), placeholder.clone().into())));
    }
    Replacer::new(tokens)
}

/// A value as it is, in either case, in JSON, in a URL, and within the Basic token of an earlier request.
fn spellings(value: &str) -> impl Iterator<Item = String> {
    let json = value.replace('\\', r"\\").replace('"', "\\\"");
    let url = utf8_percent_encode(value, RESERVED).to_string();
    // After 0, 1 or 2 other bytes, and without the characters that share bits with a neighbour.
    let in_base64 = [0_usize, 1, 2].map(|before| {
        let encoded = BASE64_STANDARD.encode(" ".repeat(before) + value);
        encoded[(before * 4).div_ceil(3)..(before + value.len()) * 4 / 3].to_owned()
    });
    let cases = [value.into(), value.to_ascii_lowercase(), value.to_ascii_uppercase()];
    cases.into_iter().chain([json.replace('/', r"\/"), json, url]).chain(in_base64)
}

/// Whether a value could be in its body unseen.
pub fn is_encoded(response: &hyper::Response<Incoming>) -> bool {
    let has_only = |name, plain: &str| {
        response
            .headers()
            .get_all(name)
            .iter()
            .all(|it| it.is_empty() || it.as_bytes().eq_ignore_ascii_case(plain.as_bytes()))
    };
    let is_plain =
        has_only(header::CONTENT_ENCODING, "identity") && has_only(header::TRANSFER_ENCODING, "chunked");
    !is_plain && !response.body().is_end_stream()
}

pub async fn clean(response: hyper::Response<Incoming>, echoes: Replacer) -> io::Result<Response> {
    let (mut head, body) = response.into_parts();
    head.version = Version::HTTP_11;
    if let Some(reason) = head.extensions.remove::<ReasonPhrase>()
        && let Ok(reason) = ReasonPhrase::try_from(echoes.whole(reason.as_bytes()))
    {
        head.extensions.insert(reason);
    }
    clean_headers(&mut head.headers, &echoes)?;
    let body = match body.size_hint().exact() {
        // The length that answers HEAD stays.
        Some(0) => body.boxed(),
        Some(length) if length <= MAX_WHOLE as u64 => {
            let body = echoes.whole(&body.collect().await.map_err(io::Error::other)?.to_bytes());
            head.headers.insert(header::CONTENT_LENGTH, body.len().into());
            whole(body)
        }
        _ => {
            let has_length = head.headers.remove(header::CONTENT_LENGTH).is_some();
            let ends_by_closing = !has_length && !head.headers.contains_key(header::TRANSFER_ENCODING);
            Cleaned { body: Some(body), ends_by_closing, echoes }.boxed()
        }
    };
    Ok(Response::from_parts(head, body))
}

fn clean_headers(headers: &mut HeaderMap, echoes: &Replacer) -> io::Result<()> {
    drop_hop_by_hop(headers);
    // It would lead the client to HTTP/2 or to another port, where no value is put in.
    headers.remove(header::ALT_SVC);
    for name in Vec::from_iter(headers.keys().filter(|it| echoes.whole(it.as_ref()) != it.as_str()).cloned())
    {
        headers.remove(name);
    }
    for value in headers.values_mut() {
        *value = HeaderValue::from_maybe_shared(echoes.whole(value.as_bytes())).map_err(io::Error::other)?;
    }
    Ok(())
}

/// A body that is passed on as it comes, without its trailers.
struct Cleaned {
    body: Option<Incoming>,
    /// Many servers then leave out TLS's notice of the end, and clients forgive that.
    ends_by_closing: bool,
    echoes: Replacer,
}

impl Body for Cleaned {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        while let Some(body) = &mut self.body {
            let frame = match ready!(Pin::new(body).poll_frame(cx)) {
                Some(Err(error)) if self.ends_by_closing && is_end(&error) => None,
                frame => frame.transpose()?,
            };
            let is_last = self.body.take_if(|_| frame.is_none()).is_some();
            let part =
                self.echoes.feed(frame.and_then(|it| it.into_data().ok()).unwrap_or_default(), is_last);
            if !part.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(part))));
            }
        }
        Poll::Ready(None)
    }
}

fn is_end(error: &hyper::Error) -> bool {
    let cause = error.source().and_then(|it| it.downcast_ref::<io::Error>());
    cause.is_some_and(|it| it.kind() == io::ErrorKind::UnexpectedEof)
}
