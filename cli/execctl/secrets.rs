//! Reading the values of secrets from the sources that a policy file names. The client takes any other from the variable
//! of its name.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use execd_client::Client;
use execd_policy::net::secret::MAX_VALUE;
use execd_policy::{SYSTEM, SecretSource};
use execd_proto::path::from_wire;
use execd_proto::{Code, Error, Policy, Result, Retry, secret_name};

use crate::target;
use crate::writable::Writable;

pub struct Sourced {
    pub name: String,
    pub source: SecretSource,
    /// The policy file or profile that says so.
    pub file: PathBuf,
}

/// Adds what a policy file says to `policy`, and gives the sources that it names.
pub fn read_policy(file: &Path, policy: &mut Policy) -> Result<Vec<Sourced>> {
    let sources = match target::is_remote() {
        true => execd_policy::read_far_policy(file, policy)?,
        false => execd_policy::read_policy(file, policy)?,
    };
    Ok(sources.into_iter().map(|(name, source)| Sourced { name, source, file: file.into() }).collect())
}

/// The value of each secret of `policy` that is among `sourced`, for the workspace at `directory`.
pub async fn values(
    host: &Client,
    sourced: &[Sourced],
    directory: &Path,
    policy: &Policy,
) -> Result<BTreeMap<String, String>> {
    // A later file replaces an earlier one's source.
    let wanted = sourced.iter().filter(|it| policy.secrets.iter().any(|rule| secret_name(rule) == it.name));
    let wanted: BTreeMap<_, _> = wanted.map(|it| (&it.name, it)).collect();
    if wanted.is_empty() {
        return Ok(BTreeMap::new());
    }
    let writable = Writable::find(host, directory, policy).await?;
    // All are checked before any command runs.
    wanted.values().try_for_each(|it| it.check(&writable, policy))?;
    wanted.values().map(|it| Ok((it.name.clone(), it.read(&writable)?))).collect()
}

impl Sourced {
    fn check(&self, writable: &Writable, policy: &Policy) -> Result<()> {
        let name = &self.name;
        writable.check(&self.file, &format!("a source for {name} is refused, since the file"))?;
        match &self.source {
            SecretSource::Command(words) if words[0].contains('/') => {
                writable.check(&self.directory().join(&words[0]), &format!("the program for {name}"))
            }
            SecretSource::Command(_) => Ok(()),
            SecretSource::File(file) => {
                writable.check(file, &format!("the file of {name}"))?;
                let readable = policy.allow_read.iter().filter_map(|it| from_wire(it)?.canonicalize().ok());
                // Root's commands see the system with an ordinary user's rights.
                let is_open = |it: &Path| {
                    !rustix::process::geteuid().is_root()
                        || rustix::fs::stat(it).is_ok_and(|it| it.st_mode & 0o004 != 0)
                };
                let mut shown = readable.chain(SYSTEM.iter().filter(|_| is_open(file)).map(PathBuf::from));
                let real = file.canonicalize().unwrap_or_default();
                let Some(tree) = shown.find(|it| real.starts_with(it)) else { return Ok(()) };
                let message = format_args!("the file of {name} is in {tree:?}, where commands could read it");
                Err(Error::new(
                    Code::Denied,
                    message,
                    "Keep it where no cell shows it, as in ~/.config/execd.",
                ))
            }
        }
    }

    fn directory(&self) -> PathBuf {
        let file = self.file.canonicalize().unwrap_or_default();
        file.parent().unwrap_or("/".as_ref()).into()
    }

    fn read(&self, writable: &Writable) -> Result<String> {
        // Room for a BOM and line breaks. The host refuses a value that is too long.
        let take = |from: &mut dyn Read| io::read_to_string(from.take(2 * MAX_VALUE as u64));
        let text = match &self.source {
            SecretSource::File(file) => std::fs::File::open(file).and_then(|mut it| take(&mut it)),
            SecretSource::Command(words) => (|| {
                let mut command = Command::new(&words[0]);
                // Not in the workspace, whose files could steer it. Our stdin belongs to the contained command.
                command.args(&words[1..]).current_dir(self.directory()).env("PATH", writable.safe_path());
                let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
                let text = child.stdout.take().map_or(Ok(String::new()), |mut it| take(&mut it));
                let status = child.wait()?;
                if status.success() {
                    text
                } else {
                    Err(io::Error::other(format!("its command failed ({status})")))
                }
            })(),
        };
        let text = text.map_err(|error| {
            let message = format_args!("cannot get the secret {}: {error}", self.name);
            let next = format_args!("Check its source in {:?}.", self.file);
            Error::new(Code::NotFound, message, next).with_retry(Retry::AfterChange)
        })?;
        Ok(text.trim_start_matches('\u{feff}').trim().into())
    }
}
