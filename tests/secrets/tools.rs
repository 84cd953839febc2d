//! Real tools trust the cell's CA with no set-up, whatever CAs their caller has.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;
use crate::network::machine::on_own_machine;

/// Requires that `line` gets the value to `$URL`, in `Authorization`.
#[track_caller]
fn sends(line: &str) {
    let server = Https::at("127.0.0.2:0", |_, client| respond(client, "200 OK", "", "{}"));
    sends_to(&server, &server.address.to_string(), line);
}

#[track_caller]
fn sends_to(server: &Https, host: &str, line: &str) {
    let sandbox = Sandbox::new(None);
    let mut execctl = holder(&sandbox);
    execctl.envs(env::CERTIFICATES.0.iter().map(|name| (name, Https::ca_in(&sandbox.outside))));
    execctl.env("PATH", "/usr/bin:/usr/local/bin:/bin");
    execctl.words(&format!("--secret TOKEN@{host} run --env URL=https://{host} -- sh -c"));
    let (ran, heard) = (execctl.arg(line).run(), server.take_header("authorization"));
    let has_value =
        |it: &String| it.ends_with(VALUE) || it.ends_with(&BASE64_STANDARD.encode(format!("me:{VALUE}")));
    assert!(heard.iter().any(has_value), "{heard:?}\n{}{}", ran.text(), ran.stderr);
}

#[test]
fn python_trusts_it_under_strict_verification() {
    skip_unless!(installed("python3"));
    let script = "import os, ssl, urllib.request as it
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
it.urlopen(it.Request(os.environ[\"URL\"], headers={\"Authorization\": os.environ[\"TOKEN\"]}), context=context)";
    sends(&format!("python3 -c '{script}'"));
}

#[test]
fn pip_trusts_it() {
    skip_unless!(Command::new("/usr/bin/python3").words("-m pip --version").works(), "pip is not installed");
    sends(
        "python3 -m pip download --retries 0 --disable-pip-version-check -i https://me:$TOKEN@${URL#*//} it",
    );
}

#[test]
fn node_trusts_it() {
    skip_unless!(installed("node"));
    sends("node -e 'fetch(process.env.URL, {headers: {authorization: process.env.TOKEN}})'");
}

/// Through any proxy, npm takes a server that has only an address for `localhost`. So this one has a name.
#[test]
fn npm_trusts_it() {
    skip_unless!(installed("npm"));
    on_own_machine(|| {
        let server = Https::at("11.0.0.1:443", |_, client| respond(client, "200 OK", "", "{}"));
        let view = "npm view --no-update-notifier --fetch-retries 0 --registry $URL";
        sends_to(&server, "public.test", &format!("{view} --//public.test/:_authToken=$TOKEN it"));
    });
}

#[test]
fn gh_trusts_it() {
    skip_unless!(installed("gh"));
    sends("GH_HOST=hub.test GH_ENTERPRISE_TOKEN=$TOKEN gh api $URL/user");
}

#[test]
fn cargo_trusts_it() {
    let toolchain = Path::new(env!("CARGO")).ancestors().nth(2).unwrap().to_str().unwrap();
    let server = Https::at("127.0.0.2:0", |heard, client| match heard.header("authorization") {
        VALUE => respond(client, "200 OK", "", r#"{"dl": "none", "auth-required": true}"#),
        _ => respond(client, "401 Who", "", ""),
    });
    let line = format!(
        "export PATH={toolchain}/bin:$PATH CARGO_REGISTRIES_OWN_INDEX=sparse+$URL/ CARGO_REGISTRIES_OWN_TOKEN=$TOKEN
        CARGO_REGISTRIES_OWN_CREDENTIAL_PROVIDER=cargo:token cargo info --registry own it"
    );
    let flags = format!("--allow-read {toolchain} --secret TOKEN@{}", server.address);
    let ran = run_under(&Sandbox::new(None), &flags, &server, &line);
    assert!(server.take_header("authorization").contains(&VALUE.into()), "{}", ran.stderr);
}

/// Serves the repositories under `root` to whoever has the value as their password.
fn git_server(root: PathBuf) -> Https {
    Https::at("127.0.0.2:0", move |heard, client| {
        if heard.header("authorization")
            != format!("Basic {}", BASE64_STANDARD.encode(format!("x-access-token:{VALUE}")))
        {
            return respond(client, "401 Who", "WWW-Authenticate: Basic realm=\"it\"\r\n", "");
        }
        let (path, query) = heard.path().split_once('?').unwrap_or((heard.path(), ""));
        let mut backend = Command::new("git");
        backend.words("-c safe.directory=* http-backend").env("GIT_PROJECT_ROOT", &root).envs([
            ("GIT_HTTP_EXPORT_ALL", "1"),
            ("REMOTE_USER", "me"),
            ("REQUEST_METHOD", heard.head.split(' ').next().unwrap()),
            ("PATH_INFO", path),
            ("QUERY_STRING", query),
            ("CONTENT_TYPE", heard.header("content-type")),
        ]);
        let mut backend = backend.converse();
        backend.stdin.as_mut().unwrap().write_all(&heard.body).unwrap();
        let said = finish(backend).stdout;
        let end = said.windows(4).position(|it| it == b"\r\n\r\n").unwrap();
        respond(client, "200 OK", str::from_utf8(&said[..end + 2]).unwrap(), &said[end + 4..])
    })
}

#[test]
fn git_pushes_and_clones_with_nothing_but_the_secret() {
    each_user(|sandbox| {
        let served = tempfile::tempdir().unwrap();
        let git = |words: &str| Command::new("git").arg("-C").arg(served.path()).words(words).run().ok();
        git("init -q --bare -b main it.git");
        let server = git_server(served.path().into());
        sandbox.as_owner(&format!(
            "git init -q -b main; head -c 2000000 /dev/urandom > large; git add large; git commit -qm one
            git remote add origin {}/it.git; git config --global credential.helper store",
            server.url()
        ));
        let secret = format!("--secret TOKEN@{}", server.address);
        holder(sandbox).words(&format!("{secret} run -- git push -q origin main")).run().ok();
        holder(sandbox).words(&format!("{secret} git -- push -q origin main:other")).run().ok();
        assert_eq!(git("-C it.git branch"), "* main\n  other\n");
        run_with(sandbox, &server, "git clone -q $URL/it.git /tmp/it && cmp large /tmp/it/large").ok();
    });
}

#[test]
fn a_ca_that_only_a_setting_names_holds_for_the_destination_and_for_other_servers() {
    let (server, other) = (Https::start(), Https::start());
    for (file, setting) in [
        (".npmrc", "cafile="),
        (".config/pip/pip.conf", "[global]\ncert = "),
        (".gitconfig", "[http]\nsslCAInfo = "),
    ] {
        let sandbox = Sandbox::new(None);
        sandbox.home.write(file, format!("{setting}{}\n", Https::ca_in(&sandbox.outside).display()));
        let mut execctl = sandbox.client();
        execctl
            .env("TOKEN", VALUE)
            .words(&format!("--secret TOKEN@{} --allow-net {}", server.address, other.address));
        let line = format!("{CURL} {} {}", server.url(), other.url());
        assert_eq!(execctl.words("run -- sh -c").arg(line).run().ok(), "hellohello", "{file}");
        assert_eq!([keys(&server), keys(&other)], ["value", "placeholder"]);
    }
}
