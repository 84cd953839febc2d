//! What every test stands on. A test imports all of this module, which also passes on the schema's types and the
//! parts of `std` that most tests use.
//!
//! | To test | start | and drive it with |
//! | --- | --- | --- |
//! | the execd library | [`Daemon`] | its `Client` |
//! | the `execd` program | [`Lone`] | a `Client` or a [`Wire`] |
//! | execctl and the host that it starts | [`Sandbox`], by [`each_user`] | [`Execctl`], or a [`Person`] |
//! | a host that the test can kill | [`Served`], by [`each_host`] | a [`Wire`], or [`Execctl`] |
//!
//! Each has a [`Tree`] for its workspace. `actions` builds the requests.

mod actions;
mod check;
mod daemon;
mod execctl;
mod host;
mod https;
mod lone;
mod machine;
mod model;
mod person;
mod process;
mod python;
mod sandbox;
mod server;
mod tree;
mod wire;

pub use std::collections::BTreeMap;
pub use std::ffi::OsStr;
pub use std::fmt::Debug;
pub use std::fs::{self, File};
pub use std::io::{BufRead as _, BufReader, Read as _, Write as _};
pub use std::net::{TcpListener, TcpStream};
pub use std::os::fd::OwnedFd;
pub use std::os::unix::ffi::OsStrExt as _;
pub use std::os::unix::fs::{FileExt as _, MetadataExt as _, chown};
pub use std::os::unix::net::{UnixDatagram, UnixListener};
pub use std::os::unix::process::{CommandExt as _, ExitStatusExt as _};
pub use std::path::{Path, PathBuf};
pub use std::process::{Child, Command, Stdio};
pub use std::time::{Duration, Instant};

pub use execd_client::process::text;
pub use execd_client::{Answer, Client};
pub use execd_proto::content::Source;
pub use execd_proto::ending::How;
pub use execd_proto::*;
pub use rand::prelude::*;
pub use rustix::io::Errno;
pub use rustix::net::{SendFlags, SocketType};
pub use rustix::process::Signal;
pub use serde_json::{Value, json};

pub use self::{
    actions::*, check::*, daemon::*, execctl::*, host::*, https::*, lone::*, machine::*, model::*, person::*,
    process::*, python::*, sandbox::*, server::*, tree::*, wire::*,
};
