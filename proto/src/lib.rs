//! The execd protocol: its messages, the channel that carries them, and its errors.
//!
//! A client sends a [`Request`], which has an id and one [`Action`], as one packet on a [`Channel`]. The peer reads
//! it with [`Request::accept`], tells a retry from a new request by its [`Digest`], and answers with a [`Reply`] that
//! holds the result or an [`Error`]. [`Call`] ties each action to its result type. The messages are generated from the
//! schema in `execd/v1/`. This crate knows no workspace, and no process but its own.

mod action;
mod channel;
pub mod command;
mod digest;
pub mod env;
mod error;
mod frame;
mod grant;
pub mod more;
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
pub use grant::secret_name;
pub use prost::Message;
pub use schema::{reply::Result as Outcome, request::Action, *};
