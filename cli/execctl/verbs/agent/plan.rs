//! Putting a profile, the user's flags and their environment together: what the cell gets, and what runs in it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use execd_client::Client;
use execd_policy::plan::BROUGHT_IN;
use execd_policy::spelling;
use execd_proto::path::{from_wire, to_wire};
use execd_proto::{Caller, Error, Exec, Lease, Message as _, Policy, Result, env};

use super::instructions::Instructions;
use super::key::{self, Chosen};
use super::message::{EXECCTL, LAUNCH, SOCKET_VARIABLE, Setup};
use super::place::Place;
use super::profile::{Blanks, Profile};
use super::server::Socket;
use crate::args::Global;
use crate::secrets::{self, Sourced};
use crate::verbs::process::run::words;
use crate::writable::Writable;

/// An agent, as the command line names it.
pub struct Named {
    pub name: String,
    pub profile: Profile,
    /// The profile's, unless it is built in.
    pub file: Option<PathBuf>,
    pub arguments: Vec<OsString>,
}

pub struct Plan {
    pub agent: Named,
    pub lease: Lease,
    pub socket: Socket,
    key: Chosen,
    writable: Writable,
    execctl: PathBuf,
}

impl Plan {
    /// Makes and starts nothing but the socket.
    pub async fn new(host: &Client, global: &Global, agent: Named) -> Result<Self> {
        let (directory, mut in_image) = match &global.workspace {
            Some(name) => {
                let workspace = host.call(execd_proto::Show { name: name.clone() }).await?;
                (from_wire(&workspace.directory).unwrap_or_default(), !workspace.image_id.is_empty())
            }
            None => (global.locate(host).await?.0, false),
        };
        let flags = global.policy_here(host, &global.policy).await?.unwrap_or_default();
        let (mut policy, sourced, policy_file) = agent.policy()?;
        // Lists grow, and the flags' single values win.
        policy.merge(&flags.encode_to_vec()[..]).map_err(Error::internal)?;
        in_image |= !policy.image.is_empty();
        if in_image {
            let next = "Run the agent outside, and give it the image's tools with `execctl --image REF mcp`.";
            return Err(Error::new(
                execd_proto::Code::Unsupported,
                "an agent needs the machine's system, and not an image",
                next,
            ));
        }
        let writable = Writable::find(host, &directory, &policy).await?;
        agent.file.iter().try_for_each(|file| writable.check(file, "the profile"))?;
        policy_file.iter().try_for_each(|file| writable.check(file, "the profile's policy"))?;
        let key = key::choose(&agent.name, &agent.profile, &mut policy)?;

        let (socket, execctl) = (Socket::new(&writable)?, std::env::current_exe().map_err(Error::internal)?);
        policy.allow_socket.push(socket.path.clone());
        let program = agent.profile.command.first().map(OsString::from).or(agent.arguments.first().cloned());
        let program = program.and_then(|it| files_of(it.as_ref(), &writable));
        policy.allow_read.extend(program.iter().chain([&execctl]).map(to_wire));

        let given =
            global.with_secrets(host, global.opening()?.caller, Some(&directory), Some(&policy)).await?;
        let mut caller: Caller = given.unwrap_or_default();
        let sourced = Vec::from_iter(sourced.into_iter().filter(|it| !caller.secrets.contains_key(&it.name)));
        caller.secrets.extend(secrets::values(host, &sourced, &directory, &policy).await?);
        let (more, base) = policy.split_grantable();
        let (more, base, caller) = (Some(more), Some(base), Some(caller));
        let lease = Lease { more, base, caller, directory: agent.name.clone(), release: false };
        Ok(Self { agent, lease, socket, key, writable, execctl })
    }

    /// The command that starts the agent, and what that asks for first.
    pub fn command(&self, place: &Place) -> (Exec, (Setup, Vec<u8>)) {
        let Named { profile, arguments, .. } = &self.agent;
        let workspace = place.session.roots.last().cloned().unwrap_or_default();
        let cwd: PathBuf = workspace
            .join(from_wire(&place.session.client.subdirectory().path()).unwrap_or_default())
            .components()
            .collect();
        let blanks = Blanks(vec![
            ("directory", place.directory.clone()),
            ("execctl", format!("{}/{EXECCTL}", place.directory)),
            ("workspace", workspace.to_string_lossy().into()),
            ("cwd", cwd.to_string_lossy().into()),
            ("key", self.key.variable.clone()),
            ("url", self.key.url.clone()),
        ]);
        let command =
            profile.command.iter().map(|it| blanks.fill(it).into()).chain(arguments.iter().cloned());
        let (argv, quoted) =
            words(&Vec::from_iter([self.execctl.clone().into(), LAUNCH.into()].into_iter().chain(command)));

        let Instructions { files: instructions, bytes, .. } =
            Instructions::read(&profile.directory, &self.writable);
        let files =
            profile.files.iter().map(|(name, table)| (name.clone(), blanks.fill_table(table))).collect();
        let setup = Setup { directory: place.directory.clone().into(), files, instructions };
        (Exec { argv, quoted, env: self.variables(&blanks, place), ..Exec::default() }, (setup, bytes))
    }

    fn variables(&self, blanks: &Blanks, place: &Place) -> BTreeMap<String, String> {
        let Profile { inherit, env, directory, keys, .. } = &self.agent.profile;
        let secrets =
            self.lease.more.iter().flat_map(|it| &it.secrets).map(|it| execd_proto::secret_name(it));
        let secrets = Vec::from_iter(secrets.chain(keys.iter().map(|it| &*it.variable)));
        let own = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        // A pattern such as `ANTHROPIC_*` must not bring a key in.
        let is_inherited =
            |name: &str| inherit.iter().any(|it| env::matches(it, name)) && !secrets.contains(&name);
        let mut all: BTreeMap<_, _> = own.filter(|(name, _)| is_inherited(name)).collect();
        all.extend(env.iter().map(|(name, value)| (name.clone(), blanks.fill(value))));
        // What the user sets comes first.
        all.retain(|name, _| self.lease.base.iter().all(|it| !it.env.contains_key(name)));
        all.extend(self.key.url_variable.clone().map(|name| (name, self.key.url.clone())));
        all.extend(directory.variable.clone().map(|name| (name, place.directory.clone())));
        all.insert(SOCKET_VARIABLE.into(), format!("{BROUGHT_IN}{}", self.socket.path));
        all
    }
}

/// What a cell lacks of the agent's program. It has those on the PATH already, each with its own package.
fn files_of(program: &Path, writable: &Writable) -> Option<PathBuf> {
    let file =
        std::env::split_paths(&writable.safe_path()).map(|dir| dir.join(program)).find(|it| it.is_file())?;
    let real = writable.follow(&file).filter(|it| !writable.has(it))?;
    // pnpm, bun and a local npm put a package's dependencies beside it.
    let is_hoisted = real.ancestors().skip(1).take(2).all(|dir| !dir.join("node_modules").exists());
    let packages = real.ancestors().filter(|it| is_hoisted && it.ends_with("node_modules")).last();
    packages.map(PathBuf::from).or(program.is_absolute().then_some(file))
}

impl Named {
    /// The policy that the profile names, the sources of its secrets, and its file.
    fn policy(&self) -> Result<(Policy, Vec<Sourced>, Option<PathBuf>)> {
        let Some(given) = &self.profile.policy else { return Ok(Default::default()) };
        let beside = self.file.as_deref().and_then(Path::parent).unwrap_or("".as_ref());
        let file = spelling::path(given.as_ref(), beside)
            .map_err(|next| Error::invalid("the profile's `policy` is no path", next))?;
        let (file, mut policy) = (from_wire(&file).unwrap_or_default(), Policy::default());
        let sourced = secrets::read_policy(&file, &mut policy)?;
        Ok((policy, sourced, Some(file)))
    }
}
