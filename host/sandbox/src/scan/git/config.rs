//! Git's config files, read as settings and written back.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use execd_policy::{SYSTEM, toolchains};

use crate::environment::USUAL_PATH;
use crate::scan::{MAX_FILE, Reader};

/// Each key repeats its section's name.
const MAX_KEY_BYTES: usize = 4 * MAX_FILE;

#[derive(Clone, PartialEq)]
pub struct Setting {
    /// In lower case, as is `name`.
    pub section: String,
    pub subsection: Option<Vec<u8>>,
    pub name: String,
    /// A key with no value is true.
    pub value: Option<Vec<u8>>,
}

/// Where git has its system-wide config. A git outside /usr has its own, which counts if that git is the system's or a
/// toolchain's. Any other directory of the PATH may be some workspace's.
pub fn system_configs(reader: &Reader) -> Vec<PathBuf> {
    let policy = reader.policy;
    let usual = toolchains::candidates(policy).into_iter().filter(|it| !it.moved).map(|it| it.path);
    let trusted: Vec<_> = SYSTEM.iter().map(PathBuf::from).chain(usual).collect();
    let dirs = USUAL_PATH.split(':').chain(policy.env.get("PATH").into_iter().flat_map(|it| it.split(':')));
    let git = dirs.filter_map(|dir| reader.resolve(&Path::new("/").join(dir).join("git"))).find(|real| {
        let is_trusted = trusted.iter().any(|dir| real.starts_with(dir)) && !reader.is_writable(real);
        is_trusted && real.ends_with("git") && real.metadata().is_ok_and(|it| it.mode() & 0o111 != 0)
    });
    let prefix = git.as_ref().and_then(|git| git.ancestors().nth(2)).filter(|it| *it != "/usr");
    [Path::new("/")].into_iter().chain(prefix).map(|prefix| prefix.join("etc/gitconfig")).collect()
}

/// The settings in one file's text, or `None` if git would refuse it.
pub fn parse(text: &[u8]) -> Option<Vec<Setting>> {
    let entries = execd::git_config::list(text, MAX_KEY_BYTES)?;
    Some(entries.into_iter().filter_map(|(key, value)| Setting::of(&key, value)).collect())
}

impl Setting {
    /// `key` is `section.name` or `section.subsection.name`.
    fn of(key: &[u8], value: Option<Vec<u8>>) -> Option<Self> {
        let first = key.iter().position(|byte| *byte == b'.')?;
        let last = key.iter().rposition(|byte| *byte == b'.')?;
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let subsection = key.get(first + 1..last).map(Vec::from);
        Some(Self { section: text(&key[..first]), subsection, name: text(&key[last + 1..]), value })
    }

    pub fn new(key: &str, value: impl AsRef<OsStr>) -> Option<Self> {
        Self::of(key.as_bytes(), Some(value.as_ref().as_bytes().into()))
    }

    pub fn with(&self, value: impl AsRef<OsStr>) -> Self {
        Self { value: Some(value.as_ref().as_bytes().into()), ..self.clone() }
    }

    pub fn key(&self) -> String {
        match &self.subsection {
            Some(_) => format!("{}.{}.{}", self.section, self.subsection_text(), self.name),
            None => format!("{}.{}", self.section, self.name),
        }
    }

    pub fn subsection_text(&self) -> String {
        String::from_utf8_lossy(self.subsection.as_deref().unwrap_or_default()).into()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(self.value.as_deref().unwrap_or_default()).into()
    }

    pub fn is_include(&self) -> bool {
        self.name == "path" && self.section == if self.subsection.is_some() { "includeif" } else { "include" }
    }

    /// The value as a path, with `~` spelled out.
    pub fn path(&self, home: &Path) -> Option<PathBuf> {
        let value = self.value.as_deref().filter(|it| !it.is_empty())?;
        let path = Path::new(OsStr::from_bytes(value.strip_prefix(b":(optional)").unwrap_or(value)));
        Some(path.strip_prefix("~").map_or_else(|_| path.into(), |rest| home.join(rest)))
    }
}

/// The text of a config file.
pub fn write(settings: &[Setting]) -> Vec<u8> {
    let mut text = Vec::new();
    for Setting { section, subsection, name, value } in settings {
        text.extend(format!("[{section}").bytes());
        text.extend(subsection.iter().flat_map(|it| quote(" ", it)));
        text.extend(format!("]\n\t{name}").bytes());
        text.extend(value.iter().flat_map(|it| quote(" = ", it)));
        text.push(b'\n');
    }
    text
}

fn quote(before: &str, text: &[u8]) -> Vec<u8> {
    let mut quoted = format!("{before}\"").into_bytes();
    for &byte in text {
        match byte {
            b'\n' => quoted.extend(b"\\n"),
            b'"' | b'\\' => quoted.extend([b'\\', byte]),
            _ => quoted.push(byte),
        }
    }
    quoted.push(b'"');
    quoted
}
