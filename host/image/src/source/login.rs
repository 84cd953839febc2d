//! The owner's login for a registry, from the file that `docker login` writes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use execd_policy::image_name::is_docker_hub;
use oci_client::secrets::RegistryAuth;
use rustix::fs::{Mode, OFlags};
use serde::Deserialize;

use super::manifest::parse;

const MAX_FILE: u64 = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Config {
    auths: BTreeMap<String, Saved>,
    creds_store: String,
    cred_helpers: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Saved {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

pub struct Login {
    pub auth: RegistryAuth,
    /// What to do if the registry refuses.
    pub advice: String,
}

impl Login {
    pub fn find(registry: &str, logins: Option<&Path>) -> Self {
        let path = logins.unwrap_or(Path::new("/nonexistent")).join("config.json");
        let (mut json, file) = (Vec::new(), path.display());
        let flags = OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let opened = rustix::fs::open(&path, flags, Mode::empty()).map(File::from);
        let _ = opened.map(|it| it.take(MAX_FILE).read_to_end(&mut json));
        let none = |advice| Self { auth: RegistryAuth::Anonymous, advice };
        // The parser's message could quote a password.
        let Ok(config) = parse::<Config>("", if json.is_empty() { b"{}" } else { &json }) else {
            return none(format!("Repair {file}, which cannot be read as Docker's config."));
        };
        let saved = Vec::from_iter(entries(&config.auths, registry));
        if let Some((user, password)) = saved.iter().find_map(|it| it.login()) {
            let advice = format!("Check the name, and that your login in {file} may read it.");
            return Self { auth: RegistryAuth::Basic(user, password), advice };
        }
        let in_store = Some(&config.creds_store).filter(|it| !it.is_empty() && !saved.is_empty());
        let instead = format!("put a user and a password or token under `auths` in {file}");
        none(match entries(&config.cred_helpers, registry).next().or(in_store) {
            Some(helper) => format!(
                "Only docker-credential-{helper} has your login, and execd runs no helper; {instead}."
            ),
            None if saved.iter().any(|it| !it.identitytoken.is_empty()) => {
                format!("Your login is an identity token, which execd cannot use; {instead}.")
            }
            None => format!("Check the name, or add a login to {file}, as `docker login {registry}` does."),
        })
    }
}

/// The values for a registry. A key is its host, or a URL on it.
fn entries<'a, T>(all: &'a BTreeMap<String, T>, registry: &str) -> impl Iterator<Item = &'a T> {
    all.iter().filter_map(move |(key, value)| {
        let host = key.split_once("://").map_or(&**key, |it| it.1).split('/').next()?;
        (host.eq_ignore_ascii_case(registry) || is_docker_hub(host) && is_docker_hub(registry))
            .then_some(value)
    })
}

impl Saved {
    fn login(&self) -> Option<(String, String)> {
        let both = String::from_utf8(BASE64_STANDARD.decode(self.auth.trim()).ok()?).ok()?;
        let (user, password) = both.split_once(':').unwrap_or((&self.username, &self.password));
        (!password.is_empty()).then(|| (user.into(), password.trim_end_matches(['\r', '\n']).into()))
    }
}
