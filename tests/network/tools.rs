//! Real tools find their way by themselves: they fetch from an allowed server, and are denied another.

use super::*;

/// A sandbox, and a server of what `publish` leaves in the directory where it runs with `$URL` set.
struct Registry {
    sandbox: Sandbox,
    server: Server,
    path: String,
}

impl Registry {
    /// `bin` goes first on the PATH.
    fn new(bin: &str, needs: &str, publish: &str) -> Option<Self> {
        let (sandbox, path) = (Sandbox::new(None), format!("{bin}:/usr/local/bin:/usr/bin:/bin"));
        let site = sandbox.outside.mkdir("site");
        let server = Server::at("127.0.0.2:0", Some(site.root.clone()));
        let outside = |line| {
            let mut sh = site.command("sh");
            sh.env("PATH", &path)
                .env("HOME", &sandbox.home.root)
                .env("URL", format!("http://{}", server.address));
            sh.args(["-ec", line]).run()
        };
        if outside(needs).code != Some(0) {
            skip(&format!("`{needs}` fails on this machine"));
            return None;
        }
        outside(publish).ok();
        Some(Self { sandbox, server, path })
    }

    /// Requires that `fetch` prints `fetched` with the server as `$URL`, and is denied another.
    #[track_caller]
    fn serves(&self, flags: &[&str], fetch: &str) {
        let run = |url: String, json: &[&str]| {
            let mut execctl = self.sandbox.client();
            execctl.env("PATH", &self.path).args(self.server.allowed().split(' ')).args(flags).args(json);
            execctl.args(["run", "--env", &url, "sh", "-ec", fetch]).run()
        };
        let denied = run("URL=https://registry.test".into(), &["--json"]).json();
        let is_registry = |rule: &&str| ["registry.test:443", "registry.test"].contains(rule);
        assert!(wanted(&denied["exec"]).iter().any(is_registry), "{denied}");
        assert_has(&run(format!("URL=http://{}", self.server.address), &[]).ok(), &["fetched"]);
    }
}

#[test]
fn git_clones() {
    let publish =
        "git init -q it; cd it; echo fetched > f; git add f; git commit -qm one; git update-server-info";
    let Some(registry) = Registry::new("/usr/bin", "git --version", publish) else { return };
    registry.serves(&[], "git clone -q $URL/it/.git it; cat it/f");
}

#[test]
fn pip_installs() {
    let publish = r#"mkdir it-1.dist-info it; echo 'print("fetched")' > it.py
        cd it-1.dist-info; touch RECORD; printf 'Metadata-Version: 2.1\nName: it\nVersion: 1\n' > METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > WHEEL; cd ..
        python3 -m zipfile -c it/it-1-py3-none-any.whl it.py it-1.dist-info
        echo '<!DOCTYPE html><a href=it-1-py3-none-any.whl>it</a>' > it/index"#;
    let Some(registry) = Registry::new("/usr/bin", "python3 -m pip --version", publish) else { return };
    let install =
        "PIP_CONFIG_FILE=/dev/null python3 -m pip install -q --retries 0 --disable-pip-version-check";
    registry.serves(&[], &format!("{install} -i $URL --target lib it; python3 lib/it.py"));
}

#[test]
fn npm_installs() {
    let publish = r#"mkdir package; echo 'console.log("fetched")' > package/index.js
        it='"name": "it", "version": "1.0.0"'; echo "{$it}" > package/package.json; tar czf it.tgz package
        printf '{"name": "it", "versions": {"1.0.0": {%s, "dist": {"tarball": "%s"}}}}' "$it" $URL/it.tgz > it"#;
    let Some(registry) = Registry::new("/usr/bin", "command -v npm", publish) else { return };
    let install = "npm install --silent --no-audit --no-update-notifier --fetch-retries 0 --registry $URL it";
    registry.serves(&[], &format!("echo {{}} > package.json; {install}; node -e 'require(\"it\")'"));
}

#[test]
fn cargo_fetches() {
    let toolchain = Path::new(env!("CARGO")).ancestors().nth(2).unwrap().to_str().unwrap();
    let publish = r#"mkdir -p it-1.0.0/src 2; echo '// fetched' > it-1.0.0/src/lib.rs
        printf '[package]\nname = "it"\nversion = "1.0.0"\n' > it-1.0.0/Cargo.toml; tar czf it.crate it-1.0.0
        printf '{"dl": "%s/{crate}.crate"}' $URL > config.json; sum=$(sha256sum it.crate | cut -c -64)
        printf '{"name": "it", "vers": "1.0.0", "deps": [], "features": {}, "cksum": "%s"}' $sum > 2/it"#;
    let Some(registry) = Registry::new(&format!("{toolchain}/bin"), "rustc -V", publish) else { return };
    let manifest = "[package]\nname = 'user'\n[dependencies]\nit = { version = '1', registry = 'own' }\n";
    registry.sandbox.tree.write("Cargo.toml", manifest);
    registry.sandbox.tree.write("src/lib.rs", "");
    let fetch = "CARGO_NET_RETRY=0 CARGO_REGISTRIES_OWN_INDEX=sparse+$URL/ cargo fetch -q
        cat ~/.cargo/registry/src/*/it-1.0.0/src/lib.rs";
    registry.serves(&["--allow-read", toolchain], fetch);
}

/// `EXECD_TEST_NODE` names another installation of Node to try.
fn node() -> String {
    std::env::var("EXECD_TEST_NODE").unwrap_or("/usr".into())
}

#[test]
fn nodes_fetch_fetches_and_says_nothing_else() {
    let (node, needs) = (node(), "node -e fetch");
    let Some(registry) = Registry::new(&format!("{node}/bin"), needs, "echo fetched > page") else { return };
    let fetch = "node -e 'fetch(process.env.URL + \"/page\").then(it => it.text()).then(console.log)'";
    registry.serves(&["--allow-read", &node], &format!("test -z \"$(node -e '' 2>&1)\"; {fetch}"));

    let script = "http.createServer((_, it) => it.end()).unref().listen(3000, '127.0.0.1');
        fetch('http://127.0.0.1:3000').then(() => fetch('https://a.test')).catch(() => {})";
    let node_itself = format!("{node}/bin/node");
    let with_no_rule =
        Sandbox::new(None).execctl(&["--json", "--allow-read", &node, "run", &node_itself, "-e", script]);
    assert_eq!(wanted(&with_no_rule.json()["exec"]), ["a.test"]);
}

#[test]
fn a_tls_session_passes_through_and_its_certificate_is_checked() {
    let (node, needs) = (node(), "openssl version; node -e fetch");
    let publish = "echo fetched > page; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
        -keyout key -out cert -subj /CN=it -addext subjectAltName=IP:127.0.0.2";
    let Some(Registry { sandbox, .. }) = Registry::new(&format!("{node}/bin"), needs, publish) else {
        return;
    };
    let mut serve = sandbox.outside.command("openssl");
    serve.words("s_server -WWW -no_dhe -accept 127.0.0.2:0 -key key -cert cert").stderr(Stdio::null());
    let mut server =
        Background(serve.current_dir(sandbox.outside.path("site")).stdout(Stdio::piped()).spawn().unwrap());
    let address = server.0.line().replace("ACCEPT ", "");
    fs::copy(sandbox.outside.path("site/cert"), sandbox.tree.path("cert")).unwrap();
    let line = format!(
        "page=https://{address}/page; curl -sS --cacert cert $page
        for trusted in cert ''; do NODE_EXTRA_CA_CERTS=$trusted {node}/bin/node -e \
            \"fetch('$page').then(it => it.text(), it => it.cause.code).then(it => console.log(it.trim()))\"
        done"
    );
    let ran = sandbox.ctl_sh(&format!("--allow-read {node} --allow-net {address} run"), &line);
    assert_eq!(ran.ok(), "fetched\nfetched\nDEPTH_ZERO_SELF_SIGNED_CERT\n");
}

#[test]
fn the_proxy_fetches_an_https_url_from_a_server_that_the_caller_trusts() {
    let publish = "echo fetched > page
        new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        $new -keyout ca.key -out ca -subj /CN=ca -addext subjectAltName=IP:127.0.0.2
        $new -keyout it.key -out it -subj /CN=it -CA ca -CAkey ca.key -addext basicConstraints=CA:FALSE \
            -addext subjectAltName=IP:127.0.0.2";
    let Some(Registry { sandbox, .. }) = Registry::new("/usr/bin", "openssl version", publish) else {
        return;
    };
    for (ip, own, trusted, answer) in [
        ("127.0.0.2", "it", "ca", "fetched"),
        ("127.0.0.2", "it", "page", "UnknownIssuer"),
        ("127.0.0.3", "it", "ca", "not valid for"),
        ("127.0.0.2", "ca", "ca", "fetched"),
        ("127.0.0.2", "ca", "it", "invalid peer certificate"),
        ("127.0.0.3", "ca", "ca", "not valid for"),
    ] {
        let (mut serve, site) = (sandbox.outside.command("openssl"), sandbox.outside.path("site"));
        serve
            .words(&format!("s_server -WWW -no_dhe -accept {ip}:0 -key {own}.key -cert {own}"))
            .stderr(Stdio::null());
        let mut server = Background(serve.current_dir(&site).stdout(Stdio::piped()).spawn().unwrap());
        let address = server.0.line().replace("ACCEPT ", "");
        let fetch =
            format!("--allow-net {ip} run -- curl -s --request-target https://{address}/page {address}");
        assert_has(
            &sandbox.client().env("SSL_CERT_FILE", site.join(trusted)).words(&fetch).run().ok(),
            &[answer],
        );
    }
}
