//! Taking privilege and giving it up: user namespaces, Landlock and seccomp.

pub mod diagnose;
pub mod landlock;
pub mod seccomp;
pub mod syscalls;
pub mod userns;
