//! Secrets that no command holds. Every value is made up, and every server is the test's own.

mod audit;
mod requests;
mod responses;
mod tools;
mod values;
mod ways;

use crate::harness::*;

/// The value of `TOKEN`.
const VALUE: &str = "made-up/Value+0123456789";
/// How every placeholder ends.
const PLACEHOLDER: &str = "-stands-for-a-secret";
/// Sends the secret, to the URL that follows.
const CURL: &str = r#"curl -sS -H "X-Key: $TOKEN""#;

/// execctl for a caller who has the value, and trusts the CA of [`Https`].
fn holder(sandbox: &Sandbox) -> Command {
    let mut execctl = sandbox.client();
    execctl.env("TOKEN", VALUE).env("SSL_CERT_FILE", Https::ca_in(&sandbox.outside));
    execctl
}

/// Runs a shell line with the secret bound to `server`, which is `$URL`.
fn run_with(sandbox: &Sandbox, server: &Https, line: &str) -> Ran {
    run_under(sandbox, &format!("--secret TOKEN@{}", server.address), server, line)
}

fn run_under(sandbox: &Sandbox, flags: &str, server: &Https, line: &str) -> Ran {
    let url = format!("URL={}", server.url());
    holder(sandbox).words(flags).args(["run", "--env", &url, "--", "sh", "-c", line]).run()
}

/// What each request had in `X-Key`: `value`, `placeholder`, or something else as it is.
fn keys(server: &Https) -> String {
    let name = |key: String| match key {
        key if key == VALUE => "value".into(),
        key if key.ends_with(PLACEHOLDER) => "placeholder".into(),
        key => key,
    };
    Vec::from_iter(server.take_header("x-key").into_iter().map(name)).join(" ")
}
