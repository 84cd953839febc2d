//! Taking privilege and giving it up: user namespaces, Landlock and seccomp.

pub mod caller;
pub mod diagnose;
pub mod helper;
pub mod landlock;
mod renames;
pub mod seccomp;
pub mod syscalls;
pub mod userns;
