//! The owner's registry settings and CA files come along, and their tokens and keys do not.

use super::*;

/// A setting's name, its value, and what is left of that.
#[rustfmt::skip]
pub const LOGINS: &[(&str, &str, &str)] = &[
    ("PIP_INDEX_URL", "https://me:canary@a.example/simple/", "https://a.example/simple/"),
    ("UV_INDEX_URL", "https://me@corp:ca/na@ry@a.example:8/x?key=canary", "https://a.example:8/x"),
    ("UV_INDEX", "a=https://canary@a.example b=https://me:canary@b.example", "a=https://a.example b=https://b.example"),
    ("GOPROXY", "https://me:can,ary@a.example|https://canary@b.example,direct", "https://a.example|https://b.example,direct"),
    ("GOFLAGS", "-mod=mod -ldflags=-X=main.key=canary -tags=a,b", "-mod=mod -tags=a,b"),
    ("npm_config_registry", "https://a.example/Canary0123456789/npm-2024/@scope/", "https://a.example/TOKEN/npm-2024/@scope/"),
    ("MAVEN_OPTS", "-Xmx1g -Da=canary -Djavax.net.ssl.trustStorePassword=canary", "-Xmx1g"),
    ("CONDA_CHANNELS", "https://a.example/t/canary/it", "https://a.example/t/TOKEN/it"),
    ("CARGO_REGISTRIES_OWN_INDEX", "ssh://git@a.example/index", "ssh://git@a.example/index"),
];

#[test]
fn variables_that_name_a_registry_come_with_each_call_without_their_logins() {
    let sandbox = &Sandbox::new(None);
    let holder = sandbox.hold();
    let mut env = Vec::from_iter(LOGINS.iter().map(|it| (it.0, it.1)));
    env.extend(["NPM_TOKEN", "UV_INDEX_A_PASSWORD", "CARGO_REGISTRIES_OWN_TOKEN"].map(|name| (name, SECRET)));
    let seen = sh_in(sandbox, &env, "env").ok();
    LOGINS.iter().for_each(|(name, _, left)| assert_has(&seen, &[&format!("{name}={left}\n")]));
    assert!(!seen.contains("anary"), "{seen}");
    assert_eq!(sandbox.sh("echo $GOPROXY").ok(), "\n");
    finish(holder).ok();
}

/// A file, what the owner has in it, and its copy.
#[rustfmt::skip]
const FILES: &[(&str, &str, &str)] = &[
    (".npmrc",
     "registry = https://me:canary@a.example/ ; canary\n@s:registry=https://b.example/\n//a.example/:_authToken=canary\n\
      # canary\n_auth=canary\nnew-kind=canary\nignore-scripts=true",
     "registry = https://a.example/\n@s:registry=https://b.example/\nignore-scripts=true\n"),
    (".config/pnpm/rc", "registry=https://a.example/\ntokenHelper=canary", "registry=https://a.example/\n"),
    (".yarnrc", "\"@s:registry\" \"https://canary@a.example\"\nusername canary", "\"@s:registry\" \"https://a.example\"\n"),
    (".yarnrc.yml",
     "npmAuthToken: canary\nnpmScopes:\n  a:\n    npmAuthIdent: canary\n  b:\n    npmAuthToken: |\n      canary\n    \
      npmRegistryServer: \"https://b.example\" # canary\n  c: {npmAuthToken: canary}\nunsafeHttpWhitelist:\n- a.example",
     "npmScopes:\n  b:\n    npmRegistryServer: \"https://b.example\"\nunsafeHttpWhitelist:\n- a.example\n"),
    (".bunfig.toml", "[install]\nregistry = { url = 'https://a.example', token = 'canary' }", "[install.registry]\nurl = \"https://a.example\"\n"),
    (".config/pip/pip.conf",
     "[global]\nproxy = me:canary@p\n  canary\nindex_url: https://me:canary@a.example\nextra-index-url =\n  https://canary@b.example\n[x]\ny=canary",
     "[global]\nindex-url = https://a.example\nextra-index-url = \n    https://b.example\n"),
    (".config/uv/uv.toml", "publish-token = 'canary'\n[[index]]\nurl = 'https://me:canary@a.example'\ndefault = true",
     "[[index]]\ndefault = true\nurl = \"https://a.example\"\n"),
    (".config/pypoetry/config.toml", "[virtualenvs]\nin-project = true\n[pypi-token]\npypi = 'canary'", "[virtualenvs]\nin-project = true\n"),
    (".condarc", "channels: [https://a.example/t/canary/it,\n  defaults]\nproxy_servers:\n  https: canary",
     "channels: [https://a.example/t/TOKEN/it, defaults]\n"),
    (".gemrc", "---\n:sources:\n- https://me:canary@a.example/\n:rubygems_api_key: canary", ":sources:\n- https://a.example/\n"),
    (".config/go/env", "GOPROXY=https://me:canary@a.example,direct\nGOAUTH=canary", "GOPROXY=https://a.example,direct\n"),
    (".config/mise/config.toml", "[env]\nA = 'canary'\n[tools]\nnode = '22'", "[tools]\nnode = \"22\"\n"),
    (".tool-versions", "nodejs 22.1.0 # canary\ncanary", "nodejs 22.1.0\n"),
    (".gradle/gradle.properties", "signing.key=canary\\\norg.gradle.daemon=canary\norg.gradle.jvmargs=-Xmx2g -Da=canary",
     "org.gradle.jvmargs=-Xmx2g\n"),
    (".m2/settings.xml",
     "<?xml version='1.0'?><settings xmlns='x'><servers><server><id>m</id><password>canary</password></server></servers>\n\
      <!-- canary --><mirrors><mirror><url>https://me:canary@a.example/a&amp;b</url></mirror></mirrors>\n\
      <profiles><profile><properties><a>canary</a></properties></profile></profiles></settings>",
     "<settings><mirrors><mirror><url>https://a.example/a&amp;b</url>\n</mirror>\n</mirrors>\n</settings>\n"),
];

#[test]
fn a_settings_file_is_copied_with_only_its_harmless_keys_however_it_was_saved() {
    each_user(|sandbox| {
        let all = format!("cd; cat {}", Vec::from_iter(FILES.iter().map(|it| it.0)).join(" "));
        let wanted = String::from_iter(FILES.iter().map(|it| it.2));
        sandbox.ctl("branch create b").ok();
        let holders = [sandbox.hold(), sandbox.begin("--branch b run", "echo up; cat")];
        let seen =
            |line: &str| [&["--branch", "b"][..], &[]].map(|flags| sandbox.sh_with(flags, line).text());
        assert_eq!(seen(&all), [""; 2]);

        FILES.iter().for_each(|(path, text, _)| sandbox.home.write(path, text));
        seen(&all).iter().for_each(|it| assert_eq!(*it, wanted));
        for (path, text, _) in FILES {
            sandbox.home.write(
                path,
                format!("\u{feff}{text}\n").replace('\n', "\r\n").replace("a.example", "c.example"),
            );
        }
        seen(&all).iter().for_each(|it| assert_eq!(*it, wanted.replace("a.example", "c.example")));
        assert_eq!(seen("grep -Rsh canary ~"), [""; 2]);
        FILES.iter().for_each(|(path, ..)| fs::remove_file(sandbox.home.path(path)).unwrap());
        assert_eq!(seen(&all), [""; 2]);
        holders.into_iter().for_each(|holder| _ = finish(holder).ok());
    });
}

#[test]
fn a_copy_that_a_command_has_changed_is_kept_and_none_is_written_through_a_link() {
    each_user(|sandbox| {
        sandbox.home.write(".npmrc", "registry=https://a.example\n");
        let target = sandbox.outside.mkdir("target");
        sandbox.sh(&format!("echo own=1 >> ~/.npmrc; ln -s {} ~/.pip", path_str(&target))).ok();
        sandbox.home.write(".npmrc", "registry=https://b.example\n");
        sandbox.home.write(".pip/pip.conf", "[global]\ntimeout = 1\n");
        sandbox.home.write(".config/uv/uv.toml", "[[");
        assert_eq!(sandbox.sh("cat ~/.npmrc").ok(), "registry=https://a.example\nown=1\n");
        assert!(!target.has("pip.conf"));
        let notes = sandbox.hello()["notes"].to_string();
        assert_has(&notes, &[".npmrc is not copied", "pip.conf is not copied", "uv.toml cannot be read"]);
    });
}

#[test]
fn npm_pip_go_and_maven_ask_the_owners_registry_without_a_login() {
    skip_unless!(["npm", "go", "mvn"].iter().all(|it| installed(it)));
    let (sandbox, server) =
        (Sandbox::new(is_root().then_some(ORDINARY)), Server::at("127.0.0.2:0", Some("/nowhere".into())));
    let (at, home) = (server.address, &sandbox.home);
    home.write(
        ".npmrc",
        format!("registry=http://{at}/npm/\n//{at}/npm/:_authToken=canary\nfetch-retries=0\n"),
    );
    home.write(
        ".config/pip/pip.conf",
        format!("[global]\nindex-url = http://me:canary@{at}/pip/\nretries = 0\n"),
    );
    sandbox.as_owner(&format!("go env -w GOPROXY=http://me:canary@{at}/go GOSUMDB=off"));
    let mirror = format!("<mirror><id>m</id><mirrorOf>*</mirrorOf><url>http://{at}/maven</url></mirror>");
    let login = "<server><id>m</id><username>me</username><password>canary</password></server>";
    home.write(
        ".m2/settings.xml",
        format!("<settings><servers>{login}</servers><mirrors>{mirror}</mirrors></settings>"),
    );
    let line =
        "npm view it & /usr/bin/python3 -m pip download --disable-pip-version-check it & mvn -q a:b:1:c &
        go env -w GOFLAGS=-mod=mod && go install example.com/it@v1.0.0; wait";
    let ran = sandbox.ctl_sh(&format!("{} run", server.allowed()), line);
    let heads = server.heads().concat();
    for asked in ["GET /npm/it", "GET /pip/it", "GET /go/example.com/it", "GET /maven/a/b"] {
        assert!(heads.contains(asked), "{asked}\n{heads}\n{}{}", ran.text(), ran.stderr);
    }
    assert!(!heads.to_lowercase().contains("authorization"), "{heads}");
}

#[test]
fn a_private_ca_is_trusted_and_its_key_stays_out() {
    skip_unless!(installed("openssl"));
    each_user(|sandbox| {
        let make = |name: &str| {
            sandbox.as_owner(&format!(
                "openssl req -x509 -newkey ed25519 -nodes -subj /CN={name} -keyout ../key -out {name}.pem 2>&1
                mkdir -p ~/certs ../cas; for at in ~/certs ../cas; do cat ../key {name}.pem > $at/{name}.pem; done
                openssl rehash ../cas"
            ))
        };
        make("one");
        sandbox.home.write("certs/other", SECRET);
        sandbox.ctl("branch create b").ok();
        let holder = sandbox.hold();
        let (file, dir) =
            (path_str(sandbox.home.path("certs/one.pem")), path_str(sandbox.outside.path("cas")));
        let verify = |name: &str, value: &str, line: &str| {
            for flags in [&[][..], &["--branch", "b"]] {
                let line = format!("{line} && ! grep -Rs -e PRIVATE -e canary ~ {dir} /.execd");
                sandbox
                    .client()
                    .env(name, value)
                    .args(flags)
                    .args(["run", "--", "sh", "-c", &line])
                    .run()
                    .ok();
            }
        };
        sandbox.all_fail(&[], &["openssl verify one.pem"]);
        verify("SSL_CERT_FILE", &file, "openssl verify one.pem");
        verify("SSL_CERT_DIR", &dir, "openssl verify one.pem");
        // Renewed, and named by a file.
        make("one");
        verify("NODE_EXTRA_CA_CERTS", &file, "openssl verify -CAfile $NODE_EXTRA_CA_CERTS one.pem");
        for (name, path, text) in [
            ("npm", ".npmrc", "cafile=CA"),
            ("cargo", ".cargo/config.toml", "[http]\ncainfo = 'CA'"),
            ("pip", ".config/pip/pip.conf", "[global]\ncert = CA"),
        ] {
            make(name);
            let ca = path_str(sandbox.home.path(format!("certs/{name}.pem")));
            sandbox.home.write(path, text.replace("CA", &ca));
            verify("A", "", &format!("openssl verify -CAfile {ca} {name}.pem"));
        }
        sandbox.home.write(".gitconfig", format!("[http]\nsslCAInfo = {file}\n"));
        verify("A", "", "openssl verify -CAfile $(git config http.sslCAInfo) one.pem");
        sandbox.client().env("GIT_SSL_CAINFO", &file).words("git -- version").run().ok();
        finish(holder).ok();
    });
}

#[test]
fn a_trust_store_of_javas_is_shown_unless_it_holds_a_key() {
    skip_unless!(installed("keytool") && installed("openssl"));
    let sandbox = &Sandbox::new(None);
    sandbox.as_owner(
        "cd; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=it -keyout key -out ca 2>&1
        openssl pkcs12 -export -inkey key -in ca -passout pass:changeit -out key.pkcs12
        for type in jks pkcs12; do keytool -importcert -noprompt -file ca -keystore ca.$type -storetype $type -storepass changeit; done
        keytool -genkeypair -keyalg EC -dname CN=it -keystore key.jks -storetype jks -storepass changeit -keypass changeit",
    );
    for name in ["ca.jks", "ca.pkcs12", "key.jks", "key.pkcs12"] {
        let store = sandbox.home.path(name);
        let options = format!(
            "-Djavax.net.ssl.trustStore={} -Djavax.net.ssl.trustStorePassword=changeit",
            path_str(&store)
        );
        assert_eq!(sh_in(sandbox, &[("MAVEN_OPTS", &options)], "echo $MAVEN_OPTS").ok().trim(), options);
        let wanted = if name.starts_with("ca") { fs::read(store).unwrap() } else { Vec::new() };
        assert_eq!(sandbox.sh(&format!("cat ~/{name}")).stdout, wanted, "{name}");
    }
}
