//! Answering the network process about one connection. A command may have taken that process over, so [`check`] has
//! the one table of what it may say.

use std::net::{IpAddr, SocketAddr};

use execd_net::{Destination, MAX_ADDRESSES, Order, Request, Verdict};
use execd_policy::net::rule;
use execd_proto::{Channel, Packet};

use super::egress::{Connection, Egress};

/// Holds the longest name and both lists of addresses.
const MAX_REQUEST: usize = 16 << 10;

/// Answers until the process closes `channel`. An error is the process's violation. `command` is the address at which
/// the client called the proxy.
pub(super) async fn serve(
    egress: &Egress,
    channel: &Channel,
    order: &Order,
    command: IpAddr,
) -> Result<(), &'static str> {
    let mut open = None;
    while let Ok(Some(packet)) = channel.recv().await {
        let verdict = tokio::select! {
            biased;
            verdict = answer(egress, check(&packet, order)?, command, &mut open) => verdict,
            // The client left, or the process died, while a person was being asked.
            _ = channel.recv() => break,
        };
        if let Some(Ok(packet)) = verdict.map(|verdict| serde_json::to_vec(&verdict))
            && channel.try_send(&packet).is_err()
        {
            break;
        }
    }
    Ok(())
}

fn check(packet: &Packet, order: &Order) -> Result<Request, &'static str> {
    if packet.bytes.len() > MAX_REQUEST {
        return Err("sent an oversize packet");
    }
    let request = serde_json::from_slice(&packet.bytes).map_err(|_| "sent a packet that is no request")?;
    let fits = match (order, &request) {
        (Order::Proxy, Request::LookUp(_) | Request::Open(Destination::Server(..)) | Request::Close) => true,
        (Order::Proxy, Request::Choose(_, found, own)) => found.len().max(own.len()) <= MAX_ADDRESSES,
        (Order::Port(called), Request::Open(Destination::Port(to))) => {
            to.port() == called.port() && execd_net::LOOPBACK.contains(&to.ip())
        }
        (Order::Socket(called), Request::Open(Destination::Socket(to))) => to == called,
        _ => false,
    };
    fits.then_some(request).ok_or("made a request that does not fit its connection")
}

/// A denial is recorded before the process hears of it, so the command cannot get its 403 and end before that.
async fn answer<'a>(
    egress: &'a Egress,
    request: Request,
    command: IpAddr,
    open: &mut Option<Connection<'a>>,
) -> Option<Verdict> {
    *open = None;
    Some(match request {
        Request::Accept | Request::Close => return None,
        Request::LookUp(target) => {
            let test = |rules: &_| rule::may_ask(rules, &target).then(Vec::new).ok_or_else(|| target.clone());
            egress.decide(command, &target, test).await
        }
        Request::Choose(target, found, own) => {
            let found: Vec<_> = found.into_iter().map(|ip| SocketAddr::new(ip, target.port)).collect();
            egress.decide(command, &target, |rules| rule::choose(rules, &found, &own)).await
        }
        Request::Open(to) => {
            *open = egress.open(&to);
            match to {
                _ if open.is_some() => Ok(Vec::new()),
                Destination::Server(it, ..) => Err(egress.denials().record(command, egress.denial(&it, &it))),
                // A port or a socket can only hang up.
                _ => Err(Box::default()),
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_request_that_fits_its_connection_passes() {
        let port = Order::Port(([127, 0, 0, 1], 80).into());
        let socket = Order::Socket(execd_policy::HostPath::parse("/a").unwrap());
        let choose = |count| {
            let found = vec!["1111:2222:3333:4444:5555:6666:7777:8888"; count];
            format!(r#"{{"Choose": ["a.test:80", {found:?}, {found:?}]}}"#)
        };
        for (order, request, passes) in [
            (&Order::Proxy, r#"{"LookUp": "a.test:80"}"#, true),
            (&Order::Proxy, r#"{"LookUp": "a b:80"}"#, false),
            (&Order::Proxy, &choose(MAX_ADDRESSES), true),
            (&Order::Proxy, &choose(MAX_ADDRESSES + 1), false),
            (&Order::Proxy, &format!(r#""Close"{}"#, " ".repeat(MAX_REQUEST)), false),
            (&Order::Proxy, r#""Accept""#, false),
            (&Order::Proxy, r#"{"Open": {"Socket": "/a"}}"#, false),
            (&port, r#"{"Open": {"Port": "[::1]:80"}}"#, true),
            (&port, r#"{"Open": {"Port": "127.0.0.1:81"}}"#, false),
            (&port, r#"{"Open": {"Port": "127.0.0.2:80"}}"#, false),
            (&socket, r#"{"Open": {"Socket": "/a"}}"#, true),
            (&socket, r#"{"Open": {"Socket": "/b"}}"#, false),
            (&Order::Forward, r#"{"LookUp": "a.test:80"}"#, false),
        ] {
            let packet = Packet { bytes: request.to_owned().into(), truncated: false };
            assert_eq!(check(&packet, order).is_ok(), passes, "{request}");
        }
    }
}
