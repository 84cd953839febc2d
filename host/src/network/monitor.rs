//! Answering the network process about one connection. A command may have taken that process over, so [`check`] has
//! the one table of what it may say.

use std::io;
use std::net::SocketAddr;

use execd_net::{Destination, MAX_ADDRESSES, Order, Request, Use, Verdict};
use execd_policy::NetPolicy;
use execd_policy::net::rule::{self, Host, Target};
use execd_proto::{Channel, Packet};
use serde::Serialize;

use super::egress::{Connection, Egress};
use super::origin::{Origin, Socket};

/// Holds the longest name and both lists of addresses.
const MAX_REQUEST: usize = 16 << 10;

/// Answers until the process closes `channel`. An error is the process's violation.
pub(super) async fn serve(
    egress: &Egress,
    channel: &Channel,
    order: &Order,
    origin: &Origin,
) -> Result<(), &'static str> {
    let mut open = None;
    while let Ok(Some(packet)) = channel.recv().await {
        let answer = tokio::select! {
            biased;
            answer = answer(egress, check(&packet, order)?, origin, &mut open) => answer,
            // The client left, or the process died, while a person was being asked.
            _ = channel.recv() => break,
        };
        if answer.is_some_and(|packet| packet.and_then(|it| channel.try_send(&it)).is_err()) {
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
        (Order::Proxy(_), Request::Close) => true,
        (Order::Proxy(_), request) => target_of(request).is_some(),
        (Order::Direct(called, _), request) => target_of(request) == Some(called),
        (Order::Queries, Request::Resolve(name, _)) => name.parse() == Ok(Host::Name(name.clone())),
        (Order::Port(called), Request::Open(Destination::Port(to))) => {
            to.port() == called.port() && execd_net::LOOPBACK.contains(&to.ip())
        }
        (Order::Port(called), request) => target_of(request)
            .is_some_and(|it| [(*called).into(), Target::localhost(called.port())].contains(it)),
        (Order::Certify(_), Request::Certified(_)) => true,
        (Order::Socket(called), Request::Open(Destination::Socket(to))) => to == called,
        _ => false,
    };
    fits.then_some(request).ok_or("made a request that does not fit its connection")
}

/// The server that a well-formed request is about.
fn target_of(request: &Request) -> Option<&Target> {
    match request {
        Request::LookUp(target)
        | Request::Inspect(target)
        | Request::Open(Destination::Server(target, ..)) => Some(target),
        Request::Use(Use { target, methods, path, sends, .. }) => {
            let is_method =
                |it: &String| it.len() <= Use::MAX_METHOD && it.bytes().all(|it| it.is_ascii_alphabetic());
            let has_method = (1..=Use::MAX_METHODS).contains(&methods.len()) && methods.iter().all(is_method);
            let fits = path.len() <= Use::MAX_PATH && sends.len() <= NetPolicy::MAX_SECRETS;
            (fits && (has_method || sends.is_empty())).then_some(target)
        }
        Request::Choose(target, found, own) | Request::Open(Destination::Delegated(target, found, own)) => {
            (found.len().max(own.len()) <= MAX_ADDRESSES).then_some(target)
        }
        _ => None,
    }
}

/// The packet that answers a request, if one does. After an error the connection ends.
async fn answer<'a>(
    egress: &'a Egress,
    request: Request,
    origin: &Origin,
    open: &mut Option<Connection<'a>>,
) -> Option<io::Result<Vec<u8>>> {
    match request {
        Request::Inspect(target) => Some(packet(&egress.inspect(origin, &target).await)),
        Request::Use(wanted) => Some(
            egress.use_secrets(origin, &wanted).await.map_err(io::Error::other).and_then(|it| packet(&it)),
        ),
        Request::Certified(authority) => {
            egress.secrets().certified = Some(authority);
            None
        }
        request => verdict(egress, request, origin, open).await.as_ref().map(packet),
    }
}

fn packet(answer: &impl Serialize) -> io::Result<Vec<u8>> {
    Ok(serde_json::to_vec(answer)?)
}

/// A denial is recorded before the process hears of it, so the command cannot get its 403 and end before that.
async fn verdict<'a>(
    egress: &'a Egress,
    request: Request,
    origin: &Origin,
    open: &mut Option<Connection<'a>>,
) -> Option<Verdict> {
    *open = None;
    Some(match request {
        Request::Resolve(name, port) => {
            let address = egress.resolve(&Origin::of(Socket::Udp(port)), &name).await;
            Ok(address.map(|it| SocketAddr::new(it.into(), 0)).into_iter().collect())
        }
        Request::LookUp(target) => {
            let test = |rules: &_| rule::may_ask(rules, &target).then(Vec::new).ok_or_else(|| target.clone());
            egress.decide(origin, &target, test).await
        }
        Request::Choose(target, found, own) => {
            let found: Vec<_> = found.into_iter().map(|ip| SocketAddr::new(ip, target.port)).collect();
            egress.decide(origin, &target, |rules| rule::choose(rules, &found, &own)).await
        }
        Request::Open(to) => {
            *open = egress.open(&to);
            match to {
                _ if open.is_some() => Ok(Vec::new()),
                Destination::Server(target, ..) => {
                    let (command, target) = (origin.command(egress).await, target.to_string());
                    Err(egress
                        .denials()
                        .record(command, egress.denial(&target, std::slice::from_ref(&target))))
                }
                // A port or a socket can only hang up, and a name's address is tried next.
                _ => Err(Box::default()),
            }
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_request_that_fits_its_connection_passes() {
        let proxy = Order::Proxy(Default::default());
        let direct = Order::Direct(Target::parse("a.test:80", None).unwrap(), Default::default());
        let port = Order::Port(([127, 0, 0, 1], 80).into());
        let socket = Order::Socket(execd_policy::HostPath::parse("/a").unwrap());
        let choose = |count| {
            let found = vec!["1111:2222:3333:4444:5555:6666:7777:8888"; count];
            format!(r#"{{"Choose": ["a.test:80", {found:?}, {found:?}]}}"#)
        };
        let using = |methods: &str| {
            format!(
                r#"{{"Use": {{"target": "a.test:80", "is_tls": true, "methods": {methods}, "path": "/", "sends": ["x"]}}}}"#
            )
        };
        for (order, request, passes) in [
            (&direct, &*using(r#"["GET"]"#), true),
            (&direct, &using("[]"), false),
            (&direct, &using(r#"["GET /"]"#), false),
            (&port, &using(r#"["GET"]"#), false),
            (&port, r#"{"Inspect": "127.0.0.1:80"}"#, true),
            (&socket, r#"{"Inspect": "127.0.0.1:80"}"#, false),
            (&Order::Certify(None), r#"{"Certified": "x"}"#, true),
            (&proxy, r#"{"Certified": "x"}"#, false),
            (&proxy, r#"{"LookUp": "a.test:80"}"#, true),
            (&proxy, r#"{"LookUp": "a b:80"}"#, false),
            (&proxy, &choose(MAX_ADDRESSES), true),
            (&proxy, &choose(MAX_ADDRESSES + 1), false),
            (&proxy, &format!(r#""Close"{}"#, " ".repeat(MAX_REQUEST)), false),
            (&proxy, r#""Accept""#, false),
            (&proxy, r#"{"Open": {"Socket": "/a"}}"#, false),
            (&port, r#"{"Open": {"Port": "[::1]:80"}}"#, true),
            (&port, r#"{"Open": {"Port": "127.0.0.1:81"}}"#, false),
            (&port, r#"{"Open": {"Port": "127.0.0.2:80"}}"#, false),
            (&socket, r#"{"Open": {"Socket": "/a"}}"#, true),
            (&socket, r#"{"Open": {"Socket": "/b"}}"#, false),
            (&proxy, r#"{"Resolve": ["a.test", 1]}"#, false),
            (&direct, r#"{"LookUp": "a.test:80"}"#, true),
            (&direct, r#"{"LookUp": "b.test:80"}"#, false),
            (&Order::Queries, r#"{"Resolve": ["a.test", 1]}"#, true),
            (&Order::Queries, r#"{"Resolve": ["*.test", 1]}"#, false),
            (&Order::Queries, r#"{"LookUp": "a.test:80"}"#, false),
            (&Order::Forward, r#"{"LookUp": "a.test:80"}"#, false),
        ] {
            let packet = Packet { bytes: request.to_owned().into(), truncated: false };
            assert_eq!(check(&packet, order).is_ok(), passes, "{request}");
        }
    }
}
