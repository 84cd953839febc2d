//! What a profile says of an agent, and where profiles are found.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use execd_client::caller::variable;
use execd_proto::path::to_wire;
use execd_proto::text::{check_name, show_path};
use execd_proto::{Code, Error, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

const BUILT_IN: [(&str, &str); 2] =
    [("claude", include_str!("claude.toml")), ("codex", include_str!("codex.toml"))];
const MAX_BYTES: u64 = 1 << 20;

/// docs/agents.md says what each key means.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    pub command: Vec<String>,
    pub keys: Vec<Key>,
    pub no_key: String,
    pub env: BTreeMap<String, String>,
    pub inherit: Vec<String>,
    pub policy: Option<String>,
    pub hooks: Hooks,
    pub directory: Directory,
    pub files: BTreeMap<String, Map<String, Value>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Key {
    pub variable: String,
    pub url: String,
    pub url_variable: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hooks {
    pub before_tools: bool,
    pub shell_tools: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Directory {
    pub variable: Option<String>,
    pub outside: Option<String>,
    pub instructions: Vec<String>,
}

/// A profile as it is written.
pub struct Source {
    pub name: String,
    /// Unset if it is built in.
    pub file: Option<PathBuf>,
    pub text: String,
}

impl Source {
    /// The user's profile of this name, or else the one that is built in.
    pub fn named(name: &str) -> Result<Self> {
        check_name(name, "profile")?;
        let config = variable("XDG_CONFIG_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
        let config = config.or_else(|| Some(std::env::home_dir()?.join(".config")));
        let own = config.map(|it| it.join(format!("execd/agents/{name}.toml")));
        if let Some(file) = own.filter(|it| it.symlink_metadata().is_ok()) {
            return Self::read(name, &file);
        }
        let Some((_, text)) = BUILT_IN.iter().find(|it| it.0 == name) else {
            let next = format_args!(
                "Name claude or codex, write ~/.config/execd/agents/{name}.toml, or run `execctl agent -- {name}`."
            );
            return Err(Error::new(Code::NotFound, format_args!("there is no profile {name}"), next));
        };
        Ok(Self { name: name.into(), file: None, text: (*text).into() })
    }

    pub fn read(name: &str, file: &Path) -> Result<Self> {
        check_name(name, "profile")?;
        let text = File::open(file).and_then(|it| io::read_to_string(it.take(MAX_BYTES + 1)));
        let (code, why) = match text {
            Ok(text) if text.len() as u64 <= MAX_BYTES => {
                return Ok(Self { name: name.into(), file: Some(file.into()), text });
            }
            Ok(_) => (Code::TooLarge, format!("it has over {MAX_BYTES} bytes")),
            Err(error) if error.kind() == io::ErrorKind::NotFound => (Code::NotFound, error.to_string()),
            Err(error) => (Code::Io, error.to_string()),
        };
        let message = format!("cannot read the profile {}: {why}", show_path(&to_wire(file)));
        Err(Error::new(code, message, "Name a TOML file that you can read."))
    }

    pub fn parse(&self) -> Result<Profile> {
        let refuse = |place: String, why: &str| {
            let file = self.file.as_ref().map_or(self.name.clone(), to_wire);
            let next = "Compare it with what `execctl agent claude --print-profile` prints.";
            Error::invalid(format_args!("the profile {}{place}: {why}", show_path(&file)), next)
        };
        let profile: Profile = toml::from_str(&self.text).map_err(|error| {
            let before = self.text.bytes().take(error.span().map_or(0, |span| span.start));
            refuse(format!(", line {}", 1 + before.filter(|it| *it == b'\n').count()), error.message())
        })?;
        let is_setting = |name: &String| {
            (name.ends_with(".json") || name.ends_with(".toml"))
                && name.split('/').all(|it| !["", ".."].contains(&it))
        };
        if profile.command.is_empty() {
            return Err(refuse(String::new(), "it has no `command`"));
        }
        if !profile.files.keys().all(is_setting) {
            return Err(refuse(
                String::new(),
                "each of `files` is a .json or .toml file in the agent's directory",
            ));
        }
        Ok(profile)
    }
}

/// What each `{NAME}` in a profile stands for.
pub struct Blanks(pub Vec<(&'static str, String)>);

impl Blanks {
    /// What is put in is not looked at again, so a path may have braces.
    pub fn fill(&self, text: &str) -> String {
        let mut parts = text.split('{');
        let mut filled = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let known = |(name, value): &(&str, String)| {
                Some(value.clone() + part.strip_prefix(name)?.strip_prefix('}')?)
            };
            filled += &self.0.iter().find_map(known).unwrap_or_else(|| format!("{{{part}"));
        }
        filled
    }

    /// Fills in each key and text.
    pub fn fill_table(&self, table: &Map<String, Value>) -> Map<String, Value> {
        table.iter().map(|(key, value)| (self.fill(key), self.fill_value(value))).collect()
    }

    fn fill_value(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.fill(text).into(),
            Value::Array(items) => items.iter().map(|it| self.fill_value(it)).collect(),
            Value::Object(table) => self.fill_table(table).into(),
            other => other.clone(),
        }
    }
}
