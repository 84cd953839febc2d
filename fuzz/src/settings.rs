//! The input as the name of a tool's settings file, and on the next lines its text. A cell's copy must lack the secret.
//!
//! Each empty line stands for a setting that holds the secret, in that file's syntax. The first line of the text is also
//! tried as part of a password in a URL.

use execd_policy::tool_settings::{Format, IN_HOME, IN_TOOLCHAINS};
use execd_proto::env::without_logins;
use execd_sandbox::fuzzing::{Filter, cargo_config, certificates};

const SECRET: &str = "made4up9secret";

pub fn check(input: &[u8]) {
    let input = String::from_utf8_lossy(input);
    let Some((name, text)) = input.split_once('\n').filter(|_| !input.contains(SECRET)) else { return };
    let with = |setting: &str| text.replace("\n\n", &format!("\n{}\n", setting.replace('$', SECRET)));
    let copy = match IN_HOME.iter().chain(IN_TOOLCHAINS).find(|it| it.usual == name) {
        Some(file) => {
            let setting = match file.format {
                Format::Yaml => "npmAuthToken: $",
                Format::Xml => "<password>$</password>",
                Format::Ssh => "SetEnv TOKEN=$",
                Format::Toml => "password = \"$\"",
                // After an empty line, which ends one that goes on.
                Format::Properties => "\n_password=$",
                Format::Lines | Format::Python | Format::Versions | Format::KnownHosts => "_password=$",
            };
            Filter::new(file.keys).apply(file.format, &with(setting))
        }
        None if name == "cargo" => {
            let text = with("token = \"$\"");
            Some(cargo_config(text.as_bytes()).map_or(text, |it| String::from_utf8(it).unwrap()))
        }
        None => certificates(with("-----BEGIN PRIVATE KEY-----\n$\n-----END PRIVATE KEY-----").as_bytes()),
    };
    assert!(copy.as_ref().is_none_or(|it| !it.contains(SECRET)), "{copy:?}");

    let part = text.split(char::is_whitespace).next().unwrap_or_default().replace("://", "");
    let url = without_logins("registry", &format!("https://me:{SECRET}{part}{SECRET}@server.test/"));
    assert!(!url.contains(SECRET), "{url}");
}
