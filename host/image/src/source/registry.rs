//! A registry: its manifests, and blobs that go on from where a connection broke.

use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use execd_net::Trust;
use execd_policy::image_name::{self, Version};
use execd_policy::net::rule::{Host, Target};
use execd_proto::{Code, Error, Result, Retry, Upstream};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use oci_client::client::{BlobResponse, Certificate, CertificateEncoding, ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError as Failure, OciErrorCode};
use oci_client::manifest::*;
use oci_client::{Client, Reference, RegistryOperation};
use tokio::runtime::Runtime;
use tokio_rustls::rustls::RootCertStore;

use super::login::Login;
use super::manifest::{Document, parse};
use super::{Blob, Blobs, check_size};
use crate::error::{Step, flawed};

/// The pauses between attempts at one request. A download starts counting again whenever it gets further.
const PAUSES_MS: [u64; 4] = [100, 400, 1500, 4000];
const CONNECT_TIME: Duration = Duration::from_secs(15);
/// How long a registry may say nothing.
const SILENCE: Duration = Duration::from_secs(30);
const MANIFESTS: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];
/// A proxy that cannot be reached, for the plain HTTP that a redirect or a token's address might lead to.
const NOWHERE: &str = "http://127.0.0.1:0";

pub struct Registry {
    /// Each thread that waits on it drives it.
    runtime: Runtime,
    client: Client,
    /// For a registry on loopback, to be tried first.
    plain: Option<Client>,
    reference: Reference,
    login: Login,
}

impl Registry {
    /// It reads the owner's files, and connects nowhere.
    pub fn new(name: &image_name::Reference, logins: Option<&Path>, upstream: &Upstream) -> Result<Self> {
        let image_name::Reference { registry, repository, version } = name.clone();
        let is_loopback = Target::parse(&registry, Some(443)).is_ok_and(|it| match it.host {
            Host::Name(name) => name == "localhost",
            Host::Address(address) => address.is_loopback(),
        });
        let _ = execd_net::provider().as_ref().clone().install_default();
        let trust = Trust::open(&upstream.ca_files);
        let usable =
            trust.certificates().iter().filter(|it| RootCertStore::empty().add((*it).clone()).is_ok());
        let roots = Vec::from_iter(
            usable.map(|it| Certificate { encoding: CertificateEncoding::Der, data: it.to_vec() }),
        );
        let proxy = [&upstream.https_proxy, &upstream.all_proxy]
            .into_iter()
            .map(|it| it.trim())
            .find(|it| !it.is_empty());
        let proxy = proxy.filter(|_| !is_loopback);
        let client = |protocol| {
            connect(ClientConfig {
                protocol,
                tls_certs_only: roots.clone(),
                connect_timeout: Some(CONNECT_TIME),
                read_timeout: Some(SILENCE),
                user_agent: concat!("execd/", env!("CARGO_PKG_VERSION")),
                https_proxy: proxy.map(String::from),
                http_proxy: (!is_loopback).then(|| NOWHERE.into()),
                no_proxy: proxy.map(|_| upstream.no_proxy.clone()),
                ..ClientConfig::default()
            })
        };
        Ok(Self {
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build().step("start")?,
            client: client(ClientProtocol::Https)?,
            plain: is_loopback.then(|| client(ClientProtocol::Http)).transpose()?,
            login: Login::find(&registry, logins),
            reference: match version {
                Version::Tag(tag) => Reference::with_tag(registry, repository, tag),
                Version::Digest(hash) => {
                    Reference::with_digest(registry, repository, format!("sha256:{hash}"))
                }
            },
        })
    }

    /// Logs in, and reads the index or manifest that the name stands for.
    pub fn top(&mut self) -> Result<Document> {
        let read = async |client: &Client| {
            client.auth(&self.reference, &self.login.auth, RegistryOperation::Pull).await?;
            client.pull_manifest_raw(&self.reference, &self.login.auth, &MANIFESTS).await
        };
        let (is_plain, (json, _)) = self.persist(async || {
            if let Some(plain) = &self.plain {
                match read(plain).await {
                    // So a server that wants TLS answers, if it answers at all.
                    Err(Failure::ServerError { code: 400, .. } | Failure::RequestError(_)) => {}
                    answer => return Ok((true, answer?)),
                }
            }
            Ok((false, read(&self.client).await?))
        })?;
        if let Some(plain) = self.plain.take().filter(|_| is_plain) {
            self.client = plain;
        }
        check_size(json.len() as u64).and_then(|()| parse("manifest", &json))
    }

    /// Makes a request, and again while it fails in a way that may pass.
    fn persist<T>(&self, request: impl AsyncFn() -> std::result::Result<T, Failure>) -> Result<T> {
        let mut pauses = PAUSES_MS.iter();
        loop {
            match self.runtime.block_on(request()) {
                Ok(answer) => return Ok(answer),
                Err(failure) => pause(&mut pauses, self.explain(failure))?,
            }
        }
    }

    fn explain(&self, failure: Failure) -> Error {
        let denied =
            |why: &str| Error::new(Code::Denied, why, &self.login.advice).with_retry(Retry::AfterChange);
        let missing =
            || Error::new(Code::NotFound, "the registry does not have it", "Check its name and tag.");
        let busy = || {
            Error::new(
                Code::Busy,
                "the registry limits how often you may pull",
                "Wait, or log in to the registry.",
            )
        };
        match failure {
            Failure::UnauthorizedError { .. } | Failure::ServerError { code: 403, .. } => {
                denied("the registry denies access, or does not have it")
            }
            Failure::AuthenticationFailure(_) => denied("the registry's token service refused"),
            Failure::ServerError { code: 404, .. } => missing(),
            Failure::ServerError { code: 429, .. } => busy(),
            Failure::ServerError { code: code @ (408 | 500..), .. } => {
                unreachable(format_args!("it answered {code}"))
            }
            Failure::ServerError { code, .. } => flawed(format_args!("the registry answered {code}")),
            Failure::RegistryError { envelope, .. } => match envelope.errors.first().map(|it| &it.code) {
                Some(OciErrorCode::Toomanyrequests) => busy(),
                Some(OciErrorCode::Denied | OciErrorCode::Unauthorized) => denied(&envelope.to_string()),
                _ => Error { message: format!("{}: {envelope}", missing().message), ..missing() },
            },
            // A URL may hold a signature.
            Failure::RequestError(error) => broken(&error.without_url()),
            other => flawed(other),
        }
    }
}

fn connect(config: ClientConfig) -> Result<Client> {
    // It loads the system's certificates even when it is given others, and panics if there are none.
    let made = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| Client::try_from(config)));
    let made = made.map_err(|_| {
        Error::new(
            Code::Io,
            "this machine has no certificates of CAs",
            "Install the package ca-certificates.",
        )
    })?;
    // The error could repeat a login in the proxy's URL.
    made.map_err(|_| {
        Error::invalid("the caller's proxy is no http://, https:// or socks5:// URL", "Check `https_proxy`.")
    })
}

fn unreachable(why: impl std::fmt::Display) -> Error {
    let next = "Check the network and `https_proxy`, then try again.";
    Error::new(Code::Io, format_args!("cannot read from the registry: {why}"), next).with_retry(Retry::Later)
}

/// The deepest cause says the most.
fn broken(error: &(dyn std::error::Error + 'static)) -> Error {
    let cause = std::iter::successors(Some(error), |it| it.source()).last().unwrap_or(error).to_string();
    if !cause.contains("certificate") {
        return unreachable(cause);
    }
    let next = "Name the file of its CA in SSL_CERT_FILE.";
    Error::new(Code::Denied, format_args!("the registry cannot be trusted: {cause}"), next)
        .with_retry(Retry::AfterChange)
}

/// Waits before another attempt, or gives up with `error`.
fn pause(pauses: &mut std::slice::Iter<u64>, error: Error) -> Result<()> {
    let pause = pauses.next().filter(|_| error.retry() == Retry::Later).ok_or(error)?;
    std::thread::sleep(Duration::from_millis(*pause));
    Ok(())
}

fn digest_of(blob: &Blob) -> String {
    format!("sha256:{}", blob.digest.as_deref().unwrap_or_default())
}

impl Blobs for Registry {
    fn open<'a>(&'a self, blob: &'a Blob) -> Result<Box<dyn Read + Send + 'a>> {
        let download = Download { registry: self, blob, stream: None, chunk: Bytes::new(), received: 0 };
        Ok(Box::new(download.take(blob.size)))
    }

    /// The client verifies it.
    fn manifest(&self, blob: &Blob) -> Result<Vec<u8>> {
        let reference = self.reference.clone_with_digest(digest_of(blob));
        let (json, _) = self.persist(async || {
            self.client.pull_manifest_raw(&reference, &self.login.auth, &MANIFESTS).await
        })?;
        check_size(json.len() as u64).map(|()| json.into())
    }
}

struct Download<'a> {
    registry: &'a Registry,
    blob: &'a Blob,
    /// With the offset that it has reached.
    stream: Option<(BoxStream<'static, io::Result<Bytes>>, u64)>,
    /// What is received and not yet read.
    chunk: Bytes,
    received: u64,
}

impl Download<'_> {
    async fn receive(&mut self) -> Result<()> {
        let (Registry { client, reference, .. }, digest) = (self.registry, digest_of(self.blob));
        let (mut stream, mut offset) = match self.stream.take() {
            Some(open) => open,
            None => {
                let answer = match self.received {
                    0 => client.pull_blob_stream(reference, &*digest).await.map(BlobResponse::Full),
                    offset => client.pull_blob_stream_partial(reference, &*digest, offset, None).await,
                };
                match answer.map_err(|failure| self.registry.explain(failure))? {
                    BlobResponse::Full(it) => (it.stream, 0),
                    BlobResponse::Partial(it) => (it.stream, self.received),
                }
            }
        };
        // A registry that knows no ranges starts over.
        while self.chunk.is_empty() {
            let chunk =
                stream.next().await.ok_or_else(|| flawed("a blob is shorter than its manifest says"))?;
            let chunk = chunk.map_err(|error| broken(&error))?;
            let known = (self.received - offset).min(chunk.len() as u64);
            (offset, self.chunk) = (offset + chunk.len() as u64, chunk.slice(known as usize..));
        }
        (self.received, self.stream) = (offset, Some((stream, offset)));
        Ok(())
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut pauses = PAUSES_MS.iter();
        while self.chunk.is_empty() {
            if let Err(error) = self.registry.runtime.block_on(self.receive()) {
                pause(&mut pauses, error).map_err(io::Error::other)?;
            }
        }
        let part = self.chunk.split_to(buffer.len().min(self.chunk.len()));
        buffer[..part.len()].copy_from_slice(&part);
        Ok(part.len())
    }
}
