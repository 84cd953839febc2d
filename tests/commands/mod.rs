//! Commands: through the library, the lone `execd` and `execctl`.

mod cli;
mod ending;
mod git;
mod inherited;
mod input;
mod large;
mod limits;
mod lone;
mod output;
mod shared;
mod stopped;
mod terminal;

use bytes::Bytes;
use execd_client::process::Running;

use crate::harness::*;

/// Runs a command that must succeed, and gives its stdout.
async fn stdout(client: &Client, exec: Exec) -> String {
    let result = client.call(exec).await.unwrap();
    assert_eq!(how(&result), How::ExitCode(0), "{}", text(&result, true));
    text(&result, false)
}

/// Starts the command `it` in the background, on an execd of its own.
async fn detached(exec: Exec) -> Daemon {
    let daemon = Daemon::start();
    detach(&daemon, "it", exec).await;
    daemon
}

async fn detach(client: &Client, id: &str, exec: Exec) {
    assert_eq!(client.call_as(id, Exec { detach: true, ..exec }).await.unwrap().result.ending, None);
}

async fn wait(client: &Client, command: &str, pattern: &str) -> WaitResult {
    let timeout_ms = Some(PATIENCE.as_millis() as u64);
    client.wait(Wait { timeout_ms, ..pattern_in(command, pattern) }).await.unwrap()
}

/// Waits for a pattern in a command's output, and gives the match.
async fn see(client: &Client, command: &str, pattern: &str) -> String {
    let result = wait(client, command, pattern).await;
    assert_eq!(result.reason(), WaitReason::Matched, "no {pattern:?} in {:?}", log(client, command).await);
    result.matched
}

async fn end_of(client: &Client, command: &str) -> Ending {
    wait(client, command, "").await.status.unwrap().ending.expect("it ends")
}

/// The start of a command's output.
async fn log(client: &Client, command: &str) -> String {
    let part = client.call(Output { command: command.into(), ..Output::default() }).await.unwrap();
    String::from_utf8_lossy(&part.chunks.into_iter().flat_map(|chunk| chunk.data).collect::<Vec<_>>()).into()
}

async fn type_in(client: &Client, command: &str, keys: &str) {
    let data = Bytes::copy_from_slice(keys.as_bytes());
    client.call(Input { command: command.into(), data, ..Input::default() }).await.unwrap();
}

async fn kill(client: &Client, command: &str) -> CommandStatus {
    client.call(Kill { command: command.into(), grace_ms: None }).await.unwrap().status.unwrap()
}

async fn status(client: &Client, command: &str) -> CommandStatus {
    client.ps(Ps { command: command.into(), ..Ps::default() }).await.unwrap().commands.remove(0)
}

/// Reads the rest of the output, which must have no gap.
async fn read_all(running: &mut Running) -> Vec<u8> {
    let mut read = Vec::new();
    while let Some(part) = running.next().await.unwrap() {
        assert_eq!(part.gap_bytes, 0);
        part.chunks.iter().for_each(|chunk| read.extend_from_slice(&chunk.data));
    }
    read
}

/// What `seq` prints.
fn seq(last: u32) -> Vec<u8> {
    (1..=last).map(|number| format!("{number}\n")).collect::<String>().into()
}
