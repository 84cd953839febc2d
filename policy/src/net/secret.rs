//! Secrets: where each may go, and their values.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use execd_proto::{Code, Error, Result, secret_name};
use serde::{Deserialize, Serialize};

use super::rule::{Host, Target, is_keyword};

/// A shorter value would turn up by chance in what a server sends, where it is replaced.
pub const MIN_VALUE: usize = 6;
pub const MAX_VALUE: usize = 8 << 10;
const MAX_NAME: usize = 128;
const MAX_RULE: usize = 1024;

/// One entry of `secrets`: `NAME[:METHOD,…]@HOST[:PORT][/PREFIX]`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct SecretRule {
    /// The variable that holds its placeholder.
    pub name: String,
    pub to: Target,
    /// Empty for every path. Else it starts with `/`, and does not end with one.
    pub prefix: String,
    /// In upper case. Empty for every method.
    pub methods: BTreeSet<String>,
}

/// The value for each rule. It cannot be serialised or printed, so that none is stored or logged by mistake.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct SecretValues(BTreeMap<SecretRule, String>);

impl SecretRule {
    /// What it allows. Commands reach `localhost` by its addresses.
    pub fn destinations(&self) -> impl Iterator<Item = Target> {
        let (port, addresses) = (self.to.port, [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
        let addresses = addresses.map(|it: IpAddr| SocketAddr::new(it, port).into());
        addresses.into_iter().filter(move |_| self.to == Target::localhost(port)).chain([self.to.clone()])
    }

    pub fn allows_method(&self, method: &str) -> bool {
        self.methods.is_empty() || self.methods.contains(method)
    }

    /// The prefix must end where a segment does. npm spells the slash after a scope as `%2f`.
    pub fn allows_path(&self, path: &str) -> bool {
        let is_beneath = |rest: &str| ["/", "%2f", "%2F"].iter().any(|slash| rest.starts_with(slash));
        path.strip_prefix(&self.prefix).is_some_and(|rest| rest.is_empty() || is_beneath(rest))
    }

    fn parse(text: &str) -> std::result::Result<Self, &'static str> {
        if text.len() > MAX_RULE {
            return Err("it is too long");
        }
        let (what, destination) = text.split_once('@').ok_or("it names no destination")?;
        let (name, methods) = what.split_once(':').map_or((what, None), |(name, it)| (name, Some(it)));
        if !is_name(name) {
            return Err("its name is not that of a variable");
        }
        let methods: BTreeSet<_> =
            methods.into_iter().flat_map(|it| it.split(',')).map(str::to_ascii_uppercase).collect();
        if methods.iter().any(|it| it.is_empty() || !it.bytes().all(|byte| byte.is_ascii_alphabetic())) {
            return Err("a method is a word such as GET");
        }
        if destination.contains("://") {
            return Err("a destination has no scheme");
        }
        let (server, prefix) = destination.split_at(destination.find('/').unwrap_or(destination.len()));
        let to = Target::parse(server, Some(443))?;
        if matches!(&to.host, Host::Name(name) if is_keyword(name) && name == server) {
            return Err("a destination is one host, and not a preset");
        }
        let prefix = prefix.trim_end_matches('/');
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"?#\\*;".contains(&byte);
        if !prefix.bytes().all(is_plain) || prefix.split('/').skip(1).any(|it| ["", ".", ".."].contains(&it))
        {
            return Err("a prefix is a plain path, with no query, `*` or `..`");
        }
        Ok(Self { name: name.into(), to, prefix: prefix.into(), methods })
    }
}

/// Whether a secret may have this name.
pub fn is_name(name: &str) -> bool {
    name.len() <= MAX_NAME
        && name.starts_with(|it: char| !it.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

impl TryFrom<String> for SecretRule {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Self::parse(&text).map_err(|flaw| {
            // The rest is not quoted, since someone may have typed the value in it.
            let name = Some(secret_name(&text)).filter(|it| is_name(it) && text.contains('@'));
            let which = name.map_or("a secret".into(), |name| format!("the secret {name}"));
            let next =
                "Write NAME@HOST, NAME@HOST:PORT/PREFIX or NAME:GET,HEAD@HOST, and export the value as NAME.";
            Error::invalid(format_args!("the rule for {which} cannot be used: {flaw}"), next)
        })
    }
}

impl From<SecretRule> for String {
    fn from(rule: SecretRule) -> Self {
        rule.to_string()
    }
}

impl fmt::Display for SecretRule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, to, prefix, methods } = self;
        let colon = if methods.is_empty() { "" } else { ":" };
        write!(f, "{name}{colon}{}@{to}{prefix}", Vec::from_iter(methods.iter().cloned()).join(","))
    }
}

impl SecretValues {
    /// Takes from `given`, which is by name, the value of each rule that it has one for.
    pub fn bind(rules: &BTreeSet<SecretRule>, given: &BTreeMap<String, String>) -> Result<Self> {
        let known = rules.iter().filter_map(|rule| Some((rule, given.get(&rule.name)?)));
        let checked =
            known.map(|(rule, it)| check_value(&rule.name, it).map(|()| (rule.clone(), it.clone())));
        checked.collect::<Result<_>>().map(Self)
    }

    /// Fails unless each of `rules` has a value.
    pub fn require(&self, rules: &BTreeSet<SecretRule>) -> Result<()> {
        let Some(name) = self.missing(rules).next() else { return Ok(()) };
        let next = format_args!("Export {name} where you run this, or name its source in a policy file.");
        Err(Error::new(Code::NotFound, format_args!("the secret {name} has no value"), next))
    }

    /// The name of each rule that has no value.
    pub fn missing<'a>(&self, rules: &'a BTreeSet<SecretRule>) -> impl Iterator<Item = &'a str> {
        rules.iter().filter(|rule| !self.0.contains_key(rule)).map(|rule| &*rule.name)
    }

    pub fn get(&self, rule: &SecretRule) -> Option<&str> {
        self.0.get(rule).map(String::as_str)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds those of `other`, which replace its own.
    pub fn add(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
    }

    /// Forgets all but those of `rules`.
    pub fn retain(&mut self, rules: &BTreeSet<SecretRule>) {
        self.0.retain(|rule, _| rules.contains(rule));
    }
}

impl fmt::Debug for SecretValues {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

/// A value goes into a header as it is.
fn check_value(name: &str, value: &str) -> Result<()> {
    let flaw = if !(MIN_VALUE..=MAX_VALUE).contains(&value.len()) {
        format!("does not have between {MIN_VALUE} and {MAX_VALUE} characters")
    } else if value.trim() != value {
        "starts or ends with a space or a line break".into()
    } else if !value.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) {
        "has a line break, or a character that is not ASCII".into()
    } else {
        return Ok(());
    };
    let next = "Give the token or password alone, as it would stand in an HTTP header.";
    Err(Error::invalid(format_args!("the value of the secret {name} {flaw}"), next))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_has_one_spelling_or_is_refused() {
        for (given, wanted) in [
            ("T@GitHub.com", Some("T@github.com:443")),
            ("T:head,get@a.test:8443/x/y/", Some("T:GET,HEAD@a.test:8443/x/y")),
            ("T@a.test/@scope", Some("T@a.test:443/@scope")),
            ("T@[::1]:80/", Some("T@[::1]:80")),
            ("T@github:443", Some("T@github:443")),
            ("T", None),
            ("@a.test", None),
            ("1T@a.test", None),
            ("T=value@a.test", None),
            ("T:@a.test", None),
            ("T@*.a.test", None),
            ("T@all", None),
            ("T@github", None),
            ("T@https://a.test", None),
            ("T@a.test/x/../y", None),
            ("T@a.test//x", None),
            ("T@a.test/x?y", None),
        ] {
            let rule = SecretRule::try_from(given.to_owned()).ok();
            assert_eq!(rule.as_ref().map(SecretRule::to_string).as_deref(), wanted, "{given}");
            assert_eq!(wanted.and_then(|it| it.to_owned().try_into().ok()), rule);
        }
    }

    #[test]
    fn no_message_quotes_a_value() {
        let rules = [SecretRule::try_from("T@a.test".to_owned()).unwrap()].into();
        let bind = |value: &str| SecretValues::bind(&rules, &[("T".into(), value.into())].into());
        let mut said = vec![format!("{:?}", bind("hush-hush").unwrap())];
        said.extend(
            ["hush", "hush-hush\n", "hush\r\nX: y", "hush-h\u{fc}sh"].map(|it| bind(it).unwrap_err().message),
        );
        said.extend(
            ["T=hush@a.test", "hush"].map(|it| SecretRule::try_from(it.to_owned()).unwrap_err().message),
        );
        assert!(said.iter().all(|it| !it.contains("hush")), "{said:?}");
    }
}
