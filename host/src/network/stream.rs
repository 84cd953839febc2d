//! Accepting connections, copying between two of them, and ending the tasks that do so.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::watch;
use tokio::time::sleep;

const BUFFER: usize = 32 << 10;
/// How long a connection may be silent once one side has finished sending. A side that has gone looks the same.
const HALF_CLOSED: Duration = Duration::from_secs(300);
/// The pause after a failure to accept, which means that the host is out of descriptors or memory.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Ends the tasks of its spawners when dropped.
#[derive(Default)]
pub(crate) struct Tasks(watch::Sender<()>);

#[derive(Clone)]
pub(crate) struct Spawner(watch::Receiver<()>);

impl Tasks {
    pub fn spawner(&self) -> Spawner {
        Spawner(self.0.subscribe())
    }

    /// Returns once the tasks have let go of all that they held. No spawner may be left.
    pub async fn end(self) {
        self.0.send_replace(());
        self.0.closed().await;
    }
}

impl Spawner {
    pub fn spawn(&self, task: impl Future + Send + 'static) {
        let mut owner = self.0.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = owner.changed() => {}
                _ = task => {}
            }
        });
    }
}

/// The next connection of a listener.
pub(crate) async fn next<S, A, F: Future<Output = io::Result<(S, A)>>>(accept: impl Fn() -> F) -> S {
    loop {
        if let Ok((stream, _)) = accept().await {
            return stream;
        }
        sleep(ACCEPT_PAUSE).await;
    }
}

/// Copies both ways, until both sides have finished or one fails.
pub(crate) async fn join(a: impl AsyncRead + AsyncWrite, b: impl AsyncRead + AsyncWrite) {
    let ((from_a, to_a), (from_b, to_b)) = (tokio::io::split(a), tokio::io::split(b));
    let half_closed = watch::Sender::new(false);
    let _ = tokio::try_join!(copy(from_a, to_b, &half_closed), copy(from_b, to_a, &half_closed));
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    half_closed: &watch::Sender<bool>,
) -> io::Result<()> {
    let (mut buffer, mut other) = (vec![0; BUFFER], half_closed.subscribe());
    loop {
        let abandoned = async {
            drop(other.wait_for(|closed| *closed).await);
            sleep(HALF_CLOSED).await;
        };
        let step = async {
            let length = from.read(&mut buffer).await?;
            // A side that takes no more may have sent an answer that is still to be passed on.
            io::Result::Ok(length > 0 && to.write_all(&buffer[..length]).await.is_ok())
        };
        tokio::select! {
            biased;
            more = step => if !more? { break },
            () = abandoned => return Err(io::ErrorKind::TimedOut.into()),
        }
    }
    half_closed.send_replace(true);
    let _ = to.shutdown().await;
    Ok(())
}
