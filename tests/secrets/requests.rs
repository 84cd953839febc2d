//! Which requests carry the value, and where in them.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;

#[test]
fn it_goes_into_any_header_and_basic_authentication_but_no_url_or_body() {
    let (sandbox, server) = (Sandbox::new(None), Https::start());
    let line = r#"set -e; curl -sS -u "me:$TOKEN" -H "Cookie: a=$TOKEN; b=$TOKEN" -d "$TOKEN" "$URL/$TOKEN?$TOKEN"
        curl -sS -u "$TOKEN:" $URL"#;
    run_with(&sandbox, &server, line).ok();
    let (heard, basic) = (server.take(), |login: String| format!("Basic {}", BASE64_STANDARD.encode(login)));
    assert_eq!(heard[0].header("authorization"), basic(format!("me:{VALUE}")));
    assert_eq!(heard[1].header("authorization"), basic(format!("{VALUE}:")));
    assert_eq!(heard[0].header("cookie"), format!("a={VALUE}; b={VALUE}"));
    assert_eq!(heard[0].path().matches(PLACEHOLDER).count(), 2);
    assert!(heard[0].body.ends_with(PLACEHOLDER.as_bytes()));
}

#[test]
fn it_goes_nowhere_but_to_the_rules_host_prefix_and_methods() {
    let (sandbox, server) = (Sandbox::new(None), Https::start());
    let carried = [
        "$URL/a/b",
        "$URL/a/b/c...d?../..",
        "$URL/a/b%2fc",
        "-X POST $URL/a/b",
        "-H 'X-HTTP-Method: POST' $URL/a/b",
    ];
    let kept_back = [
        "$URL/a",
        "$URL/a/bc",
        "$URL/x/a/b",
        "-X DELETE $URL/a/b",
        "-X get $URL/a/b",
        "$URL/a/b/../c",
        "$URL/a/b/%2e%2E/c",
        "$URL/a/b/%252e./c",
        "$URL/a/b/%2525252e./c",
        "$URL/a/b%2f..%2fc",
        "$URL/a/b/c%5c..%5c..",
        r"$URL'/a/b/c\..\..'",
        "$URL'/a/b/..;x/c'",
        "$URL/a/b/.%09./c",
        "-H 'Host: other.test' $URL/a/b",
        "-H 'Host: 127.0.0.2' $URL/a/b",
        "-H 'Host:' $URL/a/b",
        "-H 'X-Forwarded-Host: other.test' $URL/a/b",
        "-H 'X-Original-URL: /c' $URL/a/b",
        "-X POST -H 'X-HTTP-Method-Override: DELETE' $URL/a/b",
        "-X POST -H 'X_Method_Override: DELETE' $URL/a/b",
        "-X POST $URL/a/b?%5fmethod=DELETE",
        "--request-target https://other.test/a/b $URL",
        "-H 'Host: other.test' --request-target $URL/a/b http://${URL#*//}",
    ];
    let all = Vec::from_iter(carried.iter().chain(&kept_back).map(|it| format!("{CURL} --path-as-is {it}")));
    let flags = format!("--secret TOKEN:GET,POST@{}/a/b", server.address);
    assert_eq!(run_under(&sandbox, &flags, &server, &all.join("\n")).ok(), "hello".repeat(all.len()));
    let keys = keys(&server);
    let sent = carried.iter().chain(&kept_back).zip(keys.split(' ')).filter(|it| it.1 != "placeholder");
    assert_eq!(Vec::from_iter(sent.map(|it| *it.0)), carried);

    run_with(&sandbox, &server, &format!("{CURL} -X TRACE $URL; {CURL} -X DELETE $URL")).ok();
    assert_eq!(super::keys(&server), "placeholder value");
}

#[test]
fn a_redirect_and_another_secrets_destination_get_the_placeholder() {
    let (sandbox, other) = (Sandbox::new(None), Https::start());
    let away = format!("Location: {}/\r\n", other.url());
    let server = Https::at("127.0.0.2:0", move |_, client| respond(client, "302 Found", &away, ""));
    let mut execctl = holder(&sandbox);
    execctl.words(&format!("--secret TOKEN@{} --secret OTHER@{}", server.address, other.address));
    let line = format!(r#"{CURL} -H "X-Other: $OTHER" -L {}"#, server.url());
    assert_eq!(execctl.env("OTHER", "another-value").words("run -- sh -c").arg(line).run().ok(), "hello");
    let (first, second) = (server.take().remove(0), other.take().remove(0));
    assert_eq!([first.header("x-key"), second.header("x-other")], [VALUE, "another-value"]);
    assert!(first.header("x-other").ends_with(PLACEHOLDER) && second.header("x-key").ends_with(PLACEHOLDER));
}

#[test]
fn large_uploads_pass_through() {
    let (sandbox, server) = (Sandbox::new(None), Https::start());
    let content = Vec::from_iter((0..5 << 20).map(|at: u32| (at % 251) as u8));
    sandbox.tree.write("large", &content);
    let line = format!(
        "{CURL} -H 'Expect: 100-continue' --expect100-timeout 100 -T large $URL; {CURL} -T - $URL < large"
    );
    assert_eq!(run_with(&sandbox, &server, &line).ok(), "hellohello");
    let heard = server.take();
    assert_eq!(heard[1].header("transfer-encoding"), "chunked");
    assert!(heard.iter().all(|it| it.body == content && it.header("x-key") == VALUE));
}

#[test]
fn a_body_that_the_server_may_not_have_read_ends_its_connection() {
    let (sandbox, server) = (Sandbox::new(None), Https::start());
    run_with(&sandbox, &server, &format!("{CURL} -d x $URL/[1-2]; {CURL} -X GET -d x $URL/[1-2]")).ok();
    assert_eq!(Vec::from_iter(server.take().iter().map(|it| it.connection)), [0, 0, 1, 2]);
}

#[test]
fn headers_that_grow_too_large_are_refused() {
    let (sandbox, server) = (Sandbox::new(None), Https::start());
    let line = format!(r#"curl -s -H "X-Key: $(yes $TOKEN | head -9 | tr -d '\n')" {}"#, server.url());
    let mut execctl = holder(&sandbox);
    execctl
        .env("TOKEN", "v".repeat(8 << 10))
        .words(&format!("--secret TOKEN@{} run -- sh -c", server.address));
    assert_has(&execctl.arg(line).run().ok(), &["error[too_large]"]);
    assert_eq!(keys(&server), "");
}

/// Makes a request on one connection for each line of its stdin, and prints the status.
const ASKER: &str = "
import http.client, os, sys
server = http.client.HTTPSConnection(sys.argv[1])
print('up', flush=True)
for line in sys.stdin:
    server.request('GET', '/', headers={'X-Key': line.strip() or os.environ['TOKEN']})
    response = server.getresponse()
    response.read()
    print(response.status, flush=True)";

fn asker(sandbox: &Sandbox, server: &Https) -> Child {
    let mut execctl = holder(sandbox);
    execctl.words("-w w run -- python3 -c").args([ASKER, &server.address.to_string()]);
    first_line(execctl.stdin(Stdio::piped())).0
}

fn ask(asker: &mut Child, key: &str) -> String {
    writeln!(asker.stdin.as_mut().unwrap(), "{}", key.trim()).unwrap();
    asker.line()
}

/// Grants the secret to the workspace `w`, under the id `g`.
fn grant(sandbox: &Sandbox, server: &Https) {
    sandbox.ctl("-w w --id g grant request --secret TOKEN --why test --detach").ok();
    holder(sandbox).words(&format!("-w w grant allow g --secret TOKEN@{}", server.address)).run().ok();
}

#[test]
fn a_grant_and_a_revoke_hold_from_the_next_request_on_an_open_connection() {
    skip_unless!(installed("python3"));
    let (sandbox, server) = (Sandbox::new(None), Https::start());
    let mut create = holder(&sandbox);
    create
        .env("OTHER", "another-value")
        .words(&format!("--secret OTHER@{} workspace create w .", server.address))
        .run()
        .ok();
    let mut asker = asker(&sandbox, &server);
    ask(&mut asker, "none");
    grant(&sandbox, &server);
    let placeholder = sandbox.ctl("-w w run -- printenv TOKEN").ok();
    ask(&mut asker, &placeholder);
    sandbox.ctl("-w w grant revoke g").ok();
    ask(&mut asker, &placeholder);
    finish(asker).ok();
    let heard = server.take();
    assert_eq!(
        Vec::from_iter(heard.iter().map(|it| it.header("x-key"))),
        ["none", VALUE, placeholder.trim()]
    );
    assert!(heard.iter().all(|it| it.connection == 0));
}

#[test]
fn a_command_from_before_the_first_secret_keeps_its_tunnel() {
    skip_unless!(installed("python3"));
    let (sandbox, server) = (Sandbox::new(None), Https::start());
    holder(&sandbox).words(&format!("--allow-net {} workspace create w .", server.address)).run().ok();
    let mut older = asker(&sandbox, &server);
    assert_eq!(sandbox.ctl("-w w run -- test -e /.execd/secrets").code, Some(1));
    grant(&sandbox, &server);
    let mut newer = asker(&sandbox, &server);
    assert_eq!([ask(&mut newer, ""), ask(&mut older, "none")], ["200", "200"]);
    assert_eq!(keys(&server), "value none");
    [older, newer].map(finish).iter().for_each(|it| drop(it.ok()));
}

#[test]
fn a_lost_value_is_named_in_the_response_and_in_the_result() {
    let (sandbox, server) = (Sandbox::new(None), Https::start());
    holder(&sandbox).words(&format!("--secret TOKEN@{} workspace create w .", server.address)).run().ok();
    sandbox.restart();
    let fetch = |options| {
        let line = format!("{CURL} {options} {}", server.url());
        holder(&sandbox).env_remove("TOKEN").words("-w w run -- sh -c").arg(line).run()
    };
    let (said, advice) = (fetch("-i --suppress-connect-headers").ok(), "`execctl -w w secret give`");
    assert_has(said.lines().next().unwrap(), &["503", advice]);
    assert_has(&said, &["error[not_found]: the host has no value for the secret TOKEN@"]);
    assert_has(&fetch("-f").stderr, &["no value for the secret TOKEN@", advice]);
    holder(&sandbox).words("-w w secret give").run().ok();
    assert_eq!((fetch("").ok(), keys(&server)), ("hello".into(), "value".into()));
}
