//! The flags that name a policy.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use execd_client::Subdirectory;
use execd_policy::spelling::{self, Spelled};
use execd_proto::path::{from_wire, to_wire};
use execd_proto::{Error, Limits, Policy, Result};

use crate::secrets::{self, Sourced};
use crate::target;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Policy")]
pub struct PolicyFlags {
    /// Read a policy from this TOML file, whose keys are the flags below; those add to it
    #[arg(long = "policy", value_name = "FILE", global = true)]
    policy_file: Vec<OsString>,
    /// Run in this image: a registry's name for it, oci:DIR[:TAG], docker-archive:FILE or dir:PATH
    #[arg(long, value_name = "REF", global = true)]
    image: Option<String>,
    /// Where the workspace appears in the image [default: the image's working directory, or its own path]
    #[arg(long, value_name = "PATH", global = true)]
    workdir: Option<OsString>,
    /// Run as `root` in an image that names another user; there is no other
    #[arg(long, value_name = "USER", global = true)]
    user: Option<String>,
    /// Let commands read this path too
    #[arg(long, value_name = "PATH", global = true)]
    allow_read: Vec<OsString>,
    /// Let commands read and write this path too
    #[arg(long, value_name = "PATH", global = true)]
    allow_write: Vec<OsString>,
    /// Let commands change the repository's hooks and config
    #[arg(long, global = true)]
    allow_git_config: bool,
    /// Let commands reach this host, *.suffix or preset, or `all`
    #[arg(long, value_name = "HOST[:PORT]", global = true)]
    allow_net: Vec<OsString>,
    /// Bring this port of the machine's loopback into the cell
    #[arg(long, value_name = "PORT", global = true)]
    allow_port: Vec<OsString>,
    /// Bring this Unix socket into the cell
    #[arg(long, value_name = "PATH", global = true)]
    allow_socket: Vec<OsString>,
    /// Let commands use this device, those in this directory, or `gpu`
    #[arg(long, value_name = "PATH", global = true)]
    allow_device: Vec<OsString>,
    /// Have the proxy add your variable NAME to requests to HOST; commands get only a placeholder
    #[arg(long, value_name = "NAME@HOST[:PORT][/PREFIX]", global = true)]
    secret: Vec<OsString>,
    /// Hide what this matches in the workspace, as in .gitignore
    #[arg(long, value_name = "GLOB", global = true)]
    hide: Vec<OsString>,
    /// Let nothing change this path in the workspace
    #[arg(long, value_name = "PATH", global = true)]
    read_only: Vec<OsString>,
    /// Set a variable for every command; with no value, to yours
    #[arg(long, value_name = "NAME[=VALUE]", global = true)]
    set_env: Vec<OsString>,
    /// Limit the memory of all commands together, such as 2G
    #[arg(long, value_name = "SIZE", global = true, value_parser = spelling::size)]
    memory: Option<u64>,
    /// Limit the number of processes and threads
    #[arg(long, value_name = "N", global = true, value_parser = spelling::count)]
    pids: Option<u32>,
    /// Limit processor time to this many processors, such as 1.5
    #[arg(long, value_name = "N", global = true, value_parser = spelling::cpus)]
    cpus: Option<u32>,
    /// Limit the size of each private temporary directory
    #[arg(long, value_name = "SIZE", global = true, value_parser = spelling::size)]
    tmp_size: Option<u64>,
    /// Keep a history of the workspace from now on, for `history` and `rewind`
    #[arg(long, global = true)]
    history: bool,
    /// Stop keeping the workspace's history, and delete it with its checkpoints
    #[arg(long, global = true, conflicts_with = "history")]
    no_history: bool,
    /// Each file is read once, since it may be a pipe.
    #[arg(skip)]
    read: Arc<OnceLock<Result<Files>>>,
}

/// What the policy files say.
pub struct Files {
    policy: Policy,
    pub sourced: Vec<Sourced>,
}

impl PolicyFlags {
    /// The flags that may be repeated, by name.
    pub fn lists(&mut self) -> Vec<(&'static str, &mut Vec<OsString>)> {
        vec![
            ("policy_file", &mut self.policy_file),
            ("allow_read", &mut self.allow_read),
            ("allow_write", &mut self.allow_write),
            ("allow_net", &mut self.allow_net),
            ("allow_port", &mut self.allow_port),
            ("allow_socket", &mut self.allow_socket),
            ("allow_device", &mut self.allow_device),
            ("secret", &mut self.secret),
            ("hide", &mut self.hide),
            ("read_only", &mut self.read_only),
            ("set_env", &mut self.set_env),
        ]
    }

    pub fn files(&self) -> Result<&Files> {
        let read = || {
            let (mut policy, mut sourced) = (Policy::default(), Vec::new());
            for file in &self.policy_file {
                sourced.extend(secrets::read_policy(file.as_ref(), &mut policy)?);
            }
            Ok(Files { policy, sourced })
        };
        self.read.get_or_init(read).as_ref().map_err(Error::clone)
    }

    /// The policy, if any flag names one.
    pub fn policy(&self) -> Result<Option<Policy>> {
        let mut policy = self.files()?.policy.clone();
        let here = Path::new("");
        let path = |given: &OsStr| as_typed(given).map_or_else(|| spelling::path(given, here), Ok);
        let device = |given: &OsStr| as_typed(given).map_or_else(|| spelling::device(given, here), Ok);
        if let Some(name) = &self.image {
            let far = (target::is_remote() && !name.is_empty()).then(|| name.clone());
            let refuse = |next| Error::invalid(format_args!("--image cannot take {name:?}"), next);
            policy.image =
                far.map_or_else(|| execd_policy::image::absolute(name, here), Ok).map_err(refuse)?;
        }
        policy.workdir = self.workdir.as_ref().map_or(policy.workdir, to_wire);
        policy.user = self.user.clone().unwrap_or(policy.user);
        policy.allow_read.extend(each("allow-read", &self.allow_read, path)?);
        policy.allow_write.extend(each("allow-write", &self.allow_write, path)?);
        policy.writable_git_config |= self.allow_git_config;
        policy.allow_net.extend(self.allow_net.iter().map(to_wire));
        let port = |given: &OsStr| spelling::port(&given.to_string_lossy());
        policy.allow_port.extend(each("allow-port", &self.allow_port, port)?);
        policy.allow_socket.extend(each("allow-socket", &self.allow_socket, path)?);
        policy.allow_device.extend(each("allow-device", &self.allow_device, device)?);
        policy.secrets.extend(self.secret.iter().map(|it| it.to_string_lossy().into()));
        policy.hide.extend(each("hide", &self.hide, |it| spelling::glob(inner(it)?))?);
        policy.read_only.extend(each("read-only", &self.read_only, |it| spelling::inner_path(inner(it)?))?);
        policy.env.extend(each("set-env", &self.set_env, variable)?);
        // An agent's socket is of no use without the variable that names it.
        let agent = std::env::var("SSH_AUTH_SOCK").ok().filter(|it| policy.allow_socket.contains(it));
        if let Some(socket) = agent {
            policy.env.entry("SSH_AUTH_SOCK".into()).or_insert(socket);
        }

        policy.history &= !self.no_history;
        policy.limits = self.limits_over(policy.limits.unwrap_or_default());
        Ok((policy != Policy::default() || !self.policy_file.is_empty()).then_some(policy))
    }

    /// The limits that flags set.
    pub fn limits(&self) -> Option<Limits> {
        self.limits_over(Limits::default())
    }

    fn limits_over(&self, others: Limits) -> Option<Limits> {
        let limits = Limits {
            memory_bytes: self.memory.unwrap_or(others.memory_bytes),
            pids: self.pids.unwrap_or(others.pids),
            cpu_millis: self.cpus.unwrap_or(others.cpu_millis),
            tmp_bytes: self.tmp_size.unwrap_or(others.tmp_bytes),
        };
        (limits != Limits::default()).then_some(limits)
    }

    /// The same flags without those.
    pub fn without_limits(&self) -> Self {
        Self { memory: None, pids: None, cpus: None, tmp_size: None, ..self.clone() }
    }

    /// Whether history is to be turned on or off. These flags name no policy, so they never restart a workspace.
    pub fn history(&self) -> Option<bool> {
        (self.history || self.no_history).then_some(self.history)
    }

    /// Whether the policy depends on which directory is the workspace.
    pub fn names_paths_inside(&self) -> bool {
        !self.policy_file.is_empty() || !self.hide.is_empty() || !self.read_only.is_empty()
    }

    /// The same flags, for a caller who typed them in a subdirectory. `--read-only .` stays the whole workspace.
    pub fn counted_from(&self, here: &Subdirectory) -> Self {
        let hide = |given: &OsString| {
            let glob = given.to_str()?;
            let path = Path::new(glob.strip_prefix('!').unwrap_or(glob));
            // `/.env` is how .gitignore names the top's, and `/home/me/web/.env` is a full path.
            let is_full = path.has_root() && path.components().take(2).collect::<PathBuf>().is_dir();
            (!is_full && !path.starts_with("~")).then(|| here.glob(glob).into())
        };
        let read_only = |given: &OsString| {
            let path = Some(Path::new(given)).filter(|it| *it != "." && !it.starts_with("~"))?;
            from_wire(&here.for_request(&to_wire(path))).map(OsString::from)
        };
        Self {
            hide: self.hide.iter().map(|it| hide(it).unwrap_or(it.clone())).collect(),
            read_only: self.read_only.iter().map(|it| read_only(it).unwrap_or(it.clone())).collect(),
            ..self.clone()
        }
    }

    /// The policy for a named workspace at `directory`. Its globs count from the top. Whoever types them in a subdirectory
    /// may mean that, as they do in any other call, so they hide both.
    pub fn policy_to_keep(&self, directory: &Path) -> Result<Option<Policy>> {
        let here =
            std::env::current_dir().ok().filter(|_| !target::is_remote()).zip(directory.canonicalize().ok());
        let here =
            here.and_then(|(here, top)| Some(to_wire(here.strip_prefix(top).ok()?))).unwrap_or_default();
        let mut hide = Vec::new();
        for (given, counted) in self.hide.iter().zip(self.counted_from(&Subdirectory::new(&here)).hide) {
            hide.push(given.clone());
            hide.extend(Some(counted).filter(|it| it != given && !it.as_encoded_bytes().starts_with(b"!")));
        }
        Self { hide, ..self.clone() }.policy_on(directory)
    }

    /// The policy for the workspace at `directory`. A policy file in it becomes read-only, or a command could write
    /// the policy of the next.
    pub fn policy_on(&self, directory: &Path) -> Result<Option<Policy>> {
        let Some(mut policy) = self.policy()? else { return Ok(None) };
        for file in &self.policy_file {
            policy.read_only.extend(execd_policy::policy_file_within(file.as_ref(), directory));
        }
        Ok(Some(policy))
    }
}

/// Another machine resolves its own paths.
fn as_typed(given: &OsStr) -> Option<String> {
    (target::is_remote() && !given.is_empty()).then(|| to_wire(given))
}

fn inner(given: &OsStr) -> Spelled<&OsStr> {
    if target::is_remote() { spelling::far_inner(given) } else { Ok(given) }
}

fn each<T>(flag: &str, values: &[OsString], read: impl Fn(&OsStr) -> Spelled<T>) -> Result<Vec<T>> {
    let refuse = |given, next| Error::invalid(format_args!("--{flag} cannot take {given:?}"), next);
    values.iter().map(|given| read(given).map_err(|next| refuse(given, next))).collect()
}

fn variable(given: &OsStr) -> Spelled<(String, String)> {
    let given = given.to_str().ok_or("Write it in UTF-8.")?;
    match given.split_once('=') {
        Some((name, value)) => Ok((name.into(), value.into())),
        None => {
            Ok((given.into(), std::env::var(given).or(Err("Export that variable, or write NAME=VALUE."))?))
        }
    }
}
