//! Finding where a tree differs from the branch's base.
//!
//! The branch's upper layer says where to look in it. For the workspace a watch does, and a scan is the fallback.

pub mod branch;
pub mod follower;
pub mod touched;
pub mod watch;
pub mod workspace;
