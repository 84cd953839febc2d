//! History: steps, checkpoints, rewinds and forks.

mod backends;
mod budget;
mod crash;
mod forks;
mod model;
mod once;
mod overlap;
mod owner;
mod place;
mod rewind;
mod verbs;
