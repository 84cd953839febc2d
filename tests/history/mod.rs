//! History: steps, checkpoints, rewinds and forks.

mod backends;
mod budget;
mod crash;
mod model;
mod once;
mod owner;
mod place;
mod rewind;
