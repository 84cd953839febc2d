//! The key `secrets`: rules, and where their values come from.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use execd_proto::Result;
use execd_proto::path::from_wire;
use toml::de::DeTable;

use super::{Setting, Value};
use crate::{SecretRule, spelling};

const KEYS: [&str; 5] = ["name", "to", "methods", "file", "command"];

/// Where a secret's value is, if not in the variable of its name.
#[derive(Clone, Debug, PartialEq)]
pub enum SecretSource {
    File(PathBuf),
    /// A program and its arguments. It prints the value.
    Command(Vec<String>),
}

/// By the secret's name.
pub type SecretSources = BTreeMap<String, SecretSource>;

impl Setting<'_> {
    /// Adds each entry to `rules`. A file's path starts at `dir`, and is always this machine's.
    pub(super) fn secrets(&self, dir: &Path, rules: &mut Vec<String>) -> Result<SecretSources> {
        let mut sources = SecretSources::new();
        for entry in self.list()? {
            let (spelled, source) = match entry.get_ref().as_table() {
                Some(table) => self.secret_table(entry, table, dir)?,
                None => (vec![self.text(entry, |it| Ok(it.into()))?], None),
            };
            for text in spelled {
                let at = entry.span().start;
                let rule =
                    SecretRule::try_from(text).map_err(|it| self.source.error(at, it.message, it.next))?;
                if let Some(source) = &source
                    && sources.insert(rule.name.clone(), source.clone()).is_some_and(|other| other != *source)
                {
                    return Err(self.source.error(
                        at,
                        format_args!("{} has two sources", rule.name),
                        "Keep one.",
                    ));
                }
                rules.push(rule.to_string());
            }
        }
        Ok(sources)
    }

    fn secret_table(
        &self,
        entry: &Value,
        table: &DeTable,
        dir: &Path,
    ) -> Result<(Vec<String>, Option<SecretSource>)> {
        let refuse = |what: &str| {
            let next = "Give it `name` and `to`, and if you like `methods`, and `file` or `command`.";
            self.source.error(entry.span().start, format_args!("a secret {what}"), next)
        };
        if let Some((key, _)) = table.iter().find(|(key, _)| !KEYS.contains(&&**key.get_ref())) {
            return Err(refuse(&format!("has no key {:?}", key.get_ref())));
        }
        let text = |value: &Value| self.text(value, |it| Ok(it.to_owned()));
        let one_or_more = |key: &str| match table.get(key).map(|it| (it, it.get_ref().as_array())) {
            None => Ok(Vec::new()),
            Some((_, Some(list))) if list.is_empty() => Err(refuse(&format!("has an empty `{key}`"))),
            Some((_, Some(list))) => list.iter().map(text).collect(),
            Some((one, None)) => Ok(vec![text(one)?]),
        };
        let name = text(table.get("name").ok_or_else(|| refuse("has no `name`"))?)?;
        let (to, methods) = (one_or_more("to")?, one_or_more("methods")?.join(","));
        if to.is_empty() {
            return Err(refuse("has no `to`"));
        }
        let source = match (table.get("file"), table.get("command")) {
            (Some(_), Some(_)) => return Err(refuse("has both `file` and `command`")),
            (Some(file), _) => {
                from_wire(&self.text(file, |it| spelling::path(it.as_ref(), dir))?).map(SecretSource::File)
            }
            (_, Some(line)) if line.get_ref().is_str() => {
                Some(SecretSource::Command(vec!["/bin/sh".into(), "-c".into(), text(line)?]))
            }
            (_, Some(_)) => Some(SecretSource::Command(one_or_more("command")?)),
            (None, None) => None,
        };
        let colon = if methods.is_empty() { "" } else { ":" };
        Ok((to.iter().map(|to| format!("{name}{colon}{methods}@{to}")).collect(), source))
    }
}
