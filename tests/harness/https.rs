//! A web server outside the cell that speaks TLS under a private CA, keeps connections open, and remembers each request.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use tokio_rustls::rustls::{self, ServerConfig, ServerConnection, StreamOwned};

use super::*;

static CA: LazyLock<CertifiedIssuer<KeyPair>> = LazyLock::new(|| {
    let mut ca = CertificateParams::default();
    ca.distinguished_name.push(DnType::CommonName, "tests' CA");
    (ca.is_ca, ca.key_usages) =
        (IsCa::Ca(BasicConstraints::Unconstrained), vec![KeyUsagePurpose::KeyCertSign]);
    CertifiedIssuer::self_signed(ca, KeyPair::generate().unwrap()).unwrap()
});

pub struct Https {
    pub address: SocketAddr,
    requests: Arc<Mutex<Vec<Heard>>>,
}

/// One request.
#[derive(Clone, Debug)]
pub struct Heard {
    pub head: String,
    pub body: Vec<u8>,
    /// Which connection it came by, from 0.
    pub connection: usize,
}

pub trait Peer: io::Read + io::Write {}
impl<T: io::Read + io::Write> Peer for T {}

impl Https {
    /// Says `hello`, on an address of loopback for which tools do ask the proxy.
    pub fn start() -> Self {
        Self::at("127.0.0.2:0", |_, client| respond(client, "200 OK", "", "hello"))
    }

    /// `answer` writes each response, and an error from it closes the connection. A client that does not start TLS gets
    /// plain HTTP. The certificate is for the address, and for `localhost`, `public.test` and `app.test`.
    pub fn at(
        address: &str,
        answer: impl Fn(&Heard, &mut dyn Peer) -> io::Result<()> + Send + std::marker::Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let server = Self { address: listener.local_addr().unwrap(), requests: Arc::default() };
        let (config, requests) = (config(server.address), server.requests.clone());
        let serve = Arc::new(move |connection, client: TcpStream| -> io::Result<()> {
            let mut first = [0];
            client.set_nodelay(true).and_then(|()| client.peek(&mut first))?;
            let mut client: Box<dyn Peer> = match first {
                [22] => Box::new(StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), client)),
                _ => Box::new(client),
            };
            loop {
                let heard = hear(&mut *client, connection)?;
                requests.lock().unwrap().push(heard.clone());
                answer(&heard, &mut *client).and(client.flush())?;
            }
        });
        std::thread::spawn(move || {
            for (connection, client) in listener.incoming().flatten().enumerate() {
                let serve = serve.clone();
                std::thread::spawn(move || serve(connection, client));
            }
        });
        server
    }

    /// Writes the CA's certificate there, and gives the path for `SSL_CERT_FILE`.
    pub fn ca_in(tree: &Tree) -> PathBuf {
        let lines = BASE64_STANDARD.encode(CA.der()).as_bytes().chunks(64).collect::<Vec<_>>().join(&b'\n');
        let lines = String::from_utf8(lines).unwrap();
        tree.write("ca.pem", format!("-----BEGIN CERTIFICATE-----\n{lines}\n-----END CERTIFICATE-----\n"));
        tree.path("ca.pem")
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    /// Those since this was last asked.
    pub fn take(&self) -> Vec<Heard> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }

    /// One header of each of them.
    pub fn take_header(&self, name: &str) -> Vec<String> {
        self.take().iter().map(|it| it.header(name).into()).collect()
    }
}

impl Heard {
    /// With its query.
    pub fn path(&self) -> &str {
        self.head.split(' ').nth(1).unwrap_or_default()
    }

    /// Empty if it is missing.
    pub fn header(&self, name: &str) -> &str {
        let mut all = self.head.lines().filter_map(|line| line.split_once(':'));
        all.find(|it| it.0.eq_ignore_ascii_case(name)).map_or("", |it| it.1.trim())
    }
}

/// Each of `headers` ends in CRLF.
pub fn respond(client: &mut dyn Peer, status: &str, headers: &str, body: impl AsRef<[u8]>) -> io::Result<()> {
    let head = format!("HTTP/1.1 {status}\r\n{headers}Content-Length: {}\r\n\r\n", body.as_ref().len());
    client.write_all(&[head.as_bytes(), body.as_ref()].concat())
}

fn config(address: SocketAddr) -> Arc<ServerConfig> {
    let mut leaf = CertificateParams::new([
        address.ip().to_string(),
        "localhost".into(),
        "public.test".into(),
        "app.test".into(),
    ])
    .unwrap();
    leaf.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate().unwrap();
    let chain = vec![leaf.signed_by(&key, &CA).unwrap().into()];
    #[allow(deprecated, reason = "it lacks post-quantum key exchange")]
    let config = ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    config.with_single_cert(chain, key.into()).unwrap().into()
}

fn hear(client: &mut dyn Peer, connection: usize) -> io::Result<Heard> {
    let mut heard = Heard { head: read_to(client, "\r\n\r\n")?, body: Vec::new(), connection };
    if !heard.header("expect").is_empty() {
        client.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
    }
    let (mut length, is_chunked) =
        (heard.header("content-length").parse().unwrap_or(0), heard.header("transfer-encoding") == "chunked");
    loop {
        if is_chunked {
            length = u64::from_str_radix(read_to(client, "\r\n")?.trim(), 16).map_err(io::Error::other)?;
        }
        client.take(length).read_to_end(&mut heard.body)?;
        if !is_chunked || read_to(client, "\r\n").map(|_| length == 0)? {
            return Ok(heard);
        }
    }
}

/// A byte at a time, which leaves the rest for whoever answers.
fn read_to(client: &mut dyn Peer, end: &str) -> io::Result<String> {
    let (mut text, mut byte) = (Vec::new(), [0]);
    while !text.ends_with(end.as_bytes()) {
        client.read_exact(&mut byte)?;
        text.extend(byte);
    }
    Ok(String::from_utf8_lossy(&text).into())
}
