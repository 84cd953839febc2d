//! Refs and reflogs as plain bytes, for the targets in `fuzz/`.

use std::path::Path;

use super::sides::Three;
use super::{Direction, reflog, refs};

/// Whether git would take it for the name of a ref under `refs/`.
pub fn is_ref_name(name: &Path) -> bool {
    refs::is_ref_name(name)
}

/// A ref's file as it would be written back.
pub fn rewrite_ref(text: &[u8]) -> Vec<u8> {
    refs::Value::parse(text).text()
}

/// The workspace's reflog after an import of the branch's.
pub fn merge_reflogs(base: &[u8], branch: &[u8], workspace: &[u8], drops: bool) -> Vec<u8> {
    let [base, source, target] = [base, branch, workspace].map(|it| Some(it.to_vec()));
    let files = Three { base: Some(base), source, target };
    reflog::write(&reflog::combine(&files.map(reflog::parse), Direction::Import, drops).concat())
}
