//! Telling the caller what holds up a command's start.

use std::convert::Infallible;
use std::time::Duration;

use execd_client::Client;
use execd_proto::Ps;
use execd_proto::text::show_line;

const PERIOD: Duration = Duration::from_secs(1);

/// Prints the host's progress in preparing the cell, until the command has started. Never returns.
pub async fn report(client: &Client, command: &str) -> Infallible {
    loop {
        tokio::time::sleep(PERIOD).await;
        let listed = client.call(Ps { command: command.into(), ..Ps::default() }).await;
        match listed.unwrap_or_default().commands.first() {
            Some(status) if !status.preparing.is_empty() => {
                note!("execctl: {}", show_line(&status.preparing));
            }
            Some(status) if status.pid == 0 && status.ending.is_none() => {}
            _ => return std::future::pending().await,
        }
    }
}
