//! What the host and the network process say to each other, as JSON.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use execd_policy::HostPath;
use execd_policy::net::rule::Target;
use execd_proto::{Channel, Denial, Upstream};
use execd_sandbox::user::User;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::secrets::Authority;

/// A server on `localhost` may listen on either.
pub const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// How many of a name's addresses are considered.
pub const MAX_ADDRESSES: usize = 128;

/// The host's first packet.
#[derive(Serialize, Deserialize)]
pub struct Start {
    /// Who the process becomes.
    pub owner: User,
    /// How to call execctl for this workspace, for the advice in a 403.
    pub execctl: String,
    /// Certificates to trust besides the system's.
    pub ca_files: Vec<String>,
}

/// A connection to carry. It comes with the socket for its requests, and then the client's socket.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// The client called the HTTP proxy.
    Proxy(Upstream),
    /// It is calling this server itself. In place of its socket comes one on which to say that the server has
    /// answered. The client's then arrives there.
    Direct(Target, Upstream),
    /// Queries are waiting at the name server's socket, which comes in place of a client's.
    Queries,
    /// It called this address of the cell's loopback, which stands for the machine's.
    Port(SocketAddr),
    /// It called the socket that stands for this one of the machine's.
    Socket(HostPath),
    /// It called a forwarded port. A third socket is connected to the server in the cell.
    Forward,
    /// The cell needs its bundle of CAs, with this one or a new one. In place of a client's socket comes a file for it.
    Certify(Option<Authority>),
    /// Nothing is to be carried. It comes with no client, and the process answers by closing its socket.
    Ping,
}

/// All that the network process may say to the host.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The order has arrived, and nothing has been read from its client. It gets no verdict.
    Accept,
    /// Which made-up address stands for this name? It was asked for from this UDP port.
    Resolve(String, u16),
    /// May this name be looked up?
    LookUp(Target),
    /// Which of its addresses may be tried? The second list has those that are the machine's own.
    Choose(Target, Vec<IpAddr>, Vec<IpAddr>),
    /// May data go there? If so, the host counts it as open, in place of the client's last destination.
    Open(Destination),
    /// The server has closed, and the client may send the proxy another request. It gets no verdict.
    Close,
    /// Is this a secret's destination? The answer is an [`Inspection`].
    Inspect(Target),
    /// Which values go with this request? The host records their use, and answers with [`Secrets`].
    Use(Use),
    /// The bundle is written, and has this CA. It gets no verdict.
    Certified(Authority),
}

/// What it takes to read a connection to one server. It has no value.
#[derive(Default, Serialize, Deserialize)]
pub struct Inspection {
    /// Empty unless the server is a secret's destination.
    pub placeholders: Vec<String>,
    /// Absent if the client does not trust it.
    pub authority: Option<Authority>,
}

/// A request that is about to be sent to a secret's destination.
#[derive(Serialize, Deserialize)]
pub struct Use {
    /// The destination.
    pub target: Target,
    /// The server has been verified.
    pub is_tls: bool,
    /// Its method, and each that it asks to be taken for.
    pub methods: Vec<String>,
    /// The start of its path, without the query.
    pub path: String,
    /// The placeholders in its headers.
    pub sends: Vec<String>,
}

impl Use {
    /// More than the longest prefix of a rule.
    pub const MAX_PATH: usize = 2048;
    /// The length of a method.
    pub const MAX_METHOD: usize = 32;
    /// How many there may be.
    pub const MAX_METHODS: usize = 4;
}

/// One of a destination's values.
#[derive(Serialize, Deserialize)]
pub struct Secret {
    /// What the cell has in its place.
    pub placeholder: String,
    /// To be taken out of the response.
    pub value: String,
    /// It is to be put into the request, too.
    pub is_sent: bool,
}

/// A destination's values, or a denial for one that the request needs and the host lacks.
pub type Secrets = Result<Vec<Secret>, Box<Denial>>;

/// A yes, which for [`Request::Choose`] has the addresses in order, or a denial that the host has already recorded.
pub type Verdict = Result<Vec<SocketAddr>, Box<Denial>>;

/// Where a connection leads.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Destination {
    /// What was asked for, the address that it led to, and whether that is the machine's own.
    Server(Target, SocketAddr, bool),
    /// Wherever the upstream proxy finds this name. The lists are as in [`Request::Choose`], and may be empty.
    Delegated(Target, Vec<IpAddr>, Vec<IpAddr>),
    /// A port of the machine's loopback.
    Port(SocketAddr),
    /// A Unix socket.
    Socket(HostPath),
}

/// This process's end of one connection's socket to the host.
pub struct Monitor(pub Channel);

#[allow(missing_docs, reason = "public only for `fuzzing`")]
impl Monitor {
    pub fn tell(&self, request: &Request) -> io::Result<()> {
        self.0.try_send(&serde_json::to_vec(request)?)
    }

    pub async fn ask(&self, request: &Request) -> io::Result<Verdict> {
        self.call(request).await
    }

    pub async fn call<T: DeserializeOwned>(&self, request: &Request) -> io::Result<T> {
        self.tell(request)?;
        let packet = self.0.recv().await?.ok_or(io::ErrorKind::UnexpectedEof)?;
        // The parser's own error may quote a value.
        serde_json::from_slice(&packet.bytes).map_err(|_| io::ErrorKind::InvalidData.into())
    }
}
