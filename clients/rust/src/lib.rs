//! An async client for execd and its host.
//!
//! A [`Route`] leads to a host and gives a [`Client`], and [`Client::open`] gives one that is bound to a workspace.
//! [`Client::call`] performs any action that fits a frame. The other methods hide chunks and pages. Each request
//! gets a fresh id unless it is given one, and each error says what happened (`code`), whether anything changed
//! (`effect`), whether to ask again (`retry`) and what to do (`next`).
//!
//! | to reach | use | after a lost connection |
//! | --- | --- | --- |
//! | the user's own host, started if need be | [`own_host::connect`] | connects again |
//! | a daemon | [`Client::connect`] | connects again |
//! | another machine | [`Client::via`] | connects again |
//! | a byte stream that leads to `execctl stdio` | [`Client::over`] | fails |
//! | a lone execd on a socket pair | [`Client::new`] | fails |
//!
//! A client that connects again sends the same ids, so nothing runs twice, and uploads and output go on where they
//! were cut. It tries for 10 s on this machine and for 30 s through a command. Then the waiting requests fail with
//! `disconnected`, which has the action's `id` among its details, and the next one tries anew.
//!
//! # Files, on a socket pair
//!
//! ```
//! use execd_client::Client;
//! use execd_client::proto::{Channel, Code, Edit, Effect, Read, Replacement, Write};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let scratch = tempfile::tempdir()?;
//! # let root = scratch.path().to_owned();
//! let (near, far) = Channel::pair()?;
//! tokio::spawn(execd::serve(far, execd::Options { root, ..Default::default() }));
//! let client = Client::new(near);
//!
//! let write = Write { path: "notes.txt".into(), ..Write::default() };
//! client.write_from("write-1", write, &b"tea\n"[..]).await?;
//!
//! // Under one id, an action runs once.
//! let change = Replacement { path: "notes.txt".into(), old: "tea".into(), new: "coffee".into(), ..Default::default() };
//! let edit = Edit { edits: vec![change] };
//! assert!(!client.call_as("edit-1", edit.clone()).await?.replayed);
//! assert!(client.call_as("edit-1", edit.clone()).await?.replayed);
//!
//! let error = client.call(edit).await.unwrap_err();
//! assert!(error.is(Code::NoMatch) && error.effect() == Effect::None);
//!
//! let read = Read { path: "notes.txt".into(), ..Read::default() };
//! assert_eq!(client.read_all("read-1", read).await?.result.data, "coffee\n");
//! # Ok(())
//! # }
//! ```
//!
//! # A contained command, on a daemon
//!
//! ```standalone_crate
//! use execd_client::Client;
//! use execd_client::proto::{Caller, Code, Exec, ListWorkspaces, Narrow};
//!
//! # fn main() -> std::process::ExitCode {
//! #     execd_host::launcher().unwrap_or_else(|| example().map(|()| 0.into()).unwrap())
//! # }
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! # let scratch = tempfile::tempdir()?;
//! # let [state, directory] = ["state", "work"].map(|name| scratch.path().join(name));
//! # std::fs::create_dir(&directory)?;
//! # let server = execd_host::Server::bind(execd_host::Config::new(&state)).await?;
//! # let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
//! # let server = tokio::spawn(server.run(async { drop(stopped.await) }));
//! # let socket = state.join("host.sock");
//! let host = Client::connect(&socket).await?;
//! let client = host.open(&directory, None).await?;
//!
//! // From here on this client can act in that workspace and manage nothing, however often it connects again.
//! client.call(Narrow { name: client.workspace().into() }).await?;
//! assert!(host.call(ListWorkspaces::default()).await.unwrap_err().is(Code::Denied));
//!
//! let caller = Some(Caller { every_byte: true, ..Caller::default() });
//! let mut running = client.start("count-1", Exec { shell: "seq 3".into(), caller, ..Exec::default() }, None);
//! let mut output = Vec::new();
//! while let Some(part) = running.next().await? {
//!     output.extend(part.chunks.into_iter().flat_map(|chunk| chunk.data));
//! }
//! running.finish().await?;
//! assert_eq!(output, b"1\n2\n3\n");
//! # drop(stop);
//! # Ok(server.await?)
//! # }
//! ```

pub mod branch;
pub mod caller;
mod client;
mod connection;
mod ephemeral;
pub mod files;
pub mod find;
pub mod grant;
mod history;
mod more;
pub mod own_host;
pub mod process;
mod reconnect;
mod remote;
mod route;
pub mod show;
mod stop_watch;
mod subdirectory;
mod transfer;

pub use client::{Answer, Client};
pub use execd_proto as proto;
pub use remote::flush;
pub use route::{Endpoint, Route};
pub use stop_watch::until_stopped;
pub use subdirectory::Subdirectory;
