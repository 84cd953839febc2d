//! A cell's secrets: what commands are given in their place, and which request gets which value.

use std::collections::BTreeSet;

use execd_net::{Authority, Inspection, Secret, Use};
use execd_policy::SecretValues;
use execd_policy::net::rule::Target;
use execd_policy::net::secret::SecretRule;
use execd_policy::plan::{CA_BUNDLE, SECRETS};
use execd_proto::env::CERTIFICATES;
use execd_proto::{Action, Denial, MAX_PAYLOAD};

use super::certify::CaFiles;
use super::{Egress, Origin};
use crate::secrets::placeholder;

/// What is in force for one cell.
#[derive(Default)]
pub(super) struct Secrets {
    workspace: i64,
    rules: BTreeSet<SecretRule>,
    values: SecretValues,
    /// Commands are to trust the CA even while there is no rule.
    are_expected: bool,
    /// Made before the first command that is to trust it.
    pub authority: Option<Authority>,
    /// The network process's word that it has written a bundle with this CA.
    pub certified: Option<Authority>,
    pub ca_files: CaFiles,
}

impl Secrets {
    pub fn new(workspace: i64) -> Self {
        Self { workspace, ..Self::default() }
    }

    pub fn set(&mut self, rules: &BTreeSet<SecretRule>, values: &SecretValues, are_expected: bool) {
        (self.rules, self.values, self.are_expected) = (rules.clone(), values.clone(), are_expected);
    }

    pub fn need_authority(&self) -> bool {
        self.are_expected || !self.rules.is_empty()
    }

    /// Sets a command's variables, and says whether it will trust the cell's CA.
    pub fn equip(&self, action: &mut Action) -> bool {
        let is_git = matches!(action, Action::Git(_));
        let is_ready = self.need_authority() && self.authority.is_some();
        let is_ready = is_ready && action.encoded_len() <= MAX_PAYLOAD;
        let Some(caller) = action.command_caller().filter(|_| is_ready) else { return false };
        let caller = caller.get_or_insert_default();
        let files = CERTIFICATES.0.iter().filter(|name| !name.ends_with("_DIR") && !name.ends_with("CAPATH"));
        caller.env.extend(files.map(|name| (name.to_string(), format!("{SECRETS}/{CA_BUNDLE}"))));
        // The `git` action refuses variables that could be git's own.
        for SecretRule { name, .. } in self.rules.iter().filter(|it| !is_git || !it.name.starts_with("GIT_"))
        {
            caller.env.insert(name.clone(), placeholder(self.workspace, name));
        }
        caller.withheld.retain(|name| !caller.env.contains_key(name));
        true
    }

    /// Has git log in at each destination with its placeholder. Git takes the first answer, so the longest path is first.
    pub fn git_config(&self) -> String {
        let mut rules = Vec::from_iter(&self.rules);
        rules.sort_by_key(|it| (std::cmp::Reverse(it.prefix.len()), !it.allows_method("POST")));
        let mut config = String::new();
        for SecretRule { name, to, prefix, .. } in rules {
            let (prefix, password) = (prefix.replace('"', "%22"), placeholder(self.workspace, name));
            for scheme in ["https"].into_iter().chain(to.is_loopback_address().then_some("http")) {
                config += &format!(
                    "[credential \"{scheme}://{to}{prefix}\"]\n\tusername = x-access-token\n\
                     \thelper = \"!f() {{ test $1 != get || echo password={password}; }}; f\"\n"
                );
            }
        }
        config
    }

    fn at(&self, target: &Target) -> impl Iterator<Item = &SecretRule> {
        self.rules.iter().filter(move |it| it.to == *target)
    }

    /// The values of a request's destination, and the names of those that it carries. The error is a rule with no value.
    fn choose(&self, wanted: &Use) -> Result<(Vec<Secret>, Vec<String>), SecretRule> {
        let is_private = wanted.is_tls || wanted.target.is_loopback_address();
        let (mut secrets, mut sent) = (Vec::<Secret>::new(), Vec::new());
        // Of one name's rules, the narrowest comes first.
        for rule in Vec::from_iter(self.at(&wanted.target).filter(|_| is_private)).into_iter().rev() {
            let placeholder = placeholder(self.workspace, &rule.name);
            let is_sent = wanted.sends.contains(&placeholder)
                && !sent.contains(&rule.name)
                && rule.allows_path(&wanted.path)
                && wanted.methods.iter().all(|it| rule.allows_method(it));
            match self.values.get(rule) {
                None if is_sent => return Err(rule.clone()),
                Some(value) if is_sent || secrets.iter().all(|it| it.value != value) => {
                    secrets.push(Secret { placeholder, value: value.into(), is_sent });
                }
                _ => {}
            }
            sent.extend(is_sent.then(|| rule.name.clone()));
        }
        // Two names may have one value, and an echo is to show the placeholder that was sent.
        secrets.sort_by_key(|it| !it.is_sent);
        Ok((secrets, sent))
    }
}

impl Egress {
    pub(super) async fn inspect(&self, origin: &Origin, target: &Target) -> Inspection {
        let placeholders =
            BTreeSet::from_iter(self.secrets().at(target).map(|it| placeholder(self.workspace, &it.name)));
        if placeholders.is_empty() {
            return Inspection::default();
        }
        // A command from before the cell's first secret would take the proxy for an impostor, so it keeps its tunnel.
        let command = origin.command(self).await;
        let trusts = self.callers().find(command).is_none_or(|it| it.trusts_authority);
        let authority = self.secrets().authority.clone().filter(|_| trusts);
        Inspection { placeholders: placeholders.into_iter().collect(), authority }
    }

    /// No value is given out for a use that could not be recorded.
    pub(super) async fn use_secrets(
        &self,
        origin: &Origin,
        wanted: &Use,
    ) -> execd_proto::Result<execd_net::Secrets> {
        let command = origin.command(self).await;
        let chosen = self.secrets().choose(wanted);
        let (secrets, sent) = match chosen {
            Ok(chosen) => chosen,
            Err(rule) => {
                return Ok(Err(self.denials().record(command, Denial::no_value(rule.to_string()).into())));
            }
        };
        for name in sent {
            let by = self.callers().find(command).map(|it| (it.id.clone(), it.who));
            self.uses.record(by, name, wanted).await?;
        }
        Ok(Ok(secrets))
    }
}
