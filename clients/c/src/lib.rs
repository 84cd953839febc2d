//! A C library for execd: JSON in, JSON out, over the Rust client. `include/execd.h` is its manual.
//!
//! `sys` checks the pointers and calls a `Handle`, which is a client and the thread that serves its connection. Each
//! request is parsed into a `Job` and wrapped in a `Stream`, whose `next` drives `perform` on the caller's thread.

mod handle;
mod job;
mod perform;
mod stream;
#[allow(unsafe_code)]
mod sys;
