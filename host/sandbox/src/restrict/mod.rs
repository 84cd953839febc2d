//! Taking privilege and giving it up: user namespaces, Landlock and seccomp.

pub mod caller;
pub mod diagnose;
pub mod landlock;
pub mod renames;
pub mod seccomp;
pub mod syscalls;
pub mod userns;
