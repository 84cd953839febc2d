//! Git's config files: read by git itself, and written back.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use execd_policy::{SYSTEM, toolchains};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::environment::USUAL_PATH;
use crate::scan::{MAX_FILE, Reader};

/// Git repeats a section's name for each of its keys.
const MAX_LISTING: u64 = 4 * MAX_FILE as u64;

#[derive(Clone, PartialEq)]
pub struct Setting {
    /// In lower case, as is `name`.
    pub section: String,
    pub subsection: Option<Vec<u8>>,
    pub name: String,
    /// A key with no value is true.
    pub value: Option<Vec<u8>>,
}

/// A git that no command could have written.
pub struct Git(Option<PathBuf>);

impl Git {
    /// The system's, or else one in a toolchain. Any other directory of the PATH may be some workspace's.
    pub fn find(reader: &Reader) -> Self {
        let policy = reader.policy;
        let usual = toolchains::candidates(policy).into_iter().filter(|it| !it.moved).map(|it| it.path);
        let trusted: Vec<_> = SYSTEM.iter().map(PathBuf::from).chain(usual).collect();
        let dirs =
            USUAL_PATH.split(':').chain(policy.env.get("PATH").into_iter().flat_map(|it| it.split(':')));
        let mut found = dirs.filter_map(|dir| reader.resolve(&Path::new("/").join(dir).join("git")));
        Self(found.find(|real| {
            let is_trusted = trusted.iter().any(|dir| real.starts_with(dir)) && !reader.is_writable(real);
            is_trusted && real.ends_with("git") && real.metadata().is_ok_and(|it| it.mode() & 0o111 != 0)
        }))
    }

    /// Where it has its system-wide config.
    pub fn system_configs(&self) -> Vec<PathBuf> {
        let prefix = self.0.as_ref().and_then(|git| git.ancestors().nth(2)).filter(|it| *it != "/usr");
        [Path::new("/")].into_iter().chain(prefix).map(|prefix| prefix.join("etc/gitconfig")).collect()
    }

    /// The settings in one file's text, or `None` if git refuses it. Git is given no repository and no other file.
    pub fn parse(&self, text: &[u8]) -> io::Result<Option<Vec<Setting>>> {
        let Some(program) = &self.0 else { return Ok(None) };
        let mut input = File::from(memfd_create("config", MemfdFlags::CLOEXEC)?);
        input.write_all(text).and_then(|()| input.rewind())?;
        let mut git = Command::new(program);
        git.args(["config", "--file", "-", "--no-includes", "--list", "-z"]).current_dir("/").env_clear();
        git.envs([("GIT_DIR", "/dev/null"), ("GIT_CONFIG_NOSYSTEM", "1")]);
        let mut git = git.stdin(input).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let mut listing = Vec::new();
        let read = git.stdout.take().map(|out| out.take(MAX_LISTING).read_to_end(&mut listing));
        let whole = git.wait()?.success() && read.transpose()? < Some(MAX_LISTING as usize);
        Ok(whole.then(|| listing.split(|byte| *byte == 0).filter_map(Setting::parse).collect()))
    }
}

impl Setting {
    /// Reads `section.subsection.name`, a newline and the value.
    fn parse(entry: &[u8]) -> Option<Self> {
        let mut halves = entry.splitn(2, |byte| *byte == b'\n');
        let (key, value) = (halves.next()?, halves.next().map(Vec::from));
        let first = key.iter().position(|byte| *byte == b'.')?;
        let last = key.iter().rposition(|byte| *byte == b'.')?;
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let subsection = key.get(first + 1..last).map(Vec::from);
        Some(Self { section: text(&key[..first]), subsection, name: text(&key[last + 1..]), value })
    }

    pub fn new(key: &str, value: impl AsRef<OsStr>) -> Option<Self> {
        Self::parse(&[key.as_bytes(), b"\n", value.as_ref().as_bytes()].concat())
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
