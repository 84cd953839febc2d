//! Connections to a secret's destination, which alone are read and not merely relayed.
//!
//! The client's TLS ends here, under the cell's [`Authority`], and a `session` makes its own to the server. For each
//! `request` it asks the host which values may be sent, and it takes them out of the `response` again.

mod authority;
mod replace;
pub(crate) mod request;
pub(crate) mod response;
mod session;
pub(crate) mod websocket;

use std::io;

use execd_policy::net::rule::Target;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::connect::{Dialer, Duplex, Stream};
use crate::proxy::{self, HEAD_TIME};
use crate::relay;

pub use self::authority::Authority;
pub use self::session::Session;

/// For each read and write. rustls by itself reads 4 KiB at a time.
const BUFFER: usize = 256 << 10;
/// The first byte of TLS.
const HANDSHAKE: u8 = 22;

/// Carries a connection whose server has answered. `is_direct` says that the client did not ask the proxy for it.
pub async fn carry(
    client: impl Duplex + 'static,
    server: Stream,
    dialer: &Dialer<'_>,
    target: &Target,
    is_direct: bool,
) -> io::Result<()> {
    let inspection = dialer.inspect(target).await?;
    if inspection.placeholders.is_empty() {
        relay::join(client, server).await;
        return Ok(());
    }
    let (mut client, mut server) = (BufReader::with_capacity(BUFFER, client), BufReader::new(server));
    // In HTTP and TLS the client speaks first.
    let first = tokio::select! {
        biased;
        first = client.fill_buf() => first?,
        _ = server.fill_buf() => &[],
    };
    match inspection.authority {
        Some(authority) if first.starts_with(&[HANDSHAKE]) => {
            let mut session = Session::new(dialer, target, true, is_direct);
            let accepting = timeout(HEAD_TIME, authority.acceptor(&target.host)?.accept(client));
            // If the server fails, the first request tries it again, and can be told why.
            let (client, _) = tokio::join!(accepting, session.attach(Box::new(server)));
            serve(client??, session, dialer, target).await;
        }
        _ if target.is_loopback_address() && starts_http(first) => {
            let mut session = Session::new(dialer, target, false, is_direct);
            if let Some(server) = Some(server).filter(|_| !dialer.may_use_upstream(target)) {
                session.attach(Box::new(server)).await?;
            }
            serve(client, session, dialer, target).await;
        }
        _ => relay::join(client, server).await,
    }
    Ok(())
}

/// Whether a method and a path begin so.
fn starts_http(first: &[u8]) -> bool {
    let method = first.iter().take_while(|it| it.is_ascii_uppercase()).count();
    method > 0 && matches!(first[method..], [] | [b' '] | [b' ', b'/', ..])
}

async fn serve(client: impl Duplex + 'static, session: Session<'_>, dialer: &Dialer<'_>, target: &Target) {
    let mut http = proxy::http();
    // A client that ends its TLS has given up, and the server should hear of that.
    http.max_buf_size(BUFFER).half_close(!session.is_tls);
    let session = Mutex::new(session);
    let service = service_fn(|request| async {
        let mut session = session.lock().await;
        // A secret may have been granted since the last request.
        session.answer(request, &dialer.inspect(target).await?.placeholders).await
    });
    let _ = http.serve_connection(TokioIo::new(client), service).with_upgrades().await;
}
