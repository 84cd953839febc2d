//! `secret`: giving a host the values that it has lost.

use std::collections::BTreeSet;
use std::process::ExitCode;

use execd_client::caller::variable;
use execd_proto::{Caller, Code, Error, GiveSecrets, Policy, Result, Show, secret_name};

use crate::args::Global;
use crate::report;
use crate::session::Session;

pub const EXAMPLES: &str = "\
Examples:
  execctl -w api secret give                        after the host's restart, from your variables
  execctl -w api --policy api.toml secret give      from the sources in that file
  execctl secret give GITHUB_TOKEN                  replace one value";

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Give the values of a named workspace's secrets, and of granted ones, again
    Give {
        /// The secrets [default: those that have no value]
        #[arg(value_name = "NAME")]
        names: Vec<String>,
    },
}

impl Verb {
    pub async fn run(self, global: &Global) -> Result<ExitCode> {
        let (Self::Give { names }, host) = (self, global.connect().await?);
        let session = Session::on_workspace(&host, global, None).await?;
        let workspace = host.call(Show { name: session.client.workspace().into() }).await?;
        let names = BTreeSet::from_iter(if names.is_empty() { workspace.missing_secrets } else { names });
        let policy =
            Policy { secrets: names.iter().cloned().collect(), ..workspace.policy.unwrap_or_default() };
        let caller = global.with_secrets(&host, None, None, Some(&policy)).await?;
        let mut secrets = caller.unwrap_or_default().secrets;
        for name in policy.secrets.iter().map(|it| secret_name(it)) {
            let value = secrets.remove(name).or_else(|| variable(name)).ok_or_else(|| {
                let next = "Export it, or name the policy file that has its source with --policy.";
                Error::new(Code::NotFound, format_args!("you have no value for the secret {name:?}"), next)
            })?;
            secrets.insert(name.into(), value);
        }
        let give = GiveSecrets { caller: Some(Caller { secrets, ..Caller::default() }) };
        let done = |_| match names.is_empty() {
            true => report::line("no secret lacks its value"),
            false => names.iter().try_for_each(|name| say!("gave {name}")),
        };
        session.perform(give, done).await
    }
}
