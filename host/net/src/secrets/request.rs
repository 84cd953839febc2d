//! What a request asks for, as a rule sees it, and putting values in the place of its placeholders.

use base64::engine::general_purpose::{GeneralPurpose, GeneralPurposeConfig};
use base64::engine::{DecodePaddingMode, Engine};
use base64::prelude::BASE64_STANDARD;
use execd_policy::net::rule::Target;
use hyper::header::{HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use memchr::memmem;
use percent_encoding::percent_decode;

use super::replace::Replacer;
use crate::message::{Secret, Use};
use crate::proxy::{MAX_HEAD, names_only};

/// A server may take the method from one of these headers, or from `_method` in the query.
const OTHER_METHOD: [&str; 3] = ["x-http-method", "x-http-method-override", "x-method-override"];
/// It may take the site or the path from one of these.
const OTHER_PLACE: [&str; 7] = [
    "forwarded",
    "x-forwarded-host",
    "x-forwarded-prefix",
    "x-forwarded-uri",
    "x-host",
    "x-original-url",
    "x-rewrite-url",
];
/// These have the request sent back, or lead elsewhere.
const NEVER: [&str; 3] = ["CONNECT", "TRACE", "TRACK"];
/// How many times over a path may be percent-encoded.
const MAX_DECODINGS: usize = 3;

const LENIENT: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// What to tell the host of a request. It lists no placeholder if servers could disagree on where it goes.
pub fn describe(request: &Parts, target: &Target, is_tls: bool, placeholders: &[String]) -> Use {
    let mut wanted = Use { target: target.clone(), is_tls, methods: vec![], path: "".into(), sends: vec![] };
    let Some(methods) = methods(request).filter(|_| stays_at(request, target, is_tls)) else { return wanted };
    let values = request.headers.values().flat_map(|it| [Some(it.as_bytes().to_vec()), login(it)]).flatten();
    let values = Vec::from_iter(values);
    let is_sent = |it: &&String| values.iter().any(|value| memmem::find(value, it.as_bytes()).is_some());
    let path = request.uri.path();
    (wanted.methods, wanted.path) = (methods, path[..path.floor_char_boundary(Use::MAX_PATH)].into());
    Use { sends: placeholders.iter().filter(is_sent).cloned().collect(), ..wanted }
}

/// The request's method, and each that it asks to be taken for.
fn methods(Parts { method, headers, uri, .. }: &Parts) -> Option<Vec<String>> {
    let named = headers.iter().filter(|(name, _)| is_among(name.as_str(), &OTHER_METHOD));
    let fields = uri.query().unwrap_or_default().split(['&', ';']).filter_map(|it| it.split_once('='));
    // PHP reads `.method` as `_method`.
    let is_method =
        |name: &str| matches!(&decoded(name.as_bytes())[..], [b'_' | b'.', rest @ ..] if rest == b"method");
    let queried = fields.filter(|(name, _)| is_method(name)).map(|(_, value)| value.as_bytes());
    let others = named.map(|(_, value)| value.as_bytes()).chain(queried);
    let checked = |word: &[u8]| {
        let is_word = word.len() <= Use::MAX_METHOD && word.iter().all(u8::is_ascii_alphabetic);
        let word = str::from_utf8(word).ok().filter(|_| is_word)?;
        (!NEVER.contains(&&*word.to_ascii_uppercase())).then(|| word.to_owned())
    };
    let all: Vec<_> =
        [method.as_str().as_bytes()].into_iter().chain(others).map(checked).collect::<Option<_>>()?;
    (all.len() <= Use::MAX_METHODS).then_some(all)
}

/// Whether every server would take it as a request to `target`, for the path that it spells.
fn stays_at(Parts { headers, uri, .. }: &Parts, target: &Target, is_tls: bool) -> bool {
    names_only(headers, target, is_tls)
        && uri.authority().is_none()
        && !headers.keys().any(|name| is_among(name.as_str(), &OTHER_PLACE))
        && !may_climb(uri.path())
}

/// Servers differ in what they decode, take for a slash, and strip from a segment, so all are allowed for.
fn may_climb(path: &str) -> bool {
    let mut plain = (0..MAX_DECODINGS).fold(Vec::from(path), |path, _| decoded(&path));
    plain.retain(|byte| *byte > b' ');
    decoded(&plain) != plain || plain.split(|byte| b"/\\;".contains(byte)).any(|it| it.starts_with(b".."))
}

fn decoded(text: &[u8]) -> Vec<u8> {
    percent_decode(text).collect()
}

/// CGI and its heirs read `_` in a header's name as `-`.
fn is_among(header: &str, names: &[&str]) -> bool {
    names.contains(&&*header.replace('_', "-"))
}

/// The `USER:PASSWORD` of Basic authentication.
fn login(value: &HeaderValue) -> Option<Vec<u8>> {
    LENIENT.decode(basic_token(value)?).ok()
}

fn basic_token(value: &HeaderValue) -> Option<&str> {
    let (scheme, token) = value.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("basic").then(|| token.trim())
}

/// Puts in the values that are to be sent. Gives each Basic token that it made with the client's own, or nothing if
/// the headers have grown too large.
pub fn fill(headers: &mut HeaderMap, secrets: &[Secret]) -> Option<Vec<(Vec<u8>, Vec<u8>)>> {
    let sent = secrets.iter().filter(|it| it.is_sent);
    let values =
        Replacer::new(sent.map(|it| (it.placeholder.clone().into(), it.value.clone().into())).collect());
    let (mut tokens, mut room) = (Vec::new(), MAX_HEAD);
    for value in headers.values_mut() {
        let filled = match login(value).and_then(|it| Some(values.whole(&it)).filter(|filled| *filled != it))
        {
            Some(login) => {
                let token = BASE64_STANDARD.encode(login);
                tokens.push((token.clone().into(), basic_token(value)?.into()));
                format!("Basic {token}").into()
            }
            None => values.whole(value.as_bytes()),
        };
        room = room.checked_sub(filled.len())?;
        *value = HeaderValue::from_maybe_shared(filled).ok()?;
    }
    Some(tokens)
}
