//! History: steps, checkpoints, rewinds and forks.

mod backends;
mod crash;
mod once;
