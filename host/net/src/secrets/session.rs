//! One client's requests to a secret's destination, over one connection to the server for as long as that lasts.

use std::io;

use execd_policy::net::rule::Target;
use execd_proto::Denial;
use futures_util::FutureExt;
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{self, HeaderValue};
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::BufReader;
use tokio_util::task::AbortOnDropHandle;

use super::replace::Replacer;
use super::websocket::{self, Frames};
use super::{BUFFER, request, response};
use crate::connect::{Dialer, Purpose, Refusal, Stream};
use crate::message::{self, Secret, Secrets};
use crate::proxy::{MAX_HEAD, Response, drop_hop_by_hop, explain, failed, refused, with_reason};
use crate::relay;

pub struct Session<'a> {
    dialer: Dialer<'a>,
    target: Target,
    pub is_tls: bool,
    /// The client called the server itself.
    is_direct: bool,
    /// The server may have left the last request's body unread, and would take it for the start of the next request.
    is_out_of_step: bool,
    /// With the task that drives the connection.
    server: Option<(SendRequest<Incoming>, AbortOnDropHandle<()>)>,
}

impl<'a> Session<'a> {
    pub fn new(dialer: &Dialer<'a>, target: &Target, is_tls: bool, is_direct: bool) -> Self {
        // Without TLS, the caller's proxy would see the value.
        let dialer = if is_tls { dialer.clone() } else { dialer.without_upstream() };
        Self { dialer, target: target.clone(), is_tls, is_direct, is_out_of_step: false, server: None }
    }

    pub fn serves(&self, target: &Target, is_tls: bool) -> bool {
        self.target == *target && self.is_tls == is_tls
    }

    /// Takes a connection to the server. With TLS, this is where the server is verified.
    pub async fn attach(&mut self, stream: Stream) -> io::Result<()> {
        let stream = match self.is_tls {
            true => {
                self.dialer.secure(&self.target, Box::new(BufReader::with_capacity(BUFFER, stream))).await?
            }
            false => stream,
        };
        let mut http = http1::Builder::new();
        http.max_buf_size(BUFFER).max_header_size(MAX_HEAD).preserve_header_case(true);
        let (sender, connection) = http.handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        self.server =
            Some((sender, AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades().map(drop)))));
        Ok(())
    }

    async fn connect(&mut self) -> Result<(), Refusal> {
        self.server = None;
        let stream = match self.is_direct {
            true => self.dialer.direct(&self.target).await?,
            false => self.dialer.proxied(&self.target, Purpose::Tunnel).await?.stream,
        };
        Ok(self.attach(stream).await?)
    }

    /// After an error the client's connection is to be closed with no response, as the server's was. Clients know when
    /// to send such a request again.
    pub async fn answer(
        &mut self,
        mut request: Request<Incoming>,
        placeholders: &[String],
    ) -> io::Result<Response> {
        let is_in_step = !std::mem::take(&mut self.is_out_of_step);
        let was_open = match self.server.as_mut().filter(|_| is_in_step) {
            Some((sender, _)) => sender.ready().await.is_ok(),
            None => false,
        };
        if !was_open && let Err(refusal) = self.connect().await {
            return Ok(refused(&self.target, refusal, self.dialer.execctl));
        }
        let upgrading = websocket::is_named(request.headers()).then(|| upgrade::on(&mut request));
        let (mut head, body) = request.into_parts();
        drop_hop_by_hop(&mut head.headers);
        upgrading.iter().for_each(|_| websocket::name(&mut head.headers));
        head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));

        let wanted = request::describe(&head, &self.target, self.is_tls, placeholders);
        let secrets = match self.dialer.monitor.call::<Secrets>(&message::Request::Use(wanted)).await? {
            Ok(secrets) => secrets,
            Err(denial) => return Ok(self.lacks_value(&denial)),
        };
        let Some(tokens) = request::fill(&mut head.headers, &secrets) else {
            let problem =
                format_args!("error[too_large]: with their secrets, the headers pass {MAX_HEAD} bytes");
            return Ok(explain(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, problem, "Send fewer of them."));
        };
        let (has_body, takes_body) =
            (!body.is_end_stream(), matches!(head.method.as_str(), "PATCH" | "POST" | "PUT"));
        let (sender, _) = self.server.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let response = match sender.send_request(Request::from_parts(head, body)).await {
            Ok(response) => response,
            Err(error) if was_open && !error.is_parse() => return Err(io::Error::other(error)),
            Err(error) => return Ok(failed(&self.target, io::Error::other(error))),
        };
        self.is_out_of_step = has_body && !(takes_body && response.status().is_success());
        let passed = self.pass_back(response, &secrets, response::echoes(&secrets, tokens), upgrading).await;
        Ok(passed.unwrap_or_else(|error| {
            let problem = format_args!("error[io]: the response of {} is withheld: {error}", self.target);
            explain(
                StatusCode::BAD_GATEWAY,
                problem,
                "The server got the request, so check before you repeat it.",
            )
        }))
    }

    async fn pass_back(
        &self,
        mut response: hyper::Response<Incoming>,
        secrets: &[Secret],
        echoes: Replacer,
        upgrading: Option<OnUpgrade>,
    ) -> io::Result<Response> {
        if secrets.iter().any(|it| it.is_sent) && response::is_encoded(&response) {
            return Err(io::Error::other("it is compressed, so it could hold the secret unseen"));
        }
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return response::clean(response, echoes).await;
        }
        let client = upgrading.filter(|_| websocket::is_named(response.headers()));
        let client = client.ok_or(io::Error::other("it changes to a protocol that was not asked for"))?;
        let server = upgrade::on(&mut response).await.map_err(io::Error::other)?;
        let (monitor, mut frames) = (self.dialer.monitor.clone(), Frames::new(echoes.clone()));
        tokio::spawn(async move {
            let _counted = monitor;
            if let Ok(client) = client.await {
                let (client, server) = (TokioIo::new(client), TokioIo::new(server));
                relay::join_with(client, server, |bytes| frames.feed(bytes).map(Into::into)).await;
            }
        });
        let mut response = response::clean(response, echoes).await?;
        websocket::name(response.headers_mut());
        Ok(response)
    }

    fn lacks_value(&self, denial: &Denial) -> Response {
        let next = Denial::how_to_give(self.dialer.execctl);
        let mut response = with_reason(
            explain(StatusCode::SERVICE_UNAVAILABLE, denial, &next),
            format!("No secret. {next}"),
        );
        // Models' SDKs would try again for minutes.
        response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
        response
    }
}
