//! A registry on loopback, which a test can make misbehave.

use std::io;
use std::sync::{Arc, Mutex, mpsc};

use super::rig::*;
use crate::harness::*;

type Contents = Mutex<BTreeMap<String, Vec<u8>>>;

pub struct Registry {
    /// It speaks both TLS and plain HTTP.
    pub server: Https,
    /// By tag or digest. Every repository has all of them.
    contents: Arc<Contents>,
}

impl Registry {
    pub fn start() -> Self {
        Self::with(|_, _, _| None)
    }

    /// `intercept` may answer a request itself. It is given what the registry has at that path.
    pub fn with(
        intercept: impl Fn(&Heard, &[u8], &mut dyn Peer) -> Option<io::Result<()>>
        + Send
        + std::marker::Sync
        + 'static,
    ) -> Self {
        let contents = Arc::<Contents>::default();
        let served = contents.clone();
        let server = Https::at("127.0.0.1:0", move |heard, client| {
            let found = served.lock().unwrap().get(heard.path().rsplit('/').next().unwrap()).cloned();
            let from = heard
                .header("range")
                .strip_prefix("bytes=")
                .map(|it| it.trim_end_matches('-').parse().unwrap());
            intercept(heard, found.as_deref().unwrap_or_default(), client).unwrap_or_else(|| {
                match (found, from) {
                    (Some(blob), Some::<usize>(from)) => {
                        respond(client, "206 Partial Content", "", &blob[from..])
                    }
                    (Some(blob), None) => respond(client, "200 OK", "", blob),
                    _ if heard.path() == "/v2/" => respond(client, "200 OK", "", "{}"),
                    _ => {
                        respond(client, "404 Not Found", "", r#"{"errors": [{"code": "MANIFEST_UNKNOWN"}]}"#)
                    }
                }
            })
        });
        Self { server, contents }
    }

    /// Sends half of each blob of 1 MiB or more, and the rest once the sender is dropped.
    pub fn stalling() -> (Self, mpsc::Sender<()>) {
        let (release, released) = mpsc::channel();
        let released = Mutex::new(released);
        let registry = Self::with(move |_, blob, client| {
            (blob.len() >= 1 << 20).then(|| {
                send_half(blob, client)?;
                let _ = released.lock().unwrap().recv();
                client.write_all(&blob[blob.len() / 2..])
            })
        });
        (registry, release)
    }

    pub fn put(&self, key: &str, content: impl Into<Vec<u8>>) {
        self.contents.lock().unwrap().insert(key.into(), content.into());
    }

    /// Gives the name to pull it by.
    pub fn push(&self, tag: &str, image: &TestImage) -> String {
        image.blobs().into_iter().for_each(|blob| self.put(&digest(&blob), blob));
        self.put(tag, image.manifest());
        self.name(tag)
    }

    pub fn name(&self, tag: &str) -> String {
        format!("{}/app:{tag}", self.server.address)
    }

    /// The requests for this blob among all since the last call.
    pub fn take_for(&self, blob: &[u8]) -> Vec<Heard> {
        self.server.take().into_iter().filter(|it| it.path().ends_with(&digest(blob))).collect()
    }
}

/// Starts a response that promises all of `blob`.
pub fn send_half(blob: &[u8], client: &mut dyn Peer) -> io::Result<()> {
    write!(client, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", blob.len())?;
    client.write_all(&blob[..blob.len() / 2]).and_then(|()| client.flush())
}
