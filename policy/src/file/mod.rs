//! Reads a policy from TOML. A mistake is an error with its line, never a setting that is passed over.

mod secrets;

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::Read;
use std::path::Path;

use execd_proto::path::to_wire;
use execd_proto::{Code, Error, Policy, Result, text};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

pub use self::secrets::{SecretSource, SecretSources};
use crate::spelling::{self, Spelled};
use crate::{HostPath, Resolved, devices, image};

const MAX_BYTES: u64 = 1 << 20;

/// Each key, with an example of its value. They are the flags' names.
const KEYS: &[(&str, &str)] = &[
    ("allow_read", r#"["/data"]"#),
    ("allow_write", r#"["~/.cache/pip"]"#),
    ("allow_git_config", "true"),
    ("allow_net", r#"["example.com"]"#),
    ("allow_port", "[5432]"),
    ("allow_socket", r#"["/run/app.sock"]"#),
    ("allow_device", r#"["gpu"]"#),
    ("secrets", r#"["TOKEN@example.com", { name = "KEY", to = "example.org", file = "~/.key" }]"#),
    ("hide", r#"[".env"]"#),
    ("read_only", r#"["vendor"]"#),
    ("env", r#"{ CI = "1" }"#),
    ("memory", r#""2G""#),
    ("pids", "512"),
    ("cpus", "1.5"),
    ("tmp_size", r#""1G""#),
    ("history", "true"),
    ("image", r#""debian:12""#),
    ("workdir", r#""/app""#),
    ("user", r#""root""#),
];

/// What people may well write for a key, and no likeness of spelling would find.
const SYNONYMS: &[(&str, &[&str])] = &[
    ("allow_read", &["read", "readable"]),
    ("allow_write", &["write", "writable"]),
    ("allow_git_config", &["writable_git_config"]),
    ("allow_net", &["net", "network", "hosts", "allow_hosts"]),
    ("allow_port", &["port", "ports"]),
    ("allow_socket", &["socket", "sockets"]),
    ("allow_device", &["device", "devices", "gpu"]),
    ("secrets", &["secret", "tokens", "credentials"]),
    ("hide", &["hidden", "deny", "deny_read"]),
    ("env", &["set_env", "environment"]),
];

type Value<'a> = Spanned<DeValue<'a>>;

/// Adds what a policy file says to `policy`: lists grow, and single values are replaced.
///
/// A relative path starts at the file's directory, except in `hide` and `read_only`, where it starts at the
/// workspace. `~` is the home of the user who calls this. It gives the sources that the file names for its secrets,
/// and reads none of them.
pub fn read_policy(file: &Path, policy: &mut Policy) -> Result<SecretSources> {
    read(file, Some(file.parent().unwrap_or(file)), policy)
}

/// The same, for a workspace on another machine. A path that has a meaning only on this one is refused.
pub fn read_far_policy(file: &Path, policy: &mut Policy) -> Result<SecretSources> {
    read(file, None, policy)
}

fn read(file: &Path, dir: Option<&Path>, policy: &mut Policy) -> Result<SecretSources> {
    let name = to_wire(file);
    let name = text::show_path(&name);
    let mut bytes = Vec::new();
    let read = std::fs::File::open(file).and_then(|it| it.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    if let Err(error) = read {
        let code = match error.kind() {
            std::io::ErrorKind::NotFound => Code::NotFound,
            std::io::ErrorKind::PermissionDenied => Code::Denied,
            _ => Code::WrongType,
        };
        let message = format_args!("cannot read the policy {name}: {error}");
        return Err(Error::new(code, message, "Name a file that you can read."));
    }
    if bytes.len() as u64 > MAX_BYTES {
        let message = format_args!("the policy {name} has over {MAX_BYTES} bytes");
        return Err(Error::new(Code::TooLarge, message, "Name the policy's TOML file."));
    }
    let source = Source { name: &name, bytes: &bytes, dir };
    let not_text = |at| source.error(at, "this is not UTF-8 text", "Save the file as UTF-8.");
    let content = str::from_utf8(&bytes).map_err(|error| not_text(error.valid_up_to()))?;
    let table = DeTable::parse(content).map_err(|error| {
        let at = error.span().map_or(0, |span| span.start);
        let line = content.lines().nth(source.line(at) - 1).unwrap_or_default();
        let next = match line.contains(|it: char| it.is_whitespace() && !it.is_ascii()) {
            true => "Replace the no-break space in that line with a plain one.",
            false => r#"Write TOML, with text in plain quotes: hide = [".env"]"#,
        };
        source.error(at, error.message(), next)
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let (mut seen, mut sources) = (Vec::new(), SecretSources::new());
    for (key, value) in entries {
        let known = source.key(key.get_ref(), key.span().start, value)?;
        if seen.contains(&known) {
            let what = format_args!("`{}` is given twice", known.0);
            return Err(source.error(key.span().start, what, "Keep one."));
        }
        seen.push(known);
        let setting = Setting { source: &source, key: known.0, example: known.1, value };
        match setting.key {
            "secrets" => sources = setting.secrets(file.parent().unwrap_or(file), &mut policy.secrets)?,
            _ => setting.apply(policy)?,
        }
    }
    Ok(sources)
}

/// Where commands on `workspace` could change what `file` says, for the policy's `read_only`: the file itself, or
/// a symlink on the way to it, which a host then refuses.
pub fn policy_file_within(file: &Path, workspace: &Path) -> Option<String> {
    let root = HostPath::from(workspace.canonicalize().ok()?);
    let resolved = Resolved::of(&std::path::absolute(file).ok()?).ok()?;
    let changeable = resolved.link_within([&root].into_iter()).unwrap_or(&resolved.real);
    changeable.strip_prefix(&root).ok().map(to_wire)
}

struct Source<'a> {
    name: &'a str,
    bytes: &'a [u8],
    /// Where relative paths start. Unset if the policy is for another machine.
    dir: Option<&'a Path>,
}

impl Source<'_> {
    fn line(&self, at: usize) -> usize {
        1 + self.bytes.iter().take(at).filter(|&&byte| byte == b'\n').count()
    }

    fn error(&self, at: usize, what: impl Display, next: impl Display) -> Error {
        let line = self.line(at);
        Error::invalid(format_args!("{}, line {line}: {what}", self.name), next).with_detail("line", line)
    }

    /// A key may have dashes, as its flag has.
    fn key(&self, given: &str, at: usize, value: &Value) -> Result<(&'static str, &'static str)> {
        known(given).ok_or_else(|| {
            let inner =
                value.get_ref().as_table().into_iter().flatten().find_map(|(key, _)| known(key.get_ref()));
            let next = match (inner, nearest(given)) {
                (Some((inner, _)), _) => {
                    format!("Remove this heading, and put `{inner}` at the top of the file.")
                }
                (_, Some(key)) => format!("Did you mean `{key}`?"),
                _ => format!("Use one of: {}.", KEYS.iter().map(|it| it.0).collect::<Vec<_>>().join(", ")),
            };
            self.error(at, format_args!("unknown key {given:?}"), next)
        })
    }
}

fn known(given: &str) -> Option<(&'static str, &'static str)> {
    KEYS.iter().copied().find(|(key, _)| *key == given.replace('-', "_"))
}

fn nearest(given: &str) -> Option<&'static str> {
    let given: String = given.to_lowercase().replace('-', "_").chars().take(64).collect();
    let synonym = SYNONYMS.iter().find(|(_, others)| others.contains(&&*given)).map(|(key, _)| *key);
    let likeness = KEYS.iter().map(|(key, _)| (strsim::jaro(key, &given), *key));
    synonym.or(likeness.filter(|it| it.0 > 0.75).max_by(|a, b| a.0.total_cmp(&b.0)).map(|it| it.1))
}

struct Setting<'a> {
    source: &'a Source<'a>,
    key: &'static str,
    example: &'static str,
    value: &'a Value<'a>,
}

impl Setting<'_> {
    fn apply(&self, policy: &mut Policy) -> Result<()> {
        let (value, dir) = (self.value, self.source.dir);
        let path = |given: &str| match dir {
            Some(dir) => spelling::path(given.as_ref(), dir),
            None => spelling::far_path(given),
        };
        let device = |given: &str| match dir {
            None if !given.eq_ignore_ascii_case(devices::GPU) => spelling::far_path(given),
            _ => spelling::device(given.as_ref(), dir.unwrap_or(Path::new(""))),
        };
        let inner = |given: &str, read: fn(&OsStr) -> Spelled<String>| match dir {
            Some(_) => read(given.as_ref()),
            None => spelling::far_inner(given.as_ref()).and_then(read),
        };
        match self.key {
            "allow_read" => policy.allow_read.extend(self.texts(path)?),
            "allow_write" => policy.allow_write.extend(self.texts(path)?),
            "allow_socket" => policy.allow_socket.extend(self.texts(path)?),
            "allow_device" => policy.allow_device.extend(self.texts(device)?),
            "allow_net" => policy.allow_net.extend(self.texts(|it| Ok(it.into()))?),
            "hide" => policy.hide.extend(self.texts(|it| inner(it, spelling::glob))?),
            "read_only" => policy.read_only.extend(self.texts(|it| inner(it, spelling::inner_path))?),
            "allow_port" => {
                for port in self.list()? {
                    policy.allow_port.push(self.number(port, spelling::port)?);
                }
            }
            "allow_git_config" => policy.writable_git_config = self.switch()?,
            "history" => policy.history = self.switch()?,
            "image" => {
                policy.image = self.text(value, |given| match (dir, image::local(given)) {
                    (None, Some((_, path))) => spelling::far_path(path).map(|_| given.into()),
                    _ => image::absolute(given, dir.unwrap_or(Path::new(""))),
                })?;
            }
            "workdir" => policy.workdir = self.text(value, |it| Ok(it.into()))?,
            "user" => policy.user = self.text(value, |it| Ok(it.into()))?,
            "env" => policy.env.extend(self.variables()?),
            "memory" => policy.limits.get_or_insert_default().memory_bytes = self.size()?,
            "tmp_size" => policy.limits.get_or_insert_default().tmp_bytes = self.size()?,
            "pids" => policy.limits.get_or_insert_default().pids = self.number(value, spelling::count)?,
            "cpus" => {
                policy.limits.get_or_insert_default().cpu_millis = self.number(value, spelling::cpus)?
            }
            key => return Err(Error::internal(format_args!("the key {key} has no reader"))),
        }
        Ok(())
    }

    fn switch(&self) -> Result<bool> {
        self.value.get_ref().as_bool().ok_or_else(|| self.wrong_type(self.value, "true or false"))
    }

    fn list(&self) -> Result<&[Value<'_>]> {
        Ok(self.value.get_ref().as_array().ok_or_else(|| self.wrong_type(self.value, "a list"))?)
    }

    fn texts(&self, read: impl Fn(&str) -> Spelled<String>) -> Result<Vec<String>> {
        self.list()?.iter().map(|item| self.text(item, &read)).collect()
    }

    fn text<T>(&self, value: &Value, read: impl Fn(&str) -> Spelled<T>) -> Result<T> {
        let given = value.get_ref().as_str().ok_or_else(|| self.wrong_type(value, "text in quotes"))?;
        read(given).map_err(|next| self.wrong_value(value, format_args!("{given:?}"), next))
    }

    fn number<T>(&self, value: &Value, read: fn(&str) -> Spelled<T>) -> Result<T> {
        let given = match value.get_ref() {
            DeValue::Integer(number) => number.to_string(),
            DeValue::Float(number) => number.to_string(),
            _ => return Err(self.wrong_type(value, "a number")),
        };
        read(&given).map_err(|next| self.wrong_value(value, given, next))
    }

    fn size(&self) -> Result<u64> {
        let is_bytes = self.value.get_ref().is_integer();
        if is_bytes { self.number(self.value, spelling::size) } else { self.text(self.value, spelling::size) }
    }

    fn variables(&self) -> Result<Vec<(String, String)>> {
        let table = self.value.get_ref().as_table().ok_or_else(|| self.wrong_type(self.value, "a table"))?;
        let variable = |(name, value): (&Spanned<toml::de::DeString>, &Value)| {
            let (at, name) = (name.span().start, name.get_ref());
            // In TOML all that follows a heading is under it, and a `hide` that became a variable hides nothing.
            if known(name).is_some() {
                let what = format_args!("`{name}` is under `[env]`, where it would only be a variable");
                return Err(self.source.error(at, what, "Move it above the line `[env]`."));
            }
            Ok((name.to_string(), self.text(value, |it| Ok(it.to_owned()))?))
        };
        table.iter().map(variable).collect()
    }

    fn wrong_type(&self, value: &Value, wanted: &str) -> Error {
        let Self { key, example, .. } = self;
        let found = match value.get_ref() {
            DeValue::String(_) => "text",
            DeValue::Integer(_) | DeValue::Float(_) => "a number",
            DeValue::Boolean(_) => "true or false",
            DeValue::Datetime(_) => "a date",
            DeValue::Array(_) => "a list",
            DeValue::Table(_) => "a table",
        };
        let what = format_args!("`{key}` needs {wanted} here, not {found}");
        self.source.error(value.span().start, what, format_args!("Write it like this: {key} = {example}"))
    }

    fn wrong_value(&self, value: &Value, given: impl Display, next: &str) -> Error {
        self.source.error(value.span().start, format_args!("`{}` cannot take {given}", self.key), next)
    }
}
