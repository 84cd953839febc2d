//! The environment variables that pass from a caller to its commands. No others do, since they may hold secrets.

use std::collections::BTreeMap;

/// A set of variable names. A pattern may have one `*`, which matches anything.
pub struct Names(pub &'static [&'static str]);

/// Sent with `open`, `create` and `rebuild`: whatever may say where a toolchain is. The host keeps those it knows.
pub const FOR_WORKSPACE: Names = Names(&[
    "*HOME",
    "*PATH",
    "*ROOT",
    "*_DIR",
    "*_PREFIX",
    "*_INSTALL",
    "*ENV_VERSION",
    "*TOOLCHAIN",
    "VIRTUAL_ENV",
    "GIT_CONFIG_GLOBAL",
    "GOMODCACHE",
    "GOENV",
    "CONDARC",
    "*_CONFIG_FILE",
    "NPM_CONFIG_USERCONFIG",
    "npm_config_userconfig",
]);

/// Each names a file of CA certificates, or directories of them. Sent wherever `PATH` is.
pub const CERTIFICATES: Names = Names(&[
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "GIT_SSL_CAPATH",
    "CARGO_HTTP_CAINFO",
    "PIP_CERT",
    "NPM_CONFIG_CAFILE",
    "npm_config_cafile",
    "YARN_HTTPS_CA_FILE_PATH",
    "DENO_CERT",
    "CONDA_SSL_VERIFY",
    "BUNDLE_SSL_CA_CERT",
    "AWS_CA_BUNDLE",
]);

/// Where packages come from. [`registries`] gives them without their logins.
#[rustfmt::skip]
pub const REGISTRIES: Names = Names(&[
    "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST", "PIP_FIND_LINKS", "PIP_NO_INDEX", "PIPENV_PYPI_MIRROR",
    "UV_INDEX", "UV_INDEX_URL", "UV_DEFAULT_INDEX", "UV_EXTRA_INDEX_URL", "UV_INDEX_STRATEGY", "UV_FIND_LINKS",
    "UV_INSECURE_HOST", "UV_NATIVE_TLS", "UV_PYTHON_INSTALL_MIRROR", "POETRY_REPOSITORIES_*_URL", "PDM_PYPI_URL",
    "CONDA_CHANNELS", "CONDA_CHANNEL_ALIAS",
    "NPM_CONFIG_*REGISTRY", "npm_config_*registry", "pnpm_config_registry", "YARN_REGISTRY",
    "YARN_NPM_REGISTRY_SERVER", "YARN_UNSAFE_HTTP_WHITELIST", "BUN_CONFIG_REGISTRY", "COREPACK_NPM_REGISTRY",
    "NVM_NODEJS_ORG_MIRROR", "FNM_NODE_DIST_MIRROR", "PLAYWRIGHT_DOWNLOAD_HOST",
    "GOPROXY", "GONOPROXY", "GOPRIVATE", "GOSUMDB", "GONOSUMDB", "GOINSECURE", "GOFLAGS",
    "CARGO_REGISTRIES_*_INDEX", "CARGO_REGISTRIES_*_PROTOCOL", "CARGO_REGISTRY_DEFAULT",
    "CARGO_NET_GIT_FETCH_WITH_CLI", "RUSTUP_DIST_SERVER", "RUSTUP_UPDATE_ROOT", "MVNW_REPOURL", "BUNDLE_MIRROR__*",
]);

/// Options for the JVM, among which is its file of CA certificates. [`registries`] gives the harmless ones.
pub const JAVA_OPTIONS: Names =
    Names(&["JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "JAVA_OPTS", "MAVEN_OPTS", "GRADLE_OPTS"]);
/// The option that names that file.
pub const TRUST_STORE: &str = "-Djavax.net.ssl.trustStore=";

/// Sent with `exec` and `git`, together with [`LOCALE`], [`GIT_IDENTITY`], [`CERTIFICATES`] and [`registries`].
pub const FOR_COMMAND: Names = Names(&["PATH", "TERM", "COLORTERM", "EMAIL"]);

/// What an execd without a host passes on from its own environment, together with [`LOCALE`] and [`GIT_PERSON`].
pub const FOR_STANDALONE: Names = Names(&["PATH", "HOME", "USER", "LOGNAME", "TMPDIR", "GIT_CONFIG_SYSTEM"]);

/// The language and the time zone.
pub const LOCALE: Names = Names(&["LANG", "LANGUAGE", "LC_*", "TZ"]);

/// Who commits, and when. The `git` action takes no `GIT_` variable from a caller but these and [`CERTIFICATES`].
pub const GIT_IDENTITY: Names = Names(&["GIT_AUTHOR_*", "GIT_COMMITTER_*"]);

/// The same without the dates, which would go stale in a process that lasts.
pub const GIT_PERSON: Names =
    Names(&["GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL"]);

/// The `TERM` of a command that has a terminal, unless its caller names another.
pub const DEFAULT_TERM: &str = "xterm-256color";

impl Names {
    /// Whether any pattern matches `name`.
    pub fn contains(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| matches(pattern, name))
    }
}

/// Whether `name` fits a pattern with at most one `*`.
pub fn matches(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => name == pattern,
    }
}

/// How many bytes of names [`withheld`] gives.
pub const WITHHELD_BYTES: usize = 4 << 10;

/// The upper-case names of this process's variables that are not among those `passed`.
pub fn withheld(passed: &BTreeMap<String, String>) -> Vec<String> {
    let is_upper = |name: &str| name.bytes().all(|it| matches!(it, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
    let names = std::env::vars_os().filter(|(_, value)| !value.is_empty());
    let names = names.filter_map(|(name, _)| name.into_string().ok());
    let mut bytes = 0;
    let fits = |name: &String| {
        bytes += name.len() + 2;
        bytes <= WITHHELD_BYTES
    };
    names.filter(|name| is_upper(name) && !passed.contains_key(name)).take_while(fits).collect()
}

/// This process's variables that are in any of `sets`, except those that are not UTF-8.
pub fn own(sets: &[Names]) -> BTreeMap<String, String> {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, _)| sets.iter().any(|set| set.contains(name)))
        .collect()
}

/// This process's [`REGISTRIES`] and [`JAVA_OPTIONS`], without their logins.
pub fn registries() -> impl Iterator<Item = (String, String)> {
    own(&[REGISTRIES, JAVA_OPTIONS]).into_iter().map(|(name, value)| {
        let value = without_logins(&name, &value);
        (name, value)
    })
}

/// The value of a setting that names registries, without what its URLs have to log in with.
///
/// A name and password go, and so does a query. What looks like a token in a path becomes `TOKEN`, so that the
/// registry refuses the request: with no setting at all, the tool would take a public package of the same name.
pub fn without_logins(name: &str, value: &str) -> String {
    if name == "GOFLAGS" {
        // The linker's `-X` sets a string in the program, often to a key.
        let is_plain = |flag: &&str| flag.starts_with('-') && !flag.contains("-X") && !flag.contains(QUOTES);
        return Vec::from_iter(value.split_whitespace().filter(is_plain)).join(" ");
    }
    if JAVA_OPTIONS.contains(name) || name.ends_with(".jvmargs") {
        let is_plain = |option: &&str| PLAIN_JAVA_OPTIONS.contains(option) && !option.contains(QUOTES);
        return Vec::from_iter(value.split_whitespace().filter(is_plain)).join(" ");
    }
    let mut parts = value.split("://");
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let word = part.split(char::is_whitespace).next().unwrap_or_default();
        // A password may hold any character. After a slash, an `@` starts a scope of npm's.
        let login = word.rmatch_indices('@').find(|(at, _)| !word[..*at].ends_with('/')).map(|(at, _)| at);
        let login = login.filter(|at| !plain.ends_with("ssh") || word[..*at].contains(':'));
        let rest = &part[login.map_or(0, |at| at + 1)..];
        let end = rest.find(|it: char| it.is_whitespace() || ",|".contains(it) || QUOTES.contains(&it));
        let (url, after) = rest.split_at(end.unwrap_or(rest.len()));
        let names = Vec::from_iter(url.split('?').next().unwrap_or_default().split('/'));
        plain.extend(["://", names[0]]);
        for pair in names.windows(2) {
            // conda's follows `/t/`.
            plain.extend(["/", if pair[0] == "t" || is_token(pair[1]) { "TOKEN" } else { pair[1] }]);
        }
        plain += after;
    }
    plain
}

/// Any other system property may be a password. This password is every JDK's.
const PLAIN_JAVA_OPTIONS: Names = Names(&[
    "-X*",
    "--add-opens=*",
    "--add-exports=*",
    "-Dfile.encoding=*",
    "-Djava.awt.headless=*",
    "-Djava.net.prefer*",
    "-Djavax.net.ssl.trustStore=*",
    "-Djavax.net.ssl.trustStoreType=*",
    "-Djavax.net.ssl.trustStorePassword=changeit",
]);
const QUOTES: [char; 2] = ['"', '\''];

/// Whether this part of a URL's path is long and random, as no name of a repository is.
fn is_token(name: &str) -> bool {
    name.split(['-', '_', '.']).any(|run| {
        let has = |kind: fn(&u8) -> bool| run.as_bytes().iter().any(kind);
        let is_mixed = has(u8::is_ascii_uppercase) && has(u8::is_ascii_lowercase);
        has(u8::is_ascii_digit) && run.len() >= if is_mixed { 16 } else { 24 }
    })
}
