//! Telling a credential from the settings around it.

const WORDS: &[&str] = &["token", "secret", "passw", "passphrase", "credential", "authorization", "cookie"];
const LAST_WORDS: &[&str] = &["key", "apikey", "pass", "pat", "auth"];
/// What gives a credential away in a command line.
const MARKS: &[&str] =
    &["ghp_", "gho_", "ghs_", "ghu_", "github_pat_", "glpat-", "xoxb-", "xoxp-", "sshpass"];

/// Whether a setting or variable of this name is one, as `NPM_TOKEN` and `api-key` are.
pub fn is_secret_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let last = name.rsplit_once(['_', '-']).map_or(&*name, |(_, last)| last);
    WORDS.iter().any(|word| name.contains(word))
        || (name.trim_start_matches('-') != "key" && LAST_WORDS.contains(&last))
}

/// Whether a value or a command line spells one out.
pub fn holds_secret(text: &str) -> bool {
    let words: Vec<_> =
        text.split([' ', '\t', '\n', '"', '\'', '?', '&', ';']).filter(|it| !it.is_empty()).collect();
    let is_literal = |value: &str| !value.is_empty() && !value.starts_with(['$', '`']);
    let gives_one = |(at, word): (usize, &&str)| {
        let next = words[at + 1..].iter().copied().find(|it| *it != "=").unwrap_or_default();
        match word.split_once(['=', ':']) {
            _ if MARKS.iter().any(|mark| word.contains(mark)) => true,
            Some((name, "")) => is_secret_name(name) && is_literal(next),
            Some((name, value)) => (is_secret_name(name) && is_literal(value)) || holds_option(name, value),
            None if word.starts_with('-') => {
                (is_secret_name(word) && is_literal(next)) || holds_option(word, next)
            }
            None => words.get(at + 1) == Some(&"=") && is_secret_name(word) && is_literal(next),
        }
    };
    without_userinfo(text) != text || words.iter().enumerate().any(gives_one)
}

/// curl's `-u NAME:PASSWORD`, and git's `-c http.extraHeader=…`.
fn holds_option(name: &str, value: &str) -> bool {
    let is_login = value.split_once(':').is_some_and(|(_, password)| !password.starts_with('$'));
    (["-u", "--user"].contains(&name) && is_login) || name.to_ascii_lowercase().ends_with(".extraheader")
}

/// The text without the `NAME:PASSWORD@` of its URLs. Over HTTP a name alone is often a token; over ssh it is not.
pub fn without_userinfo(text: &str) -> String {
    let mut parts = text.split("://");
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let authority = part.split(['/', ' ', '\n', '"', '\'']).next().unwrap_or_default();
        let login =
            authority.rsplit_once('@').filter(|(login, _)| !plain.ends_with("ssh") || login.contains(':'));
        plain += "://";
        plain += &part[login.map_or(0, |(login, _)| login.len() + 1)..];
    }
    plain
}

/// The certificates and revocation lists of a PEM file and nothing else of it, if it has any.
pub fn certificates(pem: &[u8]) -> Option<String> {
    let (text, mut kept) = (String::from_utf8_lossy(pem), String::new());
    for block in text.split("-----BEGIN ").skip(1) {
        let Some((label, rest)) = block.split_once("-----") else { continue };
        let is_public = ["CERTIFICATE", "TRUSTED CERTIFICATE", "X509 CRL"].contains(&label);
        if let Some((body, _)) = rest.split_once(&format!("-----END {label}-----")).filter(|_| is_public) {
            let body = Vec::from_iter(body.split_whitespace()).join("\n");
            kept += &format!("-----BEGIN {label}-----\n{body}\n-----END {label}-----\n");
        }
    }
    Some(kept).filter(|it| !it.is_empty())
}

/// Cargo's config without its credentials, if it has any.
pub fn cargo_config(config: &[u8]) -> Option<Vec<u8>> {
    let text = String::from_utf8_lossy(config);
    let Ok(mut table) = text.trim_start_matches('\u{feff}').parse::<toml::Table>() else {
        // Cargo fails on it outside, and prints this line here.
        return holds_secret(&text).then(|| b"the real file is not valid TOML, and is not shown\n".into());
    };
    let original = table.clone();
    strip(&mut table, false);
    let in_comment = text.lines().any(|line| line.split_once('#').is_some_and(|(_, it)| holds_secret(it)));
    (table != original || in_comment).then(|| table.to_string().into_bytes())
}

/// Only among `variables` can a table be a secret. Elsewhere its name is a registry's or a package's.
fn strip(table: &mut toml::Table, variables: bool) {
    table.retain(|name, value| {
        let is_named_so =
            is_secret_name(name) && (variables || !value.is_table() || name == "credential-alias");
        !is_named_so && keep(name, value)
    });
}

fn keep(name: &str, value: &mut toml::Value) -> bool {
    match value {
        toml::Value::String(text) => {
            *text = without_userinfo(text);
            // A proxy's URL needs no scheme.
            !(holds_secret(text) || (name == "proxy" && text.contains('@')))
        }
        toml::Value::Array(items) => {
            let line: Vec<_> = items.iter().filter_map(toml::Value::as_str).map(without_userinfo).collect();
            !holds_secret(&line.join(" ")) && items.iter_mut().all(|item| keep(name, item))
        }
        toml::Value::Table(table) => {
            let had_value = table.contains_key("value");
            strip(table, name == "env");
            had_value == table.contains_key("value")
        }
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn command_lines_and_urls_are_told_from_those_that_spell_out_a_secret() {
        for secret in [
            "https://x@example.com/",
            "ssh://me:x@example.com",
            "https://example.com/?private_token=x",
            "!GH_TOKEN=x gh pr list",
            "!curl -H 'Authorization: Bearer x'",
            "!curl -u me:x example.com",
            "!tool --api-key x",
            "openssl enc -pass pass:x",
            "-c http.extraHeader=x fetch",
            "token = \"x\"",
        ] {
            assert!(holds_secret(secret), "{secret}");
        }
        for plain in [
            "ssh://git@example.com/a@b",
            "git@example.com:a",
            "log --grep=token --format=%h:%s",
            "!GH_TOKEN=$(pass gh) gh pr list",
            "push -u origin HEAD",
            "git-lfs clean -- %f",
            "sort --key 2",
        ] {
            assert!(!holds_secret(plain), "{plain}");
        }
    }
}
