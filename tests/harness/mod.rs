//! What every test stands on: a scratch tree, execd on a socketpair, and the real programs as each user.

mod check;
mod daemon;
mod machine;
mod person;
mod process;
mod python;
mod sandbox;
mod tree;

pub use check::{PATIENCE, assert_has, eventually, refused, until};
pub use daemon::{Daemon, sh};
pub use machine::{has_root, installed, is_slow_run, passed, setting, skip, source};
pub use person::Person;
pub use process::{family, finish, first_line, freeze, is_alive, parent_of, run, signal};
pub use python::python;
pub use sandbox::{ORDINARY, Ran, Sandbox, each_user, is_root, with_each_user};
pub use tree::{PATH, Tree};
