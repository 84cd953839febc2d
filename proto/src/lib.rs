//! The execd protocol: its messages, the channel that carries them, and its errors.
//!
//! This crate knows no workspace, and no process but its own. The schema is in `execd/v1/`.

mod action;
mod channel;
pub mod command;
mod digest;
pub mod env;
mod error;
mod frame;
mod grant;
pub mod path;
mod process_limits;
pub mod rendezvous;
mod run;
pub mod stream;
mod sys;
pub mod text;

#[allow(clippy::all, reason = "generated")]
mod schema {
    include!(concat!(env!("OUT_DIR"), "/execd.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/execd.v1.serde.rs"));
}

pub use action::{Call, Kind};
pub use channel::{Channel, Packet};
pub use digest::Digest;
pub use error::{Code, Result};
pub use frame::{MAX_FRAME, MAX_ID, MAX_PAYLOAD, MAX_RECEIVED, fresh_id};
pub use prost::Message;
pub use schema::{reply::Result as Outcome, request::Action, *};
