//! Images: getting them, and running in them.

mod debian;
mod keeping;
mod layers;
mod pull;
mod pull_registry;
mod pull_store;
pub mod rig;
pub mod rig_registry;
mod running;
mod system;
mod walls;
