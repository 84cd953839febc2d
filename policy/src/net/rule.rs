//! Where a cell may connect. All of this is pure: it looks nothing up and connects nowhere.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use execd_proto::{Error, Result};
use serde::{Deserialize, Serialize};

use super::address::is_public;

const MAX_NAME: usize = 253;
const MAX_LABEL: usize = 63;

/// The hosts that a tool fetches public packages from, on port 443 unless another is named.
const PRESETS: &[(&[&str], &[&str])] = &[
    (&["cargo", "crates"], &["crates.io", "index.crates.io", "static.crates.io"]),
    (&["rustup"], &["static.rust-lang.org"]),
    (
        &["apt"],
        &[
            "deb.debian.org",
            "deb.debian.org:80",
            "security.debian.org",
            "security.debian.org:80",
            "archive.debian.org",
            "archive.debian.org:80",
            "archive.ubuntu.com",
            "archive.ubuntu.com:80",
            "*.archive.ubuntu.com",
            "*.archive.ubuntu.com:80",
            "security.ubuntu.com",
            "security.ubuntu.com:80",
            "ports.ubuntu.com",
            "ports.ubuntu.com:80",
        ],
    ),
    (&["npm"], &["registry.npmjs.org", "registry.yarnpkg.com", "repo.yarnpkg.com"]),
    (&["pip", "pypi", "uv"], &["pypi.org", "files.pythonhosted.org"]),
    (&["go"], &["proxy.golang.org", "sum.golang.org"]),
    (&["maven"], &["repo.maven.apache.org", "repo1.maven.org"]),
    (
        &["gradle"],
        &[
            "repo.maven.apache.org",
            "repo1.maven.org",
            "plugins.gradle.org",
            "plugins-artifacts.gradle.org",
            "services.gradle.org",
            "downloads.gradle.org",
        ],
    ),
    (
        &["github"],
        &[
            "github.com",
            "github.com:22",
            "ssh.github.com",
            "api.github.com",
            "uploads.github.com",
            "codeload.github.com",
            "lfs.github.com",
            "github-cloud.s3.amazonaws.com",
            "*.githubusercontent.com",
        ],
    ),
];

/// A server's name or address, in canonical form.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Host {
    /// In lower case, with no final dot, and not one that a resolver could read as a number.
    Name(String),
    /// Never an IPv4 address mapped into IPv6.
    Address(IpAddr),
}

/// What a command wants to connect to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Target {
    /// The server.
    pub host: Host,
    /// Its TCP port.
    pub port: u16,
}

/// One entry of `allow_net`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Rule {
    hosts: Hosts,
    /// Absent for every port.
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Hosts {
    /// Every name, and every public address.
    All,
    /// The names beneath this one, at any depth.
    Beneath(String),
    One(Host),
}

/// Why some text is not a valid host, port or rule.
type Flaw = &'static str;

impl FromStr for Host {
    type Err = Flaw;

    fn from_str(text: &str) -> std::result::Result<Self, Flaw> {
        if text.contains([':', '[']) {
            let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
            let address: Ipv6Addr = bare.parse().map_err(|_| "it is no IPv6 address")?;
            return Ok(Self::Address(address.to_canonical()));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        if let Ok(address) = name.parse::<Ipv4Addr>() {
            return Ok(Self::Address(address.into()));
        }
        if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
            return Err("a name has only ASCII letters, digits, `-`, `_` and dots");
        }
        if name.len() > MAX_NAME || name.split('.').any(|label| !(1..=MAX_LABEL).contains(&label.len())) {
            return Err("the name, or a part of it, is empty or too long");
        }
        // Resolvers read `0x7f.1`, `0177.0.0.1` and `2130706433` as addresses.
        let last = name.rsplit('.').next().unwrap_or_default();
        if last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err("an IPv4 address is four decimal numbers with no leading zeros");
        }
        Ok(Self::Name(name))
    }
}

impl Target {
    /// Reads `HOST:PORT`, or `HOST` alone if there is a default port.
    pub fn parse(text: &str, default_port: Option<u16>) -> std::result::Result<Self, Flaw> {
        let (host, port) = split_port(text)?;
        match host.parse()? {
            // A denial would suggest `--allow-net all:PORT`, which allows every host.
            Host::Name(name) if name == "all" => Err("`all` is no host's name"),
            host => Ok(Self { host, port: port.or(default_port).ok_or("it names no port")? }),
        }
    }

    /// This port of `localhost`.
    pub fn localhost(port: u16) -> Self {
        Self { host: Host::Name("localhost".into()), port }
    }

    /// A name that leads to loopback does not count.
    pub fn is_loopback_address(&self) -> bool {
        matches!(self.host, Host::Address(address) if address.is_loopback())
    }
}

impl TryFrom<String> for Target {
    type Error = Flaw;

    fn try_from(text: String) -> std::result::Result<Self, Flaw> {
        Self::parse(&text, None)
    }
}

impl From<Target> for String {
    fn from(target: Target) -> Self {
        target.to_string()
    }
}

impl From<SocketAddr> for Target {
    fn from(address: SocketAddr) -> Self {
        Self { host: Host::Address(address.ip().to_canonical()), port: address.port() }
    }
}

fn split_port(text: &str) -> std::result::Result<(&str, Option<u16>), Flaw> {
    match text.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
            let number = port.parse().ok().filter(|&number| number != 0 && !port.starts_with('+'));
            Ok((host, Some(number.ok_or("a port is a number from 1 to 65535")?)))
        }
        _ => Ok((text, None)),
    }
}

impl Rule {
    /// The rules that one entry of a policy stands for: several, if it is a preset.
    pub fn expand(entry: &str) -> Result<Vec<Self>> {
        let rule = Self::try_from(entry.to_owned())?;
        let spelled = rule.to_string();
        let with_port = |rule: Self| Self { port: rule.port.or(Some(443)), ..rule };
        match PRESETS.iter().find(|(names, _)| names.contains(&spelled.as_str())) {
            Some((_, hosts)) => {
                hosts.iter().map(|it| Self::try_from(it.to_string()).map(with_port)).collect()
            }
            None => Ok(vec![rule]),
        }
    }

    fn parse(text: &str) -> std::result::Result<Self, Flaw> {
        if text.contains('/') {
            return Err("a rule has no scheme, path or address range");
        }
        let (host, port) = split_port(text)?;
        let hosts = match (host.starts_with("*."), host.strip_prefix("*.").unwrap_or(host).parse()?) {
            (true, Host::Name(suffix)) => Hosts::Beneath(suffix),
            (true, Host::Address(_)) => return Err("`*.` goes before a name, not an address"),
            (false, Host::Name(name)) if name == "all" => Hosts::All,
            (false, host) => Hosts::One(host),
        };
        Ok(Self { hosts, port })
    }

    /// Whether this allows all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let hosts = match (&self.hosts, &other.hosts) {
            // Naming an address opens it even if it is the machine's own, which `all` does not.
            (Hosts::All, Hosts::One(Host::Address(_))) => false,
            (Hosts::All, _) => true,
            (Hosts::Beneath(suffix), Hosts::Beneath(name) | Hosts::One(Host::Name(name)))
                if name.strip_suffix(suffix).is_some_and(|rest| rest.ends_with('.')) =>
            {
                true
            }
            (mine, theirs) => mine == theirs,
        };
        hosts && (self.port.is_none() || self.port == other.port)
    }

    /// The one address and port that this names, if it is that narrow.
    pub fn address(&self) -> Option<SocketAddr> {
        let Hosts::One(Host::Address(address)) = self.hosts else { return None };
        Some(SocketAddr::new(address, self.port?))
    }
}

/// Whether a command may ask for `target`. A name that fails this must not even be looked up.
pub fn may_ask<'a>(rules: impl IntoIterator<Item = &'a Rule>, target: &Target) -> bool {
    let wanted = Rule::from(target.clone());
    let anywhere = Rule { hosts: Hosts::All, port: Some(target.port) };
    let public = matches!(target.host, Host::Address(address) if is_public(address));
    rules.into_iter().any(|rule| rule.covers(&wanted) || (public && rule.covers(&anywhere)))
}

/// Whether some port of this name may be asked for.
pub fn may_resolve<'a>(rules: impl IntoIterator<Item = &'a Rule>, name: &str) -> bool {
    let hosts = Hosts::One(Host::Name(name.into()));
    rules.into_iter().any(|rule| rule.covers(&Rule { hosts: hosts.clone(), port: rule.port }))
}

/// Whether this name, given as a rule, would stand for other hosts than itself.
pub fn is_keyword(name: &str) -> bool {
    name == "all" || PRESETS.iter().any(|(names, _)| names.contains(&name))
}

/// Whether another proxy may be given the name of `target`, to look up by itself. Where that leads cannot be checked,
/// so `all` is not enough: under it a command could use a name of its own that leads to a private address.
pub fn may_delegate<'a>(
    rules: impl IntoIterator<Item = &'a Rule> + Copy,
    target: &Target,
    found: &[IpAddr],
    own: &[IpAddr],
) -> bool {
    matches!(target.host, Host::Name(_))
        && may_ask(rules.into_iter().filter(|rule| rule.hosts != Hosts::All), target)
        && found.iter().all(|&ip| may_connect(rules, SocketAddr::new(ip, target.port), own))
}

/// Whether a target that passed [`may_ask`] may be reached at `address`. `own` are the machine's addresses.
pub fn may_connect<'a>(
    rules: impl IntoIterator<Item = &'a Rule>,
    address: SocketAddr,
    own: &[IpAddr],
) -> bool {
    let ip = address.ip().to_canonical();
    let wanted = Rule::from(Target::from(address));
    (is_public(ip) && !own.contains(&ip)) || rules.into_iter().any(|rule| rule.covers(&wanted))
}

/// Which of a name's addresses to try, in order. If none may be used, the error is the missing rule.
pub fn choose<'a>(
    rules: impl IntoIterator<Item = &'a Rule> + Copy,
    found: &[SocketAddr],
    own: &[IpAddr],
) -> std::result::Result<Vec<SocketAddr>, Target> {
    let mut chosen: Vec<SocketAddr> = Vec::new();
    for address in found.iter().map(|it| SocketAddr::new(it.ip().to_canonical(), it.port())) {
        // Two of each family, since all of one may be unreachable.
        let alike = chosen.iter().filter(|it| it.is_ipv4() == address.is_ipv4()).count();
        if alike < 2 && may_connect(rules, address, own) {
            chosen.push(address);
        }
    }
    match found.iter().min_by_key(|address| address.is_ipv6()) {
        Some(&lacking) if chosen.is_empty() => Err(lacking.into()),
        _ => Ok(chosen),
    }
}

impl From<Target> for Rule {
    fn from(Target { host, port }: Target) -> Self {
        Self { hosts: Hosts::One(host), port: Some(port) }
    }
}

impl TryFrom<String> for Rule {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Self::parse(&text).map_err(|flaw| {
            let presets: Vec<_> = PRESETS.iter().map(|(names, _)| names[0]).collect();
            let next = format_args!(
                "Give HOST, *.SUFFIX or an address, each with an optional :PORT; or one of {}, all.",
                presets.join(", ")
            );
            Error::invalid(format_args!("{text:?} is no rule for the network: {flaw}"), next)
        })
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V4(address)) => address.fmt(f),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::All => f.write_str("all")?,
            Hosts::Beneath(suffix) => write!(f, "*.{suffix}")?,
            Hosts::One(host) => host.fmt(f)?,
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}
