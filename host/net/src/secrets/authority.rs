//! A cell's own CA, which signs for secrets' destinations, and the bundle by which commands trust it.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use execd_policy::net::rule::Host;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;
use serde::{Deserialize, Serialize};
use tokio_rustls::{TlsAcceptor, rustls};

use crate::tls::{self, Trust};

/// The private key of a cell's CA, from which the rest follows. The host keeps it, and never looks inside.
#[derive(Clone, Serialize, Deserialize)]
pub struct Authority(String);

impl Authority {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(BASE64_STANDARD.encode(KeyPair::generate().map_err(io::Error::other)?.serialized_der())))
    }

    /// Its certificate and all of `others`, as PEM.
    pub(crate) fn bundle(&self, others: &Trust) -> io::Result<Vec<u8>> {
        let own = ca().self_signed(&self.key()?).map_err(io::Error::other)?;
        let (mut pem, mut seen) = (Vec::new(), HashSet::new());
        for certificate in [own.der()].into_iter().chain(others.certificates()) {
            if seen.insert(&certificate[..]) {
                write_pem(certificate, &mut pem);
            }
        }
        Ok(pem)
    }

    /// Answers a client's TLS as `host`, with a key that serves this one connection.
    pub(super) fn acceptor(&self, host: &Host) -> io::Result<TlsAcceptor> {
        let (certificate, key) = sign(host, self.key()?).map_err(io::Error::other)?;
        let config = ServerConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()
            .and_then(|it| it.with_no_client_auth().with_single_cert(vec![certificate], key.into()));
        let mut config = config.map_err(io::Error::other)?;
        (config.alpn_protocols, config.send_tls13_tickets) = (vec![b"http/1.1".into()], 0);
        Ok(Arc::new(config).into())
    }

    fn key(&self) -> io::Result<KeyPair> {
        BASE64_STANDARD.decode(&self.0).map_err(io::Error::other)?.try_into().map_err(io::Error::other)
    }
}

/// Strict verifiers want the usages, and the leaf's pointer to its issuer's key. The dates are rcgen's, which span
/// centuries: the key ends with the cell.
fn ca() -> CertificateParams {
    let mut ca = CertificateParams::default();
    ca.distinguished_name.push(DnType::CommonName, "execd cell CA");
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    ca
}

fn sign(host: &Host, ca_key: KeyPair) -> Result<(CertificateDer<'static>, KeyPair), rcgen::Error> {
    let mut leaf = CertificateParams::new([host.to_string().replace(['[', ']'], "")])?;
    leaf.distinguished_name.push(DnType::CommonName, "execd proxy");
    (leaf.is_ca, leaf.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
    leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let key = KeyPair::generate()?;
    Ok((leaf.signed_by(&key, &Issuer::new(ca(), ca_key))?.into(), key))
}

fn write_pem(certificate: &[u8], pem: &mut Vec<u8>) {
    pem.extend_from_slice(b"-----BEGIN CERTIFICATE-----\n");
    for line in BASE64_STANDARD.encode(certificate).as_bytes().chunks(64) {
        pem.extend_from_slice(line);
        pem.push(b'\n');
    }
    pem.extend_from_slice(b"-----END CERTIFICATE-----\n");
}
