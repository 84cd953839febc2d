//! Copying between two connections.

use std::borrow::Cow;
use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::watch;
use tokio::time::sleep;

const BUFFER: usize = 32 << 10;
/// How long a connection may be silent once one side has finished sending. A peer that has gone looks the same.
const HALF_CLOSED: Duration = Duration::from_secs(300);

/// Copies both ways, until both sides have finished or one fails.
pub async fn join(a: impl AsyncRead + AsyncWrite, b: impl AsyncRead + AsyncWrite) {
    join_with(a, b, unchanged).await;
}

/// The same, with a change to all that `b` sends.
pub async fn join_with(
    a: impl AsyncRead + AsyncWrite,
    b: impl AsyncRead + AsyncWrite,
    change: impl FnMut(&[u8]) -> io::Result<Cow<[u8]>>,
) {
    let ((from_a, to_a), (from_b, to_b)) = (tokio::io::split(a), tokio::io::split(b));
    let half_closed = watch::Sender::new(false);
    let _ = tokio::try_join!(
        copy(from_a, to_b, unchanged, &half_closed),
        copy(from_b, to_a, change, &half_closed)
    );
}

fn unchanged(bytes: &[u8]) -> io::Result<Cow<'_, [u8]>> {
    Ok(bytes.into())
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut change: impl FnMut(&[u8]) -> io::Result<Cow<[u8]>>,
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
            let bytes = change(&buffer[..length])?;
            // A failed write ends only this direction: the peer may have sent an answer that is still unread.
            io::Result::Ok(length > 0 && to.write_all(&bytes).await.is_ok() && to.flush().await.is_ok())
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
