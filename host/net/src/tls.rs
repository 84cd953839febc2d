//! TLS as a client: for a request that names an `https://` URL, and for an upstream proxy that has one.

use std::fs::File;
use std::io::{self, Read};
use std::sync::{Arc, OnceLock};

use execd_policy::net::rule::Host;
use rustix::fs::{Mode, OFlags};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::connect::Stream;

/// Where Debian, Fedora, openSUSE and Alpine keep theirs.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const MAX_BUNDLE: u64 = 4 << 20;

/// The certificates to trust. Their files are opened before the process confines itself, and read at first use.
pub struct Trust {
    files: Vec<File>,
    connector: OnceLock<TlsConnector>,
}

impl Trust {
    pub fn open(more: &[String]) -> Self {
        let open = |path: &str| {
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
            let file = File::from(rustix::fs::open(path, flags, Mode::empty()).ok()?);
            file.metadata().ok()?.is_file().then_some(file)
        };
        let system = SYSTEM_BUNDLES.into_iter().find_map(open);
        let files = system.into_iter().chain(more.iter().filter_map(|path| open(path))).collect();
        Self { files, connector: OnceLock::new() }
    }

    pub async fn connect(&self, host: &Host, stream: Stream) -> io::Result<Stream> {
        let name = match host {
            Host::Name(name) => ServerName::try_from(name.clone()).map_err(io::Error::other)?,
            Host::Address(address) => ServerName::from(*address),
        };
        Ok(Box::new(self.connector.get_or_init(|| self.load()).connect(name, stream).await?))
    }

    fn load(&self) -> TlsConnector {
        let mut roots = RootCertStore::empty();
        for file in &self.files {
            let mut pem = Vec::new();
            let _ = file.take(MAX_BUNDLE).read_to_end(&mut pem);
            let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem);
            roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).map_while(Result::ok));
        }
        Arc::new(ClientConfig::builder().with_root_certificates(roots).with_no_client_auth()).into()
    }
}
