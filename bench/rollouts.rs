//! Rollouts on a Ray cluster of three nodes. The work is in `rollouts.py`.

use crate::harness::{Sandbox, python_with_frameworks, source};

pub fn run() {
    let sandbox = Sandbox::new(None);
    let Some(mut python) = python_with_frameworks(&sandbox) else { return };
    let count = std::env::var("EXECD_BENCH_ROLLOUTS").unwrap_or("1000".into());
    assert!(python.arg(source("bench/rollouts.py")).arg(count).status().unwrap().success());
}
