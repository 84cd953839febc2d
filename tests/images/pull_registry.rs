//! Pulling from a registry: logins, indexes, failures and proxies.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::rig::*;
use super::rig_registry::*;
use crate::harness::*;

fn image() -> TestImage {
    TestImage::of(Layer::new().file("word", "hello").file("noise", noise(300_000)))
}

fn log_in(sandbox: &Sandbox, registry: &str, password: &str) {
    let auths = json!({"auths": {format!("https://{registry}/v1/"): {"auth": basic(password)}}});
    sandbox.home.write(".docker/config.json", auths.to_string());
}

fn basic(password: &str) -> String {
    BASE64_STANDARD.encode(format!("alice:{password}"))
}

#[test]
fn a_real_registry_serves_what_umoci_made() {
    skip_unless!(installed("docker-registry") && installed("umoci") && installed("curl"));
    let sandbox = &Sandbox::new(None);
    let config = "version: 0.1\nstorage: {inmemory: {}}\nhttp: {addr: '127.0.0.1:0'}\n";
    sandbox.tree.write("registry.yml", config);
    let mut serve = sandbox.command("docker-registry");
    let mut server =
        serve.words("serve registry.yml").stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(server.stderr.take().unwrap()).lines().map_while(io::Result::ok);
    let address =
        log.find_map(|line| Some(line.split_once("listening on ")?.1.split('"').next()?.to_owned())).unwrap();
    std::thread::spawn(|| log.count());
    let script = r#"
        mkdir files; echo one >files/kept; echo two >files/gone
        umoci init --layout made; umoci new --image made:1; umoci config --image made:1 --config.workingdir /app
        umoci insert --rootless --image made:1 files /app; umoci insert --rootless --image made:1 --whiteout /app/gone
        cd made/blobs/sha256
        for blob in *; do
            to=$(curl -fsS -X POST -o /dev/null -w '%header{location}' "$1/v2/app/blobs/uploads/")
            curl -fsS -T "$blob" "$to&digest=sha256:$blob"
        done
        curl -fsS -T "$(grep -o '[0-9a-f]\{64\}' ../../index.json)" -H "Content-Type: $2" "$1/v2/app/manifests/1"
        "$0" image pull "$1/app:1"; "$0" image pull oci:../..:1"#;
    let mut shell = sandbox.command("sh");
    let ran = shell.args(["-ec", script]).arg(sandbox.path_of("execctl")).args([&address, MANIFEST]).run();
    server.kill().and_then(|()| server.wait()).unwrap();
    ran.ok();
    assert_eq!(Stored::of(sandbox).counts(), [2, 1, 2, 0]);
    assert_eq!(pulled(sandbox, "oci:made").sh("ls app; cat app/*"), "kept\none\n");
}

#[test]
fn basic_and_token_authentication_use_the_owners_login() {
    for uses_tokens in [false, true] {
        let elsewhere = Registry::start();
        let (blobs, good) = (elsewhere.server.address, format!("Basic {}", basic(SECRET)));
        let registry = Registry::with(move |heard, _, client| {
            let realm = format!(r#"Bearer realm="http://{}/token",service="test""#, heard.header("host"));
            let (challenge, wanted) =
                if uses_tokens { (&*realm, "Bearer t0ken") } else { (r#"Basic realm="r""#, &*good) };
            match (heard.path(), heard.header("authorization")) {
                (path, given)
                    if path.starts_with("/token?") && path.contains("app%3Apull") && given == good =>
                {
                    Some(respond(client, "200 OK", "", r#"{"token": "t0ken"}"#))
                }
                (_, given) if given != wanted => Some(respond(
                    client,
                    "401 Unauthorized",
                    &format!("WWW-Authenticate: {challenge}\r\n"),
                    "",
                )),
                (path, _) if path.contains("/blobs/") => {
                    Some(respond(client, "307 Moved", &format!("Location: http://{blobs}{path}\r\n"), ""))
                }
                _ => None,
            }
        });
        elsewhere.push("1", &image());
        let (name, host) = (registry.push("1", &image()), registry.server.address.to_string());
        each_user(|sandbox| {
            let refusal = || sandbox.execctl(&["image", "pull", &name]).refused("denied").to_owned();
            assert_has(&refusal(), &[&format!("docker login {host}")]);
            sandbox.home.write(
                ".docker/config.json",
                json!({"auths": {&host: {}}, "credsStore": "pass"}).to_string(),
            );
            assert_has(&refusal(), &["docker-credential-pass"]);
            log_in(sandbox, "other.test", SECRET);
            refusal();
            log_in(sandbox, &host, "wrong");
            assert_has(&refusal(), &["your login in"]);
            log_in(sandbox, &host, SECRET);
            assert_eq!(pulled(sandbox, &name).read("word"), "hello");
            assert_eq!(elsewhere.server.take_header("authorization"), ["", ""]);

            sandbox.home.sh("mv .docker moved");
            sandbox
                .client()
                .env("DOCKER_CONFIG", sandbox.home.path("moved"))
                .args(["image", "pull", &name])
                .run()
                .ok();
            elsewhere.server.take();
        });
    }
}

#[test]
fn an_index_gives_this_machines_image_and_a_digest_gives_only_its_own() {
    let (sandbox, registry) = (&Sandbox::new(None), Registry::start());
    let other = TestImage::of(Layer::new().file("word", "other"));
    let entry = |image: &TestImage, os: &str, architecture: &str, variant: Value| {
        registry.push("any", image);
        let mut entry = descriptor(MANIFEST, &image.manifest());
        entry["platform"] = json!({"os": os, "architecture": architecture, "variant": variant});
        entry
    };
    let foreign = [("linux", "s390x"), ("windows", ARCH), ("unknown", "unknown")];
    let mut entries = Vec::from_iter(foreign.map(|it| entry(&other, it.0, it.1, Value::Null)));
    let index = |entries: &[Value]| json!({"schemaVersion": 2, "manifests": entries}).to_string();
    registry.put("foreign", index(&entries));
    entries.extend([entry(&other, "linux", ARCH, "v4".into()), entry(&image(), "linux", ARCH, Value::Null)]);
    registry.put("all", index(&entries));
    assert_eq!(pulled(sandbox, &registry.name("all")).read("word"), "hello");
    let pull = |name: &str| sandbox.execctl(&["image", "pull", name]);
    assert_has(pull(&registry.name("foreign")).refused("unsupported"), &["linux/s390x"]);
    pull(&registry.name("missing")).refused("not_found");

    let pinned = format!("{}@{}", registry.name("any"), digest(&other.manifest()));
    assert_eq!(pulled(sandbox, &pinned).read("word"), "other");
    registry.put(&digest(&other.manifest()), image().manifest());
    pull(&pinned).refused("invalid_request");
}

#[test]
fn content_that_does_not_match_its_digest_is_never_stored() {
    let sandbox = &Sandbox::new(None);
    let saying =
        |word| TestImage::new([], json!({"User": word})).with(Layer::new().file("a", word), <[u8]>::to_vec);
    let (good, evil) = (saying("good"), saying("evil"));
    let refused = |image: &TestImage, swap: Option<(&[u8], &[u8])>, why: &str| {
        let registry = Registry::start();
        let name = registry.push("1", image);
        swap.into_iter().for_each(|(real, fake)| registry.put(&digest(real), fake));
        assert_has(sandbox.execctl(&["image", "pull", &name]).refused("invalid_request"), &[why]);
        assert_eq!(Stored::of(sandbox).counts(), [0; 4]);
    };
    refused(&good, Some((&good.layers[0], &evil.layers[0])), "a layer should have");
    refused(&good, Some((&good.blobs()[1], &evil.blobs()[1])), "config should have");
    // It would take the place of the real layer in every later image.
    refused(
        &TestImage { layers: vec![gzip(&evil.layers[0])], ..good.clone() },
        None,
        "a layer's content should have",
    );
    refused(&TestImage { layers: Vec::new(), ..good }, None, "0 layers");
}

#[test]
fn a_pull_outlasts_failures_and_goes_on_from_where_a_connection_broke() {
    for knows_ranges in [true, false] {
        let (sandbox, seen) = (&Sandbox::new(None), [(); 2].map(|()| AtomicUsize::new(0)));
        let registry = Registry::with(move |heard, blob, client| {
            let is_layer = blob.len() > 100_000;
            match (
                is_layer,
                (is_layer || heard.path().contains("/manifests/"))
                    .then(|| seen[usize::from(is_layer)].fetch_add(1, SeqCst))?,
            ) {
                (_, 0) => Some(respond(client, "503 Unavailable", "", "")),
                (true, 1) => Some(send_half(blob, client).and(Err(io::ErrorKind::ConnectionReset.into()))),
                (true, _) if !knows_ranges => Some(respond(client, "200 OK", "", blob)),
                _ => None,
            }
        });
        assert_eq!(pulled(sandbox, &registry.push("1", &image())).read("word"), "hello");
        let ranges = Vec::from_iter(
            registry.take_for(&image().layers[0]).iter().map(|it| !it.header("range").is_empty()),
        );
        assert_eq!(ranges, [false, false, true]);
    }
}

#[test]
fn a_registry_that_keeps_failing_is_given_up() {
    let registry = Registry::with(|heard, _, client| {
        (heard.path() != "/v2/").then(|| respond(client, "500 Oops", "", ""))
    });
    assert_has(
        Sandbox::new(None).execctl(&["image", "pull", &registry.name("1")]).refused("io"),
        &["answered 500"],
    );
    assert_eq!(registry.server.take().iter().filter(|it| it.path() != "/v2/").count(), 5);
}

/// A proxy that leads every tunnel to `server`.
fn proxy_to(server: std::net::SocketAddr) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let tunnel = move |mut client: TcpStream| {
        let head = BufReader::new(&client).lines().map_while(io::Result::ok).take_while(|it| !it.is_empty());
        assert!(Vec::from_iter(head)[0].starts_with("CONNECT public.test:443"));
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        let mut server = TcpStream::connect(server)?;
        let (mut from, mut to) = (server.try_clone()?, client.try_clone()?);
        std::thread::spawn(move || io::copy(&mut from, &mut to));
        io::copy(&mut client, &mut server)
    };
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|it| drop(std::thread::spawn(move || tunnel(it))))
    });
    url
}

#[test]
fn a_distant_registry_is_reached_by_the_callers_proxy_and_cas_and_never_without_tls() {
    let plain = Registry::start();
    let realm = format!("WWW-Authenticate: Bearer realm=\"http://{}/token\"\r\n", plain.server.address);
    let careless = Registry::with(move |_, _, client| Some(respond(client, "401 Unauthorized", &realm, "")));
    let registry = Registry::start();
    registry.push("1", &image());
    let sandbox = &Sandbox::new(None);
    log_in(sandbox, "public.test", SECRET);
    let pull = |registry: &Registry, ca: Option<PathBuf>| {
        let mut execctl = sandbox.client();
        execctl
            .env("https_proxy", proxy_to(registry.server.address))
            .envs(ca.map(|it| ("SSL_CERT_FILE", it)));
        execctl.words("image pull public.test/app:1").run()
    };
    assert_has(pull(&registry, None).refused("denied"), &["SSL_CERT_FILE"]);
    pull(&registry, Some(Https::ca_in(&sandbox.home))).ok();
    pull(&careless, Some(Https::ca_in(&sandbox.home))).refused("io");
    assert!(plain.server.take().is_empty());
}

#[test]
fn a_registry_on_loopback_may_want_tls() {
    let sandbox = &Sandbox::new(None);
    let pull = |ca: Option<PathBuf>| {
        // As a server in Go answers plain HTTP, which is tried first.
        let registry = Registry::with(|heard, _, client| {
            (heard.connection == 0).then(|| respond(client, "400 Bad Request", "", ""))
        });
        let name = registry.push("1", &image()).replace("127.0.0.1", "localhost");
        sandbox.client().envs(ca.map(|it| ("SSL_CERT_FILE", it))).args(["image", "pull", &name]).run()
    };
    assert_has(pull(None).refused("denied"), &["cannot be trusted"]);
    pull(Some(Https::ca_in(&sandbox.home))).ok();
}
