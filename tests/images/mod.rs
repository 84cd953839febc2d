//! Images: getting them, and running in them.

mod layers;
mod pull;
mod pull_registry;
mod pull_store;
pub mod rig;
mod rig_registry;
