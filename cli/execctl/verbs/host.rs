//! Verbs about the host itself.

use std::process::ExitCode;

use execd_client::{Client, own_host};
use execd_proto::text::{show_line, show_path};
use execd_proto::{Code, Done, Gc, GcResult, Log, LogEntry, Result, Shutdown, Sync};

use crate::args::Global;
use crate::session::Session;
use crate::{report, show};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Verb {
    /// Show who did what in your workspaces, and how it ended
    #[command(after_help = "Examples:\n  execctl log\n  execctl -w api log --follow")]
    Log {
        /// Keep printing entries as they are made
        #[arg(short, long)]
        follow: bool,
        /// Start after this sequence number
        #[arg(long, value_name = "N", default_value_t = 0)]
        after: u64,
    },
    /// Free what is no longer needed, such as the workspaces of deleted directories
    Gc {
        /// Only show what would be freed
        #[arg(long)]
        dry_run: bool,
    },
    /// Put the workspace's files and the host's record on disk
    Sync,
    /// Stop the host, and with it every command. Named workspaces come back with the next host
    Shutdown,
}

impl Verb {
    pub async fn run(self, global: &Global) -> Result<ExitCode> {
        match self {
            Self::Log { follow, after } => log(global, follow, after).await,
            Self::Gc { dry_run } => {
                global.perform(&global.connect().await?, Gc { dry_run }, |it| freed(it, dry_run)).await
            }
            Self::Sync => Session::open(global).await?.perform(Sync {}, |_| Ok(())).await,
            Self::Shutdown => shutdown(global).await,
        }
    }
}

fn freed(result: GcResult, dry_run: bool) -> Result<()> {
    let freed = if dry_run { "would free" } else { "freed" };
    result.freed.iter().try_for_each(|what| say!("{freed} {}", show_line(what)))?;
    match result.count.saturating_sub(result.freed.len() as u64) {
        _ if result.count == 0 => note!("nothing to free"),
        0 => {}
        more => note!("and {more} more"),
    }
    Ok(())
}

async fn shutdown(global: &Global) -> Result<ExitCode> {
    let stop = async |host: Client| {
        let answer = host.call_as(&global.id(), Shutdown::default()).await?;
        host.closed().await;
        report::answer::<Shutdown>(global.json, answer, |_| Ok(()))
    };
    if global.socket().is_some() || global.via.is_some() {
        return stop(global.connect().await?).await;
    }
    let socket = global.state_dir()?.join(own_host::SOCKET);
    if let Ok(host) = Client::connect(&socket).await {
        match stop(host).await {
            // An idle host may have been leaving by itself.
            Err(error) if error.is(Code::Disconnected) && Client::connect(&socket).await.is_err() => {}
            stopped => return stopped,
        }
    }
    global.show::<Shutdown>(Done {}, |_| Ok(()))
}

async fn log(global: &Global, follow: bool, mut after: u64) -> Result<ExitCode> {
    let host = global.connect().await?;
    let name = match (&global.workspace, &global.directory) {
        (None, Some(_)) => Session::on(&host, global).await?.name,
        (name, _) => name.clone().unwrap_or_default(),
    };
    let mut printed = false;
    loop {
        let request = Log { after, name: name.clone(), wait_ms: if follow { 30_000 } else { 0 } };
        let page = host.call_as(&global.id(), request).await?;
        let last = !page.result.more && !follow;
        after = page.result.cursor;
        // With --json each page is a line, and there is at least one.
        if !page.result.entries.is_empty() || (last && !printed) {
            report::answer::<Log>(global.json, page, |page| page.entries.iter().try_for_each(print_entry))?;
            printed = true;
        }
        if last {
            return Ok(ExitCode::SUCCESS);
        }
    }
}

fn print_entry(entry: &LogEntry) -> Result<()> {
    let LogEntry { sequence, uid, role, workspace, policy_revision, id, action, subject, ending, .. } = entry;
    let time = show::time(entry.time_ms / 1000);
    let what = format!("{action} {}", show_path(subject));
    let line = format!(
        "{sequence} {time} uid={uid} role={role} workspace={workspace} policy={policy_revision} id={id:?} {}: {ending}",
        what.trim_end()
    );
    report::line(show_line(&line))
}
