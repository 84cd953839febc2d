//! The HTTP proxy: CONNECT for a tunnel, and requests with a full URL. Each request is checked by itself.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use execd_policy::net::rule::Target;
use execd_proto::Denial;
use futures_util::FutureExt;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, StatusCode, Uri, Version, client, server};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_rustls::rustls;
use tokio_util::task::AbortOnDropHandle;

use crate::connect::{Dialer, Link, Purpose, Refusal, Stream};
use crate::secrets::{self, Session};
use crate::{message, upstream};

/// A request's or response's first line and headers.
pub const MAX_HEAD: usize = 64 << 10;
/// How long a client may take over them, or stay idle between requests.
pub const HEAD_TIME: Duration = Duration::from_secs(60);

/// Headers that are about one connection, besides those that `Connection` names.
const HOP_BY_HOP: &[&str] = &[
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "upgrade",
];

pub type Response = hyper::Response<BoxBody<Bytes, hyper::Error>>;

/// One connection from the cell.
struct Client<'a> {
    dialer: Dialer<'a>,
    /// Drives the connection to the server of the last plain request.
    driver: Option<AbortOnDropHandle<()>>,
    /// In its place, if that server is a secret's destination.
    session: Option<Session<'a>>,
    /// What the connection becomes after a CONNECT.
    tunnel: Option<(OnUpgrade, Stream, Target)>,
}

pub async fn serve(stream: TcpStream, dialer: Dialer<'_>) -> io::Result<()> {
    let client = Mutex::new(Client { dialer, driver: None, session: None, tunnel: None });
    let service = service_fn(|request| async { client.lock().await.answer(request).await });
    let _ = http().serve_connection(TokioIo::new(stream), service).with_upgrades().await;
    let Client { dialer, tunnel: Some((client, server, target)), .. } = client.into_inner() else {
        return Ok(());
    };
    secrets::carry(TokioIo::new(client.await.map_err(io::Error::other)?), server, &dialer, &target, false)
        .await
}

/// How clients are served.
pub fn http() -> server::conn::http1::Builder {
    let mut http = server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIME).max_buf_size(MAX_HEAD);
    http.max_header_size(MAX_HEAD).preserve_header_case(true).auto_date_header(false).half_close(true);
    http
}

impl Client<'_> {
    async fn answer(&mut self, mut request: Request<Incoming>) -> io::Result<Response> {
        // The last response has been passed on. Its `Close` must not come amid this request's questions to the host.
        self.driver = None;
        let (target, purpose) = match target_of(&request) {
            Ok(wanted) => wanted,
            Err(flaw) => {
                let next = "Send CONNECT HOST:PORT, or a request with a full http:// or https:// URL.";
                let problem =
                    format_args!("error[invalid_request]: the proxy cannot tell where to go: {flaw}");
                return Ok(explain(StatusCode::BAD_REQUEST, problem, next));
            }
        };
        let is_tls = purpose == Purpose::Https;
        let session = self.session.take().filter(|it| it.serves(&target, is_tls));
        if is_tls || purpose == Purpose::Http && target.is_loopback_address() {
            let placeholders = self.dialer.inspect(&target).await?.placeholders;
            if !placeholders.is_empty() {
                let is_honest = names_only(request.headers(), &target, is_tls);
                address_to_server(&mut request);
                let session = session.unwrap_or_else(|| Session::new(&self.dialer, &target, is_tls, false));
                return self
                    .session
                    .insert(session)
                    .answer(request, if is_honest { &placeholders } else { &[] })
                    .await;
            }
        }
        Ok(match self.dialer.proxied(&target, purpose).await {
            Ok(link) if purpose == Purpose::Tunnel => {
                self.tunnel = Some((hyper::upgrade::on(request), link.stream, target));
                Response::default()
            }
            Ok(link) => self.pass_on(request, link).await.unwrap_or_else(|error| failed(&target, error)),
            Err(refusal) => refused(&target, refusal, self.dialer.execctl),
        })
    }

    async fn pass_on(&mut self, mut request: Request<Incoming>, link: Link) -> io::Result<Response> {
        let mut http = client::conn::http1::Builder::new();
        http.max_buf_size(MAX_HEAD).preserve_header_case(true);
        let (mut sender, connection) =
            http.handshake(TokioIo::new(link.stream)).await.map_err(io::Error::other)?;
        let monitor = self.dialer.monitor.clone();
        let driving = connection.map(move |_| _ = monitor.tell(&message::Request::Close));
        self.driver = Some(AbortOnDropHandle::new(tokio::spawn(driving)));

        drop_hop_by_hop(request.headers_mut());
        let uri = address_to_server(&mut request);
        if let Some(proxy) = &link.proxy {
            address_to(proxy, authority(&uri), &mut request)?;
        }
        let mut response = sender.send_request(request).await.map_err(io::Error::other)?;
        // A proxy's own error page may quote the request, and with it the login.
        let is_proxys = response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED
            || response.headers().contains_key("x-squid-error");
        if link.proxy.is_some() && is_proxys {
            return Err(upstream::refusal(false, response.status().as_u16()));
        }
        drop_hop_by_hop(response.headers_mut());
        *response.version_mut() = Version::HTTP_11;
        Ok(response.map(BodyExt::boxed))
    }
}

/// Turns a request with a full URL into one for its server, and gives that URL.
fn address_to_server(request: &mut Request<Incoming>) -> Uri {
    let uri = std::mem::take(request.uri_mut());
    *request.uri_mut() = uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    // The server must be asked for the site that was checked, and not for another that it also serves.
    if let Ok(host) = HeaderValue::from_str(authority(&uri)) {
        request.headers_mut().insert(header::HOST, host);
    }
    uri
}

/// Whether there is one `Host` header, which names `target`.
pub fn names_only(headers: &HeaderMap, target: &Target, is_tls: bool) -> bool {
    let named =
        |host: &HeaderValue| Target::parse(host.to_str().ok()?, Some(if is_tls { 443 } else { 80 })).ok();
    headers.get_all(header::HOST).iter().map(named).eq([Some(target.clone())])
}

/// Turns a request for a server into one for the upstream proxy.
fn address_to(proxy: &upstream::Proxy, server: &str, request: &mut Request<Incoming>) -> io::Result<()> {
    if request.method().as_str().to_ascii_uppercase().starts_with("TRAC") {
        return Err(io::Error::other("TRACE would echo the login to the caller's proxy"));
    }
    let path = request.uri().path_and_query().map_or("", |it| it.as_str());
    let slash = if path.starts_with('/') { "" } else { "/" };
    *request.uri_mut() = format!("http://{server}{slash}{path}").parse().map_err(io::Error::other)?;
    if let Some(login) = proxy.authorization() {
        let login = HeaderValue::try_from(login).map_err(io::Error::other)?;
        request.headers_mut().insert(header::PROXY_AUTHORIZATION, login);
    }
    Ok(())
}

pub fn refused(target: &Target, refusal: Refusal, execctl: &str) -> Response {
    match refusal {
        Refusal::Failed(error) => failed(target, error),
        Refusal::Denied(denial) => denied(&denial, execctl),
    }
}

fn denied(denial: &Denial, execctl: &str) -> Response {
    if denial.grant.is_none() {
        return explain(StatusCode::FORBIDDEN, denial, Denial::FINAL);
    }
    let flags = denial.flags();
    let next = format_args!(
        "Ask with `{execctl} grant request {flags} --why TEXT`, or with your tool for requesting access."
    );
    with_reason(explain(StatusCode::FORBIDDEN, denial, next), format!("Forbidden: needs_grant {flags}"))
}

/// Many tools show the status line and never the body, and all do so when CONNECT is refused.
pub fn with_reason(mut response: Response, reason: String) -> Response {
    if let Ok(reason) = ReasonPhrase::try_from(reason) {
        response.extensions_mut().insert(reason);
    }
    response
}

fn target_of(request: &Request<Incoming>) -> Result<(Target, Purpose), &'static str> {
    let (port, purpose) = match (request.method() == Method::CONNECT, request.uri().scheme_str()) {
        (true, None) => (None, Purpose::Tunnel),
        (false, Some("http")) => (Some(80), Purpose::Http),
        (false, Some("https")) => (Some(443), Purpose::Https),
        _ => return Err("this is neither a tunnel nor a full URL"),
    };
    Ok((Target::parse(authority(request.uri()), port)?, purpose))
}

/// A URL's host and port, without any user and password.
fn authority(uri: &Uri) -> &str {
    uri.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default()
}

pub fn drop_hop_by_hop(headers: &mut HeaderMap) {
    let named = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let named: Vec<_> = named.flat_map(|names| names.split(',')).map(|name| name.trim().to_owned()).collect();
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP.iter().copied()) {
        headers.remove(name);
    }
}

pub fn failed(target: &Target, error: io::Error) -> Response {
    let next = match error.get_ref().and_then(|it| it.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => {
            "If its CA is private, name that in SSL_CERT_FILE, outside the cell."
        }
        _ => "Check the name and port, or try again later.",
    };
    let problem = format_args!("error[io]: the policy allows {target}, but it cannot be reached: {error}");
    explain(StatusCode::BAD_GATEWAY, problem, next)
}

pub fn explain(status: StatusCode, problem: impl Display, next: impl Display) -> Response {
    let mut response = Response::new(whole(format!("{problem}\nnext: {next}\n").into()));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}

pub fn whole(body: Bytes) -> BoxBody<Bytes, hyper::Error> {
    Full::new(body).map_err(|never| match never {}).boxed()
}
