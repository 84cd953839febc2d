//! TLS as a client: for a secret's destination, a request that names an `https://` URL, and an upstream proxy that has one.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use execd_policy::net::rule::Host;
use rustix::fs::{Mode, OFlags};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_rustls::{TlsConnector, rustls};

use crate::connect::Stream;

/// Where Debian, Fedora, openSUSE and Alpine keep theirs.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const MAX_BUNDLE: u64 = 4 << 20;
/// Besides the system's.
const MAX_FILES: usize = 256;

/// The certificates to trust. Their files are opened before the process confines itself, and read at first use.
pub struct Trust {
    files: Vec<File>,
    certificates: OnceLock<Vec<CertificateDer<'static>>>,
    connector: OnceLock<Option<TlsConnector>>,
}

/// The algorithms.
#[allow(deprecated, reason = "it lacks post-quantum key exchange, for which aws-lc would have to be built")]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

impl Trust {
    /// `more` are files and directories.
    pub fn open(more: &[String]) -> Self {
        let mut seen = HashSet::new();
        let mut open = |path: PathBuf| {
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
            let file = File::from(rustix::fs::open(path, flags, Mode::empty()).ok()?);
            let found = file.metadata().ok().filter(|it| it.is_file())?;
            seen.insert((found.dev(), found.ino())).then_some(file)
        };
        let system = SYSTEM_BUNDLES.into_iter().map(PathBuf::from).find_map(&mut open);
        // The system's directory has what its bundle has.
        let is_systems = |dir: &Path| SYSTEM_BUNDLES.iter().any(|it| Path::new(it).parent() == Some(dir));
        let named = more.iter().map(PathBuf::from).filter(|it| !is_systems(it));
        let listed = named.clone().flat_map(fs::read_dir).flatten().flatten().map(|it| it.path());
        let files = system.into_iter().chain(named.chain(listed).filter_map(open).take(MAX_FILES)).collect();
        Self { files, certificates: OnceLock::new(), connector: OnceLock::new() }
    }

    /// The system's, and then the others.
    pub fn certificates(&self) -> &[CertificateDer<'static>] {
        let read = |file: &File| {
            let mut pem = Vec::new();
            let _ = file.take(MAX_BUNDLE).read_to_end(&mut pem);
            let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem);
            Vec::from_iter(CertificateDer::pem_slice_iter(pem).map_while(Result::ok))
        };
        self.certificates.get_or_init(|| self.files.iter().flat_map(read).collect())
    }

    pub(crate) async fn connect(&self, host: &Host, stream: Stream) -> io::Result<Stream> {
        let name = match host {
            Host::Name(name) => ServerName::try_from(name.clone()).map_err(io::Error::other)?,
            Host::Address(address) => ServerName::from(*address),
        };
        let connector = self.connector.get_or_init(|| self.load()).as_ref();
        let connector = connector.ok_or(io::Error::other("this machine has no certificates of CAs"))?;
        Ok(Box::new(connector.connect(name, stream).await?))
    }

    fn load(&self) -> Option<TlsConnector> {
        let (trusted, mut roots, provider) =
            (self.certificates().to_vec(), RootCertStore::empty(), provider());
        roots.add_parsable_certificates(trusted.iter().cloned());
        let chains =
            WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build().ok()?;
        let config =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().ok()?;
        let config =
            config.dangerous().with_custom_certificate_verifier(Arc::new(Verifier { chains, trusted }));
        Some(Arc::new(config.with_no_client_auth()).into())
    }
}

/// Like OpenSSL, it also accepts a server whose own certificate is trusted. `openssl req -x509` marks that as a CA's,
/// which webpki refuses once it has checked the dates.
#[derive(Debug)]
struct Verifier {
    chains: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.chains.verify_server_cert(own, intermediates, name, ocsp, now) {
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_)))
                if self.trusted.iter().any(|it| it[..] == own[..]) =>
            {
                verify_server_name(&own.try_into()?, name).map(|()| ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.chains.verify_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
