//! A web server outside the cell, which remembers what it was asked.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use super::*;

pub struct Server {
    pub address: SocketAddr,
    /// The head of each request. Every connection has one, if only an empty one.
    heads: Arc<Mutex<Vec<String>>>,
}

impl Server {
    /// On an address of loopback for which tools do ask the proxy.
    pub fn start() -> Self {
        Self::at("127.0.0.2:0", None)
    }

    /// Serves the files under `root`. With none it says `hello`, or repeats the request's body.
    pub fn at(address: &str, root: Option<PathBuf>) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let server = Self { address: listener.local_addr().unwrap(), heads: Arc::default() };
        let heads = server.heads.clone();
        std::thread::spawn(move || answer_each(listener.incoming(), root, heads));
        server
    }

    /// Says `hello` on a Unix socket.
    pub fn on_socket(path: &Path) {
        let listener = UnixListener::bind(path).unwrap();
        std::thread::spawn(move || answer_each(listener.incoming(), None, Arc::default()));
    }

    pub fn heads(&self) -> Vec<String> {
        self.heads.lock().unwrap().clone()
    }

    /// The flag that allows it.
    pub fn allowed(&self) -> String {
        format!("--allow-net {}", self.address)
    }
}

fn answer_each(
    streams: impl Iterator<Item = io::Result<impl io::Read + io::Write + Send + 'static>>,
    root: Option<PathBuf>,
    heads: Arc<Mutex<Vec<String>>>,
) {
    for stream in streams.flatten() {
        let (heads, root) = (heads.clone(), root.clone());
        std::thread::spawn(move || answer(stream, root.as_deref(), &heads));
    }
}

fn answer(
    stream: impl io::Read + io::Write,
    root: Option<&Path>,
    heads: &Mutex<Vec<String>>,
) -> io::Result<()> {
    let (mut stream, mut head) = (BufReader::new(stream), String::new());
    while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head)? > 0 {}
    heads.lock().unwrap().push(head.clone());
    let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
    let mut sent = vec![0; length.unwrap_or(0)];
    stream.read_exact(&mut sent)?;
    let path = head.split([' ', '?']).nth(1).unwrap_or_default().trim_start_matches('/');
    let body = match root {
        Some(root) => fs::read(root.join(path)).or_else(|_| fs::read(root.join(path).join("index"))).ok(),
        None if sent.is_empty() => Some(b"hello".into()),
        None => Some(sent),
    };
    let (status, body) = body.map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
    let (length, stream) = (body.len(), stream.get_mut());
    write!(
        stream,
        "HTTP/1.1 {status}\r\nContent-Type: text/html\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
    )?;
    stream.write_all(&body)
}
