//! `serve`: a host in the foreground.

use std::process::ExitCode;
use std::time::Duration;

use execd_host::{Config, Server};
use execd_proto::{Error, Message, Result};
use sd_notify::NotifyState;

use crate::args::Global;
use crate::{report, stop};

pub const EXAMPLES: &str = "\
Examples:
  execctl serve                                                             your own host, with its log on stderr
  sudo EXECD_STATE_DIR=/var/lib/execd execctl serve --socket /run/execd.sock    one host for every user";

#[derive(clap::Args)]
pub struct Serve {
    /// Leave the caller's session, say on stdout only why it cannot start, and exit when nothing is left to do
    #[arg(long, hide = true)]
    pub on_demand: bool,
    /// Refuse every request for a grant that this policy file does not cover
    #[arg(long, value_name = "FILE")]
    ceiling: Option<std::path::PathBuf>,
}

impl Serve {
    pub async fn run(self, global: &Global) -> Result<ExitCode> {
        if global.policy()?.is_some() || global.policy.history().is_some() {
            let next = "Give it to `execctl workspace create`, or with the verb that is to run under it.";
            return Err(Error::invalid("a policy belongs to a workspace, and `serve` takes none", next));
        }
        // A log line that cannot be written must not take the host down.
        tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .with_target(false)
            .log_internal_errors(false)
            .init();
        let stop_requested = stop::requested()?;
        let mut config = Config::new(global.state_dir()?);
        (config.socket, config.on_demand) = (global.socket(), self.on_demand);
        config.experimental = global.experimental;
        if let Some(file) = &self.ceiling {
            execd_policy::read_policy(file, config.ceiling.insert(Default::default()))?;
        }

        let server = Server::bind_or_inherit(config).await;
        if self.on_demand {
            if let Err(error) = &server {
                report::out(error.encode_to_vec())?;
            }
            // The client that started this host waits for stdout to close.
            rustix::stdio::dup2_stdout(std::io::stderr()).map_err(Error::internal)?;
        }
        let stop = async {
            stop_requested.await;
            notify(NotifyState::Stopping);
        };
        let server = server?;
        notify(NotifyState::Ready);
        if let Some(patience) = sd_notify::watchdog_enabled() {
            tokio::spawn(feed_watchdog(patience));
        }
        server.run(stop).await;
        Ok(ExitCode::SUCCESS)
    }
}

/// Runs on the host's own event loop, so it falls silent if that hangs.
async fn feed_watchdog(patience: Duration) {
    loop {
        notify(NotifyState::Watchdog);
        tokio::time::sleep(patience / 3).await;
    }
}

/// Tells systemd, if that started this process.
fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(%error, "cannot reach the service manager");
    }
}
