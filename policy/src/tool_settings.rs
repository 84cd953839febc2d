//! Which of the owner's settings files a cell gets a copy of, and which keys a copy keeps.
//!
//! A key that is not listed here is left out, so a new kind of token needs no change to stay outside.

/// One file of settings.
pub struct SettingsFile {
    /// Where it is under the home directory, and where the copy goes.
    pub usual: &'static str,
    /// The variables that name another file in its place.
    pub variables: &'static [&'static str],
    pub format: Format,
    /// The keys that are kept. `/` leads into a table or element, and each name may have one `*`.
    pub keys: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    /// A key and its value on each line. Sections, as in an INI file, are kept.
    Lines,
    /// The same, but an indented line goes on from the last, as Python reads it.
    Python,
    /// As `Lines`, with Java's backslashes.
    Properties,
    Toml,
    Yaml,
    Xml,
    /// Names and versions of tools. It has no keys.
    Versions,
    Ssh,
    /// It has no keys either.
    KnownHosts,
}

/// The keys whose value is a file of CA certificates, or a directory of them.
pub const CERTIFICATE_KEYS: &str = "cafile cainfo cert httpsCaFilePath caFilePath ssl_verify :ssl_ca_cert BUNDLE_SSL_CA_CERT \
    systemProp.javax.net.ssl.trustStore";

const NPM: &str = "registry @*:registry replace-registry-host ca ca[] cafile strict-ssl disturl *_mirror *-mirror fetch-* \
    audit fund update-notifier ignore-scripts engine-strict legacy-peer-deps save-exact save-prefix package-lock \
    prefer-offline before min-release-age minimum-release-age node-linker shamefully-hoist auto-install-peers \
    strict-peer-dependencies package-import-method manage-package-manager-versions network-timeout";
const PNPM: &str =
    "registry registries/* cafile strictSsl ignoreScripts minimumReleaseAge nodeLinker saveExact";
const YARN: &str = "npmRegistryServer npmScopes/*/npmRegistryServer httpsCaFilePath caFilePath enableStrictSsl \
    unsafeHttpWhitelist enableScripts enableTelemetry enableGlobalCache nodeLinker httpTimeout npmMinimalAgeGate";
const BUN: &str = "install/registry install/registry/url install/scopes/* install/scopes/*/url install/cafile \
    install/exact install/linker install/minimumReleaseAge";
const PIP: &str = "index index-url extra-index-url no-index find-links trusted-host cert timeout default-timeout \
    retries require-virtualenv break-system-packages disable-pip-version-check only-binary prefer-binary";
const UV: &str = "index/name index/url index/default index/explicit index/format index-url extra-index-url \
    find-links no-index index-strategy allow-insecure-host native-tls exclude-newer link-mode python-preference \
    python-downloads python-install-mirror pip/index-url pip/extra-index-url pip/find-links pip/no-index";
const POETRY: &str = "repositories/*/url virtualenvs/create virtualenvs/in-project virtualenvs/options/* \
    virtualenvs/prefer-active-python virtualenvs/use-poetry-python installer/max-workers installer/parallel \
    keyring/enabled";
const CONDA: &str = "channels default_channels channel_alias channel_priority custom_channels/* \
    custom_multichannels/* ssl_verify solver always_yes auto_activate*";
const GO: &str = "GOPROXY GONOPROXY GOPRIVATE GOSUMDB GONOSUMDB GOINSECURE GOVCS GOFLAGS GOTOOLCHAIN GO111MODULE \
    GOPATH GOMODCACHE GOBIN GOOS GOARCH GOAMD64 GOEXPERIMENT CGO_ENABLED CC CXX";
const MAVEN: &str = "offline interactiveMode pluginGroups/pluginGroup activeProfiles/activeProfile \
    mirrors/mirror/id mirrors/mirror/name mirrors/mirror/url mirrors/mirror/mirrorOf* mirrors/mirror/layout \
    mirrors/mirror/blocked profiles/profile/id profiles/profile/activation/* profiles/profile/activation/os/* \
    profiles/profile/activation/file/* profiles/profile/activation/property/* profiles/profile/properties/maven.compiler.* \
    profiles/profile/*epositories/*/id profiles/profile/*epositories/*/name profiles/profile/*epositories/*/url \
    profiles/profile/*epositories/*/layout profiles/profile/*epositories/*/releases/* \
    profiles/profile/*epositories/*/snapshots/*";
const GRADLE: &str = "org.gradle.caching org.gradle.configuration-cache org.gradle.configureondemand \
    org.gradle.console org.gradle.daemon org.gradle.java.home org.gradle.java.installations.* org.gradle.jvmargs \
    org.gradle.parallel org.gradle.warning.mode org.gradle.workers.max kotlin.daemon.jvmargs \
    systemProp.javax.net.ssl.trustStore systemProp.javax.net.ssl.trustStoreType *RepoUrl *RepositoryUrl *MirrorUrl *repoUrl *mirrorUrl";
const GEM: &str = ":sources :ssl_ca_cert :update_sources :verbose :backtrace";
const BUNDLER: &str = "BUNDLE_MIRROR__* BUNDLE_SSL_CA_CERT BUNDLE_JOBS BUNDLE_RETRY BUNDLE_PATH";
const MISE: &str = "tools/* tools/*/version settings/experimental settings/idiomatic_version_file* \
    settings/legacy_version_file";
/// Nothing that names a key or a program.
const SSH: &str = "hostname port user hostkeyalias addressfamily checkhostip stricthostkeychecking hostkeyalgorithms \
    pubkeyacceptedalgorithms pubkeyacceptedkeytypes kexalgorithms ciphers macs connecttimeout serveralive* proxyjump";

const fn file(usual: &'static str, format: Format, keys: &'static str) -> SettingsFile {
    SettingsFile { usual, variables: &[], format, keys }
}

const fn movable(variables: &'static [&'static str], file: SettingsFile) -> SettingsFile {
    SettingsFile { variables, ..file }
}

/// Those of the private home.
pub const IN_HOME: &[SettingsFile] = &[
    movable(&["NPM_CONFIG_USERCONFIG", "npm_config_userconfig"], file(".npmrc", Format::Lines, NPM)),
    file(".config/pnpm/rc", Format::Lines, NPM),
    file(".config/pnpm/config.yaml", Format::Yaml, PNPM),
    file(".yarnrc", Format::Lines, NPM),
    file(".yarnrc.yml", Format::Yaml, YARN),
    file(".bunfig.toml", Format::Toml, BUN),
    file(".pip/pip.conf", Format::Python, PIP),
    movable(&["PIP_CONFIG_FILE"], file(".config/pip/pip.conf", Format::Python, PIP)),
    movable(&["UV_CONFIG_FILE"], file(".config/uv/uv.toml", Format::Toml, UV)),
    file(".config/pypoetry/config.toml", Format::Toml, POETRY),
    file(".config/pypoetry/auth.toml", Format::Toml, "certificates/*/cert"),
    movable(&["CONDARC"], file(".condarc", Format::Yaml, CONDA)),
    movable(&["GOENV"], file(GO_ENV, Format::Lines, GO)),
    file(".gemrc", Format::Yaml, GEM),
    file(".bundle/config", Format::Yaml, BUNDLER),
    movable(&["MISE_GLOBAL_CONFIG_FILE"], file(".config/mise/config.toml", Format::Toml, MISE)),
    file(".asdfrc", Format::Lines, "legacy_version_file"),
    file(".tool-versions", Format::Versions, ""),
    file(".ssh/config", Format::Ssh, SSH),
    file(".ssh/known_hosts", Format::KnownHosts, ""),
];
pub const GO_ENV: &str = ".config/go/env";

/// Those of toolchains, by their names there. A toolchain has one if its rules hide that name.
pub const IN_TOOLCHAINS: &[SettingsFile] =
    &[file("settings.xml", Format::Xml, MAVEN), file("gradle.properties", Format::Properties, GRADLE)];

/// Whether a variable says where one of them is.
pub fn moves_one(variable: &str) -> bool {
    IN_HOME.iter().any(|file| file.variables.contains(&variable))
}
