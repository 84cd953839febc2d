//! The host: builds cells, supervises their execd, and keeps all that must last.
//!
//! A request comes in by `api`, which checks who asks and finds the supervisor of its `workspace` or `branch`. That
//! task owns a `runner`, which records the action in the `store` and relays it to a `cell`. Each of these modules
//! knows only those named after it.
//!
//! `execctl serve` puts a [`Host`] behind a socket. A program can also embed one:
//!
//! ```no_run
//! use execd_client::proto::{Exec, Open};
//!
//! fn main() -> std::process::ExitCode {
//!     // The host starts this same program again, to build each cell and to carry its connections.
//!     if let Some(code) = execd_host::launcher() {
//!         return code;
//!     }
//!     let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
//!     runtime.block_on(async {
//!         let host = execd_host::Host::open(execd_host::Config::new("/srv/state")).unwrap();
//!         let client = host.connect().unwrap();
//!         let opened = client.call(Open { directory: "/srv/project".into(), ..Open::default() }).await.unwrap();
//!         let project = client.in_workspace(&opened.name, &opened.incarnation);
//!         println!("{:?}", project.call(Exec { argv: vec!["make".into()], ..Exec::default() }).await);
//!         host.shutdown().await;
//!     });
//!     std::process::ExitCode::SUCCESS
//! }
//! ```

mod account;
mod api;
mod branch;
mod cell;
mod context;
mod crash;
mod doctor;
mod hang_watch;
mod host;
mod images;
mod network;
mod outbox;
mod peer;
mod runner;
mod secrets;
mod server;
mod store;
mod temporary;
mod workspace;

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

pub use cell::cgroup::claim_cgroup;
pub use context::Config;
pub use doctor::{Finding, doctor};
pub use execd_sandbox::confine;
pub use host::Host;
pub use network::AGENT_SOCKET;
pub use server::{Server, detach};

/// If a host started this process, as a launcher or a network or image process, does that work and gives the exit code.
/// The program that [`Config::launcher`] names must call this first in `main`, before any thread exists.
pub fn launcher() -> Option<std::process::ExitCode> {
    execd_net::main().or_else(execd_image::main).or_else(execd_sandbox::launcher)
}

/// Locks a mutex whose data stays valid even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// The value that everyone who asks for `key` shares, for as long as any of them holds it.
fn shared_entry<K: Eq + Hash, V>(map: &mut HashMap<K, Weak<V>>, key: K, make: impl FnOnce() -> V) -> Arc<V> {
    map.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
        map.retain(|_, value| value.strong_count() > 0);
        let value = Arc::new(make());
        map.insert(key, Arc::downgrade(&value));
        value
    })
}
