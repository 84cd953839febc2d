//! Files beneath a directory descriptor: resolving paths that cannot escape it, and changing many files atomically.
//!
//! A [`Root`] is the authority over one directory. [`Root::resolve`] turns a path into an [`Entry`]: a canonical path
//! and the [`Meta`] that was found there. A [`Transaction`] collects operations on entries, such as putting a [`New`]
//! file. [`Transaction::commit`] applies all of them or none, and refuses if an entry has changed since it was
//! resolved. It logs its steps and the caller's [`Receipt`] in a [`Journal`], so that after a crash [`Journal::open`]
//! finishes or undoes the commit and reports which commits took effect.
//!
//! A root that is given its [`Cell`] follows absolute symlinks back into itself. One that is [widened](Root::widened)
//! reaches all that commands do, and a resolved path outside it is absolute.
//!
//! The crate knows nothing of the request loop, of processes or of repositories, and needs no async runtime.

mod cell;
pub mod data;
pub mod dir;
pub mod errors;
mod fallback;
mod lease;
mod overwrite;
pub mod parallel;
pub mod path;
mod root;
pub mod snapshot;
mod sys;
mod transaction;
pub mod umask;

pub use cell::Cell;
pub use overwrite::overwrite;
pub use root::{Entry, Follow, Meta, READ, Root, beneath, nanoseconds};
pub use transaction::{CopyUp, Journal, Receipt, clone_or_copy, copy_xattrs, journal_file, modified_at};
pub use transaction::{Delete, MODE_BITS, New, NewMode, Piece, Placed, Report, Shape, Transaction};

/// This crate's limits, by the names that `hello` reports.
pub const LIMITS: &[(&str, u64)] = &[
    ("file_bytes", data::MAX_FILE),
    ("path_bytes", path::MAX_PATH as u64),
    ("writer_wait_ms", lease::TIMEOUT.as_millis() as u64),
    ("journal_replies", transaction::KEPT_REPLIES as u64),
    ("journal_reply_bytes", transaction::KEPT_REPLY_BYTES as u64),
];
