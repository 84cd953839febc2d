//! The host as a library, in the test's own process.

use execd_client::process::Running;
use execd_host::{Config, Host};

use super::*;

pub async fn next_output(running: &mut Running) -> bytes::Bytes {
    loop {
        if let Some(chunk) = running.next().await.unwrap().unwrap().chunks.pop() {
            return chunk.data;
        }
    }
}

#[tokio::test]
async fn a_program_embeds_the_host_and_streams_a_command() {
    let sandbox = Sandbox::new(None);
    let mut config = Config::new(sandbox.state());
    config.launcher = env!("CARGO_BIN_EXE_execctl").into();
    let host = Host::open(config.clone()).unwrap();
    refused(Host::open(config.clone()).map(drop), Code::Busy);
    let client = host.connect().unwrap();
    let made = client.call(create("w", &sandbox.tree)).await.unwrap();
    let workspace = client.in_workspace("w", &made.incarnation);

    let command = sh("echo first; until [ -e go ]; do sleep 0.01; done; echo second");
    let mut running = workspace.start("it", command.clone(), None);
    assert_eq!(next_output(&mut running).await, "first\n");
    workspace.call(write("go", "")).await.unwrap();
    assert_eq!(next_output(&mut running).await, "second\n");
    let result = running.finish().await.unwrap().result;
    host.shutdown().await;
    client.closed().await;
    assert!(!is_alive(made.pid));

    let host = Host::open(config).unwrap();
    let again = host.connect().unwrap().in_workspace("w", &made.incarnation).call_as("it", command).await;
    assert_eq!(again, Ok(Answer { replayed: true, ..Answer::new("it".into(), result) }));
    host.shutdown().await;
}
