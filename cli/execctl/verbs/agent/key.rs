//! Which of a profile's keys the user has, and the one place where it may go.

use std::net::IpAddr;

use execd_client::caller::variable;
use execd_proto::{Code, Error, Policy, Result, Retry, secret_name};

use super::profile::{Key, Profile};

/// The key in use.
#[derive(Default)]
pub struct Chosen {
    pub variable: String,
    /// The model's, as the agent is to spell it.
    pub url: String,
    /// The variable by which the user has chosen that.
    pub url_variable: Option<String>,
}

/// Takes the first key that `policy` has a rule for. Failing that, it takes the first that is set, and adds its rule.
pub fn choose(name: &str, profile: &Profile, policy: &mut Policy) -> Result<Chosen> {
    let has_rule = |key: &&Key| policy.secrets.iter().any(|rule| secret_name(rule) == key.variable);
    let (ruled, set) =
        (profile.keys.iter().find(has_rule), profile.keys.iter().find(|it| variable(&it.variable).is_some()));
    let Some(key) = ruled.or(set) else {
        let Some(first) = profile.keys.first() else { return Ok(Chosen::default()) };
        let next = match &*profile.no_key {
            "" => format!("Export it as {}.", first.variable),
            advice => advice.into(),
        };
        let message = format_args!("{name} needs a key, since its own login would be in the model's reach");
        return Err(Error::new(Code::NotFound, message, next).with_retry(Retry::AfterChange));
    };
    let moved = key
        .url_variable
        .as_ref()
        .and_then(|it| Some((it, policy.env.get(it).cloned().or_else(|| variable(it))?)));
    let given = moved.as_ref().map_or(&key.url, |(_, url)| url);
    let (url, destination) = parse(given).map_err(|next| {
        // It is not quoted, since it may hold a login.
        let which = moved.as_ref().map_or("the profile's `url`", |(name, _)| name);
        Error::invalid(format_args!("{} cannot be sent to {which}", key.variable), next)
    })?;
    if ruled.is_none() {
        policy.secrets.push(format!("{}@{destination}", key.variable));
    }
    Ok(Chosen { variable: key.variable.clone(), url, url_variable: moved.map(|(name, _)| name.clone()) })
}

/// A base URL, and the same as the destination of a secret.
fn parse(url: &str) -> std::result::Result<(String, String), &'static str> {
    const PLAIN: &str = "Write it as https://HOST[:PORT][/PATH], with no login or query.";
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~:/[]%".contains(&byte);
    let (scheme, rest) =
        url.trim_end_matches('/').split_once("://").filter(|_| url.bytes().all(is_plain)).ok_or(PLAIN)?;
    let (server, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let (host, port) = server.rsplit_once(':').filter(|_| !server.ends_with(']')).unwrap_or((server, ""));
    // In a cell that name means the cell.
    let host = if host == "localhost" { "127.0.0.1" } else { host };
    let is_loopback = host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|it| it.is_loopback());
    let usual = match scheme {
        "https" => "443",
        "http" if is_loopback => "80",
        "http" => return Err("Use https; a key goes over plain HTTP only to this machine's loopback."),
        _ => return Err(PLAIN),
    };
    Ok(match port {
        "" => (format!("{scheme}://{host}{path}"), format!("{host}:{usual}{path}")),
        port => (format!("{scheme}://{host}:{port}{path}"), format!("{host}:{port}{path}")),
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_base_url_gives_one_destination_or_is_refused() {
        for (url, wanted) in [
            ("https://a.test/", Some("a.test:443")),
            ("https://a.test:8443/v1/", Some("a.test:8443/v1")),
            ("http://localhost:4000", Some("127.0.0.1:4000")),
            ("http://[::1]/x", Some("[::1]:80/x")),
            ("http://a.test", None),
            ("a.test", None),
            ("https://me:word@a.test", None),
            ("https://a.test/?key=x", None),
            ("https://a.test/\"", None),
        ] {
            assert_eq!(super::parse(url).ok().map(|it| it.1).as_deref(), wanted, "{url}");
        }
    }
}
