//! The input as the target and headers of a GET to a server whose secret is only for `/api`. Nothing is sent.

use base64::prelude::{BASE64_STANDARD, Engine};
use execd_net::Secret;
use execd_net::fuzzing::{describe, echoes, fill};
use execd_policy::SecretRule;

use crate::{cut, holds, lines};

const PLACEHOLDER: &str = "<key>";
const VALUE: &str = "made-up-4f1d9c0b7e2a";

pub fn check(input: &[u8]) {
    let (target, headers) = cut(input, b"\n");
    let headers = lines(headers).filter(|it| !it.is_empty()).map(|it| cut(it, b": "));
    let request = headers.fold(hyper::Request::get(target), |request, (name, it)| request.header(name, it));
    let Ok((mut head, ())) = request.body(()).map(hyper::Request::into_parts) else { return };
    let rule = SecretRule::try_from("KEY:GET@server.test/api".to_owned()).unwrap();
    let wanted = describe(&head, &rule.to, true, &[PLACEHOLDER.into()]);
    if wanted.sends.is_empty() || !rule.allows_path(&wanted.path) || holds(input, VALUE) {
        return;
    }
    assert!(head.headers["host"].as_bytes().to_ascii_lowercase().starts_with(b"server.test"));
    // However often a server decodes the path, it finds no way up.
    let mut path = head.uri.path().to_ascii_lowercase();
    for _ in 0..8 {
        assert!(path.split(['/', '\\', ';']).all(|it| it != ".."), "{path}");
        path = path.replace("%2e", ".").replace("%2f", "/").replace("%5c", "\\").replace("%25", "%");
    }

    let secrets = [Secret { placeholder: PLACEHOLDER.into(), value: VALUE.into(), is_sent: true }];
    let Some(tokens) = fill(&mut head.headers, &secrets) else { return };
    let has_value = |header: &[u8]| {
        holds(header, VALUE) || BASE64_STANDARD.decode(cut(header, b" ").1).is_ok_and(|it| holds(&it, VALUE))
    };
    assert!(head.headers.values().any(|it| has_value(it.as_bytes())));
    // A server may send every header back.
    let replacer = echoes(&secrets, tokens);
    assert!(head.headers.values().all(|it| !has_value(&replacer.whole(it.as_bytes()))));
}
