//! The caller's own proxy: which servers it is for, and opening a tunnel through it. No error here repeats its URL,
//! which may hold a login.

use std::io;
use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use execd_policy::net::rule::{Host, Target};
use execd_proto::Upstream;
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::connect::Stream;
use crate::dns::is_localhost;
use crate::proxy::MAX_HEAD;

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Http,
    Https,
    Socks5,
}

pub struct Proxy {
    pub protocol: Protocol,
    pub at: Target,
    /// A user and a password.
    login: Option<[Vec<u8>; 2]>,
}

impl Proxy {
    /// The proxy for `target`, if there is one. `is_http` chooses between `http_proxy` and `https_proxy`.
    pub fn choose(settings: &Upstream, target: &Target, is_http: bool) -> io::Result<Option<Self>> {
        let urls = [if is_http { &settings.http_proxy } else { &settings.https_proxy }, &settings.all_proxy];
        let Some(url) = urls.into_iter().map(|it| it.trim()).find(|it| !it.is_empty()) else {
            return Ok(None);
        };
        let mut exceptions = settings.no_proxy.split(|it: char| it == ',' || it.is_whitespace());
        if exceptions.any(|entry| excepts(entry, target)) {
            return Ok(None);
        }
        let flawed = || io::Error::other("the caller's proxy is no http://, https:// or socks5:// URL");
        let proxy = Self::parse(url).ok_or_else(flawed)?;
        // To a proxy on another machine, loopback would mean that machine.
        Ok((!is_loopback(&target.host) || is_loopback(&proxy.at.host)).then_some(proxy))
    }

    fn parse(url: &str) -> Option<Self> {
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let (protocol, port) = match &*scheme.to_ascii_lowercase() {
            "http" => (Protocol::Http, 80),
            "https" => (Protocol::Https, 443),
            "socks" | "socks5" | "socks5h" => (Protocol::Socks5, 1080),
            _ => return None,
        };
        let (login, rest) = rest.rsplit_once('@').map_or((None, rest), |(login, rest)| (Some(login), rest));
        let login = login.map(|login| {
            let (user, password) = login.split_once(':').unwrap_or((login, ""));
            [user, password].map(|it| percent_decode_str(it).collect::<Vec<_>>())
        });
        Some(Self { protocol, at: Target::parse(rest.split('/').next()?, Some(port)).ok()?, login })
    }

    /// The value of `Proxy-Authorization`.
    pub fn authorization(&self) -> Option<String> {
        Some(format!("Basic {}", BASE64_STANDARD.encode(self.login.as_ref()?.join(&b':'))))
    }

    /// Turns a connection to this proxy into one to `target`. If its rules forbid that, the error is `PermissionDenied`.
    pub async fn tunnel(&self, stream: &mut Stream, target: &Target) -> io::Result<()> {
        match self.protocol {
            Protocol::Http | Protocol::Https => self.http_tunnel(stream, target).await,
            Protocol::Socks5 => self.socks_tunnel(stream, target).await,
        }
    }

    async fn http_tunnel(&self, stream: &mut Stream, target: &Target) -> io::Result<()> {
        let login =
            self.authorization().map(|it| format!("Proxy-Authorization: {it}\r\n")).unwrap_or_default();
        send(stream, format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n").as_bytes())
            .await?;
        // A byte at a time, since the server's own first bytes may follow at once.
        let mut head = Vec::new();
        while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
            if head.len() == MAX_HEAD {
                return Err(garbled());
            }
            head.push(stream.read_u8().await?);
        }
        let status = head.strip_prefix(b"HTTP/1.").and_then(|rest| str::from_utf8(rest.get(2..5)?).ok());
        match status.and_then(|it| it.parse::<u16>().ok()).ok_or_else(garbled)? {
            200..300 => Ok(()),
            status => Err(refusal(status == 403, status)),
        }
    }

    /// RFC 1928, and RFC 1929 for the login.
    async fn socks_tunnel(&self, stream: &mut Stream, target: &Target) -> io::Result<()> {
        let counted = |bytes: &[u8]| match u8::try_from(bytes.len()) {
            Ok(length) => Ok([&[length], bytes].concat()),
            Err(_) => Err(io::Error::other("the login is too long for SOCKS")),
        };
        let methods: &[u8] = if self.login.is_some() { &[5, 2, 0, 2] } else { &[5, 1, 0] };
        send(stream, methods).await?;
        let is_let_in = match (stream.read_u16().await?.to_be_bytes(), &self.login) {
            ([5, 2], Some([user, password])) => {
                send(stream, &[vec![1], counted(user)?, counted(password)?].concat()).await?;
                stream.read_u16().await?.to_be_bytes()[1] == 0
            }
            ([5, method], _) => method == 0,
            _ => return Err(garbled()),
        };
        if !is_let_in {
            return Err(io::Error::other("the caller's proxy wants another login"));
        }
        let (kind, host) = match &target.host {
            Host::Address(IpAddr::V4(address)) => (1, address.octets().to_vec()),
            Host::Name(name) => (3, counted(name.as_bytes())?),
            Host::Address(IpAddr::V6(address)) => (4, address.octets().to_vec()),
        };
        send(stream, &[&[5, 1, 0, kind][..], &host, &target.port.to_be_bytes()].concat()).await?;
        let bound = match stream.read_u32().await?.to_be_bytes() {
            [5, 0, _, 1] => 4,
            [5, 0, _, 3] => stream.read_u8().await?.into(),
            [5, 0, _, 4] => 16,
            [5, code @ 1..=u8::MAX, ..] => return Err(refusal(code == 2, code.into())),
            _ => return Err(garbled()),
        };
        stream.read_exact(&mut vec![0; bound + 2usize]).await.map(drop)
    }
}

async fn send(stream: &mut Stream, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

pub fn refusal(is_forbidden: bool, status: u16) -> io::Error {
    let kind = if is_forbidden { io::ErrorKind::PermissionDenied } else { io::ErrorKind::Other };
    io::Error::new(kind, format!("the caller's proxy answered {status}"))
}

fn garbled() -> io::Error {
    io::Error::other("the caller's proxy does not speak the protocol that its URL names")
}

fn is_loopback(host: &Host) -> bool {
    match host {
        Host::Name(name) => is_localhost(name),
        Host::Address(address) => address.is_loopback(),
    }
}

/// Whether an entry of `no_proxy` covers `target`: `*`, a range of addresses, or a host or domain with an optional port.
fn excepts(entry: &str, target: &Target) -> bool {
    if let Some((network, bits)) = entry.split_once('/') {
        let (Ok(network), Ok(bits), Host::Address(address)) = (network.parse(), bits.parse(), &target.host)
        else {
            return false;
        };
        let alike = match (network, address) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        return u32::ge(&alike, &bits);
    }
    let Ok(Target { host, port }) = Target::parse(entry.trim_start_matches(['*', '.']), Some(target.port))
    else {
        return entry == "*";
    };
    let is_beneath = match (&host, &target.host) {
        (Host::Name(domain), Host::Name(name)) => {
            name.strip_suffix(domain).is_some_and(|it| it.ends_with('.'))
        }
        _ => false,
    };
    port == target.port && (host == target.host || is_beneath)
}
