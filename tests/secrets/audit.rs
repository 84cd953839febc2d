//! The record of each use, and the places where the value must not be.

use super::*;

/// The log's lines about secrets.
fn uses(sandbox: &Sandbox) -> Vec<String> {
    sandbox.ctl("log").ok().lines().filter(|it| it.contains("\" secret ")).map(String::from).collect()
}

#[test]
fn each_use_is_logged_with_its_command_and_repeats_are_counted() {
    let (sandbox, server) = (Sandbox::new(None), Https::start());
    let at = server.address;
    holder(&sandbox).words(&format!("--secret TOKEN@{at} workspace create w .")).run().ok();
    sandbox.ctl("-w w branch create b").ok();
    let line = format!("{CURL} --noproxy '*' https://{at}/a?hush=[1-5]; {CURL} -d x {at}/b; curl -s {at}/c");
    holder(&sandbox).words("-w w --branch b --id one run -- sh -c").arg(line).run().ok();
    sandbox.ctl("workspace stop w").ok();
    eventually("the repeats are logged", || uses(&sandbox).len() == 3);
    let wanted = [("GET", "/a", "sent"), ("POST", "/b", "sent"), ("GET", "/a", "sent 4 more")];
    for (line, (method, path, ending)) in uses(&sandbox).iter().zip(wanted) {
        assert_has(line, &["workspace=w@b", "id=\"one\""]);
        assert!(line.ends_with(&format!("secret TOKEN {method} {at}{path}: {ending}")), "{line}");
    }
}

#[test]
fn a_flood_of_uses_is_counted_and_not_listed() {
    let (sandbox, server) = (Sandbox::new(None), Https::start());
    let most = sandbox.limit("logged_secret_uses");
    run_with(&sandbox, &server, &format!("{CURL} $URL/[1-{}]", most + 100)).ok();
    let logged = uses(&sandbox);
    assert!((most + 1..most + 50).contains(&logged.len()), "{}", logged.len());
    assert_has(&logged.join("\n"), &[&format!("secret TOKEN * {}: sent", server.address)]);
}

#[test]
fn neither_the_cell_nor_the_hosts_state_has_the_value_or_the_cas_key() {
    each_user(|sandbox| {
        let server = Https::start();
        // The pattern is not the value itself, which would then be among the command's arguments.
        let line = format!(
            "{CURL} $URL; env > /tmp/env; ! echo >> $SSL_CERT_FILE || echo writable
            grep -rlas -e 'made-up/Valu[e]' -e 'BEGIN.*PRIVAT[E]' /proc/[0-9]*/environ /proc/[0-9]*/cmdline \
                /.execd/secrets /.execd/git /tmp /var/tmp /dev/shm ~ .; grep -c 'TOKEN=execd-' /tmp/env"
        );
        assert_eq!(run_with(sandbox, &server, &line).ok(), "hello1\n");
        assert_eq!((keys(&server), uses(sandbox).len()), ("value".into(), 1));
        sandbox.restart();
        let found =
            Command::new("grep").args(["-rlasF", "-D", "skip", VALUE]).arg(&sandbox.outside.root).run();
        assert_eq!(found.text(), "");
    });
}

#[test]
fn no_wall_says_that_the_secrets_variable_is_unset() {
    let (sandbox, server) = (Sandbox::new(None), Https::start());
    let ran = run_with(&sandbox, &server, "echo 'TOKEN is not set' >&2; exit 1");
    assert_eq!(ran.stderr, "TOKEN is not set\n");
}
